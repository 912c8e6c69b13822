"""The `[sweep]` table, and the values that each searched setting can take."""

import json
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic
from optuna import distributions

from trainer.core.arguments import Natural, Positive
from trainer.core.construction import construct
from trainer.core.errors import UsageError, error_context
from trainer.core.names import counted
from trainer.core.score_modes import resolve_mode
from trainer.scheduling.intervals import interval

MAX_TRIALS = 100_000
_Finite = Annotated[float, pydantic.Field(allow_inf_nan=False)]


@dataclass
class SweepOptions:
    """The keys of `[sweep]`."""

    space: dict[str, Any] | None = None
    trials: Annotated[int, pydantic.Field(ge=1, le=MAX_TRIALS)] | None = None
    goal: str = "scores.validation.loss"
    mode: Literal["min", "max"] | None = None
    method: Literal["tpe", "random", "grid", "population"] = "tpe"
    seed: Natural = 0
    every: str | None = None
    replace: Annotated[float, pydantic.Field(gt=0, le=0.5)] | None = None
    merger: Any = None

    def __post_init__(self) -> None:
        self.mode = resolve_mode(self.goal, self.mode)
        given = [name for name in ("every", "replace", "merger") if getattr(self, name) is not None]
        if given and self.method != "population":
            raise UsageError(f'{given[0]} is only for method = "population"')
        if self.every and interval(self.every, events=True).unit not in ("steps", "epochs"):
            raise UsageError(f'every = {self.every!r} should be steps or epochs, such as "2 epochs"')
        if self.trials is None and self.method != "grid":
            raise UsageError("it needs the number of trials, such as trials = 40")
        if self.trials == 1 and self.method == "population":
            raise UsageError("a population needs trials = 2 or more")


@dataclass
class Dimension:
    """One key of `[sweep.space]`. It takes whole numbers while its ends and its step are whole."""

    low: pydantic.StrictInt | _Finite | None = None
    high: pydantic.StrictInt | _Finite | None = None
    log: bool = False
    step: Annotated[pydantic.StrictInt, pydantic.Field(gt=0)] | Positive | None = None
    choices: list[Any] | None = None

    def __post_init__(self) -> None:
        if self.choices is not None:
            if (self.low, self.high, self.step, self.log) != (None, None, None, False):
                raise UsageError("it has both choices and a range; keep one")
            if not self.choices or len(set(map(repr, self.choices))) < len(self.choices):
                raise UsageError(f"choices = {self.choices} should list at least one value, and none twice")
            try:
                json.dumps(self.choices, allow_nan=False)
            except (TypeError, ValueError):
                raise UsageError("choices can be finite numbers, text, lists and dicts; name other objects") from None
        elif self.low is None or self.high is None:
            raise UsageError("it needs both low and high, or choices")
        elif self.low >= self.high:
            raise UsageError(f"low = {self.low} should be below high = {self.high}")
        elif self.log and self.low <= 0:
            raise UsageError(f"log = true needs low above 0, not {self.low}; use a small number such as 1e-6")
        elif self.log and self.step not in (None, 1 if self.is_integer else None):
            raise UsageError("it has both log and step; keep one")
        elif self.step:
            steps = (self.high - self.low) / self.step
            if not math.isclose(steps, round(steps)):
                raise UsageError(f"step = {self.step} does not lead from {self.low} to {self.high}; change one of them")

    @property
    def is_integer(self) -> bool:
        return all(type(each) is int for each in (self.low, self.high, self.step or 1))

    @property
    def distribution(self) -> distributions.BaseDistribution:
        low: Any = self.low
        high: Any = self.high
        if self.choices is not None:
            return distributions.CategoricalDistribution([self.to_optuna(choice) for choice in self.choices])
        if self.is_integer:
            return distributions.IntDistribution(low, high, self.log, int(self.step or 1))
        return distributions.FloatDistribution(low, high, self.log, self.step)

    def to_optuna(self, value: Any) -> Any:
        """Returns a value as Optuna stores it. It becomes JSON if Optuna would refuse it, or confuse 1 with true."""
        kinds = {type(choice) for choice in self.choices or ()}
        return value if kinds <= {int, float, str} or kinds == {bool} else json.dumps(value)

    def from_optuna(self, stored: Any) -> Any:
        """Returns the setting's value for one that Optuna has drawn or stored."""
        if self.choices is not None:
            return next(choice for choice in self.choices if self.to_optuna(choice) == stored)
        if self.is_integer:
            return int(stored)
        return float(f"{stored:.12g}" if self.step else stored)  # Rounding turns 0.1 + 0.2 into 0.3.

    def extremes(self) -> list[Any]:
        """Returns all the choices, or the two ends of the range."""
        return self.choices or [self.from_optuna(self.low), self.from_optuna(self.high)]

    def grid(self) -> list[Any]:
        """Returns every value that a grid search tries."""
        if self.choices:
            return self.choices
        if not (self.step or self.is_integer):
            raise UsageError("a grid cannot cover a range of fractions; give it choices, or a step")
        low, high = self.extremes()
        step = self.step or 1
        count = round((high - low) / step) + 1
        if count > MAX_TRIALS:
            raise UsageError(f"it has {counted(count, 'value')}, and the limit is {MAX_TRIALS:,}; use a larger step")
        return [self.from_optuna(low + position * step) for position in range(count)]

    def perturb(self, value: Any, rng: random.Random) -> Any:
        """Returns a neighbour of `value` for a population: the next choice, or a tenth of the range away."""
        direction = rng.choice((-1, 1))
        if self.choices:
            position = [self.to_optuna(choice) for choice in self.choices].index(self.to_optuna(value)) + direction
            return self.choices[min(max(position, 0), len(self.choices) - 1)]
        low, high = self.extremes()
        moved = value * (high / low) ** (direction / 10) if self.log else value + direction * (high - low) / 10
        if self.step or self.is_integer:
            step = self.step or 1
            moved = value + direction * step * max(1, round(abs(moved - value) / step))
        return self.from_optuna(min(max(moved, low), high))


def read_space(table: Mapping[str, Any] | None) -> dict[str, Dimension]:
    """Returns the dimensions of `[sweep.space]` by dotted key."""
    if not (space := dict(_dimensions(table or {}, ""))):
        raise UsageError('it needs [sweep.space], with a line such as "optimizer.lr" = { low = 1e-4, high = 0.1 }')
    return space


def _dimensions(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Dimension]]:
    """Yields each dotted key with its dimension. TOML gives a key without quotes as nested tables."""
    for name, spec in table.items():
        if _is_nested(spec):
            yield from _dimensions(spec, f"{prefix}{name}.")
            continue
        with error_context(f"space.{prefix}{name}"):
            if not isinstance(spec, Mapping):
                hint = f"{{ choices = {spec} }}" if isinstance(spec, list | tuple) else "{ choices = [...] }"
                raise UsageError(f"{spec!r:.60} should be {hint} or {{ low = ..., high = ... }}")
            yield prefix + name, construct(Dimension, dict(spec), None)


def _is_nested(spec: Any) -> bool:
    """True if a table holds further settings, and not the keys of one `Dimension`."""
    if not isinstance(spec, Mapping) or not spec:
        return False
    return all(isinstance(value, Mapping) or (type(value) is list and key != "choices") for key, value in spec.items())
