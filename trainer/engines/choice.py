"""Which engine makes the steps, and why."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from trainer.core.errors import UsageError
from trainer.data.batching.batchers import Batcher
from trainer.engines.engine import Engine, EngineOptions
from trainer.engines.hybrid_engine import HybridEngine
from trainer.engines.native_engine import NativeEngine
from trainer.engines.step import Step
from trainer.engines.torch_engine import TorchEngine
from trainer.native.replaying.retrace_limit import RetraceLimit
from trainer.native.replaying.whole_calls import WholeCalls
from trainer.native.tensors import UnsupportedError

# The fastest comes first. `engine = "auto"` takes the first that can run the step, and the torch engine runs any.
ENGINES: dict[str, type[Engine]] = {"native": NativeEngine, "hybrid": HybridEngine, "torch": TorchEngine}


class EngineChoice:
    """Picks the engine for each `fit`, and remembers its `name` and the `reason` for it."""

    def __init__(self, wanted: str) -> None:
        self._wanted = wanted
        self.name = "torch"
        self.reason = ""
        self._obstacle = ""  # why the fastest engine cannot run this, which is what the user could change
        self._fallback_reason: str | None = None  # why something in mid-run has left it on a slower engine for good
        self._earliest: str | None = None  # the engine that it has fallen back to, or that the checkpoint names
        self._limits: defaultdict[str, RetraceLimit] = defaultdict(RetraceLimit)
        self._steps = WholeCalls(RetraceLimit(), is_training=True)

    def choose(self, step: Step, batcher: Batcher, hook_phases: Mapping[str, str]) -> Engine:
        """Returns the first engine that can run `step`. `hook_phases` has the phase of each hook inside a step."""
        if step.strategy.is_sharded:
            return self._sharded_engine(step, batcher)
        self._obstacle = ""
        names = list(ENGINES)
        if self._wanted != "auto":
            names = [self._wanted]
        elif self._earliest in names[1:]:
            self._obstacle = self._fallback_reason or "the run began on this engine"
            names = names[names.index(self._earliest) :]
        return self._first_of(names, step, batcher, hook_phases)

    def fall_back(self, step: Step, batcher: Batcher, why: UnsupportedError) -> Engine:
        """Returns the next engine that can run `step`. The run never goes back to the present one."""
        self._rule_out(why)
        self._fallback_reason = self._obstacle
        self._steps.forget()
        names = list(ENGINES)
        self._earliest = names[names.index(self.name) + 1]
        return self._first_of(names[names.index(self._earliest) :], step, batcher, {})

    def _first_of(self, names: Sequence[str], step: Step, batcher: Batcher, hook_phases: Mapping[str, str]) -> Engine:
        for name in names:
            self.name = name
            try:
                _check_phases(ENGINES[self.name], hook_phases)
                engine = ENGINES[self.name](step, batcher, self._options())
            except UnsupportedError as why:
                self._rule_out(why)
                continue
            self.reason = self._obstacle or "it runs this network, loss and optimizer"
            if self._wanted != "auto":
                self.reason = "it was asked for"
            elif self.name == "hybrid":
                self.reason = f"layers run natively, and the rest in torch: {self.reason}"
            return engine
        raise AssertionError("the torch engine runs any step")

    def _options(self) -> EngineOptions:
        return EngineOptions(self._limits.__getitem__, self._steps, must_be_faster=self._wanted == "auto")

    def _sharded_engine(self, step: Step, batcher: Batcher) -> Engine:
        from trainer.engines.sharded_engine import ShardedEngine  # FSDP is slow to import.

        if self._wanted != "torch":
            self._rule_out(UnsupportedError("the weights are sharded"))
        self.name = "torch"
        self.reason = "the weights are sharded"
        return ShardedEngine(step, batcher, self._options())

    def _rule_out(self, why: UnsupportedError) -> None:
        """Records why the engine being tried cannot be used, or raises if the user asked for that one."""
        if self._wanted != "auto":
            self._limits.clear()  # The user may mend the cause, and call `fit` again.
            raise UsageError(f'engine = "{self._wanted}" cannot run this: {why}; use "auto"') from None
        self._obstacle = self._obstacle or str(why)

    @contextmanager
    def preserving_state(self) -> Iterator[None]:
        """Takes back what passes inside the block have counted or ruled out. `name` and `reason` say how they ended."""
        state = self.state_dict() | {"name": self._earliest}
        try:
            yield
        finally:
            self.load_state_dict(state)
            self._steps.forget()

    def state_dict(self) -> dict[str, Any]:
        limit = {name: asdict(each) for name, each in self._limits.items() if each != RetraceLimit()}
        return {"name": self.name, "fell_back": self._fallback_reason, "retrace_limits": limit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earliest = state["name"]
        self._fallback_reason = state["fell_back"]
        self._limits.clear()
        self._limits.update(
            {name: RetraceLimit(**copy.deepcopy(each)) for name, each in state["retrace_limits"].items()}
        )


def _check_phases(engine: type[Engine], hook_phases: Mapping[str, str]) -> None:
    for hook, phase in hook_phases.items():
        if phase not in engine.phases:
            raise UnsupportedError(f"hook {hook} runs in the {phase} phase")
