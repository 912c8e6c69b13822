"""Tells whether a network's rows act on each other, as they do if the first axis is time, for example."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer.core.randomness import fork_rng, in_background_thread


def row_mixing(network: nn.Module, outputs_of: Callable[[slice], Tensor | None], rows: int, few: slice) -> float | None:
    """Returns by how much a `few` of the first `rows` get other outputs alone, as a share of the largest output.

    It is None if that cannot be told, as when the network draws random numbers.
    """
    results = []
    for chosen in (slice(0, rows), few):
        with fork_rng(), _keeping_attributes(network):
            state = torch.get_rng_state()
            outputs = outputs_of(chosen)
            # In the background, it is training that draws.
            if outputs is None or not (in_background_thread() or torch.get_rng_state().equal(state)):
                return None
            results.append(outputs)
    together, alone = results
    if together.shape[:1] != (rows,) or together[few].shape != alone.shape or not together.is_floating_point():
        return None
    difference = (together[few] - alone).abs().max()
    return float(difference / together.abs().max()) if difference else 0.0


@contextmanager
def _keeping_attributes(network: nn.Module) -> Iterator[None]:
    """Takes back a state that the network carries from one call to the next."""
    saved = [(module, dict(vars(module))) for module in network.modules()]
    try:
        yield
    finally:
        for module, attributes in saved:
            vars(module).update(attributes)
