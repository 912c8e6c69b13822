"""Notices when no gradient reaches an optimizer."""

from dataclasses import replace

from trainer.core.log import logger
from trainer.engines.engine import Engine
from trainer.engines.step import Step, Update
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.scheduling.state import Counters


class GradientFlowCheck:
    def __init__(self, step: Step, counters: Counters, warns: bool) -> None:
        self._counters = counters
        self._has_several_optimizers = len(step.optimizers) > 1
        self._unchecked = set(step.optimizers if warns else ())

    def check(self, update: Update, engine: Engine) -> None:
        """Records whether the run has had any gradient, and warns of an optimizer whose first step has none.

        That is no error, since a later batch may take another path through the network.
        """
        if not self._counters.has_learnt:
            self._counters.has_learnt = bool(engine.gradients(update))
        if not self._unchecked:
            return
        for optimizer in update.optimizers:
            if optimizer in self._unchecked:
                self._unchecked.remove(optimizer)
                if not engine.gradients(replace(update, optimizers=(optimizer,))):
                    self._warn_unless_frozen(optimizer)

    def _warn_unless_frozen(self, optimizer: ScheduledOptimizer) -> None:
        if any(parameter.requires_grad for parameter in optimizer.parameters()):
            whose = f"optimizers.{optimizer.name}" if self._has_several_optimizers else "the optimizer"
            logger.warning(
                f"no parameter of {whose} got a gradient at step {self._counters.step + 1}, so none was changed; "
                "look for a detach() or a no_grad() between them and the loss"
            )
