"""A validation run: one forward pass over a data set, shared by its scorers."""

import itertools
import warnings
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from pydantic import PositiveInt

from trainer import Hook, Registry, UsageError, checked, intervals, keys
from trainer.hooks.optimizer_modes import optimizers_with_modes
from trainer.hooks.signals import is_signalled
from trainer.scorers import Scorer, ScorerCollection

_LOSS_SETTINGS = ("{loss,losses}.**<setting>", "run.threshold")


def _interval_texts(every: Any) -> tuple[str, ...]:
    return tuple(interval.text for interval in intervals(every))


def _loss_state(registry: Registry) -> dict[str, Any]:
    """Returns what a score depends on besides the weights. A background hook is not given the attributes."""
    return registry.plain(_LOSS_SETTINGS) | {"attributes": registry.get("run._state_in_passes", lambda: None)()}


def validation_hook_name(run: str) -> str:
    """Returns the name of a validation run's hook, which must not clash with the hook that makes its network."""
    return f"score_{run}"


class Validation(Hook):
    """Publishes `scores.<run>.loss` and each scorer's result, for the `network` at that key.

    At the end it scores once more if the weights or the loss have changed since, so the summary is the model's.
    """

    state_id = "Validation"
    always = ("stop", "finish")
    scope = "together"

    @checked
    def __init__(
        self, run: str, data: str, network: str = "network.self", batch_size: PositiveInt | None = None
    ) -> None:
        self._run = run
        self._data = data
        self._network = network
        self.batch_size = batch_size
        self._scorers = ScorerCollection()
        self._scorer_intervals: dict[
            str, tuple[str, ...]
        ] = {}  # for each scorer; empty if it follows the hook's own schedule
        self._scored_fingerprints: dict[str, int] = {}  # for each scorer, a fingerprint of the weights it saw
        # The loss's state at the last scoring. It is None while some scores come from a checkpoint, whose loss and
        # scorers may have differed.
        self._scored_loss_state: dict[str, Any] | None = {}
        self._switched: list[Any] = []  # the optimizers whose `eval` moves the network to the weights to score
        self._diagnostics: keys.ModelDiagnostics | None = None
        self._schedule: tuple[Any, tuple[str, ...]] | None = None  # `every` as given, and with the scorers' intervals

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
        """True if nothing here looks at the weights themselves, as a scorer of the user's own might."""
        kinds = (type(self._scorers[name]) for name in self._scorers)
        return self._network == "network.self" and all(kind.__module__.startswith("trainer.") for kind in kinds)

    def add(self, scorer: Any, name: str | None = None, every: Any = None) -> str:
        texts = _interval_texts(every)
        name = self._scorers.add(scorer, name)
        self._scorer_intervals[name] = texts
        return name

    def remove(self, name: str) -> None:
        del self._scorer_intervals[name]
        self._scorers = self._scorers.only(self._scorer_intervals)
        self._scored_fingerprints.pop(name, None)

    def take_scorers(self, other: "Validation") -> None:
        self._scorers = other._scorers
        self._scorer_intervals = other._scorer_intervals

    def _user_every(self) -> Any:
        """Returns `every` as the user gave it, without the intervals that were added for the scorers."""
        if self._schedule:
            given, extended = self._schedule
            if extended == self.every:
                return given
        return self.every

    def _extend_schedule(self) -> None:
        """Adds the scorers' own intervals to `every`."""
        given = self._user_every()
        of_scorers = self._scorer_intervals.values()
        if given is None and not any(of_scorers):
            return
        default = () if all(of_scorers) else ("1 epoch",)
        extended = tuple(dict.fromkeys(itertools.chain(_interval_texts(given) or default, *of_scorers)))
        self._schedule = (given, extended)
        self.scheduled(every=extended)

    def setup(self, registry: Registry) -> None:
        data = registry[keys.data(self._data)]
        self._extend_schedule()
        # Only a run with a folder has a page to show them on.
        self._diagnostics = registry[keys.DIAGNOSTICS] if registry[keys.FILES] else None
        self.reads = (self._network, f"data.{self._data}.self", "run.evaluate", "run._fingerprint")
        if registry[keys.WORKERS].count > 1 and not self.background:
            for name in self._scorers:
                if type(self._scorers[name]).merge is Scorer.merge:
                    raise UsageError(f"scorer {name} needs a merge(other) method to run on several workers")
        # One batch shows which keys the scorers publish. A network that a hook makes may come later.
        network = registry.get(self._network, registry[keys.NETWORK])
        batches = registry[keys.EVALUATE](network, data, None, registry[keys.BATCH_SIZE])
        with closing(batches), warnings.catch_warnings(action="ignore"):
            self._scorers.score(itertools.islice(batches, 1))
            self.writes = tuple(f"scores.{self._run}.{key}" for key in self._scorers.compute())
        self._switched = optimizers_with_modes(registry) if self._network == "network.self" else []
        if self.background and self._switched:
            raise UsageError("the optimizer's eval() must give it the weights to score; set background = false")
        if self.background and data.is_random():
            raise UsageError("its data draws random numbers, which would change training; set background = false")

    def invoke(self, registry: Registry) -> None:
        if registry[keys.PHASE] == "update":
            self.score(registry, self._due_scorers(registry[keys.DUE]))
        elif not is_signalled(registry):
            stale = registry[keys.WORKERS].broadcast(self._stale_scores(registry))
            if stale:
                self.score(registry, [name for name in stale if name != "loss"])

    def _due_scorers(self, due: tuple[str, ...]) -> list[str]:
        own = _interval_texts(self._user_every() or "1 epoch")
        is_extended = self._schedule is not None and self.every == self._schedule[1]
        is_own_due = not is_extended or any(cause in own for cause in due)
        return [
            name
            for name, every in self._scorer_intervals.items()
            if set(every) & set(due) or (is_own_due and not every)
        ]

    def _stale_scores(self, registry: Registry) -> list[str]:
        """Returns the names of the scores that do not describe the present weights and loss."""
        fingerprint = registry[keys.FINGERPRINT](registry[self._network])
        names = ["loss", *self._scorers]
        if registry[keys.PHASE] == "finish" and self._scored_loss_state != _loss_state(registry):
            return names
        return [name for name in names if self._scored_fingerprints.get(name) != fingerprint]

    def score(self, registry: Registry, names: Iterable[str] | None = None) -> None:
        """Runs the named scorers, or all, and publishes their results."""
        for optimizer in self._switched:
            optimizer.eval()
        chosen = self._scorers.only(self._scorers if names is None else names)
        network = registry[self._network]
        workers = registry[keys.WORKERS]
        threshold = registry[keys.THRESHOLD]
        data = registry[keys.data(self._data)]
        sample = self._diagnostics.new_sample() if self._diagnostics else None
        with closing(registry[keys.EVALUATE](network, data, workers, self.batch_size)) as batches:
            chosen.score(sample.record(batches) if sample else batches, threshold)
        by_worker = workers.gather((chosen, sample))
        merged, *others = [scorers for scorers, _ in by_worker]
        for other in others:
            merged.merge(other)
        if self._diagnostics:
            samples = [each for _, each in by_worker]
            self._diagnostics.record_pass(
                self._run, samples, self._scorers, data.labels, registry[keys.STEP], threshold
            )
        for key, value in merged.compute().items():
            registry[f"scores.{self._run}.{key}"] = value
        self._scored_fingerprints |= dict.fromkeys(("loss", *merged), registry[keys.FINGERPRINT](network))
        if self._scored_loss_state is not None or len(list(merged)) == len(list(self._scorers)):
            self._scored_loss_state = _loss_state(registry)

    def state_dict(self) -> dict[str, Any]:
        return {"scored": self._scored_fingerprints}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scored_fingerprints = state["scored"]
        self._scored_loss_state = None


def scored_network(registry: Registry, key: str) -> Any:
    """Returns the network that the validation run behind `key` scores. A part stands for the run's whole network."""
    top, run, *_ = [*key.split("."), ""]
    validation = registry.get(f"hooks.{validation_hook_name(run)}") if top == "scores" else None
    scored = registry[getattr(validation, "network", "network.self")]
    whole = registry[keys.NETWORK]
    return whole if any(scored is each for each in whole.modules()) else scored
