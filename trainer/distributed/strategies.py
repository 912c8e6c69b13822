"""How the workers' gradients come together inside a step."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.fingerprints import fingerprint
from trainer.distributed.shared_memory import SharedAverage
from trainer.distributed.workers import Workers


class Strategy:
    """The base strategy, in which each worker learns from its own batches, as alone or with `strategy = "merge"`."""

    is_sharded = False

    def __init__(self) -> None:
        self.replicas = Workers()  # the workers whose gradients are averaged

    def place(self, network: nn.Module, device: torch.device) -> None:
        """Gets the network ready to run on the device."""
        network.to(device)

    def training(self, network: nn.Module, optimizers: Sequence[Optimizer]) -> AbstractContextManager[None]:
        """Returns the context in which the steps of one `fit` are made."""
        return nullcontext()

    def on_any_rank(self, flags: Any) -> Any:
        """Returns whether a flag, or each flag in a tensor, is set on any worker.

        The workers are asked only if each sees a part of the gradients. Otherwise they agree already.
        """
        return flags

    def gather(self) -> None:
        """Makes the weights whole on every worker."""

    def fingerprint(self, network: nn.Module) -> int:
        """Returns a number that changes with the network's weights and buffers, however they are spread."""
        return fingerprint([*network.parameters(), *network.buffers()])

    def wrap(self, module: nn.Module) -> nn.Module:
        """Returns the module that a step calls. It is wrapped again whenever a parameter is frozen or unfrozen."""
        return module

    def no_sync(self, wrapped: Any) -> AbstractContextManager[None]:
        """Returns the context for each micro-batch but the last, in which workers do not exchange gradients."""
        return nullcontext()

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Averages the gradients of what learns outside the wrapped module, such as a loss's temperature."""
        trainable = [each for each in parameters if each.requires_grad]
        if not trainable:
            return
        counts = self.replicas.all_reduce(
            torch.tensor([each.grad is not None for each in trainable], dtype=torch.int32)
        )
        for parameter in itertools.compress(trainable, counts.tolist()):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.replicas.all_reduce(gradient).div_(self.replicas.count)


class DataParallel(Strategy):
    """The `ddp` strategy, in which torch's `DistributedDataParallel` averages the gradients."""

    def __init__(self, workers: Workers, find_unused_parameters: bool) -> None:
        self.replicas = workers
        self._find_unused = find_unused_parameters
        self._wrappers: dict[tuple[tuple[int, bool], ...], nn.parallel.DistributedDataParallel] = {}  # at most one

    @contextmanager
    def training(self, network: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        try:
            yield
        finally:
            self._wrappers.clear()

    def wrap(self, module: nn.Module) -> nn.Module:
        """Returns the DDP wrapper, which is cached.

        All workers must make a wrapper together, so one that changes its engine alone gets the same one again.
        """
        key = tuple((id(each), each.requires_grad) for each in module.parameters())
        if key not in self._wrappers:
            self._wrappers.clear()  # The old wrapper's gradient hooks must go first.
            with self.replicas.translate_errors():
                self._wrappers[key] = nn.parallel.DistributedDataParallel(
                    module, find_unused_parameters=self._find_unused
                )
            if all(each.is_cpu for each in module.parameters()) and (shared := SharedAverage.connect(self.replicas)):
                self._wrappers[key].register_comm_hook(shared, SharedAverage.average)
        return self._wrappers[key]

    def no_sync(self, wrapped: Any) -> AbstractContextManager[None]:
        return wrapped.no_sync()  # type: ignore[no-any-return]
