"""Reads a config with its overrides into a `RunSpec`. It runs no user code and does not import torch."""

import copy
import dataclasses
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, time
from pathlib import Path
from typing import Any

import tomli_w

from trainer.core.errors import UsageError, error_context
from trainer.core.names import match_spelling, suggestion
from trainer.storage.folders import is_run
from trainer.storage.remote import fetched_path

MAX_BYTES = 2**24
MAX_DEPTH = 50
TABLES = (
    "run",
    "data",
    "network",
    "initialisers",
    "start",
    "loss",
    "optimizer",
    "scorers",
    "validations",
    "hooks",
    "distributed",
    "losses",
    "optimizers",
    "sweep",
    "lightning",
)
LISTS = ("preprocess", "layers", "augment")

Overrides = Mapping[str, Any] | Sequence[str]


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """A run as plain data. It is never changed: building a run works on a copy of its `tables`."""

    tables: dict[str, Any]  # The overrides have been applied to these.
    name: str  # Messages call the config by this name.
    folder: Path  # The config's paths are relative to this folder.
    path: Path | None = None
    original: dict[str, Any] = dataclasses.field(default_factory=dict)  # These are the tables before the overrides.
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)
    # This is the text of the overrides that the present command gave, or empty if the command does not resume.
    # None means that the overrides of earlier commands have not been merged in yet.
    command: str | None = None
    named: tuple[str, ...] = ()  # These keys of the present command take precedence over a live edit.
    model: Path | None = None  # The run takes its weights and fitted preprocessing from this saved model.


def parse_override(text: str) -> tuple[str, Any]:
    """Splits `KEY=VALUE`. The value is read as TOML, or else taken as text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise UsageError(f"{text!r} should be KEY=VALUE, such as optimizer.lr=1e-4")
    if value.lower() in ("true", "false", "none"):
        return key, {"true": True, "false": False}.get(value.lower())
    literal = f"0{value}" if re.match(r"[.][0-9]", value) else value  # TOML does not accept .5 for 0.5.
    with suppress(ValueError, RecursionError):
        return key, tomllib.loads(f"value = {literal}")["value"]
    return key, value


def read_spec(source: Path | str | Mapping[str, Any] | RunSpec, overrides: Overrides = ()) -> RunSpec:
    """Returns a spec from a TOML file, a mapping of tables or another spec, with `overrides` applied.

    The paths in a mapping are relative to the working folder.
    """
    if isinstance(source, Mapping):
        tables = _normalize_section_names(copy.deepcopy(_check_depth(dict(source), "the config")), "the config")
        source = RunSpec(tables, "the config", Path.cwd(), original=tables)
    elif not isinstance(source, RunSpec):
        path = fetched_path(source, "the config").resolve()
        name = str(source)
        tables = _normalize_section_names(_check_depth(_read_toml(path, name), name), name)
        if is_run(path.parent):
            tables = _relocate_paths(tables, path.parent)
        source = RunSpec(tables, name, path.parent, path, original=tables)
    given = dict(overrides if isinstance(overrides, Mapping) else map(parse_override, overrides))
    tables = copy.deepcopy(source.tables)
    all_overrides = source.overrides | given
    for key, value in given.items():
        with error_context(f"--set {key:.80}"):
            _apply_override(tables, key, _check_depth(value, "its value"), all_overrides)
            _check_depth(tables, "it")
    with error_context(source.name):
        for name, content in tables.items():
            _check_section(name, content)
    return dataclasses.replace(source, tables=tables, overrides=all_overrides)


def read_stored_spec(run: Path, text: str | None) -> RunSpec:
    """Returns the config that a run's folder holds, or the `text` that it had at an earlier time."""
    spec = read_spec(run / "config.toml")
    if text is None:
        return spec
    tables = _relocate_paths(tomllib.loads(text), spec.folder)
    return dataclasses.replace(spec, tables=tables, original=tables)


def find_folded_set(spec: RunSpec) -> tuple[str, Any] | None:
    """Returns the name and the number of folds of the data set that has `folds` but no `fold`, if there is one."""
    for name, table in spec.tables.get("data", {}).items():
        if isinstance(table, dict) and "folds" in table and "fold" not in table and "type" not in table:
            return name, table["folds"]
    return None


def one_fold(spec: RunSpec, number: int | str = 1) -> RunSpec:
    """Returns the config of one fold, or `spec` itself if it has no folds."""
    if not (folded := find_folded_set(spec)):
        return spec
    return read_spec(spec, {f"data.{folded[0]}.fold": number})


def key_parts(key: str) -> list[str]:
    """Splits a dotted key, in which a name with dots of its own is quoted."""
    top, *rest = [part.strip('"') for part in re.findall(r'"[^"]*"|[^.]+', key)] or [""]
    return [match_spelling(top, TABLES), *rest]


def _expand_singular(tables: Mapping[str, Any], parts: list[str]) -> list[str]:
    """Replaces a leading `optimizer` or `loss` with the first of `optimizers` or `losses`, as the registry does."""
    for singular, plural in (("optimizer", "optimizers"), ("loss", "losses")):
        named = tables.get(plural)
        if parts[:1] == [singular] and singular not in tables and isinstance(named, dict) and named:
            return [plural, next(iter(named)), *parts[1:]]
    return parts


def value_at(tables: Mapping[str, Any], parts: list[str]) -> Any:
    """Returns what an override of that key would replace, or None."""
    value: Any = tables
    for name in _expand_singular(tables, parts):
        try:
            value = value[_item_index(value, name)] if isinstance(value, list) else value.get(name)
        except (UsageError, AttributeError):
            return None
    return value


def plain_tables(value: Any) -> Any:
    """Returns `value` in types that TOML can hold. None is dropped from tables, and other objects become text."""
    if isinstance(value, Mapping):
        return {str(key): plain_tables(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(plain_tables, value))
    if getattr(value, "shape", None) == ():
        value = value.item()
    return value if isinstance(value, int | float | str | date | time) else str(value)


def as_toml(tables: Mapping[str, Any]) -> str:
    # tomlkit lays tables out differently, and resuming compares this text with the text that a run has stored.
    return tomli_w.dumps(plain_tables(tables))


def _read_toml(path: Path, name: str) -> dict[str, Any]:
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".gz"):
        raise UsageError(f"{name} is no config; make one with: trainer init --from {name} --target COLUMN DIR")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES:,} bytes")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}; `trainer init DIR` writes a config") from None
    except UnicodeError:
        raise UsageError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        quoted = ""
        if line_number := re.search(r"line (\d+)", str(error)):
            lines = path.read_text(encoding="utf-8-sig").split("\n")
            quoted = f": {lines[int(line_number[1]) - 1].strip()[:100]}"
        raise UsageError(f"{name} is not valid TOML: {error}{quoted}") from None


def _check_depth(value: Any, name: str) -> Any:
    """Returns `value`, or raises if it is nested too deeply for the recursive code that handles it."""
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [each for each in level if type(each) in (dict, list)]
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
        if not level:
            return value
    raise UsageError(f"{name} is nested over {MAX_DEPTH} deep; use flatter keys")


def _relocate_paths(value: Any, run: Path) -> Any:
    """Replaces each absolute path that no longer exists with the same file near the moved `run` folder, if any."""
    if isinstance(value, dict):
        return {key: _relocate_paths(item, run) for key, item in value.items()}
    if isinstance(value, list):
        return [_relocate_paths(item, run) for item in value]
    found = re.fullmatch(r"(/[^\0]+?)((?<=\.py):[\w.]+)?", value) if isinstance(value, str) else None
    if not found or os.path.exists(found[1]):
        return value
    parts = Path(found[1]).parts
    attribute = found[2] or ""  # This is the ":Name" of "/path/file.py:Name".
    for start in range(1, len(parts)):
        for folder in list(run.parents)[:3]:
            candidate = folder.joinpath(*parts[start:])
            if os.path.exists(candidate):
                return f"{candidate}{attribute}"
    return value


def _normalize_section_names(tables: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns the tables with each section under its standard spelling."""
    normalized = {match_spelling(section, TABLES): content for section, content in tables.items()}
    if len(normalized) < len(tables):
        raise UsageError(f"{name} has one section under two spellings; keep one")
    return normalized


def _apply_override(tables: dict[str, Any], key: str, value: Any, overrides: Mapping[str, Any]) -> None:
    """Sets a dotted key in place, or removes it if `value` is None."""
    *parents, last = key_parts(key)
    parents = _expand_singular(tables, parents)
    parent: Any = tables
    for depth, name in enumerate(parents):
        parent = parent[_item_index(parent, name)] if isinstance(parent, list) else parent.setdefault(name, {})
        if not isinstance(parent, dict | list):
            raise UsageError(f"{'.'.join(parents[: depth + 1])} is a value, and has no keys")
    if isinstance(parent, list):
        parent[_item_index(parent, last)] = value
    elif value is None:
        parent.pop(last, None)
    else:
        parent[last] = str(value) if isinstance(value, Path) else copy.deepcopy(value)
    if parents == ["run"] and last in ("epochs", "steps") and value is not None:
        other = "steps" if last == "epochs" else "epochs"
        if f"run.{other}" not in overrides:
            parent.pop(other, None)


def _check_section(name: str, content: Any) -> None:
    if name not in TABLES + LISTS:
        hint = suggestion(name, TABLES + LISTS) if isinstance(content, dict | list) else "put it under [run]"
        raise UsageError(f"{name} is not a section of a config; {hint}")
    if name in LISTS and not (isinstance(content, list) and all(isinstance(item, dict) for item in content)):
        raise UsageError(f"write each of the {name} as [[{name}]], with two brackets")
    if name in TABLES and not isinstance(content, dict):
        raise UsageError(f"write {name} as a table: [{name}], with its keys below")


def _item_index(items: list[Any], name: str) -> int:
    """Returns the index of the list item that has `name` as its name, its type or its position."""
    names = [str(item.get("name", item.get("type"))) if isinstance(item, dict) else "" for item in items]
    if names.count(name) == 1:
        return names.index(name)
    if name.isdecimal() and int(name) < len(items):
        return int(name)
    raise UsageError(
        f"no one item is named {name!r}; {suggestion(name, filter(None, names))} (or give a position from 0)"
    )
