"""Hooks that end a run."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from trainer import BestValue, Hook, Registry, RunError, UsageError, checked, keys, usual_mode
from trainer.hooks.export import Export, cpu_copy
from trainer.hooks.validation import scored_network


class Stop(Hook):
    """Ends the run when its schedule or its `when` says so."""

    state_id = "Stop"
    writes = ("run.stop_reason",)

    def __init__(self, reason: str | None = None) -> None:
        self.reason = reason
        self._last_stop: tuple[int, str, str] | None = None  # the step, the condition, the reason

    def setup(self, registry: Registry) -> None:
        self._registry = registry
        self._stay_stopped()

    def teardown(self, registry: Registry) -> None:
        del self._registry

    def invoke(self, registry: Registry) -> None:
        if registry[keys.STOP_REASON] is None:
            cause = self.when if isinstance(self.when, str) else ", ".join(registry[keys.DUE])
            reason = self.reason or f"{self.name}: {cause}"
            registry[keys.STOP_REASON] = reason
            self._last_stop = (registry[keys.STEP], cause, reason)

    def state_dict(self) -> dict[str, Any]:
        return {"verdict": self._last_stop}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_stop = state["verdict"]
        self._stay_stopped()

    def _stay_stopped(self) -> None:
        """Stops again a run that has reached its score. One that a count or a clock stopped may go on."""
        if not (self.enabled and self._last_stop):
            return
        step, cause, reason = self._last_stop
        if step == self._registry[keys.STEP] and cause == self.when and "scores." in cause:
            self._registry[keys.STOP_REASON] = reason


class EarlyStop(Hook):
    """Ends the run after `patience` values of `key` that do not beat the best by `min_delta`.

    It publishes `shared.<name>.best` and `.best_step`. With `restore_best`, the weights that gave
    the best value are the run's model, whatever ends the run.
    """

    state_id = "EarlyStop"
    every = "write"
    always = ("resume",)

    @checked
    def __init__(
        self,
        key: str = "scores.validation.loss",
        patience: PositiveInt = 5,
        mode: Literal["min", "max"] | None = None,
        min_delta: NonNegativeFloat = 0.0,
        restore_best: bool = False,
    ) -> None:
        self._key = key
        mode = mode or usual_mode(key)
        if mode is None:
            raise UsageError(f'say whether {key} is best low or high: mode = "min" or "max"')
        self._restores = restore_best
        self._score_halves: Callable[[Mapping[str, Any] | None], list[float]] | None = None
        self.patience = patience
        self.min_delta = min_delta
        self._record = BestValue(mode)
        self._best_step = 0
        self._best_weights: dict[str, Any] | None = None
        self._halves: list[dict[str, Any]] = []  # the "best" value and its "weights", for each half
        self.requires = [Export(self, self._weights_to_export)] if restore_best else []

    @property
    def key(self) -> str:
        return self._key

    @property
    def restores_best(self) -> bool:
        return self._restores

    def follow_halves(self, score_halves: Callable[[Mapping[str, Any] | None], list[float]]) -> None:
        """Makes the hook also keep the weights that are best on each half of the scored rows.

        Folds use this to score each half with weights that it did not choose. `score_halves` returns the two values of
        the key, for the given weights or else for the live ones.
        """
        self._score_halves = score_halves

    def best_of_halves(self) -> list[Mapping[str, Any]]:
        """Returns the weights that were best on each half, or none if the halves were not followed."""
        return [half["weights"] for half in self._halves]

    def setup(self, registry: Registry) -> None:
        self.reads = (self._key, "network.self") if self._restores else (self._key,)
        self.writes = ("run.stop_reason", f"shared.{self.name}.best", f"shared.{self.name}.best_step")

    def invoke(self, registry: Registry) -> None:
        if "resume" not in registry[keys.DUE] and self._key in registry:
            self._observe(registry)
        if self._record.waited >= self.patience and registry[keys.STOP_REASON] is None:
            if self._record.best is None:
                raise RunError(f"{self._key} has never been a number, so there is no best step to stop at")
            registry[keys.STOP_REASON] = f"{self.name}: {self._key} has not improved since step {self._best_step}"

    def _observe(self, registry: Registry) -> None:
        value = float(registry[self._key])
        self._observe_halves(registry)
        if not self._record.update(value, self.min_delta):
            return
        late = registry[keys.LATE].get(self._key)
        self._best_step = late.step if late else registry[keys.STEP]
        registry[f"shared.{self.name}.best"] = value
        registry[f"shared.{self.name}.best_step"] = self._best_step
        if self._restores:
            self._best_weights = self._copy_scored_weights(registry)

    def _observe_halves(self, registry: Registry) -> None:
        if not self._score_halves:
            self._halves = []  # Those of a checkpoint would be out of date.
            return
        self._halves = self._halves or [{"best": math.nan}, {"best": math.nan}]
        late = registry[keys.LATE].get(self._key)
        values = self._score_halves(late.weights if late else None)
        for half, value in zip(self._halves, values, strict=True):
            # Until a half has a score, it keeps the latest weights.
            if math.isnan(half["best"]) or BestValue(self._record.mode, half["best"]).update(value, self.min_delta):
                half.update(best=value, weights=self._copy_scored_weights(registry))

    def _copy_scored_weights(self, registry: Registry) -> dict[str, Any]:
        """Copies the weights that gave the latest value of the key, which a background hook took some steps ago."""
        late = registry[keys.LATE].get(self._key)
        if late and late.weights:
            return cpu_copy(late.weights)
        return cpu_copy(scored_network(registry, self._key).state_dict())

    def _weights_to_export(self) -> tuple[str, Mapping[str, Tensor]] | None:
        if not self._best_weights:
            return None
        return f"the best {self._key}, from step {self._best_step}", self._best_weights

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "of": (self._key, self._record.mode),
            "best": self._record.best,
            "step": self._best_step,
            "waited": self._record.waited,
            "weights": self._best_weights,
        }
        if self._halves:
            state["halves"] = self._halves
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["of"] != (self._key, self._record.mode):
            return  # The hook follows something else than it did, so it starts afresh.
        if self._restores and state["best"] is not None and state["weights"] is None:
            raise UsageError(
                f"restore_best was off, so the best weights, of step {state['step']:,}, were not kept; turn it off "
                f'again, or set accept_changes = "hooks.{self.name}" to look for the best from here on'
            )
        self._record = BestValue(self._record.mode, state["best"], state["waited"])
        self._best_step = state["step"]
        self._best_weights = state["weights"] if self._restores else None
        self._halves = state.get("halves", [])
