"""Folders of pictures, read with Pillow."""

import warnings
from collections.abc import Callable, Sequence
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
from trainer.data.deep_pictures import deep_values, fitted
from trainer.data.orientation import upright
from trainer.data.source import Source
from trainer.storage.headers import FORMAT

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")  # none of which runs another program
_UNREAD = (".heic", ".heif", ".jp2", ".jxl", ".dcm", ".exr", ".fits", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".tga")
_LEFT_BY_SYSTEMS = ("thumbs.db", "desktop.ini")
_MOST_DEEP_KEPT = 2**29  # values of deep pictures that stay in memory, at four bytes each
Side = Annotated[int, Field(ge=1, le=8192)]


def _decoded(path: Path, shape: tuple[int, int, int], is_current: bool) -> tuple[NDArray[Any], bool]:
    """Upright, on white where it is transparent, scaled to cover the size and cut to it around its centre.

    Returns bytes, or float32 for a picture of more than 8 bits; and whether the file itself holds floating point.
    """
    channels, height, width = shape
    Image.init()
    try:
        with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as opened:
            if is_current and opened.format in ("JPEG", "MPO"):
                # Decoding at a half to an eighth of the size is several times faster. Twice what is needed stays.
                opened.draft(None, (2 * max(height, width),) * 2)
            if is_current and (values := deep_values(opened, path)) is not None:
                return fitted(values, shape), opened.mode == "F"
            picture: Image.Image = upright(opened)
            if picture.mode.startswith("I;16") or (picture.mode == "I" and opened.format in ("PNG", "PPM")):
                picture = Image.fromarray((np.asarray(picture) / 257).round().astype(np.uint8))
            elif picture.mode in ("I", "F"):
                raise ValueError("its 32-bit values have no known range")
            if picture.has_transparency_data:
                picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
            picture = picture.convert("RGB" if channels == 3 else "L")
            if picture.size != (width, height):
                picture = ImageOps.fit(picture, (width, height), Image.Resampling.BILINEAR)
            return np.asarray(picture).reshape(height, width, channels).transpose(2, 0, 1), False
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = "it is empty, or in no format that is read" if isinstance(error, UnidentifiedImageError) else error
        raise UsageError(f"{path} is a broken picture ({reason})") from None


class Pictures:
    """Like an array of float32 [picture, channel, height, width], whose rows are read when asked for."""

    def __init__(self, paths: Sequence[Path], shape: tuple[int, int, int], first_format: int = FORMAT) -> None:
        self.paths, self.shape = paths, (len(paths), *shape)
        self._is_current = first_format >= 3  # Before that, pictures were cut to 8 bits, and JPEGs decoded in full.
        self._bytes: NDArray[np.uint8] | None = None  # the pictures of 8 bits, if they are kept
        self._deep: dict[int, NDArray[np.float32] | None] = {}  # the others by row, and None where they are not kept
        self._is_checked = False
        self._scales: dict[str, Path] = {}  # a picture of each kind of scale

    def __len__(self) -> int:
        return len(self.paths)

    def _read(self, rows: Sequence[int], take: Callable[[int, NDArray[Any]], None]) -> None:
        """Gives `take` each picture, with its position in `rows`."""

        def read(position: int) -> str | None:
            path = self.paths[rows[position]]
            try:
                picture, is_float = _decoded(path, self.shape[1:], self._is_current)
            except UsageError as error:
                return str(error.args[0])
            if not is_float or np.abs(picture).max() > 2:  # floating point from 0 to 1 goes with any other picture
                self._scales.setdefault("own" if is_float else "share", path)
            take(position, picture)
            return None

        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(torch.get_num_threads()) as pool:
            broken = list(filter(None, pool.map(read, range(len(rows)))))
        if broken:
            more = [f"and {len(broken) - 20:,} more"] * (len(broken) > 20)
            raise UsageError(f"mend or remove {counted(len(broken), 'file')}:", *broken[:20], *more)
        if len(self._scales) > 1:
            raise UsageError(
                f"{self._scales['own']} holds floating-point values on a scale of their own, while "
                f"{self._scales['share']} is read as 0 to 1; save all the pictures in one way"
            )

    def check(self, keep: bool) -> None:
        """Reads every picture once, so that a broken one shows before step 1."""
        if self._is_checked:
            return
        kept = np.zeros(self.shape, np.uint8) if keep else None

        def take(row: int, picture: NDArray[Any]) -> None:
            if kept is not None and picture.dtype == np.uint8:
                kept[row] = picture
            elif kept is not None:
                self._deep[row] = picture if len(self._deep) * picture.size < _MOST_DEEP_KEPT else None

        self._read(range(len(self)), take)
        self._bytes, self._is_checked = kept, True

    def __getitem__(self, rows: Any) -> NDArray[np.float32]:
        rows = range(len(self))[rows] if isinstance(rows, slice) else rows
        if self._bytes is None:
            values, unread = np.empty((len(rows), *self.shape[1:]), np.float32), list(range(len(rows)))
        else:
            values, unread = np.divide(self._bytes[rows], 255, dtype=np.float32), []
            for position in (n for n, row in enumerate(rows if self._deep else ()) if row in self._deep):
                if (picture := self._deep[rows[position]]) is None:
                    unread.append(position)
                else:
                    values[position] = picture

        def take(position: int, picture: NDArray[Any]) -> None:
            values[unread[position]] = np.divide(picture, 255 if picture.dtype == np.uint8 else 1, dtype=np.float32)

        if unread:
            self._read([rows[position] for position in unread], take)
        return values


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


def _pictures_in(folder: Path, first_format: int) -> list[Path]:
    files = _files(folder)
    converted = {file.with_suffix("") for file in files if file.suffix.lower() in SUFFIXES}
    unread = [file for file in files if file.suffix.lower() in _UNREAD and file.with_suffix("") not in converted]
    if unread and first_format >= 3:
        raise UsageError(
            f"{folder} has {counted(len(unread), 'picture')} in a format that is not read, such as {unread[0]}; "
            "save each as PNG or TIFF, or move them away"
        )
    if others := [file.relative_to(folder) for file in files if file.suffix.lower() not in SUFFIXES]:
        logger.warning(f"{folder}: leaving out {counted(len(others), 'file')} of other kinds: {listed(others, 3)}")
    if len(others) == len(files):
        raise UsageError(f"{folder} holds no pictures; they end in {', '.join(SUFFIXES)}")
    return [file for file in files if file.suffix.lower() in SUFFIXES]


def unlabelled(path: Path, shape: tuple[int, ...], first_format: int = FORMAT) -> Source:
    """One picture, or all those in a folder and below it, in the order of their paths."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise UsageError(f"the model takes samples of shape {shape}, which are not pictures with 1 or 3 channels first")
    paths = _pictures_in(path, first_format) if path.is_dir() else [path]
    names = [str(each.relative_to(path)) if path.is_dir() else each.name for each in paths]
    pictures = Pictures(paths, (shape[0], shape[1], shape[2]), first_format)
    return Source(pictures, None, None, lambda row: str(paths[row]), files=names)


def labelled(
    images: Path,
    size: Side | tuple[Side, Side],
    channels: Literal[1, 3] = 3,
    *,
    labels: list[str] | None = None,
    first_format: int = FORMAT,
) -> Source:
    """A subfolder for each class. With `labels`, they must be among those."""
    paths = _pictures_in(images, first_format)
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
    pictures = Pictures(paths, (channels, *((size, size) if isinstance(size, int) else size)), first_format)
    targets = np.array([codes[name] for name in classes])
    return Source(pictures, targets, None, lambda row: str(paths[row]), labels=labels)
