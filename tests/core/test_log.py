"""The library prints plain lines only while loguru is as it was when imported."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("setup", "plain_lines", "loguru_lines"),
    [
        ("", 1, 0),
        ("logger.add(sys.stderr, format='| {message}')", 0, 2),
        ("logger.remove(0); logger.add(sys.stderr, format='| {message}')", 0, 1),
        ("logger.remove(logger.add(sys.stderr))", 1, 0),
        ("logger.remove()", 0, 0),
    ],
)
def test_plain_lines_end_when_the_user_changes_logurus_sinks(setup, plain_lines, loguru_lines):
    script = f"import sys\nfrom trainer import logger\n{setup}\nlogger.warning('hello')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    lines = done.stderr.splitlines()
    assert lines.count("warning: hello") == plain_lines
    assert sum("|" in line for line in lines) == loguru_lines
