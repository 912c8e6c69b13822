"""What a module and its callbacks find as `trainer`. Whatever Lightning's has and this lacks is refused by name."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer import keys
from trainer.core.errors import UsageError
from trainer.data.batching.datasets import Data
from trainer.distributed.workers import Workers
from trainer.engines.logged_steps import next_logged_step
from trainer.lightning.callbacks import CallbackHook, ModelCheckpointHook
from trainer.lightning.loaders import batch_count
from trainer.lightning.logged import LoggedValues, LoggingFrom, Series
from trainer.lightning.options import LoopOptions
from trainer.lightning.overrides import is_overridden, lightning_module
from trainer.lightning.strategy import StandInStrategy, UnsupportedAttributeError
from trainer.models.lightning_export import lightning_checkpoint, write_checkpoint
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.registry.tree import Registry
from trainer.training.options import RunOptions

_STAGES = {"train": "fit", "sanity_check": "fit", "validate": "fit", "test": "test"}  # Each is part of that call.
_PRECISIONS = {"float32": "32-true", "bfloat16": "bf16-mixed", "float16": "16-mixed"}
_DEFAULT_EPOCHS = 1000  # as in Lightning, until the length is known


@dataclass
class Given:
    """The user's objects and settings. A replay copies the hooks, and shares these with the run."""

    module: Any
    datamodule: Any
    options: LoopOptions
    run_options: RunOptions
    workers: Workers
    loaders: dict[str, Any] = field(default_factory=dict)  # for "train", "val" and "test", as the user gave them
    sets: dict[str, list[Data]] = field(default_factory=dict)  # the same as data sets
    optimizers: list[Optimizer] = field(default_factory=list)
    scheduled: list[ScheduledOptimizer] = field(default_factory=list)
    first: Any = None  # the run's own stand-in
    active: Any = None  # that of the run or the replay that is under way
    is_torn_down: bool = False  # after a `fit`

    def __deepcopy__(self, memo: Any) -> "Given":
        return self


class _LoggerConnector:
    """`LightningModule.log` tells this which method it was last called from, which is of no use here."""

    def __setattr__(self, name: str, value: Any) -> None:
        return None

    def should_reset_tensors(self, method: str) -> bool:
        return False


class StandInTrainer:
    barebones = fast_dev_run = interrupted = received_sigterm = predicting = False
    ckpt_path = progress_bar_callback = min_steps = scaler = predict_dataloaders = _val_check_time_interval = None
    node_rank = overfit_batches = reload_dataloaders_every_n_epochs = 0
    num_nodes = 1

    def __init__(self, given: Given) -> None:
        module = given.module
        self.given = given
        self.lightning_module = self.model = module
        self.datamodule = given.datamodule
        self.registry: Registry | None = None
        self.strategy = StandInStrategy(self)
        self.precision_plugin = lightning_module(module, "plugins").Precision()
        self.profiler = lightning_module(module, "profilers").PassThroughProfiler()
        self.state = lightning_module(module, "trainer.states").TrainerState()
        self.set_stage("train")
        self.callback_hooks: list[CallbackHook] = []
        self.calling: CallbackHook | None = None
        self.loggers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.current_epoch = 0
        self.batch_index = 0
        self.epoch_first_step = 0
        self.ended_step = -1  # the last one for which `on_train_batch_end` has run
        self.is_fitting = False
        self.sends_to_loggers = False
        self.is_stopping = False
        self.length: tuple[int | None, int | None] = (given.run_options.steps, given.run_options.epochs)
        self.length_reads: list[str] | None = None  # It collects them while the user's objects are being built.
        self.log_dir: str | None = None
        size_of = lightning_module(module, "utilities.data").extract_batch_size
        self.logged = {stage: LoggedValues(stage == "train", size_of) for stage in _STAGES}
        self.metrics: dict[str, Tensor] = {}
        self.metrics_step = 0  # the last step whose values are among them
        self.published: set[str] = set()  # by hooks, in the step before
        self._logger_connector = _LoggerConnector()
        vars(self)["_is_complete"] = True

    def __getattr__(self, name: str) -> Any:
        if name != "given" and hasattr(LoopOptions, name):
            return getattr(self.given.options, name)
        raise UnsupportedAttributeError(f"self.trainer.{name} is not supported; docs/lightning.md lists what is")

    def __setattr__(self, name: str, value: Any) -> None:
        is_known = name in vars(self) or name == "should_stop" or "_is_complete" not in vars(self)
        if not is_known:
            raise UnsupportedAttributeError(
                f"setting self.trainer.{name} is not supported, since no run would follow it"
            )
        object.__setattr__(self, name, value)

    # Where the run is.

    def set_stage(self, stage: str) -> None:
        states = lightning_module(self.lightning_module, "trainer.states")
        self.state.stage = states.RunningStage(stage)
        self.state.fn = states.TrainerFn(_STAGES[stage])
        self.stage = stage
        self.training = stage == "train"
        self.sanity_checking = stage == "sanity_check"
        self.validating = stage == "validate"
        self.testing = stage == "test"
        self.evaluating = self.validating or self.testing

    @property
    def step(self) -> int:
        return 0 if self.registry is None else self.registry[keys.STEP]

    @property
    def global_step(self) -> int:
        return self.step if self.lightning_module.automatic_optimization else self.strategy.optimizer_steps

    @property
    def is_last_batch(self) -> bool:
        return self.batch_index + 1 == self.num_training_batches

    @property
    def should_stop(self) -> bool:
        return self.is_stopping

    @should_stop.setter
    def should_stop(self, value: Any) -> None:
        self.is_stopping = bool(value)

    # How long it is.

    def _limits(self, name: str) -> tuple[int | None, int | None]:
        if self.length_reads is not None:
            self.length_reads.append(name)
        return self.length if any(self.length) else (None, _DEFAULT_EPOCHS)

    @property
    def max_steps(self) -> int:
        return self._limits("max_steps")[0] or -1

    @property
    def max_epochs(self) -> int:
        return self._limits("max_epochs")[1] or -1

    @property
    def estimated_stepping_batches(self) -> float:
        steps, epochs = self._limits("estimated_stepping_batches")
        if math.isinf(batches := self.num_training_batches):
            return steps or -1
        return min(steps or math.inf, math.ceil(batches / self.accumulate_grad_batches) * (epochs or math.inf))

    @property
    def accumulate_grad_batches(self) -> int:
        return self.given.run_options.accumulate

    @property
    def precision(self) -> str:
        return _PRECISIONS[self.given.run_options.precision]

    # Its data and workers.

    @property
    def train_dataloader(self) -> Any:
        return self.given.loaders.get("train")

    @property
    def val_dataloaders(self) -> Any:
        return self.given.loaders.get("val")

    @property
    def test_dataloaders(self) -> Any:
        return self.given.loaders.get("test")

    @property
    def num_training_batches(self) -> float:
        if "train" not in self.given.sets:
            raise UnsupportedAttributeError("the training data is not known yet; read this in configure_optimizers")
        data = self.given.sets["train"][0]
        count = batch_count(data)
        return count if math.isinf(count) or getattr(data, "is_sharded", False) else math.ceil(count / self.world_size)

    @property
    def num_val_batches(self) -> list[float]:
        return list(map(batch_count, self.given.sets.get("val", ())))

    @property
    def num_test_batches(self) -> list[float]:
        return list(map(batch_count, self.given.sets.get("test", ())))

    @property
    def enable_validation(self) -> bool:
        return bool(self.given.sets.get("val"))

    @property
    def workers(self) -> Workers:
        return self.given.workers

    @property
    def global_rank(self) -> int:
        return self.workers.rank

    @property
    def world_size(self) -> int:
        return self.workers.count

    local_rank = global_rank
    num_devices = world_size

    @property
    def is_global_zero(self) -> bool:
        return self.workers.rank == 0

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.given.optimizers

    # Its callbacks.

    @property
    def callbacks(self) -> list[Any]:
        return [each.callback for each in self.callback_hooks]

    @property
    def checkpoint_callbacks(self) -> list[Any]:
        return [each.callback for each in self.callback_hooks if each.saves_checkpoints]

    @property
    def checkpoint_callback(self) -> Any:
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[Any]:
        return [each.callback for each in self.callback_hooks if each.stops_early]

    @property
    def early_stopping_callback(self) -> Any:
        return next(iter(self.early_stopping_callbacks), None)

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls a hook of each callback and then of the module, and returns what the module's gives."""
        self.call_callbacks(name, *arguments)
        return self.call_module(name, *arguments)

    def call_callbacks(self, name: str, *arguments: Any, monitors: bool | None = None) -> None:
        """With `monitors`, only the callbacks that follow a logged value are called, or only the others."""
        for hook in self.callback_hooks:
            if hook.enabled and hook.listens_to(name) and monitors in (None, hook.is_monitor):
                self.calling = hook
                try:
                    with LoggingFrom(self.lightning_module, name):
                        getattr(hook.callback, name)(self, self.lightning_module, *arguments)
                finally:
                    self.calling = None

    def call_module(self, name: str, *arguments: Any, **options: Any) -> Any:
        with LoggingFrom(self.lightning_module, name):
            return getattr(self.lightning_module, name)(*arguments, **options)

    @contextmanager
    def keeping_apart(self, is_apart: bool) -> Iterator[None]:
        """Keeps what is logged inside the block from `callback_metrics`, and from the callbacks that follow those."""
        before = (self.callback_hooks, dict(self.callback_metrics))
        if is_apart:
            self.callback_hooks = [each for each in self.callback_hooks if not each.is_monitor]
        try:
            yield
        finally:
            if is_apart:
                self.callback_hooks, self.metrics = before

    def set_up(self, stage: str, is_repeated: bool = False) -> None:
        """Calls each `setup`. If that `is_repeated`, only what has been torn down is set up again."""
        if self.datamodule is not None and (not is_repeated or is_overridden(self.datamodule, "teardown")):
            self.datamodule.setup(stage)
        for hook in self.callback_hooks:
            is_needed = not is_repeated or is_overridden(hook.callback, "teardown")
            if hook.enabled and is_needed and not isinstance(hook, ModelCheckpointHook):
                hook.callback.setup(self, self.lightning_module, stage)
        if not is_repeated:
            self.call_module("setup", stage)

    def tear_down(self, stage: str) -> None:
        if self.datamodule is not None:
            self.datamodule.teardown(stage)
        self.call("teardown", stage)

    def is_listened_to(self, *names: str) -> bool:
        return any(
            is_overridden(self.lightning_module, name) or any(each.listens_to(name) for each in self.callback_hooks)
            for name in names
        )

    def transfer(self, batch: Any, loader: int) -> Any:
        """Runs the hooks around a batch's move to the device. A data module's take the place of the module's."""
        for name in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"):
            owners = [each for each in (self.datamodule, self.lightning_module) if is_overridden(each, name)]
            device = (self.lightning_module.device,) if name.startswith("transfer") else ()
            if owners:
                batch = getattr(owners[0], name)(batch, *device, loader)
        return batch

    def clip(self, optimizer: Optimizer) -> None:
        limit, algorithm = self.gradient_clip_val, self.gradient_clip_algorithm
        self.call_module(
            "configure_gradient_clipping", optimizer, gradient_clip_val=limit, gradient_clip_algorithm=algorithm
        )

    # What has been logged.

    @property
    def _results(self) -> LoggedValues:
        return self.logged[self.stage]

    @property
    def logger(self) -> Any:
        return self.loggers[0] if self.loggers else None

    @property
    def default_root_dir(self) -> str:
        return self.log_dir or str(Path.cwd())

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """The latest value of all that has been logged. That of `training_step` comes from the engine's last step."""
        if self.registry is not None and self.metrics_step != self.step:
            self.metrics_step = self.step
            self._note_step_values(self.registry[keys.LOSSES].parts)
        self._note_step_values(self.logged["train"].context.latest)
        return self.metrics

    logged_metrics = progress_bar_metrics = callback_metrics

    def _note_step_values(self, values: Mapping[str, Any]) -> None:
        names = self.logged["train"].context.step_names
        for key in values.keys() & names.keys():
            self.metrics |= dict.fromkeys(names[key], torch.as_tensor(values[key]))

    def publish_step_values(self, step: int) -> None:
        """Publishes what the hooks around that step have logged."""
        assert self.registry is not None
        self.callback_metrics  # noqa: B018  # It takes them in.
        values = {key: float(value) for key, value in self.logged["train"].take_step_values().items()}
        self.registry[keys.LOSSES].publish(step, values)
        # What is logged in every step goes on record as often as the loss, and anything rarer each time.
        is_curve_point = next_logged_step(step - 1) == step
        if kept := {key: value for key, value in values.items() if is_curve_point or key not in self.published}:
            self.registry[keys.METRICS].add(step, self.current_epoch, {f"train.{k}": v for k, v in kept.items()})
        if self.step == step:
            self.published = set(values)

    def note_epoch_value(self, series: Series, value: Tensor) -> None:
        if series.on_epoch and not self.sanity_checking:
            self.callback_metrics.update(dict.fromkeys(series.names("epoch"), value))

    def use_folder(self, folder: Path | None) -> None:
        """Without a logger of the user's, the module's code gets one that writes into that folder once it is used."""
        given = self.given.options.logger
        loggers = lightning_module(self.lightning_module, "loggers")
        is_replay = self is not self.given.first
        self.log_dir = str(folder) if folder else None
        self.sends_to_loggers = bool(given) and given is not True and not is_replay
        if self.sends_to_loggers:
            self.loggers = list(given) if isinstance(given, list | tuple) else [given]
        elif given is False or folder is None:
            self.loggers = [loggers.logger.DummyLogger()] if is_replay and self.given.first.loggers else []
        elif find_spec("tensorboard"):
            self.loggers = [loggers.TensorBoardLogger(folder, name="tensorboard", version="")]
        else:
            self.loggers = [loggers.CSVLogger(folder, name="logger", version="")]

    def send_to_loggers(self, values: Mapping[str, Any]) -> None:
        """The logger that the user's code gets by default is left out, since metrics.jsonl has these."""
        for logger in self.loggers if values and self.sends_to_loggers and self.is_global_zero else ():
            numbers = {name: float(value) for name, value in values.items()}
            logger.log_metrics(numbers | {"epoch": self.current_epoch}, step=max(0, self.step - 1))
            logger.save()

    # Lightning's own checkpoints.

    def checkpoint(self, weights_only: bool = False, calls_hooks: bool = True) -> dict[str, Any]:
        """Returns the run's state in the form of Lightning's files."""
        state: dict[str, Any] = {"epoch": self.current_epoch, "global_step": self.global_step}
        if not weights_only:
            state["optimizer_states"] = [each.state_dict() for each in self.optimizers]
            state["lr_schedulers"] = [each.scheduler.state_dict() for each in self.lr_scheduler_configs]
            state["callbacks"] = {each.state_key: saved for each in self.callbacks if (saved := each.state_dict())}

        def let_callbacks_add(checkpoint: dict[str, Any]) -> None:
            if not weights_only:
                calling = self.calling
                self.call_callbacks("on_save_checkpoint", checkpoint)
                self.calling = calling

        return lightning_checkpoint(self.lightning_module, state, let_callbacks_add if calls_hooks else None)

    def save_checkpoint(self, filepath: Any, weights_only: bool | None = False) -> None:
        if "://" in str(filepath):
            raise UsageError(f"a checkpoint cannot be saved to {str(filepath)!r}; give that address as the run's out")
        checkpoint = self.checkpoint(bool(weights_only))
        if self.is_global_zero:
            write_checkpoint(checkpoint, Path(filepath))
        if self.calling and self.registry is not None:
            self.calling.note_saved(str(filepath), self.registry)

    def note_removed(self, path: str) -> None:
        if self.calling and self.registry is not None:
            self.calling.note_removed(path, self.registry)
