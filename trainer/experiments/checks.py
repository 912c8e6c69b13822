"""Checks a sweep's whole space before trial 1, by making runs and training none."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from trainer.config.spec import RunSpec
from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.experiments.runs import Runs
from trainer.experiments.shared_parts import SharedPartError
from trainer.experiments.space import Dimension, SweepOptions
from trainer.facade import Trainer
from trainer.registry.patterns import overlap
from trainer.scheduling.options import option
from trainer.training.settings import is_fixed

_ATTEMPTS = 8  # at finding values of the other keys that one value goes with


@dataclass
class Checked:
    space: dict[str, Dimension]
    live: list[str] = field(default_factory=list)  # the keys that can change while a run trains
    tables: dict[str, Any] | None = None  # the config, with full paths
    data: dict[str, str] = field(default_factory=dict)  # each set's checksum


class _Probe:
    def __init__(self, runs: Runs, options: SweepOptions, folder: Path) -> None:
        self._runs, self._options, self._folder = runs, options, folder / "unused"

    def __call__(self, settings: Mapping[str, Any]) -> Trainer | Exception:
        try:
            run = self._runs.having(settings).make(self._folder)
            run.registry["run.sweep"] = SimpleNamespace(goal=self._options.goal, mode=self._options.mode, curves=list)
            run.describe()
            if (run._options.epochs, run._options.steps) == (None, None):
                raise UsageError("the run needs a length; give epochs or steps")
        except SharedPartError:
            raise
        except Exception as error:  # a user's own code may raise anything at a value that it cannot take
            return error
        return run


def check_space(runs: Runs, space: dict[str, Dimension], options: SweepOptions, folder: Path) -> Checked:
    """Each choice, and each end of a range, must work beside some values of the other keys."""
    probe, chance = _Probe(runs, options, folder), random.Random(0)
    good: dict[str, list[Any]] = {key: [] for key in space}
    example: tuple[dict[str, Any], Trainer] | None = None
    errors: dict[tuple[str, str], Exception] = {}

    def works(settings: dict[str, Any], *suspect: str) -> bool:
        nonlocal example
        if isinstance(run := probe(settings), Exception):
            errors.update({(key, repr(settings[key])): run for key in suspect})
            return False
        _check_goal(run, options.goal)
        example = example or ((settings, run) if len(settings) == len(space) else None)
        for key, value in settings.items():
            good[key] += [value] * (value not in good[key])
        return True

    def untried() -> list[tuple[str, Any]]:
        return [(key, value) for key, each in space.items() for value in each.extremes() if value not in good[key]]

    for position in range(max(len(each.extremes()) for each in space.values())):
        works({key: each.extremes()[position % len(each.extremes())] for key, each in space.items()})
    tried: set[str] = set()
    for attempt in range(_ATTEMPTS):
        for key, value in untried():
            others = {name: chance.choice(values) for name, values in good.items() if values}
            if attempt % 2 and not any(good.values()):  # the config alone may lack what the space supplies
                others = {name: chance.choice(each.extremes()) for name, each in space.items()}
            if (text := repr(settings := others | {key: value})) not in tried and value not in good[key]:
                tried.add(text)
                works(settings, *[key] * (bool(any(good.values())) or not attempt))
    if bad := untried():
        _refuse(bad, errors, None if any(good.values()) or len(space) == 1 else probe({}))
    for _ in range(_ATTEMPTS):
        if example or works({key: chance.choice(values) for key, values in good.items()}):
            break
    if example is None:
        raise UsageError("each value of the space works alone, but no combination was found that does")
    settings, run = example
    if runs.may_share_parts:
        runs.shared.try_out(run, lambda: runs.having(settings).make(folder / "unused"))
    space = {key: _with_fractions(probe, runs, key, each, settings) for key, each in space.items()}
    data = {path: each.digest for path, each in run.registry.select("data.*.self").items()}
    live = [key for key, each in space.items() if _is_live(run, key, settings[key], each)]
    return Checked(space, live, runs.having(settings).tables(run), data)


def _refuse(bad: list[tuple[str, Any]], errors: Mapping[tuple[str, str], Exception], base: Any) -> None:
    found = {key: (value, errors[key, repr(value)]) for key, value in reversed(bad)}
    if isinstance(base, Exception) and {str(error) for _, error in found.values()} == {str(base)}:
        raise base  # it has nothing to do with the space
    lines = [f"space.{key} = {value!r}: {error}" for key, (value, error) in reversed(found.items())]
    raise UsageError(*lines) from next(iter(found.values()))[1]


def _check_goal(run: Trainer, goal: str) -> None:
    registry = run.registry
    writes = [option(hook, "writes") for hook in registry["hooks"].values() if hook.enabled]
    known = [key for each in writes for key in ([each] if isinstance(each, str) else each)]
    known = [key for key in known if key.startswith(("scores.", "shared."))] + ["train.epoch_loss", "run.train_seconds"]
    if not any(overlap(goal, key) for key in known) or "*" in goal:
        raise UsageError(f"goal = {goal!r} is nothing that the run publishes; {suggestion(goal, known)}")


def _with_fractions(
    probe: _Probe, runs: Runs, key: str, dimension: Dimension, settings: Mapping[str, Any]
) -> Dimension:
    """`low = 0, high = 1` means all that lies between, if the setting takes fractions."""
    if dimension.choices or dimension.step or not dimension.is_whole or not isinstance(runs.source, RunSpec):
        return dimension
    low, high = dimension.extremes()
    is_refused = isinstance(probe({**settings, key: low + 0.5}), Exception)
    return dimension if is_refused else replace(dimension, low=float(low), high=float(high))


def _is_live(run: Trainer, key: str, value: Any, dimension: Dimension) -> bool:
    try:
        for each in dimension.extremes():
            run.registry.check({key: each})
        now = run.registry[key]
    except UsageError:
        return False
    return bool((list(now) if isinstance(now, tuple) else now) == value) and not is_fixed(run.registry, key)
