"""Replays a run up to a step that went wrong, and keeps what is needed to find out why."""

import math
import numbers
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.core.containers import find_nested, map_tensors
from trainer.core.errors import TroubleError
from trainer.core.fingerprints import fingerprint
from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import RowBatcher
from trainer.engines.spikes import Series
from trainer.registry.tree import Registry
from trainer.rewinding.replaying import Replay
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.storage.comparison import compare
from trainer.storage.encoding import is_dense
from trainer.storage.step_log import padded_steps
from trainer.training.planned_events import EARLY, LATE
from trainer.training.scratch_runs import scratch_folder
from trainer.training.settings import settings_of

WATCHED_STEPS = 100  # before the step, in which the hooks' changes to settings are noted
_KEPT_BATCHES = 4
_OLD_WEIGHTS_AGE = 8  # steps
_LARGE_FACTOR = 2
_LARGE_SHARE = 0.2  # of a weight's norm
_OWN_HOOKS = ("evidence", "end_of_evidence")
Weights = dict[str, Tensor]


class Meddling(NamedTuple):
    """A large change that a hook or an edit has made, after `step` steps."""

    step: int
    who: str
    key: str
    text: str  # what was done to it
    is_inside_step: bool


@dataclass
class Evidence:
    """What one worker has seen."""

    step: int
    batches: dict[int, list[Batch]] = field(default_factory=dict)  # of that step and the few before it
    weights: dict[int, Weights] = field(default_factory=dict)  # as some of those steps began
    rows: list[int] | None = None  # of that step, by their numbers in the data
    place: str = ""  # words for its batches
    meddlings: list[Meddling] = field(default_factory=list)
    rate: float = 0.0
    error: Exception | None = None  # with which the step has failed
    worst_losses: Series = field(default_factory=lambda: np.zeros(0))  # of any worker, up to that step


class _StepIsMade(Exception):
    pass


def collect_evidence(again: Replay, step: int) -> Evidence:
    """All workers must call it together."""
    session = again.session
    evidence = Evidence(step)
    collector = _Collector(again, evidence)

    def stop(_: Registry) -> None:
        session.step.strategy.gather()
        raise _StepIsMade

    early = f"{max(1, step - _OLD_WEIGHTS_AGE)} steps"
    hooks = session.hooks
    hooks.add(collector.keep, _OWN_HOOKS[0], phase="batch", every="1 step", after=early, priority=1e6)
    hooks.add(stop, _OWN_HOOKS[1], every=f"{step} steps", scope="together", priority=-1e6, reads="train.loss")
    try:
        with scratch_folder() as files, again.until(step, files, collector.witness):
            pass
    except _StepIsMade:
        pass
    except Exception as error:
        is_alone = session.workers.count > 1 and not isinstance(error, TroubleError)
        if step not in evidence.batches or is_alone:
            raise
        evidence.error = error
    losses = padded_steps(session.step_log.whole(), step)[:, 0]
    evidence.worst_losses = np.fmax.reduce(session.workers.gather(losses))
    if not np.isinf(evidence.worst_losses[: step - 1]).any():  # After a worker's failure, the others' steps differ.
        again.check(step - 1)
    return evidence


class _Collector:
    def __init__(self, again: Replay, evidence: Evidence) -> None:
        self._session = again.session
        self._registry = again.session.registry
        self._evidence = evidence
        self._usual_augmentations: set[str] = set()  # the hooks that have changed the batches before the step

    def keep(self, registry: Registry) -> None:
        evidence = self._evidence
        step = registry["run.step"] + 1
        inputs, targets = map_tensors(Tensor.clone, (registry["batch.inputs"], registry.get("batch.targets")))
        sizes = [len(each) for each in find_nested((targets, inputs), Tensor) if each.ndim]
        if step >= evidence.step - _KEPT_BATCHES:
            evidence.batches.setdefault(step, []).append(Batch(inputs, targets, sizes[0] if sizes else 1))
        if step not in evidence.weights and (not evidence.weights or step >= evidence.step - 1):
            evidence.weights[step] = self._weights()
        if step == evidence.step:
            batcher = self._session.batcher
            evidence.place = batcher.place()
            evidence.rate = registry["optimizer.current_lr"]
            if isinstance(batcher, RowBatcher):
                evidence.rows = batcher.data.source_rows(batcher.last_rows())

    def _weights(self) -> Weights:
        """Returns copies of all that may change: the buffers, and the parameters that are not frozen."""
        network = self._session.step.network
        frozen = {name for name, each in network.named_parameters(remove_duplicate=False) if not each.requires_grad}
        state = network.state_dict()
        return {name: each.clone() for name, each in state.items() if name not in frozen and is_dense(each)}

    @contextmanager
    def witness(self, hook: ScheduledHook) -> Iterator[None]:
        """Notes what a hook changes by much, in the last steps."""
        evidence = self._evidence
        step = self._registry["run.step"]
        is_edit = hook.name in (EARLY, LATE)
        if hook.name in _OWN_HOOKS or step < evidence.step - WATCHED_STEPS or (hook.options.is_passive and not is_edit):
            yield
            return
        is_inside = hook.options.phase != "update"
        is_last = step == evidence.step - 1
        sees_weights = step >= evidence.step - 2 and not self._session.step.strategy.is_sharded
        before = self._values(is_inside and is_last)
        weights = self._weights() if sees_weights else {}
        events = len(self._session.outputs.journal.past)
        batch = self._batch_fingerprint(hook)
        # The trouble may first have shown in a hook, such as a validation of weights that are not finite.
        may_fail = is_last and not is_inside and self._session.workers.count == 1
        with suppress(Exception) if may_fail else nullcontext():
            yield
        who = f"hook {hook.name}"
        if is_edit:
            kinds = {each["kind"] for each in self._session.outputs.journal.past[events:]}
            who = "a live edit" if "edit" in kinds else "a rollback" if "rollback" in kinds else "a resume"
        texts = _large_changes(before, self._values(is_inside and is_last))
        texts |= _moved_weights(weights, self._weights()) if sees_weights else {}
        if batch != self._batch_fingerprint(hook):
            if not is_last:
                self._usual_augmentations.add(hook.name)
            elif step and hook.name not in self._usual_augmentations and not texts:
                texts["batch"] = "changed the batch, as it had in none of the steps just before"
        for key, text in texts.items():
            is_setting = key.startswith(("optimizer", "loss"))  # It outlasts the step, so the batch is not at fault.
            evidence.meddlings.append(Meddling(step, who, key, text, is_inside and not is_setting))

    def _batch_fingerprint(self, hook: ScheduledHook) -> int | None:
        if hook.options.phase != "batch":
            return None
        batch = self._registry.select("batch.{inputs,targets}")
        return fingerprint([each for each in find_nested(batch, Tensor) if is_dense(each)])

    def _values(self, with_step_values: bool) -> dict[str, Any]:
        registry = self._registry
        values = {key: value for key, value in settings_of(registry).items() if not key.startswith("hooks.")}
        values |= registry.select("optimizer.current_lr")
        for key, value in registry.select("{batch.*,grads.**}").items() if with_step_values else ():
            floats = [each.detach() for each in find_nested(value, Tensor) if is_dense(each) and each.numel()]
            values[key] = max((float(each.abs().max()) for each in floats if each.dtype is not torch.bool), default=0.0)
        return values


def _large_changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, str]:
    texts = {}
    for key, old, new in compare(before, after, shared_only=True):
        if not all(isinstance(each, numbers.Real) and not isinstance(each, bool) for each in (old, new)):
            texts[key] = f"changed {key} from {old} to {new}"
        elif key.startswith(("batch.", "grads.")):
            if not new <= 5 * _LARGE_FACTOR * old:
                texts[key] = f"raised the largest value in {key} from {old:.3g} to {new:.3g}"
        elif new > _LARGE_FACTOR * old > 0 or (
            not key.endswith("lr") and not old / _LARGE_FACTOR < new < _LARGE_FACTOR * old
        ):
            texts[key] = f"changed {key} from {old:.3g} to {new:.3g}"
    if "optimizer.lr" in texts:
        texts = {key: text for key, text in texts.items() if key == "optimizer.lr" or not key.endswith("lr")}
    return texts


def relative_moves(before: Weights, after: Weights) -> dict[str, float]:
    """Returns how far each tensor has moved, as a share of its norm, the farthest first."""
    moves = {}
    for name, old in before.items():
        if old.is_floating_point() and name in after and old.shape == after[name].shape:
            distance = float((after[name].float() - old.float()).norm())
            moves[name] = distance / max(float(old.float().norm()), 1e-3) if math.isfinite(distance) else math.inf
    return dict(sorted(moves.items(), key=lambda item: -item[1]))


def _moved_weights(before: Weights, after: Weights) -> dict[str, str]:
    moves = [(name, share) for name, share in relative_moves(before, after).items() if share > _LARGE_SHARE]
    return {f"layers.{name}": f"changed layers.{name} by {share:.3g} times its norm" for name, share in moves[:1]}
