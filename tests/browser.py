"""Chromium and `trainer watch`, for the tests of the page."""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support import command, start, until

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


ENDLESS = ("--resume", "--set", "run.epochs=100000000", "--set", "hooks.stop.patience=100000000")
LAPTOP = {"width": 1280, "height": 2400}
needs_chromium = [pytest.mark.skipif(not CHROMIUM, reason="needs Chromium"), pytest.mark.xdist_group("page")]


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def chart(page, title):
    (found := card(page, title).locator(".chart")).scroll_into_view_if_needed()
    found.locator("svg").first.wait_for()
    return found


def layers(page, title):
    return chart(page, title).evaluate("node => node.chart.figure.layers")


def points(page, title, key, run=None, smoothed=False):
    """A drawn line's values by step, with None where it is broken."""
    for each in layers(page, title):
        if each.get("key") == key and run in (None, each["run"]) and bool(each.get("isSmoothed")) == smoothed:
            return dict(zip(each["x"], each["y"], strict=True))
    return {}


def point_at(page, title, x, y):
    """Moves the mouse to that point of a chart."""
    found = chart(page, title)
    across, down = found.evaluate("({ chart }, [x, y]) => [chart.x.place(x), chart.y.place(y)]", [x, y])
    box = found.bounding_box()
    page.mouse.move(box["x"] + across, box["y"] + down)


def tab(page, name):
    page.get_by_role("tab", name=name).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def report(page, *runs, at=""):
    command("report", *runs, "--out", "page.html")
    page.goto("about:blank")
    page.goto(f"{Path('page.html').resolve().as_uri()}#{at}")


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 700})
    until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 375, 20)
    page.set_viewport_size(LAPTOP)


def written_run(name, rows):
    """A run's folder that has only these rows of metrics."""
    Path(name).mkdir(parents=True)
    Path(name, "origin.json").write_text(json.dumps({"format": 3, "config": None}))
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
