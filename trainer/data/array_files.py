"""Reads IDX and .npy files."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.core.errors import UsageError
from trainer.core.names import suggestion

MAX_IDX_BYTES = 2**33
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def existing_file(path: Path) -> Path:
    """Returns `path`, or raises an error that says why it is not a file."""
    if not path.is_file():
        if path.is_dir():
            raise UsageError(f"{path} is a folder, and a file is needed")
        if not path.parent.is_dir():
            raise UsageError(f"there is no file {path}: its folder does not exist")
        raise UsageError(f"there is no file {path}; {suggestion(path.name, [p.name for p in path.parent.iterdir()])}")
    return path


def read_array(path: Path) -> NDArray[Any]:
    """Memory-maps a .npy file. Any other file is read as IDX, gzipped if its name ends in .gz."""
    existing_file(path)
    try:
        if path.suffix.lower() == ".npy":
            values: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
        else:
            opener = gzip.open if path.suffix.lower() == ".gz" else open
            with opener(path, "rb") as file:
                values = _read_idx(file)
    except (ValueError, OSError, EOFError, OverflowError, SyntaxError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if values.ndim == 0 or values.dtype.kind not in "biuf":
        raise UsageError(f"{path} holds {values.dtype} of shape {values.shape}, not rows of numbers")
    return values


def _read_idx(file: Any) -> NDArray[Any]:
    """Parses an IDX file, the format of MNIST. Raises `ValueError` if it is malformed."""
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not 0 < magic[3] <= 16:
        hint = "it is gzipped, so end its name in .gz" if magic[:2] == b"\x1f\x8b" else "for a table, use path"
        raise ValueError(f"it is not an IDX or .npy file ({hint})")
    header = file.read(4 * magic[3])
    if len(header) < 4 * magic[3]:
        raise ValueError("it ends inside its header")
    shape = struct.unpack(f">{magic[3]}I", header)
    dtype = np.dtype(_IDX_TYPES[magic[2]])
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_IDX_BYTES:
        raise ValueError(f"its header claims {size:,} bytes, and the limit is {MAX_IDX_BYTES:,}; use .npy")
    content = bytearray()  # It grows as the file is read, since the header may lie about the size.
    while len(content) <= size and (piece := file.read(min(1 << 24, size + 1 - len(content)))):
        content += piece
    if len(content) != size:
        has = "more" if len(content) > size else f"only {len(content):,}; was it cut short?"
        raise ValueError(f"its header promises {size:,} bytes for shape {shape}, but it has {has}")
    return np.frombuffer(content, dtype).reshape(shape)
