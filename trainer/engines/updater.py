"""One update: zero the gradients, forward, backward, and step the optimizers.

Whatever a plain step does not need has a file of its own:

    hook_phases.py      hooks that run inside the step
    accumulation.py     several micro-batches
    handover.py         several micro-batches and several losses
    replica_sync.py     several workers
    loss_scaling.py     loss scaling for float16
    guard.py            NaN and infinity, which a GPU reports late
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from trainer.core.errors import TroubleError
from trainer.data.batching.batch import Batch
from trainer.distributed.workers import Workers
from trainer.engines.accumulation import GradientAccumulator, MicrobatchWeights
from trainer.engines.active_engine import ActiveEngine
from trainer.engines.gradient_flow import GradientFlowCheck
from trainer.engines.guard import FiniteGuard
from trainer.engines.handover import Handover
from trainer.engines.hook_phases import HookPhases
from trainer.engines.loss_scaling import LossScale
from trainer.engines.replica_sync import ReplicaSync
from trainer.engines.step import Step, Update
from trainer.engines.step_recorder import StepRecorder
from trainer.native.timing import timed
from trainer.networks.objective import SelfSteppingLoss
from trainer.scheduling.step_hooks import StepHooks


class Updater:
    """Puts the phases of an update in order, whichever engine does their arithmetic."""

    def __init__(
        self,
        step: Step,
        engine: ActiveEngine,
        recorder: StepRecorder,
        scale: LossScale,
        guard: FiniteGuard,
        workers: Workers,
        handover: Handover | None,
    ) -> None:
        self._step = step
        self._engine = engine
        self._recorder = recorder
        self._scale = scale
        self._guard = guard
        self.handover = handover
        self._phases = HookPhases(step, engine, recorder.values)
        self._replicas = ReplicaSync(step)
        self._accumulator = GradientAccumulator(engine, self._phases, self._replicas, scale, handover)
        self._gradient_flow = GradientFlowCheck(step, recorder.counters, warns=workers.rank == 0)

    def run(self, update: Update, batches: list[Batch], samples: int, own_samples: int, hooks: StepHooks | None) -> Any:
        """Makes the update and returns its loss: a float, or a tensor if reading it would wait for an accelerator.

        `samples` counts the step's samples on all the workers, and `own_samples` those in `batches`.
        """
        self._recorder.values.loss_name = update.name or None
        if isinstance(update.objective.loss, SelfSteppingLoss):
            return self._run_self_stepping(update, update.objective.loss, batches, hooks)
        has_replicas = self._replicas.count > 1

        # Forward and backward.
        weights = None
        if len(batches) > 1 or has_replicas or not own_samples:
            weights = MicrobatchWeights(self._step, update.objective, batches, samples)
        loss, parts = self._compute_gradients(update, batches, weights, hooks)

        # Check and record the loss.
        optimizers_loss = loss
        if has_replicas:
            optimizers_loss = self._replicas.loss_for_optimizers(update, loss)
            loss = self._replicas.loss_to_record(loss, samples, own_samples)
        value = loss.item() if loss.is_cpu else loss
        if isinstance(value, float):
            self._guard.check_loss(update, value if own_samples else 0, batches)
        if parts or update.name:
            self._recorder.record_parts(update, value, parts)

        # Unscale the gradients, and show them to hooks.
        engine = self._engine.current
        if self._scale.is_used and self._scale.unscale_or_skip(engine.gradients(update), self._step):
            self._phases.after_skipped_update(update, hooks)
            return value
        if hooks:
            self._phases.after_backward(update, hooks)
        if not (own_samples or has_replicas):
            return value
        self._gradient_flow.check(update, engine)

        # Check the gradients, clip them, and step the optimizers.
        closure = partial(self._recompute, update, batches, weights, hooks)
        with timed("optimizer"):
            squared_norm = engine.squared_gradient_norm(update)
            self._recorder.record_gradients(squared_norm)
            if not loss.is_cpu:
                return self._step_on_accelerator(update, loss, optimizers_loss, closure)
            self._guard.check_gradients(update, engine, batches, float(squared_norm))
            engine.step_optimizers(update, optimizers_loss, closure, None)
        return value

    def _run_self_stepping(
        self, update: Update, loss: SelfSteppingLoss, batches: list[Batch], hooks: StepHooks | None
    ) -> float:
        total = 0.0
        loss.squared_norm = None
        try:
            for batch in batches:
                loss.is_last = batch is batches[-1]
                result, detached_loss = self._phases.forward(update, batch, hooks)
                total += detached_loss.item()
                self._recorder.record_parts(update, total, result.parts)
        finally:
            loss.is_last = None
        if not math.isfinite(total):
            raise TroubleError(f"the loss is {total} at step {self._recorder.counters.step + 1}")
        if loss.squared_norm is not None:
            self._recorder.counters.has_learnt = True
            self._recorder.record_gradients(loss.squared_norm)
        return total

    def _compute_gradients(
        self, update: Update, batches: list[Batch], weights: MicrobatchWeights | None, hooks: StepHooks | None
    ) -> tuple[Tensor, dict[str, Any]]:
        """Returns the detached loss and its named parts. `weights` is None for one batch on one worker."""
        self._engine.current.zero_grad()
        if weights is not None:
            return self._accumulator.forward_backward(update, batches, weights, hooks)
        result, detached_loss = self._phases.forward(update, batches[0], hooks)
        self._engine.current.backward(self._scale.scaled(result.loss))
        return detached_loss, result.parts

    def _recompute(
        self, update: Update, batches: list[Batch], weights: MicrobatchWeights | None, hooks: StepHooks | None
    ) -> Tensor:
        """Computes the loss and the gradients again. This is the closure of an optimizer such as LBFGS."""
        loss, _ = self._compute_gradients(update, batches, weights, hooks and hooks.after_batch())
        if self._scale.is_used:
            self._scale.unscale(self._engine.current.gradients(update))
        if hooks:
            self._phases.after_backward(update, hooks)
        return self._replicas.loss_for_optimizers(update, loss)

    def _step_on_accelerator(
        self, update: Update, loss: Tensor, optimizers_loss: Tensor, closure: Callable[[], Tensor]
    ) -> Tensor:
        """Steps the optimizers unless something is not finite, and returns the loss to record."""
        engine = self._engine.current
        skip, device_can_skip = self._guard.check_on_device(update, loss, engine.gradients_by_parameter(update))
        if device_can_skip or not skip:  # Reading `skip` waits for the device.
            engine.step_optimizers(update, optimizers_loss, closure, skip)
        # A NaN loss tells the host later, without a sync, that this step was skipped.
        loss = loss.masked_fill(skip, math.nan)
        self._recorder.record_parts(update, loss, {})
        return loss
