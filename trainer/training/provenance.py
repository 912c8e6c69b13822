"""Finds out what made a run: the user's code and source files, their commit, and the libraries' versions."""

import functools
import linecache
import os
import platform
import subprocess
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from trainer.core.errors import SaveError
from trainer.core.user_code import is_user_code, is_user_module
from trainer.data.batching.datasets import Data
from trainer.data.batching.map_style import MapStyleData
from trainer.data.batching.streams import StreamData
from trainer.engines.step import Step
from trainer.native import MISSING, core
from trainer.networks.bytecode import PYTHON_TAG, code_fingerprint
from trainer.networks.objective import BatchLoss
from trainer.storage.atomic import write_text

SOURCE = "source"
_MOST_FILES = 500
_LARGEST_FILE = 2**20  # characters
_NUMBERS = (bool, int, float)
_DATA_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")


def _loss_of(update: Any) -> Any:
    loss = update.objective.loss
    function = loss.function if isinstance(loss, BatchLoss) else loss
    return getattr(function, "user_function", function)  # such as a Lightning module's `training_step`


def _parts_of(value: Any, depth: int = 4) -> Iterator[Any]:
    """Yields a data set's own objects, and the data sets and functions that they wrap."""
    if isinstance(value, MapStyleData):
        inner = [value.dataset, value.collate]
    elif isinstance(value, StreamData):
        inner = [value.source]
    elif isinstance(value, DataLoader):
        inner = [value.dataset, value.collate_fn]
    elif isinstance(value, Dataset):
        held = vars(value) if hasattr(value, "__dict__") else {}
        inner = [
            *held.get("datasets", ()),
            *(each for each in held.values() if isinstance(each, Dataset) or callable(each)),
        ]
    else:
        inner = []
    yield value
    for each in inner if depth else ():
        yield from _parts_of(each, depth - 1)


def code_checksums(step: Step, train_set: Data) -> dict[str, str]:
    """Returns a checksum of the user's code in each loss and in the training data, by the words for it in messages."""
    found = {
        f"the loss {each.name}".rstrip(): code_fingerprint(_loss_of(each), "forward", "__call__", constants=_NUMBERS)
        for each in step.updates
    }
    # A whole number that the data reads is often the run's length, which may change.
    parts = (code_fingerprint(each, *_DATA_METHODS, constants=(bool, float)) for each in _parts_of(train_set))
    found["data.train"] = "".join(parts)
    return {name: f"{PYTHON_TAG} {text}" for name, text in found.items() if text}


def changed_code(saved: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Returns the names whose code differs. Checksums of two versions of Python cannot be compared."""
    return [
        name
        for name, text in current.items()
        if saved.get(name, text).startswith(PYTHON_TAG) and saved.get(name, text) != text
    ]


def user_objects(step: Step, sets: Iterable[Data], hooks: Iterable[Any]) -> list[Any]:
    """Returns the objects of a run that may come from the user's own files."""
    found = [*step.network.modules(), *map(_loss_of, step.updates), *(each.optimizer for each in step.optimizers)]
    found += [part for data in sets for part in _parts_of(data)]
    return found + [getattr(hook, "_function", None) or getattr(hook, "callback", hook) for hook in hooks]


def source_texts(objects: Iterable[Any]) -> dict[str, str]:
    """Returns, by path, the user's files that define the objects, the main program, and the files that they import."""
    waiting: list[Any] = [sys.modules.get("__main__")]
    waiting += {id(each): each for each in map(_definition_of, objects)}.values()
    texts: dict[str, str] = {}
    seen: set[int] = set()
    while waiting and len(texts) < _MOST_FILES:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        path = None
        if isinstance(each, ModuleType):
            path = vars(each).get("__file__") or ""
            if not path.endswith(".py") or not is_user_module(each.__name__, path):
                continue
            waiting += [value for value in list(vars(each).values()) if type(value) in (ModuleType, FunctionType, type)]
        elif isinstance(each, FunctionType | type) and is_user_code(each):
            waiting.append(sys.modules.get(each.__module__))
            if isinstance(each, FunctionType):
                path = each.__code__.co_filename  # In a notebook, it stands for a cell.
            else:
                waiting += [*each.__bases__, *vars(each).values()]
        if path and path not in texts and 0 < len(text := _text_of(path)) <= _LARGEST_FILE:
            texts[path] = text
    return dict(sorted(texts.items()))


def _definition_of(value: Any) -> Any:
    value = value.func if isinstance(value, functools.partial) else getattr(value, "__func__", value)
    return value if isinstance(value, FunctionType) else type(value)


def _text_of(path: str) -> str:
    linecache.checkcache(path)
    return "".join(linecache.getlines(path))


def source_names(texts: Mapping[str, str]) -> dict[str, str]:
    """Returns a checksum of each file, by its path from the folder that holds them all."""
    paths = [os.path.abspath(path) for path in texts]
    try:
        top = os.path.commonpath([os.path.dirname(path) for path in paths])
    except ValueError:  # There are none, or they are on several drives.
        top = ""
    names = [Path(os.path.relpath(path, top)).as_posix() if top else os.path.basename(path) for path in paths]
    return {
        name: f"{zlib.crc32(text.encode(errors='replace')):08x}"
        for name, text in zip(names, texts.values(), strict=True)
    }


def copy_sources(run: Path, texts: Mapping[str, str]) -> None:
    """Writes the files into the run's folder. One that has been edited in mid-run gets its checksum in its name."""
    for (name, checksum), text in zip(source_names(texts).items(), texts.values(), strict=False):
        path = run / SOURCE / name
        with suppress(OSError, SaveError, UnicodeError):  # A full disk must not end the run.
            if path.exists() and path.read_text(encoding="utf-8") != text:
                path = path.with_stem(f"{path.stem}.{checksum}")
            if not path.exists():
                write_text(path, text)


def git_commit(paths: Iterable[str]) -> str | None:
    """Returns the commit of the first file's repository, or else the working folder's. It may end in "-dirty"."""
    folder = next((os.path.dirname(path) for path in paths if os.path.isfile(path)), "") or "."
    if not any((each / ".git").exists() for each in (Path(folder).resolve(), *Path(folder).resolve().parents)):
        return None
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=10, check=True
        ).stdout.strip()
    return None


def library_versions() -> dict[str, str]:
    """Returns the versions of Python, of this package and of the libraries that have been imported."""
    found = {"python": platform.python_version(), "hooktrainer": _own_version()}
    modules = sys.modules.copy()
    for name in sorted({name for name in modules if "." not in name} - sys.stdlib_module_names):
        if isinstance(module := modules[name], ModuleType):
            version = ModuleType.__getattribute__(module, "__dict__").get("__version__")
            if isinstance(version, str):
                found[name] = str(version)
    return found


@functools.cache
def _own_version() -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("hooktrainer")
    return "unknown"


def processor_of(device: torch.device) -> str:
    """Names what decides how a step is rounded."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    kernels = "no" if MISSING else core.instruction_set()
    return f"{platform.machine()} {device.type}, {torch.backends.cpu.get_cpu_capability()} in torch, {kernels} kernels"
