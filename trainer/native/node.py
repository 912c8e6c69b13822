"""A whole network as one node of torch's autograd."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.native.capture.recording import FAULT, Output, Recording
from trainer.native.capture.replay import Noise
from trainer.native.plan.operations import Kind, Operation, Value
from trainer.native.plan.program import Plan, Program
from trainer.native.tensors import UnsupportedError, is_eager, samples, versions

_IDLE = 2  # programs that are kept, for loops that run a network more than once before going back


class Node:
    """What runs a recording: it gives the network's outputs, and then those of the recording's layers."""

    def __init__(self, recording: Recording, size: int, learns: bool) -> None:
        self.outputs: list[Output] = [*recording.outputs, *recording.layers.values()]
        self.learning = [i for i, (value, _) in enumerate(self.outputs) if learns and value.learns]
        given = [(value, Value(value.rows)) for value in (self.outputs[i][0] for i in self.learning)]
        opening = [Operation(Kind.gather, [], [dy], [], {"source": i}) for i, (_, dy) in enumerate(given)]
        is_plain = not (given or recording.layers)
        self.plan = recording.plan() if is_plain else Plan(recording.scattering(self.outputs), size, given, opening)
        self.tensors = [slot.tensor for slot in self.plan.slots if slot.tensor is not None and not slot.is_statistic]
        self._idle = list[Program]()

    def take(self) -> Program:
        try:
            program = self._idle.pop()
        except IndexError:
            return Program(self.plan)
        program.follow_tensors()
        return program

    def give_back(self, program: Program) -> None:
        if len(self._idle) < _IDLE:
            self._idle.append(program)


class _Run:
    """One forward pass. It keeps a program, with the values that the backward pass needs, until that is made."""

    def __init__(self, node: Node, recording: Recording, inputs: Sequence[Tensor], noise: Noise) -> None:
        self.node, self._recording, self._inputs, self._noise = node, recording, inputs, noise
        self._watched = [*inputs, *node.tensors] if node.learning else []
        self._versions = versions(self._watched)
        self._program: Program | None = None
        self.has_one_head = sum(i < len(recording.outputs) for i in node.learning) == 1

    def __del__(self) -> None:
        self._release()

    def _release(self) -> None:
        if self._program:
            self.node.give_back(self._program)
            self._program = None

    def forward(self, is_again: bool = False) -> tuple[Tensor, ...]:
        size, program = len(self._inputs[0]), self.node.take()
        flat = tuple(torch.empty(size, value.rows, dtype=torch.float32, device="cpu") for value, _ in self.node.outputs)
        self._program, results = program, [each.numpy() for each in flat]
        if not program.core.forward(
            list(map(samples, self._inputs)), results, self._noise, is_again, torch.get_num_threads()
        ):
            raise UnsupportedError(FAULT)
        self._recording.count(not is_again)
        return flat

    def _check(self, tensors: Collection[Tensor] | None) -> None:
        """Of the inputs and the network's tensors, those that the backward pass reads, or all, must be as they were."""
        if (now := versions(self._watched)) != self._versions:
            for tensor, old, new in zip(self._watched, self._versions, now, strict=True):
                if old != new and (tensors is None or tensor in tensors):
                    name = self._recording.names.get(tensor, "an input")
                    raise RuntimeError(
                        f"{name} is needed for the gradient, and has been modified by an inplace operation"
                    )

    def backward(self, given: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        node, size = self.node, len(self._inputs[0])
        present = {i: gradient for i in node.learning if (gradient := given[i]) is not None}
        if (
            torch.is_grad_enabled()
            or not is_eager()
            or any(map(torch._C._functorch.is_legacy_batchedtensor, present.values()))
        ):
            return self._by_torch(present)
        is_whole = len(present) == len(node.learning)
        reached = set(node.tensors) if is_whole else self._recording.reached([node.outputs[i][0] for i in present])
        self._check(reached & node.plan.needed)
        if self._program is None:  # an earlier backward pass has used its values up
            self._check(reached | set(self._inputs))
            self.forward(is_again=True)
        assert self._program
        flat, gradients = node.plan.new_gradients()
        arrays = [
            samples(present[i]) if i in present else np.zeros((size, node.outputs[i][0].rows), np.float32)
            for i in node.learning
        ]
        self._program.core.set_gradients(flat.numpy())
        self._program.core.backward(arrays, self._noise, torch.get_num_threads())
        self._program.core.set_gradients(None)
        self._release()
        return [
            each if parameter in reached else None
            for each, parameter in zip(gradients, node.plan.parameters, strict=True)
        ]

    def _by_torch(self, present: dict[int, Tensor]) -> Sequence[Tensor | None]:
        """A backward pass that can itself be differentiated."""
        node, goes_on = self.node, torch.is_grad_enabled()
        self._check(None)
        if not self._recording.is_current():
            raise UsageError(
                'the network changed between its forward pass and a second derivative; use engine = "torch"'
            )
        with torch.enable_grad():
            tensors = [each for each in self._recording.replayed(self._inputs, self._noise) if isinstance(each, Tensor)]
            slopes = [node.outputs[i][1].of(gradient) for i, gradient in present.items()]
            return torch.autograd.grad(
                [tensors[i] for i in present], node.plan.parameters, slopes, create_graph=goes_on, allow_unused=True
            )


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.run, flat = run, run.forward()
        ctx.save_for_backward(*[torch.empty(0)] * run.has_one_head)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(each for i, each in enumerate(flat) if i not in run.node.learning))
        return flat

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        if ctx.run.has_one_head:  # separate heads may each have a backward pass
            _ = ctx.saved_tensors  # torch checks here that the graph was kept, if this is its second pass
        return None, *ctx.run.backward(given)


def run_as_node(
    recording: Recording, inputs: Sequence[Tensor], noise: Noise | None
) -> tuple[Any, dict[nn.Module, Tensor]]:
    """The network's output, and its layers'. Without `noise`, dropout's seed is drawn from torch's generator."""
    if len(recording.outputs) > 1 and torch.is_grad_enabled() and recording.has_linked_outputs:
        raise UnsupportedError("one of the network's outputs is made from another")
    if (key := ("node", learns := torch.is_grad_enabled())) not in recording.derived:
        recording.derived[key] = Node(recording, len(inputs[0]), learns)
    node: Node = recording.derived[key]
    if len(recording.outputs) > 1 and any(parameter._backward_hooks for parameter in node.plan.parameters):
        raise UnsupportedError("a parameter has a gradient hook, and the network several outputs")  # it could get None
    noise = noise or (int(torch.randint(2**62, (), device="cpu")) if recording.masks else 0, 0, 0)
    run = _Run(node, recording, inputs, noise)
    flat = _Function.apply(run, *node.plan.parameters) if node.plan.parameters else run.forward()  # type: ignore[no-untyped-call]
    tensors = [arrangement.of(values) for values, (_, arrangement) in zip(flat, node.outputs, strict=True)]
    own = len(recording.outputs)
    return recording.whole(tensors[:own]), dict(zip(recording.layers, tensors[own:], strict=True))
