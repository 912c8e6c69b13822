"""Makes an object from a table with a `type`, checking its other keys against the constructor."""

import collections.abc
import importlib
import importlib.util
import inspect
import os
import re
import sys
import typing
from collections.abc import Callable, Collection, MutableMapping
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.core import catalogue
from trainer.core.arguments import annotations, validated
from trainer.core.errors import TrainerError, UsageError
from trainer.core.names import respelt, suggestion
from trainer.core.paths import is_address, local_path

_folders: dict[Path, dict[Path, float]] = {}  # of users' files: when each file in use was written
_PATH_NAMES = re.compile(r"(?:^|_)(?:path|file|folder|dir|root)s?$")


def located(path: str | Path, folder: Path | None) -> Path:
    return ((folder or Path()) / local_path(path)).resolve()


def _forget_modules(folder: Path) -> None:
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        top = name.partition(".")[0].removeprefix("user_")
        is_theirs = isinstance(file, str) and file.startswith(
            (f"{folder}{os.sep}{top}.py", f"{folder}{os.sep}{top}{os.sep}")
        )
        if is_theirs and top not in ("__main__", "trainer"):
            del sys.modules[name]


def _import_file(path: Path) -> ModuleType:
    """As if the file's folder were the script's, so that it can import the files beside it."""
    if not path.is_file():
        siblings = [file.name for file in path.parent.glob("*.py")]
        raise UsageError(f"there is no file {path}; {suggestion(path.name, siblings)}")
    folder, written = path.parent, path.stat().st_mtime
    # Another folder's `hooks` or `model`, or an edited file's, must not stand in for this one's.
    names = {file.stem for file in folder.iterdir() if file.suffix == ".py" or (file / "__init__.py").exists()}
    for other in list(_folders):
        is_edited = other == folder and _folders[folder].get(path, written) != written
        if is_edited or (other != folder and any((other / f"{n}.py").exists() or (other / n).is_dir() for n in names)):
            _forget_modules(other)
            del _folders[other]
    _folders.setdefault(folder, {})[path] = written
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()
    name = path.stem.replace(".", "_")
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name = f"user_{name}"
    if getattr(sys.modules.get(name), "__file__", None) != str(path):
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def imported(reference: str, folder: Path | None) -> tuple[Any, str]:
    """What "file.py:Name" or "package.module:Name" names, and a reference that holds anywhere."""
    where, _, name = reference.rpartition(":")
    if not where or (where.startswith(".") and not where.endswith(".py")):
        raise UsageError(f'{reference!r} should be written "file.py:Name" or "package.module:Name"')
    if where.endswith(".py"):
        where = str(located(where, folder))
        found: Any = _import_file(Path(where))
    else:
        try:
            found = importlib.import_module(where)
        except ModuleNotFoundError as error:
            raise UsageError(f"{error}; install it, or name a file beside the config as {where}.py:{name}") from None
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"{where} has no {part}; {suggestion(part, [n for n in dir(found) if n[0] != '_'])}")
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f"{reference} is a {type(found).__name__}, not a class or a function")
    return found, f"{where}:{name}"


def resolve(kind: str, spec: Any, folder: Path | None) -> Any:
    """The class or function that a table's `type` names. The table is left with a full path."""
    if not isinstance(spec, MutableMapping) or "type" not in spec:
        raise UsageError(f'it should be a table with a type, such as {{ type = "…" }}, not {spec!r:.80}')
    if callable(name := spec["type"]):
        return name
    if not isinstance(name, str) or ":" not in name:
        return catalogue.built_in(kind, name)
    found, spec["type"] = imported(name, folder)
    return found


def _mentions(kind: Any, wanted: Any) -> bool:
    return wanted in (kind, typing.get_origin(kind)) or any(
        _mentions(part, wanted) for part in typing.get_args(kind) if not isinstance(part, list)
    )


def _with_paths(name: str, value: Any, kind: Any, folder: Path | None) -> Any:
    if isinstance(value, list):
        return [_with_paths(name, item, kind, folder) for item in value]
    if not isinstance(value, str) or folder is None or "\0" in value:
        return value
    if _mentions(kind, Path) and not (_mentions(kind, str) and is_address(value)):
        return str(located(local_path(value, name), folder))
    if _PATH_NAMES.search(name) and value.strip() and not is_address(value) and located(value, folder).exists():
        return str(located(value, folder))
    return value


def checked_arguments(
    maker: Callable[..., Any], arguments: dict[str, Any], folder: Path | None, skip: int = 0, **offered: Any
) -> dict[str, Any]:
    """`arguments` as `maker` takes them after `skip` others, with those `offered` that it asks for.

    Paths in `arguments` are made absolute in place, which is how a config gets resolved.
    """
    try:
        parameters = list(inspect.signature(maker).parameters.values())[skip:]
    except ValueError:  # a function written in C
        return dict(arguments)
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any, kinds = any(p.kind is p.VAR_KEYWORD for p in parameters), annotations(maker)
    values = {name: value for name, value in offered.items() if name in named}
    known = [name for name in named if name not in values]
    for key, value in arguments.items():
        name = key if key in named or respelt(key) not in named else respelt(key)
        if name not in known and not takes_any:
            raise UsageError(f"unknown key {key!r}; {suggestion(key, known)}")
        kind = kinds.get(name)
        value = arguments[key] = _with_paths(name, value, kind, folder)
        if (
            isinstance(value, str)
            and _mentions(kind, collections.abc.Callable)
            and (":" in value or not _mentions(kind, str))
        ):
            value, arguments[key] = imported(value, folder)
        values[name] = value if kind is None else validated(key, value, kind)
    if missing := [name for name in known if name not in values and named[name].default is named[name].empty]:
        raise UsageError(f"it needs the key {missing[0]!r}")
    return values


def construct(
    maker: Callable[..., Any], arguments: dict[str, Any], folder: Path | None, *first: Any, **offered: Any
) -> Any:
    values = checked_arguments(maker, arguments, folder, len(first), **offered)
    try:
        return maker(*first, **values)
    except (ValueError, TypeError, AssertionError) as error:
        # The user's own code shows its frames; a library's complaint is about the config.
        library = str(getattr(maker, "__module__", "")).partition(".")[0]
        if isinstance(error, TrainerError) or library not in ("torch", "torchmetrics", "trainer"):
            raise
        raise UsageError(str(error)) from None


def instantiate(
    kind: str, spec: Any, folder: Path | None, *first: Any, less: Collection[str] = (), **offered: Any
) -> Any:
    """Calls a table's `type` with its keys other than `less`. The table is left with full paths."""
    maker = resolve(kind, spec, folder)
    arguments = {key: value for key, value in spec.items() if key != "type" and key not in less}
    result = construct(maker, arguments, folder, *first, **offered)
    spec |= arguments
    return result
