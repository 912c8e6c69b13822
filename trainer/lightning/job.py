"""Turns a `LightningModule`, its data and its callbacks into what a `Trainer` is made of."""

import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.core.construction import construct
from trainer.core.errors import UsageError, error_context
from trainer.data.prepare import PreparedData
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.distributed.workers import Workers
from trainer.engines.step import Step
from trainer.lightning.callbacks import CallbackHook, hooks_for
from trainer.lightning.evaluation import LightningTest, LightningValidation
from trainer.lightning.loaders import as_data, combined, in_turn
from trainer.lightning.loop_hooks import (
    AfterValidation,
    BatchEnd,
    BatchStart,
    BeforeUpdate,
    LightningLoop,
    every_nth_batch,
)
from trainer.lightning.optimizers import ConfiguredOptimizers
from trainer.lightning.options import split_options
from trainer.lightning.overrides import check_kind, check_overrides, is_overridden, mentions, reads_batch_index
from trainer.lightning.stand_in import Given, StandInTrainer
from trainer.lightning.training_step import SelfSteppingTrainingStep, TrainingStep, attach
from trainer.networks.objective import BatchLoss
from trainer.scheduling.hook import Hook
from trainer.training.options import DistributedOptions, RunOptions

_PARTS_OF_THE_UPDATE = (
    "backward",
    "on_before_backward",
    "optimizer_step",
    "optimizer_zero_grad",
    "on_before_zero_grad",
)
_AFTER_EACH_BATCH = ("on_after_backward", "on_train_batch_end")
_BEFORE_UPDATE = ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping")
_TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class LightningJob:
    """Sets the module up as Lightning would, as far as its optimizers. `arguments` are then those of a `Trainer`."""

    def __init__(
        self,
        module: Any,
        loaders: Mapping[str, Any],
        datamodule: Any,
        callbacks: Any,
        options: Mapping[str, Any],
        out: Path | None,
    ) -> None:
        """`loaders` has those that the user gave for "train", "val" and "test", or None."""
        check_kind(module, "LightningModule", "module")
        check_overrides(module)
        if datamodule is not None:
            check_kind(datamodule, "LightningDataModule", "datamodule")
            if any(each is not None for each in loaders.values()):
                raise UsageError("give either loaders or a datamodule, and not both")
        if "max_steps" in options and not module.automatic_optimization:
            raise UsageError(
                "max_steps counts each optimizer's steps under manual optimization; give steps, in batches"
            )
        self.options, loop_options = split_options(options)
        own = {name: value for name, value in self.options.items() if name != "distributed" and value is not None}
        with error_context("distributed"):
            self._distribution = construct(DistributedOptions, dict(self.options.get("distributed") or {}), None)
        workers = Workers.connect(self._distribution.timeout)
        given = self._given = Given(module, datamodule, loop_options, construct(RunOptions, own, None), workers)
        trainer = self._trainer = given.first = given.active = StandInTrainer(given)
        attach(trainer, module)
        trainer.use_folder(out)
        if datamodule is not None:
            datamodule.trainer = trainer
        self._callback_hooks = hooks_for(self._all_callbacks(callbacks), loop_options.log_every_n_steps, bool(out))
        trainer.callback_hooks = [each for each in self._callback_hooks.values() if isinstance(each, CallbackHook)]

        built_for = trainer.length_reads = list[str]()
        self.data = self._set_up(loaders)
        self._loop = LightningLoop(trainer, ConfiguredOptimizers(trainer), built_for)
        optimizers = trainer.optimizers
        self.optimizers = optimizers[0] if len(optimizers) == 1 else {str(n): each for n, each in enumerate(optimizers)}
        self._steps_itself = self._why_it_steps_itself()
        self.loss = self._make_loss()

    def _all_callbacks(self, callbacks: Any) -> list[Any]:
        """The module's own take the place of given ones of the same classes."""
        own = self._given.module.configure_callbacks() or []
        given, own = (list(each) if isinstance(each, Sequence) else [each] for each in (callbacks or [], own))
        return [each for each in given if not any(isinstance(other, type(each)) for other in own)] + own

    def _set_up(self, loaders: Mapping[str, Any]) -> PreparedData:
        given = self._given
        module, datamodule, options = given.module, given.datamodule, given.options
        owners = [each for each in (datamodule, module) if each is not None]
        for owner in owners if given.workers.rank == 0 else ():
            owner.prepare_data()
        given.workers.gather(None)
        self._trainer.set_up("fit")
        module.configure_model()

        def loader_for(stage: str) -> Any:
            source = next((each for each in owners if is_overridden(each, f"{stage}_dataloader")), None)
            if loaders[stage] is not None or source is None:
                return loaders[stage]
            return getattr(source, f"{stage}_dataloader")()

        given.loaders = {"train": loader_for("train"), "test": loaders["test"]}
        if given.loaders["train"] is None:
            raise UsageError("there is no training data; give a loader or a datamodule, or write train_dataloader")
        for stage, name in (("val", "validation_step"), ("test", "test_step")):
            if loaders[stage] is not None and not is_overridden(module, name):
                raise UsageError(f"a loader is given for {type(module).__name__}.{name}, which it lacks")
        if is_overridden(module, "validation_step") and options.limit_val_batches:
            given.loaders["val"] = loader_for("val")
        with error_context("data.train"):
            train = as_data(combined(given.loaders["train"], module), options.limit_train_batches, module)
        with error_context("data.validation"):
            validation = [
                as_data(each, options.limit_val_batches, module) for each in in_turn(given.loaders.get("val"))
            ]
        given.sets = {"train": [train], "val": validation}
        named = {f"validation_{number}" if number else "validation": each for number, each in enumerate(validation)}
        return PreparedData({"train": train, **named}, Pipeline())

    def _why_it_steps_itself(self) -> str:
        """Returns what makes the module's own code run the update, or "" if the engine can."""
        trainer = self._trainer
        if not trainer.model.automatic_optimization:
            return "manual optimization"
        names = _PARTS_OF_THE_UPDATE + (_AFTER_EACH_BATCH if trainer.accumulate_grad_batches > 1 else ())
        return next((name for name in names if trainer.is_listened_to(name)), "")

    def _make_loss(self) -> BatchLoss:
        given = self._given
        trainer = self._trainer
        clips = given.options.gradient_clip_val
        if given.workers.count > 1 and self._distribution.strategy != "ddp":
            raise UsageError('a Lightning module is trained on several workers only with strategy = "ddp"')
        if not self._steps_itself:
            if clips and not is_overridden(given.module, "configure_gradient_clipping"):
                self.options[f"clip_{given.options.gradient_clip_algorithm or 'norm'}"] = clips
            return BatchLoss(TrainingStep(given, keeps_outputs=trainer.is_listened_to("on_train_batch_end")))
        is_manual = not given.module.automatic_optimization
        obstacles = {
            "several workers": given.workers.count > 1,
            'precision = "float16"; use "bfloat16"': given.run_options.precision == "float16",
            "compile": given.run_options.compile,
            "accumulate; add the gradients up in training_step": is_manual and trainer.accumulate_grad_batches > 1,
            "clipping; call self.clip_gradients in training_step": is_manual and clips,
        }
        if obstacle := next((name for name, is_there in obstacles.items() if is_there), None):
            raise UsageError(f"{self._steps_itself} is not supported together with {obstacle}")
        return SelfSteppingTrainingStep(given).loss

    # Once there is a `Trainer`.

    def connect(self, step: Step) -> None:
        self._given.scheduled = step.optimizers
        for each in step.optimizers:
            each.rates.takes_writes_as_scheduled = True
        if self._given.run_options.accumulate > 1 or self._given.workers.count > 1:
            step.updates[0].objective.is_summed = True  # `TrainingStep` has divided the loss.

    def validation(self, name: str, data: str, network: str, batch_size: int | None) -> LightningValidation:
        if batch_size is not None:
            raise UsageError("a Lightning module is validated with its loader's batches; leave batch_size out")
        if not is_overridden(self._given.module, "validation_step"):
            raise UsageError(f"{type(self._given.module).__name__} has no validation_step")
        return LightningValidation(self._given, name, None if data == "validation" else data, network)

    def validations(self) -> dict[str, LightningValidation]:
        given = self._given
        found: dict[str, LightningValidation] = {}
        if given.sets["val"]:
            found["validation"] = self._scheduled_validation()
        sources = (is_overridden(each, "test_dataloader") for each in (given.datamodule, given.module))
        has_test_data = given.loaders["test"] is not None or any(sources)
        if is_overridden(given.module, "test_step") and has_test_data and given.options.limit_test_batches:
            found["test"] = LightningTest(given, "test")
        return found

    def _scheduled_validation(self) -> LightningValidation:
        hook = LightningValidation(self._given, "validation")
        options = self._given.options
        interval, epochs = options.val_check_interval, options.check_val_every_n_epoch
        batches, accumulate = self._trainer.num_training_batches, self._trainer.accumulate_grad_batches
        if isinstance(interval, float) and interval == 1:
            return hook.scheduled(every=f"{epochs or 1} epochs" if (epochs or 1) > 1 else "1 epoch")
        if isinstance(interval, float) and math.isinf(batches):
            raise UsageError("val_check_interval is a share of a loader that has no length; give a number of batches")
        count = interval if isinstance(interval, int) else max(1, int(batches * interval))
        if count % accumulate or (epochs is None and accumulate > 1 and batches % accumulate):
            raise UsageError(
                f"val_check_interval = {count} batches would fall inside a step of {accumulate}; change it"
            )
        if epochs is None:
            return hook.scheduled(every=f"{count // accumulate} steps")
        if count > batches:
            raise UsageError(f"val_check_interval = {count} is more than an epoch; add check_val_every_n_epoch=None")
        hook.only_when(functools.partial(every_nth_batch, count))
        stride = 1 if math.isinf(batches) else math.gcd(count // accumulate, math.ceil(batches / accumulate))
        return hook.scheduled(every=f"{stride} steps")

    def hooks(self) -> dict[str, Hook]:
        """Returns the hooks that come after the validations, by name."""
        given = self._given
        trainer = self._trainer
        module = given.module
        configs = trainer.lr_scheduler_configs if module.automatic_optimization else []
        hooks: dict[str, Hook] = {}

        transfers = any(is_overridden(each, name) for each in (module, given.datamodule) for name in _TRANSFER)
        needs_index = reads_batch_index(module, "training_step") or mentions(module, "is_last_batch")
        if self._steps_itself or transfers or needs_index or trainer.is_listened_to("on_train_batch_start"):
            hooks["lightning_batch_start"] = BatchStart(given)
        if not self._steps_itself and trainer.is_listened_to(*_BEFORE_UPDATE):
            hooks["lightning_before_update"] = BeforeUpdate(given)

        has_listeners = trainer.is_listened_to("on_train_batch_end")
        every = ["1 epoch"] if configs else []
        if has_listeners or any(each.interval == "step" for each in configs):
            every = ["1 step", "1 epoch"]
        elif given.options.logger not in (None, True, False):
            every.append(f"{given.options.log_every_n_steps} steps")
        if every:
            hooks["lightning_batch_end"] = BatchEnd(given, has_listeners).scheduled(every=every)

        may_stop_in_step = mentions(module, "should_stop") or any(each != "lightning_batch_end" for each in hooks)
        if (
            may_stop_in_step
            or has_listeners
            or any(each.interval == "step" and each.reduce_on_plateau for each in configs)
        ):
            hooks["lightning_after_validation"] = AfterValidation(given).scheduled(every="1 step")
        elif given.sets["val"]:
            hooks["lightning_after_validation"] = AfterValidation(given).scheduled(every="write")
        return hooks | {"lightning": self._loop} | self._callback_hooks
