"""What a network's signature and parameters require of its data."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class InputSpec:
    """What the network and the loss need of the data."""

    dtype: torch.dtype = torch.float32  # the type that float64 values are cast to
    integers: bool = False  # whether integer inputs are indices, and so stay integers
    whole: bool = False  # whether batches go to a BatchLoss unsplit
    batch_size: int = 32
    keywords: frozenset[str] = frozenset()  # the names of the arguments of `forward`, except its first
    required: int = 1  # how many positional arguments `forward` must be given
    takes_codes: bool = False  # whether a table's categories become codes, and not one-hot
    widens_halves: bool = False  # whether half-precision values become `dtype` too, as the network's weights did
    arguments: tuple[str, ...] = ()  # the names of all the arguments of `forward`
    converts: bool = True  # False leaves a batch's arrays and types as the loader gave them

    @classmethod
    def of(cls, network: nn.Module, whole: bool, batch_size: int) -> "InputSpec":
        """Reads the spec from the network's parameters, its layers and the signature of its `forward`."""
        is_double = any(p.dtype is torch.float64 for p in network.parameters())
        has_embedding = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in network.modules())
        parameters = forward_parameters(network)
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        first_positional = [p for p in parameters[:1] if p.kind is not p.KEYWORD_ONLY]
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        return cls(
            dtype=torch.float64 if is_double else torch.float32,
            integers=has_embedding,
            whole=whole,
            batch_size=batch_size,
            keywords=frozenset(p.name for p in named if p not in first_positional),
            required=max(1, len(required)),
            arguments=tuple(p.name for p in named),
        )


def forward_parameters(network: Any) -> list[inspect.Parameter]:
    """Returns the parameters of the network's `forward`, or none if it has no signature."""
    try:
        return list(inspect.signature(getattr(network, "forward", network)).parameters.values())
    except (TypeError, ValueError):  # TorchScript, or a function written in C
        return []
