"""Keeps a pass that should only look at a network, such as a validation, from changing its weights and buffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# The copies may take three times the bytes that learn, as gradients and Adam's moments do, within these bounds.
_LEAST_BYTES = 2**25
_MOST_BYTES = 2**28


class _Entry(NamedTuple):
    """A parameter or a buffer as it was."""

    owner: nn.Module
    table: dict[str, Any]
    name: str
    tensor: Tensor
    memory: Tensor  # what its `data` was


@contextmanager
def preserve_weights(*modules: nn.Module) -> Iterator[None]:
    """Undoes what the block does to the modules' parameters and persistent buffers, as a momentum teacher's would.

    A module whose tensors have changed gets its plain attributes back too, since those may describe the tensors.
    So do the modules around it, except a Lightning module, whose attributes also hold its validation's results.
    """
    owners = dict.fromkeys(each for module in modules for each in module.modules())
    entries = [entry for owner in owners for entry in _entries_of(owner)]
    attributes = {owner: _attributes_of(owner) for owner in owners}
    copies = _copies(entries)
    try:
        yield
    finally:
        changed = {entry.owner for entry in entries if _restore(entry, copies.get(id(entry.tensor)))}
        for owner in owners if changed else ():
            if owner in changed or not (hasattr(type(owner), "validation_step") or changed.isdisjoint(owner.modules())):
                for table, items in attributes[owner]:
                    table.update(items)


def _attributes_of(owner: nn.Module) -> list[tuple[dict[Any, Any], dict[Any, Any]]]:
    """Returns a module's own dict, and each public one in it, with a copy."""
    public = (value for name, value in vars(owner).items() if type(value) is dict and name[0] != "_")
    return [(table, dict(table)) for table in (vars(owner), *public)]


def _entries_of(owner: nn.Module) -> Iterator[_Entry]:
    for table in (owner._buffers, owner._parameters):
        for name, tensor in table.items():
            if tensor is not None and _is_plain(tensor) and name not in owner._non_persistent_buffers_set:
                yield _Entry(owner, table, name, tensor, tensor.data)


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return not (tensor.is_meta or tensor.is_quantized or tensor.is_inference() or 0 in tensor.stride())


def _copies(entries: list[_Entry]) -> dict[int, Tensor]:
    """Copies as many tensors as there is room for: buffers first, then frozen parameters, and then those that learn."""
    tensors = {id(entry.tensor): entry.tensor for entry in entries}.values()
    learnt_bytes = sum(each.nbytes for each in tensors if each.requires_grad)
    room = min(max(3 * learnt_bytes, _LEAST_BYTES), _MOST_BYTES)
    copies = {}
    for tensor in sorted(tensors, key=lambda each: (each.requires_grad, isinstance(each, nn.Parameter))):
        if tensor.nbytes <= room:
            room -= tensor.nbytes
            copies[id(tensor)] = tensor.data.clone()
    return copies


def _restore(entry: _Entry, copy: Tensor | None) -> bool:
    """Puts one tensor back, and returns whether it was seen to have changed."""
    tensor, memory = entry.tensor, entry.memory
    has_changed = entry.table.get(entry.name) is not tensor
    entry.table[entry.name] = tensor
    if tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
        tensor.data = memory
        has_changed = True
    if copy is None or (memory.is_cpu and memory.equal(copy)):  # A comparison would wait for an accelerator.
        return has_changed
    memory.copy_(copy)
    return has_changed or memory.is_cpu
