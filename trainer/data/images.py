"""Folders of pictures, read with Pillow."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from pydantic import Field

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import counted, listed, squashed, suggestion
from trainer.data.source import Source

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")  # none of which runs another program
_LEFT_BY_SYSTEMS = ("thumbs.db", "desktop.ini")
Side = Annotated[int, Field(ge=1, le=8192)]


def _decoded(path: Path, shape: tuple[int, int, int]) -> NDArray[np.uint8]:
    """Upright, on white where it is transparent, scaled to cover the size and cut to it around its centre."""
    channels, height, width = shape
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as opened:
            picture: Image.Image = ImageOps.exif_transpose(opened)
            if picture.mode.startswith("I;16") or (picture.mode == "I" and opened.format in ("PNG", "PPM")):
                picture = Image.fromarray((np.asarray(picture) / 257).round().astype(np.uint8))
            elif picture.mode in ("I", "F"):
                raise ValueError("its 32-bit values have no known range")
            if picture.has_transparency_data:
                picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
            picture = picture.convert("RGB" if channels == 3 else "L")
            if picture.size != (width, height):
                picture = ImageOps.fit(picture, (width, height), Image.Resampling.BILINEAR)
            return np.asarray(picture).reshape(height, width, channels).transpose(2, 0, 1)
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = "it is empty, or in no format that is read" if isinstance(error, UnidentifiedImageError) else error
        raise UsageError(f"{path} is a broken picture ({reason})") from None


class Pictures:
    """Like an array of float32 [picture, channel, height, width] from 0 to 1, whose rows are read when asked for."""

    def __init__(self, paths: Sequence[Path], shape: tuple[int, int, int]) -> None:
        self.paths, self.shape = paths, (len(paths), *shape)
        self._kept: NDArray[np.uint8] | None = None
        self._is_checked = False

    def __len__(self) -> int:
        return len(self.paths)

    def _read(self, rows: Any, keep: bool = True) -> NDArray[np.uint8]:
        values = np.empty((len(rows) * keep, *self.shape[1:]), np.uint8)

        def read(position: int) -> str | None:
            try:
                picture = _decoded(self.paths[rows[position]], self.shape[1:])
            except UsageError as error:
                return str(error.args[0])
            values[position : position + 1] = picture
            return None

        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(torch.get_num_threads()) as pool:
            broken = list(filter(None, pool.map(read, range(len(rows)))))
        if broken:
            more = [f"and {len(broken) - 20:,} more"] * (len(broken) > 20)
            raise UsageError(f"mend or remove {counted(len(broken), 'file')}:", *broken[:20], *more)
        return values

    def check(self, keep: bool) -> None:
        """Reads every picture once, so that a broken one shows before step 1."""
        if not self._is_checked:
            values = self._read(range(len(self)), keep)
            self._kept, self._is_checked = values if keep else None, True

    def __getitem__(self, rows: Any) -> NDArray[np.float32]:
        rows = range(len(self))[rows] if isinstance(rows, slice) else rows
        values = self._read(rows) if self._kept is None else self._kept[rows]
        return np.divide(values, 255, dtype=np.float32)


def _visible(folder: Path) -> list[Path]:
    try:
        found = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"cannot read the folder {folder}: {error.strerror}") from None
    return [p for p in found if not p.name.startswith((".", "__MACOSX")) and p.name.lower() not in _LEFT_BY_SYSTEMS]


def _files(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    if (real := folder.resolve()) in above:  # a link back up
        return []
    return [file for p in _visible(folder) for file in (_files(p, (*above, real)) if p.is_dir() else [p])]


def _pictures_in(folder: Path) -> list[Path]:
    files = _files(folder)
    if others := [file.relative_to(folder) for file in files if file.suffix.lower() not in SUFFIXES]:
        logger.warning(f"{folder}: leaving out {counted(len(others), 'file')} of other kinds: {listed(others, 3)}")
    if len(others) == len(files):
        raise UsageError(f"{folder} holds no pictures; they end in {', '.join(SUFFIXES)}")
    return [file for file in files if file.suffix.lower() in SUFFIXES]


def unlabelled(path: Path, shape: tuple[int, ...]) -> Source:
    """One picture, or all those in a folder and below it, in the order of their paths."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise UsageError(f"the model takes samples of shape {shape}, which are not pictures with 1 or 3 channels first")
    paths = _pictures_in(path) if path.is_dir() else [path]
    names = [str(each.relative_to(path)) if path.is_dir() else each.name for each in paths]
    return Source(Pictures(paths, (shape[0], shape[1], shape[2])), None, None, lambda row: str(paths[row]), files=names)


def labelled(
    images: Path, size: Side | tuple[Side, Side], channels: Literal[1, 3] = 3, *, labels: list[str] | None = None
) -> Source:
    """A subfolder for each class. With `labels`, they must be among those."""
    paths = _pictures_in(images)
    if loose := [path for path in paths if path.parent == images]:
        raise UsageError(f"{loose[0]} is in no class's folder; put each picture in a subfolder named after its class")
    classes = [path.relative_to(images).parts[0] for path in paths]
    if labels is None:
        labels = sorted(set(classes))
        if empty := [path for path in _visible(images) if path.is_dir() and path.name not in labels]:
            logger.warning(f"{empty[0]} holds no picture, so it is no class")
        if len(labels) < 2:
            raise UsageError(f"{images} has only the class {labels[0]}; name the folder that holds one for each class")
        if (
            {"train"}
            < (lower := {label.lower() for label in labels})
            <= {"train", "val", "valid", "validation", "test"}
        ):
            raise UsageError(
                f"{images} holds {listed(sorted(lower))}, which are sets and not classes; name one of them"
            )
    codes = {squashed(label): code for code, label in enumerate(labels)} | {name: i for i, name in enumerate(labels)}
    for name in dict.fromkeys(classes):
        if name not in codes and codes.setdefault(name, codes.get(squashed(name), -1)) < 0:
            raise UsageError(f"{images / name} is not one of the training classes; {suggestion(name, labels)}")
    pictures = Pictures(paths, (channels, *((size, size) if isinstance(size, int) else size)))
    targets = np.array([codes[name] for name in classes])
    return Source(pictures, targets, None, lambda row: str(paths[row]), labels=labels)
