"""What CSV files and workbooks share: rows of text, with a header to be found among titles and blank rows."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import normalize_name, suggestion
from trainer.data.tables.files.table_file import FileOptions, rows_per_chunk
from trainer.data.tables.files.units_row import is_row_of_units

SAMPLED_RECORDS = 200  # The layout is judged on this many.


class Record(NamedTuple):
    """One row of a file."""

    line: int  # the line, or the sheet's row, on which it starts, counted from 1
    cells: list[str]  # A blank row has none.
    raw_lines: Sequence[str] = ("",)  # A text file's record spans several if a quoted cell holds line breaks.

    @property
    def next_line(self) -> int:
        return self.line + len(self.raw_lines)


class RecordFile:
    """A table whose cells are text. A subclass yields its records, and must be able to when it calls `__init__`."""

    delimiter = ""  # A workbook has none.
    _line_word = "line"  # what an error message calls the place of a record

    def __init__(self, path: Path, options: FileOptions, expected: Collection[str]) -> None:
        """Finds the header, which is the first full record that has one of the `expected` column names."""
        self._path = path
        self._options = options
        self._counts_blank_rows = False  # whether the rows that were last read include the blank ones
        self._first_line = (options.skip or 0) + 1  # The rows of data begin here at the earliest.
        self.has_units = False  # whether a row of units follows the header
        self._sample = list(itertools.islice(self._records(), SAMPLED_RECORDS))
        if not self._sample:
            raise UsageError(f"{path} is empty")
        if options.header:
            self.names = self._take_header(expected)
        else:
            self.names = [str(position + 1) for position in range(len(self._sample[0].cells))]

    def _records(self, with_blanks: bool = False) -> Iterator[Record]:
        """Yields the records that follow the lines which the user skips, from the first again on each call."""
        raise NotImplementedError

    def _checked_cells(self, record: Record) -> list[str]:
        """Returns the record's cells, one for each column, and raises if it is malformed."""
        return record.cells

    def _read_all(self, text_columns: Collection[int], exact_columns: Collection[int]) -> pl.DataFrame:
        """Returns all the rows of data. A subclass may parse the columns that are plainly numbers."""
        empty = pl.DataFrame(schema=self._text_schema())
        return pl.concat([empty, *self._frames(self._data_records())])

    def read(self, text_columns: Collection[int], exact_columns: Collection[int]) -> list[pl.Series]:
        if self.has_units:
            units = self._sample.pop(0)
            self._first_line = units.next_line
            self.has_units = False
            logger.info(f"{self._location(units)} holds units, and is left out")
        return without_blank_rows(self._read_all(text_columns, exact_columns)).get_columns()

    def chunks(self, number_columns: Collection[int]) -> Iterator[list[pl.Series]]:
        if self.has_units:
            logger.info(f"{self._location(self._sample[0])} holds units, so it gets no prediction")
        self._counts_blank_rows = True
        return (frame.get_columns() for frame in self._frames_to_predict(number_columns))

    def _frames_to_predict(self, number_columns: Collection[int]) -> Iterator[pl.DataFrame]:
        return self._frames(self._records_to_predict())

    def place(self, row: int) -> str:
        records = self._data_records(with_blanks=self._counts_blank_rows)
        return self._location(next(itertools.islice(records, row, None)))

    def _location(self, record: Record) -> str:
        return f"{self._path}, {self._line_word} {record.line}"

    def _take_header(self, expected: Collection[str]) -> list[str]:
        """Returns the column names, and leaves only the records below them in the sample."""
        position = self._find_header(expected)
        header = self._sample[position]
        if position:
            logger.info(f"{self._path.name}: the header is on line {header.line}; the lines above are left out")
        self._first_line = header.next_line
        self._sample = self._sample[position + 1 :]
        rows = [record.cells for record in self._sample]
        self.has_units = bool(rows) and is_row_of_units(rows[0], rows[1:])
        return [cell.strip() for cell in header.cells]

    def _find_header(self, expected: Collection[str]) -> int:
        candidates = [0]
        if self._options.skip is None:  # A title fills at most half as many cells as the widest record.
            filled = [sum(bool(cell.strip()) for cell in record.cells) for record in self._sample]
            candidates = [position for position, count in enumerate(filled) if 2 * count > max(filled)]
        wanted = set(map(normalize_name, expected))
        for position in candidates:
            if not wanted or wanted.intersection(map(normalize_name, self._sample[position].cells)):
                return position
        likeliest = self._sample[candidates[0]]
        name = next(iter(expected))
        raise UsageError(
            f"{self._path} has no column {name!r} in its header on line {likeliest.line}; "
            f"{suggestion(name, [cell.strip() for cell in likeliest.cells])} "
            "(if that line is not the header, set skip, delimiter or header = false)"
        )

    def _data_records(self, with_blanks: bool = False) -> Iterator[Record]:
        return (record for record in self._records(with_blanks) if record.line >= self._first_line)

    def _records_to_predict(self) -> Iterator[Record]:
        """Yields a record for each row up to the last filled one. A blank row, or one of units, has empty cells."""
        units_line = self._sample[0].line if self.has_units else None
        pending_blanks = 0
        for record in self._data_records(with_blanks=True):
            if not record.cells or record.line == units_line:
                pending_blanks += 1
                continue
            yield from itertools.repeat(Record(record.line, [""] * len(self.names)), pending_blanks)
            pending_blanks = 0
            yield record

    def _text_schema(self) -> dict[str, type[pl.DataType]]:
        """Returns a Polars schema in which each column is text, and is named by its position."""
        return {str(position): pl.String for position in range(len(self.names))}

    def _frames(self, records: Iterator[Record]) -> Iterator[pl.DataFrame]:
        schema = self._text_schema()
        rows = map(self._checked_cells, records)
        while chunk := list(itertools.islice(rows, rows_per_chunk(len(self.names)))):
            yield pl.DataFrame(chunk, schema, orient="row")


def without_blank_rows(frame: pl.DataFrame) -> pl.DataFrame:
    if not all(column.has_nulls() or column.dtype == pl.String for column in frame):
        return frame
    is_blank = []
    for name, dtype in frame.schema.items():
        cell = pl.col(name)
        is_blank.append(cell.str.strip_chars().fill_null("") == "" if dtype == pl.String else cell.is_null())
    return frame.filter(~pl.all_horizontal(is_blank))
