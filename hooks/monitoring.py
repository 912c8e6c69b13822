"""Hooks that log values, or derive new ones from them."""

from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from trainer import Hook, Registry, UsageError, checked, intervals, keys, logger

_MEASURES: dict[str, Callable[[Tensor], Any]] = {
    "norm": torch.linalg.vector_norm,
    "mean": torch.mean,
    "std": lambda t: t.std(correction=0),
    "min": torch.min,
    "max": torch.max,
    "abs_max": lambda t: t.abs().max(),
    "sparsity": lambda t: (t == 0).to(t.dtype).mean(),
}


def _to_float64(tensor: Tensor) -> Tensor:
    """Converts to float64, by way of the CPU on a device that may not have that type."""
    has_float64 = tensor.is_cpu or tensor.is_cuda
    return tensor.detach().double() if has_float64 else tensor.detach().cpu().double()


def _patterns(keys: str | Sequence[str]) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys)


class Log(Hook):
    """Writes the values that `keys` match to the log, and the plain ones to metrics.jsonl."""

    state_id = "Log"
    is_passive = True
    writes = ("run.logged",)

    @checked
    def __init__(self, keys: str | Sequence[str] = "train.loss", quiet: bool = False) -> None:
        self.reads = _patterns(keys)
        self.quiet = quiet

    def invoke(self, registry: Registry) -> None:
        values = registry.select(self.reads)
        registry[keys.LOGGED] = values
        if values and not self.quiet:
            texts = [f"{path} {text}" for path, text in registry.format(self.reads).items()]
            logger.info(f"step {registry[keys.STEP]}: {'  '.join(texts)}")


class RunningMean(Hook):
    """Publishes `shared.<name>.mean`, of the last `window` values of `key`.

    It sees every step's `train.loss` however seldom it runs, and any other key whenever it is written.
    """

    state_id = "RunningMean"

    @checked
    def __init__(self, key: str = "train.loss", window: PositiveInt = 100) -> None:
        self._key = key
        self._step = 0  # the last one whose loss has been taken
        self._values: deque[float] = deque(maxlen=window)
        self.reads = ("train.losses" if key == "train.loss" else key,)
        if key != "train.loss":
            self.every = "1 step" if key.startswith(("grads.", "activations.", "layers.")) else "write"
        self._window = window

    def setup(self, registry: Registry) -> None:
        self.writes = (f"shared.{self.name}.mean",)
        if self._key == "train.loss" and self.every is not None:
            # `train.losses` holds only one epoch, so the hook must also run at the end of each.
            texts = [interval.text for interval in intervals(self.every)]
            self.scheduled(every=tuple(dict.fromkeys([*texts, "1 epoch"])))

    def invoke(self, registry: Registry) -> None:
        if self._key == "train.loss":
            step = registry[keys.STEP]
            new_count = min(step - self._step, self._window)
            self._step = step
            if new_count:
                self._values.extend(registry["train.losses"][-new_count:].tolist())
        elif self._key in registry:
            value = registry[self._key]
            self._values.append(float(_to_float64(value).mean() if isinstance(value, Tensor) else value))
        if self._values:
            registry[self.writes[0]] = sum(self._values) / len(self._values)

    def state_dict(self) -> dict[str, Any]:
        return {"key": self._key, "values": list(self._values), "step": self._step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["key"] == self._key:
            self._values = deque(state["values"], self._window)
            self._step = state["step"]


class Metric(Hook):
    """Publishes a `measure` of each tensor that `keys` match, as `shared.<name>.<its path>`."""

    state_id = "Metric"

    @checked
    def __init__(
        self,
        keys: str | Sequence[str],
        measure: Literal["norm", "mean", "std", "min", "max", "abs_max", "sparsity"] | Callable[[Tensor], Any] = "norm",
    ) -> None:
        self.reads = _patterns(keys)
        self._measure = _MEASURES[measure] if isinstance(measure, str) else measure

    def setup(self, registry: Registry) -> None:
        self.writes = tuple(f"shared.{self.name}.{pattern}" for pattern in self.reads)
        known = registry.select(self.reads).values()
        if known and not any(isinstance(value, Tensor) for value in known):
            raise UsageError(f"{', '.join(self.reads)} matches no tensor; try {self.reads[0]}.weight")

    def invoke(self, registry: Registry) -> None:
        for path, value in registry.select(self.reads).items():
            if isinstance(value, Tensor) and value.numel():
                registry[f"shared.{self.name}.{path}"] = float(self._measure(_to_float64(value)))


class Timing(Hook):
    """Publishes `shared.<name>.samples_per_second`, `.step_seconds` and `.hook_share`, since its last firing.

    The last is the part of the wall time that was not training.
    """

    state_id = "Timing"
    is_passive = True
    reads = ("run.train_seconds",)
    always = ("start", "resume")
    _last: tuple[float, ...] = ()

    def setup(self, registry: Registry) -> None:
        self.writes = tuple(f"shared.{self.name}.{key}" for key in ("samples_per_second", "step_seconds", "hook_share"))
        self._last = ()

    def invoke(self, registry: Registry) -> None:
        now = (perf_counter(), registry[keys.TRAIN_SECONDS], registry[keys.STEP], registry[keys.SAMPLES])
        if self._last:
            wall_seconds, train_seconds, steps, samples = (new - old for new, old in zip(now, self._last, strict=True))
            if steps > 0:
                registry[f"shared.{self.name}.samples_per_second"] = samples / train_seconds
                registry[f"shared.{self.name}.step_seconds"] = train_seconds / steps
                registry[f"shared.{self.name}.hook_share"] = 1 - train_seconds / wall_seconds
        self._last = now
