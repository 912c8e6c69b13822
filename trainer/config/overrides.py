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
Record = dict[str, dict[str, Any]]  # by key: the `value` that was set, and what the config file had then


def _as_text(value: Any) -> str:
    """TOML keeps what JSON would lose, such as a date. None, which removes a key, becomes an empty text."""
    return as_toml({"value": value})


def _in_file(spec: RunSpec, key: str) -> str:
    """A length in steps replaces one in epochs, so an edit to either counts for both."""
    return _as_text({each: value_at(spec.original, key_parts(each)) for each in (LENGTHS if key in LENGTHS else [key])})


def _has_table(spec: RunSpec, key: str) -> bool:
    return value_at(spec.original, key_parts(key)[:-1]) is not None


def record_overrides(spec: RunSpec) -> Record:
    """Returns the spec's overrides, in their order."""
    return {
        key: {"value": _as_text(value), "in_file": _in_file(spec, key), "has_table": _has_table(spec, key)}
        for key, value in spec.overrides.items()
        if key != FOR_ONE_RESUME
    }


def still_in_force(record: Record, spec: RunSpec) -> dict[str, Any]:
    """Returns the recorded overrides, but for those whose value or table has since been edited in the file."""
    return {
        key: tomllib.loads(entry["value"]).get("value")
        for key, entry in record.items()
        if entry["in_file"] == _in_file(spec, key) and (_has_table(spec, key) or not entry["has_table"])
    }


def not_replaced(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `earlier` overrides whose key, or the table that holds it, is not `given` again."""
    keys = [key_parts(key) for key in (*given, *(LENGTHS if given.keys() & LENGTHS else ()))]
    return {key: value for key, value in earlier.items() if all(key_parts(key)[: len(new)] != new for new in keys)}


def stored_tables(folder: Path) -> dict[str, Any] | None:
    """Returns the config that a run's folder holds, or None if it has none that can be read."""
    with suppress(OSError, ValueError, RecursionError):
        return tomllib.loads((folder / "config.toml").read_text(encoding="utf-8"))
    return None


def overrides_between(spec: RunSpec, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the overrides that would make `spec` the config that a run's folder has `stored`."""
    found: dict[str, Any] = {}

    def compare(given: Any, kept: Any, key: str) -> None:
        if _are_tables(given) and _are_tables(kept) and len(given) == len(kept):
            given, kept = ({str(position): item for position, item in enumerate(items)} for items in (given, kept))
        if isinstance(given, dict) and isinstance(kept, dict):
            for name in given | kept:
                compare(given.get(name), kept.get(name), key + "." * bool(key) + (f'"{name}"' if "." in name else name))
        elif not _is_stored_as(given, kept, spec.folder):
            found[key] = kept

    compare({"run": {}} | plain_tables(spec.tables), {"run": {}, **stored}, "")
    return found


def _are_tables(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _is_stored_as(given: Any, stored: Any, folder: Path) -> bool:
    """A stored config has full paths, and the project may have moved since."""
    if isinstance(given, list) and isinstance(stored, list) and len(given) == len(stored):
        return all(_is_stored_as(one, two, folder) for one, two in zip(given, stored, strict=True))
    if isinstance(given, str) and isinstance(stored, str) and os.path.isabs(stored) and "\0" not in given:
        return Path(stored).name in (Path(given).name, (folder / given).resolve().name)
    return bool(given == stored or (given != given and stored != stored))
