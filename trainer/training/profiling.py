"""Says where a step's time goes. The steps are made by a second run on the same objects, and are then taken back."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from trainer.core.errors import UsageError
from trainer.engines.step import Step
from trainer.engines.step_times import OperationTime, replayed_operations, torch_operations
from trainer.native.timing import Timer
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.training.length import RunLength
from trainer.training.scratch_runs import check_repeatable, scratch_folder, scratch_run
from trainer.training.session import Session

_WARM_UP_STEPS = 20  # in which the engine is chosen and the step is recorded
_WARM_UP_HOOK = "end_of_warm_up"


@dataclass(frozen=True)
class Profile:
    """Where a step's time goes. Every time is the mean for one step, in seconds."""

    engine: str
    steps: int
    seconds: float  # of the whole step, which is the sum of the next five
    data: float
    passes: float  # the operations of the forward and backward passes
    optimizer: float
    hooks: dict[str, float]
    other: float  # Python, and torch's autograd
    layers: dict[str, float]  # `passes` by layer, the slowest first; "loss" has all that lies outside the network
    operations: list[dict[str, Any]]  # `passes` by `name`, `by` "native" or "torch", and for the latter by `line`
    untimed_hooks: list[str]


def profile(
    session: Session, steps: int, length: RunLength, has_folder: bool, is_left_out: Callable[[Hook], bool]
) -> Profile:
    """Times `steps` steps of a run of that `length`, with copies of its hooks but for those that are left out."""
    if session.workers.count > 1:
        raise UsageError("a profile is of one worker; run it without workers")
    train_set = session.prepared.sets["train"]

    def is_wanted(each: ScheduledHook) -> bool:
        return not is_left_out(each.hook)

    check_repeatable(session, "a profile", is_wanted)
    if length.steps == length.epochs == math.inf:  # A schedule may need a total.
        length = RunLength(_WARM_UP_STEPS + steps, math.inf)
    step = session.step
    timer = Timer()
    marks: dict[str, float] = {}

    def end_warm_up(registry: Registry) -> None:
        timer.reset()
        for each in trial.hooks:
            each.seconds = 0
        marks["began"] = perf_counter()

    with scratch_run(session, is_wanted, needs_all=False) as trial, ExitStack() as stack:
        untimed = [name for name in session.hooks.names() if name not in trial.hooks.names()]
        trial.recovery.is_allowed = False
        trial.hooks.add(end_warm_up, _WARM_UP_HOOK, every=f"{_WARM_UP_STEPS} steps", times=1, reads=("run.step",))
        files = stack.enter_context(scratch_folder()) if has_folder else None
        with timer.running(), trial.training(length, _WARM_UP_STEPS + steps, files):
            made = trial.registry["run.step"] - _WARM_UP_STEPS
            if made < 1:
                raise UsageError(
                    f"a hook has stopped the run within {_WARM_UP_STEPS} warm-up steps "
                    f"({trial.registry['run.stop_reason']}); disable it for the profile"
                )
            seconds = (perf_counter() - marks["began"]) / made
            operations = [each._replace(seconds=each.seconds / made) for each in replayed_operations(timer)]
            is_native = trial.registry["run.engine"] == "native"
            rounds = timer.torch_passes / len(step.updates) / made if is_native else trial.options.accumulate
            if rounds:  # It is how many batches of a step torch makes the passes of.
                native_layers = set() if is_native else {each.place.layer for each in operations} - {None}
                batch = next(train_set.batches(trial.registry["run.batch_size"]))
                found = torch_operations(step, batch, native_layers)
                operations += [each._replace(seconds=each.seconds * rounds) for each in found]

    data = (timer.sections["data"] + sum(each[-2] for each in timer.programs.values())) / made
    optimizer = (timer.sections["optimizer"] + sum(each[-1] for each in timer.programs.values())) / made
    hooks = {each.name: each.seconds / made for each in trial.hooks if each.name != _WARM_UP_HOOK}
    left = max(0.0, seconds - data - optimizer - sum(hooks.values()))
    passes = sum(each.seconds for each in operations)
    if passes > left:  # Torch's operations were timed apart from the steps, and timing slows the small ones down.
        operations = [each._replace(seconds=each.seconds * left / passes) for each in operations]
        passes = left
    return Profile(
        engine=trial.registry["run.engine"],
        steps=made,
        seconds=seconds,
        data=float(data),
        passes=float(passes),
        optimizer=float(optimizer),
        hooks=_slowest_first(hooks),
        other=float(left - passes),
        layers=_by_layer(step, operations),
        operations=_by_kind(operations),
        untimed_hooks=untimed,
    )


def _slowest_first(times: Mapping[Any, float]) -> dict[Any, float]:
    return {key: float(seconds) for key, seconds in sorted(times.items(), key=lambda item: -item[1])}


def _by_layer(step: Step, operations: Sequence[OperationTime]) -> dict[str, float]:
    names = {module: f"layers.{name}" if name else "network" for name, module in step.network.named_modules()}
    times: defaultdict[str, float] = defaultdict(float)
    for each in operations:
        times[names.get(each.place.layer, "loss")] += each.seconds
    return _slowest_first(times)


def _by_kind(operations: Sequence[OperationTime]) -> list[dict[str, Any]]:
    times: defaultdict[tuple[str, str, str | None], float] = defaultdict(float)
    for each in operations:
        key = (each.name, "native", None) if each.is_native else (each.name, "torch", each.place.line or None)
        times[key] += each.seconds
    rows = _slowest_first(times).items()
    return [{"name": name, "by": by, "line": line, "seconds": seconds} for (name, by, line), seconds in rows]
