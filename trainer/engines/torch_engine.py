"""Steps made of torch's own forward, backward and update."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.data.batches import Batch
from trainer.data.batching import Batcher
from trainer.engines.engine import Engine, Terms
from trainer.engines.step import Step, Update
from trainer.native import MISSING, core
from trainer.networks.activations import capturing
from trainer.networks.objective import Objective
from trainer.networks.results import Result
from trainer.scheduling.state import INSIDE_STEP


class _WithLoss(nn.Module):
    """Network and loss as one module, for the wrappers that compile it or share it out."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, objective: Objective, inputs: Any, targets: Any, counts_labels: bool) -> Result:
        return objective(self.network, inputs, targets, counts_labels)


class TorchEngine(Engine):
    phases = INSIDE_STEP

    def __init__(self, step: Step, batcher: Batcher, terms: Terms) -> None:
        self._step = step
        self._combines_batches = batcher.accumulate > 1 or step.strategy.replicas.count > 1
        self._parameters: list[Tensor] = []
        self._own: list[nn.Parameter] = []  # the network's among those
        self._structure: core.Watch | None = None  # walking the network after every hook would show in a small step
        self._members: list[list[int]] = []
        self._own_zeroing = [
            o for each in step.optimizers if type(o := each.optimizer).zero_grad is not Optimizer.zero_grad
        ]
        self._learning: list[bool] | None = None  # when it was last wrapped
        self._wrapped: nn.Module | None = None
        self._forward: Callable[..., Result] = _WithLoss(step.network).forward

    def refresh(self) -> None:
        step, groups = self._step, [group for each in self._step.optimizers for group in each.optimizer.param_groups]
        members = [list(map(id, group["params"])) for group in groups]
        if self._structure is None or self._structure.changed() or members != self._members:
            tables = [table for module in step.network.modules() for table in (module._modules, module._parameters)]
            can_watch = not MISSING and all(type(table) is dict for table in tables)
            self._structure = core.Watch(tables, "") if can_watch else None
            self._own, self._members = list(step.network.parameters()), members
            self._parameters = list(dict.fromkeys([*(p for group in groups for p in group["params"]), *self._own]))
        if (learning := [parameter.requires_grad for parameter in self._own]) == self._learning:
            return
        if step.strategy.replicas.count > 1 or (step.compile and self._learning is None):
            self._wrapped = None  # the old wrapper's gradient hooks must go first
            self._forward = _WithLoss(step.network)
            self._forward = self._wrapped = step.strategy.wrap(self._forward)
            self._forward = torch.compile(self._wrapped) if step.compile else self._wrapped
        self._learning = learning

    def zero_grad(self) -> None:
        for optimizer in self._own_zeroing:
            optimizer.zero_grad()
        for parameter in self._parameters:
            parameter.grad = None

    def accumulating(self) -> AbstractContextManager[None]:
        return self._step.strategy.accumulating(self._wrapped)

    def forward(
        self, update: Update, batch: Batch, step: int, activations: Sequence[str]
    ) -> tuple[Result, dict[str, Tensor]]:
        precision = self._step.precision
        if not activations and precision.name == "float32":
            return self._result(update.objective, batch), {}
        with precision.autocast(), capturing(self._step.network, activations) as kept:
            return self._result(update.objective, batch), kept

    def _result(self, objective: Objective, batch: Batch) -> Result:
        counts_labels = self._combines_batches and objective.may_count_labels(batch.inputs, batch.targets)
        result = self._forward(objective, batch.inputs, batch.targets, counts_labels)
        if counts_labels and result.weight is None:  # Every batch and every worker must then have a weight.
            result.weight = batch.rows if result.labels is None else result.labels
        return result

    def backward(self, loss: Tensor) -> None:
        if loss.requires_grad:  # not so when a hook has frozen everything
            loss.backward()

    def show_gradients(self) -> None:
        """They are there already."""

    def apply(self, update: Update, loss: Tensor, recompute: Callable[[], Tensor], skip: Tensor | None) -> None:
        for optimizer in update.optimizers:
            optimizer.step(loss, recompute, skip)
