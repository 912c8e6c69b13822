"""Reads a run's maximised inputs, and the pictures that its hooks have saved, for the page."""

import functools
import re
import zipfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trainer.analysis.pictures import image_data_url, sample_data_url
from trainer.web.folders import Folder

_MAX_SAMPLES = 50
_MAX_PER_NAME = 4
_MAX_FILES = 24
_MAX_VALUES = 2000


def maximised(folder: Folder) -> list[dict[str, Any]]:
    """Returns the newest inputs that each `maximise` hook has found."""
    paths = sorted(path for path in folder.path.glob("maximised/*-*.npz") if path.is_file() and folder.holds(path))
    newest = {path.stem.rpartition("-")[0]: path for path in paths}
    found = []
    for name, path in newest.items():
        with suppress(OSError, ValueError, KeyError, zipfile.BadZipFile), np.load(path, allow_pickle=False) as saved:
            samples = saved["network_input"][:_MAX_SAMPLES]
            titles = saved["title"][:_MAX_SAMPLES].tolist()
            shown: dict[str, Any] = {"name": name, "step": int(path.stem.rpartition("-")[2]), "titles": titles}
            if samples.ndim > 2:
                shown["pictures"] = list(map(sample_data_url, samples))
            elif "columns" in saved:
                shown |= {"columns": saved["columns"].tolist(), "cells": saved["cells"][:, :_MAX_SAMPLES].tolist()}
            else:
                shown["vectors"] = np.nan_to_num(samples[:, :_MAX_VALUES]).tolist()
            found.append(shown)
    return found


@functools.lru_cache(2 * _MAX_FILES)
def _thumbnail(path: Path, version: int) -> str | None:
    """Returns a small copy of the picture as a data URL. `version` is only a part of the cache's key."""
    with (
        suppress(OSError, ValueError, Image.DecompressionBombError),
        Image.open(path, formats=["PNG", "JPEG"]) as image,
    ):
        image.thumbnail((900, 900))
        return image_data_url(image.convert("RGBA"))
    return None


def saved_pictures(folder: Folder) -> list[dict[str, str]]:
    """Returns the newest few pictures of each numbered series, such as drawn-<step>.png."""
    series = defaultdict(list)
    for path in (*folder.path.glob("*.*"), *folder.path.glob("*/*.*")):
        is_picture = path.suffix.lower() in (".png", ".jpg", ".jpeg") and path.parent.name != "maximised"
        if is_picture and path.is_file() and folder.holds(path):
            name = path.relative_to(folder.path).as_posix()
            series[re.sub(r"\d+", "", name)].append((path.stat().st_mtime_ns, name, path))
    newest = []
    for _, files in sorted(series.items()):
        newest += sorted(files, reverse=True)[:_MAX_PER_NAME]
    shown = ((name, _thumbnail(path, version)) for version, name, path in newest[:_MAX_FILES])
    return [{"name": name, "picture": address} for name, address in shown if address]
