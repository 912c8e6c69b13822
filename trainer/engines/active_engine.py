"""The engine that is in use during a `fit`, and the fallback to the next one when it cannot go on."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.modules import preserve_buffers
from trainer.core.randomness import fork_rng
from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher
from trainer.engines.choice import EngineChoice
from trainer.engines.step import Step, Update
from trainer.native.tensors import UnsupportedError
from trainer.networks.loss_result import LossResult
from trainer.networks.objective import SelfSteppingLoss
from trainer.optim.unfreezing import UnfrozenParameters
from trainer.scheduling.state import Counters
from trainer.scheduling.step_hooks import StepHooks

_MOST_DRY_RUNS = 24


class ActiveEngine:
    """Wraps those methods of an `Engine` that may raise `UnsupportedError`, and replaces the engine if one does.

    The other methods are called on `current`, which must be read again after a call of one of these.
    """

    def __init__(
        self,
        step: Step,
        batcher: Batcher,
        choice: EngineChoice,
        hook_phases: Mapping[str, str],
        counters: Counters,
        unfrozen: UnfrozenParameters,
    ) -> None:
        self._step = step
        self._batcher = batcher
        self._choice = choice
        self._counters = counters
        self._unfrozen = unfrozen
        self._has_logged = False
        unfrozen.add_to_optimizer()
        self.current = choice.choose(step, batcher, hook_phases)

    def log_choice(self) -> None:
        """Logs the engine and why it was chosen, once. If only some steps can confirm it, `after_step` does that."""
        if self.current.is_confirmed and not self._has_logged:
            self._has_logged = True
            logger.info(f"{self._choice.name} engine: {self._choice.reason}")

    def dry_run(self) -> None:
        """Confirms the engine without a step, by forward passes that leave no trace in the buffers or in the choice."""
        data = self._batcher.data
        if self.current.is_confirmed or not data.is_repeatable:
            return
        # A pass may fail for lack of a hook that makes the batch fit the network.
        with fork_rng(), preserve_buffers(self._step.network), self._choice.preserving_state(), suppress(RuntimeError):
            batch = next(data.batches(self._batcher.batch_size))
            self.current.refresh()
            for _ in range(_MOST_DRY_RUNS):
                for update in self._step.updates:
                    with update.objective.preserving_buffers():
                        self._forward(update, batch, (), logs=False)
                try:
                    self.current.after_step()
                except UnsupportedError as why:
                    self._fall_back(why, logs=False)
                if self.current.is_confirmed:
                    return

    def run_fused(self, steps: int, hooks: StepHooks | None, hooks_have_run: bool) -> tuple[int, dict[str, Any]]:
        """Catches up with what hooks have changed, and makes up to `steps` fused steps, as `Engine.run_fused` does.

        It makes none if `hooks` look inside the coming step.
        """
        if hooks and (missing := hooks.phases.difference(self.current.phases)):
            self._fall_back(UnsupportedError(f"a hook runs in the {min(missing)} phase"))
        if hooks_have_run:
            self._unfrozen.add_to_optimizer()
            self.current.refresh()
        return (0, {}) if hooks else self.current.run_fused(steps, self._counters.step)

    def forward(self, update: Update, batch: Batch, activations: Sequence[str]) -> tuple[LossResult, dict[str, Tensor]]:
        return self._forward(update, batch, activations, logs=True)

    def _forward(
        self, update: Update, batch: Batch, activations: Sequence[str], logs: bool
    ) -> tuple[LossResult, dict[str, Tensor]]:
        while True:
            # The native engine leaves a loss that takes gradients to the next, and would not fuse steps with this hook.
            is_watched = self._choice.name != "native" and not isinstance(update.objective.loss, SelfSteppingLoss)
            try:
                with register_optimizer_step_pre_hook(self._refuse_step) if is_watched else nullcontext():
                    return self.current.forward(update, batch, self._counters.step, activations)
            except UnsupportedError as why:
                self._fall_back(why, logs)

    def _refuse_step(self, optimizer: Optimizer, *_: Any) -> None:
        if any(optimizer is each.optimizer for each in self._step.optimizers):
            raise UsageError(
                "the network or the loss calls the optimizer's step(), so each update would be made twice, and "
                "validation would train; return the loss, and leave backward() and step() to the Trainer"
            )

    def after_step(self) -> None:
        try:
            self.current.after_step()
        except UnsupportedError as why:
            self._fall_back(why)
        self.log_choice()

    def _fall_back(self, why: UnsupportedError, logs: bool = True) -> None:
        """Goes on with the next engine. The gradients of the step's earlier micro-batches stay in `grad`."""
        self.current.close()
        self.current = self._choice.fall_back(self._step, self._batcher, why)
        if logs and self._has_logged:
            logger.info(f"step {self._counters.step + 1}: moving to the {self._choice.name} engine: {why}")
        self.current.refresh()
