"""Finds the layout of a CSV or TSV file, and reads it.

Polars reads a tidy file, and Python's `csv` any other. Neither can do both: `csv` is many times slower, and
Polars fills a short row with nulls in silence, finds no rows when lines end in CR, gives no line numbers, and
fails on a space before a quote or an inch mark inside a cell.
"""

import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import counted, squashed, suggestion

_DELIMITERS = ",;\t|"
_PADDED = re.compile(r"\s*0\d")
_SAMPLE = 200  # records that the layout is judged on


@dataclass(frozen=True)
class Format:
    """What the user has said of a file. Whatever is None is worked out, where that is certain."""

    delimiter: str | None = None
    decimal: str | None = None
    skip: int | None = None
    encoding: str = "utf-8"
    header: bool = True


def rows_in_a_piece(columns: int) -> int:
    return max(16, min(20_000, 400_000 // max(1, columns)))


class DelimitedFile:
    def __init__(self, path: Path, given: Format, expected: Collection[str], text: str | None = None) -> None:
        """`expected` are column names, one of which marks the header among any title lines. `text` is a workbook's."""
        self._path, self._format, self._text = path, given, text
        self._has_blanks = False  # among the rows that were read
        self.delimiter = given.delimiter or self._find_delimiter(expected)
        records = list(itertools.islice(self._records(self.delimiter), _SAMPLE))
        if not records:
            raise UsageError(f"{path} is empty")
        self._first_line = (given.skip or 0) + 1  # where the rows may begin
        if given.header:
            position = self._find_header(records, expected)
            start, self._first_line, cells = records[position]
            self.names, self._sample = [cell.strip() for cell in cells], records[position + 1 :]
            if position:
                logger.info(f"{path.name}: the header is on line {start}; the lines above are left out")
        else:
            self.names, self._sample = [str(i + 1) for i in range(len(records[0][2]))], records

    def _open(self) -> io.TextIOBase:
        if self._text is not None:
            return io.StringIO(self._text)
        is_utf8 = squashed(self._format.encoding) == "utf8"
        opener = gzip.open if self._path.suffix.lower() == ".gz" else open
        return opener(self._path, "rt", encoding="utf-8-sig" if is_utf8 else self._format.encoding)

    def _records(self, delimiter: str, blanks_too: bool = False) -> Iterator[tuple[int, int, list[str]]]:
        """The first line, the line after, and the cells of each record. A blank one has no cells."""
        skip = self._format.skip or 0
        try:
            with self._open() as file:
                lines = itertools.islice(file, skip, None)
                reader, start = (csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " "), skip + 1)
                for cells in reader:
                    if any(map(str.strip, cells)):
                        if "\0" in cells[0]:
                            raise UnicodeError("it has zero bytes, as UTF-16 does")
                        yield start, skip + reader.line_num + 1, cells
                    elif blanks_too:
                        yield start, skip + reader.line_num + 1, []
                    start = skip + reader.line_num + 1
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

    def _find_header(self, records: list[tuple[int, int, list[str]]], expected: Collection[str]) -> int:
        filled = [sum(bool(cell.strip()) for cell in cells) for *_, cells in records]
        wide = [i for i, count in enumerate(filled) if 2 * count > max(filled)]
        wanted = set(map(squashed, expected))
        for position in [0] if self._format.skip is not None else wide:
            if not wanted or wanted.intersection(map(squashed, records[position][2])):
                return position
        line, _, cells = records[0 if self._format.skip is not None else wide[0]]
        name = next(iter(expected))
        raise UsageError(
            f"{self._path} has no column {name!r} in its header on line {line}; "
            f"{suggestion(name, [cell.strip() for cell in cells])} "
            "(if that line is not the header, set skip, delimiter or header = false)"
        )

    def _rows(self, blanks_too: bool = False) -> Iterator[tuple[int, list[str]]]:
        records = self._records(self.delimiter, blanks_too)
        return ((line, cells) for line, _, cells in records if line >= self._first_line)

    def place(self, row: int) -> str:
        line, _ = next(itertools.islice(self._rows(self._has_blanks), row, None))
        return f"{self._path}, {'line' if self._text is None else 'row'} {line}"

    def pieces(self) -> Iterator[list[pl.Series]]:
        """As text. An empty row is kept unless only empty ones follow."""

        def kept() -> Iterator[tuple[int, list[str]]]:
            waiting = 0
            for line, cells in self._rows(blanks_too=True):
                waiting += not cells
                if cells:
                    yield from itertools.repeat((line, [""] * len(self.names)), waiting)
                    waiting = 0
                    yield line, cells

        self._has_blanks = True
        return (frame.get_columns() for frame in self._frames(kept()))

    def read(self, as_text: Collection[int], exact: Collection[int]) -> list[pl.Series]:
        """Columns that are plainly numbers arrive so, the rest as text."""
        keys = [str(i) for i in range(len(self.names))]
        schema: dict[str, type[pl.DataType]] = dict.fromkeys(keys, pl.String)
        if self._format.decimal != "," and (self.delimiter != ";" or self._format.decimal):
            for i in set(range(len(keys))) - set(as_text):
                sample = [cells[i] for *_, cells in self._sample if i < len(cells)]
                if all(map(_is_number, sample)) and not (i in exact and any(map(_PADDED.match, sample))):
                    schema[keys[i]] = pl.Float64 if i in exact else pl.Float32
        frame = self._read_quickly(schema) if self._is_tidy() else None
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
        is_short = frame[:, -1].has_nulls() and any(len(cells) < len(schema) for _, cells in self._rows())
        is_odd = any(c.str.contains('[\n"]').any() for c in frame if c.dtype == pl.String)
        return None if is_short or is_odd else frame

    def _frames(self, rows: Iterator[tuple[int, list[str]]]) -> Iterator[pl.DataFrame]:
        width = len(self.names)
        least = 1 + max((position for position, name in enumerate(self.names) if name), default=0)

        def checked(line: int, cells: list[str]) -> list[str]:
            may_swallow = self._text is None and "\n" in "".join(cells)
            if may_swallow and any("\n" in c and c.count(self.delimiter) >= max(1, width - 1) for c in cells):
                raise UsageError(f'{self._path}, line {line}: a " is not closed, and swallows the rows below')
            if len(cells) == width:
                return cells
            if len(cells) < least or any(cell.strip() for cell in cells[width:]):
                raise UsageError(
                    f"{self._path}, line {line}: it has {counted(len(cells), 'cell')} and the header "
                    f"{width}, split at {self.delimiter!r}; mend or remove it, or set delimiter"
                )
            return (cells + [""] * width)[:width]

        schema, good = dict.fromkeys(map(str, range(width)), pl.String), itertools.starmap(checked, rows)
        for piece in iter(lambda: list(itertools.islice(good, rows_in_a_piece(width))), []):
            yield pl.DataFrame(piece, schema, orient="row")


def _as_tuple(newlines: object) -> tuple[object, ...]:
    return newlines if isinstance(newlines, tuple) else (newlines,)


def _is_number(cell: str) -> bool:
    try:
        float(cell or 0)
    except ValueError:
        return False
    return True
