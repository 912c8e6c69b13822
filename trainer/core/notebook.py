"""Whether code is running in a notebook's cell, or at IPython's prompt, and what a second run of that cell undoes."""

import sys
from collections.abc import Callable
from typing import NamedTuple


class Cell(NamedTuple):
    identity: str  # its id or, where the notebook gives none, its text
    execution: int


def current_cell() -> Cell | None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return None
    given = (getattr(shell, "parent_header", None) or {}).get("metadata", {}).get("cellId")
    return Cell(given or shell.history_manager.input_hist_raw[-1], shell.execution_count)


class Additions:
    """What cells have added to a run, by kind and name."""

    def __init__(self) -> None:
        self._cells: dict[tuple[str, ...], Cell] = {}

    def make_way(self, key: tuple[str, ...] | None, remove: Callable[..., None]) -> None:
        """Removes what an earlier execution added under `key`, and all that this cell added when it last ran."""
        if now := current_cell():
            for old, cell in list(self._cells.items()):
                if cell.execution != now.execution and (old == key or cell.identity == now.identity):
                    del self._cells[old]
                    remove(*old)

    def note(self, key: tuple[str, ...]) -> None:
        if cell := current_cell():
            self._cells[key] = cell
