"""Calls a module's `configure_optimizers`, and steps the schedulers that it returns."""

import copy
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.hooks.torch_schedule import plain_arguments
from trainer.lightning.overrides import lightning_module
from trainer.lightning.stand_in import StandInTrainer
from trainer.registry.learning_rates import LearningRates


class ConfiguredOptimizers:
    """`configure_optimizers` may read the run's length, which only `fit` gives. It is then called once more."""

    def __init__(self, trainer: StandInTrainer) -> None:
        self._trainer = trainer
        trainer.given.optimizers = self._configure()
        self._first_groups = [_settings_of(each) for each in trainer.optimizers]
        self._aliases: list[Any] = []  # A scheduler's patch of `step` has only a weak reference to its optimizer.

    def _configure(self) -> list[Any]:
        trainer = self._trainer
        parsers = lightning_module(trainer.lightning_module, "core.optimizer")
        trainer.length_reads = []
        try:
            optimizers, trainer.lr_scheduler_configs = parsers._init_optimizers_and_lr_schedulers(trainer.model)
        finally:
            self._reads_length = bool(trainer.length_reads)
            trainer.length_reads = None
        if isinstance(optimizers[0], parsers._MockOptimizer):
            raise UsageError("configure_optimizers returned None, so nothing would be trained; return an optimizer")
        self._length = trainer.length
        self._arguments = [plain_arguments(each.scheduler.state_dict()) for each in trainer.lr_scheduler_configs]
        return list(optimizers)

    def prepare(self) -> None:
        """Fits the optimizers to the length that the run now has."""
        trainer = self._trainer
        if self._reads_length and (self._length != trainer.length or not trainer.step):
            self._configure_again()
        wrap = lightning_module(trainer.lightning_module, "core.optimizer").LightningOptimizer._to_lightning_optimizer
        trainer.strategy._lightning_optimizers = [wrap(each, trainer.strategy) for each in trainer.optimizers]
        for each in trainer.optimizers:
            vars(each)["_opt_called"] = True  # The native engine never calls `step`, and torch would warn of that.

    def _configure_again(self) -> None:
        """The run keeps its optimizers, and the new ones become other names for them."""
        trainer = self._trainer
        states = self.state_dict()
        self._aliases = self._configure()
        shapes = [[len(group["params"]) for group in each.param_groups] for each in self._aliases]
        if shapes != [[group["params"] for group in groups] for groups in self._first_groups]:
            raise UsageError("configure_optimizers gives other groups for this length; give from_lightning the length")
        for new, scheduled, first in zip(self._aliases, trainer.given.scheduled, self._first_groups, strict=True):
            old = scheduled.optimizer
            if not trainer.step:
                base = scheduled.rates.base()
                is_edited = base != first[0].get("initial_lr", first[0].get("lr"))
                for group, fresh, before in zip(old.param_groups, _settings_of(new), first, strict=False):
                    group.update({key: value for key, value in fresh.items() if value != before.get(key)})
                scheduled.rates.restore(LearningRates(new).state_dict())
                if is_edited:
                    scheduled.rates.set_base(base)
                first[:] = _settings_of(new)
            new.__dict__ = old.__dict__
        if trainer.step:  # As when Lightning resumes a run with another length.
            self.load_state_dict(states)

    def step_schedulers(self, interval: str, on_plateau: bool) -> None:
        """Steps those of that interval that follow a logged value, or else those that do not."""
        trainer = self._trainer
        count = (trainer.batch_index if interval == "step" else trainer.current_epoch) + 1
        for config in trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else ():
            if (config.interval, config.reduce_on_plateau) != (interval, on_plateau) or count % config.frequency:
                continue
            value = trainer.callback_metrics.get(config.monitor) if on_plateau else None
            if on_plateau and value is None:
                if not config.strict:
                    continue
                hint = suggestion(config.monitor, trainer.callback_metrics)
                raise UsageError(f"the scheduler monitors {config.monitor!r}, which has not been logged; {hint}")
            with trainer.given.scheduled[0].rates.as_scheduled():
                trainer.call_module("lr_scheduler_step", config.scheduler, value)

    def state_dict(self) -> dict[str, Any]:
        states = [each.scheduler.state_dict() for each in self._trainer.lr_scheduler_configs]
        return {"schedulers": states, "made": self._arguments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A scheduler's state holds its arguments too, so loading that would silently undo a changed one."""
        configs = self._trainer.lr_scheduler_configs
        is_changed = len(configs) != len(state["schedulers"]) or (
            not self._reads_length
            and any(
                now.get(name, value) != value
                for now, then in zip(self._arguments, state["made"], strict=True)
                for name, value in then.items()
            )
        )
        if is_changed:
            raise UsageError("the module's schedulers are not made as they were; undo that, or start a new run")
        for config, saved in zip(configs, state["schedulers"], strict=True):
            config.scheduler.load_state_dict(copy.deepcopy(saved))


def _settings_of(optimizer: Any) -> list[dict[str, Any]]:
    """Returns a copy of each group, with the number of its parameters in their place."""
    return [group | {"params": len(group["params"])} for group in optimizer.param_groups]
