"""A module's forward pass as operations, and the checks that it can stand for the module."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trainer.core.containers import find_nested, main_output
from trainer.native.capture.elements import PROBE, Arrangement, arrangement_of, lead_of
from trainer.native.capture.reach import Reach
from trainer.native.capture.recorder import Recorder, Refusal
from trainer.native.capture.replay import Noise, Replay
from trainer.native.capture.snapshot import Snapshot
from trainer.native.capture.storages import Storages
from trainer.native.plan.fusion import pruned
from trainer.native.plan.operations import Kind, Numbers, Operation, Value
from trainer.native.plan.program import Plan, Program
from trainer.native.tensors import SOURCE_TYPES, UnsupportedError, is_plain, samples

Forward = Callable[[Sequence[Tensor]], Any]  # calls the network on the tensors of a batch
Output = tuple[Value, Arrangement]
PLAIN = (type(None), bool, int, float, str)
FAULT = "an index is out of range, or a whole number is too large for float32"
_kind = operator.attrgetter("requires_grad", "shape", "dtype")
_TOLERANCE = 1e-3  # of the largest output. It is there to catch another computation, not rounding


def check_inputs(inputs: Sequence[Tensor]) -> None:
    for tensor in inputs:
        if not is_plain(tensor) or tensor.dtype not in SOURCE_TYPES:
            raise UnsupportedError(
                f"an input is {tensor.dtype} on {tensor.device}, and not float32 or whole numbers on the CPU"
            )
        if tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError("the gradient of an input is asked for")
        if not (tensor.ndim and tensor.numel() and len(tensor) == len(inputs[0])):
            raise UnsupportedError("the inputs do not all have one row for each sample")
    if len(set(map(id, inputs))) < len(inputs):
        raise UnsupportedError("the network gets one tensor twice")
    if not inputs:
        raise UnsupportedError("the network gets no tensor")


def _output(s: Storages, ids: Numbers, dtype: torch.dtype) -> Output:
    if dtype not in SOURCE_TYPES or not ids.size:
        raise UnsupportedError(f"is {dtype} of the shape {ids.shape}")
    lead = lead_of(ids.shape, ids)
    return s.elements.value(ids, lead), arrangement_of(lead, (), dtype)


class Recording:
    """Making one leaves no trace in the network or in any generator. It fills `snapshot`, even when it fails."""

    def __init__(
        self,
        network: nn.Module,
        forward: Forward,
        inputs: Sequence[Tensor],
        layers: Sequence[nn.Module],
        snapshot: Snapshot,
        most_rows: int,
    ) -> None:
        self._forward, self._snapshot = forward, snapshot
        try:
            (reach := Reach(snapshot)).explore(network)
        finally:
            snapshot.seal()
        self._state, self._strided = reach.tensors, list(filter(is_plain, reach.tensors))
        self.names = {t: f"layers.{name}" for name, t in (*network.named_parameters(), *network.named_buffers())}
        s, kept = Storages(list(self._state), self.names, most_rows), dict[nn.Module, Any]()
        leaves, self._structure = pytree.tree_flatten(self._trace(s, network, inputs, layers, kept))
        self._constants = [leaf if isinstance(leaf, PLAIN) else Tensor for leaf in leaves]
        try:
            if not all(isinstance(leaf, (Tensor, *PLAIN)) for leaf in leaves):
                raise UnsupportedError("is not made of tensors in tuples, lists and dicts")
            self.outputs = [_output(s, s.ids(leaf), leaf.dtype) for leaf in leaves if isinstance(leaf, Tensor)]
            self.layers = {
                module: _output(s, *found) for module, found in kept.items()
            }  # the last output of each that ran
        except UnsupportedError as why:
            raise UnsupportedError(f"an output {why}") from None
        self.operations, self.masks, self._counters = s.elements.operations, s.elements.masks, s.counters
        self._statistics = [tensor for tensor, slot in s.slots.items() if slot.is_statistic]
        self._check_state(s)
        for leaf, (value, _) in zip(find_nested(leaves, Tensor), self.outputs, strict=True):
            if unused := s.parameters_of(leaf) - self.reached([value]):
                raise UnsupportedError(
                    f"no element of an output depends on {min(map(s.name, unused))}, which torch still trains"
                )
        self._layouts, self._frozen = (
            self._look(),
            [(root, root.data_ptr(), part, copy) for root, part, copy in s.frozen],
        )
        self._trusted: dict[int, str] = {}  # for each size of batch: why not, or nothing
        self._plan: Plan | None = None
        self.derived: dict[Any, Any] = {}  # for its users: what holds for as long as it does

    def _trace(
        self,
        s: Storages,
        network: nn.Module,
        inputs: Sequence[Tensor],
        layers: Sequence[nn.Module],
        kept: dict[nn.Module, Any],
    ) -> Any:
        probes = []
        for number, tensor in enumerate(inputs):
            probes.append(probe := tensor.detach()[torch.arange(PROBE) % len(tensor)].contiguous())
            value = s.elements.emit(Kind.gather, [], probe[0].numel(), source=number)
            s.note(probe, s.elements.ids(value, np.arange(PROBE), probe.shape[1:]))
            s.protect(probe)
        recorder = Recorder(s, self._state, {module: name for name, module in network.named_modules()})

        def note(module: nn.Module, output: Tensor) -> None:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                kept[module] = s.ids(output), output.dtype

        with self._unchanged(), _tapping(layers, note):
            result = recorder.run(lambda: self._forward(probes))
        self._signature, self.calls = recorder.signature, recorder.calls
        return result

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        try:
            yield
        finally:
            if has_changed := self._snapshot.has_changed():
                self._snapshot.restore()
        if has_changed:
            raise UnsupportedError("the network's forward changes an attribute, a list or a variable")

    def _check_state(self, s: Storages) -> None:
        changed = {*self._counters, *self._statistics}
        read = [slot.tensor for op in s.elements.operations if op.kind is not Kind.statistics for slot in op.slots]
        for tensor in (*(root for root, _, _ in s.frozen), *read):
            if tensor in changed:
                raise UnsupportedError(f"the network's forward both changes and reads {s.name(tensor)}")
        if not self.outputs:
            raise UnsupportedError("the network gives no tensor")
        spans = sorted((t.data_ptr(), t.nbytes, s.name(t)) for t, slot in s.slots.items() if slot.learns)
        for (start, size, name), (after, _, _) in itertools.pairwise(spans):
            if start + size > after:
                raise UnsupportedError(f"{name} shares its memory with another parameter")

    def _leading_to(self, values: Sequence[Value]) -> list[Operation]:
        return pruned([op for op in self.operations if op.writes and op.writes[0].learns], values)

    def reached(self, values: Sequence[Value]) -> set[Tensor]:
        """The parameters and buffers that the gradients of some values pass by."""
        return {slot.tensor for op in self._leading_to(values) for slot in op.slots if slot.tensor is not None}

    @functools.cached_property
    def has_linked_outputs(self) -> bool:
        """Whether one that learns is made from another, which one node of autograd cannot show."""
        makers = {op.writes[0]: op for op in self.operations if op.writes}
        learning = [value for value, _ in self.outputs if value.learns]
        for position, value in enumerate(learning):
            maker = makers[value]
            is_copy = maker.kind is Kind.mix and [each.rows for each in maker.values] == [value.rows]
            others = self._leading_to([*learning[:position], *learning[position + 1 :]])
            if any((maker.values[0] if is_copy else value) in op.writes for op in others):
                return True
        return False

    def whole(self, tensors: Sequence[Tensor]) -> Any:
        """What the network returns, from a tensor for each of `outputs`."""
        if self._structure.is_leaf():
            return tensors[0]
        given = iter(tensors)
        return pytree.tree_unflatten(
            [next(given) if each is Tensor else each for each in self._constants], self._structure
        )

    def _look(self) -> tuple[list[Any], list[Any]]:
        """Another device means other memory, which a program notices itself."""
        return list(map(_kind, self._strided)), list(map(Tensor.stride, self._strided))

    def is_current(self) -> bool:
        if self._snapshot.has_changed() or self._look() != self._layouts:
            return False
        return not self._frozen or all(
            root.data_ptr() == address and torch.equal(part, copy) for root, address, part, copy in self._frozen
        )

    def count(self, passes: int) -> None:
        """Does to the network's counters what so many forward passes would."""
        for counter in self._counters:
            counter.numpy()[...] += passes

    def scattering(self, outputs: Sequence[Output]) -> list[Operation]:
        ends = [Operation(Kind.scatter, [value], [], [], {"source": i}) for i, (value, _) in enumerate(outputs)]
        return [*self.operations, *ends]

    def plan(self) -> Plan:
        """Of the forward pass alone."""
        self._plan = self._plan or Plan(self.scattering(self.outputs), 1)
        return self._plan

    def replayed(self, inputs: Sequence[Tensor], noise: Noise, mode: Replay | None = None) -> list[Any]:
        """The leaves of torch's own output, and then the outputs of `layers`. The network stays as it is."""
        mode = mode or Replay(self._state, self.masks, noise, len(inputs[0]))
        kept: dict[nn.Module, Any] = {}

        def keep(module: nn.Module, output: Tensor) -> None:
            with mode.nested():  # it is no part of the network's own work
                kept[module] = output.clone()

        saved = [
            (values, values.copy()) for t in (*self._counters, *self._statistics) for values in [t.numpy(force=True)]
        ]
        try:
            with _tapping(list(self.layers), keep), mode:
                leaves, structure = pytree.tree_flatten(self._forward(inputs))
        finally:
            for values, copy in saved:
                values[...] = copy
        if structure != self._structure:
            raise Refusal
        return [*leaves, *(kept[module] for module in self.layers)]

    def is_trusted(self, size: int) -> bool:
        return self._trusted.get(size) == ""

    def trust(self, inputs: Sequence[Tensor]) -> None:
        """Holds the program against torch, the first time that a batch has this size."""
        if (size := len(inputs[0])) not in self._trusted:
            with self._unchanged():
                why = self._doubt(inputs)
            if why is None:
                raise UnsupportedError(FAULT)
            self._trusted[size] = why
        if self._trusted[size]:
            raise UnsupportedError(f"on a batch of {size}, {self._trusted[size]}")

    def _doubt(self, inputs: Sequence[Tensor]) -> str | None:
        """None if this batch cannot tell."""
        size, noise = len(inputs[0]), (0, 0, 0)
        flat = [np.empty((size, value.rows), np.float32) for value, _ in self.outputs]
        if not Program(self.plan()).core.forward(
            list(map(samples, inputs)), flat, noise, True, torch.get_num_threads()
        ):
            return None
        mode, other = (
            Replay(self._state, self.masks, noise, size, self._signature),
            "the network's forward does something else",
        )
        try:
            with torch.enable_grad(), torch._C._AutoDispatchBelowAutograd(), _PassThrough():
                leaves = self.replayed([each.detach() for each in inputs], noise, mode)[: len(self._constants)]
        except Refusal:
            return other
        except Exception as error:
            return f"the network fails: {error}"
        if mode.has_differed() or [leaf if isinstance(leaf, PLAIN) else Tensor for leaf in leaves] != self._constants:
            return other
        for values, (_, arrangement), theirs in zip(flat, self.outputs, find_nested(leaves, Tensor), strict=True):
            ours, theirs = arrangement.of(torch.from_numpy(values)).float(), theirs.float()
            largest = float(theirs.nan_to_num(0, 0, 0).abs().max())
            is_same = ours.shape == theirs.shape and (
                not math.isfinite(theirs.sum()) or torch.allclose(ours, theirs, 0, _TOLERANCE * largest + 1e-6)
            )
            if not is_same:
                return "the native result differs from torch's"
        return ""


class _PassThrough(torch.overrides.TorchFunctionMode):
    """Torch's layers leave their fast paths under any such mode, as they did when they were recorded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@contextmanager
def _tapping(modules: Sequence[nn.Module], note: Callable[[nn.Module, Any], None]) -> Iterator[None]:
    def tap(module: nn.Module, _: Any, output: Any) -> None:
        if (tensor := main_output(output)) is not None:
            note(module, tensor)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(tap))
        yield
