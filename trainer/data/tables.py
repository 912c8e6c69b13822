"""Reads a table's columns as features and targets."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl

from trainer.core.arguments import Natural, checked
from trainer.core.errors import UsageError, at
from trainer.core.log import logger
from trainer.core.names import counted, listed, squashed
from trainer.data import cells
from trainer.data.arrays import existing
from trainer.data.columns import ColumnReader, plain, summary
from trainer.data.delimited import DelimitedFile, Format
from trainer.data.frames import columns_of
from trainer.data.long_numbers import long_columns
from trainer.data.source import Schema, Source, chosen
from trainer.data.table_files import InMemory, TableFile, open_table
from trainer.data.targets import Targets, is_missing, read_targets
from trainer.data.time_zones import checked_zone
from trainer.data.units import is_row_of_units
from trainer.storage.headers import FORMAT

Names = str | Sequence[str]
PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def as_list(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


@dataclasses.dataclass
class _Plan:
    """The positions of the columns that are used."""

    names: list[str]
    inputs: list[int]
    outputs: list[int]
    literal: set[int]
    carried: list[int]
    weights: list[int]


class Table:
    """A CSV, TSV, Parquet, JSON, Excel or .npz file. The arguments are `[data.<name>]`'s keys."""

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
        sheet: str | None = None,
        day_first: bool | None = None,
        missing: Names = (),
        missing_target: Literal["error", "drop"] = "error",
        unknown: Literal["error", "zeros"] = "error",
        weights: str | None = None,
        positive: Any = None,
        multiline: bool = False,
        time_zone: str | None = None,
    ) -> None:
        self.time_zone = time_zone and checked_zone(time_zone)
        delimiter = {"tab": "\t", "\\t": "\t"}.get(delimiter or "", delimiter)
        if delimiter is not None and len(delimiter.encode()) != 1:
            raise UsageError(f"delimiter = {delimiter!r} should be one character")
        self.path, self._target, self._features = path, as_list(target), features
        self._ignore, self._categories, self._weights = as_list(ignore), categories, weights
        self.format = Format(delimiter, decimal, skip, encoding, header, multiline)
        self._sheet, self.day_first = sheet, day_first
        self._missing, self._drops = tuple(as_list(missing)), missing_target == "drop"
        self._unknown, self._positive = unknown, positive

    def open(self, expected: Sequence[str]) -> TableFile:
        return open_table(existing(self.path), self.format, self._sheet, expected)

    def names_in(self, file: TableFile) -> list[str]:
        if twice := [name for name, count in Counter(filter(None, file.names)).items() if count > 1]:
            raise UsageError(f"{self.path} has two columns named {twice[0]!r}; rename one")
        return [name or f"column {i + 1}" for i, name in enumerate(file.names)]

    def read(
        self,
        targets: Targets | None,
        known: Schema | None = None,
        carry: Names = (),
        group: str | None = None,
        first_format: int = FORMAT,
    ) -> Source:
        """With `known`, columns are matched to it by name. Without `targets`, only features are read.

        The cells are read by the rules of `known`, or else by those of the format that the run was begun in.
        """
        if targets is None:
            return _whole(list(self.pieces(known, carry, first_format)))
        if not (wanted := self._target or (known.targets if known else [])):
            raise UsageError(f'{self.path} needs a target, such as target = "label"')
        reader = self._reader(known, first_format)
        self.format = dataclasses.replace(self.format, first_format=reader.first_format)
        file, plan = self._planned(wanted, known, carry, group)
        if isinstance(file, DelimitedFile) and not reader.is_current:
            file.has_units = False  # such a row was data then
        has_text_labels = bool(known and known.labels and isinstance(known.labels[0], str))
        as_text = [*plan.literal, *plan.carried, *(plan.outputs if has_text_labels else ())]
        long = [i for i, c in zip(plan.inputs, known.columns, strict=True) if c.name in known.long] if known else []
        source = self._source(file, plan, file.read(as_text, plan.outputs + long), 0, targets, known, reader)
        reader.report(self.path.name)
        return source

    def pieces(self, known: Schema | None, carry: Names = (), first_format: int = FORMAT) -> Iterator[Source]:
        """The features of some rows at a time."""
        file, plan = self._planned([], known, carry, None)
        reader, start = self._reader(known, first_format), 0
        for columns in file.pieces():
            if known and not start and not isinstance(file, DelimitedFile) and _starts_with_units(columns):
                raise UsageError(f"{file.place(0)} holds units, and not a record; remove it")
            yield (source := self._source(file, plan, columns, start, None, known, reader))
            known, start = known or source.schema, start + len(source.inputs)
        if not start:
            raise UsageError(f"{self.path} has no rows")
        reader.report(self.path.name)

    def _reader(self, known: Schema | None, first_format: int) -> ColumnReader:
        rules = known or Schema([], first_format=first_format)
        missing = (*self._missing, *rules.missing)
        return ColumnReader(
            self.format.decimal, self.day_first, missing, rules.is_typed, rules.first_format, self.time_zone
        )

    def _planned(
        self, wanted: list[str], known: Schema | None, carry: Names, group: str | None
    ) -> tuple[TableFile, _Plan]:
        features = [column.name for column in known.columns] if known else []
        file = self.open([name for name in wanted if "*" not in name] or features)
        names = self.names_in(file)
        present = set(map(squashed, names))
        with at(str(self.path)):
            outputs, weights = chosen(wanted, names), chosen(as_list(self._weights) if wanted else [], names)
            if lacking := [name for name in features if squashed(name) not in present]:
                raise UsageError(f"it lacks the training data's column {listed(map(repr, lacking))}; add or rename it")
            literal = set(chosen(self._categories, names))
            if known:
                if len(inputs := chosen(features, names)) < len(features):
                    twins = [name for name in features if sum(squashed(name) == squashed(f) for f in features) > 1]
                    raise UsageError(f"it has only one column for {listed(twins)}; add the other")
                literal = {i for i, c in zip(inputs, known.columns, strict=True) if c.categories is not None}
            else:
                unwanted = [group] if group and self._features is None else []  # no group that is scored is trained on
                left_out = {*outputs, *weights, *chosen([*self._ignore, *unwanted], names)}
                usual = (i for i, name in enumerate(names) if not PANDAS_INDEX.fullmatch(name))
                inputs = [
                    i for i in (usual if self._features is None else chosen(self._features, names)) if i not in left_out
                ]
            return file, _Plan(names, inputs, outputs, literal, chosen(carry, names), weights)

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        """An error about a cell names the file already."""
        try:
            yield
        except UsageError as error:
            if not error.args[0].startswith(str(self.path)):
                error.prefix(str(self.path))
            raise

    def _source(
        self, file: TableFile, plan: _Plan, raw: list[Any], start: int, targets: Targets | None, known: Schema | None,
        reader: ColumnReader,
    ) -> Source:  # fmt: skip
        if any(isinstance(raw[i], np.ndarray) for i in plan.inputs + plan.outputs):
            return self._whole_arrays(raw, plan.inputs, plan.outputs)
        with self._blaming():
            used = {i: plain(cells.named(raw[i], plan.names[i])) for i in plan.inputs + plan.outputs + plan.weights}
            if len(sizes := set(map(len, used.values()))) > 1 or sizes == {0}:
                raise UsageError(f"{self.path} has " + ("no rows" if sizes == {0} else "columns of different lengths"))
            carried, kept = [raw[i].alias(plan.names[i]) for i in plan.carried], self._labelled(plan, used)
            if kept is not None:
                used, carried = {i: each[kept] for i, each in used.items()}, [each[kept] for each in carried]

            def place(row: int) -> str:
                return file.place(start + row if kept is None else kept[row])

            if not (inputs := [i for i in plan.inputs if known or self._is_feature(file, plan, i, used[i])]):
                raise UsageError("no column is left as a feature; check features, ignore and delimiter")
            open_ended = [used[i] for i in inputs + plan.outputs + plan.weights if i not in plan.literal]
            reader.begin(open_ended, place, getattr(file, "delimiter", "") == ";")
            read = [
                reader.feature(used[i], i in plan.literal, known.columns[n] if known else None)
                for n, i in enumerate(inputs)
            ]
            schema = Schema([], missing=self._missing, unknown=self._unknown, header=self.format.header)
            schema.first_format = reader.first_format
            schema = dataclasses.replace(known or schema, columns=[column for _, column in read])
            schema.targets, y = [plan.names[i] for i in plan.outputs], None
            for kind, names in summary(() if known else schema.columns).items():
                if names:
                    logger.info(f"{self.path.name}: read as {kind}: {listed(names)}")
            if targets:
                is_literal, columns = not plan.literal.isdisjoint(plan.outputs), [used[i] for i in plan.outputs]
                y, schema.labels = read_targets(columns, targets, known, is_literal, self._positive, reader)
            weights = next((_weights(used[i], reader) for i in plan.weights), None)
        features = [each for values, _ in read for each in values]
        if not known and reader.is_current:
            long = [column.name for column, each in zip(schema.features, features, strict=True) if _is_long(each)]
            schema.long = (*long, *(schema.targets if y is not None and y.dtype == np.float64 else ()))
        dtype = pl.Float64 if set(schema.long) - set((known or schema).targets) else pl.Float32
        x = pl.DataFrame([each.cast(dtype).alias(str(n)) for n, each in enumerate(features)])
        source = Source(x.to_numpy(order="c", writable=True), y, schema, place, carried, weights=weights)
        source.empty, source.day_first = None if targets else _empty_rows(raw), self.day_first
        source.has_spacers = (len(raw) > 1 and not isinstance(self, Frame)) or getattr(file, "has_units", False)
        source.kept = None if kept is None else kept.to_numpy()
        return source

    def _labelled(self, plan: _Plan, used: dict[int, pl.Series]) -> pl.Series | None:
        """The rows to keep, if some are dropped."""
        if not (self._drops and plan.outputs):
            return None
        lacks = (
            pl.DataFrame([is_missing(used[i]) for i in plan.outputs]).select(pl.any_horizontal(pl.all())).to_series()
        )
        if lacks.all():
            raise UsageError(f"no row has a value for {listed(plan.names[i] for i in plan.outputs)}; check target")
        if count := int(lacks.sum()):
            logger.info(f"{self.path.name}: left out {counted(count, 'row')} with no target")
        return (~lacks).arg_true() if count else None

    def _is_feature(self, file: TableFile, plan: _Plan, position: int, column: pl.Series) -> bool:
        if file.names[position] or not column.count():
            return bool(file.names[position])
        if self._features is None:
            name = plan.names[position]
            raise UsageError(f'{name} has no name; name it, or set ignore = ["{name}"]')
        return True

    def _whole_arrays(self, raw: list[Any], inputs: list[int], outputs: list[int]) -> Source:
        arrays = [np.asarray(each) for each in raw]
        if len(inputs) != 1 or len(outputs) > 1 or len({arrays[i].shape[:1] for i in inputs + outputs}) > 1:
            raise UsageError(f"{self.path}: choose one array as features, and one as long as target")
        return Source(arrays[inputs[0]], arrays[outputs[0]] if outputs else None)


class Frame(Table):
    """A pandas or Polars data frame, or records, read as a file's columns are."""

    def __init__(self, frame: Any, **options: Any) -> None:
        super().__init__(Path("the data frame"), **options)
        self._frame = frame

    def open(self, expected: Sequence[str]) -> TableFile:
        with at(str(self.path)):
            return InMemory(self.path, *columns_of(self._frame))


def _is_long(column: pl.Series) -> bool:
    return column.dtype != pl.Float32 and bool(long_columns(column.cast(pl.Float64).to_numpy()))


def _starts_with_units(columns: list[Any]) -> bool:
    flat = [each for each in columns if isinstance(each, pl.Series) and len(each) > 1]
    if not any(each.dtype == pl.String for each in flat):
        return False
    heads = [["" if cell is None or cell != cell else str(cell) for cell in each[:50].to_list()] for each in flat]
    first, *below = zip(*heads, strict=False)
    return is_row_of_units(first, below)


def _weights(column: pl.Series, reader: ColumnReader) -> Any:
    values: Any = reader.numbers(column, required=True)
    if (row := cells.first(~(values.cast(pl.Float64).is_finite() & (values >= 0)).fill_null(False))) is not None:
        raise UsageError(
            f"{reader.place(row)}, column {cells.name_of(column)}: the weight is {column[row]!r}; "
            "give a number from 0 up"
        )
    return values.cast(pl.Float32).to_numpy(writable=True)


def _empty_rows(columns: list[Any]) -> Any:
    found: Any = True
    for column in (each.alias("x") for each in columns if isinstance(each, pl.Series) and each.dtype != pl.Object):
        filled = cells.as_text(column) if column.dtype in (pl.String, pl.Float32, pl.Float64) else column
        found = found & filled.is_null().to_numpy()
        if not found.any():
            break
    return found if np.ndim(found) and found.any() else None


def _whole(pieces: list[Source]) -> Source:
    """Each piece numbers the categories that are new to it in its own way, so they are numbered again."""
    first = pieces[0]
    if len(pieces) == 1 or first.schema is None:
        return first
    known = {
        c.name: {value: n for n, value in enumerate(c.categories)}
        for c in first.schema.columns
        if c.categories is not None
    }
    for piece in pieces[1:]:
        for position, column in enumerate(piece.schema.features if piece.schema else ()):
            if column.categories:
                numbers = known[column.name]
                table = np.array([*(numbers.setdefault(value, len(numbers)) for value in column.categories), np.nan])
                piece.inputs[:, position] = table[np.nan_to_num(piece.inputs[:, position], nan=-1).astype(int)]
    columns = [
        dataclasses.replace(c, categories=tuple(known[c.name])) if c.name in known else c for c in first.schema.columns
    ]
    empty = np.concatenate([np.zeros(len(p.inputs), bool) if p.empty is None else p.empty for p in pieces])
    carried = [
        pl.concat(parts, how="vertical_relaxed")
        for parts in zip(*([c.to_frame() for c in p.carried] for p in pieces), strict=True)
    ]
    return dataclasses.replace(
        first, inputs=np.concatenate([piece.inputs for piece in pieces]), empty=empty,
        schema=dataclasses.replace(first.schema, columns=columns), carried=[each.to_series() for each in carried],
    )  # fmt: skip
