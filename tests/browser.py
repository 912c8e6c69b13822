"""Chromium and `trainer watch`, for the tests of the page."""

import contextlib
import shutil
import subprocess

from playwright.sync_api import expect, sync_playwright
from support import start

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=60_000)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET)


@contextlib.contextmanager
def running(*arguments):
    """`trainer` in a process that ends with the block."""
    with start(*arguments, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def watching(*runs):
    """The server's address and its process."""
    with running("watch", *runs) as server:
        yield server.stdout.readline().strip(), server
