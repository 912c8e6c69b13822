"""Initialises a network's weights by rules, each of which applies to the tensors that match a pattern."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from trainer.core.arguments import NonNegative, Positive
from trainer.core.construction import instantiate, resolve_type
from trainer.core.errors import error_context
from trainer.networks.weight_compatibility import (
    Header,
    includes_end_layers,
    input_names,
    mismatch_error,
    name_mismatches,
    network_mismatches,
    output_names,
)
from trainer.registry.tensors import log_coverage, tensors_matching
from trainer.registry.tree import Registry
from trainer.registry.views import copy_into, unwrap_module
from trainer.storage.headers import header_of, translate_file_errors
from trainer.storage.model_lookup import caching_lookups, model_file
from trainer.storage.tensors import read_weight

Distribution = Literal["uniform", "normal"]
Rules = Mapping[str, Mapping[str, Any] | Callable[[Tensor], object]]


class CopiedWeights(NamedTuple):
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
    """Returns the tensor `key` from a model file, a checkpoint or a run folder.

    `allow_mismatch` is in the signature so that a rule may have that key. `apply_rules` is what acts on it.
    """
    return read_weight(path, key)


def apply_rules(network: nn.Module, rules: Rules, folder: Path | None) -> list[CopiedWeights]:
    """Applies the rules in order, and returns what they copied from saved models, for `check_copied_weights`."""
    registry = Registry.of(network)
    copies: list[CopiedWeights] = []
    for pattern, rule in rules.items():
        with error_context(f'initialiser "{pattern}"'), torch.no_grad(), caching_lookups():
            spec: dict[str, Any] = rule if isinstance(rule, dict) else {"type": rule}
            tensors = tensors_matching(registry, pattern)
            for path, tensor in tensors.items():
                with error_context(path):
                    values = instantiate("initialisers", spec, folder, tensor, key=path.removeprefix("layers."))
                    if values is not None and values is not tensor:
                        copy_into(tensor, values, "it")
            for earlier in copies:  # What this rule has overwritten is not a copy any more.
                earlier.tensors[:] = [path for path in earlier.tensors if path not in tensors]
            if resolve_type("initialisers", spec, folder) is saved and not spec.get("allow_mismatch"):
                copies.append(CopiedWeights(pattern, model_file(Path(spec["path"])), list(tensors)))
        log_coverage(f'initialiser "{pattern}"', len(tensors), registry, "INFO")
    return copies


def check_copied_weights(copy: CopiedWeights, network: nn.Module, run: Header | None = None) -> None:
    """Raises if copied layers compute something other than the saved ones did, or if labels or columns have moved.

    `run` describes the model that is about to be trained. New labels and columns are fine-tuning, and pass.
    """
    found = network_mismatches(copy.file, network, copy.tensors)
    if run and (header := header_of(copy.file)):
        parameters = [f"layers.{name}" for name, _ in network.named_parameters()]
        copies_first_layer, copies_last_layer = includes_end_layers(copy.tensors, parameters)
        with translate_file_errors(copy.file):
            if copies_first_layer:
                found += name_mismatches(input_names(header), input_names(run), only_moved=True)
            if copies_last_layer:
                found += name_mismatches(output_names(header), output_names(run), only_moved=True)
    if found:
        subject = f'initialiser "{copy.pattern}": {copy.file} was trained otherwise'
        raise mismatch_error(
            subject, found, "Leave those layers out of the pattern", "add allow_mismatch = true to the rule"
        )


def initialise(network: nn.Module, rules: Rules, *, folder: Path | None = None) -> None:
    """Applies each pattern's rule in order, so a later one wins.

    A rule is a table as in `[initialisers]`, or a function that fills a tensor or returns its values.
    """
    for copy in apply_rules(network, rules, folder):
        check_copied_weights(copy, unwrap_module(network))
