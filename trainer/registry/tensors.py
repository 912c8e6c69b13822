"""Finds a network's tensors by pattern."""

from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.registry.tree import Registry


def as_registry(network: nn.Module | Registry) -> Registry:
    return network if isinstance(network, Registry) else Registry.of(network)


def tensors_matching(registry: Registry, pattern: str) -> dict[str, Tensor]:
    """Returns the tensors among a pattern's matches, and raises if there are none."""
    matches = registry.select(pattern)
    tensors = {path: value for path, value in matches.items() if isinstance(value, Tensor)}
    if not matches:
        raise registry.no_match(pattern)
    if not tensors:
        raise UsageError(f"{pattern} matches no tensor; did you mean {pattern}.**?")
    return tensors


def log_coverage(what: str, count: int, registry: Registry, level: str = "TRACE") -> None:
    """Logs how many of the network's tensors a rule applies to, so that a pattern that misses some shows."""
    total = sum(isinstance(value, Tensor) for value in registry.select("layers.**").values())
    logger.log(level, f"{what} covers {count} of the network's {total} tensors")
