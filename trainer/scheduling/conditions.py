"""The `when` language: parsed into small terms, never evaluated as Python."""

import math
import operator
import re
from collections.abc import Callable, Collection
from typing import Any

from trainer.core.directions import usual_mode
from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.registry.tree import Registry

MAX_LENGTH = 2000
MAX_NESTING = 32

Test = Callable[[Registry], bool]

_TOKEN = re.compile(
    r"""\s*(?:(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?![\w.])
    |(?P<key>[^\W\d][\w-]*(?:\.[\w-]+)*)|(?P<text>"[^"]*"|'[^']*')|(?P<sign>[<>=!]=|[<>(),=]))""",
    re.VERBOSE,
)
_COMPARISONS = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt,
    ">=": operator.ge, "==": operator.eq, "!=": operator.ne,
}  # fmt: skip
_CONSTANTS = {"true": True, "false": False, "none": None}
_FUNCTIONS = ("new_max", "new_min", "plateau", "repeated")
_UNWRITTEN = object()


def _scalar(registry: Registry, key: str) -> Any:
    value = registry.get(key, _UNWRITTEN)
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        return value.item()
    if value is _UNWRITTEN or value is None or isinstance(value, int | float | str):
        return value
    raise UsageError(f"{key} is a {type(value).__name__}, and a condition needs a single value")


def improves(value: float, best: float | None, mode: str) -> bool:
    """Whether `value` beats `best`. NaN never does."""
    if best is None:
        return not math.isnan(value)
    return value > best if mode == "max" else value < best


class _Record:
    """Follows a key's best value. With `patience` it is `plateau`, else `new_max` or `new_min`."""

    def __init__(self, key: str, mode: str, patience: int | None) -> None:
        self.keys, self._mode, self._patience = {key}, mode, patience
        self.label = f"{'plateau' if patience else 'new'} {mode} {key}"
        self.state: dict[str, Any] = {"best": None, "waited": 0, "new": False}

    def advance(self, registry: Registry) -> None:
        (key,) = self.keys
        value = _scalar(registry, key)
        if isinstance(value, str):
            raise UsageError(f"{key} is the text {value!r}, and has no best value")
        if value is _UNWRITTEN or value is None:
            return
        if improves(value, self.state["best"], self._mode):
            self.state = {"best": value, "waited": 0, "new": True}
        else:
            self.state |= {"waited": self.state["waited"] + 1, "new": False}

    def __call__(self, registry: Registry) -> bool:
        return bool(self.state["waited"] >= self._patience if self._patience else self.state["new"])

    def fired(self, registry: Registry) -> None:
        if self(registry):
            self.state |= {"waited": 0, "new": False}


class _Repeated:
    def __init__(self, inner: Test, keys: set[str], count: int) -> None:
        self.keys, self._inner, self._count = keys, inner, count
        self.label = f"repeated {' '.join(sorted(keys))}"
        self.state: dict[str, Any] = {"streak": 0, "before": 0, "step": None}

    def advance(self, registry: Registry) -> None:
        """New values of several keys at one step count once, with the last verdict."""
        step = registry.get("run.step")
        is_again = len(self.keys) > 1 and step is not None and step == self.state["step"]
        before = self.state["before" if is_again else "streak"]
        self.state = {"streak": before + 1 if self._inner(registry) else 0, "before": before, "step": step}

    def __call__(self, registry: Registry) -> bool:
        return bool(self.state["streak"] >= self._count)

    def fired(self, registry: Registry) -> None:
        """A streak outlasts a firing."""


class Condition:
    """A parsed `when`. Stateful terms move only in `observe`, so testing has no side effect."""

    def __init__(self, source: str | Test) -> None:
        self.keys: list[str] = []
        self._stateful: list[_Record | _Repeated] = []  # inner terms come before outer ones
        if callable(source):
            self.test = source
        elif not isinstance(source, str) or len(source) > MAX_LENGTH:
            raise UsageError(f"{source!r:.60} is not a condition of at most {MAX_LENGTH} characters")
        else:
            parser = _Parser(source)
            self.test = parser.whole()
            self.keys, self._stateful = list(dict.fromkeys(parser.keys)), parser.stateful

    def observe(self, renewed: Collection[str], registry: Registry) -> None:
        for term in self._stateful:
            if not term.keys.isdisjoint(renewed):
                term.advance(registry)

    def fired(self, registry: Registry) -> None:
        for term in self._stateful:
            term.fired(registry)

    def state_dict(self) -> list[tuple[str, dict[str, Any]]]:
        return [(term.label, dict(term.state)) for term in self._stateful]

    def load_state_dict(self, saved: list[tuple[str, dict[str, Any]]]) -> None:
        """Terms are paired by kind and key, so that a changed patience keeps its history."""
        left = list(saved)
        for term in self._stateful:
            if match := next((item for item in left if item[0] == term.label), None):
                left.remove(match)
                term.state = dict(match[1])


class _Parser:
    def __init__(self, text: str) -> None:
        self.keys: list[str] = []
        self.stateful: list[_Record | _Repeated] = []
        self._text, self._depth = text, 0
        self._tokens: list[tuple[str, str, int]] = []  # (kind, text, column), last first
        at = 0
        while text[at:].strip():
            found = _TOKEN.match(text, at)
            if not found or not found.lastgroup:
                raise self._error(f"cannot read {text[at:].strip()[:20]!r}", at + 1)
            kind = found.lastgroup
            self._tokens.insert(0, (kind, found[kind], found.start(kind) + 1))
            at = found.end()
        self._tokens.insert(0, ("end", "the end", len(text) + 1))

    def _error(self, problem: str, column: int | None = None) -> UsageError:
        column = column or self._tokens[-1][2]
        return UsageError(f"bad condition {self._text!r}, column {column}: {problem}")

    def _take(self, word: str) -> bool:
        if taken := self._tokens[-1][1].lower() == word:
            self._tokens.pop()
        return taken

    def _expect(self, kind: str, what: str, word: str | None = None) -> str:
        found, text, _ = self._tokens[-1]
        if found != kind or word not in (None, text):
            hint = "; use == to compare" if text == "=" else ""
            raise self._error(f"expected {what}, found {text}{hint}")
        return self._tokens.pop()[1]

    def whole(self) -> Test:
        test = self._either()
        self._expect("end", "and, or, or a comparison")
        return test

    def _either(self) -> Test:
        parts = [self._both()]
        while self._take("or"):
            parts.append(self._both())
        return parts[0] if len(parts) == 1 else lambda r: any(part(r) for part in parts)

    def _both(self) -> Test:
        parts = [self._term()]
        while self._take("and"):
            parts.append(self._term())
        return parts[0] if len(parts) == 1 else lambda r: all(part(r) for part in parts)

    def _term(self) -> Test:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise self._error(f"it is nested over {MAX_NESTING} deep")
        if self._take("not"):
            inner = self._term()
            test: Test = lambda registry: not inner(registry)  # noqa: E731
        elif self._take("("):
            test = self._either()
            self._expect("sign", ")", ")")
        elif self._tokens[-1][0] == "key" and self._tokens[-2][1] == "(":
            test = self._function()
        else:
            test = self._comparison()
        self._depth -= 1
        return test

    def _function(self) -> Test:
        name = self._tokens[-1][1].lower()
        if name not in _FUNCTIONS:
            raise self._error(f"there is no function {name}; {suggestion(name, _FUNCTIONS)}")
        del self._tokens[-2:]
        term: _Record | _Repeated
        if name == "repeated":
            first = len(self.keys)
            inner = self._either()
            term = _Repeated(inner, set(self.keys[first:]), self._count())
        else:
            self.keys.append(key := self._expect("key", "a registry key"))
            patience = self._count() if name == "plateau" else None
            term = _Record(key, self._mode(key) if patience else name[4:], patience)
        self._expect("sign", ")", ")")
        self.stateful.append(term)
        return term

    def _count(self) -> int:
        self._expect("sign", "a comma and a count", ",")
        text = self._tokens[-1][1]
        if not (text.isdecimal() and len(text) < 19 and int(text) > 0):
            raise self._error(f"expected a count of 1 or more, found {text}")
        return int(self._tokens.pop()[1])

    def _mode(self, key: str) -> str:
        if not self._take(","):
            if (usual := usual_mode(key)) is None and key.startswith("scores."):
                raise self._error(f'say whether {key} is best low or high: add mode="min" or mode="max"')
            return usual or "min"
        if self._take("mode"):
            self._expect("sign", "=", "=")
        if (mode := self._tokens[-1][1].strip("\"'").lower()) not in ("min", "max"):
            raise self._error(f'the mode is "min" or "max", not {mode}')
        self._tokens.pop()
        return mode

    def _operand(self) -> Callable[[Registry], Any]:
        kind, text, _ = self._tokens[-1]
        if kind not in ("number", "text", "key") or text.lower() in ("and", "or", "not"):
            raise self._error(f"expected a registry key or a value, found {text}")
        self._tokens.pop()
        if kind == "key" and text.lower() not in _CONSTANTS:
            self.keys.append(text)
            return lambda registry: _scalar(registry, text)
        value = float(text) if kind == "number" else text[1:-1] if kind == "text" else _CONSTANTS[text.lower()]
        return lambda _: value

    def _comparison(self) -> Test:
        operands, signs, source = [self._operand()], [], self._text
        while self._tokens[-1][1] in _COMPARISONS:
            signs.append(_COMPARISONS[self._tokens.pop()[1]])
            operands.append(self._operand())

        def test(registry: Registry) -> bool:
            values = [operand(registry) for operand in operands]
            if any(value is _UNWRITTEN for value in values):
                return False
            try:
                return all(map(operator.call, signs, values, values[1:])) if signs else bool(*values)
            except TypeError:
                if None in values:
                    return False
                raise UsageError(f"{source!r} compares text with a number: {values}") from None

        return test
