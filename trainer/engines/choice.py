"""Which engine makes the steps, and why."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer.core.errors import UsageError
from trainer.data.batching import Batcher
from trainer.engines.engine import Engine, Terms
from trainer.engines.hybrid_engine import HybridEngine
from trainer.engines.native_engine import NativeEngine
from trainer.engines.step import Step
from trainer.engines.torch_engine import TorchEngine
from trainer.native.costs import NoGainError, most_rows_worth_recording
from trainer.native.recordings import Patience, Recordings
from trainer.native.tensors import UnsupportedError

# Fastest first. `engine = "auto"` takes the first that can run the step, and the torch engine runs any.
ENGINES: dict[str, type[Engine]] = {"native": NativeEngine, "hybrid": HybridEngine, "torch": TorchEngine}


class EngineChoice:
    def __init__(self, wanted: str, network: nn.Module) -> None:
        self._wanted = wanted
        self.name, self.reason = "torch", ""
        self._fell_back: str | None = None  # why a change in mid-run left it on the torch engine
        self._obstacle = ""  # to whole native steps
        self._resumed: str | None = None  # the engine of the checkpoint
        self._patience = Patience()
        self._recordings = Recordings(network, self._patience if wanted == "auto" else None)

    def choose(self, step: Step, batcher: Batcher, hooks: Mapping[str, str]) -> Engine:
        """`hooks` has the phase of each hook that runs inside a step."""
        if step.strategy.is_sharded:
            from trainer.engines.sharded_engine import ShardedEngine  # FSDP is slow to import

            if self._wanted != "torch":
                self._rule_out(UnsupportedError("the weights are sharded"))
            self.name, self.reason = "torch", "the weights are sharded"
            return ShardedEngine(step, batcher, Terms(self._recordings))
        if self._wanted == "auto":
            self._recordings.most_rows = most_rows_worth_recording(batcher.batch_size)
        names, must_gain, self.reason = [self._wanted], False, "it was asked for"
        if self._wanted == "auto" and self._fell_back:
            names, self.reason = ["torch"], self._fell_back
        elif self._wanted == "auto" and self._resumed in ENGINES:
            names, must_gain = list(ENGINES)[list(ENGINES).index(self._resumed) :], self._resumed == "hybrid"
            self.reason = "the run began on it"
        elif self._wanted == "auto":
            names, must_gain = list(ENGINES), True
        if names[0] == "native":
            self.reason = "it runs this network, loss and optimizer"
        for name in names:
            self.name = name
            try:
                for hook, phase in hooks.items():
                    if phase not in ENGINES[name].phases:
                        raise UnsupportedError(f"hook {hook} runs in the {phase} phase")
                engine = ENGINES[name](step, batcher, Terms(self._recordings, must_gain))
            except UnsupportedError as why:
                self._rule_out(why)
                continue
            if name == "hybrid" != names[0]:
                self.reason = f"the network runs natively, and the rest in torch: {self.reason}"
            return engine
        raise AssertionError("the torch engine runs any step")

    def fall_back(self, step: Step, batcher: Batcher, why: UnsupportedError) -> Engine:
        self._rule_out(why)
        self.name, self._fell_back = "torch", str(why)
        return TorchEngine(step, batcher, Terms(self._recordings))

    def _rule_out(self, why: UnsupportedError) -> None:
        if self._wanted != "auto":
            raise UsageError(f'engine = "{self._wanted}" cannot run this: {why}; use "auto"') from None
        is_no_gain, self.reason = isinstance(why, NoGainError), str(why)
        if is_no_gain and self._obstacle:  # which is what the user can change
            self.reason = f"{self._obstacle}, and the network alone would not be faster natively"
        self._obstacle = str(why) if self.name == "native" and not is_no_gain else ""

    def state_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "fell_back": self._fell_back,
            "shapes": list(self._patience.shapes),
            "changes": self._patience.changes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resumed, self._fell_back = state["name"], state["fell_back"]
        self._patience.shapes, self._patience.changes = list(state["shapes"]), state["changes"]
