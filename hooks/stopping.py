"""Hooks that end a run."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from trainer import Hook, Registry, UsageError, checked, usual_mode
from trainer.hooks.export import Export, copied
from trainer.hooks.validation import scored_network


class Stop(Hook):
    """Ends the run when its schedule or its `when` says so."""

    state_id = "Stop"
    writes = ("run.stop_reason",)

    def __init__(self, reason: str | None = None) -> None:
        self.reason = reason
        self._verdict: tuple[int, str, str] | None = None  # the step, the condition, the reason

    def setup(self, registry: Registry) -> None:
        self._registry = registry
        self._stay_stopped()

    def teardown(self, registry: Registry) -> None:
        del self._registry

    def invoke(self, registry: Registry) -> None:
        if registry["run.stop_reason"] is None:
            cause = self.when if isinstance(self.when, str) else ", ".join(registry["run.due"])
            reason = registry["run.stop_reason"] = self.reason or f"{self.name}: {cause}"
            self._verdict = (registry["run.step"], cause, reason)

    def state_dict(self) -> dict[str, Any]:
        return {"verdict": self._verdict}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._verdict = state["verdict"]
        self._stay_stopped()

    def _stay_stopped(self) -> None:
        """A run that reached its score is done. One stopped by a count or a clock goes on."""
        step, cause, reason = self._verdict or (None, "", "")
        if self.enabled and step == self._registry["run.step"] and cause == self.when and "scores." in cause:
            self._registry["run.stop_reason"] = reason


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
        self._mode = mode or usual_mode(key)
        if self._mode is None:
            raise UsageError(f'say whether {key} is best low or high: mode = "min" or "max"')
        self._restores = restore_best
        self._score_halves: Callable[[Mapping[str, Any] | None], list[float]] | None = None
        self.patience, self.min_delta = patience, min_delta
        self._state: dict[str, Any] = {"of": (key, self._mode), "best": None, "step": 0, "waited": 0, "weights": None}
        self.requires = [Export(self, self._best_weights)] if restore_best else []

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
        return [half["weights"] for half in self._state.get("halves", ())]

    def setup(self, registry: Registry) -> None:
        self.reads = (self._key, "network.self") if self._restores else (self._key,)
        self.writes = ("run.stop_reason", f"shared.{self.name}.best", f"shared.{self.name}.best_step")

    def invoke(self, registry: Registry) -> None:
        state = self._state
        if "resume" not in registry["run.due"] and self._key in registry:
            self._observe(registry)
        if state["waited"] >= self.patience and registry["run.stop_reason"] is None:
            registry["run.stop_reason"] = f"{self.name}: {self._key} has not improved since step {state['step']}"

    def _observe(self, registry: Registry) -> None:
        state, value = self._state, float(registry[self._key])
        sign = 1 if self._mode == "min" else -1
        late = registry["run.late"].get(self._key)

        def scored_weights() -> dict[str, Any]:
            return copied(late.weights if late and late.weights else scored_network(registry, self._key).state_dict())

        if self._score_halves:
            halves = state.setdefault("halves", [{"best": math.nan}, {"best": math.nan}])
            for half, own in zip(halves, self._score_halves(late.weights if late else None), strict=True):
                if math.isnan(half["best"]) or sign * own < sign * half["best"] - self.min_delta:
                    half.update(best=own, weights=scored_weights())
        else:
            state.pop("halves", None)  # They would be out of date.
        if math.isnan(value) or (state["best"] is not None and sign * value >= sign * state["best"] - self.min_delta):
            state["waited"] += 1
            return
        state |= {"best": value, "step": late.step if late else registry["run.step"], "waited": 0}
        registry[f"shared.{self.name}.best"], registry[f"shared.{self.name}.best_step"] = (value, state["step"])
        if self._restores:
            state["weights"] = scored_weights()

    def _best_weights(self) -> tuple[str, Mapping[str, Tensor]] | None:
        weights = self._state["weights"]
        return weights and (f"the best {self._key}, from step {self._state['step']}", weights)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["of"] == self._state["of"]:
            self._state = state
