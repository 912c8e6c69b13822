"""Predictions as tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from trainer.core.errors import UsageError
from trainer.data.source import Source
from trainer.models.model import Model, Predictions
from trainer.storage.atomic import replacing

_FORMULA = r"^\s*[=+@-]|^[\t\r]"
_NUMBER = r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"


def _inert(text: pl.Series) -> pl.Series:
    """A spreadsheet takes a cell that starts with an apostrophe as text, and never as a formula."""
    name, text = text.name, text.alias("text")  # Polars would take a name such as `^a.*$` for a pattern
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return ("'" + text).zip_with(is_formula.fill_null(False), text).alias(name)


def write_table(columns: Sequence[pl.Series], path: Path) -> None:
    names = [column.name for column in columns]
    if len(set(names)) < len(names):
        raise UsageError(f"{path} would have two columns named {max(names, key=names.count)}; rename the input's")
    with replacing(path) as partial:
        try:
            if path.suffix.lower() == ".parquet":
                pl.DataFrame(columns).write_parquet(partial)
            else:
                frame = pl.DataFrame([_inert(c) if c.dtype == pl.String else c for c in columns])
                frame.columns = _inert(pl.Series(names)).to_list()
                frame.write_csv(partial, separator="\t" if path.suffix.lower() == ".tsv" else ",")
        except pl.exceptions.PolarsError as error:
            raise OSError(str(error)) from error


def carried_columns(source: Source) -> list[pl.Series]:
    return [pl.Series("file", source.files)] if source.files else list(source.carried or ())


def prediction_columns(model: Model, predictions: Predictions) -> list[pl.Series]:
    """`prediction`, and `probability_<label>` for each class; or `prediction_<target>` for each."""
    values = predictions.values.float().reshape(len(predictions.values), -1).numpy()
    width, schema = values.shape[1], model.preprocess.schema
    if predictions.labels is None:
        names: Any = schema.targets if schema and len(schema.targets) == width else range(width)
        return [
            pl.Series(f"prediction_{name}" if width > 1 else "prediction", values[:, i]) for i, name in enumerate(names)
        ]
    if predictions.values.ndim > 2:
        raise UsageError("the network labels each time step, which a table cannot hold; use trainer.load_model")
    labels = [*(model.labels or ()), *range(len(model.labels or ()), max(2, width))]
    shares = values.T if width > 1 else (1 - values[:, 0], values[:, 0])
    probabilities = [pl.Series(f"probability_{label}", share) for label, share in zip(labels, shares, strict=False)]
    return [pl.Series("prediction", predictions.labels), *probabilities]
