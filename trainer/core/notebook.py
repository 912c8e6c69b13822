"""Detects the running IPython cell, and undoes what a cell added to a run when that cell is executed again."""

import sys
from collections.abc import Callable
from typing import NamedTuple


class Cell(NamedTuple):
    """One execution of a notebook's cell, or of an input at IPython's prompt."""

    identity: str  # This is the cell's id or, where the notebook gives none, its text.
    execution: int


def current_cell() -> Cell | None:
    """Returns the cell that is being executed, or None outside IPython."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return None
    request = getattr(shell, "parent_header", None) or {}
    cell_id = request.get("metadata", {}).get("cellId")
    return Cell(cell_id or shell.history_manager.input_hist_raw[-1], shell.execution_count)


class CellAdditions:
    """A record of which cell added each hook and scorer to a run, keyed by kind and name."""

    def __init__(self) -> None:
        self._cells: dict[tuple[str, ...], Cell] = {}

    def remove_stale(self, key: tuple[str, ...] | None, remove: Callable[..., None]) -> None:
        """Removes what an earlier execution added under `key`, and all that this cell added when it last ran."""
        current = current_cell()
        if current is None:
            return
        for old_key, cell in list(self._cells.items()):
            is_earlier = cell.execution != current.execution
            if is_earlier and (old_key == key or cell.identity == current.identity):
                del self._cells[old_key]
                remove(*old_key)

    def record(self, key: tuple[str, ...]) -> None:
        """Records that the current cell, if there is one, has added `key`."""
        if cell := current_cell():
            self._cells[key] = cell
