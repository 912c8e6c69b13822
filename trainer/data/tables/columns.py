"""Gives each column of a table its type, and reads later tables' columns as that type."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import polars as pl

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import counted, listed
from trainer.data.old_formats import rules_for
from trainer.data.schema import Column
from trainer.data.source import RowLocator
from trainer.data.tables.categories import encode_categories
from trainer.data.tables.cells import cell_location, column_name, first_true, null_where
from trainer.data.tables.dates import are_dates, parse_times
from trainer.data.tables.numbers import (
    Amounts,
    detect_decimal_mark,
    exceeds_float64,
    parse_numbers,
    parse_plain_numbers,
    strip_units,
)
from trainer.data.tables.prose import read_tokens, slots_for
from trainer.data.tables.time_zones import on_training_clock
from trainer.storage.headers import FORMAT

FEW_ROWS = 20  # In a table so small, a column may differ in every row without being an identifier.


class ColumnReader:
    """Reads the columns of one table, a chunk at a time.

    What the first chunk shows of the decimal mark and of the order of dates holds for the later chunks.
    """

    def __init__(
        self,
        decimal: str | None,
        day_first: bool | None,
        missing: Collection[str] = (),
        is_typed: bool = True,
        first_format: int = FORMAT,
        time_zone: str | None = None,
    ) -> None:
        self.decimal = decimal
        self.first_format = first_format
        self.rules = rules_for(first_format)
        self._day_first = day_first
        self._missing = [text.strip().lower() for text in missing]
        self._is_typed = is_typed
        self._time_zone = time_zone
        # These hold for all the chunks, by column name.
        self._detected_day_first: dict[str, bool | None] = {}
        self._unseen_counts: Counter[str] = Counter()
        self._unseen_examples: dict[str, str] = {}
        # These belong to the current chunk.
        self.place: RowLocator = str
        self._amounts: dict[str, Amounts] = {}
        self._plain_numbers: dict[str, pl.Series] = {}

    def begin_chunk(
        self, place: RowLocator, maybe_numbers: Sequence[pl.Series] = (), suspects_commas: bool = False
    ) -> None:
        """Starts a chunk, and looks for the decimal mark in `maybe_numbers` if it is not known yet."""
        self.place = place
        self._amounts = {}
        self._plain_numbers = {}
        for column in maybe_numbers:
            if column.dtype == pl.String and (values := parse_plain_numbers(column)) is not None:
                self._plain_numbers[column.name] = values
                self._amounts[column.name] = Amounts(self._markers_to_null(column))
        bare = [self._strip_units(column).bare for column in maybe_numbers if not column.dtype.is_temporal()]
        texts = [column for column in bare if column.dtype == pl.String]
        has_commas = (each.str.contains(r"\d,\d").any() for each in texts if each.name not in self._plain_numbers)
        if not self.decimal and texts and (suspects_commas or any(has_commas)):
            self.decimal = detect_decimal_mark(bare, place, suspects_commas)

    def read_feature(
        self, column: pl.Series, is_categorical: bool, known: Column | None
    ) -> tuple[list[pl.Series], Column]:
        """Returns the features that are made of a column, and its description.

        `known` is its description in training. The one that is returned may have more categories.
        """
        name = known.name if known else column_name(column)
        if self._holds_dates(column, is_categorical, known):
            return self._read_dates(column, name, known)
        if not is_categorical and (values := self.read_numbers(column, required=known is not None)) is not None:
            return [values], self._describe_numbers(column, values, known)
        return self._read_categories(column, name, is_categorical, known)

    def read_prose(self, column: pl.Series, known: Column | None) -> tuple[list[pl.Series], Column]:
        known = known or Column(column_name(column), slots=slots_for(column))
        return [pl.Series(each) for each in np.ascontiguousarray(read_tokens(column, known.slots).T)], known

    def read_numbers(self, column: pl.Series, required: bool) -> pl.Series | None:
        """Returns the column as numbers, or None if it is text. A percentage is its fraction, as in a spreadsheet."""
        if column.dtype.is_numeric():
            return self._markers_to_null(column)
        if column.name in self._plain_numbers and self.decimal != ",":
            return self._markers_to_null(self._plain_numbers[column.name])
        bare, unit, _ = self._strip_units(column if column.dtype == pl.String else column.cast(pl.String))
        values = parse_numbers(bare, self.decimal or ".", self.place, required, self.rules.refuses_doubtful_cells)
        return values / 100 if values is not None and unit == "%" else values

    def warn_of_unseen_categories(self, table: str) -> None:
        found = [
            f"{name} ({counted(count, 'row')}, such as {self._unseen_examples[name]!r:.40})"
            for name, count in self._unseen_counts.items()
        ]
        if found:
            logger.warning(f"{table} has values that training did not, or too rarely to learn: {listed(found)}")

    def _markers_to_null(self, column: pl.Series) -> pl.Series:
        """Nulls the user's markers of a gap, such as -999, whether they come as text or as numbers in any spelling."""
        if not self._missing or not (column.dtype == pl.String or column.dtype.is_numeric()):
            return column
        dtype = pl.Float32 if column.dtype == pl.Float32 else pl.Float64
        numeric_markers = pl.Series(self._missing).cast(dtype, strict=False).drop_nulls().to_list()
        is_marker = column.cast(dtype, strict=False).is_in(numeric_markers)
        if column.dtype == pl.String:
            is_marker = is_marker.fill_null(False) | column.str.to_lowercase().is_in(self._missing)
        return null_where(column, is_marker)

    def _strip_units(self, column: pl.Series) -> Amounts:
        if column.name not in self._amounts:
            self._amounts[column.name] = strip_units(self._markers_to_null(column), self.place)
        return self._amounts[column.name]

    def _describe_numbers(self, column: pl.Series, values: pl.Series, known: Column | None) -> Column:
        unit = self._strip_units(column).unit
        if known:
            if unit != known.unit:
                self._check_unit(column, values, unit, known.unit)
            return known
        if self.rules.keeps_long_numbers and exceeds_float64(column):
            raise UsageError(
                f"column {column_name(column)} has numbers that differ only after their 15th digit; "
                "list it in categories or ignore, or subtract a constant from them"
            )
        return Column(column_name(column), unit=unit)

    def _check_unit(self, column: pl.Series, values: pl.Series, unit: str, trained_unit: str) -> None:
        """Raises if the column is not in training's unit.

        Bare numbers are taken to be in it, unless it is a percentage and they are too large to be fractions.
        """
        if not (trained_unit or unit == "%" or self.rules.refuses_new_units):
            return
        lost_percent_sign = not unit and trained_unit == "%"
        is_wrong = values.abs() > 1 if lost_percent_sign else self._strip_units(column).has_unit
        if is_wrong is None or (row := first_true(is_wrong)) is None:
            return
        expected = f"amounts in {trained_unit}" if trained_unit else "bare numbers"
        hint = f", which is {values[row]:g} if they were fractions" if unit == "%" and not trained_unit else ""
        raise UsageError(
            f"{cell_location(self.place, row, column)}: {column[row]!r:.60} is not as in training, "
            f"which had {expected}; write it that way{hint}"
        )

    def _read_categories(
        self, column: pl.Series, name: str, is_categorical: bool, known: Column | None
    ) -> tuple[list[pl.Series], Column]:
        codes, categories = encode_categories(
            column,
            known.categories if known else None,
            verbatim=is_categorical,
            merges_absent=self._is_typed,
            keeps_case=self.rules.categories_keep_case,
        )
        if known is None:
            if not is_categorical and len(categories) == len(column) > FEW_ROWS:
                raise UsageError(
                    f"column {name} is text that differs in every row; list it in ignore or, if it is prose, in text"
                )
            return [codes], Column(name, categories)
        known_count = len(known.categories or ())
        if len(categories) > known_count:
            self._unseen_counts[name] += int((codes >= known_count).sum())
            self._unseen_examples.setdefault(name, categories[known_count])
        return [codes], known if categories == known.categories else Column(name, categories)

    def _holds_dates(self, column: pl.Series, is_categorical: bool, known: Column | None) -> bool:
        if known:
            return bool(known.parts)
        return not is_categorical and are_dates(self._markers_to_null(column), self.rules.reads_compact_dates)

    def _read_dates(self, column: pl.Series, name: str, known: Column | None) -> tuple[list[pl.Series], Column]:
        import torch  # It is imported late, so that `trainer init` is quick for a table without dates.

        from trainer.data.tables.date_features import date_features, informative_parts

        def cell(row: int) -> str:
            return f"{self.place(row)}, column {name}: {str(column[row])!r:.60}"

        orders = (self._day_first, self._detected_day_first.get(name), known.day_first if known else None)
        day_first = next((order for order in orders if order is not None), None)
        times, day_first = parse_times(self._markers_to_null(column), self.place, day_first)
        self._detected_day_first[name] = day_first

        zone = ""
        values = times.seconds
        if self.rules.converts_time_zones:
            zone = known.zone if known else self._time_zone or times.zone
            values = on_training_clock(times, zone, self._time_zone, cell)
        seconds = torch.from_numpy(values.cast(pl.Float64).to_numpy(writable=True))
        if known is None:
            start = float(seconds.nan_to_num(torch.inf).min()) if values.count() else 0.0
            parts = informative_parts(seconds, 240 if self.rules.sees_seasons_early else 360)
            known = Column(name, parts=parts, start=start, day_first=day_first, zone=zone)
        features = date_features(seconds, known.parts, known.start)
        return [pl.Series(each) for each in features.T.numpy()], known


def names_by_type(columns: Sequence[Column]) -> Mapping[str, list[str]]:
    """Returns the columns that are not plain numbers, by what they were read as, for the log."""
    return {
        "categories": [f"{each.name} ({len(each.categories):,})" for each in columns if each.categories],
        "text": [each.name for each in columns if each.slots],
        "dates": [each.name for each in columns if each.parts],
        "amounts": [f"{each.name} ({each.unit})" for each in columns if each.unit],
    }
