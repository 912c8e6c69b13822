"""Makes a hook of each Lightning callback, which gives it a name, `enabled` and a place in checkpoints."""

import functools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer import keys
from trainer.core.errors import UsageError
from trainer.core.names import snake_case
from trainer.hooks import Log, priorities
from trainer.lightning.overrides import base_of, check_kind, is_overridden
from trainer.models.files import save_model
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook

_REFUSED = {
    "StochasticWeightAveraging": "add hooks.SWA",
    "LearningRateFinder": "call find_lr()",
    "BatchSizeFinder": "choose the batch size yourself",
    "GradientAccumulationScheduler": "give one number as accumulate",
    "SpikeDetection": "add hooks.Rollback",
    "DeviceStatsMonitor": "call profile()",
    "ThroughputMonitor": "add hooks.Timing",
    "Timer": 'add hooks.Stop() with every = "2 h"',
    "OnExceptionCheckpoint": "a run with out keeps its weights when it fails",
}


def _lightning_classes(callback: Any) -> set[str]:
    base = base_of(callback)
    package = base.__module__.partition(".")[0] if base else ""
    return {each.__name__ for each in type(callback).__mro__ if each.__module__.partition(".")[0] == package}


class CallbackHook(Hook):
    """Holds a callback. `StandInTrainer.call` runs it, among the module's own hooks."""

    state_id = "LightningCallback"
    every = "start"
    always = ("stop",)  # So what the closing validation does to it is taken back before a further `fit`.
    priority = priorities.LIGHTNING_STATE
    scope = "together"

    def __init__(self, callback: Any) -> None:
        self.callback = callback
        classes = _lightning_classes(callback)
        self._kinds = classes & {"Checkpoint", "EarlyStopping"}
        self._has_state = is_overridden(callback, "state_dict")
        self._tracked = None if self._has_state else callback
        self._listens = {name for name in dir(callback) if name.startswith("on_") and is_overridden(callback, name)}
        self._listens |= {"setup", "teardown"}
        is_stock = type(callback).__name__ == "ModelCheckpoint" and "ModelCheckpoint" in classes
        if is_stock and not (callback._every_n_train_steps or callback._train_time_interval):
            self._listens.remove("on_train_batch_end")  # It would do nothing, and keep steps from being fused.

    @property
    def saves_checkpoints(self) -> bool:
        return "Checkpoint" in self._kinds

    @property
    def stops_early(self) -> bool:
        return "EarlyStopping" in self._kinds

    @property
    def is_monitor(self) -> bool:
        return bool(self._kinds)

    def listens_to(self, name: str) -> bool:
        return name in self._listens

    def invoke(self, registry: Registry) -> None:
        """Does nothing."""

    def note_saved(self, path: str, registry: Registry) -> None:
        """Hears that the callback has written one of Lightning's checkpoints."""

    def note_removed(self, path: str, registry: Registry) -> None:
        """Hears that it has deleted one."""

    def state_dict(self) -> dict[str, Any]:
        return {"callback": self.callback.state_dict()} if self._has_state else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("callback"):
            self.callback.load_state_dict(state["callback"])


class ModelCheckpointHook(CallbackHook):
    """Keeps a checkpoint of ours beside each of the callback's, to fork, score or export the run from."""

    state_id = "LightningCheckpoint"
    is_passive = True

    def __init__(self, callback: Any) -> None:
        super().__init__(callback)
        self._uses_run_folder = callback.dirpath is None
        self._twins: dict[str, str] = {}  # the name of our file, by that of the callback's

    def set_up_callback(self, trainer: Any, folder: Path | None) -> None:
        if self._uses_run_folder:
            if folder is None:
                raise UsageError(f"{self.name} has nowhere to save; give the Trainer out=, or the callback a dirpath")
            self.callback.dirpath = os.path.realpath(folder / "checkpoints")
        with warnings.catch_warnings():
            if self._uses_run_folder:  # Only a resumed run finds files there.
                warnings.filterwarnings("ignore", "Checkpoint directory .* exists")
            self.callback.setup(trainer, trainer.lightning_module, "fit")

    def note_saved(self, path: str, registry: Registry) -> None:
        files = registry[keys.FILES]
        if not files or path == self.callback.last_model_path:  # The run's own autosave is the last one.
            return
        is_resumable = registry[keys.PHASE] == "update"
        twin = files.checkpoint(self.name, registry[keys.STEP], is_resumable)
        if self._twins.get(os.path.basename(path), twin.name) != twin.name:
            self.note_removed(path, registry)
        self._twins[os.path.basename(path)] = twin.name
        if registry[keys.WORKERS].rank:
            return
        if is_resumable:
            registry[keys.SAVES].append(lambda state: files.save(self.name, twin, state.write))
        else:
            files.save(self.name, twin, functools.partial(save_model, registry))

    def note_removed(self, path: str, registry: Registry) -> None:
        name = self._twins.pop(os.path.basename(path), None)
        folder = registry[keys.FOLDER]
        if name and folder and name not in self._twins.values() and not registry[keys.WORKERS].rank:
            (folder / "checkpoints" / os.path.basename(name)).unlink(missing_ok=True)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"twins": self._twins}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state.get("callback") or {}
        if self._uses_run_folder and saved.get("dirpath"):  # The run may have been moved or forked.
            state = state | {"callback": _moved(saved, saved["dirpath"], self.callback.dirpath)}
        super().load_state_dict(state)
        self._twins = dict(state["twins"])


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    return new + value.removeprefix(old) if isinstance(value, str) and value.startswith(old) else value


def _rate_monitor(callback: Any, log_every: int) -> Hook:
    names = ["current_lr"] + ["momentum", "betas"] * callback.log_momentum
    names += ["weight_decay"] * getattr(callback, "log_weight_decay", False)
    every = "1 epoch" if callback.logging_interval == "epoch" else (f"{log_every} steps", "1 epoch")
    return Log(f"optimizers.*.groups.*.{{{','.join(names)}}}", quiet=True).scheduled(every=every)


def hooks_for(callbacks: Sequence[Any], log_every: int, has_folder: bool) -> dict[str, Hook]:
    """Returns a hook for each callback by name. As in Lightning, those that save come last."""
    hooks: dict[str, Hook] = {}
    for callback in callbacks:
        check_kind(callback, "Callback", "a callback")
    for callback in sorted(callbacks, key=lambda each: "Checkpoint" in _lightning_classes(each)):
        classes = _lightning_classes(callback)
        kind = type(callback).__name__
        is_stock = kind in classes
        if refused := sorted(classes & _REFUSED.keys()):
            raise UsageError(f"the callback {kind} is not supported; {_REFUSED[refused[0]]}")
        if has_folder and "ModelPruning" in classes:
            raise UsageError(
                f"the callback {kind} replaces parameters in mid-run, so the run could not be resumed; "
                "prune the module first with torch.nn.utils.prune, or give no out"
            )
        if not is_stock and (replaced := classes & {"ProgressBar", "LearningRateMonitor"}):
            raise UsageError(f"the callback {kind} is not supported, since a hook of ours stands for {min(replaced)}")
        if "ProgressBar" in classes:
            continue  # Every run has the hook `progress`.
        name = base = snake_case(kind)
        while name in hooks:
            name = f"{base}_{sum(each.startswith(base) for each in hooks) + 1}"
        if "LearningRateMonitor" in classes:
            hooks[name] = _rate_monitor(callback, log_every)
        else:
            hooks[name] = (ModelCheckpointHook if "ModelCheckpoint" in classes else CallbackHook)(callback)
    return hooks
