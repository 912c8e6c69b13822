"""What an exported file says of its inputs and outputs, so that a service can feed it raw records."""

import json
from typing import Any

from trainer.data.schema import NA_VALUES, Column
from trainer.models.model import Model
from trainer.models.program_module import columns_by_input, has_one_probability


def metadata_of(model: Model) -> dict[str, str]:
    """Returns each value as JSON, and leaves out those that are empty."""
    metadata = {"labels": model.labels, "threshold": model.threshold, "outputs": _outputs(model)}
    metadata |= _table_metadata(model) if model.preprocess.schema else {}
    return {key: json.dumps(value) for key, value in metadata.items() if value}


def _outputs(model: Model) -> dict[str, list[str]]:
    """Returns the names of each output's columns, which are those that `trainer predict` writes."""
    schema = model.preprocess.schema
    targets = schema.targets if schema else []
    labels = [f"probability_{label}" for label in model.labels or ()]
    if has_one_probability(model):
        return {"predictions": labels[1:], "probabilities": labels}
    if model.quantiles:
        return {"predictions": model.quantiles.names}
    if labels and model.link != "sigmoid":
        return {"predictions": labels}
    if len(targets) > 1:
        return {"predictions": [f"prediction_{name}" for name in targets]}
    return {"predictions": ["prediction"]} if targets and model.link in ("none", "rate") else {}


def _table_metadata(model: Model) -> dict[str, Any]:
    from trainer.data.tables import prose  # Polars takes a while to import.
    from trainer.data.tables.cells import MISSING_WORDS

    assert model.preprocess.schema
    columns = columns_by_input(model)
    numbers, categories, dates, texts = (columns.get(name, []) for name in ("inputs", "categories", "dates", "texts"))
    used = model._used_categories()

    def names_of(column: Column) -> list[str]:
        return [(column.categories or ())[position] for position in used[column.name]]

    markers = {text.strip().lower() for text in model.preprocess.schema.missing}
    return {
        "columns": [column.name for column in numbers],
        "categories": {column.name: names_of(column) for column in categories},
        "dates": [column.name for column in dates],
        "texts": {column.name: column.slots for column in texts},
        "units": {column.name: column.unit for column in numbers if column.unit},
        "time_zones": {column.name: column.zone for column in dates if column.zone},
        "day_first": {column.name: column.day_first for column in dates if column.day_first is not None},
        "missing": sorted({*MISSING_WORDS, *markers}),
        "missing_categories": ["", *sorted(NA_VALUES)] if categories else None,
        "tokens": prose.RULE if texts else None,
    }
