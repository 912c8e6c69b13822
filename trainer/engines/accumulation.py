"""Gradient accumulation: the micro-batches of all the replicas add up to the gradient of one large batch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from trainer.core.devices import widest_float_dtype
from trainer.core.errors import UsageError
from trainer.data.batching.batch import Batch
from trainer.engines.active_engine import ActiveEngine
from trainer.engines.borrowed_gradients import swap_gradients
from trainer.engines.handover import Handover
from trainer.engines.hook_phases import HookPhases
from trainer.engines.loss_scaling import LossScale
from trainer.engines.replica_sync import ReplicaSync
from trainer.engines.step import Step, Update
from trainer.networks.objective import Objective
from trainer.scheduling.step_hooks import StepHooks


class MicrobatchWeights:
    """The factor on each micro-batch's loss: its share of the step, times the number of replicas that DDP divides by.

    A factor is a number, or a tensor if reading it would wait for an accelerator.
    """

    def __init__(self, step: Step, objective: Objective, batches: list[Batch], samples: int) -> None:
        self._device = step.precision.device
        self._replicas = step.strategy.replicas
        self._batches = batches
        self._samples = samples
        self._returned: dict[int, Any] = {}  # the weights that the loss itself has returned, by position
        self._planned = self._plan(objective)

    def _plan(self, objective: Objective) -> list[Any]:
        """Returns the factors as far as they are known before the forward passes. A filler's is 0."""
        count = self._replicas.count
        if objective.is_summed:
            return [count if batch.rows else 0 for batch in self._batches]
        sizes = [batch.rows if objective.counts_rows else objective.weight(batch) for batch in self._batches]
        total = self._samples if count > 1 and objective.counts_rows else self._sum_over_replicas(sum(sizes))
        return [count * size / total if batch.rows else 0 for size, batch in zip(sizes, self._batches, strict=True)]

    def _sum_over_replicas(self, amount: Any) -> Any:
        if self._replicas.count == 1:
            return amount
        # Even a filler's plain 0 goes to the device, because all the workers must use the same backend.
        return self._replicas.all_reduce(
            torch.as_tensor(amount).to(self._device, widest_float_dtype(self._device), copy=True)
        )

    @property
    def first_is_one(self) -> bool:
        """True if the first factor is known to be 1 without waiting for a device."""
        return isinstance(self._planned[0], float) and self._planned[0] == 1

    def expected(self, position: int) -> tuple[Any, float]:
        """Returns a micro-batch's factor if its loss returns no weight, and otherwise the factor for a weight of 1."""
        return self._planned[position], self._replicas.count / self._samples if self._batches[position].rows else 0.0

    def factor(self, position: int, returned_weight: Any) -> Any:
        """Returns the factor for a micro-batch, given the weight that its loss returned, or None.

        The sum of such weights is known only after the last pass, so the number of samples stands in for it
        until `correction`.
        """
        if returned_weight is None:
            return self._planned[position]
        self._returned[position] = returned_weight * bool(self._batches[position].rows)
        return self._replicas.count * self._returned[position] / self._samples

    def correction(self) -> Tensor | None:
        """Returns the factor that is left to apply to the gradients and the loss after the last pass, if any."""
        returned = self._returned
        self._returned = {}
        if not returned:
            return None
        if len(returned) < len(self._batches):
            raise UsageError("the loss returned a weight for only some batches; return one for all")
        total = torch.as_tensor(self._sum_over_replicas(sum(returned.values())), dtype=widest_float_dtype(self._device))
        return torch.where(total == 0, 0, self._samples / total)


class GradientAccumulator:
    def __init__(
        self,
        engine: ActiveEngine,
        phases: HookPhases,
        replicas: ReplicaSync,
        scale: LossScale,
        handover: Handover | None,
    ) -> None:
        self._handover = handover
        self._engine = engine
        self._phases = phases
        self._replicas = replicas
        self._scale = scale

    def forward_backward(
        self, update: Update, batches: list[Batch], weights: MicrobatchWeights, hooks: StepHooks | None
    ) -> tuple[Tensor, dict[str, Any]]:
        """Accumulates the gradients of `batches`, and returns their detached loss and its named parts."""
        losses = []
        parts: dict[str, Any] = {}
        total_factor = 0
        for position, batch in enumerate(batches):
            is_last = position == len(batches) - 1
            with nullcontext() if is_last else self._engine.current.no_sync():
                self._engine.current.expect_factor(*weights.expected(position))
                with (
                    self._handover.around(position) if self._handover else nullcontext(),
                    _set_aside(update.parameters() if position else ()),
                ):
                    result, detached_loss = self._phases.forward(update, batch, hooks if batch.rows else None)
                if len(batches) == 1 and weights.first_is_one and result.weight is None:
                    # This is the usual step of several workers, which has nothing to weight or to sum.
                    self._engine.current.backward(self._scale.scaled(result.loss))
                    self._replicas.finish_gradients(update, self._engine.current, hooks)
                    return detached_loss, result.parts
                factor = weights.factor(position, result.weight)
                loss = _weighted(result.loss, factor)
                # A factor of 0 adds nothing, but other replicas wait for this pass, and a GPU's factor is not read.
                if self._replicas.count > 1 or not _is_on_host(factor) or factor != 0:
                    self._engine.current.backward(self._scale.scaled(loss))
            losses.append(loss.detach())
            total_factor += factor
            for name, value in result.parts.items():
                parts[name] = parts.get(name, 0) + _weighted(torch.as_tensor(value), factor)

        loss = torch.stack(losses).sum()
        self._replicas.finish_gradients(update, self._engine.current, hooks)
        if (correction := weights.correction()) is not None:
            for tensor in (loss, *self._engine.current.gradients(update)):
                tensor.mul_(correction)
        if not any(batch.rows for batch in batches):
            return loss, {}
        return loss, {name: value / total_factor for name, value in parts.items()}


@contextmanager
def _set_aside(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Keeps the gradients of earlier batches from a loss that calls `zero_grad`, as one does after an attack."""
    parameters = list(parameters)
    earlier = swap_gradients(parameters, [None] * len(parameters))
    yield
    for parameter, gradient in zip(parameters, earlier, strict=True):
        if gradient is not None:
            parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad


def _is_on_host(factor: Any) -> bool:
    """True for a Python number or a CPU tensor, which can be read without waiting for a device."""
    return getattr(factor, "is_cpu", True)


def _weighted(mean: Tensor, factor: Any) -> Tensor:
    """Returns `mean * factor`. With every target ignored the mean is NaN, and a factor of 0 still makes that 0."""
    if _is_on_host(factor) and factor != 0:
        return mean * factor  # type: ignore[no-any-return]
    # Given a condition on the host, `torch.where` would upload it and wait for that.
    is_counted = torch.zeros_like(mean, dtype=torch.bool) if _is_on_host(factor) else factor != 0
    return torch.where(is_counted, mean, 0) * factor  # type: ignore[no-any-return]
