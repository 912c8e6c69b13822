"""Gives each column of a table its type, and reads later tables' columns as that type."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import polars as pl

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import counted, listed
from trainer.data import cells, dates
from trainer.data.source import UNCOMPUTED, Column
from trainer.data.time_zones import on_training_clock
from trainer.storage.headers import FORMAT

_FEW_ROWS = 20  # in a table so small, text may differ in every row without being an identifier


class ColumnReader:
    """For one table. What its first piece shows of the decimal mark and the dates holds for the later pieces."""

    def __init__(
        self,
        decimal: str | None,
        day_first: bool | None,
        missing: Collection[str] = (),
        is_typed: bool = True,
        first_format: int = FORMAT,
        time_zone: str | None = None,
    ) -> None:
        self._time_zone = time_zone
        self.first_format = first_format
        # Before format 3, letter case never told categories apart, 20240131 was a number, numbers were float32, and
        # doubtful cells got a warning. Runs that began then keep those rules, or they could not resume.
        self.is_current = first_format >= 3
        self.place: cells.Place = str
        self.mark, self._day_first, self._is_typed = decimal, day_first, is_typed
        self._missing = [text.strip().lower() for text in missing]
        self._orders: dict[str, bool | None] = {}
        self._amounts: dict[str, tuple[pl.Series, str, pl.Series | None]] = {}
        self._plain: dict[str, pl.Series] = {}
        self._unseen: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def begin(self, open_ended: Sequence[pl.Series], place: cells.Place, suspects_commas: bool) -> None:
        """`open_ended` are the piece's columns that may hold numbers."""
        self.place, self._amounts, self._plain = place, {}, {}
        for column in open_ended:
            if column.dtype == pl.String and (values := cells.plain_numbers(column)) is not None:
                self._plain[column.name] = values
                self._amounts[column.name] = (self._present(column), "", None)
        bare = [self._amount(column)[0] for column in open_ended if not column.dtype.is_temporal()]
        texts = [column for column in bare if column.dtype == pl.String]
        has_commas = (each.str.contains(r"\d,\d").any() for each in texts if each.name not in self._plain)
        if not self.mark and texts and (suspects_commas or any(has_commas)):
            self.mark = cells.decimal_mark(bare, place, suspects_commas)

    def _present(self, column: pl.Series) -> pl.Series:
        """A marker such as -999 is missing whether it comes as text or as a number, and however it is written."""
        if not self._missing or not (column.dtype == pl.String or column.dtype.is_numeric()):
            return column
        kind = pl.Float32 if column.dtype == pl.Float32 else pl.Float64
        is_marked = column.cast(kind, strict=False).is_in(
            pl.Series(self._missing).cast(kind, strict=False).drop_nulls().to_list()
        )
        if column.dtype == pl.String:
            is_marked = is_marked.fill_null(False) | column.str.to_lowercase().is_in(self._missing)
        return column.set(is_marked.fill_null(False), None)

    def _amount(self, column: pl.Series) -> tuple[pl.Series, str, pl.Series | None]:
        if column.name not in self._amounts:
            self._amounts[column.name] = cells.undressed(self._present(column), self.place)
        return self._amounts[column.name]

    def numbers(self, column: pl.Series, required: bool) -> pl.Series | None:
        """None if it is text. A percentage is its fraction, as in a spreadsheet."""
        if column.dtype.is_numeric():
            return self._present(column)
        if column.name in self._plain and self.mark != ",":
            return self._present(self._plain[column.name])
        bare, unit, _ = self._amount(column if column.dtype == pl.String else column.cast(pl.String))
        values = cells.numbers(bare, self.mark or ".", self.place, required, self.is_current)
        return values / 100 if values is not None and unit == "%" else values

    def feature(self, column: pl.Series, literal: bool, known: Column | None) -> tuple[list[pl.Series], Column]:
        """Its features, and its type. A later table's may have more categories than `known`."""
        name = known.name if known else cells.name_of(column)
        if known.parts if known else not literal and dates.are_dates(self._present(column), self.is_current):
            return self._date(column, name, known)
        if not literal and (values := self.numbers(column, required=known is not None)) is not None:
            unit = self._amount(column)[1]
            if known and unit != known.unit:
                self._check_unit(column, values, unit, known.unit)
            if not known and self.is_current and cells.are_too_long(column):
                raise UsageError(
                    f"column {name} has numbers that differ only after their 15th digit; "
                    "list it in categories or ignore, or subtract a constant from them"
                )
            return [values], known or Column(name, unit=unit)
        values_known = known.categories if known else None
        codes, seen = cells.categories(column, values_known, literal, self._is_typed, self.is_current)
        if known is None and not literal and len(seen) == len(column) > _FEW_ROWS:
            raise UsageError(f"column {name} is text that differs in every row; list it in ignore")
        if known and len(seen) > (before := len(known.categories or ())):
            self._unseen[name] += int((codes >= before).sum())
            self._examples.setdefault(name, seen[before])
        return [codes], known if known and seen == known.categories else Column(name, seen)

    def _check_unit(self, column: pl.Series, values: pl.Series, unit: str, trained: str) -> None:
        """Bare numbers are in training's unit. For percentages, only fractions can be told to be."""
        is_odd = values.abs() > 1 if (unit, trained) == ("", "%") else self._amount(column)[2]
        if is_odd is not None and (trained or unit == "%") and (row := cells.first(is_odd)) is not None:
            raise UsageError(
                f"{self.place(row)}, column {cells.name_of(column)}: {column[row]!r:.60} is not as in training, "
                f"which had {f'amounts in {trained}' if trained else 'bare numbers'}; write it that way"
                + (f", which is {values[row]:g} if they were fractions" if (unit, trained) == ("%", "") else "")
            )

    def _date(self, column: pl.Series, name: str, known: Column | None) -> tuple[list[pl.Series], Column]:
        import torch  # only now, so that `trainer init` is quick for most tables

        from trainer.data.calendar import date_features, parts_for

        given = (self._day_first, self._orders.get(name), known.day_first if known else None)
        order = next((each for each in given if each is not None), None)
        times, self._orders[name] = dates.read_times(self._present(column), self.place, order)
        read, zone = times.seconds, known.zone if known else self._time_zone or times.zone
        if self.is_current:

            def cell(row: int) -> str:
                return f"{self.place(row)}, column {name}: {str(column[row])!r:.60}"

            read = on_training_clock(times, zone, self._time_zone, cell)
        seconds = torch.from_numpy(read.cast(pl.Float64).to_numpy(writable=True))
        if known is None:
            known = Column(
                name,
                parts=parts_for(seconds),
                zone=zone * self.is_current,
                start=float(seconds.nan_to_num(torch.inf).min()),
            )
            known = dataclasses.replace(known, day_first=self._orders[name], start=known.start if read.count() else 0.0)
        return [pl.Series(each) for each in date_features(seconds, known.parts, known.start).T.numpy()], known

    def report(self, table: str) -> None:
        if found := [
            f"{name} ({counted(n, 'row')}, such as {self._examples[name]!r:.40})" for name, n in self._unseen.items()
        ]:
            logger.warning(f"{table} has values that training did not, or too rarely to learn: {listed(found)}")


def has_uncomputed(column: pl.Series) -> bool:
    """Whether it has a workbook's formula without a result."""
    return column.dtype == pl.String and column.str.starts_with(UNCOMPUTED).any()


def plain(column: pl.Series) -> pl.Series:
    """Numbers, dates, or text without stray spaces."""
    if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        raise UsageError(
            f"column {cells.name_of(column)} holds {column.dtype}; turn it into numbers, or list it in ignore"
        )
    if has_uncomputed(column):
        cell = column.filter(column.str.starts_with(UNCOMPUTED))[0].removeprefix(UNCOMPUTED)
        raise UsageError(
            f"column {cells.name_of(column)}: the formula in {cell} was never computed; "
            "open the workbook in a spreadsheet program and save it again, or list the column in ignore"
        )
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    if column.dtype.is_temporal() or column.dtype.is_float() or column.dtype.is_integer():
        return column
    return column.cast(pl.Float64) if column.dtype.is_numeric() else cells.stripped(column.cast(pl.String))


def summary(columns: Sequence[Column]) -> Mapping[str, list[str]]:
    """For the log: the columns that are not plain numbers, by what they were read as."""
    return {
        "categories": [f"{each.name} ({len(each.categories):,})" for each in columns if each.categories],
        "dates": [each.name for each in columns if each.parts],
        "amounts": [f"{each.name} ({each.unit})" for each in columns if each.unit],
    }
