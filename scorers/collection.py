"""Several scorers that see the same batches."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from torch import Tensor

from trainer.core.containers import find_nested
from trainer.core.errors import UsageError, error_context
from trainer.core.names import check_name, snake_case
from trainer.networks.forward_calls import LogitsFallback
from trainer.scorers.regression import RegressionScorer
from trainer.scorers.scorer import RunThreshold, Scorer, SummingScorer
from trainer.scorers.torchmetrics_adapter import as_scorer


def named_scores(name: str, result: Any) -> Iterator[tuple[str, Any]]:
    """Yields the names and values to publish for a scorer's result, which may be a mapping."""
    parts = result if isinstance(result, Mapping) else {"": result}
    for part, value in parts.items():
        key = name if part == "" else f"{name}_{snake_case(str(part))}"
        yield key, value


def _is_one_channel(batch: Any) -> bool:
    """Returns whether the outputs are pictures that lack their channel axis, such as masks or depth maps.

    They look like sequences with a column for each label. Only the inputs, which are pictures of that size, tell.
    """
    outputs = batch.outputs
    if batch.link in ("softmax", "exp") or not (isinstance(outputs, Tensor) and isinstance(batch.targets, Tensor)):
        return False
    if outputs.ndim < 3 or outputs.shape != batch.targets.shape:
        return False
    return any(each.shape[:1] + each.shape[2:] == outputs.shape for each in find_nested(batch.inputs, Tensor))


class ScorerCollection:
    """Holds named scorers that share the batches of `run.evaluate`. It also averages the loss and its parts."""

    def __init__(self) -> None:
        self._scorers: dict[str, Scorer] = {}
        self._output_adapters: dict[str, LogitsFallback] = {}
        self._sums: dict[str, tuple[Any, Any]] = {}  # (total, weight) for the loss and for each of its parts
        self._summands: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[str]:
        return iter(self._scorers)

    def __getitem__(self, name: str) -> Scorer:
        return self._scorers[name]

    def add(self, scorer: Any, name: str | None = None) -> str:
        """Adds a `Scorer` or a torchmetrics metric, and returns its name."""
        name = check_name(name or snake_case(type(scorer).__name__), "a scorer")
        if name in self._scorers or name == "loss":
            raise UsageError(f"the name {name} is taken; give this scorer another name")
        self._scorers[name] = as_scorer(scorer)
        return name

    def only(self, names: Iterable[str]) -> "ScorerCollection":
        """Returns a collection that shares the named scorers with this one."""
        chosen = ScorerCollection()
        chosen._scorers = {name: self._scorers[name] for name in names}
        chosen._output_adapters = self._output_adapters
        return chosen

    def score(self, batches: Iterable[Any], threshold: float | None = None) -> None:
        """Resets the scorers, and shows them each batch."""
        self._sums = {"loss": (0.0, 0.0)}
        for scorer in self._scorers.values():
            if isinstance(scorer.threshold, RunThreshold):
                scorer.threshold = Scorer.threshold if threshold is None else RunThreshold(threshold)
            scorer.reset()
        for batch in batches:
            self._add({"loss": (batch.loss, batch.weight)} | batch.parts)
            self._summands = batch.summands
            self._update_scorers(batch)
        self._sums = {name: (float(total), float(weight)) for name, (total, weight) in self._sums.items()}

    def _update_scorers(self, batch: Any) -> None:
        predictions = {}  # by class axis, so that the link is applied once for all the scorers
        for name, scorer in self._scorers.items():
            if batch.outputs is None:
                raise UsageError(f"scorer {name} needs outputs; return (loss, outputs) from the batch loss")
            axis = batch.class_axis if scorer.class_axis is None else scorer.class_axis
            scorer.class_axis = axis
            if not scorer.raw and axis not in predictions:
                predictions[axis] = batch.predictions(axis)
            for setting in ("link", "ignore_index"):
                if getattr(scorer, setting) == getattr(Scorer, setting):  # The scorer has not set its own.
                    vars(scorer)[setting] = getattr(batch, setting)
            scorer.sample_weights = getattr(batch, "sample_weights", None)
            with error_context(f"scorer {name}"):
                if scorer.raw:
                    self._update_with_raw_outputs(name, batch)
                elif isinstance(scorer, SummingScorer | RegressionScorer) and axis == -1 and _is_one_channel(batch):
                    scorer.update(predictions[axis].unsqueeze(-1), batch.targets.unsqueeze(-1))
                else:
                    scorer.update(predictions[axis], batch.targets)

    def _update_with_raw_outputs(self, name: str, batch: Any) -> None:
        adapter = self._output_adapters.setdefault(name, LogitsFallback())
        adapter(lambda outputs: self._scorers[name].update(outputs, batch.targets), batch.whole)

    def _add(self, sums: Mapping[str, tuple[Any, Any]]) -> None:
        for name, (total, weight) in sums.items():
            old_total, old_weight = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = (old_total + total, old_weight + weight)

    def merge(self, other: Self) -> None:
        """Adds what another worker's collection has accumulated."""
        self._add(other._sums)
        self._summands = self._summands or other._summands
        for name, scorer in self._scorers.items():
            scorer.merge(other[name])

    def compute(self) -> dict[str, Any]:
        """Returns the loss, its parts and every score, by the names under which they are published."""
        results: dict[str, Any] = {"loss": math.nan}
        results |= {name: total / weight if weight else math.nan for name, (total, weight) in self._sums.items()}
        if self._summands:
            results["loss"] = sum(results[name] for name in self._summands)
        for name, scorer in self._scorers.items():
            with error_context(f"scorer {name}"):
                result = scorer.compute()
            for key, value in named_scores(name, result):
                if key in results:
                    raise UsageError(f"two scorers, or one and the loss, publish {key}; rename one")
                results[key] = value.tolist() if hasattr(value, "tolist") else value
        return results
