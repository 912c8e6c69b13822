"""Records a command's overrides in its run's origin.json, so that later resumes can keep them."""

import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.config.spec import RunSpec, as_toml, key_parts, plain_tables, value_at

LENGTHS = ("run.epochs", "run.steps")
FOR_ONE_RESUME = "run.accept_changes"
# For each key, this holds the `value` that was set and what the config file had at that time.
OverrideRecord = dict[str, dict[str, Any]]


def _as_text(value: Any) -> str:
    """Returns a value as TOML, which keeps what JSON would lose, such as a date. None becomes an empty text."""
    return as_toml({"value": value})


def _file_value_as_text(spec: RunSpec, key: str) -> str:
    """Returns what the config file has for `key`. Steps and epochs replace each other, so each includes both."""
    keys = LENGTHS if key in LENGTHS else [key]
    return _as_text({each: value_at(spec.original, key_parts(each)) for each in keys})


def _has_table(spec: RunSpec, key: str) -> bool:
    """True if the config file has the table that holds `key`."""
    return value_at(spec.original, key_parts(key)[:-1]) is not None


def record_overrides(spec: RunSpec) -> OverrideRecord:
    """Returns the record of the spec's overrides, in their order."""
    return {
        key: {"value": _as_text(value), "in_file": _file_value_as_text(spec, key), "has_table": _has_table(spec, key)}
        for key, value in spec.overrides.items()
        if key != FOR_ONE_RESUME
    }


def unedited_overrides(record: OverrideRecord, spec: RunSpec) -> dict[str, Any]:
    """Returns the recorded overrides, but for those whose value or table has since been edited in the file."""
    return {
        key: tomllib.loads(entry["value"]).get("value")
        for key, entry in record.items()
        if entry["in_file"] == _file_value_as_text(spec, key) and (_has_table(spec, key) or not entry["has_table"])
    }


def without_replaced_keys(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `earlier` overrides whose key, or the table that holds it, is not `given` again."""
    given_keys = [*given, *LENGTHS] if given.keys() & LENGTHS else list(given)
    prefixes = [key_parts(key) for key in given_keys]

    def is_replaced(key: str) -> bool:
        return any(key_parts(key)[: len(prefix)] == prefix for prefix in prefixes)

    return {key: value for key, value in earlier.items() if not is_replaced(key)}


def read_stored_config(folder: Path) -> dict[str, Any] | None:
    """Returns the config that a run's folder holds, or None if it has none that can be read."""
    with suppress(OSError, ValueError, RecursionError):
        return tomllib.loads((folder / "config.toml").read_text(encoding="utf-8"))
    return None


def overrides_between(spec: RunSpec, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the overrides that would make `spec` the config that a run's folder has `stored`."""
    found: dict[str, Any] = {}

    def compare(given: Any, kept: Any, key: str) -> None:
        if _is_list_of_tables(given) and _is_list_of_tables(kept) and len(given) == len(kept):
            given, kept = ({str(position): item for position, item in enumerate(items)} for items in (given, kept))
        if isinstance(given, dict) and isinstance(kept, dict):
            for name in given | kept:
                part = f'"{name}"' if "." in name else name
                compare(given.get(name), kept.get(name), f"{key}.{part}" if key else part)
        elif not _is_stored_as(given, kept, spec.folder):
            found[key] = kept

    compare({"run": {}} | plain_tables(spec.tables), {"run": {}, **stored}, "")
    return found


def _is_list_of_tables(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_stored_as(given: Any, stored: Any, folder: Path) -> bool:
    """True if two values are equal, or are paths with the same file name, since the project may have moved."""
    if isinstance(given, list) and isinstance(stored, list) and len(given) == len(stored):
        return all(_is_stored_as(one, two, folder) for one, two in zip(given, stored, strict=True))
    if isinstance(given, str) and isinstance(stored, str) and os.path.isabs(stored) and "\0" not in given:
        return Path(stored).name in (Path(given).name, (folder / given).resolve().name)
    are_both_nan = given != given and stored != stored
    return bool(given == stored or are_both_nan)
