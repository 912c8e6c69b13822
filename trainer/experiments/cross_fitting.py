"""Scores held-out rows fairly although the run chose its best epoch or its threshold on them.

The rows are cut into two halves. Each choice is also made on one half alone, and the other half is scored with it.
The run's own model is not affected: it keeps the choices that were made on all the rows.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer import keys
from trainer.data.batching.batch import Batch
from trainer.data.batching.datasets import ArrayData, Data, IndexedData
from trainer.data.splitting.splits import assign_halves
from trainer.distributed.workers import Workers
from trainer.hooks.export import cpu_copy
from trainer.hooks.stopping import EarlyStop
from trainer.hooks.threshold import Threshold
from trainer.hooks.validation import Validation, validation_hook_name
from trainer.registry.tree import Registry
from trainer.scorers import ScorerCollection
from trainer.scorers.scorer import RunThreshold
from trainer.storage.experiments import HALVES
from trainer.storage.headers import metadata_of
from trainer.storage.tensors import read_tensors, write_tensors

_BOTH = (0, 1)


class _HalfOfData(Data):
    """One half of a data set: the rows at `positions` or, for a stream, every other batch."""

    def __init__(self, whole: Data, number: int, positions: Tensor | None) -> None:
        self._whole = whole
        self._number = number
        self._positions = positions
        self.spec = whole.spec

    def batches(self, size: int, workers: Workers | None = None) -> Iterator[Batch]:
        if isinstance(self._whole, IndexedData) and self._positions is not None:
            return self._whole.load(self._positions.split(self._whole.batch_size or size), 0)
        return (batch for index, batch in enumerate(self._whole.batches(size)) if index % 2 == self._number)


@contextmanager
def _temporary_weights(network: nn.Module, weights: Mapping[str, Any] | None) -> Iterator[None]:
    """Loads `weights`, if there are any, into the network until the block ends."""
    if not weights:
        yield
        return
    original = cpu_copy(network.state_dict())
    network.load_state_dict(weights)
    try:
        yield
    finally:
        network.load_state_dict(original)


def validation_for_key(registry: Registry, key: str) -> Validation | None:
    """Returns the validation run that publishes `key`, if there is one."""
    top, run, *_ = [*key.split("."), ""]
    found = registry.get(f"hooks.{validation_hook_name(run)}") if top == "scores" and run else None
    return found if isinstance(found, Validation) else None


class CrossFit:
    """Follows a run's choices on the data set `name`. Make it before `fit`, and ask it for scores afterwards."""

    def __init__(self, registry: Registry, name: str) -> None:
        self._registry = registry
        self._data: Data = registry[f"data.{name}.self"]
        self._halves: dict[int, Data] = {}
        hooks = [hook for hook in registry["hooks"].values() if hook.enabled]
        self._validations = [hook for hook in hooks if isinstance(hook, Validation) and hook.data == name]
        self._threshold = next((hook for hook in hooks if isinstance(hook, Threshold) and hook.on == name), None)
        self._stopper: EarlyStop | None = None
        self._loaded_weights: list[Mapping[str, Any]] | None = None
        self._thresholds: dict[int, float] = {}
        for hook in hooks:
            if isinstance(hook, EarlyStop) and hook.restores_best:
                validation = validation_for_key(registry, hook.key)
                if validation in self._validations and validation:
                    self._track_best_weights(hook, validation)

    @property
    def has_choices(self) -> bool:
        """True if the run chose its best epoch or its threshold on this set, which biases its own scores."""
        return bool(self._threshold or any(self._best_weights()))

    def positions(self, half: int) -> Tensor | None:
        """Returns the positions of one half's rows within the set, or None for a stream."""
        if not isinstance(self._data, IndexedData):
            return None
        halves = assign_halves(self._data.size, None, None) if self._data.halves is None else self._data.halves
        if halves.min() == halves.max():  # The set is one group, or one moment.
            halves = torch.arange(len(halves)) % 2
        return (halves == half).nonzero().flatten()

    def _half(self, number: int) -> Data:
        if number not in self._halves:
            data = self._data
            positions = self.positions(number)
            half: Data = _HalfOfData(data, number, positions)
            # On the CPU the rows are copied, since the native engine can evaluate only `ArrayData`.
            if isinstance(data, ArrayData) and data.device.type == "cpu" and positions is not None and len(positions):
                batch = data.take(positions)
                half = ArrayData(batch.inputs, batch.targets)
                half.spec = data.spec
                half.device = data.device
            self._halves[number] = half
        return self._halves[number]

    def _evaluate(self, validation: Validation | None, half: int, weights: Mapping[str, Any] | None) -> Iterator[Any]:
        """Yields the evaluated batches of one half, with `weights` in the network meanwhile."""
        network = self._registry[validation.network if validation else "network.self"]
        if isinstance(self._data, IndexedData) and self._data.size <= half:
            return
        with _temporary_weights(network, weights):
            size = validation.batch_size if validation else None
            with closing(self._registry[keys.EVALUATE](network, self._half(half), None, size)) as batches:
                yield from batches

    def _track_best_weights(self, hook: EarlyStop, validation: Validation) -> None:
        """Has the early stopper also keep the weights that were best on each half."""
        name = hook.key.split(".", 2)[-1]
        scorers = validation.scorers.only(each for each in validation.scorers if name.startswith(each))
        if validation.background:
            scorers = copy.deepcopy(scorers)

        def score_halves(weights: Mapping[str, Any] | None) -> list[float]:
            values = []
            for half in _BOTH:
                batches = self._evaluate(validation, half, weights)
                values.append(float(_compute_scores(scorers, batches).get(name, math.nan)))
            return values

        hook.follow_halves(score_halves)
        self._stopper = hook

    def _best_weights(self) -> list[Mapping[str, Any] | None]:
        """Returns the weights that were best on each half, where those are known."""
        known = self._loaded_weights or (self._stopper.best_of_halves() if self._stopper else [])
        return [*known] if known else [None, None]

    def threshold(self, half: int) -> float | None:
        """Returns the threshold to score one half with, which is the best on the other."""
        if self._threshold is None:
            return self._registry["run.threshold"]  # type: ignore[no-any-return]
        if half not in self._thresholds:
            self._thresholds[half] = self._threshold.best_for(
                self._evaluate(None, 1 - half, self._best_weights()[1 - half])
            )
        return self._thresholds[half]

    def batches(self, half: int, validation: Validation | None = None) -> Iterator[Any]:
        """Evaluates one half with the weights that were best on the other."""
        is_restored = validation is None or validation.network == "network.self"
        return self._evaluate(validation, half, self._best_weights()[1 - half] if is_restored else None)

    def scores(self, halves: Iterable[int] = _BOTH) -> dict[str, Any]:
        """Returns the scores of the set's validation runs, by registry key, over both halves or one."""
        thresholds = {half: self.threshold(half) for half in halves}

        def batches(validation: Validation) -> Iterator[Any]:
            for half, threshold in thresholds.items():
                for scorer in (validation.scorers[name] for name in validation.scorers):
                    if threshold is not None and isinstance(scorer.threshold, RunThreshold):
                        scorer.threshold = RunThreshold(threshold)
                yield from self.batches(half, validation)

        return {
            f"scores.{validation.run}.{key}": value
            for validation in self._validations
            if validation.network in self._registry
            for key, value in _compute_scores(validation.scorers, batches(validation)).items()
        }

    def save(self, folder: Path) -> None:
        """Saves the best weights of both halves, so that `trainer score` can give the same scores."""
        tensors: dict[str, Tensor] = {}
        for half, weights in enumerate(self._best_weights()):
            tensors |= {f"{half}.{name}": value for name, value in (weights or {}).items() if isinstance(value, Tensor)}
        if tensors:
            write_tensors(folder / HALVES, tensors, {"step": str(self._registry["run.step"])})

    def load(self, folder: Path, step: int) -> None:
        """Loads the weights that `save` wrote, if they belong to the model of that step."""
        if (folder / HALVES).exists() and metadata_of(folder / HALVES).get("step") == str(step):
            saved = read_tensors(folder / HALVES)
            current = cpu_copy(self._registry["network.self"].state_dict())
            self._loaded_weights = [
                {name: saved.get(f"{half}.{name}", value) for name, value in current.items()} for half in _BOTH
            ]


def _compute_scores(scorers: ScorerCollection, batches: Iterator[Any]) -> dict[str, Any]:
    """Scores the batches. It returns no scores if there are none, as in one half of a single-batch stream."""
    count = 0

    def counting() -> Iterator[Any]:
        nonlocal count
        for batch in batches:
            count += 1
            yield batch

    with closing(batches):  # type: ignore[type-var]
        scorers.score(counting())
    return scorers.compute() if count else {}
