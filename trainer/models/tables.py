"""Predictions as tables."""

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
from trainer.storage.atomic import replacing
from trainer.storage.outputs import check_output

_FORMULA = r"^\s*[=+@-]|^[\t\r]"
_NUMBER = r"^[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?$"


def _inert(text: pl.Series) -> pl.Series:
    """A spreadsheet takes a cell that starts with an apostrophe as text, and never as a formula."""
    name, text = text.name, text.alias("text")  # Polars would take a name such as `^a.*$` for a pattern
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return ("'" + text).zip_with(is_formula.fill_null(False), text).alias(name)


def write_table(pieces: Iterable[Sequence[pl.Series]], path: Path) -> int:
    """Writes each piece's rows as it comes, and returns how many there were."""
    rows, is_parquet = 0, path.suffix.lower() == ".parquet"
    with replacing(path) as partial, partial.open("wb") as file, TemporaryDirectory(dir=path.parent) as parts:
        try:
            for number, columns in enumerate(pieces):
                names = [column.name for column in columns]
                if len(set(names)) < len(names):
                    twice = max(names, key=names.count)
                    raise UsageError(f"{path} would have two columns named {twice}; rename the input's")
                if is_parquet:
                    pl.DataFrame(columns).write_parquet(f"{parts}/{number:012d}")
                else:
                    frame = pl.DataFrame([_inert(c) if c.dtype == pl.String else c for c in columns])
                    frame.columns = _inert(pl.Series(names)).to_list()
                    separator = "\t" if path.suffix.lower() == ".tsv" else ","
                    file.write(frame.write_csv(separator=separator, include_header=not number).encode())
                rows += len(columns[0])
            if is_parquet:
                scans = [pl.scan_parquet(part, glob=False) for part in sorted(Path(parts).iterdir())]
                pl.concat(scans, how="vertical_relaxed").sink_parquet(file)
        except pl.exceptions.PolarsError as error:
            raise OSError(str(error)) from error
    return rows


def _holds_predictions(carry: Sequence[str], path: Path) -> bool:
    """Whether the file has only columns that `predict` writes, so that overwriting it loses none of the user's own."""
    try:
        if path.suffix.lower() == ".parquet":
            names = pl.scan_parquet(path, glob=False).collect_schema().names()
        else:
            with path.open(encoding="utf-8", newline="") as file:
                names = next(csv.reader(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ","), [])
    except (pl.exceptions.PolarsError, UnicodeError, csv.Error):
        return False
    is_made = [name == "prediction" or name.startswith(("prediction_", "probability_")) for name in names]
    if not any(is_made) or not all(is_made[is_made.index(True) :]):
        return False
    return is_made.index(True) <= max(1, len(carry))  # which are identifiers, as this call or an earlier one copies


def write_predictions(
    model: Model, input: Path, out: Path, carry: Sequence[str], format: dict[str, Any], allow_shift: bool
) -> int:
    """Its memory does not grow with the input."""
    out = check_output(out, "a table of predictions", functools.partial(_holds_predictions, carry))
    empty = 0

    def pieces() -> Iterator[list[pl.Series]]:
        nonlocal empty
        for source, values in model._stream(input, carry, format, allow_shift):
            empty += int(values.reshape(len(values), -1)[:, 0].isnan().sum())
            yield [*carried_columns(source), *prediction_columns(model, model._labelled(values))]

    rows = write_table(pieces(), out)
    if empty:
        logger.warning(f"{input.name} has {counted(empty, 'empty row')}, left empty in {out.name} too")
    return rows


def carried_columns(source: Source) -> list[pl.Series]:
    return [pl.Series("file", source.files)] if source.files else list(source.carried or ())


def prediction_columns(model: Model, predictions: Predictions) -> list[pl.Series]:
    """`prediction`, and `probability_<label>` for each class; or `prediction_<target>` for each."""
    are_long = any("targets" in part.preprocess.long for part, _ in model._parts())
    values = (
        (predictions.values if are_long else predictions.values.float()).reshape(len(predictions.values), -1).numpy()
    )
    width, schema = values.shape[1], model.preprocess.schema
    if predictions.labels is None:
        names: Any = schema.targets if schema and len(schema.targets) == width else range(width)
        return [
            pl.Series(f"prediction_{name}" if width > 1 else "prediction", values[:, i], nan_to_null=True)
            for i, name in enumerate(names)
        ]
    if predictions.values.ndim > 2:
        raise UsageError("the network labels each time step, which a table cannot hold; use trainer.load_model")
    labels = [*(model.labels or ()), *range(len(model.labels or ()), max(2, width))]
    shares = values.T if width > 1 else (1 - values[:, 0], values[:, 0])
    probabilities = [
        pl.Series(f"probability_{label}", share, nan_to_null=True) for label, share in zip(labels, shares, strict=False)
    ]
    return [pl.Series("prediction", predictions.labels), *probabilities]
