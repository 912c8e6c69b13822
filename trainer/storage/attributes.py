"""Saves the state that a user's hook, loss or layer keeps in plain attributes.

It records a signature of each attribute when the run starts, and a checkpoint holds those that have changed since.
So an attribute that the run leaves alone is as the resuming program makes it.
"""

import functools
import inspect
import itertools
import operator
import os
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping, Set
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainer.core.containers import find_nested
from trainer.core.errors import UsageError, error_context
from trainer.core.fingerprints import fingerprint
from trainer.core.randomness import GENERATOR_TYPES, get_generator_state
from trainer.core.user_code import is_user_code
from trainer.storage.attribute_packing import (
    SCALARS,
    Packer,
    fields_of,
    has_state_dict,
    is_data_frame,
    is_resource,
    read_position,
)
from trainer.storage.attribute_slots import (
    MAX_ITEMS,
    AttributeSlot,
    SlotFinder,
    is_array,
    is_large_data,
    item_slots,
    sample_of,
    variable_slot,
)
from trainer.storage.encoding import is_dense
from trainer.storage.environments import is_part_of_environment

AttributeKeys = tuple[str | int, ...]  # the names and indices that lead from the owner to an attribute
_MAX_BYTES_READ = 2**22  # of a tensor, to tell whether it has changed
_MAX_DEPTH = 40
_SIGNATURE_DEPTH = 6
_ABSENT = object()


class AttributeTracker:
    """Tracks the attributes of one `owner`, and of the user's objects that it holds.

    The attributes of a function are the variables that it uses. Those for which `is_saved_elsewhere(keys, value)` is
    true are skipped. If `follows` is given, only the values for which it is true are tracked. With
    `samples_large_data`, a sample tells whether a large value has changed, and of those only arrays can be saved.
    A tracker that only serves snapshots needs no baseline, which would read all the data.
    """

    def __init__(
        self,
        owner: Any,
        name: str,
        packer: Packer,
        is_saved_elsewhere: Callable[[AttributeKeys, Any], bool] = lambda keys, value: False,
        follows: Callable[[Any], bool] | None = None,
        has_baseline: bool = True,
        samples_large_data: bool = False,
    ) -> None:
        self._owner = owner
        self._name = name
        self._packer = packer
        self._is_saved_elsewhere = is_saved_elsewhere
        self._follows = follows
        self._samples_large_data = samples_large_data
        self._finder = SlotFinder(owner, packer)
        self._structures: dict[AttributeKeys, tuple[Any, Any]] = {}  # of the values that are tracked part by part
        self._initial_signatures: dict[AttributeKeys, Any] = {}
        self._initial_values: dict[AttributeKeys, Any] = {}  # packed, for the values that are cheap to keep
        self._initial_tensors: weakref.WeakValueDictionary[AttributeKeys, Tensor] = weakref.WeakValueDictionary()
        for keys, slot in self.leaves(record_structure=True):
            self._initial_signatures[keys] = self.signature(slot.value) if has_baseline else None
            if isinstance(slot.value, Tensor):
                self._initial_tensors[keys] = slot.value
            if _is_cheap_to_keep(slot.value):
                self._initial_values[keys] = packer.pack(slot.value, name)

    def path_of(self, keys: AttributeKeys) -> str:
        """Returns the dotted path by which messages and `accept_changes` name an attribute."""
        return ".".join([self._name, *(str(key) for key in keys if key != "_function")])

    def is_known(self, value: Any) -> bool:
        """Returns whether a value is one of the run's own objects, such as its network or an optimizer."""
        return self._finder.is_known(value)

    # Walking from the owner to its attributes.

    def leaves(self, record_structure: bool = False) -> Iterator[tuple[AttributeKeys, AttributeSlot]]:
        """Yields each attribute that is saved whole.

        An object is walked into only if one with the same structure was in its place when the run started.
        """
        seen: set[int] = set()

        def walk(keys: AttributeKeys, slot: AttributeSlot) -> Iterator[tuple[AttributeKeys, AttributeSlot]]:
            value = slot.value
            parts = self._finder.slots_in(value, is_owner=not keys) if len(keys) < _MAX_DEPTH else None
            if parts is not None and record_structure:
                self._structures[keys] = self._structure(value, parts)
            if parts is None or self._structures.get(keys) != self._structure(value, parts):
                if keys and (self._follows is None or self._follows(value)):
                    yield keys, slot
            elif id(value) not in seen:
                seen.add(id(value))
                for key, part in parts.items():
                    if not self._is_saved_elsewhere((*keys, key), part.value):
                        yield from walk((*keys, key), part)

        return walk((), AttributeSlot(self._owner, None))

    def _structure(self, value: Any, parts: Mapping[Any, AttributeSlot]) -> Any:
        """Returns what must stay the same for a value's parts to be comparable: its type, keys or function name."""
        if inspect.isroutine(value):
            return self.signature(value)
        return type(value), list(parts) if isinstance(value, dict) or type(value) in (list, tuple) else None

    def find(self, keys: AttributeKeys) -> AttributeSlot | None:
        """Returns the slot at `keys`, which may be an attribute that is not there yet, or None if it has no holder."""
        if not keys:
            return None
        *holder_keys, last = keys
        holder = self._owner
        parts = self._finder.slots_in(holder, is_owner=True)
        for key in holder_keys:
            if parts is None or key not in parts:
                return None
            holder = parts[key].value
            parts = self._finder.slots_in(holder)
        if parts is None:
            return None
        if isinstance(holder, nn.Module) and last in holder._buffers:
            return item_slots(holder._buffers, [last])[last]
        if last in parts:
            return parts[last]
        if isinstance(last, str) and inspect.isfunction(holder):  # It may be None until the program fills it.
            return variable_slot(holder, last)
        if isinstance(last, str) and hasattr(holder, "__dict__") and not inspect.isroutine(holder):
            return AttributeSlot(None, functools.partial(setattr, holder, last))
        return None

    def skipped(self) -> dict[AttributeKeys, Any]:
        """Returns the values of the owner's own attributes that are saved elsewhere."""
        parts = self._finder.slots_in(self._owner, is_owner=True) or {}
        return {(key,): slot.value for key, slot in parts.items() if self._is_saved_elsewhere((key,), slot.value)}

    def holders(self) -> list[Any]:
        """Returns the owner, and the objects inside it that are tracked part by part."""
        return [self._owner, *(slot.value for keys in self._structures if (slot := self.find(keys)))]

    def remove(self, keys: AttributeKeys) -> None:
        """Deletes an object's attribute."""
        holder_slot = self.find(keys[:-1])
        holder = holder_slot.value if holder_slot else self._owner
        if not inspect.isroutine(holder):
            getattr(holder, "__dict__", {}).pop(keys[-1], None)

    # Detecting changes.

    def signatures(self) -> dict[AttributeKeys, Any]:
        """Returns a signature for each attribute: a small value that differs once the attribute has changed."""
        return {keys: self.signature(slot.value) for keys, slot in self.leaves()}

    def changed(self) -> set[AttributeKeys]:
        """Returns the attributes that are not as they were when the run started."""
        return set(self.changed_signatures(skip=()))

    def changed_signatures(
        self, skip: Container[AttributeKeys], sampled: Container[AttributeKeys] = ()
    ) -> dict[AttributeKeys, Any]:
        """Returns the signatures of the attributes that are not as they were when the run started.

        Those that are `sampled` are known to have changed, and a long list among them is not read whole.
        """

        def signature(keys: AttributeKeys, value: Any) -> Any:
            is_sampled = keys in sampled and isinstance(value, list | deque) and len(value) > MAX_ITEMS
            return sample_of(value, MAX_ITEMS) if is_sampled else self.signature(value)

        found = ((keys, signature(keys, slot.value)) for keys, slot in self.leaves() if keys not in skip)
        return {keys: now for keys, now in found if self._initial_signatures.get(keys, _ABSENT) != now}

    def unchanged(self) -> Iterator[tuple[AttributeKeys, AttributeSlot]]:
        """Yields the attributes that are as they were when the run started."""
        return ((keys, slot) for keys, slot in self.leaves() if not self._has_changed(keys, slot.value))

    def _has_changed(self, keys: AttributeKeys, value: Any) -> bool:
        return bool(self._initial_signatures.get(keys, _ABSENT) != self.signature(value))

    def _is_large(self, value: Any) -> bool:
        return self._samples_large_data and is_large_data(value)

    def signature(self, value: Any, depth: int = _SIGNATURE_DEPTH) -> Any:
        """Returns something small that is equal for equal values."""
        if type(value) in SCALARS:
            return repr(value)  # As text, NaN equals itself, and 1 does not equal True.
        if id(value) in self._packer.names or not depth:
            return self._packer.names.get(id(value))
        if depth == _SIGNATURE_DEPTH and self._is_large(value):
            return id(value), sample_of(value)
        if isinstance(value, Tensor | np.ndarray):
            return _array_signature(value)
        if isinstance(value, GENERATOR_TYPES):
            return self.signature(get_generator_state(value), depth)
        if isinstance(value, dict | list | tuple | deque | Set):
            items = itertools.chain(value, value.values()) if isinstance(value, dict) else value
            signatures = (item if type(item) in SCALARS else self.signature(item, depth - 1) for item in items)
            return type(value), len(value), hash(tuple(signatures))
        if inspect.isroutine(value) or isinstance(value, type):
            return "function", getattr(value, "__qualname__", None)
        if (position := read_position(value)) is not None:
            return "file", position
        if is_resource(value):
            return None
        if has_state_dict(value):
            return type(value), self.signature(value.state_dict(), depth - 1)
        if isinstance(value, Iterator):
            return _iterator_signature(value)
        if self._finder.is_object(value):
            return type(value), self.signature(fields_of(value), depth - 1)
        if is_part_of_environment(value):  # Its state is hidden, so it is taken to change all the time.
            return object()
        if isinstance(value, np.generic | bytes | complex | os.PathLike):
            return repr(value)
        if is_data_frame(value):
            content = zlib.crc32(value.to_csv().encode()) if value.size < 10**6 else id(value)
            return type(value), value.shape, content
        return type(value), tuple(map(_array_signature, find_nested(value, (Tensor, np.ndarray), 2)))

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        """Returns the attributes that have `changed`, and the paths of those that cannot be saved, as `lost`."""
        changed = []
        lost = []
        for keys, slot in self.leaves():
            if not self._has_changed(keys, slot.value):
                continue
            if is_resource(slot.value):
                if self._is_replaced_function(keys, slot.value):
                    lost.append(self.path_of(keys))
                continue
            try:
                if self._is_large(slot.value) and not is_array(slot.value):
                    raise UsageError("it is too large")
                changed.append([list(keys), self._pack(keys, slot.value)])
            except UsageError:
                if self._is_needed_to_resume(keys, slot.value):
                    lost.append(self.path_of(keys))
        return {"changed": changed, "lost": lost}

    def load_state_dict(self, state: Mapping[str, Any], skip: Callable[[str], bool] = lambda path: False) -> None:
        """Restores the saved attributes, and resets other small ones, except those for whose path `skip` is true."""
        initial = {
            keys: self._initial_values[keys]
            for keys, slot in self.leaves()
            if keys in self._initial_values
            and self._has_changed(keys, slot.value)
            and self.path_of(keys) not in state.get("lost", ())  # A stream's replay may have made it again.
        }
        saved = {tuple(keys): packed for keys, packed in state["changed"]}
        for keys, packed in (initial | saved).items():
            if not skip(self.path_of(keys)) and (slot := self.find(keys)) is not None:
                with error_context(f"cannot resume {self.path_of(keys)}"):
                    self._unpack(packed, slot)

    def _pack(self, keys: AttributeKeys, value: Any) -> Any:
        if keys in self._initial_signatures and has_state_dict(value) and not isinstance(value, nn.Module):
            return ["state_dict", self._packer.pack(value.state_dict(), self.path_of(keys))]
        packed = self._packer.pack(value, self.path_of(keys))
        # Others may share a tensor that has only been changed in place, as a hook does a data set's labels.
        return ["in_place", packed] if value is not None and self._initial_tensors.get(keys) is value else packed

    def _unpack(self, packed: Any, slot: AttributeSlot) -> None:
        if isinstance(packed, list) and packed[0] == "state_dict":
            if not has_state_dict(slot.value):
                raise UsageError("it had a state_dict, and has none now")
            slot.value.load_state_dict(self._packer.unpack(packed[1]))
            return
        is_in_place = isinstance(packed, list) and packed[0] == "in_place"
        value = self._packer.unpack(packed[1] if is_in_place else packed, slot.value)
        if value is slot.value:  # It has been filled in place.
            return
        fits = isinstance(slot.value, Tensor) and slot.value.shape == getattr(value, "shape", None)
        if fits and (not slot.assign or (is_in_place and is_dense(value) and 0 not in slot.value.stride())):
            slot.value.detach().copy_(value)
        elif slot.assign:
            slot.assign(value)
        else:
            raise UsageError("it is in a tuple beside objects; keep it in an attribute of its own")

    def _is_needed_to_resume(self, keys: AttributeKeys, value: Any) -> bool:
        """Returns whether a value that cannot be saved is state, and not a cache or a collection of handles."""
        holder_type = self._structures.get(keys[:-1], (type(self._owner),))[0]
        if isinstance(holder_type, type) and not is_user_code(holder_type) and issubclass(holder_type, nn.Module):
            # What a library's layer makes for itself while it runs is taken for a cache, unless it holds numbers.
            return any(True for _ in find_nested(value, (Tensor, np.ndarray)))
        if isinstance(value, dict):
            value = list(value.values())
        items = value if isinstance(value, list | tuple) else [value]
        # `hooks_dict_ref` marks the handle that torch returns when a module's hook is registered.
        return not all(item is None or is_resource(item) or hasattr(item, "hooks_dict_ref") for item in items)

    def _is_replaced_function(self, keys: AttributeKeys, value: Any) -> bool:
        """Returns whether an attribute held one function or class when the run started, and holds another now."""
        initial = self._structures.get(keys, self._initial_signatures.get(keys))
        was_function = isinstance(initial, tuple) and initial[0] == "function"
        is_function = inspect.isroutine(value) or isinstance(value, type)
        return was_function and is_function and initial != self.signature(value)


def _is_cheap_to_keep(value: Any) -> bool:
    """Returns whether a value is a scalar, or a short container of scalars."""
    if type(value) not in (list, dict, set, deque):
        return type(value) in SCALARS
    items = itertools.chain(value, value.values()) if type(value) is dict else value
    return len(value) <= MAX_ITEMS and SCALARS.issuperset(map(type, items))


def _array_signature(value: Tensor | np.ndarray[Any, Any]) -> Any:
    """Returns the signature of a tensor or a NumPy array."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "O" or isinstance(value, np.memmap):
            return value.shape, None
        return value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if not is_dense(value) or type(value) not in (Tensor, nn.Parameter) or value.is_meta or value.is_inference():
        return id(value)
    if value.nbytes <= _MAX_BYTES_READ:
        return tuple(value.shape), fingerprint([value])
    # A large tensor is known by its version counter, and by a sample for the writes that the counter misses.
    sample = value.detach().reshape(-1)[:: value.numel() // 4096]
    return tuple(value.shape), fingerprint([sample]), id(value), value._version


def _iterator_signature(iterator: Iterator[Any]) -> Any:
    """Returns how far an iterator has come. One that has begun and cannot tell is taken to change all the time."""
    if inspect.isgenerator(iterator) and inspect.getgeneratorstate(iterator) != inspect.GEN_SUSPENDED:
        return inspect.getgeneratorstate(iterator)
    if isinstance(iterator, itertools.count | itertools.repeat):
        return repr(iterator)
    knows_length = type(iterator).__module__ == "builtins" and hasattr(iterator, "__length_hint__")
    return operator.length_hint(iterator) if knows_length else object()
