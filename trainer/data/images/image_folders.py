"""Finds the pictures in a folder, and their classes in the names of its subfolders."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import counted, listed, normalize_name, suggestion
from trainer.data.images.lazy_images import LazyImages, is_picture
from trainer.data.old_formats import rules_for
from trainer.data.source import Source
from trainer.storage.headers import FORMAT

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".avif")
_UNSUPPORTED = (
    ".heic",
    ".heif",
    ".jp2",
    ".jxl",
    ".dcm",
    ".exr",
    ".fits",
    ".dng",
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".tga",
)
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")
_SET_NAMES = {"train", "val", "valid", "validation", "test"}
Side = Annotated[int, Field(ge=1, le=8192)]


def _visible_entries(folder: Path) -> list[Path]:
    try:
        found = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"cannot read the folder {folder}: {error.strerror}") from None
    return [p for p in found if not p.name.startswith((".", "__MACOSX")) and p.name.lower() not in _SYSTEM_FILES]


def _files(folder: Path, ancestors: tuple[Path, ...] = ()) -> list[Path]:
    """Returns the visible files in the folder and below it."""
    resolved = folder.resolve()
    if resolved in ancestors:  # It is a link back up.
        return []
    files = []
    for path in _visible_entries(folder):
        files += _files(path, (*ancestors, resolved)) if path.is_dir() else [path]
    return files


def _pictures_in(folder: Path, first_format: int) -> list[Path]:
    """Returns the picture files in the folder and below it. It reports other files, and raises if none is left."""
    files = _files(folder)
    converted = {file.with_suffix("") for file in files if file.suffix.lower() in SUFFIXES}
    unsupported = [
        file for file in files if file.suffix.lower() in _UNSUPPORTED and file.with_suffix("") not in converted
    ]
    if unsupported and rules_for(first_format).refuses_unsupported_images:
        raise UsageError(
            f"{folder} has {counted(len(unsupported), 'picture')} in a format that is not read, "
            f"such as {unsupported[0]}; save each as PNG or TIFF, or move them away"
        )
    looks_inside = rules_for(first_format).finds_unnamed_images
    is_kept = {file: file.suffix.lower() in SUFFIXES or (looks_inside and _is_unnamed_picture(file)) for file in files}
    if others := [file.relative_to(folder) for file in files if not is_kept[file]]:
        logger.warning(f"{folder}: leaving out {counted(len(others), 'file')} of other kinds: {listed(others, 3)}")
    if len(others) == len(files):
        raise UsageError(f"{folder} holds no pictures; they end in {', '.join(SUFFIXES)}")
    return [file for file in files if is_kept[file]]


def _is_unnamed_picture(file: Path) -> bool:
    """True for a picture whose name does not say so, as after a download. A raw file may look like a TIFF."""
    return file.suffix.lower() not in _UNSUPPORTED and file.is_file() and is_picture(file)


def read_unlabelled_images(path: Path, shape: tuple[int, ...], first_format: int = FORMAT) -> Source:
    """Returns one picture, or all those in a folder and below it, in the order of their paths."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise UsageError(f"the model takes samples of shape {shape}, which are not pictures with 1 or 3 channels first")
    paths = _pictures_in(path, first_format) if path.is_dir() else [path]
    names = [str(each.relative_to(path)) if path.is_dir() else each.name for each in paths]
    pictures = LazyImages(paths, (shape[0], shape[1], shape[2]), first_format)
    return Source(pictures, None, None, lambda row: str(paths[row]), files=names)


def read_labelled_images(
    images: Path,
    size: Side | tuple[Side, Side],
    channels: Literal[1, 3] = 3,
    *,
    labels: list[str] | None = None,
    first_format: int = FORMAT,
) -> Source:
    """Returns the pictures of a folder that has a subfolder for each class, among any given `labels`."""
    paths = _pictures_in(images, first_format)
    if loose := [path for path in paths if path.parent == images]:
        raise UsageError(f"{loose[0]} is in no class's folder; put each picture in a subfolder named after its class")
    classes = [path.relative_to(images).parts[0] for path in paths]
    if labels is None:
        labels = sorted(set(classes))
        _check_class_folders(images, labels)
    class_numbers = _class_numbers(images, dict.fromkeys(classes), labels)
    height, width = (size, size) if isinstance(size, int) else size
    pictures = LazyImages(paths, (channels, height, width), first_format)
    targets = np.array([class_numbers[name] for name in classes])
    return Source(pictures, targets, None, lambda row: str(paths[row]), labels=labels)


def _check_class_folders(images: Path, labels: list[str]) -> None:
    """Raises if the subfolders of a training folder cannot be its classes."""
    if empty := [path for path in _visible_entries(images) if path.is_dir() and path.name not in labels]:
        logger.warning(f"{empty[0]} holds no picture, so it is no class")
    if len(labels) < 2:
        raise UsageError(f"{images} has only the class {labels[0]}; name the folder that holds one for each class")
    names = {label.lower() for label in labels}
    if {"train"} < names <= _SET_NAMES:
        raise UsageError(f"{images} holds {listed(sorted(names))}, which are sets and not classes; name one of them")


def _class_numbers(images: Path, folders: Iterable[str], labels: list[str]) -> dict[str, int]:
    """Returns the position of the label that each folder is named after: exactly, or else in a near spelling."""
    by_spelling = {normalize_name(label): number for number, label in enumerate(labels)}
    by_spelling |= {label: number for number, label in enumerate(labels)}
    numbers = {}
    for name in folders:
        number = by_spelling.get(name, by_spelling.get(normalize_name(name)))
        if number is None:
            raise UsageError(f"{images / name} is not one of the training classes; {suggestion(name, labels)}")
        numbers[name] = number
    return numbers
