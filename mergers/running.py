"""A running average of a network's weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from trainer.mergers.averaging import fold, is_blendable, widened


class RunningAverage:
    """`network` is a frozen copy that holds the average. It is summed in at least float32."""

    def __init__(self, network: nn.Module) -> None:
        self.network = copy.deepcopy(network).requires_grad_(False).eval()
        self.network.zero_grad()
        self.count = 0  # of updates
        self._own = _tensors(self.network)
        self._wide = {
            name: widened(t) for name, t in self._own.items() if is_blendable(t.dtype) and widened(t) is not t
        }

    def update(self, live: nn.Module, share: float) -> None:
        """Moves the average `share` of the way to `live`. The first update goes all the way."""
        share, own = share if self.count else 1.0, self._own
        with torch.no_grad():
            for name, tensor in _tensors(live).items():
                if not is_blendable(own[name].dtype):
                    own[name].copy_(tensor)
                    continue
                fold(mean := self._wide.get(name, own[name]), tensor, share)
                if mean is not own[name]:
                    own[name].copy_(mean)
        self.count += 1

    def state_dict(self) -> dict[str, Any]:
        """All but `network` itself."""
        return {"count": self.count, "wide": self._wide}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        for name, tensor in state["wide"].items():
            self._wide[name].copy_(tensor)


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    """A tied weight appears once, so it is averaged once."""
    return {**dict(network.named_parameters()), **dict(network.named_buffers())}
