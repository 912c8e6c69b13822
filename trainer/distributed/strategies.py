"""How the workers' gradients come together inside a step."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.fingerprints import fingerprint
from trainer.distributed.workers import Workers


class Strategy:
    """Each worker learns from its own batches, as it does alone and under `strategy = "merge"`."""

    is_sharded = False

    def __init__(self) -> None:
        self.replicas = Workers()  # those whose gradients are averaged

    def place(self, network: nn.Module, device: torch.device) -> None:
        """Gets the network ready to run on the device."""
        network.to(device)

    def training(self, network: nn.Module, optimizers: Sequence[Optimizer]) -> AbstractContextManager[None]:
        """Around the steps of one `fit`."""
        return nullcontext()

    def anywhere(self, flags: Any) -> Any:
        """Where each worker sees only a part of the gradients: whether a flag, or each in a tensor, is set on any."""
        return flags

    def gather(self) -> None:
        """Makes the weights whole on every worker."""

    def fingerprint(self, network: nn.Module) -> int:
        """Returns a number that changes with the network's weights and buffers, however they are spread."""
        return fingerprint([*network.parameters(), *network.buffers()])

    def saved_state(self, optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in optimizers]

    def wrap(self, module: nn.Module) -> nn.Module:
        """The module that a step calls. It is wrapped again whenever a parameter is frozen or thawed."""
        return module

    def accumulating(self, wrapped: Any) -> AbstractContextManager[None]:
        """Around each micro-batch but the last."""
        return nullcontext()

    def average(self, parameters: Sequence[Tensor]) -> None:
        """The gradients of what learns outside the wrapped module, such as a loss's temperature."""
        learning = [each for each in parameters if each.requires_grad]
        if not learning:
            return
        counts = self.replicas.add_up(torch.tensor([each.grad is not None for each in learning], dtype=torch.int32))
        for parameter in itertools.compress(learning, counts.tolist()):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.replicas.add_up(gradient).div_(self.replicas.count)


class DataParallel(Strategy):
    def __init__(self, workers: Workers, find_unused_parameters: bool) -> None:
        self.replicas, self._find_unused = workers, find_unused_parameters
        self._wrappers: dict[tuple[tuple[int, bool], ...], nn.Module] = {}  # at most one

    @contextmanager
    def training(self, network: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        try:
            yield
        finally:
            self._wrappers.clear()

    def wrap(self, module: nn.Module) -> nn.Module:
        """All workers must make a wrapper together, so one that changes its engine alone gets the same one again."""
        key = tuple((id(each), each.requires_grad) for each in module.parameters())
        if key not in self._wrappers:
            self._wrappers.clear()  # the old one's gradient hooks must go first
            with self.replicas.in_touch():
                self._wrappers[key] = nn.parallel.DistributedDataParallel(
                    module, find_unused_parameters=self._find_unused
                )
        return self._wrappers[key]

    def accumulating(self, wrapped: Any) -> AbstractContextManager[None]:
        return wrapped.no_sync()  # type: ignore[no-any-return]
