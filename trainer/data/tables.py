"""Reads a table's columns as features and targets."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl

from trainer.core.arguments import Natural, checked
from trainer.core.errors import UsageError, at
from trainer.core.log import logger
from trainer.core.names import listed, squashed
from trainer.data import cells
from trainer.data.arrays import existing
from trainer.data.delimited import DelimitedFile, Format
from trainer.data.source import Column, Schema, Source, chosen

_FEW_ROWS = 20  # in a table so small, text may differ in every row without being an identifier
Names = str | Sequence[str]
Targets = Literal["classes", "binary", "numbers", "any"]  # what the loss takes


def _as_list(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


class Table:
    """A CSV, TSV, Parquet, JSON Lines or .npz file. The arguments are `[data.<name>]`'s keys."""

    @checked
    def __init__(
        self,
        path: Path,
        target: Names | None = None,
        features: Names | None = None,
        ignore: Names = (),
        categories: Names = (),
        delimiter: str | None = None,
        decimal: Literal[".", ","] | None = None,
        skip: Natural | None = None,
        encoding: str = "utf-8",
        header: bool = True,
    ) -> None:
        delimiter = {"tab": "\t", "\\t": "\t"}.get(delimiter or "", delimiter)
        if delimiter is not None and len(delimiter.encode()) != 1:
            raise UsageError(f"delimiter = {delimiter!r} should be one character")
        self._path, self._target, self._features = existing(path), _as_list(target), features
        self._ignore, self._categories = ignore, categories
        self._format = Format(delimiter, decimal, skip, encoding, header)
        self._file: DelimitedFile | None = None
        self._mark: str = decimal or "."

    def read(
        self, targets: Targets | None, known: Schema | None = None, carry: Names = (), group: str | None = None
    ) -> Source:
        """With `known`, columns are matched to it by name. Without `targets`, only features are read."""
        if group and self._features is None:  # no group that is scored was trained on
            self._ignore = [*_as_list(self._ignore), group]
        wanted = (self._target or (known.targets if known else [])) if targets else []
        if targets and not wanted:
            raise UsageError(f'{self._path} needs a target, such as target = "label"')
        features = [column.name for column in known.columns] if known else []
        names, frame = self._open([name for name in wanted if "*" not in name] or features)
        present = set(map(squashed, names))
        with at(str(self._path)):
            outputs = chosen(wanted, names)
            if lacking := [name for name in features if squashed(name) not in present]:
                raise UsageError(f"it lacks the training data's column {listed(map(repr, lacking))}; add or rename it")
            inputs = chosen(features, names) if known else self._choose_features(names, outputs)
            literal = chosen(self._categories, names)
            carried = chosen(carry, names)
        if isinstance(frame, dict):
            arrays = list(frame.values())
            if any(arrays[i].ndim != 1 for i in inputs + outputs):
                return self._whole_arrays(arrays, inputs, outputs)
            frame = {key: values for key, values in frame.items() if values.ndim == 1}
        if known:
            literal = [i for i, c in zip(inputs, known.columns, strict=True) if c.categories is not None]
        has_text_labels = bool(known and known.labels and isinstance(known.labels[0], str))
        as_text = [*literal, *carried, *(outputs if has_text_labels else ())]
        columns = self._columns(names, frame, as_text, outputs)
        self._drop_unnamed(names, columns, inputs)
        if not inputs:
            raise UsageError(f"{self._path}: no column is left as a feature; check features, ignore and delimiter")
        used = {i: _plain(columns[i], i in as_text) for i in inputs + outputs}
        open_ended = [column for i, column in used.items() if i not in literal]
        has_text = any(column.dtype == pl.String for column in open_ended)
        suspects_commas = bool(self._file and self._file.delimiter == ";")
        if has_text and not self._format.decimal and self._may_have_commas(open_ended, suspects_commas):
            self._mark = cells.decimal_mark(open_ended, self._place, suspects_commas)
        read = [self._feature(used[i], i in literal, known.columns[n] if known else None) for n, i in enumerate(inputs)]
        schema = Schema([column for _, column in read], [names[i] for i in outputs])
        if not known and (text := [f"{c.name} ({len(c.categories)})" for c in schema.columns if c.categories]):
            logger.info(f"{self._path.name}: read as categories: {listed(text)}")
        y = (
            self._targets([used[i] for i in outputs], targets, known, schema, literal=bool(set(outputs) & set(literal)))
            if targets
            else None
        )
        x = pl.DataFrame([values.cast(pl.Float32).alias(str(n)) for n, (values, _) in enumerate(read)])
        return Source(
            x.to_numpy(order="c", writable=True), y, schema, self._place, [columns[i].alias(names[i]) for i in carried]
        )

    @staticmethod
    def _may_have_commas(columns: list[pl.Series], suspects_commas: bool) -> bool:
        text = (column for column in columns if column.dtype == pl.String)
        return suspects_commas or any(column.str.contains(r"\d,\d").any() for column in text)

    def _place(self, row: int) -> str:
        return self._file.place(row) if self._file else f"{self._path}, row {row + 1}"

    def _load(self) -> Any:
        """The file's columns, unless it is delimited text."""
        path = self._path
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        frame: Any = None
        try:
            if suffix in (".parquet", ".pq"):
                frame = pl.read_parquet(path, glob=False)
            elif suffix in (".jsonl", ".ndjson"):
                with path.open("rb") as file:
                    frame = pl.read_ndjson(file.read().removeprefix(b"\xef\xbb\xbf"), infer_schema_length=None)
            elif suffix == ".npz":
                with np.load(path, allow_pickle=False) as archive:
                    frame = dict(archive)
        except (pl.exceptions.PolarsError, OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UsageError(f"cannot read {path}: {str(error).splitlines()[0]}") from None
        if suffix in (".xls", ".xlsx", ".ods", ".json", ".npy"):
            raise UsageError(f"{path} is not a table that can be read; save it as CSV, Parquet or JSON Lines")
        return frame

    def _open(self, expected: list[str]) -> tuple[list[str], Any]:
        path, frame = self._path, self._load()
        if frame is None:
            self._file = DelimitedFile(path, self._format, expected if self._format.header else ())
        names = self._file.names if self._file else list(getattr(frame, "columns", frame))
        if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
            raise UsageError(f"{path} has two columns named {twice[0]!r}; rename one")
        return [name or f"column {i + 1}" for i, name in enumerate(names)], frame

    def _choose_features(self, names: list[str], outputs: list[int]) -> list[int]:
        picked = range(len(names)) if self._features is None else chosen(self._features, names)
        left_out = {*outputs, *chosen(self._ignore, names)}
        return [i for i in picked if i not in left_out]

    def _columns(self, names: list[str], frame: Any, as_text: list[int], exact: list[int]) -> dict[int, pl.Series]:
        if self._file:
            frame = self._file.read(as_text, exact)
            columns = {i: cells.named(column, names[i]) for i, column in enumerate(frame)}
        else:
            keys = getattr(frame, "columns", frame)
            columns = {i: cells.named(pl.Series(frame[name]), name) for i, name in enumerate(names) if name in keys}
        if len(sizes := {len(column) for column in columns.values()}) > 1 or 0 in sizes:
            raise UsageError(f"{self._path} has " + ("no rows" if sizes == {0} else "columns of different lengths"))
        return columns

    def _drop_unnamed(self, names: list[str], columns: dict[int, pl.Series], inputs: list[int]) -> None:
        for i in [i for i in inputs if self._file and not self._file.names[i]]:
            if _plain(columns[i], False).count() == 0:
                inputs.remove(i)
            elif self._features is None:
                raise UsageError(f'{self._path}: {names[i]} has no name; name it, or set ignore = ["{names[i]}"]')

    def _whole_arrays(self, arrays: list[Any], inputs: list[int], outputs: list[int]) -> Source:
        if len(inputs) != 1 or len(outputs) > 1 or len({arrays[i].shape[:1] for i in inputs + outputs}) > 1:
            raise UsageError(f"{self._path}: choose one array as features, and one as long as target")
        return Source(arrays[inputs[0]], arrays[outputs[0]] if outputs else None)

    def _numbers(self, column: pl.Series, required: bool) -> pl.Series | None:
        if column.dtype != pl.String:
            return column
        return cells.numbers(column, self._mark, self._place, required)

    def _feature(self, column: pl.Series, literal: bool, known: Column | None) -> tuple[pl.Series, Column]:
        name = known.name if known else cells.name_of(column)
        if not literal and (values := self._numbers(column, required=known is not None)) is not None:
            return values, Column(name)
        with at(str(self._path)):
            codes, values_seen = cells.categories(column, known.categories if known else None, literal)
        if known is None and not literal and len(values_seen) == len(column) > _FEW_ROWS:
            raise UsageError(f"{self._path}: column {name} is text that differs in every row; list it in ignore")
        return codes, Column(name, values_seen)

    def _targets(
        self, columns: list[pl.Series], kind: Targets, known: Schema | None, schema: Schema, literal: bool
    ) -> Any:
        labels = known.labels if known else None
        is_text = literal or bool(labels and isinstance(labels[0], str))
        needs_numbers = kind == "numbers" or len(columns) > 1 or known is not None
        read = [None if is_text else self._numbers(column, needs_numbers) for column in columns]
        column, values = columns[0], read[0]
        if values is not None and (len(columns) > 1 or not (labels or (known is None and _are_classes(values, kind)))):
            return pl.DataFrame(read).cast(pl.Float32).to_numpy(order="c", writable=True)
        values = column if values is None else values.cast(pl.Float64).fill_nan(None)
        if values.has_nulls():
            row = values.is_null().arg_true()[0]
            raise UsageError(
                f"{self._place(row)}, column {cells.name_of(column)}: the label is missing; "
                "fill it in, or remove the row"
            )
        if values.dtype == pl.String:
            with at(str(self._path)):
                codes, found = cells.categories(values, labels, literal)
            schema.labels = labels or list(found)
        else:
            schema.labels = labels or self._number_labels(values)
            places = {float(label): code for code, label in enumerate(schema.labels)}
            codes = values.replace_strict(places, default=len(places))
        if len(strays := (codes >= len(schema.labels)).arg_true()):
            raise UsageError(
                f"{self._place(strays[0])}, column {cells.name_of(column)}: the label {column[strays[0]]!r} "
                f"is not among the training data's: {listed(schema.labels)}"
            )
        if kind == "binary" and len(schema.labels) != 2:
            raise UsageError(
                f"{self._path}: binary_cross_entropy needs two labels, but column {cells.name_of(column)} has "
                f"{len(schema.labels)} ({listed(schema.labels)}); use cross_entropy"
            )
        return codes.cast(pl.Int64).to_numpy(writable=True)

    def _number_labels(self, values: pl.Series) -> list[int]:
        if len(fractions := (~values.is_finite() | (values != values.round())).arg_true()):
            raise UsageError(
                f"{self._place(fractions[0])}, column {cells.name_of(values)}: {values[fractions[0]]} is not a class; "
                'to predict numbers, use [loss] type = "squared_error"'
            )
        found = [int(value) for value in values.unique().sort()]
        return list(range(found[-1] + 1)) if found[0] == 0 and found[-1] < 2 * len(found) else found


class Frame(Table):
    """A pandas or Polars data frame of features, read as a file's columns are."""

    def __init__(self, frame: Any) -> None:
        self._frame, self._path, self._file, self._format = frame, Path("the data frame"), None, Format()
        self._target, self._features, self._ignore, self._categories, self._mark = [], None, (), (), "."

    def _load(self) -> Any:
        def series(name: Any) -> pl.Series:
            values = self._frame[name].to_numpy()
            if values.dtype.kind != "O":
                return pl.Series(str(name), values)
            texts = [None if v is None or str(v) in ("nan", "<NA>") else str(v) for v in values]
            return pl.Series(str(name), texts, pl.String)

        if len(set(self._frame.columns)) < len(self._frame.columns):
            raise UsageError("the data frame has two columns of one name; rename one")
        return (
            self._frame
            if isinstance(self._frame, pl.DataFrame)
            else pl.DataFrame(list(map(series, self._frame.columns)))
        )


def _are_classes(values: pl.Series, kind: Targets) -> bool:
    if kind == "binary":  # anything else between 0 and 1 is a probability
        return not values.is_between(0, 1).all() or bool(
            values.cast(pl.Float64).is_in([0.0, 1.0]).all() and values.n_unique() == 2
        )
    return kind == "classes"


def _plain(column: pl.Series, as_text: bool) -> pl.Series:
    """Numbers, or text without stray spaces."""
    if column.dtype.is_nested() or column.dtype.is_temporal() or column.dtype in (pl.Binary, pl.Object):
        raise UsageError(
            f"column {cells.name_of(column)} holds {column.dtype}; turn it into numbers, or list it in ignore"
        )
    if column.dtype.is_numeric() and not as_text:
        return column if column.dtype.is_float() else column.cast(pl.Float64)
    return cells.stripped(column.cast(pl.String))
