"""The hooks that call a module's and its callbacks' own, in Lightning's order.

Those that run in every step are added only if something listens, so that other runs can fuse their steps.
"""

import sys
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn

from trainer import keys
from trainer.core.containers import find_nested
from trainer.core.errors import UsageError
from trainer.core.randomness import fork_rng
from trainer.hooks import priorities
from trainer.hooks.signals import EXTERNAL_STOP_REASONS
from trainer.lightning.callbacks import CallbackHook, ModelCheckpointHook
from trainer.lightning.evaluation import Evaluation, check_reads, closing_epoch
from trainer.lightning.optimizers import ConfiguredOptimizers
from trainer.lightning.overrides import is_overridden
from trainer.lightning.stand_in import Given, StandInTrainer
from trainer.lightning.training_step import attach
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook
from trainer.scheduling.options import option
from trainer.storage.encoding import encode

_LIGHTNINGS_OWN = (
    *("epoch", "global_step", "pytorch-lightning_version", "state_dict", "hyper_parameters", "hparams_name"),
    *("optimizer_states", "lr_schedulers", "callbacks"),
)


def _stop_if_asked(trainer: StandInTrainer, registry: Registry, finished_epochs: int) -> None:
    may_stop = finished_epochs >= (trainer.min_epochs or 0) and registry[keys.STOP_REASON] is None
    if trainer.is_stopping and may_stop:
        stoppers = trainer.early_stopping_callbacks
        reasons = [getattr(each, "stopping_reason_message", None) for each in stoppers]  # Lightning 2.5 has none.
        reasons += [f"{each.monitor} did not improve" for each in stoppers if each.wait_count >= each.patience]
        registry[keys.STOP_REASON] = next(filter(None, reasons), "trainer.should_stop was set")


class LightningLoop(Hook):
    """Runs the hooks of a fit and of its epochs, and holds the state that Lightning's loop would."""

    state_id = "Lightning"
    every = ("epoch start", "1 epoch")
    always = ("start", "resume", "stop")
    scope = "together"
    reads = ("scores.**",)  # So it follows the validation.

    def __init__(self, trainer: StandInTrainer, optimizers: ConfiguredOptimizers, built_for: list[str]) -> None:
        """`built_for` names what `setup` and the loaders have read of the run's length."""
        self._trainer = trainer
        self._optimizers = optimizers
        self._built_for = built_for
        self._first_length = trainer.length
        module = trainer.lightning_module
        self._in_eval_mode = [each for each in module.modules() if module.training and not each.training]
        self._is_epoch_open = False
        self._stopped_length: tuple[int | None, int | None] | None = None  # the run's, when it was asked to stop
        self._has_checked_reads = False

    # Before step 1.

    def setup(self, registry: Registry) -> None:
        trainer = self._trainer
        given = trainer.given
        with ExitStack() as stack:
            stack.callback(_activate, given, given.active)
            _activate(given, trainer)
            trainer.registry = registry
            self._take_length(registry)
            self._take_callbacks(registry)
            trainer.use_folder(registry[keys.FOLDER])
            for logger in trainer.loggers if trainer.sends_to_loggers and trainer.model.hparams else ():
                logger.log_hyperparams(trainer.model.hparams)
            for each in () if trainer.step else self._in_eval_mode:
                each.training = False  # Lightning leaves these as it finds them.
            if given.is_torn_down:
                trainer.set_up("fit", is_repeated=True)
                given.is_torn_down = trainer is not given.first
            self._optimizers.prepare()
            trainer.is_fitting = True
            trainer.call("on_fit_start")
            if not trainer.step:
                self._check_sanity(trainer)
            trainer.call("on_train_start")
            self._stack = stack.pop_all()

    def _check_hooks(self, registry: Registry) -> None:
        is_self_stepping = hasattr(registry["loss.self"], "is_last")
        for name, hook in registry[keys.HOOKS].items():
            reads = registry[keys.HOOK_READS](name) if option(hook, "enabled") else ()
            sees_gradients = any(key.startswith("grads") for key in reads)
            if is_self_stepping and (sees_gradients or option(hook, "phase") in ("loss", "gradients")):
                raise UsageError(
                    f"hook {name} looks inside the update, which this module makes itself; "
                    "use the module's on_before_optimizer_step instead"
                )

    def _take_length(self, registry: Registry) -> None:
        trainer = self._trainer
        steps, epochs = registry[keys.TOTAL_STEPS], registry[keys.TOTAL_EPOCHS]
        per_epoch = registry["run.steps_per_epoch"]
        trainer.length = (None if epochs and per_epoch and steps == epochs * per_epoch else steps, epochs)
        if self._built_for and any(trainer.length) and trainer.length != self._first_length:
            raise UsageError(
                f"self.trainer.{self._built_for[0]} was read while the module and its data were set up, before this "
                "length was known; give from_lightning the same epochs or steps as fit"
            )

    def _take_callbacks(self, registry: Registry) -> None:
        """A replay has its own copies of them."""
        trainer = self._trainer
        trainer.callback_hooks = [each for each in registry[keys.HOOKS].values() if isinstance(each, CallbackHook)]
        for hook in trainer.callback_hooks:
            hook.callback.log = trainer.lightning_module.log
            hook.callback.log_dict = trainer.lightning_module.log_dict
            if isinstance(hook, ModelCheckpointHook) and hook.enabled:
                hook.set_up_callback(trainer, registry[keys.FOLDER])

    def _check_sanity(self, trainer: StandInTrainer) -> None:
        count = trainer.num_sanity_val_steps
        if not (count and trainer.enable_validation):
            return
        with fork_rng():
            trainer.set_stage("sanity_check")
            trainer.call_callbacks("on_sanity_check_start")
            evaluation = Evaluation(trainer.given, "validation")
            evaluation.run(trainer.model, trainer.given.sets["val"], "sanity_check", None if count < 0 else count)
            trainer.call_callbacks("on_sanity_check_end")
            trainer.set_stage("train")

    # In the run.

    def invoke(self, registry: Registry) -> None:
        trainer = self._trainer
        due = registry[keys.DUE]
        if "start" in due or "resume" in due:
            self._check_hooks(registry)
            # A run that was asked to stop goes on only if it is given another length.
            trainer.is_stopping &= self._stopped_length in (None, trainer.length)
        elif "epoch start" in due:
            self._start_epoch(registry)
        elif "stop" not in due:
            self._end_epoch(registry, is_whole=True)
        elif registry[keys.STOP_REASON] not in EXTERNAL_STOP_REASONS:
            if self._is_epoch_open:
                self._end_epoch(registry, is_whole=False)
            trainer.call("on_train_end")
            trainer.call("on_fit_end")
        _stop_if_asked(trainer, registry, registry[keys.EPOCH])

    def _start_epoch(self, registry: Registry) -> None:
        trainer = self._trainer
        trainer.current_epoch = registry[keys.EPOCH]
        trainer.epoch_first_step = trainer.step
        trainer.batch_index = -1
        self._is_epoch_open = True
        trainer.call("on_train_epoch_start")

    def _end_epoch(self, registry: Registry, is_whole: bool) -> None:
        trainer = self._trainer
        logged = trainer.logged["train"]
        with closing_epoch(trainer) as values:
            trainer.call_callbacks("on_train_epoch_end", monitors=False)
            trainer.call_module("on_train_epoch_end")
        published = {logged.key(series.names("epoch")[-1]): value.item() for series, value in values}
        registry[keys.LOSSES].publish(trainer.step, published)
        trainer.call_callbacks("on_train_epoch_end", monitors=True)
        if is_whole:
            self._optimizers.step_schedulers("epoch", on_plateau=True)
        logged.clear(trainer.model)
        trainer.current_epoch += 1
        self._is_epoch_open = False
        if not self._has_checked_reads and is_whole:
            self._has_checked_reads = True
            check_reads(registry, "train", logged.context.owners)

    def step_schedulers(self, interval: str, on_plateau: bool) -> None:
        self._optimizers.step_schedulers(interval, on_plateau)

    def teardown(self, registry: Registry) -> None:
        trainer = self._trainer
        with self._stack:
            trainer.is_fitting = False
            if (error := sys.exception()) and registry[keys.FAILURE]:
                trainer.call_callbacks("on_exception", error)
            for each in trainer.loggers:
                each.finalize("failed" if error else "success")
            if registry[keys.PHASE] != "setup" and trainer is trainer.given.first:
                trainer.tear_down("fit")
                trainer.given.is_torn_down = True

    # In checkpoints.

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        module = trainer.model
        state = {
            "position": (trainer.current_epoch, trainer.epoch_first_step, trainer.batch_index, self._is_epoch_open),
            "optimizer_steps": trainer.strategy.optimizer_steps,
            "stopped_length": trainer.length if trainer.is_stopping else None,
            "metrics": dict(trainer.callback_metrics),
            "published": sorted(trainer.published),
            "logged": trainer.logged["train"].state_dict(),
            "optimizers": self._optimizers.state_dict(),
            "datamodule": trainer.datamodule.state_dict() if trainer.datamodule is not None else {},
        }
        if not module.automatic_optimization:  # Its code may add up gradients over several steps.
            state["gradients"] = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
        if trainer.is_listened_to("on_load_checkpoint"):
            state["added"], state["is_whole"] = _added_by_hooks(trainer.checkpoint(), module.state_dict())
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        module = trainer.model
        trainer.current_epoch, trainer.epoch_first_step, trainer.batch_index, self._is_epoch_open = state["position"]
        trainer.strategy.optimizer_steps = state["optimizer_steps"]
        self._stopped_length = state["stopped_length"]
        trainer.is_stopping = self._stopped_length is not None
        trainer.metrics = dict(state["metrics"])
        trainer.metrics_step = trainer.step
        trainer.published = set(state["published"])
        trainer.logged["train"].load_state_dict(state["logged"], module.device)
        self._optimizers.load_state_dict(state["optimizers"])
        if state["datamodule"]:
            trainer.datamodule.load_state_dict(state["datamodule"])
        for name, parameter in module.named_parameters() if "gradients" in state else ():
            saved = state["gradients"].get(name)
            parameter.grad = None if saved is None else saved.to(parameter.device, copy=True)
        if "added" in state:
            # The hooks add the objects that could not be saved again, from the resumed module.
            trainer.call("on_load_checkpoint", trainer.checkpoint(calls_hooks=not state["is_whole"]) | state["added"])


def _added_by_hooks(checkpoint: dict[str, Any], weights: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Returns what `on_save_checkpoint` has put into a checkpoint, such as averaged weights, and if that is all."""

    def is_own(name: str, value: Any) -> bool:
        own = weights.get(name)
        return isinstance(value, Tensor) and isinstance(own, Tensor) and value.data_ptr() == own.data_ptr()

    has_other_weights = not all(is_own(*each) for each in checkpoint.get("state_dict", {}).items())
    names = [key for key in checkpoint if key not in _LIGHTNINGS_OWN or (key == "state_dict" and has_other_weights)]
    added = {}
    for name in names:
        with suppress(UsageError):  # Objects are not saved. The attributes that hold them are followed anyway.
            encode(checkpoint[name], {}, "the checkpoint")
            if not any(True for _ in find_nested(checkpoint[name], nn.Module)):
                added[name] = checkpoint[name]
    return added, len(added) == len(names)


def _activate(given: Given, trainer: StandInTrainer) -> None:
    given.active = trainer
    attach(trainer, given.module)


class BatchStart(Hook):
    """Counts the batch, and runs the hooks that come before `training_step`."""

    state_id = "LightningBatchStart"
    every = "1 step"
    phase = "batch"
    priority = priorities.LIGHTNING_STATE

    def __init__(self, given: Given) -> None:
        self._given = given

    def invoke(self, registry: Registry) -> None:
        trainer = self._given.active
        trainer.batch_index += 1
        batch = registry["batch.inputs"] = trainer.transfer(registry["batch.inputs"], 0)
        trainer.logged["train"].begin_batch(batch)
        if trainer.call("on_train_batch_start", batch, trainer.batch_index) == -1:
            raise UsageError("on_train_batch_start returned -1, which is not supported; end the loader's epoch instead")
        trainer.publish_step_values(trainer.step + 1)


class BeforeUpdate(Hook):
    """Runs the hooks between the backward pass and the optimizer's step."""

    state_id = "LightningBeforeUpdate"
    every = "1 step"
    phase = "gradients"

    def __init__(self, given: Given) -> None:
        self._given = given

    def invoke(self, registry: Registry) -> None:
        trainer = self._given.active
        trainer.logged["train"].begin_batch(registry["batch.inputs"])
        trainer.call("on_after_backward")
        trainer.call("on_before_optimizer_step", trainer.optimizers[0])
        if is_overridden(trainer.model, "configure_gradient_clipping"):
            trainer.clip(trainer.optimizers[0])
        trainer.publish_step_values(trainer.step + 1)


class BatchEnd(Hook):
    """Steps the schedulers, and runs `on_train_batch_end`."""

    state_id = "LightningBatchEnd"
    scope = "worker"
    priority = priorities.LR_SCHEDULER

    def __init__(self, given: Given, has_listeners: bool) -> None:
        self._given = given
        self._has_listeners = has_listeners

    def invoke(self, registry: Registry) -> None:
        trainer = self._given.active
        loop: Any = registry["hooks"]["lightning"]
        batches = (trainer.step - trainer.epoch_first_step) * trainer.accumulate_grad_batches
        is_last = registry[keys.EPOCH] > trainer.current_epoch
        trainer.batch_index = (min(batches, trainer.num_training_batches) if is_last else batches) - 1
        is_new_step = trainer.ended_step != trainer.step  # A stream's end may be found only after its last step.
        trainer.ended_step = trainer.step
        if is_new_step:
            loop.step_schedulers("step", on_plateau=False)
        if is_last:
            loop.step_schedulers("epoch", on_plateau=False)
        if is_new_step and self._has_listeners:
            batch = registry["batch.inputs"]
            trainer.logged["train"].begin_batch(batch)
            trainer.call("on_train_batch_end", registry["batch.outputs"], batch, trainer.batch_index)
            trainer.publish_step_values(trainer.step)
        if is_new_step and trainer.sends_to_loggers and trainer.step % trainer.log_every_n_steps == 0:
            names = [each[-1] for each in trainer.logged["train"].context.step_names.values()]
            trainer.send_to_loggers({name: each for name, each in trainer.callback_metrics.items() if name in names})


class AfterValidation(Hook):
    """Steps the schedulers that follow a logged value in each step, and stops the run if it has been asked to."""

    state_id = "LightningAfterValidation"
    scope = "worker"
    reads = ("scores.**",)

    def __init__(self, given: Given) -> None:
        self._given = given

    def invoke(self, registry: Registry) -> None:
        loop: Any = registry["hooks"]["lightning"]
        loop.step_schedulers("step", on_plateau=True)
        _stop_if_asked(self._given.active, registry, registry[keys.EPOCH])


def every_nth_batch(count: int, trainer: StandInTrainer) -> bool:
    """Returns whether the step just made ends a multiple of `count` batches of an epoch that is to be validated."""
    batches = (trainer.step - trainer.epoch_first_step) * trainer.accumulate_grad_batches
    is_wanted_epoch = (trainer.current_epoch + 1) % trainer.check_val_every_n_epoch == 0
    return bool(is_wanted_epoch and batches % count == 0 and batches <= trainer.num_training_batches)
