"""Tells whether an array can be predicted in pieces, which it cannot if its first axis is time, for example."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.randomness import fork_rng


def mixes_rows(network: nn.Module, predict: Callable[[slice], Tensor]) -> bool:
    """Returns whether two of the first four rows get other predictions alone. A network that samples is trusted."""
    results = []
    for rows in (slice(0, 4), slice(1, 3)):
        with fork_rng(), _keeping_attributes(network):
            state = torch.get_rng_state()
            try:
                results.append(predict(rows))
            except UsageError:  # It needs more rows, or the pieces will report the error.
                return False
            if not torch.get_rng_state().equal(state):
                return False
    together, alone = results
    if together.shape != (4, *alone.shape[1:]) or len(alone) != 2 or not together.is_floating_point():
        return False
    is_half = any(each.element_size() < 4 for each in network.parameters())
    return bool((together[1:3] - alone).abs().max() > (0.1 if is_half else 1e-3) * together.abs().max())


@contextmanager
def _keeping_attributes(network: nn.Module) -> Iterator[None]:
    """Takes back a state that the network carries from one call to the next."""
    saved = [(module, dict(vars(module))) for module in network.modules()]
    try:
        yield
    finally:
        for module, attributes in saved:
            vars(module).update(attributes)
