"""A plan, and the C++ program that runs it on tensors' own memory."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.native import core
from trainer.native.plan.arena import placed
from trainer.native.plan.derivatives import Backward
from trainer.native.plan.fusion import fused, pooled_first, pruned
from trainer.native.plan.operations import Kind, Operation, Slot, Value
from trainer.native.plan.stages import accumulating, in_stages, set_apart
from trainer.native.tensors import array

_address = Tensor.data_ptr


class Plan:
    """The forward pass and, from the gradients that are `given` for some values, the backward pass.

    `forward` ends with what scatters its results, or with a loss. `opening` gathers the given gradients. `kept` values
    can be read after a pass. `samples`, the usual size of a batch, changes the order of the work and never a result.
    """

    def __init__(
        self, forward: Sequence[Operation], samples: int, given: Sequence[tuple[Value, Value]] = (),
        opening: Sequence[Operation] = (), kept: Collection[Value] = (),
    ) -> None:  # fmt: skip
        forward = pooled_first(pruned(forward, kept), kept)
        backward = pruned([*opening, *Backward(forward, given).operations], ())
        forward, backward = fused(forward, backward, kept), fused(backward, forward, kept)
        backward, cleared = accumulating(backward)
        self.needed = {
            slot.tensor for op in backward for slot in op.slots if slot.tensor is not None
        }  # on the way back
        losses = [op.writes[0] for op in forward if op.kind is Kind.loss]
        backward, last = set_apart(backward, samples) if losses else (backward, [])
        # With a loss, nothing comes between the passes, so a stage can run on from one into the other.
        passes = [in_stages(each, samples) for each in (([], forward + backward) if losses else (forward, backward))]
        in_order = [op for stages in passes for stage in stages for op in stage] + last
        self.starts, rows = placed(in_order, [*kept, *losses])
        self.slots = {slot: i for i, slot in enumerate(dict.fromkeys(s for op in in_order for s in op.slots))}
        self.gradients = [slot for slot in self.slots if slot.gradient_of]
        self.parameters: list[Tensor] = [s.gradient_of.tensor for s in self.gradients]  # type: ignore[misc, union-attr]
        self.arguments: tuple[Any, ...] = (
            *([list(map(self._typed, stage)) for stage in stages] for stages in passes),
            list(map(self._typed, last)),
            rows,
            [(_role(slot, cleared), slot.size) for slot in self.slots],
        )
        self._offsets = np.cumsum([0, *(-(-slot.size // 16) * 16 for slot in self.gradients)]).tolist()

    def _typed(self, op: Operation) -> core.Operation:
        def rows(values: Sequence[Value | None]) -> list[tuple[int, int]]:
            return [(self.starts[value], value.rows) if value else (0, 0) for value in values]

        tensors = [(self.slots[place.slot], place.offset) if place else (-1, 0) for place in op.tensors]
        typed = core.Operation(op.kind, rows([] if op.kind is Kind.mix else op.reads), rows(op.writes), tensors)
        for name, setting in op.settings.items():
            setattr(typed, name, setting)
        if op.windows:
            starts, sources, taps, factors = op.windows
            if op.kind is Kind.mix:
                sources = np.concatenate([np.arange(start, start + count) for start, count in rows(op.reads)])[sources]
            taps = None if taps is None else taps.astype(np.int32)
            typed.set_windows(starts.astype(np.int32), sources.astype(np.int32), taps, factors)
        return typed

    def new_gradients(self) -> tuple[Tensor, list[Tensor]]:
        """Memory for `set_gradients`, and in it the gradient of each of `parameters`."""
        flat = torch.empty(self._offsets[-1], dtype=torch.float32, device="cpu")
        pairs = zip(self.parameters, self._offsets, strict=False)
        return flat, [flat.as_strided(parameter.shape, parameter.stride(), at) for parameter, at in pairs]


def _role(slot: Slot, cleared: set[Slot]) -> core.Role:
    if slot.gradient_of:
        return core.Role.cleared_gradient if slot in cleared else core.Role.gradient
    return core.Role.statistic if slot.is_statistic else core.Role.plain


class Program:
    """It holds the values of one pass at a time, for a batch of any size."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.core = plan, core.Program(*plan.arguments)
        slots = [slot for slot in plan.slots if not slot.gradient_of]
        own = {"dtype": torch.float32, "device": "cpu"}
        self._tensors = [torch.zeros(s.size, **own) if s.tensor is None else s.tensor for s in slots]  # type: ignore[call-overload]
        self._addresses: list[int] | None = None
        self.follow_tensors()

    def follow_tensors(self) -> None:
        """A tensor may have been given other memory of the same layout."""
        if (addresses := list(map(_address, self._tensors))) != self._addresses:
            self.core.set_tensors([array(tensor, "a tensor of the network") for tensor in self._tensors])
            self._addresses = addresses

    def read(self, value: Value, samples: int) -> Tensor:
        """One that the plan keeps, with a row for each sample of the last batch."""
        values = np.empty((samples, value.rows), np.float32)
        self.core.read(self.plan.starts[value], values)
        return torch.from_numpy(values)
