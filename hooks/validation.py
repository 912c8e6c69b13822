"""A validation run: one forward pass over a data set, shared by its scorers."""

import itertools
import warnings
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from pydantic import PositiveInt

from trainer import Hook, Registry, UsageError, checked, intervals
from trainer.hooks.signals import is_signalled
from trainer.scorers import Scorer, ScorerCollection

_LOSS_SETTINGS = ("{loss,losses}.**<setting>", "run.threshold")


def _texts(every: Any) -> tuple[str, ...]:
    return tuple(interval.text for interval in intervals(every))


def hook_name(run: str) -> str:
    """Not the run's own name, which the hook that makes its network may well have."""
    return f"score_{run}"


class Validation(Hook):
    """Publishes `scores.<run>.loss` and each scorer's result, for the `network` at that key.

    At the end it scores once more if the weights have changed since, so the summary is the model's.
    """

    state_id = "Validation"
    always = ("stop", "finish")
    scope = "together"

    @checked
    def __init__(
        self, run: str, data: str, network: str = "network.self", batch_size: PositiveInt | None = None
    ) -> None:
        self._run, self._data, self._network, self.batch_size = run, data, network, batch_size
        self._scorers = ScorerCollection()
        self._every: dict[str, tuple[str, ...]] = {}  # of each scorer; empty: whenever the run's own schedule is due
        self._scored: dict[str, int] = {}  # for each scorer, a fingerprint of the weights it saw
        # The loss's settings then. None while some scores are a checkpoint's, whose loss and scorers may have differed.
        self._scored_with: dict[str, Any] | None = {}
        self._diagnostics: Any = None  # only a run with a folder has a page to show them on
        self._schedule: tuple[Any, tuple[str, ...]] | None = None  # the user's, and with the scorers'

    @property
    def run(self) -> str:
        return self._run

    @property
    def network(self) -> str:
        return self._network

    @property
    def data(self) -> str:
        return self._data

    @property
    def scorers(self) -> ScorerCollection:
        return self._scorers

    @property
    def only_evaluates(self) -> bool:
        """Whether nothing here looks at the weights themselves, as a scorer of the user's own might."""
        kinds = (type(self._scorers[name]) for name in self._scorers)
        return self._network == "network.self" and all(kind.__module__.startswith("trainer.") for kind in kinds)

    def add(self, scorer: Any, name: str | None = None, every: Any = None) -> str:
        texts = _texts(every)
        self._every[name := self._scorers.add(scorer, name)] = texts
        return name

    def remove(self, name: str) -> None:
        del self._every[name]
        self._scorers = self._scorers.only(self._every)
        self._scored.pop(name, None)

    def take_scorers(self, other: "Validation") -> None:
        self._scorers, self._every = other._scorers, other._every

    def _own_every(self) -> Any:
        return self._schedule[0] if self._schedule and self._schedule[1] == self.every else self.every

    def setup(self, registry: Registry) -> None:
        own, asked, data = self._own_every(), self._every.values(), registry[f"data.{self._data}.self"]
        if own is not None or any(asked):
            usual = _texts(own) or (() if all(asked) else ("1 epoch",))
            self._schedule = (own, tuple(dict.fromkeys(itertools.chain(usual, *asked))))
            self.scheduled(every=self._schedule[1])
        self._diagnostics = registry["run.files"] and registry["run.diagnostics"]
        self.reads = (self._network, f"data.{self._data}.self", "run.evaluate", "run.fingerprint")
        if registry["run.workers"].count > 1 and not self.background:
            for name in self._scorers:
                if type(self._scorers[name]).merge is Scorer.merge:
                    raise UsageError(f"scorer {name} needs a merge(other) method to run on several workers")
        # One batch shows which keys the scorers publish. A network that a hook makes may come later.
        network = registry.get(self._network, registry["network.self"])
        batches = registry["run.evaluate"](network, data, None, registry["run.batch_size"])
        with closing(batches), warnings.catch_warnings(action="ignore"):
            self._scorers.score(itertools.islice(batches, 1))
            self.writes = tuple(f"scores.{self._run}.{key}" for key in self._scorers.compute())
        if self.background and data.is_random():
            raise UsageError("its data draws random numbers, which would change training; set background = false")

    def invoke(self, registry: Registry) -> None:
        due, own = registry["run.due"], _texts(self._own_every() or "1 epoch")
        if registry["run.phase"] == "update":
            is_usual = not self._schedule or any(cause in own for cause in due) or self.every != self._schedule[1]
            names = [name for name, every in self._every.items() if set(every) & set(due) or (is_usual and not every)]
            self.score(registry, names)
        elif not is_signalled(registry):
            now = registry["run.fingerprint"](registry[self._network])
            current = (now, now % 2**32)  # An older checkpoint has only the low 32 bits of a fingerprint.
            stale = [name for name in ("loss", *self._scorers) if self._scored.get(name) not in current]
            if registry["run.phase"] == "finish" and self._scored_with != registry.plain(_LOSS_SETTINGS):
                stale = ["loss", *self._scorers]
            if stale := registry["run.workers"].broadcast(stale):
                self.score(registry, [name for name in stale if name != "loss"])

    def score(self, registry: Registry, names: Iterable[str] | None = None) -> None:
        """Runs the named scorers, or all."""
        chosen = self._scorers.only(self._scorers if names is None else names)
        network, workers, cut = registry[self._network], registry["run.workers"], registry["run.threshold"]
        data, kept = registry[f"data.{self._data}.self"], self._diagnostics and self._diagnostics.new_sample()
        with closing(batches := registry["run.evaluate"](network, data, workers, self.batch_size)):
            chosen.score(kept.watching(batches) if kept else batches, cut)
        parts = workers.gather((chosen, kept))
        for other, _ in parts[1:]:
            parts[0][0].merge(other)
        if kept:
            samples = [each for _, each in parts]
            self._diagnostics.note(self._run, samples, self._scorers, data.labels, registry["run.step"], cut)
        chosen = parts[0][0]
        for key, value in chosen.compute().items():
            registry[f"scores.{self._run}.{key}"] = value
        self._scored |= dict.fromkeys(("loss", *chosen), registry["run.fingerprint"](network))
        if self._scored_with is not None or len(list(chosen)) == len(list(self._scorers)):
            self._scored_with = registry.plain(_LOSS_SETTINGS)

    def state_dict(self) -> dict[str, Any]:
        return {"scored": self._scored}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scored, self._scored_with = state["scored"], None


def scored_network(registry: Registry, key: str) -> Any:
    """The network that the validation run behind `key` scores."""
    top, run, *_ = [*key.split("."), ""]
    validation = registry.get(f"hooks.{hook_name(run)}") if top == "scores" else None
    return registry[getattr(validation, "network", "network.self")]
