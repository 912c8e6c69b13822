"""Runs a hook on a thread, on a copy of what it reads."""

import contextvars
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from trainer.core.modules import copy_of
from trainer.core.randomness import BackgroundThread
from trainer.registry.nodes import Entry, is_plain
from trainer.registry.tree import OPEN_NAMESPACES, Registry
from trainer.registry.views import ModuleView
from trainer.scheduling.hook import Hook, name_hook_in_error
from trainer.scheduling.options import HookOptions

_NOT_COPIED = ("data", "preprocess", "run")  # Their objects do not change while the hook runs.


@dataclass
class BackgroundResult:
    """What one background firing wrote. `run.late` maps each of its keys to it."""

    step: int
    epoch: int
    weights: dict[str, Tensor] | None = None  # of the network that it scored
    values: dict[str, Any] = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "epoch": self.epoch,
            "weights": self.weights,
            "values": self.values,
            "removed": self.removed,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "BackgroundResult":
        return cls(state["step"], state["epoch"], state["weights"], state["values"], state["removed"])


def _deep_copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy_of(value)


def _copy_registry(registry: Registry, reads: tuple[str, ...]) -> tuple[Registry, nn.Module | None]:
    """Returns a registry with copies of what a hook reads, and the first network among them."""
    values = {path: value for path, value in registry.select("run.*").items() if is_plain(value)}
    values |= registry.select("run.{folder,files}")
    for path, value in registry.select(reads).items():
        values[path] = value if path.split(".")[0] in _NOT_COPIED else _deep_copy(value)
    values["run.workers"] = registry["run.workers"].alone()  # Only this worker runs the hook.
    tree: dict[str, Any] = {"shared": {}, "scores": {}}
    builder = Registry(tree)  # Unlike the result, it takes new keys anywhere.
    module_paths: list[str] = []
    for path, value in values.items():
        if any(path.startswith(module + ".") for module in module_paths):
            continue  # The view of that module shows it.
        if isinstance(value, nn.Module) and path.startswith("layers"):
            module_paths.append(path)
            value = ModuleView(value)
        elif not path.startswith(OPEN_NAMESPACES) and not isinstance(value, dict):
            value = Entry.constant(value)
        builder[path] = value
    networks = (value for path, value in values.items() if isinstance(value, nn.Module) and path != "loss.self")
    return Registry(tree, open_under=OPEN_NAMESPACES), next(networks, None)


class BackgroundJob:
    """A hook's one job in flight, and the result of the one before."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self._thread: BackgroundThread | None = None
        self._error: BaseException | None = None
        self.running: BackgroundResult | None = None
        self.delivered: BackgroundResult | None = None

    def start(self, registry: Registry, options: HookOptions) -> None:
        """Invokes the hook on a new thread, with a private copy of what it reads."""
        private, network = _copy_registry(registry, options.reads)
        result = self.running = BackgroundResult(registry["run.step"], registry["run.epoch"])
        if network is not None and options.touches("scores"):
            result.weights = network.state_dict()
        # What the hook wrote before is there for it to replace or remove.
        for path, value in registry.select(options.writes).items():
            if path not in private:
                private[path] = _deep_copy(value)
        self._thread = BackgroundThread(
            target=contextvars.copy_context().run, args=(self._work, private, result), name=self._hook.name, daemon=True
        )
        self._thread.start()

    def _work(self, private: Registry, result: BackgroundResult) -> None:
        written: list[str] = []
        private.subscribe(written.append)
        try:
            self._hook.invoke(private)
        except BaseException as error:  # This includes `sys.exit`, which would end only this thread.
            name_hook_in_error(error, self._hook.name, f"in the background, for step {result.step}")
            self._error = error
        result.values = {path: private[path] for path in written if path in private}
        result.removed = [path for path in written if path not in result.values]

    def wait(self, quietly: bool = False) -> None:
        """Waits for the thread. Unless `quietly`, it raises the error that ended the hook, if one did."""
        if self._thread:
            self._thread.join()
        error = self._error
        self._thread = None
        self._error = None
        if error and not quietly:
            raise error

    def deliver(self, registry: Registry) -> list[str]:
        """Waits for the job, writes its results and returns their keys."""
        self.wait()
        if self.running is None:
            return []
        self.delivered = self.running
        self.running = None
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
        self.running = state["running"] and BackgroundResult.from_state_dict(state["running"])
        self.delivered = state["delivered"] and BackgroundResult.from_state_dict(state["delivered"])
