"""Steps in C++, on the same tensors that the torch engine would use."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.data.batches import Batch
from trainer.data.batching import Batcher, RowBatcher
from trainer.data.sets import Arrays
from trainer.engines.chains import ChainPlan, watched_dicts
from trainer.engines.engine import CALL_SECONDS, Engine
from trainer.engines.native_losses import loss_of, samples_of
from trainer.engines.step import Step, Update
from trainer.native import core
from trainer.native.ops import check_labels
from trainer.native.optimizers import groups_of, state_of, step_hooks
from trainer.native.tensors import UnsupportedError, array
from trainer.networks.activations import layers_matching
from trainer.networks.losses import conformed_targets
from trainer.networks.results import Result
from trainer.optim.state import create_state

_MOST_FACTORS = 8192
_address = Tensor.data_ptr
_bump_versions = torch.autograd.graph.increment_version


class NativeEngine(Engine):
    phases = ("batch", "gradients")

    def __init__(self, step: Step, batcher: Batcher) -> None:
        data, precision = batcher.data, step.precision
        obstacles = {
            f"the device is {precision.device}": precision.device.type != "cpu",
            f"the precision is {precision.name}": precision.name != "float32",
            "compile is on": step.compile,
            "gradients are accumulated": batcher.accumulate > 1,
            "the loss runs the network itself": data.spec.whole and len(step.optimizers) == 1,
            "the optimizer skips steps": step.optimizers[0].period > 1,
            "its loss has a name": bool(step.updates[0].name) and len(step.updates) == 1,
            "there are several optimizers": len(step.optimizers) > 1,
            "the training data is not one input and one target array in memory": not (
                isinstance(data, Arrays) and data.is_one_pair_in_memory
            ),
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            raise UnsupportedError(reason)
        assert isinstance(data, Arrays) and isinstance(batcher, RowBatcher)
        self._network, self._loss, self._scheduled = step.network, step.updates[0].objective.loss, step.optimizers[0]
        self._data, self._batcher = data, batcher
        self._capacity = min(batcher.batch_size, data.size)
        self._order = torch.zeros(0, dtype=torch.int64)  # this worker's rows, from where the epoch was begun
        self._losses: NDArray[np.float32] = np.zeros(0, np.float32)  # [step from there]
        self._own_steps = self._last = 0  # how many of those steps have rows, and the latest fused one
        self._gradients: dict[Tensor, Tensor] = {}
        self._shown: list[Tensor] = []  # the parameters whose `grad` hooks may have changed
        self._bind()
        if step.strategy.replicas.count > 1:
            raise UnsupportedError('"ddp" needs it; strategy = "merge" would train natively, faster')

    # Binding: done once, and again when a hook has replaced something.

    def _bind(self) -> None:
        optimizer = self._scheduled.optimizer
        plan = self._plan = ChainPlan(self._network, self._data.inputs.shape[1:], training=True)
        groups_of(optimizer)
        loss_settings = loss_of(self._loss, plan.width)
        create_state(optimizer)
        self._group_of = {p: i for i, g in enumerate(optimizer.param_groups) for p in g["params"]}
        self._parameters = [parameter for _, parameter in plan.parameters()]
        self._written: list[Tensor] = []
        chain = self._chain = plan.chain(self._capacity, self._bind_parameter)
        chain.set_loss(*loss_settings)
        if not self._written:
            raise UnsupportedError("the optimizer has no parameter of the network to train")
        self._samples = samples_of(self._data.inputs, self._conformed(self._data.targets), plan.width)
        self._bind_settings()
        self._bind_epoch()
        states = [optimizer.state[p] for p in self._parameters if p in optimizer.state]
        dicts = [*plan.dicts, *watched_dicts(self._loss, "the loss"), *step_hooks(optimizer)]
        unique = {id(d): d for d in [*dicts, vars(self._data), vars(optimizer), optimizer.state, *states]}
        self._structure = core.Watch(list(unique.values()), "_opt_called")
        self._held = list(dict.fromkeys([*self._parameters, *self._written]))
        self._seen = self._look()

    def _bind_parameter(self, name: str, parameter: Tensor) -> core.Parameter:
        optimizer, value = self._scheduled.optimizer, array(parameter, name)
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise UnsupportedError(f"{name} has a gradient hook")
        if not parameter.requires_grad:
            return core.Parameter(value, None, None, [], 0)
        if parameter not in self._group_of:
            raise UnsupportedError(f"{name} is neither frozen nor in the optimizer")
        index, state = self._group_of[parameter], optimizer.state.get(parameter, {})

        def bound(key: str) -> NDArray[Any]:
            self._written.append(state[key])
            return array(state[key], f"the {key} of {name}")

        self._written.append(parameter)
        step = bound("step") if "step" in state else None
        moments = [(each, bound(each.name)) for each in state_of(optimizer, optimizer.param_groups[index])]
        if parameter not in self._gradients or self._gradients[parameter].shape != parameter.shape:
            self._gradients[parameter] = torch.empty_like(parameter.detach())  # a fused step never touches it
        return core.Parameter(value, array(self._gradients[parameter], name), step, moments, index)

    def _bind_settings(self) -> None:
        optimizer, clipping = self._scheduled.optimizer, self._scheduled.clipping
        self._clips = (clipping.norm, clipping.value)
        self._chain.set_optimizer(groups_of(optimizer), clipping.norm or 0, clipping.value or 0, self._batcher.own_seed)
        self._settings = core.Watch(optimizer.param_groups, "lr")

    def _bind_epoch(self) -> None:
        self._chain.set_epoch(self._samples, self._order.numpy(), self._capacity, self._losses)

    def _conformed(self, targets: Any) -> Any:
        outputs = torch.empty((len(targets), self._plan.width), device="meta", dtype=torch.float32)
        try:
            return conformed_targets(self._loss, outputs, targets)
        except UsageError as error:
            raise UnsupportedError(str(error)) from None

    def _look(self) -> tuple[Any, ...]:
        """What can change without any dict changing."""
        return (
            list(map(_address, self._held)),
            [p.requires_grad + 2 * bool(p._backward_hooks or p._post_accumulate_grad_hooks) for p in self._parameters],
            [list(map(id, group["params"])) for group in self._scheduled.optimizer.param_groups],
        )

    def refresh(self) -> None:
        clipping = self._scheduled.clipping
        if self._scheduled.period > 1:
            raise UnsupportedError("the optimizer skips steps")
        if not self._structure.changed() and self._look() == self._seen:
            if not self._settings.changed() and self._clips == (clipping.norm, clipping.value):
                return
            try:
                return self._bind_settings()
            except ValueError:  # the new settings need state that is not bound
                pass
        self._bind()

    # Fused steps.

    def begin_epoch(self, losses: NDArray[np.float32]) -> None:
        self._order, self._losses = self._batcher.own_rows(), losses
        self._own_steps = math.ceil(len(self._order) / self._capacity)
        self._bind_epoch()

    def run_fused(self, steps: int, first_step: int) -> int:
        position, factor = len(self._losses) - self._batcher.ready, self._scheduled.factor
        steps = min(steps, self._own_steps - position)  # the other workers may have the epoch's last few samples
        if steps <= 0:
            return 0
        factors = []
        if factor:
            steps = min(steps, _MOST_FACTORS)
            factors = list(map(factor, range(first_step, first_step + steps)))
        rates = self._scheduled.rates.before_factor()
        done = self._chain.train(position, steps, first_step, rates, factors, CALL_SECONDS, torch.get_num_threads())
        self._last = position + done - 1
        _bump_versions(self._written)
        return done

    def recall(self, key: str) -> Any:
        if key == "loss":
            return torch.tensor(self._losses[self._last])
        rows = self._order[self._last * self._capacity :][: self._capacity]
        return self._read("", len(rows)) if key == "outputs" else getattr(self._data, key).index_select(0, rows)

    def _read(self, layer: str, rows: int) -> Tensor:
        stage, applied, shape = self._plan.outputs[layer]
        values = torch.empty(rows, math.prod(shape), dtype=torch.float32)
        self._chain.read(stage, applied, values.numpy())
        return values.reshape(rows, *shape)

    # A step phase by phase, which gives the fused one's bits.

    def zero_grad(self) -> None:
        """The kernels overwrite the gradients."""

    def forward(
        self, update: Update, batch: Batch, step: int, activations: Sequence[str]
    ) -> tuple[Result, dict[str, Tensor]]:
        self.refresh()
        if getattr(batch.inputs, "shape", ())[1:] != self._data.inputs.shape[1:]:
            raise UnsupportedError("a hook changed the shape of the samples")
        if not 0 < (rows := len(batch.inputs)) <= self._capacity or batch.inputs.requires_grad:
            raise UnsupportedError("a hook made the batch larger, or asked for its gradient")
        targets = self._conformed(batch.targets)
        loss = self._chain.gradients(samples_of(batch.inputs, targets, self._plan.width), step, torch.get_num_threads())
        if not math.isfinite(loss) and isinstance(self._loss, nn.CrossEntropyLoss):
            check_labels(targets, self._plan.width, self._loss.ignore_index)
        kept = {name: self._read(name, rows) for name in layers_matching(self._network, activations)}
        return Result(torch.tensor(loss, dtype=torch.float32), self._read("", rows)), kept

    def backward(self, loss: Tensor) -> None:
        """`forward` has made the gradients too."""

    def show_gradients(self) -> None:
        self._shown = [parameter for parameter in self._parameters if parameter.requires_grad]
        for parameter in self._shown:
            parameter.grad = self._gradients[parameter].clone()

    def gradients(self, update: Update) -> list[Tensor]:
        if self._shown:
            return super().gradients(update)
        return [self._gradients[parameter] for parameter in self._parameters if parameter.requires_grad]

    def apply(self, update: Update, loss: Tensor, recompute: Callable[[], Tensor]) -> None:
        if self._shown and not self._take_back_gradients():
            return self._scheduled.step(loss, recompute)
        self._chain.apply([group["lr"] for group in self._scheduled.optimizer.param_groups], torch.get_num_threads())
        _bump_versions(self._written)

    def _take_back_gradients(self) -> bool:
        """False if hooks have left an update that only torch can make."""
        chain, shown, self._shown = self._chain, self._shown, []
        try:
            self.refresh()
        except UnsupportedError:
            return False
        if self._chain is not chain or any(parameter.grad is None for parameter in shown):
            return False
        for parameter in shown:
            self._gradients[parameter].copy_(parameter.grad)  # type: ignore[arg-type]
        return True
