"""What each tensor of a trace holds: traced elements, a part of the network's state, or a constant."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor, nn

from trainer.native.capture.elements import PROBE, SHARED, Elements, check_size
from trainer.native.plan.operations import Numbers, Place, Slot
from trainer.native.tensors import SOURCE_TYPES, UnsupportedError, array, is_dense, is_plain

_LARGEST_WHOLE = 2**24  # up to which a float32 holds every whole number


class Weight(NamedTuple):
    place: Place
    strides: tuple[int, ...]  # 0 on an axis of one element

    @property
    def learns(self) -> bool:
        return self.place.slot.learns


def _key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _extent(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def _offsets(shape: Sequence[int], strides: Sequence[int]) -> Numbers:
    return np.asarray(
        sum((np.ix_(*(np.arange(size) * stride for size, stride in zip(shape, strides, strict=True)))), np.int64(0))
    )


class Storages:
    """Ids are kept for each storage, not each tensor, so views and changes in place need no rules of their own."""

    def __init__(self, state: Sequence[Tensor], names: Mapping[Tensor, str], most_rows: int) -> None:
        """`state` is every tensor that the forward pass can reach."""
        self.elements = Elements(most_rows)
        self.slots: dict[Tensor, Slot] = {}
        self.frozen: list[tuple[Tensor, Tensor, Tensor]] = []  # state that became a constant: whole, part, and a copy
        self.counters: list[Tensor] = []  # whole numbers that each forward pass raises by one
        self._names = names
        self._state: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in filter(is_plain, state):
            self._state[_key(tensor)].append(tensor)
        self._ids: dict[int, Numbers | None] = {}  # for a storage that the trace made; None for a constant
        self._parameters: dict[int, frozenset[Tensor]] = {}
        self._read_only: set[int] = set()
        self._unknown: set[int] = set()
        self._alive: list[Tensor] = []  # so that no key is used twice

    def name(self, tensor: Tensor) -> str:
        return self._names.get(tensor, "a tensor")

    def root(self, tensor: Tensor) -> Tensor | None:
        """The tensor of the state that it is a part of."""
        if not is_plain(tensor):
            raise UnsupportedError("gets a tensor that is not a plain one on the CPU")
        if isinstance(tensor, nn.Parameter) and not any(tensor is each for each in self._state.get(_key(tensor), ())):
            raise UnsupportedError("gets a parameter that is made in forward")
        if _key(tensor) in self._ids or not tensor.numel():
            return None
        if _key(tensor) in self._unknown:
            raise UnsupportedError("gets the indices of a maximum")
        low, high = _extent(tensor)
        near = [
            each for each in self._state.get(_key(tensor), ()) if _extent(each)[0] < high and low < _extent(each)[1]
        ]
        if len(near) > 1 and any(each.requires_grad for each in near):
            raise UnsupportedError(f"reads {self.name(near[0])}, whose memory another tensor shares")
        for each in near:
            if _extent(each)[0] <= low and high <= _extent(each)[1] and each.is_leaf:
                return each
        raise UnsupportedError("reads a tensor that is neither made in forward nor kept by the network")

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether it comes from the batch or from a parameter."""
        if (root := self.root(tensor)) is not None:
            return (isinstance(root, nn.Parameter) and root.is_floating_point()) or root.requires_grad
        return tensor.numel() > 0 and self._ids[_key(tensor)] is not None

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether the trace made it, from no data or parameter."""
        return _key(tensor) in self._ids and self._ids[_key(tensor)] is None

    def parameters_of(self, tensor: Tensor) -> frozenset[Tensor]:
        """Those that torch's autograd would give a gradient, if only of zeros."""
        if (root := self.root(tensor)) is not None:
            return frozenset([root] if root.requires_grad else [])
        return self._parameters.get(_key(tensor), frozenset())

    def depend(self, tensor: Tensor, sources: Sequence[Tensor]) -> None:
        if tensor.is_floating_point():
            self._parameters[_key(tensor)] = self.parameters_of(tensor).union(*map(self.parameters_of, sources))

    def note(self, tensor: Tensor, ids: Numbers | None = None) -> None:
        """A tensor with new memory. Without `ids`, it is a constant."""
        if ids is not None and tensor.dtype not in SOURCE_TYPES:
            raise UnsupportedError(f"gives {tensor.dtype}, and the native engine computes in float32")
        self._alive.append(tensor)
        self._ids[_key(tensor)] = (
            None if ids is None else np.zeros(tensor.untyped_storage().nbytes() // tensor.itemsize, np.int64)
        )
        if ids is not None:
            self._shadow(tensor)[...] = ids

    def note_result(self, tensor: Tensor) -> None:
        if _key(tensor) not in self._ids and _key(tensor) not in self._state:
            self.note(tensor)

    def note_unknown(self, tensor: Tensor) -> None:
        """A result that is not recorded, and so must not be used."""
        self._alive.append(tensor)
        self._unknown.add(_key(tensor))

    def protect(self, *tensors: Tensor) -> None:
        self._read_only.update(map(_key, tensors))

    def check_writable(self, tensor: Tensor) -> None:
        if (root := self.root(tensor)) is not None:
            raise UnsupportedError(f"changes {self.name(root)} in place")
        if _key(tensor) in self._read_only:
            raise UnsupportedError("changes an input or a detached tensor in place")

    def overwrite(self, tensor: Tensor, ids: Numbers) -> None:
        if self._ids[_key(tensor)] is None:
            whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
            self.note(whole, self.elements.constant_ids(whole.float().numpy()))
        self._shadow(tensor)[...] = ids

    def _shadow(self, tensor: Tensor) -> Numbers:
        ids = self._ids[_key(tensor)]
        assert ids is not None
        return as_strided(ids[tensor.storage_offset() :], tensor.shape, [8 * stride for stride in tensor.stride()])

    def freeze(self, tensor: Tensor) -> Tensor:
        """Its values are about to be used as a constant, so the capture holds only while they stay."""
        if (root := self.root(tensor)) is not None:
            if any(root is counter for counter in self.counters):
                raise UnsupportedError(f"reads {self.name(root)}, which changes with every pass")
            self.frozen.append((root, tensor, tensor.clone()))
        return tensor

    def number(self, given: Any) -> float | None:
        """What a number or a constant of one element holds."""
        if not isinstance(given, Tensor):
            return float(given)
        return float(self.freeze(given)) if given.numel() == 1 and not self.is_traced(given) else None

    def _live(self, tensor: Tensor) -> Weight | None:
        """State that is read anew in each pass."""
        root = self.root(tensor)
        if root is None or not (self.is_traced(tensor) or (root.dtype is torch.float32 and is_dense(root))):
            return None
        if root not in self.slots:
            try:
                self.slots[root] = Slot(len(array(root, self.name(root))), root, root.requires_grad)
            except UnsupportedError as why:
                raise UnsupportedError(f"cannot run, since {why}") from None
        strides = tuple(stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return Weight(Place(self.slots[root], int(tensor.storage_offset() - root.storage_offset())), strides)

    def ids(self, given: Any) -> Numbers:
        if not isinstance(given, Tensor):
            return self.elements.constant_ids(given)
        check_size(given.numel() // PROBE)
        if live := self._live(given):
            return (
                4 * (self.elements.first_row(live.place.slot) + live.place.offset + _offsets(given.shape, live.strides))
                + SHARED
            )
        if self.is_traced(given):
            return self._shadow(given).copy()
        values = self.freeze(given).numpy(force=True)
        if values.dtype.kind in "iu" and values.size and np.abs(values).max() >= _LARGEST_WHOLE:
            raise UnsupportedError("gets whole numbers that are too large for float32")
        return self.elements.constant_ids(values)

    def weight(self, tensor: Tensor) -> Weight | None:
        """It as a strided part of one slot, if it is that."""
        if live := self._live(tensor):
            return live
        if not self.is_traced(tensor):
            whole = self.freeze(tensor).contiguous()
            strides = tuple(stride * (size > 1) for size, stride in zip(whole.shape, whole.stride(), strict=True))
            return Weight(Place(self.elements.constant(whole.numpy(force=True))), strides)
        ids = self._shadow(tensor)
        first = int(ids.flat[0])
        if not isinstance(slot := self.elements.owner_of(first >> 2), Slot):
            return None
        strides = tuple(
            int(ids.take(min(1, size - 1), axis).flat[0] - first) // 4 for axis, size in enumerate(ids.shape)
        )
        is_strided = min(strides, default=0) >= 0 and np.array_equal(ids, first + 4 * _offsets(ids.shape, strides))
        is_inside = is_strided and self.elements.owner_of(int(ids.max()) >> 2) is slot
        return Weight(Place(slot, (first >> 2) - self.elements.first_row(slot)), strides) if is_inside else None

    def vector(self, tensor: Tensor | None, size: int) -> Place | None:
        """A bias, or a norm's weight: `size` adjacent numbers."""
        if tensor is None:
            return None
        found = self.weight(tensor) if tensor.numel() == size else None
        if not (found and np.array_equal(_offsets(tensor.shape, found.strides).ravel(), np.arange(size))):
            raise UnsupportedError("gets a weight or a bias that is computed, or not contiguous")
        return found.place
