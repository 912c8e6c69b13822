"""Reads a config with its overrides, and writes one back. Needs no torch."""

import copy
import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.errors import UsageError, at
from trainer.names import as_spelt_in, suggestion

MAX_BYTES = 2**24
TABLES = (
    "run",
    "data",
    "network",
    "initialisers",
    "loss",
    "optimizer",
    "scorers",
    "validations",
    "hooks",
    "distributed",
)
LISTS = ("preprocess", "layers")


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


class Config:
    """`tables` is the file after its overrides, and building a run leaves its paths absolute."""

    def __init__(self, path: Path, overrides: Mapping[str, Any] | Sequence[str] = ()) -> None:
        self.name, self.path = str(path), path.resolve()
        self.folder = self.path.parent
        self.tables = self._read()
        self._original = copy.deepcopy(self.tables)
        self.overrides = dict(overrides if isinstance(overrides, Mapping) else map(setting, overrides))
        self.kept: dict[str, Any] = {}  # overrides that a later resume keeps: the file's value, and ours
        for key, value in self.overrides.items():
            with at(f"--set {key}"):
                self._set(key, value)
        with at(self.name):
            for name, content in self.tables.items():
                _check_section(name, content)

    def _read(self) -> dict[str, Any]:
        try:
            if self.path.stat().st_size > MAX_BYTES:
                raise ValueError(f"it is over {MAX_BYTES:,} bytes")
            tables = tomllib.loads(self.path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror}; `trainer init DIR` writes a config") from None
        except UnicodeError:
            raise UsageError(f"{self.name} is not UTF-8 text; save it as UTF-8") from None
        except (ValueError, RecursionError) as error:
            line = re.search(r"line (\d+)", str(error))
            lines = self.path.read_text(encoding="utf-8-sig").split("\n") if line else []
            quoted = f": {lines[int(line[1]) - 1].strip()[:100]}" if line else ""
            raise UsageError(f"{self.name} is not valid TOML: {error}{quoted}") from None
        spelt = {as_spelt_in(name, TABLES): content for name, content in tables.items()}
        if len(spelt) < len(tables):
            raise UsageError(f"{self.name} has one section under two spellings; keep one")
        return spelt

    def _set(self, key: str, value: Any) -> None:
        """None removes the key. An item of a list is found by its name, its type or its position."""
        top, *rest = [part.strip('"') for part in re.findall(r'"[^"]*"|[^.]+', key)] or [""]
        *parents, last = as_spelt_in(top, TABLES), *rest
        holder: Any = self.tables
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
            if f"run.{other}" not in self.overrides:
                holder.pop(other, None)

    def _in_file(self, key: str) -> Any:
        value: Any = self._original
        for name in key.split("."):
            value = value.get(as_spelt_in(name, value)) if isinstance(value, dict) else None
        return value

    def resume_with(self, kept: Mapping[str, Any]) -> dict[str, Any]:
        """A rate set on one resume holds for the next, until the file's own value is edited."""
        still = {k: v for k, (was, v) in kept.items() if k not in self.overrides and self._in_file(k) == was}
        for key, value in still.items():
            self._set(key, value)
        given = {k: v for k, v in self.overrides.items() if k.startswith(("optimizer.", "optimiser."))}
        self.kept = {key: (self._in_file(key), value) for key, value in (still | given).items()}
        return still

    def text(self) -> str:
        lines = []
        for name, content in self.tables.items():
            for table in content if name in LISTS else [content]:
                is_nested = name in ("data", "scorers", "validations", "hooks")
                inner = {key: item for key, item in table.items() if is_nested and isinstance(item, dict)}
                if len(inner) < len(table):
                    own = {key: item for key, item in table.items() if key not in inner}
                    lines += [f"[[{name}]]" if name in LISTS else f"[{name}]", *_pairs(own), ""]
                for key, item in inner.items():
                    lines += [f"[{name}.{_key(key)}]", *_pairs(item), ""]
        return "\n".join(lines)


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


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _pairs(table: Mapping[str, Any]) -> list[str]:
    return [f"{_key(key)} = {_value(value)}" for key, value in table.items()]


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(_pairs(value)) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_value, value)) + "]"
    if isinstance(value, float):
        return repr(float(value))
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
