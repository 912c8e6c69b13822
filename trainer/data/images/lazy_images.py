"""Decodes image files with Pillow, on demand or once into memory."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from trainer.core.errors import UsageError
from trainer.core.names import counted
from trainer.data.images.high_bit_depth import read_high_bit_depth, resize_and_crop
from trainer.data.images.orientation import apply_exif_orientation
from trainer.data.old_formats import Rules, rules_for
from trainer.storage.headers import FORMAT

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")  # None of these runs another program.
_MAX_CACHED_FLOATS = 2**29  # values of pictures with more than 8 bits, which take four bytes each


def is_picture(path: Path) -> bool:
    """Returns whether a file begins as one of the formats that are read. Nothing is decoded."""
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]):
            return True
    except Image.DecompressionBombError:  # Reading it gives the message.
        return True
    except (OSError, ValueError):
        return False


def _decode(path: Path, shape: tuple[int, int, int], rules: Rules) -> tuple[NDArray[Any], bool]:
    """Returns a picture as [channel, height, width], and whether the file itself holds floating point.

    It is upright, on white where it is transparent, and scaled to cover the size and cut to it around its centre. Its
    values are bytes, or float32 if it has more than 8 bits.
    """
    _, height, width = shape
    Image.init()
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if its EXIF tag turns it.
        with (
            path.open("rb") as file,
            Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as opened,
        ):
            if rules.drafts_jpegs and opened.format in ("JPEG", "MPO"):
                # Decoding at a half to an eighth of the size is several times faster. Twice what is needed stays.
                opened.draft(None, (2 * max(height, width),) * 2)
            if rules.keeps_bit_depth and (values := read_high_bit_depth(opened, path)) is not None:
                return resize_and_crop(values, shape), opened.mode == "F"
            return _as_bytes(apply_exif_orientation(opened), opened.format, shape), False
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = "it is empty, or in no format that is read" if isinstance(error, UnidentifiedImageError) else error
        raise UsageError(f"{path} is a broken picture ({reason})") from None


def _as_bytes(picture: Image.Image, file_format: str | None, shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    channels, height, width = shape
    if picture.mode.startswith("I;16") or (picture.mode == "I" and file_format in ("PNG", "PPM")):
        picture = Image.fromarray((np.asarray(picture) / 257).round().astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no known range")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB" if channels == 3 else "L")
    if picture.size != (width, height):
        picture = ImageOps.fit(picture, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(picture).reshape(height, width, channels).transpose(2, 0, 1)


class LazyImages:
    """Acts as an array of float32 [picture, channel, height, width], whose rows are read when asked for."""

    def __init__(self, paths: Sequence[Path], shape: tuple[int, int, int], first_format: int = FORMAT) -> None:
        self.paths = paths
        self.shape = (len(paths), *shape)
        self._rules = rules_for(first_format)
        self._cached_bytes: NDArray[np.uint8] | None = None  # the pictures of 8 bits, if they are kept
        # The other pictures are here by row, with None for those that are not kept.
        self._cached_floats: dict[int, NDArray[np.float32] | None] = {}
        self._is_checked = False
        self._scales: dict[str, Path] = {}  # a picture on its "own" scale, and one read as a "share" of white

    def __len__(self) -> int:
        return len(self.paths)

    def _read(self, rows: Sequence[int], store: Callable[[int, NDArray[Any]], None]) -> None:
        """Decodes the `rows` in threads, and gives `store` each picture with its position in `rows`."""

        def read(position: int) -> str | None:
            path = self.paths[rows[position]]
            try:
                picture, is_float = _decode(path, self.shape[1:], self._rules)
            except UsageError as error:
                return str(error.args[0])
            if not is_float or np.abs(picture).max() > 2:  # Floating point from 0 to 1 goes with any other picture.
                self._scales.setdefault("own" if is_float else "share", path)
            store(position, picture)
            return None

        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(torch.get_num_threads()) as pool:
            broken = list(filter(None, pool.map(read, range(len(rows)))))
        if broken:
            more = [f"and {len(broken) - 20:,} more"] if len(broken) > 20 else []
            raise UsageError(f"mend or remove {counted(len(broken), 'file')}:", *broken[:20], *more)
        if len(self._scales) > 1:
            raise UsageError(
                f"{self._scales['own']} holds floating-point values on a scale of their own, while "
                f"{self._scales['share']} is read as 0 to 1; save all the pictures in one way"
            )

    def check(self, keep: bool) -> None:
        """Reads every picture once, so that a broken one shows before step 1. With `keep`, they are cached."""
        if self._is_checked:
            return
        kept = np.zeros(self.shape, np.uint8) if keep else None

        def store(row: int, picture: NDArray[Any]) -> None:
            if kept is not None and picture.dtype == np.uint8:
                kept[row] = picture
            elif kept is not None:
                has_room = len(self._cached_floats) * picture.size < _MAX_CACHED_FLOATS
                self._cached_floats[row] = picture if has_room else None

        self._read(range(len(self)), store)
        self._cached_bytes = kept
        self._is_checked = True

    def __getitem__(self, rows: Any) -> NDArray[np.float32]:
        rows = range(len(self))[rows] if isinstance(rows, slice) else rows
        if self._cached_bytes is None:
            values = np.empty((len(rows), *self.shape[1:]), np.float32)
            unread = list(range(len(rows)))
        else:
            values = np.divide(self._cached_bytes[rows], 255, dtype=np.float32)
            unread = self._fill_from_cached_floats(values, rows)

        def store(position: int, picture: NDArray[Any]) -> None:
            values[unread[position]] = np.divide(picture, 255 if picture.dtype == np.uint8 else 1, dtype=np.float32)

        if unread:
            self._read([rows[position] for position in unread], store)
        return values

    def _fill_from_cached_floats(self, values: NDArray[np.float32], rows: Any) -> list[int]:
        """Fills in the pictures of more than 8 bits, and returns the positions of those that are not cached."""
        if not self._cached_floats:
            return []
        unread = []
        for position, row in enumerate(rows):
            if row not in self._cached_floats:
                continue
            picture = self._cached_floats[row]
            if picture is None:
                unread.append(position)
            else:
                values[position] = picture
        return unread
