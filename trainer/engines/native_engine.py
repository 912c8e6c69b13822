"""The engine that makes whole steps in C++, on the same tensors that the torch engine would use."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainer.core.containers import find_nested
from trainer.core.labels import check_labels
from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher, RowBatcher
from trainer.data.batching.datasets import ArrayData
from trainer.engines.engine import CALL_SECONDS, Engine, EngineOptions
from trainer.engines.native_data import NativeData
from trainer.engines.native_losses import check_loss, output_of, targets_of
from trainer.engines.native_step import NativeStep
from trainer.engines.step import Step, Update
from trainer.native import core
from trainer.native.capture.reach import hook_tables
from trainer.native.capture.recording import FAULT, Recording
from trainer.native.costs import check_gain
from trainer.native.optimizers import groups_of
from trainer.native.tensors import UnsupportedError, check_installed, samples
from trainer.networks.activations import layers_matching
from trainer.networks.forward_calls import forward_arguments
from trainer.networks.loss_result import LossResult
from trainer.networks.losses import class_axis

_MAX_FACTORS = 8192


def check_device(step: Step) -> None:
    """Raises `UnsupportedError` unless the native kernels can be used at all with this device and precision."""
    precision = step.precision
    if precision.device.type != "cpu":
        raise UnsupportedError(f"the device is {precision.device}")
    if precision.name != "float32" or step.compile:
        raise UnsupportedError("compile is on" if step.compile else f"the precision is {precision.name}")
    check_installed()


class NativeEngine(Engine):
    phases = ("batch", "gradients")

    def __init__(self, step: Step, batcher: Batcher, options: EngineOptions) -> None:
        check_device(step)
        data = batcher.data
        obstacles = {
            "the loss runs the network itself": data.spec.whole and len(step.optimizers) == 1,
            "the optimizer skips steps": step.optimizers[0].period > 1,
            "its loss has a name": bool(step.updates[0].name) and len(step.updates) == 1,
            "there are several optimizers": len(step.optimizers) > 1,
            "the training data is not arrays in memory": not isinstance(data, ArrayData),
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            raise UnsupportedError(reason)
        assert isinstance(data, ArrayData) and isinstance(batcher, RowBatcher)
        self._network = step.network
        self._objective = step.updates[0].objective
        self._scheduled = step.optimizers[0]
        self._data = data
        self._batcher = batcher
        self._recordings = options.recordings
        self._batch_size = min(batcher.batch_size, data.size)
        self._order = torch.zeros(0, dtype=torch.int64)  # this worker's rows, from where the epoch was begun
        self._losses: NDArray[np.float32] = np.zeros(0, np.float32)  # [step from there]
        self._last_step = 0  # the latest fused one of those steps
        self._loss_factor = 1.0  # the factor on the next micro-batch's loss
        self._samples_done = 0  # the step's samples before that micro-batch
        self._exposed: list[Tensor] = []  # the parameters whose `grad` hooks may have changed
        self._bind()
        if options.must_be_faster:
            check_gain(self._recording, self._batch_size, "step")
        self._verify(self._batch_size)
        if step.strategy.replicas.count > 1:
            raise UnsupportedError('"ddp" shares the gradients; strategy = "merge" would train natively, faster')

    # Binding is done once, and again when a hook has replaced something.

    def _recorded(self, inputs: Any, layers: Sequence[nn.Module] = ()) -> tuple[Recording, Sequence[Tensor]]:
        return self._recordings.get(*forward_arguments(self._network, inputs), layers)

    def _bind(self) -> None:
        loss = self._objective.loss
        groups_of(self._scheduled.optimizer)  # It raises for an optimizer that the kernels lack.
        check_loss(loss)
        tables = [*hook_tables(loss, "the loss"), vars(self._data)]
        tables += [each for each in (self._data.inputs, self._data.targets) if isinstance(each, dict)]
        self._recording, self._inputs = self._recorded(self._data.inputs)
        targets = targets_of(loss, output_of(self._recording)[1], self._data.targets, self._data.size)
        self._sources = NativeData([*self._inputs, *find_nested(self._data.targets, Tensor)], [*self._inputs, *targets])
        self._fused = self._program(self._recording, targets)
        if not self._samples_done:  # Otherwise the step's gradients so far would be lost.
            self._current = self._fused
        self._bind_epoch()
        self._structure = core.Watch(tables, "")

    def _program(self, recording: Recording, targets: list[Tensor]) -> NativeStep:
        found: NativeStep | None = recording.derived.pop("step", None)
        if not (found and found.matches(self._objective.loss, targets) and found.refresh()):
            found = NativeStep(recording, self._objective.loss, targets, self._scheduled, self._batch_size)
        recording.derived["step"] = found
        return found

    def _bind_epoch(self) -> None:
        self._fused.core.set_epoch(
            self._sources.arrays, self._order.numpy(), self._batch_size, self._batcher.accumulate, self._losses
        )

    def _verify(self, size: int) -> None:
        """Checks the trace against torch for this size of batch, once."""
        if not self._recording.is_trusted(size):
            self._recording.trust([tensor[:size] for tensor in self._inputs])

    def refresh(self) -> None:
        if self._scheduled.period > 1:
            raise UnsupportedError("the optimizer skips steps")
        is_same = not self._structure.changed() and self._recording.is_current()
        if not (is_same and not self._sources.has_moved() and self._fused.refresh()):
            self._bind()

    # Fused steps.

    def begin_epoch(self, losses: NDArray[np.float32]) -> None:
        self._order = self._batcher.own_rows()
        self._losses = losses
        self._bind_epoch()

    def run_fused(self, steps: int, first_step: int) -> int:
        position = len(self._losses) - self._batcher.ready
        accumulate = self._batcher.accumulate
        rows_per_step = self._batch_size * accumulate
        left = len(self._order) - position * rows_per_step
        steps = min(steps, math.ceil(left / rows_per_step))  # Other workers may have the epoch's last samples.
        if steps <= 0 or (accumulate > 1 and not self._objective.counts_rows):
            return 0
        if self._sources.has_copies:
            steps = min(steps, self._sources.max_steps(rows_per_step))
            self._sources.copy_again(self._order.numpy()[position * rows_per_step :][: steps * rows_per_step])
        self._verify(self._batch_size)
        if steps * rows_per_step > left and left % self._batch_size:
            if steps > 1 and not self._recording.is_trusted(
                left % self._batch_size
            ):  # Torch may have to make that step.
                steps -= 1
            else:
                self._verify(left % self._batch_size)
        factors = []
        if factor := self._scheduled.factor:
            steps = min(steps, _MAX_FACTORS)
            factors = list(map(factor, range(first_step, first_step + steps)))
        noise = (self._batcher.own_seed, first_step, 0)
        rates = self._scheduled.rates.before_factor()
        done = self._fused.core.train(position, steps, noise, rates, factors, CALL_SECONDS, torch.get_num_threads())
        if done:
            self._last_step = position + done - 1
            self._recordings.calls = first_step + done
            self._recording.count(math.ceil(min(left, done * rows_per_step) / self._batch_size))
            self._fused.increment_versions()
        return done

    def last_batch_value(self, key: str) -> Any:
        rows_per_step = self._batch_size * self._batcher.accumulate
        rows = self._order[self._last_step * rows_per_step :][:rows_per_step].split(self._batch_size)[-1]
        if key == "outputs":
            return self._fused.outputs(len(rows))
        return torch.tensor(self._fused.core.last_loss()) if key == "loss" else getattr(self._data.take(rows), key)

    # A step phase by phase, which gives the fused one's bits.

    def zero_grad(self) -> None:
        self._loss_factor = 1.0
        self._samples_done = 0

    def set_loss_factor(self, factor: Any) -> None:
        self._loss_factor = float(factor)

    def forward(
        self, update: Update, batch: Batch, step: int, activations: Sequence[str]
    ) -> tuple[LossResult, dict[str, Tensor]]:
        self._recordings.calls = step
        loss = self._objective.loss
        self.refresh()
        layers = layers_matching(self._network, activations)
        recording, inputs = self._recorded(batch.inputs, list(layers.values()))
        recording.trust(inputs)
        rows = len(inputs[0])
        _, shape = output_of(recording)
        targets = targets_of(loss, shape, batch.targets, rows)
        program = self._program(recording, targets)
        if self._samples_done and program is not self._current:
            raise UnsupportedError("a hook changed the network or the samples' shape between the batches of a step")
        arrays = [samples(each) for each in (*inputs, *targets)]
        noise = (self._batcher.own_seed, step, self._samples_done)
        value = program.core.gradients(
            arrays, noise, self._loss_factor, self._samples_done > 0, torch.get_num_threads()
        )
        if value is None:
            if isinstance(loss, nn.CrossEntropyLoss):
                check_labels(targets[0], (rows, *shape)[class_axis(loss)], loss.ignore_index)
            raise UnsupportedError(FAULT)
        self._current = program
        self._samples_done += rows
        recording.count(1)
        kept = {name: found for name, module in layers.items() if (found := program.layer(module, rows)) is not None}
        return LossResult(torch.tensor(value, dtype=torch.float32), program.outputs(rows)), kept

    def backward(self, loss: Tensor) -> None:
        """Does nothing, since `forward` has computed the gradients too."""

    def expose_gradients(self) -> None:
        self._exposed = list(self._current.gradients)
        for parameter in self._network.parameters():
            gradient = self._current.gradients.get(parameter)
            parameter.grad = None if gradient is None else gradient.clone()

    def transfer_gradients(self) -> None:
        if self._samples_done:
            self.expose_gradients()

    def gradients(self, update: Update) -> list[Tensor]:
        return super().gradients(update) if self._exposed else list(self._current.gradients.values())

    def step_optimizers(self, update: Update, loss: Tensor, closure: Callable[[], Tensor], skip: Tensor | None) -> None:
        self._samples_done = 0
        if self._exposed and not self._take_back_gradients():
            self._scheduled.step(loss, closure, skip)
            return
        rates = [group["lr"] for group in self._scheduled.optimizer.param_groups]
        self._current.core.apply(rates, torch.get_num_threads())
        self._current.increment_versions()

    def _take_back_gradients(self) -> bool:
        """Copies each `grad` into the program. Returns False if hooks have left an update only torch can make."""
        program = self._current
        fused = self._fused
        exposed = self._exposed
        self._exposed = []
        try:
            self.refresh()
        except UnsupportedError:
            return False
        with_gradients = {parameter for parameter in self._scheduled.parameters() if parameter.grad is not None}
        if fused is not self._fused or not program.refresh() or with_gradients != set(exposed):
            return False
        for parameter in exposed:
            program.gradients[parameter].copy_(parameter.grad)  # type: ignore[arg-type]
        return True
