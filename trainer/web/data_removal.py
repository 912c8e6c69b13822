"""Removes the rows and pictures of the training data from a report, so that it can be shared."""

import math

from trainer.web.folders import Json

_CELLS = 40  # The grid has at most this many cells along each axis.
_LEFT_OUT = "<left out of the report>"


def _snap_to_grid(residuals: Json) -> Json:
    """Moves each point to the middle of a grid's cell, with one point for a cell, so that none is a row's value."""
    values = [*residuals["actual"], *residuals["predicted"]]
    span = max(values, default=0) - min(values, default=0) or max(map(abs, values), default=0) or 1
    step = 2.0 ** math.ceil(math.log2(span / _CELLS))
    points = zip(residuals["actual"], residuals["predicted"], strict=True)
    cells = sorted({tuple((math.floor(value / step) + 0.5) * step for value in point) for point in points})
    return residuals | {"actual": [cell[0] for cell in cells], "predicted": [cell[1] for cell in cells], "step": step}


def _figures_without_data(figures: Json) -> Json:
    kept = {name: value for name, value in figures.items() if name != "samples"}
    if "residuals" in figures:
        kept["residuals"] = list(map(_snap_to_grid, figures["residuals"]))
    return kept


def model_without_data(model: Json) -> Json:
    """Removes the samples and exact residuals, and also the pictures that hooks saved, which often show samples."""
    if "sets" not in model:
        return model
    sets = {
        name: each | {"reports": list(map(_figures_without_data, each["reports"]))}
        for name, each in model["sets"].items()
    }
    return model | {"sets": sets, "pictures": []}


def registry_without_data(registry: Json) -> Json:
    """Keeps only the single numbers under `shared`, since a hook may have published a sample or a row there."""
    if "values" not in registry:
        return registry
    values = {}
    for path, value in registry["values"].items():
        is_safe = not path.startswith("shared.") or isinstance(value, int | float | None)
        values[path] = value if is_safe else _LEFT_OUT
    return registry | {"values": values}
