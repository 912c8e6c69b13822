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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import counted, squashed, suggestion
from trainer.data.long_numbers import FLOAT32_WHOLE
from trainer.data.quoting import are_whole_rows, is_number, is_unclosed
from trainer.data.units import is_row_of_units
from trainer.storage.headers import FORMAT

_DELIMITERS = ",;\t|"
_PADDED = re.compile(r"\s*0\d")
_SAMPLE = 200  # records that the layout is judged on
_LONGEST_CELL = 2**31 - 1


@dataclass(frozen=True)
class Format:
    """What the user has said of a file. Whatever is None is worked out, where that is certain."""

    delimiter: str | None = None
    decimal: str | None = None
    skip: int | None = None
    encoding: str = "utf-8"
    header: bool = True
    multiline: bool = False  # whether a quoted cell may hold lines that look like rows
    first_format: int = FORMAT  # A run that began before format 3 reads a workbook's hidden cells as gaps.


class _Record(NamedTuple):
    line: int  # on which it starts
    lines: list[str]  # as they are in the file
    cells: list[str]  # none, if it is blank


def rows_in_a_piece(columns: int) -> int:
    """Each column of each piece has a fixed cost, so the pieces of a wide table must not get ever shorter."""
    return max(500, min(20_000, 400_000 // max(1, columns)))


class DelimitedFile:
    def __init__(self, path: Path, given: Format, expected: Collection[str], text: str | None = None) -> None:
        """`expected` are column names, one of which marks the header among any title lines. `text` is a workbook's."""
        self._path, self._format, self._text = path, given, text
        self._has_blanks = False  # among the rows that were read
        self.has_units = False  # in a row under the header
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        self.delimiter = given.delimiter or self._find_delimiter(expected)
        records = list(itertools.islice(self._records(self.delimiter), _SAMPLE))
        if not records:
            raise UsageError(f"{path} is empty")
        self._first_line = (given.skip or 0) + 1  # where the rows may begin
        if given.header:
            position = self._find_header(records, expected)
            start, lines, cells = records[position]
            self._first_line = start + len(lines)
            self.names, self._sample = [cell.strip() for cell in cells], records[position + 1 :]
            if position:
                logger.info(f"{path.name}: the header is on line {start}; the lines above are left out")
            rows = [record.cells for record in self._sample]
            self.has_units = bool(rows) and is_row_of_units(rows[0], rows[1:])
        else:
            self.names, self._sample = [str(i + 1) for i in range(len(records[0].cells))], records

    def _open(self) -> io.TextIOBase:
        if self._text is not None:
            return io.StringIO(self._text)
        is_utf8 = squashed(self._format.encoding) == "utf8"
        opener = gzip.open if self._path.suffix.lower() == ".gz" else open
        return opener(self._path, "rt", encoding="utf-8-sig" if is_utf8 else self._format.encoding)

    def _records(self, delimiter: str, blanks_too: bool = False) -> Iterator[_Record]:
        skip = self._format.skip or 0
        lines: list[str] = []

        def noted(line: str) -> str:
            lines.append(line)
            return line

        try:
            with self._open() as file:
                source, start = map(noted, itertools.islice(file, skip, None)), skip + 1
                for cells in csv.reader(source, delimiter=delimiter, skipinitialspace=delimiter != " "):
                    if any(map(str.strip, cells)):
                        if "\0" in cells[0]:
                            raise UnicodeError("it has zero bytes, as UTF-16 does")
                        yield _Record(start, lines, cells)
                    elif blanks_too:
                        yield _Record(start, lines, [])
                    start += len(lines)
                    lines = []
        except (UnicodeError, LookupError) as error:
            raise UsageError(
                f"{self._path} is not {self._format.encoding} text ({error}); "
                'save it as UTF-8, or name its encoding, such as encoding = "cp1252" or "utf-16" (--encoding)'
            ) from None
        except (csv.Error, OSError, EOFError, zlib.error) as error:
            raise UsageError(f"cannot read {self._path}: {error}") from None

    def _find_delimiter(self, expected: Collection[str]) -> str:
        wanted = set(map(squashed, expected))

        def merit(delimiter: str) -> tuple[bool, int]:
            rows = [cells for *_, cells in itertools.islice(self._records(delimiter), _SAMPLE)]
            has_header = any(len(r) > 1 and wanted.intersection(map(squashed, r)) for r in rows)
            widths = [len(row) for row in rows] or [1]
            usual = max(set(widths), key=widths.count)
            return has_header, widths.count(usual) if usual > 1 else 0

        merits = {delimiter: merit(delimiter) for delimiter in _DELIMITERS}
        best = [delimiter for delimiter, found in merits.items() if found == max(merits.values())]
        if len(best) > 1 and merits[best[0]][1]:
            raise UsageError(f"{self._path} splits at both {best[0]!r} and {best[1]!r}; set delimiter")
        return best[0]

    def _find_header(self, records: list[_Record], expected: Collection[str]) -> int:
        filled = [sum(bool(cell.strip()) for cell in cells) for *_, cells in records]
        wide = [i for i, count in enumerate(filled) if 2 * count > max(filled)]
        wanted = set(map(squashed, expected))
        for position in [0] if self._format.skip is not None else wide:
            if not wanted or wanted.intersection(map(squashed, records[position].cells)):
                return position
        line, _, cells = records[0 if self._format.skip is not None else wide[0]]
        name = next(iter(expected))
        raise UsageError(
            f"{self._path} has no column {name!r} in its header on line {line}; "
            f"{suggestion(name, [cell.strip() for cell in cells])} "
            "(if that line is not the header, set skip, delimiter or header = false)"
        )

    def _rows(self, blanks_too: bool = False) -> Iterator[_Record]:
        return (record for record in self._records(self.delimiter, blanks_too) if record.line >= self._first_line)

    def place(self, row: int) -> str:
        return self._at(next(itertools.islice(self._rows(self._has_blanks), row, None)))

    def _at(self, record: _Record) -> str:
        return f"{self._path}, {'line' if self._text is None else 'row'} {record.line}"

    def pieces(self) -> Iterator[list[pl.Series]]:
        """As text. An empty row is kept unless only empty ones follow, and a row of units becomes an empty one."""
        units = self._sample[0].line if self.has_units else None
        if units:
            logger.info(f"{self._at(self._sample[0])} holds units, so it gets no prediction")

        def kept() -> Iterator[_Record]:
            waiting = 0
            for record in self._rows(blanks_too=True):
                if record.cells and record.line != units:
                    yield from itertools.repeat(_Record(record.line, [], [""] * len(self.names)), waiting)
                    waiting = 0
                    yield record
                else:
                    waiting += 1

        self._has_blanks = True
        return (frame.get_columns() for frame in self._frames(kept()))

    def read(self, as_text: Collection[int], exact: Collection[int]) -> list[pl.Series]:
        """Columns that are plainly numbers arrive so, the rest as text. Those that are `exact` are never float32."""
        if self.has_units:
            units, *self._sample = self._sample
            self._first_line, self.has_units = units.line + len(units.lines), False
            logger.info(f"{self._at(units)} holds units, and is left out")
        keys, exact = [str(i) for i in range(len(self.names))], set(exact)
        schema: dict[str, type[pl.DataType]] = dict.fromkeys(keys, pl.String)
        if self._format.decimal != "," and (self.delimiter != ";" or self._format.decimal):
            for i in set(range(len(keys))) - set(as_text):
                schema[keys[i]] = _type_for([cells[i] for *_, cells in self._sample if i < len(cells)], i in exact)
        frame = self._read_quickly(schema) if self._is_tidy() else None
        if frame is not None and (large := [each.name for each in frame if _has_outgrown_float32(each)]):
            frame = self._read_quickly(schema | dict.fromkeys(large, pl.Float64))
        if frame is None:
            frame = pl.concat([pl.DataFrame(schema=dict.fromkeys(keys, pl.String)), *self._frames(self._rows())])
        is_blank = pl.all_horizontal(
            pl.col(key).is_null() if kind != pl.String else pl.col(key).str.strip_chars().fill_null("") == ""
            for key, kind in frame.schema.items()
        )
        may_be_blank = all(column.has_nulls() or column.dtype == pl.String for column in frame)
        return (frame.filter(~is_blank) if may_be_blank else frame).get_columns()

    def _is_tidy(self) -> bool:
        """Polars reads only UTF-8 with ordinary line ends, and no space before a quote."""
        if squashed(self._format.encoding) != "utf8" or self._text is not None:
            return False
        with self._open() as file:
            head = file.read(1 << 16)
            return "\r" not in _as_tuple(file.newlines) and f'{self.delimiter} "' not in head

    def _read_quickly(self, schema: dict[str, type[pl.DataType]]) -> pl.DataFrame | None:
        """None where Polars fails or may have misread, so that the careful reader can say why."""
        try:
            frame = pl.read_csv(
                self._path, has_header=False, schema=schema, separator=self.delimiter,
                skip_lines=self._first_line - 1, glob=False,
            )  # fmt: skip
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            return None
        is_short = frame[:, -1].has_nulls() and any(len(cells) < len(schema) for *_, cells in self._rows())
        is_odd = any(c.str.contains('[\r\n"]').any() for c in frame if c.dtype == pl.String)
        return None if is_short or is_odd else frame

    @functools.cached_property
    def _numeric(self) -> list[int]:
        """The columns in which the first records have numbers."""
        rows = [cells for *_, cells in self._sample if len(cells) == len(self.names)]
        columns = zip(*rows, strict=True)
        return [i for i, cells in enumerate(columns) if any(cells) and all(map(is_number, cells))]

    def _check_quotes(self, record: _Record) -> None:
        """Refuses a record of several lines that is really several rows."""
        if is_unclosed(record.lines, self.delimiter):
            raise UsageError(f'{self._at(record)}: a " is not closed, and swallows the rows below; remove or close it')
        if not self._format.multiline and are_whole_rows(record.lines, self.delimiter, len(self.names), self._numeric):
            raise UsageError(
                f'{self._at(record)}: a " is not closed until line {record.line + len(record.lines) - 1}, and each of '
                "these lines looks like a row; remove the quotes or, if they hold one cell, "
                "set multiline = true (--multiline)"
            )

    def _frames(self, rows: Iterator[_Record]) -> Iterator[pl.DataFrame]:
        width = len(self.names)
        least = 1 + max((position for position, name in enumerate(self.names) if name), default=0)

        def checked(record: _Record) -> list[str]:
            line, lines, cells = record
            if len(lines) > 1 and self._text is None:
                self._check_quotes(record)
            if len(cells) == width:
                return cells
            if len(cells) < least or any(cell.strip() for cell in cells[width:]):
                raise UsageError(
                    f"{self._path}, line {line}: it has {counted(len(cells), 'cell')} and the header "
                    f"{width}, split at {self.delimiter!r}; mend or remove it, or set delimiter"
                )
            return (cells + [""] * width)[:width]

        schema, good = dict.fromkeys(map(str, range(width)), pl.String), map(checked, rows)
        for piece in iter(lambda: list(itertools.islice(good, rows_in_a_piece(width))), []):
            yield pl.DataFrame(piece, schema, orient="row")


def _as_tuple(newlines: object) -> tuple[object, ...]:
    return newlines if isinstance(newlines, tuple) else (newlines,)


def _type_for(sample: list[str], is_exact: bool) -> type[pl.DataType]:
    """Returns the type to read a column as, from its first cells. float32 saves memory where it loses nothing."""
    if not all(map(is_number, sample)) or (is_exact and any(map(_PADDED.match, sample))):
        return pl.String
    values = sorted(value for cell in sample if cell and math.isfinite(value := float(cell))) or [0.0]
    largest, first, third = max(-values[0], values[-1]), values[len(values) // 4], values[3 * len(values) // 4]
    if largest > 2**53 and any(cell.strip().isdigit() and len(cell) > 15 for cell in sample):
        return pl.String  # codes, of which even float64 loses digits
    is_narrow = third - first < 1e-3 * abs(third) and (abs(third) > 1000 or any(value % 1 for value in values))
    return pl.Float64 if is_exact or is_narrow or largest >= FLOAT32_WHOLE else pl.Float32


def _has_outgrown_float32(column: pl.Series) -> bool:
    ends: Any = (column.min(), column.max()) if column.dtype == pl.Float32 else ()
    return any(end is not None and abs(end) >= FLOAT32_WHOLE for end in ends)
