"""The class that users subclass, and the pairing of tensors that every merger shares."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.mergers.averaging import is_blendable, widened
from trainer.mergers.mismatches import check_modules
from trainer.registry.patterns import as_patterns
from trainer.registry.tensors import as_registry, log_coverage, tensors_matching
from trainer.registry.tree import Registry

Network = nn.Module | Registry


class Merger:
    """Merges the tensors that its entries match into the first network. Override `combine`.

    >>> from trainer.mergers import WeightedMerger
    >>> a, b = Registry({"w": torch.ones(1)}), Registry({"w": torch.full((1,), 9.0)})
    >>> WeightedMerger(3, 8).add_entry("w").merge(a, b)
    ['w']
    >>> a["w"], b["w"]
    (tensor([6.8182]), tensor([9.]))
    """

    path = ""  # of the tensors that `combine` is being called for
    base: Network | None = None
    needs_base = False  # if so, `combine` gets the base's tensor before the networks'
    # What lets `merge_files` keep little in memory:
    is_elementwise = False  # `combine` may be given the same slice of each tensor
    reads_in_turn = False  # `combine` may be given a sequence that loads a tensor when it is indexed

    _entries: tuple[str, ...] = ()
    _is_emptied = False  # whether its last entry was removed, as opposed to none having been added

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor from each network's, which are at least float32 and must not be changed."""
        raise NotImplementedError

    def problems(self, count: int) -> list[str]:
        """What stands against merging `count` networks."""
        return []

    def shares(self, count: int) -> Sequence[float] | None:
        """Each network's weight, if `combine` is a weighted mean."""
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
        """Each pattern with the merger that serves it. Where they overlap, the last one wins."""
        return [(pattern, self) for pattern in self._entries]

    def _bases(self) -> dict["Merger", Registry]:
        return {each: as_registry(each.base) for _, each in self.rules() if each.needs_base and each.base is not None}

    def plan(self, *networks: Network, allow_mismatch: bool = False) -> dict[str, "Merger"]:
        """The merger for each tensor that `merge` would change. It refuses what `merge` would, and changes nothing."""
        registries = list(map(as_registry, networks))
        found = planned(self.rules(), registries, self._bases())
        plan = {path: merger for path, merger in found.items() if is_blendable(registries[0][path].dtype)}
        if not allow_mismatch and isinstance(networks[0], nn.Module):
            bases = [merger.base for merger in self._bases()]
            check_modules(networks[0], networks[1:], bases, plan)
        return plan

    def merge(self, *networks: Network, allow_mismatch: bool = False) -> list[str]:
        """Changes only the first network, and only if all is well. Returns the paths merged.

        It refuses modules that compute different things, and the factors of LoRA adapters, unless `allow_mismatch`.
        """
        if self._is_emptied and not self.rules():
            logger.info("the merger has no entries left, so nothing was merged")
            return []
        registries, bases, merged = list(map(as_registry, networks)), self._bases(), {}
        with torch.no_grad():
            for path, merger in self.plan(*networks, allow_mismatch=allow_mismatch).items():
                sources, device = (
                    [bases[merger], *registries] if merger.needs_base else registries,
                    registries[0][path].device,
                )
                merged[path] = combined(merger, path, [widened(r[path].detach().to(device)) for r in sources])
            for path, tensor in merged.items():
                registries[0][path].copy_(tensor)
        log_coverage("the merge", len(merged), registries[0])
        return list(merged)


def combined(merger: Merger, path: str, tensors: Sequence[Tensor], shape: torch.Size | None = None) -> Tensor:
    merger.path = path
    result, shape = merger.combine(tensors), tensors[0].shape if shape is None else shape
    if not isinstance(result, Tensor) or result.shape != shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise UsageError(f"{type(merger).__name__}.combine gave {found} for {path}, which has shape {tuple(shape)}")
    return result


def planned(
    rules: Iterable[tuple[str, Merger]],
    networks: Sequence[Registry],
    bases: Mapping[Merger, Registry],
    matching: Callable[[Registry, str], Mapping[str, Tensor]] = tensors_matching,
    names: Sequence[str] = (),
) -> dict[str, Merger]:
    """The merger for each path, or one error that lists all that is wrong."""
    if len(networks) < 2:
        raise UsageError(f"a merge needs two networks or more, not {len(networks)}")
    if not (rules := list(rules)):
        raise UsageError('the merger has no entries; say what to merge, as with add_entry("layers.**")')
    names = names or [f"network {i + 1}" for i in range(len(networks))]
    plan, problems = dict[str, Merger](), list[str]()
    for pattern, merger in rules:
        problems += merger.problems(len(networks))
        others = list(zip(names[1:], networks[1:], strict=True))
        if merger.needs_base and merger not in bases:
            problems.append(f"{type(merger).__name__} needs the base that the networks were trained from (--base)")
        elif merger.needs_base:
            others.append(("the base", bases[merger]))
        try:
            own = matching(networks[0], pattern)
        except UsageError as error:
            problems.append(str(error))
            continue
        plan |= dict.fromkeys(own, merger)
        for name, network in others:
            try:
                theirs = matching(network, pattern)
            except UsageError:
                theirs = {}
            problems += [f"{name} has no {path}" for path in own if path not in theirs]
            problems += [f"{name} has {path}, which {names[0]} lacks" for path in theirs if path not in own]
            problems += [
                f"{path} has shape {tuple(tensor.shape)} in {names[0]} but {tuple(theirs[path].shape)} in {name}"
                for path, tensor in own.items()
                if path in theirs and theirs[path].shape != tensor.shape
            ]
    if problems := list(dict.fromkeys(problems)):
        more = [f"and {len(problems) - 50} more"] if len(problems) > 50 else []
        raise UsageError("cannot merge, and nothing was changed:", *problems[:50], *more)
    return plan


class MultiMerger(Merger):
    """Several mergers, each for its own entries, or given as `{patterns: merger}`."""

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
                rules += [(text, merger) for texts, merger in part.items() for text in as_patterns(texts)]
        return rules
