"""A program for whole steps: a recorded network with its loss, bound to an optimizer's own state."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.engines.native_losses import loss_operations, output_of
from trainer.native import core
from trainer.native.capture.reach import hook_tables
from trainer.native.capture.recording import Recording
from trainer.native.optimizers import groups_of, state_of, step_hooks
from trainer.native.plan.operations import Kind
from trainer.native.plan.program import Plan, Program
from trainer.native.tensors import UnsupportedError, array
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.optim.state import create_state

_address = Tensor.data_ptr


def _strides(tensor: Tensor) -> list[int]:
    """Returns the strides that decide the tensor's layout, which are those of the axes longer than 1."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


class NativeStep:
    """A compiled training step. The outputs of the network and of the traced layers can be read after a pass."""

    def __init__(
        self, recording: Recording, loss: Any, targets: list[Tensor], scheduled: ScheduledOptimizer, size: int
    ) -> None:
        self._output = recording.outputs[0]
        self._layers = recording.layers
        self._names = recording.names
        self._scheduled = scheduled
        self._job = (targets[0].dtype, len(targets), core.instruction_set())
        self._loss = loss
        self._loss_tables = core.Watch(hook_tables(loss, "the loss"), "")
        operations = recording.operations
        z, shape = output_of(recording)
        ending = loss_operations(loss, z, shape, targets, sum(op.kind is Kind.gather for op in operations))
        given = [(ending[-1].values[0], ending[-1].writes[1])]
        kept = [z, *(value for value, _ in self._layers.values())]
        plan = Plan([*operations, *ending], size, given, (), kept)
        self._program = Program(plan)
        self.core = self._program.core
        flat, gradients = plan.new_gradients()  # A fused step never touches some of them.
        self.core.set_gradients(flat.numpy())
        self.gradients = dict(zip(plan.parameters, gradients, strict=True))
        self._bind_optimizer()

    def matches(self, loss: Any, targets: list[Tensor]) -> bool:
        """Returns whether this program was made for that loss and that kind of targets."""
        job = (targets[0].dtype, len(targets), core.instruction_set())
        return loss is self._loss and not self._loss_tables.changed() and job == self._job

    def _bind_optimizer(self) -> None:
        optimizer = self._scheduled.optimizer
        clipping = self._scheduled.clipping
        plan = self._program.plan
        create_state(optimizer)
        group_of = {parameter: i for i, group in enumerate(optimizer.param_groups) for parameter in group["params"]}
        settings = groups_of(optimizer)
        parameters = []
        self._state: list[Tensor] = []
        for slot, parameter in zip(plan.gradients, plan.parameters, strict=True):
            name = self._names.get(parameter, "a tensor")
            state = optimizer.state.get(parameter, {})
            if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
                raise UnsupportedError(f"{name} has a gradient hook")
            if parameter not in group_of:
                raise UnsupportedError(f"{name} is neither frozen nor in the optimizer")
            moments = []
            for each in state_of(optimizer, optimizer.param_groups[group_of[parameter]]):
                if not isinstance(tensor := state.get(each.name), Tensor) or _strides(tensor) != _strides(parameter):
                    raise UnsupportedError(f"the {each.name} of {name} is not laid out as the parameter is")
                moments.append((each, array(tensor, f"the {each.name} of {name}")))
            step = array(state["step"], f"the step of {name}") if "step" in state else None
            self._state += [state[each.name] for each, _ in moments]
            if "step" in state:
                self._state.append(state["step"])
            assert slot.gradient_of
            parameters.append(
                core.Parameter(plan.slots[slot.gradient_of], plan.slots[slot], step, moments, group_of[parameter])
            )
        self._clips = (clipping.norm, clipping.value)
        self._written = [*plan.parameters, *self._state]
        self.core.set_optimizer(settings, parameters, clipping.norm or 0, clipping.value or 0)
        tables: list[Any] = [vars(optimizer), optimizer.state, *optimizer.state.values(), *step_hooks(optimizer)]
        self._watches = (core.Watch(optimizer.param_groups, "lr"), core.Watch(tables, "_opt_called"))
        self._bound_signature = self._signature()

    def _signature(self) -> tuple[Any, ...]:
        """Returns what can change in the optimizer without any dict changing."""
        return (
            list(map(_address, self._state)),
            [p for p in self.gradients if p._backward_hooks or p._post_accumulate_grad_hooks] == [],
            [list(map(id, group["params"])) for group in self._scheduled.optimizer.param_groups],
        )

    def refresh(self) -> bool:
        """Catches up with what hooks have done to the tensors and the optimizer. Returns False if it cannot."""
        self._program.follow_tensors()
        clipping = self._scheduled.clipping
        is_changed = (
            self._watches[0].changed() or self._watches[1].changed() or self._signature() != self._bound_signature
        )
        if is_changed or self._clips != (clipping.norm, clipping.value):
            try:
                self._bind_optimizer()
            except UnsupportedError:
                return False
        return True

    def increment_versions(self) -> None:
        """Bumps the version of each updated tensor, so that autograd refuses a graph which was made before."""
        torch.autograd.graph.increment_version(self._written)

    def outputs(self, rows: int) -> Tensor:
        value, arrangement = self._output
        return arrangement.of(self._program.read(value, rows))

    def layer(self, module: nn.Module, rows: int) -> Tensor | None:
        found = self._layers.get(module)
        return found and found[1].of(self._program.read(found[0], rows))
