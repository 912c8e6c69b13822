"""Says where a step's time goes. The steps are made by a second run on the same objects, and are then taken back."""

import copy
import dataclasses
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from torch import Tensor

from trainer.core.errors import UsageError
from trainer.core.randomness import fork_rng
from trainer.data.batching.datasets import Data
from trainer.data.batching.streams import StreamData
from trainer.engines.step import Step
from trainer.engines.step_times import OperationTime, replayed_operations, torch_operations
from trainer.native.timing import Timer
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook
from trainer.storage.attribute_snapshots import preserve_attributes
from trainer.storage.run_files import RunFiles
from trainer.training.length import RunLength
from trainer.training.session import Session
from trainer.training.settings import apply_settings, settings_of
from trainer.training.user_state import external_tensors, user_attributes

_WARM_UP_STEPS = 20  # in which the engine is chosen and the step is recorded
_WARM_UP_HOOK = "end_of_warm_up"
_MODULE_TABLES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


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
    if not train_set.is_repeatable:
        raise UsageError("a profile would use up the training data's iterator; give a list or a DataLoader")
    step = session.step
    trial = session.without_hooks()
    untimed = _copy_hooks(session, trial, is_left_out)
    timer = Timer()
    marks: dict[str, float] = {}

    def end_warm_up(registry: Registry) -> None:
        timer.reset()
        for each in trial.hooks:
            each.seconds = 0
        marks["began"] = perf_counter()

    trial.hooks.add(end_warm_up, _WARM_UP_HOOK, every=f"{_WARM_UP_STEPS} steps", times=1, reads=("run.step",))
    with _preserving_run(step, session.registry, session.prepared.sets), ExitStack() as stack:
        files = RunFiles(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "run") if has_folder else None
        with timer.running(), trial.training(length, _WARM_UP_STEPS + steps, files):
            made = trial.registry["run.step"] - _WARM_UP_STEPS
            if made < 1:
                raise UsageError(
                    f"a hook has stopped the run within {_WARM_UP_STEPS} steps; disable it for the profile"
                )
            seconds = (perf_counter() - marks["began"]) / made
            operations = [each._replace(seconds=each.seconds / made) for each in replayed_operations(timer)]
            if trial.registry["run.engine"] != "native":
                native_layers = {each.place.layer for each in operations} - {None}
                batch = next(train_set.batches(trial.registry["run.batch_size"]))
                found = torch_operations(step, batch, native_layers)
                operations += [each._replace(seconds=each.seconds * trial.options.accumulate) for each in found]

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


def _copy_hooks(session: Session, trial: Session, is_left_out: Callable[[Hook], bool]) -> list[str]:
    """Gives `trial` a copy of each hook that can be copied, and returns the names of the others."""
    step = session.step
    shared = [*step.network.modules(), *step.network.parameters(), *step.network.buffers(), *external_tensors(step)]
    shared += [*(each.optimizer for each in step.optimizers), *session.prepared.sets.values()]
    copies: dict[int, Any] = {id(each): each for each in shared} | {id(session.registry): trial.registry}
    untimed = []
    for scheduled in session.hooks:
        if is_left_out(scheduled.hook):
            untimed.append(scheduled.name)
            continue
        try:
            made = dict(copies)
            hook = copy.deepcopy(scheduled.hook, made)
        except (TypeError, RuntimeError, copy.Error):  # It holds a lock or an open file, for example.
            untimed.append(scheduled.name)
            continue
        copies = made
        vars(hook).pop("name", None)
        trial.hooks.add(hook, scheduled.name)
    return untimed


@contextmanager
def _preserving_run(step: Step, registry: Registry, sets: Mapping[str, Data]) -> Iterator[None]:
    """Takes back what steps and hooks do to the user's network, losses, optimizers and data."""
    network = step.network
    settings = settings_of(registry)
    tensors: list[Tensor] = [*network.parameters(), *network.buffers(), *external_tensors(step)]
    values = [(each.detach().clone(), each.grad) for each in tensors]
    modes = [(module, module.training) for module in network.modules()]
    streams = [
        (each, each.generator_states(), each.position()) for each in sets.values() if isinstance(each, StreamData)
    ]
    with ExitStack() as stack:
        stack.enter_context(fork_rng())
        stack.enter_context(preserve_attributes(user_attributes(step, registry)))
        for scheduled in step.optimizers:
            stack.enter_context(_preserving_optimizer(scheduled, tensors))
        for each in tensors:
            each.grad = None
        try:
            with _preserving_structure(step, tensors):
                yield
        finally:
            apply_settings(
                registry, {path: each for path, each in settings.items() if path.startswith(("layers", "loss"))}
            )
            for tensor, (value, gradient) in zip(tensors, values, strict=True):
                tensor.detach().copy_(value)
                tensor.grad = gradient
            for module, mode in modes:
                module.training = mode
            for stream, states, position in streams:
                stream.set_generator_states(states)
                if position:
                    stream.restore(position)


@contextmanager
def _preserving_structure(step: Step, tensors: list[Tensor]) -> Iterator[None]:
    """Takes back new or swapped layers and parameters, and torch's hooks on modules, tensors and optimizers."""
    owners = [*step.network.modules(), *(each.optimizer for each in step.optimizers)]
    classes = [type(each) for each in owners]
    tables = [
        table
        for owner in owners
        for name, table in vars(owner).items()
        if name in _MODULE_TABLES or (isinstance(table, dict) and name.startswith("_") and "_hooks" in name)
    ]
    unhooked = [(each, name) for each in tensors for name in _TENSOR_HOOKS if getattr(each, name) is None]
    tables += [table for each in tensors for name in _TENSOR_HOOKS if (table := getattr(each, name)) is not None]
    contents = [table.copy() for table in tables]
    try:
        yield
    finally:
        for owner, kind in zip(owners, classes, strict=True):
            owner.__class__ = kind  # A parametrization changes it.
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            table.update(content)
        for tensor, name in unhooked:
            (getattr(tensor, name) or {}).clear()


@contextmanager
def _preserving_optimizer(scheduled: Any, tensors: list[Tensor]) -> Iterator[None]:
    """Has the block work on a copy of the optimizer's state."""
    optimizer = scheduled.optimizer
    state = optimizer.state
    groups = [(group, dict(group), list(group["params"])) for group in optimizer.param_groups]
    before = (scheduled.period, scheduled.factor, dataclasses.asdict(scheduled.clipping))
    rates = copy.deepcopy(scheduled.rates.state_dict())
    optimizer.state = copy.deepcopy(state, {id(each): each for each in tensors})
    try:
        yield
    finally:
        optimizer.state = state
        optimizer.param_groups[:] = [group for group, _, _ in groups]
        scheduled.rates.load_state_dict(rates)
        for group, settings, members in groups:
            group.clear()
            group.update(settings)
            group["params"][:] = members
        scheduled.period, scheduled.factor, clipping = before
        vars(scheduled.clipping).update(clipping)
