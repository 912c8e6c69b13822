"""A progress bar with the latest scores, on a terminal or in a notebook."""

import sys
from contextlib import suppress
from html import escape
from typing import Any

from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text


class TerminalBar:
    """A bar on standard error, which is erased when it is closed."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=sys.stdout.isatty())
        self._live.start()

    def show(self, step: int, total: int | None, position: list[str], scores: list[str]) -> None:
        top = Table.grid(padding=(0, 2))
        top.add_row(ProgressBar(total, step, width=16), Text("  ".join(position)))
        texts = [Text(each if each.isprintable() else ascii(each)[1:-1], style="cyan") for each in scores]
        with suppress(OSError):  # After SIGHUP, there is no terminal.
            self._live.update(Group(top, Columns(texts, padding=(0, 2))), refresh=True)

    def close(self) -> None:
        with suppress(OSError):
            self._live.stop()


class NotebookBar:
    """A bar in one output of a notebook, which is updated in place and needs no widgets."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, step: int, total: int | None, position: list[str], scores: list[str]) -> None:
        def line(parts: list[str]) -> str:
            return "&emsp;".join(f'<span style="white-space: nowrap">{escape(part)}</span> ' for part in parts)

        bar = f'<progress value="{step}" max="{total}">' if total else "<progress>"
        html = f"<div>{bar}</progress>&emsp;{line(position)}<br>{line(scores)}</div>"
        content = {"text/html": html, "text/plain": ascii("  ".join([*position, *scores]))[1:-1]}
        if self._handle is None:
            self._handle = sys.modules["IPython"].display.display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)

    def close(self) -> None:
        """Does nothing, so that the output stays in the notebook."""


def open_progress_bar() -> TerminalBar | NotebookBar | None:
    """Returns the bar that suits where the program runs, or None if its output is piped."""
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if hasattr(shell, "kernel"):
        return NotebookBar()
    return TerminalBar() if sys.stderr.isatty() else None
