"""A run's maximised inputs, and the pictures that its hooks have saved."""

import functools
import re
import zipfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trainer.analysis.pictures import as_address, picture_address
from trainer.web.folders import Folder

_MOST_SAMPLES, _MOST_OF_A_NAME, _MOST_FILES, _MOST_VALUES = 50, 4, 24, 2000


def maximised(folder: Folder) -> list[dict[str, Any]]:
    """The newest of each hook."""
    paths = sorted(path for path in folder.path.glob("maximised/*-*.npz") if path.is_file() and folder.holds(path))
    found = []
    for name, path in {path.stem.rpartition("-")[0]: path for path in paths}.items():
        with suppress(OSError, ValueError, KeyError, zipfile.BadZipFile), np.load(path, allow_pickle=False) as saved:
            samples, titles = saved["network_input"][:_MOST_SAMPLES], saved["title"][:_MOST_SAMPLES].tolist()
            shown: dict[str, Any] = {"name": name, "step": int(path.stem.rpartition("-")[2]), "titles": titles}
            if samples.ndim > 2:
                shown["pictures"] = list(map(picture_address, samples))
            elif "columns" in saved:
                shown |= {"columns": saved["columns"].tolist(), "cells": saved["cells"][:, :_MOST_SAMPLES].tolist()}
            else:
                shown["vectors"] = np.nan_to_num(samples[:, :_MOST_VALUES]).tolist()
            found.append(shown)
    return found


@functools.lru_cache(2 * _MOST_FILES)
def _thumbnail(path: Path, version: int) -> str | None:
    with (
        suppress(OSError, ValueError, Image.DecompressionBombError),
        Image.open(path, formats=["PNG", "JPEG"]) as image,
    ):
        image.thumbnail((900, 900))
        return as_address(image.convert("RGBA"))
    return None


def saved_pictures(folder: Folder) -> list[dict[str, str]]:
    """The newest few of each name, such as drawn-<step>.png."""
    series = defaultdict(list)
    for path in (*folder.path.glob("*.*"), *folder.path.glob("*/*.*")):
        is_picture = path.suffix.lower() in (".png", ".jpg", ".jpeg") and path.parent.name != "maximised"
        if is_picture and path.is_file() and folder.holds(path):
            name = path.relative_to(folder.path).as_posix()
            series[re.sub(r"\d+", "", name)].append((path.stat().st_mtime_ns, name, path))
    newest = [each for _, files in sorted(series.items()) for each in sorted(files)[: -_MOST_OF_A_NAME - 1 : -1]]
    shown = ((name, _thumbnail(path, version)) for version, name, path in newest[:_MOST_FILES])
    return [{"name": name, "picture": address} for name, address in shown if address]
