"""Builds the merger that a config or a command names."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.core.construction import instantiate
from trainer.core.errors import UsageError
from trainer.mergers.interpolation import AverageMerger
from trainer.mergers.merger import Merger, MultiMerger
from trainer.registry.patterns import as_patterns


def as_merger(given: Merger | str | Mapping[str, Any] | None, only: str | Sequence[str] | None = None) -> Merger:
    """Returns a merger, given one or its name or config table. The default is the plain mean.

    It merges what `only` matches. Without `only` it merges its own entries or, if it has none, all layers.
    """
    if given is None or isinstance(given, Merger):
        merger = given or AverageMerger()
    else:
        merger = instantiate("mergers", {"type": given} if isinstance(given, str) else dict(given), None)
        if not isinstance(merger, Merger):
            raise UsageError(f"{type(merger).__name__} is not a subclass of Merger")
    if only is None and merger.rules():
        return merger
    return MultiMerger({as_patterns(only or "layers.**"): merger})
