"""What the native and the hybrid engine share: where they can run, dropout's noise, and the optimizers' updates."""

from collections.abc import Callable

from torch import Tensor

from trainer.data.batching.batchers import Batcher
from trainer.engines.engine import EngineOptions
from trainer.engines.step import Step, Update
from trainer.engines.torch_engine import TorchEngine
from trainer.native.muon import MuonUpdates
from trainer.native.optimizers import NativeOptimizer, groups_of
from trainer.native.program import Noise
from trainer.native.tensors import UnsupportedError, check_installed
from trainer.optim.clipping import clip_gradients
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.optim.state import create_state


class KernelEngine(TorchEngine):
    """The torch engine, with the kernels' update for each optimizer that has one."""

    precisions: tuple[str, ...]

    def __init__(self, step: Step, batcher: Batcher, options: EngineOptions) -> None:
        super().__init__(step, batcher, options)
        if step.precision.device.type != "cpu":
            raise UnsupportedError(f"the device is {step.precision.device}")
        if step.precision.name not in self.precisions or step.compile:
            raise UnsupportedError("compile is on" if step.compile else f"the precision is {step.precision.name}")
        check_installed()
        self.is_confirmed = False
        self._noise = Noise(batcher.own_seed, step=-1)  # of the last pass
        self._optimizers: dict[ScheduledOptimizer, NativeOptimizer] = {}
        self._muon = MuonUpdates()
        # Replicas must round alike, and one may be on the torch engine.
        self._may_update_natively = step.strategy.replicas.count == 1

    def next_noise(self, step: int, rows: int) -> Noise:
        """Returns what dropout's masks are made from in one more pass of that step, over a batch of so many rows."""
        last = self._noise
        first_sample = last.first_sample + last.samples if step == last.step else 0
        self._noise = Noise(last.seed, step, first_sample, max(1, rows))
        return self._noise

    def native_optimizer(self, scheduled: ScheduledOptimizer) -> NativeOptimizer | None:
        """Returns the optimizer's update as it is now, or None if only torch can make it."""
        if not self._may_update_natively:
            return None
        clipping = (scheduled.clipping.norm, scheduled.clipping.value)
        native = self._optimizers.get(scheduled)
        if native and native.is_current(*clipping):
            return native
        self._optimizers.pop(scheduled, None)
        try:
            groups_of(scheduled.optimizer)
            create_state(scheduled.optimizer)
            self._optimizers[scheduled] = NativeOptimizer(scheduled.optimizer, *clipping)
        except UnsupportedError:
            return None
        return self._optimizers[scheduled]

    def step_optimizers(self, update: Update, loss: Tensor, closure: Callable[[], Tensor], skip: Tensor | None) -> None:
        for scheduled in update.optimizers:
            native = self.native_optimizer(scheduled)
            if native and native.take_gradients():
                native.update()
            elif self._may_update_natively and self._muon.can_step(scheduled.optimizer):
                clip_gradients(scheduled.parameters(), scheduled.clipping)
                self._muon.step(scheduled.optimizer)
            else:
                self.expose_gradients()
                scheduled.step(loss, closure, skip)
