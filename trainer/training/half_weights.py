"""Weights that learn are kept in float32, because most updates are too small to change a 16-bit number."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.core.containers import HALVES
from trainer.core.log import logger
from trainer.data.sets import Data


def widen_half_weights(modules: Sequence[nn.Module], optimizers: Iterable[Optimizer], sets: Iterable[Data]) -> None:
    """Converts the modules, the optimizers' state and the data to float32, if a half-precision weight learns.

    A frozen half-precision network with float32 adapters stays as it is.
    """
    learning = [p for module in modules for p in module.parameters() if p.requires_grad and p.dtype in HALVES]
    if not learning:
        return
    name = str(learning[0].dtype).removeprefix("torch.")
    logger.info(f'the {name} weights are now float32, so that they can learn; precision = "{name}" computes in {name}')
    for module in modules:
        module._apply(_widened)
    for optimizer in optimizers:
        for state in optimizer.state.values():
            state.update({key: _widened(value) for key, value in state.items() if isinstance(value, Tensor)})
    for data in sets:
        data.widen_halves()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32) if tensor.dtype in HALVES else tensor
