"""Takes the rows and pictures of the data out of a report's answers."""

import math
from typing import Any

from trainer.web.views import Json

_CELLS = 40  # of the grid along each axis, at most
_LEFT_OUT = "<left out of the report>"


def _on_grid(residuals: Json) -> Json:
    """Moves each point to the middle of a grid's cell, with one point for a cell, so that none is a row's value."""
    values = [*residuals["actual"], *residuals["predicted"]]
    span = max(values, default=0) - min(values, default=0) or max(map(abs, values), default=0) or 1
    step = 2.0 ** math.ceil(math.log2(span / _CELLS))
    points = zip(residuals["actual"], residuals["predicted"], strict=True)
    cells = sorted({tuple((math.floor(value / step) + 0.5) * step for value in point) for point in points})
    return residuals | {"actual": [cell[0] for cell in cells], "predicted": [cell[1] for cell in cells], "step": step}


def _figures(figures: Json) -> Json:
    kept = {name: value for name, value in figures.items() if name != "samples"}
    return kept | ({"residuals": list(map(_on_grid, figures["residuals"]))} if "residuals" in figures else {})


def model_without_data(model: Json) -> Json:
    """The pictures that hooks have saved go too, since they often show samples."""

    def member(own: Json) -> Json:
        return own | {
            "pictures": [],
            "diagnostics": {name: _figures(each) for name, each in own["diagnostics"].items()},
        }

    return model | ({"members": list(map(member, model["members"]))} if "members" in model else {})


def registry_without_data(registry: Json) -> Json:
    """A hook may have published a sample or a row, so of what is under `shared`, only single numbers stay."""

    def kept(path: str, value: Any) -> Any:
        return value if not path.startswith("shared.") or isinstance(value, int | float | None) else _LEFT_OUT

    return registry | (
        {"values": {k: kept(k, v) for k, v in registry["values"].items()}} if "values" in registry else {}
    )
