"""The engine that is in use during a `fit`, and the fallback to the torch engine when it cannot go on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from torch import Tensor

from trainer.core.log import logger
from trainer.core.modules import preserve_buffers
from trainer.core.randomness import fork_rng
from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher
from trainer.engines.choice import EngineChoice
from trainer.engines.step import Step, Update
from trainer.native.tensors import UnsupportedError
from trainer.networks.loss_result import LossResult
from trainer.optim.unfreezing import UnfrozenParameters
from trainer.scheduling.state import Counters
from trainer.scheduling.step_hooks import StepHooks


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
        unfrozen.add_to_optimizer()
        self.current = choice.choose(step, batcher, hook_phases)

    def log_choice(self) -> None:
        """Logs the engine and why it was chosen. If only a first step can confirm it, `after_step` does that."""
        if self.current.is_confirmed:
            logger.info(f"{self._choice.name} engine: {self._choice.reason}")

    def dry_run(self) -> None:
        """Confirms the engine without a step, by a forward pass that leaves no trace in the buffers."""
        data = self._batcher.data
        if self.current.is_confirmed or not data.is_repeatable:
            return
        # The pass may fail for lack of a hook that makes the batch fit the network.
        with fork_rng(), preserve_buffers(self._step.network), suppress(RuntimeError):
            batch = next(data.batches(self._batcher.batch_size))
            for update in self._step.updates:
                with update.objective.preserving_buffers():
                    self.current.forward(update, batch, 0, ())
            try:
                self.current.after_step()
            except UnsupportedError as why:
                self.current = self._choice.fall_back(self._step, self._batcher, why)

    def run_fused(self, steps: int, hooks: StepHooks | None, hooks_have_run: bool) -> int:
        """Catches up with what hooks have changed, makes up to `steps` fused steps, and returns how many.

        It makes none if `hooks` look inside the coming step.
        """
        try:
            if hooks and (missing := hooks.phases.difference(self.current.phases)):
                raise UnsupportedError(f"a hook runs in the {min(missing)} phase")
            if hooks_have_run:
                self._unfrozen.add_to_optimizer()
                self.current.refresh()
            return 0 if hooks else self.current.run_fused(steps, self._counters.step)
        except UnsupportedError as why:
            self._fall_back(why)
            return 0

    def forward(self, update: Update, batch: Batch, activations: Sequence[str]) -> tuple[LossResult, dict[str, Tensor]]:
        try:
            return self.current.forward(update, batch, self._counters.step, activations)
        except UnsupportedError as why:
            self._fall_back(why)
            return self.current.forward(update, batch, self._counters.step, activations)

    def after_step(self) -> None:
        was_confirmed = self.current.is_confirmed
        try:
            self.current.after_step()
        except UnsupportedError as why:
            self._fall_back(why, logs=was_confirmed)
        if not was_confirmed:
            self.log_choice()

    def _fall_back(self, why: UnsupportedError, logs: bool = True) -> None:
        previous = self.current
        self.current = self._choice.fall_back(self._step, self._batcher, why)
        if logs:
            logger.info(f"step {self._counters.step + 1}: moving to the torch engine: {why}")
        self.current.refresh()
        self.current.zero_grad()
        previous.transfer_gradients()
