"""Runs a hook on a thread, on a copy of what it reads."""

import contextvars
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from trainer.core.modules import copy_of
from trainer.core.randomness import BackgroundThread
from trainer.registry.nodes import Entry, is_plain
from trainer.registry.tree import OPEN, Registry
from trainer.registry.views import ModuleView
from trainer.scheduling.hook import Hook, blame
from trainer.scheduling.options import HookOptions

_NEVER_CHANGE = ("data", "preprocess", "run")


@dataclass
class LateResult:
    """What one background firing wrote. `run.late` maps each of its keys to it."""

    step: int
    epoch: int
    weights: dict[str, Tensor] | None = None  # of the network that it scored
    values: dict[str, Any] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)

    def state_dict(self) -> dict[str, Any]:
        written = {"values": self.values, "removed": self.removed}
        return {"step": self.step, "epoch": self.epoch, "weights": self.weights, **written}

    @classmethod
    def of(cls, state: dict[str, Any]) -> "LateResult":
        return cls(state["step"], state["epoch"], state["weights"], state["values"], state["removed"])


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy_of(value)


def snapshot(registry: Registry, reads: tuple[str, ...]) -> tuple[Registry, nn.Module | None]:
    """A registry of copies, and the first network among them."""
    values = {path: v for path, v in registry.select("run.*").items() if is_plain(v)}
    values |= registry.select("run.{folder,files}")
    for path, value in registry.select(reads).items():
        values[path] = value if path.split(".")[0] in _NEVER_CHANGE else _copied(value)
    values["run.workers"] = registry["run.workers"].alone()  # only this worker runs it
    tree: dict[str, Any] = {"shared": {}, "scores": {}}
    builder, modules = Registry(tree), list[str]()
    for path, value in values.items():
        if any(path.startswith(module + ".") for module in modules):
            continue
        if isinstance(value, nn.Module) and path.startswith("layers"):
            modules.append(path)
            value = ModuleView(value)
        elif not path.startswith(OPEN) and not isinstance(value, dict):
            value = Entry.constant(value)
        builder[path] = value
    networks = (v for k, v in values.items() if isinstance(v, nn.Module) and k != "loss.self")
    return Registry(tree, open_under=OPEN), next(networks, None)


class Background:
    """A hook's one job in flight, and the result of the one before."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self._thread: BackgroundThread | None = None
        self._error: BaseException | None = None
        self.running: LateResult | None = None
        self.delivered: LateResult | None = None

    def start(self, registry: Registry, options: HookOptions) -> None:
        seen, network = snapshot(registry, options.reads)
        result = self.running = LateResult(registry["run.step"], registry["run.epoch"])
        if network is not None and options.touches("scores"):
            result.weights = network.state_dict()
        # What the hook wrote before is there for it to replace or remove.
        for path, value in registry.select(options.writes).items():
            if path not in seen:
                seen[path] = _copied(value)
        self._thread = BackgroundThread(
            target=contextvars.copy_context().run, args=(self._work, seen, result), name=self._hook.name, daemon=True
        )
        self._thread.start()

    def _work(self, seen: Registry, result: LateResult) -> None:
        written: list[str] = []
        seen.subscribe(written.append)
        try:
            self._hook.invoke(seen)
        except BaseException as error:  # `sys.exit` too, which would end only this thread
            blame(error, self._hook.name, f"in the background, for step {result.step}")
            self._error = error
        result.values = {path: seen[path] for path in written if path in seen}
        result.removed = [path for path in written if path not in result.values]

    def wait(self, quietly: bool = False) -> None:
        if self._thread:
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        if error and not quietly:
            raise error

    def deliver(self, registry: Registry) -> list[str]:
        """Waits for the job, writes its results and returns their keys."""
        self.wait()
        if self.running is None:
            return []
        self.delivered, self.running = self.running, None
        for path in self.delivered.removed:
            if path in registry:
                del registry[path]
        for path, value in self.delivered.values.items():
            registry[path] = value
        return [*self.delivered.values, *self.delivered.removed]

    def state_dict(self) -> dict[str, Any]:
        self.wait()
        results = {"running": self.running, "delivered": self.delivered}
        return {name: result and result.state_dict() for name, result in results.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.running, self.delivered = (state[name] and LateResult.of(state[name]) for name in ("running", "delivered"))
