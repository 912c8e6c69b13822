"""Sets a network's first weights, by pattern."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainer.core.arguments import NonNegative, Positive
from trainer.core.construction import instantiate
from trainer.core.errors import at
from trainer.registry.tensors import log_coverage, tensors_matching
from trainer.registry.tree import Registry
from trainer.registry.views import copy_into
from trainer.storage.finding import finding_once
from trainer.storage.tensors import read_weight

Distribution = Literal["uniform", "normal"]


def constant(tensor: Tensor, value: float = 0.0) -> None:
    tensor.fill_(value)


def gaussian(tensor: Tensor, std: NonNegative = 1.0, mean: float = 0.0) -> None:
    tensor.normal_(mean, std)


def xavier(tensor: Tensor, gain: Positive = 1.0, distribution: Distribution = "uniform") -> None:
    getattr(nn.init, f"xavier_{distribution}_")(tensor, gain)


def kaiming(
    tensor: Tensor,
    activation: Literal["relu", "leaky_relu", "tanh", "sigmoid", "linear"] = "relu",
    mode: Literal["fan_in", "fan_out"] = "fan_in",
    distribution: Distribution = "normal",
) -> None:
    getattr(nn.init, f"kaiming_{distribution}_")(tensor, 0.01, mode, activation)


def saved(tensor: Tensor, key: str, path: Path) -> Tensor:
    """The tensor of the same name in a model, a checkpoint or a run folder."""
    return read_weight(path, key)


def initialise(
    network: nn.Module,
    rules: Mapping[str, Mapping[str, Any] | Callable[[Tensor], object]],
    *,
    folder: Path | None = None,
) -> None:
    """Applies each pattern's rule in order, so a later one wins.

    A rule is a table as in `[initialisers]`, or a function that fills a tensor or returns its values.
    """
    registry = Registry.of(network)
    for pattern, rule in rules.items():
        with at(f'initialiser "{pattern}"'), torch.no_grad(), finding_once():
            spec = rule if isinstance(rule, dict) else {"type": rule}
            tensors = tensors_matching(registry, pattern)
            for path, tensor in tensors.items():
                with at(path):
                    values = instantiate("initialisers", spec, folder, tensor, key=path.removeprefix("layers."))
                    if values is not None and values is not tensor:
                        copy_into(tensor, values, "it")
        log_coverage(f'initialiser "{pattern}"', len(tensors), registry, "INFO")
