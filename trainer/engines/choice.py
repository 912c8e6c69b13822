"""Which engine makes the steps, and why."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer.core.errors import UsageError
from trainer.data.batching.batchers import Batcher
from trainer.engines.engine import Engine, EngineOptions
from trainer.engines.hybrid_engine import HybridEngine
from trainer.engines.native_engine import NativeEngine
from trainer.engines.step import Step
from trainer.engines.torch_engine import TorchEngine
from trainer.native.costs import NoGainError, most_rows_worth_recording
from trainer.native.recordings import Patience, Recordings
from trainer.native.tensors import UnsupportedError

# The fastest comes first. `engine = "auto"` takes the first that can run the step, and the torch engine runs any.
ENGINES: dict[str, type[Engine]] = {"native": NativeEngine, "hybrid": HybridEngine, "torch": TorchEngine}


class EngineChoice:
    """Picks the engine for each `fit`, and remembers its `name` and the `reason` for it."""

    def __init__(self, wanted: str, network: nn.Module) -> None:
        self._wanted = wanted
        self.name = "torch"
        self.reason = ""
        self._fallback_reason: str | None = None  # why a change in mid-run left it on the torch engine
        self._native_obstacle = ""  # why the native engine cannot run this, apart from being no faster
        self._resumed: str | None = None  # the engine that the checkpoint names
        self._retrace_limit = Patience()
        self._recordings = Recordings(network, self._retrace_limit if wanted == "auto" else None)

    def choose(self, step: Step, batcher: Batcher, hook_phases: Mapping[str, str]) -> Engine:
        """Returns the first engine that can run `step`. `hook_phases` has the phase of each hook inside a step."""
        if step.strategy.is_sharded:
            return self._sharded_engine(step, batcher)
        if self._wanted == "auto":
            self._recordings.most_rows = most_rows_worth_recording(batcher.batch_size)
        names, must_be_faster = self._candidates()
        if names[0] == "native":
            self.reason = "it runs this network, loss and optimizer"
        for name in names:
            self.name = name
            try:
                _check_phases(ENGINES[name], hook_phases)
                engine = ENGINES[name](step, batcher, EngineOptions(self._recordings, must_be_faster))
            except UnsupportedError as why:
                self._rule_out(why)
                continue
            if name == "hybrid" and names[0] != "hybrid":
                self.reason = f"the network runs natively, and the rest in torch: {self.reason}"
            return engine
        raise AssertionError("the torch engine runs any step")

    def _candidates(self) -> tuple[list[str], bool]:
        """Returns the engines to try and whether one must be faster than torch, and sets the reason for the first."""
        names = list(ENGINES)
        self.reason = "it was asked for"
        if self._wanted != "auto":
            return [self._wanted], False
        if self._fallback_reason:
            self.reason = self._fallback_reason
            return ["torch"], False
        if self._resumed in ENGINES:
            self.reason = "the run began on it"
            return names[names.index(self._resumed) :], self._resumed == "hybrid"
        return names, True

    def _sharded_engine(self, step: Step, batcher: Batcher) -> Engine:
        from trainer.engines.sharded_engine import ShardedEngine  # FSDP is slow to import.

        if self._wanted != "torch":
            self._rule_out(UnsupportedError("the weights are sharded"))
        self.name = "torch"
        self.reason = "the weights are sharded"
        return ShardedEngine(step, batcher, EngineOptions(self._recordings))

    def fall_back(self, step: Step, batcher: Batcher, why: UnsupportedError) -> Engine:
        """Returns the torch engine, on which the run then stays."""
        self._rule_out(why)
        self.name = "torch"
        self._fallback_reason = str(why)
        return TorchEngine(step, batcher, EngineOptions(self._recordings))

    def _rule_out(self, why: UnsupportedError) -> None:
        """Records why the engine being tried cannot be used, or raises if the user asked for that one."""
        if self._wanted != "auto":
            raise UsageError(f'engine = "{self._wanted}" cannot run this: {why}; use "auto"') from None
        self.reason = str(why)
        is_no_faster = isinstance(why, NoGainError)
        if is_no_faster and self._native_obstacle:  # The obstacle is what the user can change.
            self.reason = f"{self._native_obstacle}, and the network alone would not be faster natively"
        self._native_obstacle = str(why) if self.name == "native" and not is_no_faster else ""

    def state_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "fell_back": self._fallback_reason,
            "shapes": list(self._retrace_limit.shapes),
            "changes": self._retrace_limit.changes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resumed = state["name"]
        self._fallback_reason = state["fell_back"]
        self._retrace_limit.shapes = list(state["shapes"])
        self._retrace_limit.changes = state["changes"]


def _check_phases(engine: type[Engine], hook_phases: Mapping[str, str]) -> None:
    for hook, phase in hook_phases.items():
        if phase not in engine.phases:
            raise UnsupportedError(f"hook {hook} runs in the {phase} phase")
