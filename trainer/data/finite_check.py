"""Finds the cell that is to blame for a NaN or an infinity in the preprocessed data."""

import math
from typing import Any

from torch import Tensor

from trainer.core.errors import UsageError
from trainer.data.conversion import numeric_tensor
from trainer.data.schema import Schema
from trainer.data.source import Source


def check_finite(values: Any, source: Source, rows: Tensor | None, what: str, raw: Any) -> None:
    """Raises an error that names the cell behind the first value that is not finite.

    `values` are the `rows` of `raw` after preprocessing, and `what` is "input" or "target".
    """
    if not isinstance(values, Tensor) or not values.is_floating_point():
        return
    if what == "target" and not source.schema:  # Outside a table, the user's loss may give NaN targets a meaning.
        return
    if math.isfinite(values.sum()):
        return
    is_bad = ~values.isfinite().reshape(len(values), -1).all(1)
    if not is_bad.any():  # Only the sum overflowed.
        return
    row = int(is_bad.nonzero()[0])
    if rows is not None:
        row = int(rows[row])
    cells = numeric_tensor(raw[row : row + 1]).flatten()
    bad_cells = (~cells.isfinite()).nonzero().flatten().tolist()
    if not bad_cells:
        raise UsageError(f"{source.place(row)}: preprocessing gave an {what} that is not finite")
    where = f"{source.place(row)}, {_name_of_element(source.schema, what, bad_cells[0])}"
    if cells[bad_cells[0]].isinf():
        raise UsageError(f"{where}: the value is infinite, or too large for float32; mend it")
    remedy = "train with impute among the preprocessing" if what == "input" else 'set missing_target = "drop"'
    raise UsageError(f"{where}: the value is missing; fill it in, or {remedy}")


def _name_of_element(schema: Schema | None, what: str, position: int) -> str:
    names: list[str] = []
    if schema:
        names = [column.source_name for column in schema.features] if what == "input" else schema.targets
    return f"column {names[position]}" if names else f"element {position}"
