"""Reads a config with its overrides into a `RunSpec`. It runs no code of the user's, and needs no torch."""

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

from trainer.core.errors import UsageError, at
from trainer.core.names import as_spelt_in, suggestion
from trainer.core.paths import local_path
from trainer.storage.folders import is_run

MAX_BYTES = 2**24
MAX_DEPTH = 50
TABLES = (
    "run", "data", "network", "initialisers", "loss", "optimizer", "scorers", "validations", "hooks", "distributed",
    "losses", "optimizers", "sweep",
)  # fmt: skip
LISTS = ("preprocess", "layers", "augment")

Overrides = Mapping[str, Any] | Sequence[str]


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """A run as plain data. Nothing changes one: building a run works on a copy of its `tables`."""

    tables: dict[str, Any]  # after the overrides
    name: str  # for messages
    folder: Path  # that its paths are relative to
    path: Path | None = None
    original: dict[str, Any] = dataclasses.field(default_factory=dict)  # the tables before the overrides
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)
    kept: dict[str, Any] = dataclasses.field(default_factory=dict)
    command: str | None = None  # the overrides that this very command gave, as a text; empty if it does not resume
    named: tuple[str, ...] = ()  # the keys among those that set a live edit back
    model: Path | None = None  # a saved model, whose weights and fitted preprocessing the run takes


def setting(text: str) -> tuple[str, Any]:
    """Splits `KEY=VALUE`. The value is read as TOML, or else taken as text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise UsageError(f"{text!r} should be KEY=VALUE, such as optimizer.lr=1e-4")
    if value.lower() in ("true", "false", "none"):
        return key, {"true": True, "false": False}.get(value.lower())
    with suppress(ValueError, RecursionError):
        return key, tomllib.loads(f"value = {'0' * bool(re.match(r'[.][0-9]', value))}{value}")["value"]
    return key, value


def read_spec(source: Path | str | Mapping[str, Any] | RunSpec, overrides: Overrides = ()) -> RunSpec:
    """From a TOML file, from its tables as a mapping, or from another spec. A mapping's paths are relative to here."""
    if isinstance(source, Mapping):
        tables = _respelt(copy.deepcopy(_shallow(dict(source), "the config")), "the config")
        source = RunSpec(tables, "the config", Path.cwd(), original=tables)
    elif not isinstance(source, RunSpec):
        path = local_path(source, "the config").resolve()
        tables = _respelt(_shallow(_read(path, str(source)), str(source)), str(source))
        tables = _relocated(tables, path.parent) if is_run(path.parent) else tables
        source = RunSpec(tables, str(source), path.parent, path, tables)
    given = dict(overrides if isinstance(overrides, Mapping) else map(setting, overrides))
    tables, everything = copy.deepcopy(source.tables), source.overrides | given
    for key, value in given.items():
        with at(f"--set {key:.80}"):
            _set(tables, key, _shallow(value, "its value"), everything)
            _shallow(tables, "it")
    with at(source.name):
        for name, content in tables.items():
            _check_section(name, content)
    return dataclasses.replace(source, tables=tables, overrides=everything)


def folded_set(spec: RunSpec) -> tuple[str, Any] | None:
    """The name of the set that has `folds` and no `fold`, and how many it has."""
    sets = {name: table for name, table in spec.tables.get("data", {}).items() if isinstance(table, dict)}
    wanted = (name for name, table in sets.items() if "folds" in table and not {"fold", "type"} & set(table))
    return next(((name, sets[name]["folds"]) for name in wanted), None)


def one_fold(spec: RunSpec, number: int | str = 1) -> RunSpec:
    """A config without folds stays as it is."""
    return read_spec(spec, {f"data.{found[0]}.fold": number}) if (found := folded_set(spec)) else spec


def key_parts(key: str) -> list[str]:
    """Splits a dotted key, in which a name with dots of its own is quoted."""
    top, *rest = [part.strip('"') for part in re.findall(r'"[^"]*"|[^.]+', key)] or [""]
    return [as_spelt_in(top, TABLES), *rest]


def _in_first_of_several(tables: Mapping[str, Any], parts: list[str]) -> list[str]:
    """As in the registry, `optimizer` and `loss` stand for the first of `optimizers` and `losses`."""
    for one, several in (("optimizer", "optimizers"), ("loss", "losses")):
        if parts[:1] == [one] and one not in tables and isinstance(named := tables.get(several), dict) and named:
            return [several, next(iter(named)), *parts[1:]]
    return parts


def value_at(tables: Mapping[str, Any], parts: list[str]) -> Any:
    """Returns what an override of that key would replace, or None."""
    value: Any = tables
    for name in _in_first_of_several(tables, parts):
        try:
            value = value[_position(value, name)] if isinstance(value, list) else value.get(name)
        except (UsageError, AttributeError):
            return None
    return value


def plain_tables(value: Any) -> Any:
    """Overrides from Python may hold any object, which becomes its text."""
    if isinstance(value, Mapping):
        return {str(key): plain_tables(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(plain_tables, value))
    value = value.item() if getattr(value, "shape", None) == () else value
    return value if isinstance(value, int | float | str | date | time) else str(value)


def as_toml(tables: Mapping[str, Any]) -> str:
    return tomli_w.dumps(plain_tables(tables))


def _read(path: Path, name: str) -> dict[str, Any]:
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
        line = re.search(r"line (\d+)", str(error))
        lines = path.read_text(encoding="utf-8-sig").split("\n") if line else []
        quoted = f": {lines[int(line[1]) - 1].strip()[:100]}" if line else ""
        raise UsageError(f"{name} is not valid TOML: {error}{quoted}") from None


def _shallow(value: Any, name: str) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH):
        holders = [each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list)]
        if not (level := [item for holder in holders for item in holder]):
            return value
    raise UsageError(f"{name} is nested over {MAX_DEPTH} deep; use flatter keys")


def _relocated(value: Any, run: Path) -> Any:
    """A run's own config has full paths. One that is gone is looked for where the run has moved to."""
    if isinstance(value, dict):
        return {key: _relocated(item, run) for key, item in value.items()}
    if isinstance(value, list):
        return [_relocated(item, run) for item in value]
    if not (isinstance(value, str) and (found := re.fullmatch(r"(/[^\0]+?)((?<=\.py):[\w.]+)?", value))):
        return value
    parts = Path(found[1]).parts
    tails = () if os.path.exists(found[1]) else (parts[start:] for start in range(1, len(parts)))
    places = (folder.joinpath(*tail) for tail in tails for folder in list(run.parents)[:3])
    return next((f"{place}{found[2] or ''}" for place in places if os.path.exists(place)), value)


def _respelt(tables: dict[str, Any], name: str) -> dict[str, Any]:
    spelt = {as_spelt_in(section, TABLES): content for section, content in tables.items()}
    if len(spelt) < len(tables):
        raise UsageError(f"{name} has one section under two spellings; keep one")
    return spelt


def _set(tables: dict[str, Any], key: str, value: Any, overrides: Mapping[str, Any]) -> None:
    """None removes the key. An item of a list is found by its name, its type or its position."""
    *parents, last = key_parts(key)
    parents = _in_first_of_several(tables, parents)
    holder: Any = tables
    for depth, name in enumerate(parents):
        holder = holder[_position(holder, name)] if isinstance(holder, list) else holder.setdefault(name, {})
        if not isinstance(holder, dict | list):
            raise UsageError(f"{'.'.join(parents[: depth + 1])} is a value, and has no keys")
    if isinstance(holder, list):
        holder[_position(holder, last)] = value
    elif value is None:
        holder.pop(last, None)
    else:
        holder[last] = str(value) if isinstance(value, Path) else copy.deepcopy(value)
    if parents == ["run"] and last in ("epochs", "steps") and value is not None:
        other = "steps" if last == "epochs" else "epochs"
        if f"run.{other}" not in overrides:
            holder.pop(other, None)


def _check_section(name: str, content: Any) -> None:
    if name not in TABLES + LISTS:
        hint = suggestion(name, TABLES + LISTS) if isinstance(content, dict | list) else "put it under [run]"
        raise UsageError(f"{name} is not a section of a config; {hint}")
    if name in LISTS and not (isinstance(content, list) and all(isinstance(item, dict) for item in content)):
        raise UsageError(f"write each of the {name} as [[{name}]], with two brackets")
    if name in TABLES and not isinstance(content, dict):
        raise UsageError(f"write {name} as a table: [{name}], with its keys below")


def _position(items: list[Any], name: str) -> int:
    names = [str(item.get("name", item.get("type"))) if isinstance(item, dict) else "" for item in items]
    if names.count(name) == 1:
        return names.index(name)
    if name.isdecimal() and int(name) < len(items):
        return int(name)
    raise UsageError(
        f"no one item is named {name!r}; {suggestion(name, filter(None, names))} (or give a position from 0)"
    )
