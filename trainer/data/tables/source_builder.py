"""Turns a table's raw columns into a `Source`: a float matrix of features, the targets, and the schema of both."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import counted, listed
from trainer.data.long_numbers import long_columns
from trainer.data.schema import Column, Schema
from trainer.data.source import RowLocator, Source
from trainer.data.tables.cells import cell_location, first_true, normalize_column, to_text, with_name
from trainer.data.tables.columns import ColumnReader, names_by_type
from trainer.data.tables.files.table_file import TableFile, has_semicolons
from trainer.data.tables.options import ColumnOptions
from trainer.data.tables.selection import ColumnSelection
from trainer.data.tables.targets import TargetKind, lacks_any_target, read_targets


@dataclass
class SourceBuilder:
    """Builds a `Source` from all the rows of one open table, or from each of its chunks in turn."""

    path: Path
    file: TableFile
    selection: ColumnSelection
    options: ColumnOptions
    reader: ColumnReader
    has_header: bool
    is_frame: bool

    def build(self, raw: list[Any], start: int, target_kind: TargetKind | None, known: Schema | None) -> Source:
        """Returns the source for the `raw` columns, whose first row is the table's row `start`."""
        selection = self.selection
        if any(isinstance(raw[i], np.ndarray) for i in selection.features + selection.targets):
            return self._source_of_arrays(raw)
        with _prefix_errors(self.path):
            columns = self._used_columns(raw)
            carried = [raw[i].alias(selection.names[i]) for i in selection.carried]
            kept = self._labelled_rows(columns)
            if kept is not None:
                columns = {i: column[kept] for i, column in columns.items()}
                carried = [column[kept] for column in carried]

            def place(row: int) -> str:
                return self.file.place(start + row if kept is None else kept[row])

            features, schema = self._read_features(columns, place, known)
            targets = None
            if target_kind:
                targets, schema.labels = self._read_targets(columns, target_kind, known)
            weights = _read_weights(columns[selection.weights[0]], self.reader) if selection.weights else None

        if not known and self.reader.rules.keeps_long_numbers:
            schema.long = _long_names(schema, features, targets)
        has_long_features = set(schema.long) - set((known or schema).targets)
        return Source(
            _feature_matrix(features, pl.Float64 if has_long_features else pl.Float32),
            targets,
            schema,
            place,
            carried,
            weights=weights,
            empty=None if target_kind else _empty_rows(raw),
            # In a frame or in a file of one column, an empty row may be a record whose values are missing.
            empty_rows_are_padding=(len(raw) > 1 and not self.is_frame) or getattr(self.file, "has_units", False),
            day_first=self.options.day_first,
            kept=None if kept is None else kept.to_numpy(),
        )

    def _source_of_arrays(self, raw: list[Any]) -> Source:
        """Returns the source for a .npz file whose arrays have several axes, and so are not a table's columns."""
        features = [np.asarray(raw[i]) for i in self.selection.features]
        targets = [np.asarray(raw[i]) for i in self.selection.targets]
        if len(features) != 1 or len(targets) > 1 or len({array.shape[:1] for array in features + targets}) > 1:
            raise UsageError(f"{self.path}: choose one array as features, and one as long as target")
        return Source(features[0], targets[0] if targets else None)

    def _used_columns(self, raw: list[Any]) -> dict[int, pl.Series]:
        """Returns the features, targets and weights by their positions, named and normalized."""
        selection = self.selection
        used = selection.features + selection.targets + selection.weights
        columns = {i: normalize_column(with_name(raw[i], selection.names[i])) for i in used}
        lengths = set(map(len, columns.values()))
        if len(lengths) > 1:
            raise UsageError(f"{self.path} has columns of different lengths")
        if lengths == {0}:
            raise UsageError(f"{self.path} has no rows")
        return columns

    def _labelled_rows(self, columns: dict[int, pl.Series]) -> pl.Series | None:
        """Returns the rows to keep if those without a target are dropped, and None if all are kept."""
        targets = self.selection.targets
        if not (self.options.drops_unlabelled and targets):
            return None
        is_dropped = lacks_any_target([columns[i] for i in targets])
        if is_dropped.all():
            raise UsageError(f"no row has a value for {listed(self.selection.names[i] for i in targets)}; check target")
        if not is_dropped.any():
            return None
        logger.info(f"{self.path.name}: left out {counted(int(is_dropped.sum()), 'row')} with no target")
        return (~is_dropped).arg_true()

    def _is_feature(self, position: int, column: pl.Series) -> bool:
        """True unless the column has neither a name nor any value. One that has only values must be asked for."""
        if self.file.names[position]:
            return True
        if not column.count():
            return False
        if self.options.features is None:
            name = self.selection.names[position]
            raise UsageError(f'{name} has no name; name it, or set ignore = ["{name}"]')
        return True

    def _read_features(
        self, columns: dict[int, pl.Series], place: RowLocator, known: Schema | None
    ) -> tuple[list[pl.Series], Schema]:
        """Returns the features, and a schema that describes them and names the targets."""
        selection = self.selection
        if not known:  # The later chunks are read against this one's schema, so they must skip the same columns.
            selection.features = [i for i in selection.features if self._is_feature(i, columns[i])]
        if not selection.features:
            raise UsageError("no column is left as a feature; check features, ignore and delimiter")
        used = selection.features + selection.targets + selection.weights
        maybe_numbers = [columns[i] for i in used if i not in selection.categorical | selection.prose]
        self.reader.begin_chunk(place, maybe_numbers, suspects_commas=has_semicolons(self.file))

        features: list[pl.Series] = []
        descriptions: list[Column] = []
        for number, position in enumerate(selection.features):
            trained = known.columns[number] if known else None
            column = columns[position]
            if position in selection.prose:
                made, description = self.reader.read_prose(column, trained)
            else:
                made, description = self.reader.read_feature(column, position in selection.categorical, trained)
            features += made
            descriptions.append(description)

        target_names = [selection.names[i] for i in selection.targets]
        if known:
            return features, replace(known, columns=descriptions, targets=target_names)
        for kind, names in names_by_type(descriptions).items():
            if names:
                logger.info(f"{self.path.name}: read as {kind}: {listed(names)}")
        schema = Schema(
            descriptions,
            target_names,
            missing=self.options.missing,
            unknown=self.options.unknown,
            header=self.has_header,
            first_format=self.reader.first_format,
        )
        return features, schema

    def _read_targets(
        self, columns: dict[int, pl.Series], kind: TargetKind, known: Schema | None
    ) -> tuple[Any, list[Any] | None]:
        targets = [columns[i] for i in self.selection.targets]
        is_categorical = not self.selection.categorical.isdisjoint(self.selection.targets)
        return read_targets(targets, kind, self.reader, known, is_categorical, self.options.positive)


@contextmanager
def _prefix_errors(path: Path) -> Iterator[None]:
    """Puts the file's name before an error, unless it is about a cell and so names the file already."""
    try:
        yield
    except UsageError as error:
        if not error.args[0].startswith(str(path)):
            error.prefix(str(path))
        raise


def _long_names(schema: Schema, features: list[pl.Series], targets: Any) -> tuple[str, ...]:
    """Returns the names of the features and targets that need float64; see long_numbers.py."""
    names = []
    for column, values in zip(schema.features, features, strict=True):
        if values.dtype != pl.Float32 and long_columns(values.cast(pl.Float64).to_numpy()):
            names.append(column.name)
    if targets is not None and targets.dtype == np.float64:
        names += schema.targets
    return tuple(names)


def _feature_matrix(features: list[pl.Series], dtype: type[pl.DataType]) -> NDArray[Any]:
    frame = pl.DataFrame([each.cast(dtype).alias(str(position)) for position, each in enumerate(features)])
    return frame.to_numpy(order="c", writable=True)


def _read_weights(column: pl.Series, reader: ColumnReader) -> NDArray[np.float32]:
    values = reader.read_numbers(column, required=True)
    assert values is not None
    is_valid = (values.cast(pl.Float64).is_finite() & (values >= 0)).fill_null(False)
    if (row := first_true(~is_valid)) is not None:
        raise UsageError(
            f"{cell_location(reader.place, row, column)}: the weight is {column[row]!r}; give a number from 0 up"
        )
    return values.cast(pl.Float32).to_numpy(writable=True)


def _empty_rows(raw: list[Any]) -> NDArray[np.bool_] | None:
    """Returns, for each row, whether all its cells are empty; or None if no row's are."""
    is_empty = None
    for column in raw:
        if not isinstance(column, pl.Series) or column.dtype == pl.Object:
            continue
        column = column.alias("cells")  # Polars might take its own name for a pattern.
        if column.dtype in (pl.String, pl.Float32, pl.Float64):
            column = to_text(column)
        is_null = column.is_null().to_numpy()
        is_empty = is_null if is_empty is None else is_empty & is_null
        if not is_empty.any():
            return None
    return is_empty
