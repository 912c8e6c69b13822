"""Gives each storage that a recording meets a buffer, and can take back its changes to the lasting ones."""

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from trainer.native.graph import Opaque, View
from trainer.native.program import Bindings
from trainer.native.tensors import UnsupportedError


def is_strided(tensor: Tensor) -> bool:
    """Returns whether its elements are simply those in its memory."""
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return tensor.layout is torch.strided and not (is_lazy or tensor.is_quantized or tensor.is_nested)


class MemoryMap:
    def __init__(self) -> None:
        self.bindings = Bindings()
        self.buffer_bytes: list[int] = []
        self.tensors: dict[int, Tensor] = {}  # one that was seen on each external buffer
        self.leaves: dict[Tensor, Tensor | None] = {}  # external tensors that require grad, and their first `grad`
        self.versioned: dict[int, Tensor] = {}  # by id, the external tensors whose version an operation has raised
        self.borrowed: set[int] = set()  # the external buffers that `from_numpy` has brought in
        # A weak reference lets the memory go, but keeps another storage from getting the same identity.
        self._buffers: dict[int, tuple[int, StorageWeakRef]] = {}
        self._opaques: dict[int, tuple[Opaque, object]] = {}
        self._originals: dict[int, UntypedStorage] = {}  # of the external buffers that have been changed

    def is_known(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage()._cdata in self._buffers

    def add(self, tensor: Tensor) -> View:
        """Gives a tensor's storage a new buffer, which lasts no longer than a pass."""
        storage = tensor.untyped_storage()
        self._buffers[storage._cdata] = (len(self.buffer_bytes), StorageWeakRef(storage))
        self.buffer_bytes.append(storage.nbytes())
        return self.view(tensor)

    def view(self, tensor: Tensor) -> View:
        """Returns a tensor's place. A storage that no recorded operation has made is an external buffer."""
        storage = tensor.untyped_storage()
        if storage._cdata not in self._buffers:
            self.bindings.storages[len(self.buffer_bytes)] = storage
            self.tensors[len(self.buffer_bytes)] = tensor
            return self.add(tensor)
        buffer = self._buffers[storage._cdata][0]
        is_external = buffer in self.tensors
        if storage.nbytes() != self.buffer_bytes[buffer]:
            if is_external or self.buffer_bytes[buffer]:
                raise UnsupportedError("it resizes a tensor")
            return self.add(tensor)
        if is_external and tensor.requires_grad and tensor.is_leaf and tensor not in self.leaves:
            self.leaves[tensor] = tensor.grad
        return View(buffer, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def opaque(self, value: object, is_new: bool = False) -> Opaque:
        """Returns what stands for an object that only torch can read. Unless it `is_new`, the program is given it."""
        key = value._cdata if isinstance(value, torch.Generator) else id(value)  # type: ignore[attr-defined]
        if key not in self._opaques:
            self._opaques[key] = (Opaque(len(self._opaques)), value)
            if not is_new:
                self.bindings.opaques[len(self._opaques) - 1] = value
            if not is_new and isinstance(value, Tensor) and value.requires_grad:
                raise UnsupportedError("a sparse tensor needs a gradient")
        return self._opaques[key][0]

    def surviving_storages(self) -> dict[int, UntypedStorage]:
        """Returns the storages that recorded operations have made, and that something still holds."""
        return {
            buffer: storage
            for buffer, reference in self._buffers.values()
            if buffer not in self.tensors
            and (storage := UntypedStorage._new_with_weak_ptr(reference.cdata)) is not None
        }

    def save_before_change(self, tensor: Tensor, raises_version: bool) -> None:
        view = self.view(tensor)
        if view.buffer in self.tensors and raises_version and not tensor.is_inference():
            base = tensor if tensor._base is None else tensor._base
            self.versioned[id(base)] = base
        if view.buffer in self.borrowed:  # The array may be a new one in each pass, or may outlive it.
            raise UnsupportedError("it changes a tensor that it has made from a numpy array")
        if view.buffer in self.tensors and view.buffer not in self._originals:
            self._originals[view.buffer] = self.bindings.storages[view.buffer].clone()

    def roll_back(self) -> None:
        """Restores the external buffers, without raising their versions."""
        for buffer, original in self._originals.items():
            self.bindings.storages[buffer].copy_(original)
        self._originals = {}
