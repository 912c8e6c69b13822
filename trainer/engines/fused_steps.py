"""Makes many steps in one call of the extension, which gathers each batch from the data's own arrays."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import RowBatcher
from trainer.engines.engine import CALL_SECONDS
from trainer.engines.step import Step
from trainer.native.optimizers import NativeOptimizer
from trainer.native.program import Noise, Program
from trainer.native.replaying.replay import Replay, Signature
from trainer.native.replaying.whole_calls import Outcome, WholeCalls
from trainer.native.structure import describe
from trainer.native.tensors import UnsupportedError
from trainer.optim.optimizer import ScheduledOptimizer

_MOST_FACTORS = 8192


@dataclass(eq=False)
class FusedProgram:
    """A replay that is fed from the arrays, for batches of one size."""

    outcome: Outcome
    replay: Replay
    program: Program
    rows: int
    memory: object  # the arena's, when it was offered
    losses: object = None  # those of the epoch that its executable has been given
    optimizer: NativeOptimizer | None = None  # It is None until the replay and the optimizer have been checked.


class FusedSteps:
    """It needs one loss, one optimizer that has a kernel, one batch for each step, and data in arrays.

    A step that was made phase by phase offers its replay. The fused steps that follow give the bits that it would.
    """

    def __init__(self, step: Step, batcher: RowBatcher, calls: WholeCalls) -> None:
        self._scheduled = step.optimizers[0]
        self.is_possible = len(step.optimizers) == 1 and batcher.accumulate == 1
        self._batcher = batcher
        self._calls = calls
        self._programs: dict[int, FusedProgram] = {}  # by the rows of a batch
        self._arrays: list[Tensor] = []
        self._layouts: list[object] = []  # of those arrays, when they were bound
        self._order: NDArray[np.int64] = np.zeros(0, np.int64)  # this worker's rows, from where the epoch was begun
        self._array_rows = self._order  # where those lie in the arrays
        self._losses: NDArray[np.float32] = np.zeros(0, np.float32)  # [step from there]
        self._norms = self._losses  # of their gradients
        self._last_step = 0  # the latest fused one of those steps
        self._has_failed = False
        self._last_optimizer: NativeOptimizer | None = None

    def forget(self) -> None:
        self._programs = {}

    def mark_unchecked(self) -> None:
        """Notes that hooks have run, and may have changed anything."""
        for each in self._programs.values():
            each.optimizer = None

    def begin_epoch(self, losses: NDArray[np.float32], norms: NDArray[np.float32]) -> None:
        self._losses = losses
        self._norms = norms
        if self.is_possible and self._batcher.data.arrays():
            order = self._batcher.own_rows()
            self._order = order.numpy()
            self._array_rows = self._batcher.data.array_rows(order).numpy()
        self.mark_unchecked()

    def _current_layouts(self) -> list[object]:
        arrays = self._batcher.data.arrays()
        return [(each.data_ptr(), each.shape, each.stride()) for each in arrays[1]] if arrays else []

    def offer(self, outcome: Outcome, signature: Signature, optimizer: NativeOptimizer | None) -> bool:
        """Keeps a batch's replay for later steps and returns True, if the arrays give batches just like that one."""
        self._has_failed = False
        self._last_optimizer = optimizer
        rows = len(signature.inputs[0]) if signature.inputs and signature.inputs[0].ndim else 0
        known = self._programs.pop(rows, None)
        if not (self.is_possible and optimizer and rows and outcome.replay and outcome.program and len(self._order)):
            return False
        if known and known.replay is outcome.replay and known.memory is self._calls.arena.memory:
            self._programs[rows] = known
        elif not self._reads_rate(outcome.replay) and (feeds := self._feeds(outcome.replay, signature, rows)):
            outcome.program.executable.set_feeds(feeds, min(map(len, self._arrays)), rows)
            self._programs[rows] = FusedProgram(
                outcome, outcome.replay, outcome.program, rows, self._calls.arena.memory
            )
        return rows in self._programs

    def _reads_rate(self, replay: Replay) -> bool:
        """Returns whether the user's code reads a learning rate that the schedule may change within a call."""
        groups = self._scheduled.optimizer.param_groups if self._scheduled.factor else []
        rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = object()
        is_read = bool(groups and replay.changed())
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        return is_read

    def _feeds(self, replay: Replay, signature: Signature, rows: int) -> list[tuple[int, int, int, int]] | None:
        """Returns the address, the row's bytes, the stride and the buffer of each input."""
        found = self._batcher.data.arrays()
        if not found or replay.plan.results[replay.template["loss"].place].dtype is not torch.float32:
            return None
        if self._layouts != (layouts := self._current_layouts()):
            self.forget()
        self._layouts = layouts
        self._arrays = found[1]
        whole = found[0]
        sample = self._batch_of(self._order[:rows]) if len(self._order) >= rows else None
        arrays: list[Tensor] = []
        try:
            describe((whole.inputs, None if self._batcher.data.spec.whole else whole.targets), arrays)
            is_alike = (
                sample
                and describe((sample.inputs, None if self._batcher.data.spec.whole else sample.targets), [])
                == signature.structure[1]
            )
        except UnsupportedError:
            return None
        if not is_alike:  # A hook has changed the batch.
            return None
        array_of = {id(tensor): array for tensor, array in zip(signature.tensors, arrays, strict=True)}
        feeds = []
        for tensor, view in zip(signature.inputs, replay.graph.inputs, strict=True):
            array = array_of[id(tensor)]
            if array.dtype is not view.dtype or not array[0].is_contiguous() or not view.is_dense(range(view.rank)):
                return None
            feeds.append((array.data_ptr(), array[0].nbytes, array.stride(0) * array.itemsize, view.buffer))
        return feeds

    def next_program(
        self, optimizer_for: Callable[[ScheduledOptimizer], NativeOptimizer | None]
    ) -> FusedProgram | None:
        """Returns the program for the coming step, or None if that must be made phase by phase."""
        left = len(self._order) - self._position * self._batcher.batch_size
        fused = self._programs.get(min(left, self._batcher.batch_size))
        if not fused or self._has_failed or self._scheduled.period > 1 or self._calls.limit.pending_obstacle:
            return None
        if self._scheduled.phase.is_limited:
            return None
        if fused.replay.is_due or fused.memory is not self._calls.arena.memory:
            return None
        if not fused.optimizer:
            if fused.replay.changed() or self._layouts != self._current_layouts():
                del self._programs[fused.rows]
                return None
            # An optimizer that has changed may have other parameters, whose gradients this replay lacks.
            if optimizer_for(self._scheduled) is self._last_optimizer:
                fused.optimizer = self._last_optimizer
        return fused if fused.optimizer else None

    @property
    def _position(self) -> int:
        return len(self._losses) - self._batcher.ready

    def run(self, fused: FusedProgram, steps: int, noise: Noise) -> tuple[int, bool]:
        """Returns how many steps it has made, and whether it has stopped at one that is out of the ordinary.

        The parameters' `grad` must be the program's.
        """
        optimizer = fused.optimizer
        assert optimizer
        if not optimizer.take_gradients(fused):
            return 0, True
        position = self._position
        first_row = position * self._batcher.batch_size
        steps = min(steps, (len(self._order) - first_row) // fused.rows, fused.replay.review_at - fused.replay.count)
        if fused.losses is not self._losses:
            fused.losses = self._losses
            loss = fused.outcome.borrow("loss")
            fused.program.executable.set_epoch(self._array_rows, self._losses, self._norms, loss.data_ptr())
        factors = []
        if factor := self._scheduled.factor:
            steps = min(steps, _MOST_FACTORS)
            factors = list(map(factor, range(noise.step, noise.step + steps)))
        rates = self._scheduled.rates.before_factor()
        made = range(position, position + steps)
        count, self._has_failed = fused.program.train(
            optimizer.core, made, first_row, noise, rates, factors, CALL_SECONDS
        )
        if count:
            self._last_step = position + count - 1
            fused.replay.count_passes(count)
            optimizer.increment_versions()
        return count, self._has_failed

    def _batch_of(self, rows: NDArray[np.int64]) -> Batch:
        return next(self._batcher.data.load([torch.from_numpy(rows)], 0))

    def last_batch(self) -> Batch:
        size = self._batcher.batch_size
        return self._batch_of(self._order[self._last_step * size :][:size])
