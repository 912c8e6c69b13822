"""Writes predictions as CSV, TSV or Parquet tables."""

import csv
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import counted
from trainer.data.source import Source
from trainer.models.model import Model, Predictions
from trainer.storage.atomic import atomic_write
from trainer.storage.output_files import check_output

_FORMULA = r"^\s*[=+@-]|^[\t\r]"
_NUMBER = r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"


def _escape_formulas(text: pl.Series) -> pl.Series:
    """Puts an apostrophe before each cell that a spreadsheet would run as a formula, which makes it text."""
    name = text.name
    text = text.alias("text")  # Polars would take a name such as `^a.*$` for a pattern.
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return ("'" + text).zip_with(is_formula.fill_null(False), text).alias(name)


def _escaped_frame(columns: Sequence[pl.Series]) -> pl.DataFrame:
    """Returns the columns as a frame in which neither a cell nor a column's name can be taken for a formula."""
    frame = pl.DataFrame([_escape_formulas(column) if column.dtype == pl.String else column for column in columns])
    frame.columns = _escape_formulas(pl.Series([column.name for column in columns])).to_list()
    return frame


def _separator(path: Path) -> str:
    return "\t" if path.suffix.lower() == ".tsv" else ","


def write_table(chunks: Iterable[Sequence[pl.Series]], path: Path) -> int:
    """Writes each chunk of columns as it comes, and returns the number of rows."""
    rows = 0
    is_parquet = path.suffix.lower() == ".parquet"
    with atomic_write(path) as partial, partial.open("wb") as file, TemporaryDirectory(dir=path.parent) as parts:
        try:
            for number, columns in enumerate(chunks):
                names = [column.name for column in columns]
                if len(set(names)) < len(names):
                    twice = max(names, key=names.count)
                    raise UsageError(f"{path} would have two columns named {twice}; rename the input's")
                if is_parquet:
                    pl.DataFrame(columns).write_parquet(f"{parts}/{number:012d}")
                else:
                    text = _escaped_frame(columns).write_csv(separator=_separator(path), include_header=number == 0)
                    file.write(text.encode())
                rows += len(columns[0])
            if is_parquet:
                scans = [pl.scan_parquet(part, glob=False) for part in sorted(Path(parts).iterdir())]
                pl.concat(scans, how="vertical_relaxed").sink_parquet(file)
        except pl.exceptions.PolarsError as error:
            raise OSError(str(error)) from error
    return rows


def _holds_predictions(carry: Sequence[str], path: Path) -> bool:
    """Returns whether the file has only columns that `predict` writes, so overwriting it loses no user's data."""
    try:
        if path.suffix.lower() == ".parquet":
            names = pl.scan_parquet(path, glob=False).collect_schema().names()
        else:
            with path.open(encoding="utf-8", newline="") as file:
                names = next(csv.reader(file, delimiter=_separator(path)), [])
    except (pl.exceptions.PolarsError, UnicodeError, csv.Error):
        return False
    is_predicted = [
        name == "prediction" or name.startswith(("prediction_", "probability_", "quantile_")) for name in names
    ]
    if not any(is_predicted):
        return False
    # The columns before the predictions are identifiers, which this call or an earlier one has copied from the input.
    identifiers = is_predicted.index(True)
    return all(is_predicted[identifiers:]) and identifiers <= max(1, len(carry))


def write_predictions(
    model: Model, input: Path, out: Path, carry: Sequence[str], format: dict[str, Any], allow_shift: bool
) -> int:
    """Predicts for the file `input` in chunks, in constant memory, and returns the number of rows written to `out`."""
    out = check_output(out, "a table of predictions", functools.partial(_holds_predictions, carry))
    empty = 0

    def chunks() -> Iterator[list[pl.Series]]:
        nonlocal empty
        for source, values in model._predict_file(input, carry, format, allow_shift):
            empty += int(values.reshape(len(values), -1)[:, 0].isnan().sum())
            yield [*_carried_columns(source), *prediction_columns(model, model._to_predictions(values))]

    rows = write_table(chunks(), out)
    if empty:
        logger.warning(f"{input.name} has {counted(empty, 'empty row')}, left empty in {out.name} too")
    return rows


def _carried_columns(source: Source) -> list[pl.Series]:
    """Returns the columns that identify each row: the pictures' file names, or those that the user asked to keep."""
    return [pl.Series("file", source.files)] if source.files else list(source.carried or ())


def prediction_columns(model: Model, predictions: Predictions) -> list[pl.Series]:
    """Returns a classifier's columns `prediction` and `probability_<label>`, or those for numbers or quantiles."""
    needs_float64 = any("targets" in part.preprocess.long for part, _ in model._weighted_members())
    tensor = predictions.values if needs_float64 else predictions.values.float()
    values = tensor.reshape(len(tensor), -1).numpy()
    width = values.shape[1]
    schema = model.preprocess.schema
    if model.quantiles and len(names := model.quantiles.names) == width:
        return [pl.Series(name, column, nan_to_null=True) for name, column in zip(names, values.T, strict=True)]
    if predictions.labels is None:
        targets: Any = schema.targets if schema and len(schema.targets) == width else range(width)
        return [
            pl.Series(f"prediction_{name}" if width > 1 else "prediction", values[:, i], nan_to_null=True)
            for i, name in enumerate(targets)
        ]
    if predictions.values.ndim > 2:
        raise UsageError("the network labels each time step, which a table cannot hold; use trainer.load_model")
    named = model.labels or []
    labels = [*named, *range(len(named), max(2, width))]  # A class without a label is known by its number.
    shares = values.T if width > 1 else (1 - values[:, 0], values[:, 0])
    probabilities = [
        pl.Series(f"probability_{label}", share, nan_to_null=True) for label, share in zip(labels, shares, strict=False)
    ]
    return [pl.Series("prediction", predictions.labels), *probabilities]
