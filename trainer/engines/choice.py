"""Which engine makes the steps, and why."""

from collections.abc import Mapping
from typing import Any

from trainer.core.errors import UsageError
from trainer.data.batching import Batcher
from trainer.engines.engine import Engine
from trainer.engines.native_engine import NativeEngine
from trainer.engines.step import Step
from trainer.engines.torch_engine import TorchEngine
from trainer.native.tensors import UnsupportedError

# Fastest first. `engine = "auto"` takes the first that can run the step, and the torch engine runs any.
ENGINES: dict[str, type[Engine]] = {"native": NativeEngine, "torch": TorchEngine}


class EngineChoice:
    def __init__(self, wanted: str) -> None:
        self._wanted = wanted
        self.name, self.reason = "torch", ""
        self._fell_back: str | None = None  # why a change in mid-run left it on the torch engine

    def choose(self, step: Step, batcher: Batcher, hooks: Mapping[str, str]) -> Engine:
        """`hooks` has the phase of each hook that runs inside a step."""
        if self._wanted == "auto" and self._fell_back:
            self.name, self.reason = "torch", self._fell_back
            return TorchEngine(step, batcher)
        self.reason = "it was asked for" if self._wanted == "torch" else "it runs this network, loss and optimizer"
        for name in ENGINES if self._wanted == "auto" else [self._wanted]:
            self.name = name
            try:
                for hook, phase in hooks.items():
                    if phase not in ENGINES[name].phases:
                        raise UnsupportedError(f"hook {hook} runs in the {phase} phase")
                return ENGINES[name](step, batcher)
            except UnsupportedError as why:
                self._rule_out(why)
        raise AssertionError("the torch engine runs any step")

    def fall_back(self, step: Step, batcher: Batcher, why: UnsupportedError) -> Engine:
        self._rule_out(why)
        self.name, self._fell_back = "torch", str(why)
        return TorchEngine(step, batcher)

    def _rule_out(self, why: UnsupportedError) -> None:
        if self._wanted != "auto":
            raise UsageError(f'engine = "{self._wanted}" cannot run this: {why}; use "auto"') from None
        self.reason = str(why)

    def state_dict(self) -> dict[str, Any]:
        return {"fell_back": self._fell_back}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._fell_back = state["fell_back"]
