"""The engine that replays a recording of the whole step, and so runs none of the user's Python."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainer.core.containers import map_tensors
from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher, RowBatcher
from trainer.engines.borrowed_gradients import BorrowedGradients, swap_gradients
from trainer.engines.engine import EngineOptions
from trainer.engines.fused_steps import FusedSteps
from trainer.engines.kernel_engine import KernelEngine
from trainer.engines.step import Step, Update
from trainer.native.program import Noise
from trainer.native.recording.record import run_backward
from trainer.native.recording.recorder import unrecorded
from trainer.native.replaying.replay import Signature
from trainer.native.replaying.whole_calls import Function, Outcome
from trainer.native.tensors import UnsupportedError, is_eager
from trainer.native.timing import count_torch_pass
from trainer.native.tracing.trace import ignore_module
from trainer.networks.activations import capture_outputs, layers_matching
from trainer.networks.loss_result import LossResult, as_number
from trainer.networks.objective import BatchLoss, SelfSteppingLoss

ignore_module(__name__)


class NativeEngine(KernelEngine):
    """A replay makes both passes at once, so `backward` only hands its gradients on.

    Torch makes the passes of a batch whose shape is rare.
    """

    phases = ("batch", "gradients")
    precisions = ("float32", "bfloat16")

    def __init__(self, step: Step, batcher: Batcher, options: EngineOptions) -> None:
        super().__init__(step, batcher, options)
        if step.strategy.replicas.count > 1:
            raise UnsupportedError('"ddp" shares the gradients; strategy = "merge" would train natively, faster')
        if not is_eager() or torch._C._len_torch_function_stack():
            raise UnsupportedError("it runs under one of torch's modes, such as autocast")
        if isinstance(step.updates[0].objective.loss, SelfSteppingLoss):
            raise UnsupportedError("the module's own code runs the backward pass or the optimizer")
        self.calls = options.steps
        self.calls.begin_fit(options.limit("step"))
        if self.calls.limit.obstacle:
            raise UnsupportedError(self.calls.limit.obstacle)
        self._has_fresh_batches = isinstance(batcher, RowBatcher)
        self._fused = FusedSteps(step, batcher, self.calls) if isinstance(batcher, RowBatcher) else None
        self._outcome: Outcome | None = None  # of the last forward pass, unless torch made it
        self._loss = torch.empty(0)  # what that pass returned
        self._factors: Tensor | None = None  # what `expect_factor` was given, if the step has several micro-batches
        self._wanted: list[Tensor] = []  # the parameters whose gradients it has
        self._borrowed: BorrowedGradients | None = None
        self._borrowed_from: tuple[object, ...] = ()  # the program, and the arena's memory at the time
        self._copies_gradients = False  # True once the user's code has kept a gradient
        self._is_refreshed = False
        self._parameter_ids: tuple[int, ...] = ()

    def refresh(self) -> None:
        self._is_refreshed = False  # Fused steps need only their own checks, which are faster.
        if self._fused:
            self._fused.mark_unchecked()

    def _catch_up(self) -> None:
        if self._is_refreshed:
            return
        self._is_refreshed = True
        super().refresh()
        if (ids := tuple(map(id, self._parameters))) != self._parameter_ids:
            self._parameter_ids = ids
            if self._fused:
                self._fused.forget()

    # A step phase by phase.

    def zero_grad(self) -> None:
        self._catch_up()
        self._factors = None
        self._spare_kept_gradients()
        super().zero_grad()
        if self._borrowed:
            self._borrowed.note_cleared()

    def expect_factor(self, planned: Any, per_weight: float) -> None:
        """The backward pass starts from it, since a gradient hook or a custom `backward` need not be linear."""
        self._factors = torch.tensor([planned, per_weight], dtype=torch.float64)

    def forward(
        self, update: Update, batch: Batch, step: int, activations: Sequence[str]
    ) -> tuple[LossResult, dict[str, Tensor]]:
        self._catch_up()
        objective = update.objective
        targets = None if isinstance(objective.loss, BatchLoss) else batch.targets
        arguments = (batch.inputs, targets) if self._factors is None else (batch.inputs, targets, self._factors)
        counts_labels = self._counts_labels(objective, batch)
        has_other_losses = len(self._step.updates) > 1
        optimizers = [each.name for each in update.optimizers] if has_other_losses else ()
        signature = Signature(arguments, (update.name, *optimizers, counts_labels, batch.rows), "the batch")
        if any(each.requires_grad for each in signature.inputs):
            raise UnsupportedError("a tensor of the batch needs a gradient")
        noise = self.next_noise(step, batch.rows)
        self._outcome = None
        if not self.calls.limit.admits(signature.name, step):
            count_torch_pass()
            return super().forward(update, batch, step, activations)

        # With several losses, nothing sees the gradients of another's parameters.
        self._wanted = update.parameters() if has_other_losses else self._parameters
        layers = layers_matching(self._step.network, activations)
        roots = objective.roots(self._step.network) | {"the layers": layers}
        passes = self._passes(update, batch, counts_labels, layers)
        key = (self._parameter_ids, tuple(map(id, self._wanted)) if has_other_losses else (), *layers)
        function = Function(passes, roots, key, self._parameters, self._has_fresh_batches)
        outcome = self._outcome = self.calls(function, arguments, signature, noise, step)
        if outcome.replay is None:
            count_torch_pass()
        else:
            self.is_confirmed = True
        if self._fused and self._fused.is_possible and not activations:
            self.may_fuse = self._fused.offer(outcome, signature, self.native_optimizer(self._step.optimizers[0]))

        self._loss = outcome.copy("loss").detach()
        result = LossResult(self._loss, None, weight=as_number(outcome.borrow("weight")), parts=_parts_of(outcome))
        return result, outcome.copy("activations") if activations else {}

    def _passes(
        self, update: Update, batch: Batch, counts_labels: bool, layers: dict[str, nn.Module]
    ) -> Callable[[Any], dict[str, Any]]:
        """Returns the function that is recorded: the user's loss, and torch's backward pass."""
        step = self._step
        parameters = self._parameters
        wanted = self._wanted

        def passes(arguments: Any) -> dict[str, Any]:
            with unrecorded():
                earlier = swap_gradients(parameters, [None] * len(parameters))  # of this step's other micro-batches
            try:
                with step.precision.autocast(), capture_outputs(layers, {}) as kept:
                    result = update.objective(step.network, arguments[0], arguments[1], counts_labels)
                with unrecorded():
                    self._weighed(result, batch, counts_labels)
                if result.loss.requires_grad:  # It does not if a hook has frozen everything.
                    run_backward([result.loss], [_gradient_of_loss(result, *arguments[2:])])
                with unrecorded():
                    gradients = [parameter.grad for parameter in wanted]
            finally:
                with unrecorded():
                    swap_gradients(parameters, earlier)
            values = {name: getattr(result, name) for name in ("loss", "outputs", "weight", "parts")}
            return values | {"gradients": gradients, "activations": kept}

        return passes

    def backward(self, loss: Tensor) -> None:
        if not self._outcome:
            return super().backward(loss)
        if loss is self._loss:  # This is the step's only batch.
            return self._borrow_gradients(self._outcome)
        for parameter, gradient in zip(self._wanted, self._outcome.borrow_list("gradients"), strict=True):
            if gradient is None:
                continue
            if parameter.grad is None:
                parameter.grad = gradient.clone()
            else:
                parameter.grad.add_(gradient)
        return None

    def _borrow_gradients(self, outcome: Outcome) -> None:
        source = (outcome.program, self.calls.arena.memory)
        if not (self._borrowed and outcome.program and source == self._borrowed_from):
            self._borrowed = BorrowedGradients(self._wanted, outcome.borrow_list("gradients"))
            self._borrowed_from = source
        self._borrowed.assign()
        self._borrowed.note_references()

    def _spare_kept_gradients(self) -> None:
        """If the user's code has kept a gradient of the last step, it leaves the arena's memory to that."""
        if self._borrowed and self._borrowed.is_assigned and self._borrowed.are_kept():
            self._copies_gradients = True
            self.calls.arena.abandon()

    def expose_gradients(self) -> None:
        """Gives each gradient memory of its own, since whoever sees it may keep it."""
        if self._borrowed and self._borrowed.is_assigned:
            self._borrowed.copy_out()

    def after_step(self) -> None:
        if self._copies_gradients:
            self.expose_gradients()
        if self.calls.limit.obstacle:
            raise UnsupportedError(self.calls.limit.obstacle)

    def last_batch_value(self, key: str) -> Any:
        if key in ("outputs", "loss"):
            return self._outcome and map_tensors(Tensor.detach, self._outcome.copy(key))
        return self._fused and getattr(self._fused.last_batch(), key)

    def close(self) -> None:
        self._spare_kept_gradients()
        self.expose_gradients()
        if self._outcome:  # Hooks may yet read the last step's values.
            self._outcome = Outcome({key: self._outcome.copy(key) for key in ("outputs", "loss")})
        self.calls.arena.release()

    # Many steps in one call.

    def begin_epoch(self, losses: NDArray[np.float32], norms: NDArray[np.float32]) -> None:
        if self._fused:
            self._fused.begin_epoch(losses, norms)

    def run_fused(self, steps: int, first_step: int) -> tuple[int, dict[str, Any]]:
        self._spare_kept_gradients()
        if not (self._fused and (prepared := self._fused.next_program(self.native_optimizer))):
            return 0, {}
        if not (self._outcome is prepared.outcome and self._borrowed and self._borrowed.are_in_place):
            self._outcome = prepared.outcome
            self._borrow_gradients(prepared.outcome)
        count, has_failed = self._fused.run(prepared, steps, Noise(self._noise.seed, first_step))
        if self._copies_gradients:
            self.expose_gradients()
        return count, _parts_of(prepared.outcome) if prepared.replay.template["parts"] and not has_failed else {}


def _gradient_of_loss(result: LossResult, factors: Tensor | None = None) -> Tensor:
    if factors is None:
        return torch.ones_like(result.loss)
    planned, per_weight = factors.to(torch.promote_types(result.loss.dtype, torch.float32))
    factor: Tensor = planned if result.weight is None else per_weight * result.weight
    return factor.to(result.loss.dtype)


def _parts_of(outcome: Outcome) -> dict[str, Any]:
    return {name: as_number(value) for name, value in outcome.borrow("parts").items()}
