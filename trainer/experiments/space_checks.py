"""Checks a sweep's whole search space before the first trial, by building runs without training them."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trainer.config.spec import RunSpec
from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.experiments.runs import RunFactory
from trainer.experiments.shared_state import SharedStateError
from trainer.experiments.space import Dimension, SweepOptions
from trainer.facade import Trainer
from trainer.registry.patterns import overlap
from trainer.scheduling.options import option
from trainer.training.settings import is_fixed

_ATTEMPTS = 8  # A value is tried beside this many combinations of the other keys before it is refused.


@dataclass
class CheckedSpace:
    """A search space that has passed its checks, with what they found out about the runs."""

    space: dict[str, Dimension]
    live: list[str] = field(default_factory=list)  # These keys can change while a run trains.
    tables: dict[str, Any] | None = None  # This is the config, with absolute paths.
    data: dict[str, str] = field(default_factory=dict)  # This has each data set's checksum.


class _SpaceChecker:
    """Builds runs with values from a space, and records which values work."""

    def __init__(self, runs: RunFactory, space: dict[str, Dimension], options: SweepOptions, out: Path) -> None:
        self._runs = runs
        self._space = space
        self._options = options
        self._out = out
        self._rng = random.Random(0)
        self._working: dict[str, list[Any]] = {key: [] for key in space}
        self._errors: dict[tuple[str, str], Exception] = {}  # The keys are a setting and the repr of its value.
        self._example: tuple[dict[str, Any], Trainer] | None = None

    def try_build(self, settings: Mapping[str, Any]) -> Trainer | Exception:
        """Returns the checked run that has `settings`, or the error that building it raised."""
        try:
            run = self._runs.with_settings(settings).make(self._out)
            run.registry["run.sweep"] = SimpleNamespace(goal=self._options.goal, mode=self._options.mode, curves=list)
            run.describe()
            if (run._options.epochs, run._options.steps) == (None, None):
                raise UsageError("the run needs a length; give epochs or steps")
        except SharedStateError:
            raise
        except Exception as error:  # User code may raise anything at a value that it cannot take.
            return error
        return run

    def check_values(self) -> None:
        """Raises unless each choice, and each end of a range, works beside some values of the other keys."""
        extremes = {key: dimension.extremes() for key, dimension in self._space.items()}
        for position in range(max(map(len, extremes.values()))):
            self._try({key: values[position % len(values)] for key, values in extremes.items()})
        tried: set[str] = set()
        for attempt in range(_ATTEMPTS):
            for key, value in self._unproven():
                others = {name: self._rng.choice(values) for name, values in self._working.items() if values}
                if attempt % 2 and not self._has_working():  # The config alone may lack what the space supplies.
                    others = {name: self._rng.choice(values) for name, values in extremes.items()}
                settings = others | {key: value}
                if repr(settings) not in tried and value not in self._working[key]:
                    tried.add(repr(settings))
                    # Until some value works, only the first attempt's error is kept. Later ones mix in unproven values.
                    self._try(settings, blame=key if self._has_working() or attempt == 0 else None)
        if self._unproven():
            self._raise_errors()

    def example(self) -> tuple[dict[str, Any], Trainer]:
        """Returns settings that have a value for every key and work together, and their run."""
        for _ in range(_ATTEMPTS):
            if self._example is None:
                self._try({key: self._rng.choice(values) for key, values in self._working.items()})
        if self._example is None:
            raise UsageError("each value of the space works alone, but no combination was found that does")
        return self._example

    def _try(self, settings: dict[str, Any], blame: str | None = None) -> None:
        """Records that the values in `settings` work, or else records the error against the key `blame`."""
        run = self.try_build(settings)
        if isinstance(run, Exception):
            if blame is not None:
                self._errors[blame, repr(settings[blame])] = run
            return
        _check_goal(run, self._options.goal)
        if self._example is None and len(settings) == len(self._space):
            self._example = (settings, run)
        for key, value in settings.items():
            if value not in self._working[key]:
                self._working[key].append(value)

    def _has_working(self) -> bool:
        return any(self._working.values())

    def _unproven(self) -> list[tuple[str, Any]]:
        """Returns each key and value that has not worked in any run so far."""
        return [
            (key, value)
            for key, dimension in self._space.items()
            for value in dimension.extremes()
            if value not in self._working[key]
        ]

    def _raise_errors(self) -> None:
        """Raises an error that lists the first bad value of each key, unless the config fails without the space too."""
        failures: dict[str, tuple[Any, Exception]] = {}
        for key, value in self._unproven():
            failures.setdefault(key, (value, self._errors[key, repr(value)]))
        errors = [error for _, error in failures.values()]
        if not self._has_working() and len(self._space) > 1:
            without_space = self.try_build({})
            if isinstance(without_space, Exception) and set(map(str, errors)) == {str(without_space)}:
                raise without_space
        lines = [f"space.{key} = {value!r}: {error}" for key, (value, error) in failures.items()]
        raise UsageError(*lines) from errors[-1]


def check_space(runs: RunFactory, space: dict[str, Dimension], options: SweepOptions, folder: Path) -> CheckedSpace:
    """Raises if a value in the space cannot make a run, and otherwise returns what the sweep needs to know."""
    out = folder / "unused"
    checker = _SpaceChecker(runs, space, options, out)
    checker.check_values()
    settings, run = checker.example()
    if runs.may_share_state:
        runs.shared.check_second_run(run, lambda: runs.with_settings(settings).make(out))
    if isinstance(runs.source, RunSpec):
        space = {key: _widen_to_floats(checker, key, dimension, settings) for key, dimension in space.items()}
    data = {path: each.digest for path, each in run.registry.select("data.*.self").items()}
    live = [key for key, dimension in space.items() if _is_live(run, key, settings[key], dimension)]
    return CheckedSpace(space, live, runs.with_settings(settings).tables(run), data)


def _check_goal(run: Trainer, goal: str) -> None:
    """Raises if nothing in the run publishes `goal`."""
    registry = run.registry
    writes = [option(hook, "writes") for hook in registry["hooks"].values() if hook.enabled]
    written = [key for each in writes for key in ([each] if isinstance(each, str) else each)]
    known = [key for key in written if key.startswith(("scores.", "shared."))]
    known += ["train.epoch_loss", "run.train_seconds"]
    if not any(overlap(goal, key) for key in known) or "*" in goal:
        raise UsageError(f"goal = {goal!r} is nothing that the run publishes; {suggestion(goal, known)}")


def _widen_to_floats(checker: _SpaceChecker, key: str, dimension: Dimension, settings: Mapping[str, Any]) -> Dimension:
    """Turns a range such as `low = 0, high = 1` into a range of floats, if the setting takes fractions."""
    if dimension.choices or dimension.step or not dimension.is_integer:
        return dimension
    low, high = dimension.extremes()
    is_refused = isinstance(checker.try_build({**settings, key: low + 0.5}), Exception)
    return dimension if is_refused else replace(dimension, low=float(low), high=float(high))


def _is_live(run: Trainer, key: str, value: Any, dimension: Dimension) -> bool:
    """True if `key` is also a registry key, which can be set to any of its values while the run trains."""
    try:
        for each in dimension.extremes():
            run.registry.check({key: each})
        current = run.registry[key]
    except UsageError:
        return False
    if isinstance(current, tuple):
        current = list(current)
    return bool(current == value) and not is_fixed(run.registry, key)
