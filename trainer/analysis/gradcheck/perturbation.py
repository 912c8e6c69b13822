"""Perturbs a layer's output during the forward pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainer.core.containers import main_output
from trainer.core.errors import UsageError
from trainer.networks.activations import layer_named, output_hooks


def add_to_output(output: Any, shift: Callable[[Tensor], Tensor]) -> Any:
    """Returns `output` with `shift(tensor)` added to its main tensor, or None if that is not a float tensor."""
    main = main_output(output)
    if main is None or not main.is_floating_point():
        return None
    return tree_map_only(Tensor, lambda tensor: tensor + shift(tensor) if tensor is main else tensor, output)


@contextmanager
def nudge(network: nn.Module, layer: str, epsilon: float, index: int | Sequence[int] | None = None) -> Iterator[None]:
    """Adds `epsilon` to the element at `index` of a layer's output, in every forward pass inside the `with` block.

    >>> network = nn.Sequential(nn.Identity())
    >>> with nudge(network, "0", 0.5, index=(0, 1)):
    ...     network(torch.zeros(1, 2))
    tensor([[0.0000, 0.5000]])
    """
    module = layer_named(network, layer)
    if epsilon == 0 or not math.isfinite(epsilon):
        raise UsageError(f"epsilon = {epsilon} nudges nothing; give a small number such as 1e-5")
    position: tuple[int, ...] = ()
    if index is not None:
        position = (index,) if isinstance(index, int) else tuple(index)

    def shift(output: Tensor) -> Tensor:
        shape = tuple(output.shape)
        is_inside = len(position) == len(shape) and all(-n <= i < n for i, n in zip(position, shape, strict=True))
        if not is_inside and not (index is None and output.numel() == 1):
            given = "it needs an index" if index is None else f"index = {index} is not one element of it"
            raise UsageError(f"layer {layer}'s output has shape {shape}, so {given}, such as {(0,) * len(shape)}")
        amount = torch.zeros_like(output)
        amount[position] = epsilon
        return amount

    with output_hooks({layer: module}, lambda _, output: add_to_output(output, shift)):
        yield
