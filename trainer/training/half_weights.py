"""Converts trainable 16-bit weights to float32, because most updates are too small to change a 16-bit number."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.containers import HALF_DTYPES
from trainer.core.log import logger
from trainer.core.randomness import fork_rng
from trainer.data.batching.datasets import Data
from trainer.engines.step import PrecisionPolicy, Update
from trainer.networks.objective import inspecting


def widen_half_weights(
    modules: Sequence[nn.Module], optimizers: Iterable[Optimizer], sets: Iterable[Data]
) -> str | None:
    """Converts the modules, the optimizers' state and the data to float32, if a half-precision weight learns.

    It returns the name of that weight's type. A frozen half-precision network with float32 adapters stays as it is.
    """
    parameters = [each for module in modules for each in module.parameters()]
    trainable_halves = [each for each in parameters if each.requires_grad and each.dtype in HALF_DTYPES]
    if not trainable_halves:
        return None
    name = str(trainable_halves[0].dtype).removeprefix("torch.")
    logger.info(f'the {name} weights are now float32, so that they can learn; precision = "{name}" computes in {name}')
    for module in modules:
        module._apply(_widened)
    for optimizer in optimizers:
        for state in optimizer.state.values():
            state.update({key: _widened(value) for key, value in state.items() if isinstance(value, Tensor)})
    for data in sets:
        data.widen_halves()
    return name


def needs_autocast(network: nn.Module, updates: Sequence[Update], data: Data, half: PrecisionPolicy) -> bool:
    """Returns whether the widened network runs only under autocast, as when its code makes 16-bit tensors itself."""

    def runs_under(context: AbstractContextManager[object]) -> bool:
        with fork_rng(), inspecting(network, [each.objective for each in updates]), context, suppress(RuntimeError):
            batch = next(data.batches(2))
            for update in updates:
                update.objective.evaluate(network, batch.inputs, batch.targets)
            return True
        return False

    return data.is_repeatable and not runs_under(nullcontext()) and runs_under(half.autocast())


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32) if tensor.dtype in HALF_DTYPES else tensor
