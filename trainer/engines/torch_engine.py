"""The engine that uses torch's own forward, backward and optimizers, and so can run any step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher
from trainer.engines.engine import Engine, EngineOptions
from trainer.engines.step import Step, Update
from trainer.native import MISSING, core
from trainer.networks.activations import capture_activations
from trainer.networks.loss_result import LossResult
from trainer.networks.objective import Objective
from trainer.scheduling.state import INSIDE_STEP


class _WithLoss(nn.Module):
    """The network and its loss as one module, for DDP and `torch.compile` to wrap."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, objective: Objective, inputs: Any, targets: Any, counts_labels: bool) -> LossResult:
        return objective(self.network, inputs, targets, counts_labels)


class TorchEngine(Engine):
    phases: ClassVar[Sequence[str]] = INSIDE_STEP

    def __init__(self, step: Step, batcher: Batcher, options: EngineOptions) -> None:
        self._step = step
        self._combines_batches = batcher.accumulate > 1 or step.strategy.replicas.count > 1
        self._parameters: list[Tensor] = []  # those of the optimizers and of the network
        self._network_parameters: list[nn.Parameter] = []
        # Walking the network after every hook would slow a small step down, so its tables are watched for changes.
        self._structure: core.Watch | None = None
        self._group_members: list[list[int]] = []  # the ids of the parameters in each of the optimizers' groups
        optimizers = [each.optimizer for each in step.optimizers]
        self._with_own_zero_grad = [each for each in optimizers if type(each).zero_grad is not Optimizer.zero_grad]
        self._requires_grad: list[bool] | None = None  # the parameters' flags when the network was last wrapped
        self._wrapped: nn.Module | None = None
        self._forward: Callable[..., LossResult] = _WithLoss(step.network).forward

    def refresh(self) -> None:
        groups = [group for each in self._step.optimizers for group in each.optimizer.param_groups]
        members = [list(map(id, group["params"])) for group in groups]
        if self._structure is None or self._structure.changed() or members != self._group_members:
            self._group_members = members
            self._collect_parameters(groups)
        requires_grad = [parameter.requires_grad for parameter in self._network_parameters]
        if requires_grad == self._requires_grad:
            return
        is_first_time = self._requires_grad is None
        if self._step.strategy.replicas.count > 1 or (self._step.compile and is_first_time):
            self._wrap()
        self._requires_grad = requires_grad

    def _collect_parameters(self, groups: list[dict[str, Any]]) -> None:
        network = self._step.network
        tables = [table for module in network.modules() for table in (module._modules, module._parameters)]
        can_watch = not MISSING and all(type(table) is dict for table in tables)
        self._structure = core.Watch(tables, "") if can_watch else None
        self._network_parameters = list(network.parameters())
        optimized = [parameter for group in groups for parameter in group["params"]]
        self._parameters = list(dict.fromkeys([*optimized, *self._network_parameters]))

    def _wrap(self) -> None:
        module = _WithLoss(self._step.network)
        # Both references to the old wrapper are dropped first, so that its gradient hooks go.
        self._wrapped = None
        self._forward = module
        self._wrapped = self._step.strategy.wrap(module)
        self._forward = torch.compile(self._wrapped) if self._step.compile else self._wrapped

    def zero_grad(self) -> None:
        for optimizer in self._with_own_zero_grad:
            optimizer.zero_grad()
        for parameter in self._parameters:
            parameter.grad = None

    def no_sync(self) -> AbstractContextManager[None]:
        return self._step.strategy.no_sync(self._wrapped)

    def forward(
        self, update: Update, batch: Batch, step: int, activations: Sequence[str]
    ) -> tuple[LossResult, dict[str, Tensor]]:
        precision = self._step.precision
        if not activations and precision.name == "float32":
            return self._result(update.objective, batch), {}
        with precision.autocast(), capture_activations(self._step.network, activations) as kept:
            return self._result(update.objective, batch), kept

    def _result(self, objective: Objective, batch: Batch) -> LossResult:
        counts_labels = self._counts_labels(objective, batch)
        return self._weighed(self._forward(objective, batch.inputs, batch.targets, counts_labels), batch, counts_labels)

    def _counts_labels(self, objective: Objective, batch: Batch) -> bool:
        return self._combines_batches and objective.may_count_labels(batch.inputs, batch.targets)

    @staticmethod
    def _weighed(result: LossResult, batch: Batch, counts_labels: bool) -> LossResult:
        if counts_labels and result.weight is None:  # Every batch and every worker must then have a weight.
            result.weight = batch.rows if result.label_count is None else result.label_count
        return result

    def backward(self, loss: Tensor) -> None:
        if loss.requires_grad:  # It does not if a hook has frozen everything.
            loss.backward()

    def step_optimizers(self, update: Update, loss: Tensor, closure: Callable[[], Tensor], skip: Tensor | None) -> None:
        for optimizer in update.optimizers:
            optimizer.step(loss, closure, skip)
