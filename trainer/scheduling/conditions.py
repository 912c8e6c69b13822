"""The `when` language. A condition is parsed into small terms, and never evaluated as Python."""

import math
import operator
import re
from collections.abc import Callable, Collection
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.core.score_modes import usual_mode
from trainer.registry.tree import Registry
from trainer.scheduling.best_value import BestValue

MAX_LENGTH = 2000
MAX_NESTING = 32

Predicate = Callable[[Registry], bool]

_TOKEN = re.compile(
    r"""\s*(?:(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?![\w.])
    |(?P<key>[^\W\d][\w-]*(?:\.[\w-]+)*)|(?P<text>"[^"]*"|'[^']*')|(?P<sign>[<>=!]=|[<>(),=]))""",
    re.VERBOSE,
)
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_CONSTANTS = {"true": True, "false": False, "none": None}
_FUNCTIONS = ("new_max", "new_min", "plateau", "repeated")
_UNWRITTEN = object()


def _scalar(registry: Registry, key: str) -> Any:
    """Returns the single value at `key`, or `_UNWRITTEN` if it has none yet."""
    value = registry.get(key, _UNWRITTEN)
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        return value.item()
    if value is _UNWRITTEN or value is None or isinstance(value, int | float | str):
        return value
    raise UsageError(f"{key} is a {type(value).__name__}, and a condition needs a single value")


class _BestTerm:
    """A term that follows a key's best value. With `patience` it is `plateau`, and else `new_max` or `new_min`."""

    def __init__(self, key: str, mode: str, patience: int | None) -> None:
        self.keys = {key}
        self.label = f"{'plateau' if patience else 'new'} {mode} {key}"
        self._patience = patience
        self._record = BestValue(mode)
        self._is_new = False

    def advance(self, registry: Registry) -> None:
        (key,) = self.keys
        value = _scalar(registry, key)
        if isinstance(value, str):
            raise UsageError(f"{key} is the text {value!r}, and has no best value")
        if value is not _UNWRITTEN and value is not None:
            self._is_new = self._record.update(value)

    def __call__(self, registry: Registry) -> bool:
        return self._record.waited >= self._patience if self._patience else self._is_new

    def fired(self, registry: Registry) -> None:
        if self(registry):
            self._record.waited = 0
            self._is_new = False

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._record.best, "waited": self._record.waited, "new": self._is_new}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._record = BestValue(self._record.mode, state["best"], state["waited"])
        self._is_new = state["new"]


class _RepeatedTerm:
    """The term `repeated(inner, count)`."""

    def __init__(self, inner: Predicate, keys: set[str], count: int) -> None:
        self.keys = keys
        self.label = f"repeated {' '.join(sorted(keys))}"
        self._inner = inner
        self._count = count
        self._state: dict[str, Any] = {"streak": 0, "before": 0, "step": None}  # "before" is the streak before "step"

    def advance(self, registry: Registry) -> None:
        """Extends or ends the streak. New values of several keys at one step count once, with the last result."""
        step = registry.get("run.step")
        is_same_step = len(self.keys) > 1 and step is not None and step == self._state["step"]
        before = self._state["before" if is_same_step else "streak"]
        self._state = {"streak": before + 1 if self._inner(registry) else 0, "before": before, "step": step}

    def __call__(self, registry: Registry) -> bool:
        return bool(self._state["streak"] >= self._count)

    def fired(self, registry: Registry) -> None:
        """Does nothing, because a streak outlasts a firing."""

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = dict(state)


class Condition:
    """A parsed `when`. Stateful terms move only in `observe`, so testing has no side effect."""

    def __init__(self, source: str | Predicate) -> None:
        self.keys: list[str] = []
        self._stateful: list[_BestTerm | _RepeatedTerm] = []  # inner terms come before outer ones
        if callable(source):
            self.test = source
        elif not isinstance(source, str) or len(source) > MAX_LENGTH:
            raise UsageError(f"{source!r:.60} is not a condition of at most {MAX_LENGTH} characters")
        else:
            parser = _Parser(source)
            self.test = parser.parse()
            self.keys = list(dict.fromkeys(parser.keys))
            self._stateful = parser.stateful

    def observe(self, updated_keys: Collection[str], registry: Registry) -> None:
        """Shows the new values of `updated_keys` to the terms that keep a history."""
        for term in self._stateful:
            if not term.keys.isdisjoint(updated_keys):
                term.advance(registry)

    def fired(self, registry: Registry) -> None:
        """Tells the terms that the hook is about to run, which restarts a `plateau` and uses up a new best."""
        for term in self._stateful:
            term.fired(registry)

    def state_dict(self) -> list[tuple[str, dict[str, Any]]]:
        return [(term.label, term.state_dict()) for term in self._stateful]

    def load_state_dict(self, saved: list[tuple[str, dict[str, Any]]]) -> None:
        """Pairs the terms with their states by kind and key, so that a changed patience keeps its history."""
        unused = list(saved)
        for term in self._stateful:
            for index, (label, state) in enumerate(unused):
                if label == term.label:
                    term.load_state_dict(state)
                    del unused[index]
                    break


class _Parser:
    """A recursive-descent parser. It also collects the condition's `keys` and its `stateful` terms."""

    def __init__(self, text: str) -> None:
        self.keys: list[str] = []
        self.stateful: list[_BestTerm | _RepeatedTerm] = []
        self._text = text
        self._depth = 0
        self._tokens: list[tuple[str, str, int]] = []  # (kind, text, column), last first
        position = 0
        while rest := text[position:].strip():
            found = _TOKEN.match(text, position)
            if not found or not found.lastgroup:
                raise self._error(f"cannot read {rest[:20]!r}", position + 1)
            kind = found.lastgroup
            self._tokens.insert(0, (kind, found[kind], found.start(kind) + 1))
            position = found.end()
        self._tokens.insert(0, ("end", "the end", len(text) + 1))

    def _error(self, problem: str, column: int | None = None) -> UsageError:
        column = column or self._tokens[-1][2]
        return UsageError(f"bad condition {self._text!r}, column {column}: {problem}")

    def _accept(self, word: str) -> bool:
        """Consumes the next token if it is `word`, and returns whether it was."""
        if self._tokens[-1][1].lower() != word:
            return False
        self._tokens.pop()
        return True

    def _expect(self, kind: str, what: str, word: str | None = None) -> str:
        """Consumes the next token and returns its text. If it is not of `kind`, the error says to give `what`."""
        found, text, _ = self._tokens[-1]
        if found != kind or word not in (None, text):
            hint = "; use == to compare" if text == "=" else ""
            raise self._error(f"expected {what}, found {text}{hint}")
        return self._tokens.pop()[1]

    def parse(self) -> Predicate:
        test = self._parse_or()
        self._expect("end", "and, or, or a comparison")
        return test

    def _parse_or(self) -> Predicate:
        parts = [self._parse_and()]
        while self._accept("or"):
            parts.append(self._parse_and())
        return parts[0] if len(parts) == 1 else lambda registry: any(part(registry) for part in parts)

    def _parse_and(self) -> Predicate:
        parts = [self._parse_term()]
        while self._accept("and"):
            parts.append(self._parse_term())
        return parts[0] if len(parts) == 1 else lambda registry: all(part(registry) for part in parts)

    def _parse_term(self) -> Predicate:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise self._error(f"it is nested over {MAX_NESTING} deep")
        if self._accept("not"):
            inner = self._parse_term()
            test: Predicate = lambda registry: not inner(registry)  # noqa: E731
        elif self._accept("("):
            test = self._parse_or()
            self._expect("sign", ")", ")")
        elif self._tokens[-1][0] == "key" and self._tokens[-2][1] == "(":
            test = self._parse_function()
        else:
            test = self._parse_comparison()
        self._depth -= 1
        return test

    def _parse_function(self) -> Predicate:
        name = self._tokens[-1][1].lower()
        if name not in _FUNCTIONS:
            raise self._error(f"there is no function {name}; {suggestion(name, _FUNCTIONS)}")
        del self._tokens[-2:]
        term: _BestTerm | _RepeatedTerm
        if name == "repeated":
            first = len(self.keys)
            inner = self._parse_or()
            term = _RepeatedTerm(inner, set(self.keys[first:]), self._parse_count())
        else:
            key = self._expect("key", "a registry key")
            self.keys.append(key)
            if name == "plateau":
                patience = self._parse_count()
                term = _BestTerm(key, self._parse_mode(key), patience)
            else:
                term = _BestTerm(key, name.removeprefix("new_"), None)
        self._expect("sign", ")", ")")
        self.stateful.append(term)
        return term

    def _parse_count(self) -> int:
        self._expect("sign", "a comma and a count", ",")
        text = self._tokens[-1][1]
        if not (text.isdecimal() and len(text) < 19 and int(text) > 0):
            raise self._error(f"expected a count of 1 or more, found {text}")
        return int(self._tokens.pop()[1])

    def _parse_mode(self, key: str) -> str:
        if not self._accept(","):
            if (usual := usual_mode(key)) is None and key.startswith("scores."):
                raise self._error(f'say whether {key} is best low or high: add mode="min" or mode="max"')
            return usual or "min"
        if self._accept("mode"):
            self._expect("sign", "=", "=")
        if (mode := self._tokens[-1][1].strip("\"'").lower()) not in ("min", "max"):
            raise self._error(f'the mode is "min" or "max", not {mode}')
        self._tokens.pop()
        return mode

    def _parse_operand(self) -> Callable[[Registry], Any]:
        kind, text, _ = self._tokens[-1]
        if kind not in ("number", "text", "key") or text.lower() in ("and", "or", "not"):
            raise self._error(f"expected a registry key or a value, found {text}")
        self._tokens.pop()
        if kind == "key" and text.lower() not in _CONSTANTS:
            self.keys.append(text)
            return lambda registry: _scalar(registry, text)
        value: Any
        if kind == "number":
            value = float(text)
        elif kind == "text":
            value = text[1:-1]
        else:
            value = _CONSTANTS[text.lower()]
        return lambda _: value

    def _parse_comparison(self) -> Predicate:
        """Parses a chain such as `0 < a <= b`, or one operand, which is then tested for truth."""
        source = self._text
        operands = [self._parse_operand()]
        signs = []
        while self._tokens[-1][1] in _COMPARISONS:
            signs.append(_COMPARISONS[self._tokens.pop()[1]])
            operands.append(self._parse_operand())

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
