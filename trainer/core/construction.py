"""Constructs an object from a config table with a `type`, and validates the other keys against its signature."""

import collections.abc
import importlib
import inspect
import re
import typing
from collections.abc import Callable, Collection, MutableMapping
from pathlib import Path
from typing import Any

from trainer.core import catalogue
from trainer.core.arguments import type_hints_of, validated
from trainer.core.errors import TrainerError, UsageError
from trainer.core.names import match_spelling, suggestion
from trainer.core.paths import is_url, local_path
from trainer.core.user_modules import import_file

_PATH_LIKE_NAME = re.compile(r"(?:^|_)(?:path|file|folder|dir|root)s?$")


def absolute_path(path: str | Path, folder: Path | None) -> Path:
    """Returns `path` as an absolute path. A relative one starts from `folder`, or else from the working directory."""
    return ((folder or Path()) / local_path(path)).resolve()


def import_reference(reference: str, folder: Path | None) -> tuple[Any, str]:
    """Imports "file.py:Name" or "package.module:Name". Returns the object, and the reference with an absolute path."""
    source, _, name = reference.rpartition(":")
    if not source or (source.startswith(".") and not source.endswith(".py")):
        raise UsageError(f'{reference!r} should be written "file.py:Name" or "package.module:Name"')
    if source.endswith(".py"):
        source = str(absolute_path(source, folder))
        found: Any = import_file(Path(source))
    else:
        try:
            found = importlib.import_module(source)
        except ModuleNotFoundError as error:
            raise UsageError(f"{error}; install it, or name a file beside the config as {source}.py:{name}") from None
    for part in name.split("."):
        if not hasattr(found, part):
            public_names = [each for each in dir(found) if not each.startswith("_")]
            raise UsageError(f"{source} has no {part}; {suggestion(part, public_names)}")
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f"{reference} is a {type(found).__name__}, not a class or a function")
    return found, f"{source}:{name}"


def resolve_type(kind: str, spec: Any, folder: Path | None) -> Any:
    """Returns the class or function that a table's `type` names. A path in `type` is made absolute in place."""
    if not isinstance(spec, MutableMapping) or "type" not in spec:
        raise UsageError(f'it should be a table with a type, such as {{ type = "…" }}, not {spec!r:.80}')
    name = spec["type"]
    if callable(name):
        return name
    if not isinstance(name, str) or ":" not in name:
        return catalogue.built_in(kind, name)
    factory, spec["type"] = import_reference(name, folder)
    return factory


def _mentions(annotation: Any, wanted: Any) -> bool:
    """Returns whether the type `wanted` occurs anywhere in `annotation`, as `Path` does in `list[Path] | None`."""
    if wanted in (annotation, typing.get_origin(annotation)):
        return True
    # A list among the arguments holds the parameters of a `Callable`.
    return any(_mentions(part, wanted) for part in typing.get_args(annotation) if not isinstance(part, list))


def _with_absolute_paths(name: str, value: Any, annotation: Any, folder: Path | None) -> Any:
    """Makes `value` absolute if it is annotated as a `Path`, or if it is named like a path and that path exists."""
    if isinstance(value, list):
        return [_with_absolute_paths(name, item, annotation, folder) for item in value]
    if not isinstance(value, str) or folder is None or "\0" in value:
        return value
    if _mentions(annotation, Path) and not (_mentions(annotation, str) and is_url(value)):
        return str(absolute_path(local_path(value, name), folder))
    if _PATH_LIKE_NAME.search(name) and value.strip() and not is_url(value):
        path = absolute_path(value, folder)
        if path.exists():
            return str(path)
    return value


def _is_function_reference(value: Any, annotation: Any) -> bool:
    """Returns whether `value` is text that names a function, where the annotation asks for one."""
    if not isinstance(value, str) or not _mentions(annotation, collections.abc.Callable):
        return False
    return ":" in value or not (_mentions(annotation, str) or _mentions(annotation, typing.Literal))


def checked_arguments(
    factory: Callable[..., Any], arguments: dict[str, Any], folder: Path | None, skip: int = 0, **offered: Any
) -> dict[str, Any]:
    """Returns validated keyword arguments for `factory`: `arguments`, and those of `offered` that it has names for.

    The first `skip` parameters are left for the caller to pass by position. Paths in `arguments` are made absolute in
    place, which is how a config gets resolved.
    """
    try:
        parameters = list(inspect.signature(factory).parameters.values())[skip:]
    except ValueError:  # A function that is written in C may have no signature.
        return dict(arguments)
    named = {each.name: each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters)
    hints = type_hints_of(factory)

    values = {name: value for name, value in offered.items() if name in named}
    config_keys = [name for name in named if name not in values]
    for key, value in arguments.items():
        name = match_spelling(key, named)
        if name not in config_keys and not takes_any_keyword:
            raise UsageError(f"unknown key {key!r}; {suggestion(key, config_keys)}")
        annotation = hints.get(name)
        value = _with_absolute_paths(name, value, annotation, folder)
        arguments[key] = value
        if _is_function_reference(value, annotation):
            value, arguments[key] = import_reference(value, folder)
        values[name] = value if annotation is None else validated(key, value, annotation)

    for name in config_keys:
        if name not in values and named[name].default is inspect.Parameter.empty:
            raise UsageError(f"it needs the key {name!r}")
    return values


def construct(
    factory: Callable[..., Any], arguments: dict[str, Any], folder: Path | None, *positional: Any, **offered: Any
) -> Any:
    """Calls `factory` with `positional`, and with the keyword arguments that `checked_arguments` returns."""
    values = checked_arguments(factory, arguments, folder, len(positional), **offered)
    try:
        return factory(*positional, **values)
    except (ValueError, TypeError, AssertionError) as error:
        # An error in the user's own code keeps its traceback. An error from a library is about the config.
        library = str(getattr(factory, "__module__", "")).partition(".")[0]
        if isinstance(error, TrainerError) or library not in ("torch", "torchmetrics", "trainer"):
            raise
        raise UsageError(str(error)) from None


def instantiate(
    kind: str, spec: Any, folder: Path | None, *positional: Any, exclude: Collection[str] = (), **offered: Any
) -> Any:
    """Calls a table's `type` with its keys other than `exclude`. The table's paths are made absolute in place."""
    factory = resolve_type(kind, spec, folder)
    arguments = {key: value for key, value in spec.items() if key != "type" and key not in exclude}
    result = construct(factory, arguments, folder, *positional, **offered)
    spec |= arguments
    return result
