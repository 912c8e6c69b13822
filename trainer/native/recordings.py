"""Keeps the recordings of a network: one for each shape of its inputs and each state that it was in."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trainer.native import MISSING
from trainer.native.capture.elements import MOST_ROWS
from trainer.native.capture.recording import PLAIN, Recording, check_inputs
from trainer.native.capture.snapshot import Snapshot
from trainer.native.tensors import UnsupportedError, is_eager

_KEPT = 8
_CALLS_FOR_EACH = 20  # a recording takes about as long as so many passes in torch


@dataclass
class Patience:
    """Ends the recording of a network that keeps changing. A checkpoint has it, so a resumed run decides alike."""

    shapes: list[str] = field(default_factory=list)
    changes: int = 0

    def spend(self, shape: str, is_change: bool, calls: int) -> None:
        if shape not in self.shapes and len(self.shapes) >= _KEPT // 2:
            raise UnsupportedError("the shape of the samples keeps changing")
        if is_change and self.changes >= _KEPT + calls // _CALLS_FOR_EACH:
            raise UnsupportedError("the network's attributes keep changing")
        self.shapes += [shape] * (shape not in self.shapes)
        self.changes += is_change


@dataclass(eq=False)
class _Entry:
    shape: Any
    layers: Sequence[nn.Module]
    snapshot: Snapshot
    recording: Recording | None = None
    refusal: str = ""


def _call(network: nn.Module, structure: Any, leaves: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
    if structure is None:
        return network(*tensors)
    given = iter(tensors)
    leaves = [next(given) if leaf is Tensor else leaf for leaf in leaves]
    args, kwargs = pytree.tree_unflatten(leaves, structure)
    output, (after, shape) = network(*args, **kwargs), pytree.tree_flatten((args, kwargs))
    if shape != structure or not all(map(operator.is_, after, leaves)):
        raise UnsupportedError("the network's forward changes a list or a dict that it is given")
    return output


class Recordings:
    def __init__(self, network: nn.Module, patience: Patience | None = None) -> None:
        self.calls = 0  # the steps so far, which earn patience
        self.most_rows = MOST_ROWS  # a recording is given up once it has so many values for each sample
        self._network, self._patience = network, patience
        self._entries: list[_Entry] = []

    def get(
        self, args: Sequence[Any], kwargs: dict[str, Any], layers: Sequence[nn.Module] = ()
    ) -> tuple[Recording, Sequence[Tensor]]:
        """The recording for such arguments, with the outputs of `layers`, and the tensors among them."""
        if MISSING:
            raise UnsupportedError(MISSING)
        if not is_eager() or torch._C._len_torch_function_stack():
            raise UnsupportedError("it is being traced, transformed or autocast")
        structure, leaves, inputs = None, list[Any](), args
        if kwargs or not all(isinstance(each, Tensor) for each in args):
            leaves, structure = pytree.tree_flatten((args, kwargs))
            if odd := [leaf for leaf in leaves if not isinstance(leaf, (Tensor, *PLAIN))]:
                raise UnsupportedError(f"the network gets a {type(odd[0]).__name__}")
            inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        check_inputs(inputs)
        shape = (structure, repr(leaves), [(tensor.shape[1:], tensor.dtype) for tensor in inputs])
        layers = tuple(layers)
        alike = [entry for entry in self._entries if entry.shape == shape and entry.layers == layers]
        for entry in alike:
            if entry.recording.is_current() if entry.recording else not entry.snapshot.has_changed():
                break
        else:
            if self._patience:
                self._patience.spend(repr(shape), bool(alike) and not layers, self.calls)
            entry, forward = (
                _Entry(shape, layers, Snapshot()),
                functools.partial(_call, self._network, structure, leaves),
            )
            try:
                entry.recording = Recording(self._network, forward, inputs, layers, entry.snapshot, self.most_rows)
            except UnsupportedError as why:
                entry.refusal = str(why)
            # Training and evaluation may take turns, so the last state is kept, too.
            self._entries = [entry, *(each for each in self._entries if each not in alike[1:])][:_KEPT]
        if not entry.recording:
            raise UnsupportedError(entry.refusal)
        return entry.recording, inputs
