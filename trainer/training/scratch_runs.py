"""Makes a second run on the user's own objects, and takes back all that its steps do to them."""

import copy
import dataclasses
import inspect
import io
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.randomness import fork_rng
from trainer.core.user_code import is_user_code
from trainer.data.batching.datasets import Data
from trainer.data.batching.streams import StreamData
from trainer.engines.step import Step
from trainer.optim.state import with_inner_optimizers
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.storage.attribute_packing import count_arguments, has_state_dict
from trainer.storage.attribute_snapshots import preserve_attributes
from trainer.storage.attributes import AttributeTracker
from trainer.storage.run_files import RunFiles
from trainer.training.session import Session
from trainer.training.settings import apply_settings, settings_of
from trainer.training.shared_values import restore_shared_values, shared_values
from trainer.training.user_state import attributes_in_passes, attributes_of, external_tensors, user_attributes

_MODULE_TABLES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
_COPY_ERRORS = (TypeError, RuntimeError, copy.Error)
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


@contextmanager
def scratch_run(session: Session, is_wanted: Callable[[ScheduledHook], bool], needs_all: bool) -> Iterator[Session]:
    """Yields a run that has made no step, with a copy of each wanted hook.

    A hook that holds a lock or an open file cannot be copied. It is left out unless the run `needs_all`, and then
    shares what it holds with the original.
    """
    step = session.step
    scratch = session.without_hooks()
    shared = [*step.network.modules(), *step.network.parameters(), *step.network.buffers(), *external_tensors(step)]
    shared += [*(each.optimizer for each in step.optimizers), *session.prepared.sets.values()]
    given = session.given_values if session.given_values is not None else shared_values(session.registry)
    given = [(keys, value) for keys, value in given if keys[0] == "shared"]
    modules = [value for _, value in given if isinstance(value, nn.Module)]  # A hook may hold them too.
    shared += modules
    wanted = list(filter(is_wanted, session.hooks))
    trackers = user_attributes(step, session.registry, is_thorough=True)
    # A copy of a hook shares its function, and so the variables of that.
    trackers += attributes_of(step, _functions_of(wanted))
    trackers += attributes_of(step, modules)
    for each in trackers:  # A hook must still reach the data set or a layer's tensor, and a loss the hook.
        shared += [*each.holders(), *(slot.value for _, slot in each.leaves() if _can_be_restored(slot.value))]
    copies: dict[int, Any] = {id(each): each for each in shared} | {id(session.registry): scratch.registry}
    # A copy of a hook shares its class's attributes and globals too.
    own_hooks = [each.hook for each in wanted if id(each.hook) in copies or is_user_code(type(each.hook))]
    trackers += attributes_of(step, own_hooks)
    hooks = {each.name: _copy_of_hook(each.hook, copies, needs_all) for each in wanted}
    with suppress(*_COPY_ERRORS):
        given = copy.deepcopy(given, dict(copies))
    restore_shared_values(scratch.registry, given, step.network, ())
    with _preserving_run(step, session.registry, session.prepared.sets, trackers):
        for name, hook in hooks.items():
            if hook is not None:
                vars(hook).pop("name", None)
                scratch.hooks.add(hook, name)
        yield scratch


def _can_be_restored(value: Any) -> bool:
    if isinstance(value, Hook):  # Ours keep their state where a snapshot does not look, so they are always copied.
        return is_user_code(type(value))
    return isinstance(value, Tensor | np.ndarray | list | dict | set) or has_state_dict(value)


def _copy_of_hook(hook: Hook, copies: dict[int, Any], is_needed: bool) -> Hook | None:
    """`copies` are those that have been made already, by the id of their originals. It adds to them."""
    try:
        made = dict(copies)
        copied = copy.deepcopy(hook, made)
        copies |= made
    except _COPY_ERRORS:
        if not is_needed:
            return None
        copied = copy.copy(hook)
        vars(copied)["_overrides"] = dict(vars(copied).get("_overrides", {}))
    return copied


def check_repeatable(session: Session, what: str, is_wanted: Callable[[ScheduledHook], bool]) -> None:
    """Raises if steps would move an iterator of the user's on. A copy of a hook shares only its function's."""
    if not session.prepared.sets["train"].is_repeatable:
        raise UsageError(
            f"{what} would use up an iterator that the training data is or holds; give a list or a DataLoader"
        )
    step = session.step
    functions = _functions_of(filter(is_wanted, session.hooks))
    for tracker in (*attributes_in_passes(step).values(), *attributes_of(step, functions)):
        for keys, slot in tracker.leaves():
            is_restored = isinstance(slot.value, io.IOBase) or count_arguments(slot.value)
            if isinstance(slot.value, Iterator) and not is_restored:
                raise UsageError(
                    f"{what} would move the iterator {tracker.path_of(keys)} on; "
                    "keep its items in a list, and a number for the place in that"
                )


def _functions_of(hooks: Iterable[ScheduledHook]) -> list[Any]:
    held = (each for scheduled in hooks for each in vars(scheduled.hook).values())
    return [each for each in held if inspect.isfunction(each) and is_user_code(each)]


@contextmanager
def scratch_folder() -> Iterator[RunFiles]:
    with tempfile.TemporaryDirectory() as folder:
        yield RunFiles(Path(folder) / "run")


@contextmanager
def _preserving_run(
    step: Step, registry: Registry, sets: Mapping[str, Data], trackers: list[AttributeTracker]
) -> Iterator[None]:
    """Takes back what steps and hooks do to the user's network, losses, optimizers and data."""
    network = step.network
    settings = settings_of(registry)
    tensors: list[Tensor] = [*network.parameters(), *network.buffers(), *external_tensors(step)]
    values = [(each.data, each.detach().clone(), each.grad) for each in tensors]
    modes = [(module, module.training) for module in network.modules()]
    streams = [
        (each, each.generator_states(), each.position()) for each in sets.values() if isinstance(each, StreamData)
    ]
    with ExitStack() as stack:
        stack.enter_context(fork_rng())
        stack.enter_context(preserve_attributes(trackers, is_thorough=True))
        for scheduled in step.optimizers:
            stack.enter_context(_preserving_optimizer(scheduled, tensors))
        for stream, _, _ in streams:
            stack.callback(setattr, stream, "is_on_trial", stream.is_on_trial)
            stream.is_on_trial = True
        for each in tensors:
            each.grad = None
        try:
            with _preserving_structure(step, tensors):
                yield
        finally:
            apply_settings(
                registry, {path: each for path, each in settings.items() if path.startswith(("layers", "loss"))}
            )
            for tensor, (memory, value, gradient) in zip(tensors, values, strict=True):
                tensor.data = memory  # A hook may have given it other memory, in another layout.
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
    attributes = {each: dict(vars(each)) for each in with_inner_optimizers(optimizer)}
    groups = [(group, dict(group), list(group["params"])) for group in optimizer.param_groups]
    before = (scheduled.period, scheduled.factor, dataclasses.asdict(scheduled.clipping))
    rates = copy.deepcopy(scheduled.rates.state_dict())
    shared = {id(each): each for each in (*tensors, *attributes)}
    for each, values in attributes.items():
        for name, value in values.items():
            if isinstance(value, dict | list | Tensor) and name != "param_groups" and "_hooks" not in name:
                vars(each)[name] = copy.deepcopy(value, shared)
    try:
        yield
    finally:
        for each, values in attributes.items():
            vars(each).update(values)
        optimizer.param_groups[:] = [group for group, _, _ in groups]
        scheduled.rates.load_state_dict(rates)
        for group, settings, members in groups:
            group.clear()
            group.update(settings)
            group["params"][:] = members
        scheduled.period, scheduled.factor, clipping = before
        vars(scheduled.clipping).update(clipping)
