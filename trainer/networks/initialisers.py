"""Sets a network's first weights, by pattern."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from trainer.core.arguments import NonNegative, Positive
from trainer.core.construction import instantiate, resolve
from trainer.core.errors import at
from trainer.networks.mismatches import (
    Header,
    input_names,
    mismatch,
    name_mismatches,
    network_mismatches,
    output_names,
    touches_ends,
)
from trainer.registry.tensors import log_coverage, tensors_matching
from trainer.registry.tree import Registry
from trainer.registry.views import copy_into, unwrapped
from trainer.storage.finding import finding_once, model_file
from trainer.storage.headers import header_of, reading
from trainer.storage.tensors import read_weight

Distribution = Literal["uniform", "normal"]
Rules = Mapping[str, Mapping[str, Any] | Callable[[Tensor], object]]


class Copy(NamedTuple):
    """The tensors that a rule has taken from a saved model."""

    pattern: str
    file: Path
    tensors: list[str]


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


def saved(tensor: Tensor, key: str, path: Path, allow_mismatch: bool = False) -> Tensor:
    """The tensor of the same name in a model, a checkpoint or a run folder. `check_copy` heeds `allow_mismatch`."""
    return read_weight(path, key)


def apply_rules(network: nn.Module, rules: Rules, folder: Path | None) -> list[Copy]:
    """Returns the copies from saved models that are yet to be checked."""
    registry = Registry.of(network)
    copies: list[Copy] = []
    for pattern, rule in rules.items():
        with at(f'initialiser "{pattern}"'), torch.no_grad(), finding_once():
            spec: dict[str, Any] = rule if isinstance(rule, dict) else {"type": rule}
            tensors = tensors_matching(registry, pattern)
            for path, tensor in tensors.items():
                with at(path):
                    values = instantiate("initialisers", spec, folder, tensor, key=path.removeprefix("layers."))
                    if values is not None and values is not tensor:
                        copy_into(tensor, values, "it")
            copies = [each._replace(tensors=[t for t in each.tensors if t not in tensors]) for each in copies]
            if resolve("initialisers", spec, folder) is saved and not spec.get("allow_mismatch"):
                copies.append(Copy(pattern, model_file(Path(spec["path"])), list(tensors)))
        log_coverage(f'initialiser "{pattern}"', len(tensors), registry, "INFO")
    return copies


def check_copy(copy: Copy, network: nn.Module, run: Header | None = None) -> None:
    """Refuses layers that compute something else than the saved ones did, and labels or columns that have moved.

    `run` describes the model that is about to be trained. New labels and columns are fine-tuning, and pass.
    """
    found = network_mismatches(copy.file, network, copy.tensors)
    if run and (header := header_of(copy.file)):
        ends = touches_ends(copy.tensors, [f"layers.{name}" for name, _ in network.named_parameters()])
        with reading(copy.file):
            for is_copied, names in zip(ends, (input_names, output_names), strict=True):
                found += name_mismatches(names(header), names(run), only_moved=True) if is_copied else []
    if found:
        subject = f'initialiser "{copy.pattern}": {copy.file} was trained otherwise'
        raise mismatch(subject, found, "Leave those layers out of the pattern", "add allow_mismatch = true to the rule")


def initialise(network: nn.Module, rules: Rules, *, folder: Path | None = None) -> None:
    """Applies each pattern's rule in order, so a later one wins.

    A rule is a table as in `[initialisers]`, or a function that fills a tensor or returns its values.
    """
    for copy in apply_rules(network, rules, folder):
        check_copy(copy, unwrapped(network))
