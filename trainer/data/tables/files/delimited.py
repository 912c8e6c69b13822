"""Finds the layout of a CSV or TSV file, and reads it.

Polars reads a tidy file, and Python's `csv` any other. Neither can do both: `csv` is many times slower, and
Polars fills a short row with nulls in silence, finds no rows when lines end in CR, gives no line numbers, and
fails on a space before a quote or an inch mark inside a cell.
"""

import csv
import functools
import gzip
import io
import itertools
import math
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from trainer.core.errors import UsageError
from trainer.core.names import counted, normalize_name
from trainer.data.long_numbers import FLOAT32_WHOLE
from trainer.data.tables.files.quoting import are_whole_rows, is_number, is_unclosed
from trainer.data.tables.files.records import SAMPLED_RECORDS, Record, RecordFile
from trainer.data.tables.files.table_file import FileOptions, rows_per_chunk
from trainer.data.tables.files.tidy_blocks import blocks_of_lines, tidy_frame

_DELIMITERS = ",;\t|"
_LEADING_ZERO = re.compile(r"\s*0\d")
_MAX_CELL_LENGTH = 2**31 - 1
_CHUNKS_IN_A_BLOCK = 4  # Polars holds a cell in a quarter of the memory that Python needs.


class DelimitedFile(RecordFile):
    """A CSV or TSV file, which may be gzipped."""

    def __init__(self, path: Path, options: FileOptions, expected: Collection[str]) -> None:
        self._path = path
        self._options = options
        self._is_utf8 = normalize_name(options.encoding) == "utf8"
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
        self.delimiter = options.delimiter or self._find_delimiter(expected)
        super().__init__(path, options, expected)

    def _open(self) -> io.TextIOBase:
        opener = gzip.open if self._path.suffix.lower() == ".gz" else open
        return opener(self._path, "rt", encoding="utf-8-sig" if self._is_utf8 else self._options.encoding)

    def _records(self, with_blanks: bool = False) -> Iterator[Record]:
        return self._parse(self.delimiter, with_blanks)

    def _parse(self, delimiter: str, with_blanks: bool = False) -> Iterator[Record]:
        skip = self._options.skip or 0
        raw_lines: list[str] = []  # those that `csv` has consumed for the current record

        def remember(line: str) -> str:
            raw_lines.append(line)
            return line

        try:
            with self._open() as file:
                lines = map(remember, itertools.islice(file, skip, None))
                start = skip + 1
                for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " "):
                    if any(map(str.strip, cells)):
                        if "\0" in cells[0]:
                            raise UnicodeError("it has zero bytes, as UTF-16 does")
                        yield Record(start, cells, raw_lines)
                    elif with_blanks:
                        yield Record(start, [], raw_lines)
                    start += len(raw_lines)
                    raw_lines = []
        except (UnicodeError, LookupError) as error:
            raise UsageError(
                f"{self._path} is not {self._options.encoding} text ({error}); "
                'save it as UTF-8, or name its encoding, such as encoding = "cp1252" or "utf-16" (--encoding)'
            ) from None
        except (csv.Error, OSError, EOFError, zlib.error) as error:
            raise UsageError(f"cannot read {self._path}: {error}") from None

    def _find_delimiter(self, expected: Collection[str]) -> str:
        wanted = set(map(normalize_name, expected))

        def score(delimiter: str) -> tuple[bool, int]:
            """Returns whether the delimiter reveals an expected name, and how many records it gives one width."""
            rows = [record.cells for record in itertools.islice(self._parse(delimiter), SAMPLED_RECORDS)]
            has_header = any(len(row) > 1 and wanted.intersection(map(normalize_name, row)) for row in rows)
            widths = [len(row) for row in rows] or [1]
            usual = max(set(widths), key=widths.count)
            return has_header, widths.count(usual) if usual > 1 else 0

        scores = {delimiter: score(delimiter) for delimiter in _DELIMITERS}
        best_score = max(scores.values())
        best = [delimiter for delimiter in scores if scores[delimiter] == best_score]
        if len(best) > 1 and best_score[1]:
            raise UsageError(f"{self._path} splits at both {best[0]!r} and {best[1]!r}; set delimiter")
        return best[0]

    def _read_all(self, text_columns: Collection[int], exact_columns: Collection[int]) -> pl.DataFrame:
        frame = None
        if self._suits_polars():
            schema = self._guess_schema(set(text_columns), set(exact_columns))
            frame = self._read_with_polars(schema)
            if frame is not None and (large := [each.name for each in frame if _has_outgrown_float32(each)]):
                frame = self._read_with_polars(schema | dict.fromkeys(large, pl.Float64))
        return super()._read_all(text_columns, exact_columns) if frame is None else frame

    def _suits_polars(self) -> bool:
        """True if the file starts as Polars needs it to: UTF-8, with ordinary line ends and no space before a quote."""
        if not self._is_utf8:
            return False
        with self._open() as file:
            head = file.read(1 << 16)
            line_ends = file.newlines if isinstance(file.newlines, tuple) else (file.newlines,)
        return "\r" not in line_ends and f'{self.delimiter} "' not in head

    def _guess_schema(self, text_columns: set[int], exact_columns: set[int]) -> dict[str, type[pl.DataType]]:
        """Returns the type to read each column as. Only those that are plainly numbers in the sample are not text."""
        schema = self._text_schema()
        decimal = self._options.decimal
        if decimal == "," or (not decimal and self.delimiter == ";"):
            return schema
        for position in range(len(self.names)):
            if position not in text_columns:
                cells = [record.cells[position] for record in self._sample if position < len(record.cells)]
                schema[str(position)] = _dtype_for(cells, position in exact_columns)
        return schema

    def _read_with_polars(self, schema: dict[str, type[pl.DataType]]) -> pl.DataFrame | None:
        """Returns None where Polars fails or may have misread, so that `csv` can read the file or say what is wrong."""
        try:
            frame = pl.read_csv(
                self._path,
                has_header=False,
                schema=schema,
                separator=self.delimiter,
                skip_lines=self._first_line - 1,
                glob=False,
            )
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            return None
        has_short_row = frame[:, -1].has_nulls() and any(len(each.cells) < len(schema) for each in self._data_records())
        has_odd_quoting = any(column.str.contains('[\r\n"]').any() for column in frame if column.dtype == pl.String)
        return None if has_short_row or has_odd_quoting else frame

    def _frames_to_predict(self, number_columns: Collection[int]) -> Iterator[pl.DataFrame]:
        """Polars reads blocks of lines for as long as they are tidy, and `csv` reads the rest."""
        done = 0
        if not self.has_units and self.delimiter != " " and self._suits_polars():
            schema = self._text_schema()
            if self._options.decimal != "," and self.delimiter != ";":
                schema |= dict.fromkeys(map(str, number_columns), pl.Float64)
            line = sum(len(text) for each in self._sample for text in each.raw_lines) / max(1, len(self._sample))
            size = int(line * _CHUNKS_IN_A_BLOCK * rows_per_chunk(len(self.names)))
            for block, is_last in blocks_of_lines(self._path, self._first_line - 1, size):
                if (frame := tidy_frame(block, self.delimiter, schema)) is None:
                    schema = self._text_schema()
                if frame is None and (frame := tidy_frame(block, self.delimiter, schema)) is None:
                    break
                yield frame
                done += len(frame)
                if is_last:
                    return
        yield from self._frames(itertools.islice(self._records_to_predict(), done, None))

    def _checked_cells(self, record: Record) -> list[str]:
        if len(record.raw_lines) > 1:
            self._check_quotes(record)
        cells = record.cells
        width = len(self.names)
        if len(cells) == width:
            return cells
        if len(cells) < self._min_cells or any(cell.strip() for cell in cells[width:]):
            raise UsageError(
                f"{self._location(record)}: it has {counted(len(cells), 'cell')} and the header "
                f"{width}, split at {self.delimiter!r}; mend or remove it, or set delimiter"
            )
        return (cells + [""] * width)[:width]

    @functools.cached_property
    def _min_cells(self) -> int:
        """Returns the number of cells that each record must have: up to the last column that has a name."""
        return 1 + max((position for position, name in enumerate(self.names) if name), default=0)

    @functools.cached_property
    def _numeric_columns(self) -> list[int]:
        """Returns the positions of the columns in which the sample has only numbers."""
        rows = [record.cells for record in self._sample if len(record.cells) == len(self.names)]
        columns = zip(*rows, strict=True)
        return [i for i, cells in enumerate(columns) if any(cells) and all(map(is_number, cells))]

    def _check_quotes(self, record: Record) -> None:
        """Refuses a record of several lines that is really several rows."""
        if is_unclosed(record.raw_lines, self.delimiter):
            raise UsageError(
                f'{self._location(record)}: a " is not closed, and swallows the rows below; remove or close it'
            )
        if self._options.multiline:
            return
        if are_whole_rows(record.raw_lines, self.delimiter, len(self.names), self._numeric_columns):
            raise UsageError(
                f'{self._location(record)}: a " is not closed until line {record.next_line - 1}, and each of '
                "these lines looks like a row; remove the quotes or, if they hold one cell, "
                "set multiline = true (--multiline)"
            )


def _dtype_for(sample: list[str], is_exact: bool) -> type[pl.DataType]:
    """Returns the type to read a column as, from its first cells. float32 saves memory where it loses nothing."""
    if not all(map(is_number, sample)) or (is_exact and any(map(_LEADING_ZERO.match, sample))):
        return pl.String
    values = sorted(value for cell in sample if cell and math.isfinite(value := float(cell))) or [0.0]
    largest = max(-values[0], values[-1])
    first_quartile = values[len(values) // 4]
    third_quartile = values[3 * len(values) // 4]
    if largest > 2**53 and any(cell.strip().isdigit() and len(cell) > 15 for cell in sample):
        return pl.String  # Even float64 would lose digits of such codes.
    is_narrow = third_quartile - first_quartile < 1e-3 * abs(third_quartile)
    may_be_long = is_narrow and (abs(third_quartile) > 1000 or any(value % 1 for value in values))
    return pl.Float64 if is_exact or may_be_long or largest >= FLOAT32_WHOLE else pl.Float32


def _has_outgrown_float32(column: pl.Series) -> bool:
    """True if a column that was read as float32 has values beyond the sample's, too large for it."""
    ends: Any = (column.min(), column.max()) if column.dtype == pl.Float32 else ()
    return any(end is not None and abs(end) >= FLOAT32_WHOLE for end in ends)
