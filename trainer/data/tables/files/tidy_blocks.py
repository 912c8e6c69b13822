"""Reads a CSV file with Polars a block at a time, where it is certain that Python's `csv` would find the same cells."""

import gzip
import itertools
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from trainer.data.tables.files.records import without_blank_rows

_MOST_BYTES = 2**25


def blocks_of_lines(path: Path, skip: int, size: int) -> Iterator[tuple[bytes, bool]]:
    """Yields whole lines of about `size` bytes, and whether they are the last. It stops where the file is damaged."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with suppress(OSError, EOFError, zlib.error), opener(path, "rb") as file:
        for _ in itertools.islice(file, skip):
            pass
        while block := file.read(min(size, _MOST_BYTES)) + file.readline():
            is_last = not file.peek(1)
            yield block.rstrip(b"\r\n") + b"\n" if is_last else block, is_last


def tidy_frame(block: bytes, delimiter: str, schema: dict[str, type[pl.DataType]]) -> pl.DataFrame | None:
    """Returns the cells of a block, or None unless each of its lines is plainly one full row that is not blank."""
    codes = np.frombuffer(block, np.uint8)

    def count(character: str) -> int:
        return int(np.count_nonzero(codes == ord(character)))

    if b"\0" in block or (b"\r" in block and count("\r") != block.count(b"\r\n")):
        return None
    try:
        frame = pl.read_csv(block, has_header=False, schema=schema, separator=delimiter)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        return None
    text = pl.col(pl.String)
    has_text = pl.String in schema.values()
    separators = count(delimiter)
    if b'"' in block:
        if not has_text or b'" ' in block or any(frame.select(text.str.contains('"', literal=True).any()).row(0)):
            return None
        separators -= sum(frame.select(text.str.count_matches(delimiter, literal=True).sum()).row(0))
    if len(frame) != count("\n") or separators != len(frame) * (frame.width - 1):
        return None
    if has_text:
        frame = frame.with_columns((text.str.strip_chars_start(" ") if b" " in block else text).fill_null(""))
    first = frame[:, 0]
    maybe_blank = frame.filter(first.str.strip_chars() == "" if first.dtype == pl.String else first.is_null())
    return frame if len(without_blank_rows(maybe_blank)) == len(maybe_blank) else None
