"""Reads pictures of more than 8 bits for each value, such as medical scans and microscopy, without losing any."""

import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from trainer.data.images.orientation import apply_exif_orientation

_WHITE = np.float32(65535)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # as Pillow makes grey of 8-bit colour
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")


def read_high_bit_depth(opened: Any, path: Path) -> NDArray[np.float32] | None:
    """Returns an upright picture as [height, width, channel], or None if it has only 8 bits.

    Whole numbers are divided by 65,535. Floating-point values have no known range, and stay as they are.
    """
    if opened.mode.startswith("I") or opened.mode == "F":
        values = np.asarray(apply_exif_orientation(opened), np.float32)[..., np.newaxis]
        return values if opened.mode == "F" else values / _WHITE
    if not opened.tile or not opened.tile[0][3]:
        return None
    codec, _, offset, arguments = opened.tile[0]
    if codec == "ppm" and opened.mode == "RGB" and arguments[1] > 255:
        values = np.fromfile(path, ">u2", 3 * opened.width * opened.height, offset=offset)
        return values.reshape(opened.height, opened.width, 3) / np.float32(arguments[1])
    raw_mode = arguments if isinstance(arguments, str) else arguments[0]
    layout = _DEEP_COLOUR.fullmatch(str(raw_mode))
    if not layout:
        return None
    # Pillow has no mode for 16-bit colour, and keeps the high bytes. Told the other byte order, it keeps the low ones.
    if layout[1] == "LA":
        both = _decode_with_layout("RGBA", opened.format, path)
        high = both[..., [0, 0, 0, 2]]
        low = both[..., [1, 1, 1, 3]]
    else:
        is_big_endian = layout[2] == "B" or (layout[2] == "N" and sys.byteorder == "big")
        high = _decode_with_layout(layout[0], opened.format, path)
        low = _decode_with_layout(f"{layout[1]};16{'L' if is_big_endian else 'B'}", opened.format, path)
    values = (256 * high + low) / _WHITE
    if opened.mode != "RGBA":
        return values[..., :3]
    alpha = values[..., 3:]
    return values[..., :3] * alpha + (1 - alpha)  # on white


def _decode_with_layout(layout: str, format: str, path: Path) -> NDArray[np.float32]:
    """Decodes the file again, telling Pillow that its pixels have the given raw mode."""
    opened: Any
    with path.open("rb") as file, Image.open(file, formats=[format]) as opened:
        tiles = []
        for tile in opened.tile:
            codec, box, offset, arguments = tile
            arguments = layout if isinstance(arguments, str) else (layout, *arguments[1:])
            make_tile = getattr(tile, "_make", tuple)  # A tile is a named tuple only in newer versions of Pillow.
            tiles.append(make_tile((codec, box, offset, arguments)))
        opened.tile = tiles
        return np.asarray(apply_exif_orientation(opened), np.float32)


def resize_and_crop(values: NDArray[np.float32], shape: tuple[int, int, int]) -> NDArray[np.float32]:
    """Returns [channel, height, width], scaled to cover that size and cut to it around its centre."""
    channels, height, width = shape
    planes = [values @ _LUMA] if values.shape[2] > channels else list(values.transpose(2, 0, 1))
    if values.shape[:2] != (height, width):
        pictures = (Image.fromarray(np.ascontiguousarray(plane, np.float32)) for plane in planes)
        planes = [np.asarray(ImageOps.fit(each, (width, height), Image.Resampling.BILINEAR)) for each in pictures]
    return np.stack(planes * (channels // len(planes)))
