"""A running average of a network's weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.modules import copy_of, renew_spectral_norm, spectral_norms
from trainer.mergers.averaging import fold, is_blendable, widened

_POWER_ITERATIONS = 50  # for a weight that is wholly new


class RunningAverage:
    """`network` is a frozen copy that holds the average. It is summed in at least float32."""

    def __init__(self, network: nn.Module) -> None:
        self.network = copy_of(network).requires_grad_(False).eval()
        self.network.zero_grad()
        self.count = 0  # of updates
        self._own = _tensors(self.network)
        self._spectral_norms = list(spectral_norms(self.network))
        self._keeps_extra = [name for name, m in network.named_modules() if _has_extra_state(m)]
        self._wide = {
            name: widened(t) for name, t in self._own.items() if is_blendable(t.dtype) and widened(t) is not t
        }

    def update(self, network: nn.Module, share: float) -> None:
        """Moves the average `share` of the way to `network`. The first update goes all the way."""
        share, own = share if self.count else 1.0, self._own
        with torch.no_grad():
            for name, tensor in _tensors(network).items():
                if not is_blendable(own[name].dtype) or tensor.layout is not torch.strided:
                    own[name].copy_(tensor)
                    continue
                fold(mean := self._wide.get(name, own[name]), tensor, share)
                if mean is not own[name]:
                    own[name].copy_(mean)
        for owner, norm in self._spectral_norms if self.count else ():  # a mean of unit vectors is not one
            renew_spectral_norm(owner, norm, math.ceil(_POWER_ITERATIONS * share))
        for name in self._keeps_extra:
            self.network.get_submodule(name).set_extra_state(copy_of(network.get_submodule(name).get_extra_state()))
        self.count += 1

    def state_dict(self) -> dict[str, Any]:
        """All but `network` itself."""
        return {"count": self.count, "wide": self._wide}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        for name, tensor in state["wide"].items():
            self._wide[name].copy_(tensor)


def _has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    """A tied weight appears once, so it is averaged once."""
    return {**dict(network.named_parameters()), **dict(network.named_buffers())}
