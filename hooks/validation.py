"""A validation run: one forward pass over a data set, shared by its scorers."""

import itertools
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.arguments import Count, checked
from trainer.errors import UsageError, at
from trainer.hooks.signals import is_signalled
from trainer.names import snake_case
from trainer.randomness import draws_in_background
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook
from trainer.scheduling.intervals import intervals
from trainer.scheduling.roster import check_name
from trainer.scorers import Scorer
from trainer.scorers.adapter import as_scorer


@dataclass
class _Attached:
    scorer: Scorer
    every: tuple[str, ...]  # empty: whenever the run's own schedule is due


def _texts(every: Any) -> tuple[str, ...]:
    return tuple(interval.text for interval in intervals(every))


def hook_name(run: str) -> str:
    """Not the run's own name, which the hook that makes its network may well have."""
    return f"score_{run}"


class Validation(Hook):
    """Publishes `scores.<run>.loss` and each scorer's result, for the `network` at that key.

    At the end it scores once more if the weights have changed since, so the summary is the model's.
    """

    always = ("stop", "finish")
    scope = "together"

    @checked
    def __init__(self, run: str, data: str, network: str = "network.self", batch_size: Count | None = None) -> None:
        self._run, self._data, self._network, self.batch_size = run, data, network, batch_size
        self.scorers: dict[str, _Attached] = {}
        self._scored: dict[str, float] = {}  # for each scorer, a fingerprint of the weights it saw
        self._schedule: tuple[Any, tuple[str, ...]] | None = None  # the user's, and with the scorers'

    @property
    def network(self) -> str:
        return self._network

    def add(self, scorer: Any, name: str | None = None, every: Any = None) -> None:
        name = check_name(name or snake_case(type(scorer).__name__), "a scorer")
        if name in self.scorers or name == "loss":
            raise UsageError(f"scores.{self._run}.{name} is taken; give this scorer another name")
        self.scorers[name] = _Attached(as_scorer(scorer), _texts(every))

    def _own_every(self) -> Any:
        return self._schedule[0] if self._schedule and self._schedule[1] == self.every else self.every

    def setup(self, registry: Registry) -> None:
        own, asked = self._own_every(), [each.every for each in self.scorers.values()]
        if own is not None or any(asked):
            usual = _texts(own) or (() if all(asked) else ("1 epoch",))
            self._schedule = (own, tuple(dict.fromkeys(itertools.chain(usual, *asked))))
            self.scheduled(every=self._schedule[1])
        self.reads = (self._network, f"data.{self._data}.self", "run.evaluate")
        if registry["run.workers"].count > 1 and not self.background:
            for name, each in self.scorers.items():
                if type(each.scorer).merge is Scorer.merge:
                    raise UsageError(f"scorer {name} needs a merge(other) method to run on several workers")
        # One batch shows which keys the scorers publish. A network that a hook makes may come later.
        network = registry.get(self._network, registry["network.self"])
        batches = registry["run.evaluate"](
            network, registry[f"data.{self._data}.self"], None, registry["run.batch_size"]
        )
        with closing(batches), warnings.catch_warnings(action="ignore"):
            sums = self._update(self.scorers, itertools.islice(batches, 1))
            self.writes = tuple(self._results(self.scorers, sums))
        if self.background and draws_in_background(lambda: next(registry[self.reads[1]].batches(1))):
            raise UsageError("its data draws random numbers, which would change training; set background = false")

    def invoke(self, registry: Registry) -> None:
        due, own = registry["run.due"], _texts(self._own_every() or "1 epoch")
        if registry["run.phase"] == "update":
            is_usual = not self._schedule or any(cause in own for cause in due) or self.every != self._schedule[1]
            self.score(
                registry, [n for n, s in self.scorers.items() if set(s.every) & set(due) or (is_usual and not s.every)]
            )
        elif not is_signalled(registry):
            now = _fingerprint(registry[self._network])
            stale = [name for name in ("loss", *self.scorers) if self._scored.get(name) != now]
            if stale := registry["run.workers"].broadcast(stale):
                self.score(registry, [name for name in stale if name != "loss"])

    def score(self, registry: Registry, names: Iterable[str] | None = None) -> None:
        """Runs the named scorers, or all."""
        chosen = {name: self.scorers[name] for name in (self.scorers if names is None else names)}
        network, workers = registry[self._network], registry["run.workers"]
        batches = registry["run.evaluate"](network, registry[f"data.{self._data}.self"], workers, self.batch_size)
        with closing(batches):
            sums = self._update(chosen, batches)
        if workers.count > 1:
            (sums, chosen), *others = workers.gather((sums, chosen))
            for more, theirs in others:
                sums = [a + b for a, b in zip(sums, more, strict=True)]
                for name, each in chosen.items():
                    each.scorer.merge(theirs[name].scorer)
        for path, value in self._results(chosen, sums).items():
            registry[path] = value
        self._scored |= dict.fromkeys(("loss", *chosen), _fingerprint(network))

    def _update(self, chosen: Mapping[str, _Attached], batches: Iterable[Any]) -> list[float]:
        loss = weight = 0.0
        for each in chosen.values():
            each.scorer.reset()
        for batch in batches:
            loss, weight, predictions = loss + batch.loss, weight + batch.weight, {}
            for name, scorer in ((name, each.scorer) for name, each in chosen.items()):
                if batch.outputs is None:
                    raise UsageError(f"scorer {name} needs outputs; return (loss, outputs) from the batch loss")
                axis = scorer.class_axis = batch.class_axis if scorer.class_axis is None else scorer.class_axis
                if not scorer.raw and axis not in predictions:
                    predictions[axis] = batch.predictions(axis)
                with at(f"scorer {name}"):
                    scorer.update(batch.outputs if scorer.raw else predictions[axis], batch.targets)
        return [float(loss), float(weight)]

    def _results(self, chosen: Mapping[str, _Attached], sums: list[float]) -> dict[str, Any]:
        results: dict[str, Any] = {"loss": sums[0] / sums[1] if sums[1] else float("nan")}
        for name, each in chosen.items():
            result = each.scorer.compute()
            for part, value in result.items() if isinstance(result, Mapping) else [("", result)]:
                key = f"{name}_{snake_case(str(part))}" if part != "" else name
                if key in results:
                    raise UsageError(f"two scorers publish scores.{self._run}.{key}; rename one")
                results[key] = value.tolist() if hasattr(value, "tolist") else value
        return {f"scores.{self._run}.{key}": value for key, value in results.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"scored": self._scored}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scored = state["scored"]


def _fingerprint(network: nn.Module) -> float:
    tensors: list[Tensor] = [t.detach() for t in (*network.parameters(), *network.buffers()) if t.is_floating_point()]
    return float(sum(torch.sum(t, dtype=torch.float64).nan_to_num(0, 0, 0) for t in tensors))
