"""A running average of a network's weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.modules import copy_of, refresh_spectral_norm, spectral_norms
from trainer.mergers.averaging import at_least_float32, can_average, update_mean_

_POWER_ITERATIONS = 50  # Spectral norm gets this many when a weight is replaced completely.


class RunningAverage:
    """Averages a network's weights into the frozen copy `network`. It accumulates in at least float32."""

    def __init__(self, network: nn.Module) -> None:
        self.network = copy_of(network).requires_grad_(False).eval()
        self.network.zero_grad()
        self.count = 0  # updates so far
        self._averages = _named_tensors(self.network)
        self._spectral_norms = list(spectral_norms(self.network))
        self._layers_with_extra_state = [name for name, layer in network.named_modules() if _has_extra_state(layer)]
        self._float32_copies = {
            name: at_least_float32(tensor)
            for name, tensor in self._averages.items()
            if can_average(tensor.dtype) and at_least_float32(tensor) is not tensor
        }

    def update(self, network: nn.Module, share: float) -> None:
        """Moves the average by the fraction `share` of the way to `network`. The first update goes all the way."""
        if not self.count:
            share = 1.0
        with torch.no_grad():
            for name, tensor in _named_tensors(network).items():
                average = self._averages[name]
                if not can_average(average.dtype) or tensor.layout is not torch.strided:
                    average.copy_(tensor)
                elif name in self._float32_copies:
                    update_mean_(self._float32_copies[name], tensor, share)
                    average.copy_(self._float32_copies[name])
                else:
                    update_mean_(average, tensor, share)
        if self.count:
            # Spectral norm keeps unit vectors, and a mean of unit vectors is not one.
            for owner, norm in self._spectral_norms:
                refresh_spectral_norm(owner, norm, math.ceil(_POWER_ITERATIONS * share))
        for name in self._layers_with_extra_state:
            extra_state = copy_of(network.get_submodule(name).get_extra_state())
            self.network.get_submodule(name).set_extra_state(extra_state)
        self.count += 1

    def state_dict(self) -> dict[str, Any]:
        """Returns the state apart from `network`, which the caller saves."""
        return {"count": self.count, "wide": self._float32_copies}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.count = state["count"]
        for name, tensor in state["wide"].items():
            self._float32_copies[name].copy_(tensor)


def _has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def _named_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and buffers. A tied weight appears once, so it is averaged once."""
    return {**dict(network.named_parameters()), **dict(network.named_buffers())}
