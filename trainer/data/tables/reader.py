"""Reads a table as features and targets: opens the file, selects its columns, and builds a `Source` of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import polars as pl

from trainer.core.arguments import Natural, checked
from trainer.core.errors import UsageError, error_context
from trainer.data.array_files import existing_file
from trainer.data.schema import Schema
from trainer.data.source import Source
from trainer.data.tables.columns import ColumnReader
from trainer.data.tables.concatenation import concatenate_chunks
from trainer.data.tables.files.frames import columns_of
from trainer.data.tables.files.opening import open_table
from trainer.data.tables.files.records import RecordFile
from trainer.data.tables.files.table_file import FileOptions, InMemoryTable, TableFile
from trainer.data.tables.files.units_row import is_row_of_units
from trainer.data.tables.options import ColumnOptions, Names, as_list
from trainer.data.tables.selection import ColumnSelection, refuse_new_columns, select_table_columns
from trainer.data.tables.source_builder import SourceBuilder
from trainer.data.tables.targets import TargetKind
from trainer.data.tables.time_zones import checked_zone
from trainer.data.tables.totals import ends_with_totals
from trainer.storage.headers import FORMAT


class TableReader:
    """A reader of a CSV, TSV, Parquet, JSON, Excel or .npz file. Its arguments are the keys of `[data.<name>]`."""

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
        text: Names = (),
    ) -> None:
        if time_zone:
            checked_zone(time_zone)
        if delimiter in ("tab", "\\t"):
            delimiter = "\t"
        if delimiter is not None and len(delimiter.encode()) != 1:
            raise UsageError(f"delimiter = {delimiter!r} should be one character")
        self.path = path
        self.file_options = FileOptions(delimiter, decimal, skip, encoding, header, multiline, sheet)
        self.options = ColumnOptions(
            target=as_list(target),
            features=features,
            ignore=as_list(ignore),
            categories=categories,
            text=text,
            weights=weights,
            missing=tuple(as_list(missing)),
            drops_unlabelled=missing_target == "drop",
            unknown=unknown,
            positive=positive,
            day_first=day_first,
            time_zone=time_zone,
        )

    def open(self, expected: Sequence[str]) -> TableFile:
        """Opens the file. `expected` are column names, which help to find its sheet and its header."""
        return open_table(existing_file(self.path), self.file_options, expected)

    def names_in(self, file: TableFile) -> list[str]:
        """Returns the file's column names, with a stand-in for each that is empty. Raises if two are equal."""
        if twice := [name for name, count in Counter(filter(None, file.names)).items() if count > 1]:
            raise UsageError(f"{self.path} has two columns named {twice[0]!r}; rename one")
        return [name or f"column {i + 1}" for i, name in enumerate(file.names)]

    def read(
        self,
        targets: TargetKind | None,
        known: Schema | None = None,
        carry: Names = (),
        group: str | None = None,
        first_format: int = FORMAT,
        extends: bool = False,
    ) -> Source:
        """Returns the whole table. Without `targets`, which says what the loss takes, only features are read.

        With `known`, the columns are matched to the training table's by name, and read by its rules. The columns in
        `carry` are passed on unread, and `group` is the one that the rows will be split by. A table that
        `extends` the known one will be trained on, so its new categories are expected.
        """
        if targets is None:
            return concatenate_chunks(list(self.chunks(known, carry, first_format)))
        target_names = self.options.target or (known.targets if known else [])
        if not target_names:
            raise UsageError(f'{self.path} needs a target, such as target = "label"')
        reader = self._column_reader(known, first_format)
        self.file_options = replace(self.file_options, reads_hidden_cells=reader.rules.reads_hidden_cells)
        builder = self._source_builder(reader, target_names, known, carry, group)
        if isinstance(builder.file, RecordFile) and not reader.rules.skips_units_row:
            builder.file.has_units = False
        raw = builder.file.read(_text_columns(builder.selection, known), _exact_columns(builder.selection, known))
        if reader.rules.refuses_totals and ends_with_totals(raw, known):
            raise UsageError(f"{builder.file.place(len(raw[0]) - 1)} is a row of totals; remove it")
        source = builder.build(raw, 0, targets, known)
        if extends and known and source.schema:
            refuse_new_columns(builder.selection, self.options, known, group)
            source.schema.missing = tuple(dict.fromkeys((*known.missing, *self.options.missing)))
        else:
            reader.warn_of_unseen_categories(self.path.name)
        return source

    def chunks(self, known: Schema | None, carry: Names = (), first_format: int = FORMAT) -> Iterator[Source]:
        """Yields the features of some rows at a time, so that a table of any length can be predicted."""
        reader = self._column_reader(known, first_format)
        builder = self._source_builder(reader, [], known, carry, None)
        file = builder.file
        start = 0
        for raw in file.chunks(_number_columns(builder.selection, known)):
            if known and not start and not isinstance(file, RecordFile) and _starts_with_units(raw):
                raise UsageError(f"{file.place(0)} holds units, and not a record; remove it")
            source = builder.build(raw, start, None, known)
            yield source
            known = known or source.schema
            start += len(source.inputs)
        if not start:
            raise UsageError(f"{self.path} has no rows")
        if reader.rules.refuses_totals and ends_with_totals(raw, known):
            raise UsageError(f"{file.place(start - 1)} is a row of totals; remove it")
        reader.warn_of_unseen_categories(self.path.name)

    def _column_reader(self, known: Schema | None, first_format: int) -> ColumnReader:
        schema = known or Schema([], first_format=first_format)
        return ColumnReader(
            decimal=self.file_options.decimal,
            day_first=self.options.day_first,
            missing=(*self.options.missing, *schema.missing),
            is_typed=schema.is_typed,
            first_format=schema.first_format,
            time_zone=self.options.time_zone,
        )

    def _source_builder(
        self, reader: ColumnReader, target_names: list[str], known: Schema | None, carry: Names, group: str | None
    ) -> SourceBuilder:
        """Opens the file and selects its columns."""
        expected = [name for name in target_names if "*" not in name]
        if not expected and known:
            expected = [column.name for column in known.columns]
        file = self.open(expected)
        names = self.names_in(file)
        with error_context(str(self.path)):
            selection = select_table_columns(names, self.options, target_names, known, carry, group)
        return SourceBuilder(
            self.path,
            file,
            selection,
            self.options,
            reader,
            has_header=self.file_options.header,
            is_frame=isinstance(self, FrameReader),
        )


class FrameReader(TableReader):
    """A reader of a pandas or Polars data frame, or of records, which treats its columns as a file's."""

    def __init__(self, frame: Any, **options: Any) -> None:
        super().__init__(Path("the data frame"), **options)
        self._frame = frame

    def open(self, expected: Sequence[str]) -> TableFile:
        with error_context(str(self.path)):
            return InMemoryTable(self.path, *columns_of(self._frame))


def _text_columns(selection: ColumnSelection, known: Schema | None) -> list[int]:
    """Returns the positions of the columns whose spelling matters, so that the file must not parse them as numbers."""
    has_text_labels = known and known.labels and isinstance(known.labels[0], str)
    return [
        *selection.categorical,
        *selection.prose,
        *selection.carried,
        *(selection.targets if has_text_labels else ()),
    ]


def _number_columns(selection: ColumnSelection, known: Schema | None) -> list[int]:
    """Returns the positions of the columns that were bare numbers in training, and whose spelling does not matter."""
    columns = zip(selection.features, known.columns if known else (), strict=False)
    return [i for i, each in columns if each.is_number and not (each.parts or each.unit or i in selection.carried)]


def _exact_columns(selection: ColumnSelection, known: Schema | None) -> list[int]:
    """Returns the positions of the columns that the file must not round to float32."""
    if not known:
        return selection.targets
    long = [i for i, column in zip(selection.features, known.columns, strict=True) if column.name in known.long]
    return selection.targets + long


def _starts_with_units(raw: list[Any]) -> bool:
    """True if the first row holds units, as when a data frame was read from a file that has such a row."""

    def text_of(cell: Any) -> str:
        return "" if cell is None or cell != cell else str(cell)  # Only NaN differs from itself.

    columns = [each for each in raw if isinstance(each, pl.Series) and len(each) > 1]
    if not any(column.dtype == pl.String for column in columns):
        return False
    heads = [list(map(text_of, column[:50].to_list())) for column in columns]
    first, *below = zip(*heads, strict=False)
    return is_row_of_units(first, below)
