"""The `Merger` base class, and the planning that decides which merger combines which tensor."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.mergers.averaging import at_least_float32, can_average
from trainer.mergers.compatibility import check_modules
from trainer.registry.patterns import as_patterns
from trainer.registry.tensors import as_registry, log_coverage, tensors_matching
from trainer.registry.tree import Registry

Network = nn.Module | Registry

_MAX_PROBLEMS_SHOWN = 50


class Merger:
    """Merges the tensors that its entries match into the first network. Override `combine`.

    >>> from trainer.mergers import WeightedMerger
    >>> a, b = Registry({"w": torch.ones(1)}), Registry({"w": torch.full((1,), 9.0)})
    >>> WeightedMerger(3, 8).add_entry("w").merge(a, b)
    ['w']
    >>> a["w"], b["w"]
    (tensor([6.8182]), tensor([9.]))
    """

    path = ""  # the registry path of the tensors that `combine` is being called for
    base: Network | None = None
    needs_base = False  # If true, `combine` gets the base's tensor before the networks'.
    # These two let `merge_files` keep little in memory.
    is_elementwise = False  # `combine` may be given the same slice of each tensor.
    reads_in_turn = False  # `combine` may be given a sequence that loads a tensor when it is indexed.

    _entries: tuple[str, ...] = ()
    _is_emptied = False  # True if its last entry was removed, as opposed to none having been added.

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        """Returns the merge of one tensor from each network. They are at least float32, and must not be changed."""
        raise NotImplementedError

    def problems(self, count: int) -> list[str]:
        """Returns a message for each reason why this merger cannot merge `count` networks."""
        return []

    def shares(self, count: int) -> Sequence[float] | None:
        """Returns each network's weight if `combine` is a weighted mean, and otherwise None."""
        return None

    @property
    def entries(self) -> tuple[str, ...]:
        return self._entries

    def add_entry(self, pattern: str) -> Self:
        self._entries = tuple(dict.fromkeys([*self._entries, *as_patterns(pattern)]))
        return self

    def remove_entry(self, pattern: str) -> Self:
        if pattern not in self._entries:
            raise UsageError(f"{pattern} is not an entry of this merger, which has: {listed(self._entries) or 'none'}")
        self._entries = tuple(entry for entry in self._entries if entry != pattern)
        self._is_emptied = not self._entries
        return self

    def rules(self) -> list[tuple[str, "Merger"]]:
        """Returns each pattern with the merger that serves it. Where patterns overlap, the last one wins."""
        return [(pattern, self) for pattern in self._entries]

    def _bases(self) -> dict["Merger", Registry]:
        """Returns the base network of each merger in the rules that needs one and has one."""
        mergers = [merger for _, merger in self.rules() if merger.needs_base]
        return {merger: as_registry(merger.base) for merger in mergers if merger.base is not None}

    def plan(self, *networks: Network, allow_mismatch: bool = False) -> dict[str, "Merger"]:
        """Returns the merger for each tensor that `merge` would change. Raises where `merge` would; changes nothing."""
        registries = list(map(as_registry, networks))
        matched = plan_merge(self.rules(), registries, self._bases())
        plan = {path: merger for path, merger in matched.items() if can_average(registries[0][path].dtype)}
        if not allow_mismatch and isinstance(networks[0], nn.Module):
            bases = [merger.base for merger in self._bases()]
            check_modules(networks[0], networks[1:], bases, plan)
        return plan

    def merge(self, *networks: Network, allow_mismatch: bool = False) -> list[str]:
        """Merges into the first network, and returns the paths merged. After an error, nothing has changed.

        It refuses modules that compute different things, and the factors of LoRA adapters, unless `allow_mismatch`.
        """
        if self._is_emptied and not self.rules():
            logger.info("the merger has no entries left, so nothing was merged")
            return []
        registries = list(map(as_registry, networks))
        bases = self._bases()
        merged = {}
        with torch.no_grad():
            for path, merger in self.plan(*networks, allow_mismatch=allow_mismatch).items():
                sources = [bases[merger], *registries] if merger.needs_base else registries
                device = registries[0][path].device
                tensors = [at_least_float32(source[path].detach().to(device)) for source in sources]
                merged[path] = checked_combine(merger, path, tensors)
            for path, tensor in merged.items():
                registries[0][path].copy_(tensor)
        log_coverage("the merge", len(merged), registries[0])
        return list(merged)


def checked_combine(merger: Merger, path: str, tensors: Sequence[Tensor], shape: torch.Size | None = None) -> Tensor:
    """Returns `merger.combine(tensors)`, or raises if that is not a tensor of `shape`, by default the first one's."""
    merger.path = path
    result = merger.combine(tensors)
    if shape is None:
        shape = tensors[0].shape
    if not isinstance(result, Tensor) or result.shape != shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise UsageError(f"{type(merger).__name__}.combine gave {found} for {path}, which has shape {tuple(shape)}")
    return result


def _tensor_differences(
    first_name: str, first: Mapping[str, Tensor], name: str, other: Mapping[str, Tensor]
) -> list[str]:
    """Returns a message for each tensor that only one of two networks has, or whose shapes differ."""
    problems = [f"{name} has no {path}" for path in first if path not in other]
    problems += [f"{name} has {path}, which {first_name} lacks" for path in other if path not in first]
    for path, tensor in first.items():
        if path in other and other[path].shape != tensor.shape:
            problems.append(
                f"{path} has shape {tuple(tensor.shape)} in {first_name} but {tuple(other[path].shape)} in {name}"
            )
    return problems


def plan_merge(
    rules: Iterable[tuple[str, Merger]],
    networks: Sequence[Registry],
    bases: Mapping[Merger, Registry],
    matching: Callable[[Registry, str], Mapping[str, Tensor]] = tensors_matching,
    names: Sequence[str] = (),
) -> dict[str, Merger]:
    """Returns the merger for each path that `rules` match, or raises one error that lists every problem."""
    if len(networks) < 2:
        raise UsageError(f"a merge needs two networks or more, not {len(networks)}")
    if not (rules := list(rules)):
        raise UsageError('the merger has no entries; say what to merge, as with add_entry("layers.**")')
    names = names or [f"network {i + 1}" for i in range(len(networks))]
    plan: dict[str, Merger] = {}
    problems: list[str] = []
    for pattern, merger in rules:
        problems += merger.problems(len(networks))
        others = list(zip(names[1:], networks[1:], strict=True))
        if merger.needs_base and merger not in bases:
            problems.append(f"{type(merger).__name__} needs the base that the networks were trained from (--base)")
        elif merger.needs_base:
            others.append(("the base", bases[merger]))
        try:
            first_tensors = matching(networks[0], pattern)
        except UsageError as error:
            problems.append(str(error))
            continue
        plan |= dict.fromkeys(first_tensors, merger)
        for name, network in others:
            try:
                tensors = matching(network, pattern)
            except UsageError:
                tensors = {}
            problems += _tensor_differences(names[0], first_tensors, name, tensors)
    if problems:
        problems = list(dict.fromkeys(problems))
        lines = problems[:_MAX_PROBLEMS_SHOWN]
        if len(problems) > len(lines):
            lines.append(f"and {len(problems) - len(lines)} more")
        raise UsageError("cannot merge, and nothing was changed:", *lines)
    return plan


class MultiMerger(Merger):
    """Applies several mergers, each to its own entries, or to those given as `{patterns: merger}`."""

    def __init__(self, *mergers: Merger | Mapping[str | tuple[str, ...], Merger]) -> None:
        self._parts = mergers

    def add_entry(self, pattern: str) -> Self:
        raise UsageError("a MultiMerger has no entries of its own; add them to the mergers inside it")

    def rules(self) -> list[tuple[str, Merger]]:
        rules = []
        for part in self._parts:
            if isinstance(part, Merger):
                rules += part.rules()
            else:
                for patterns, merger in part.items():
                    rules += [(pattern, merger) for pattern in as_patterns(patterns)]
        return rules
