"""Restores the attributes of a user's object to an earlier state, within one process."""

import copy
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from trainer.core.randomness import GENERATOR_TYPES, get_generator_state, set_generator_state
from trainer.storage.attribute_packing import is_resource
from trainer.storage.attributes import AttributeKeys, AttributeTracker
from trainer.storage.encoding import is_dense

_MAX_COPIED_BYTES = 2**26


class AttributeSnapshot:
    """The attributes at one moment. It holds their own objects, so it also restores what no checkpoint could."""

    def __init__(
        self,
        attributes: AttributeTracker,
        max_bytes: int = _MAX_COPIED_BYTES,
        only: Container[AttributeKeys] | None = None,
    ) -> None:
        """It has all attributes or `only` some. The content of a tensor or an array of over `max_bytes` is not kept."""
        self._attributes = attributes
        self._saved = {
            keys: (slot.value, _copy_content(slot.value, max_bytes))
            for keys, slot in attributes.leaves()
            if only is None or keys in only
        }

    def restore(self, only: Container[AttributeKeys] | None = None) -> None:
        """Restores all attributes or `only` some, and removes new ones. A file or another handle stays as it is."""
        for keys, slot in list(self._attributes.leaves()):
            is_handle = is_resource(slot.value) and not callable(slot.value)
            if is_handle or (only is not None and keys not in only):
                continue
            if keys not in self._saved:
                self._attributes.remove(keys)
                continue
            value, content = self._saved[keys]
            if slot.value is not value and slot.assign:
                slot.assign(value)
            if content is not None:
                _restore_content(value, content)

    def was_reset(self, keys: AttributeKeys) -> bool:
        """Returns whether the attribute has been given a new value, or has lost items, since the snapshot."""
        slot = self._attributes.find(keys)
        if keys not in self._saved or slot is None:
            return False
        value, content = self._saved[keys]
        has_lost_items = isinstance(value, list | dict | set | deque) and len(value) < len(content)
        return slot.value is not value or has_lost_items


@contextmanager
def preserve_attributes(owners: Iterable[AttributeTracker]) -> Iterator[None]:
    """Undoes whatever the block does to those attributes."""
    snapshots = [AttributeSnapshot(each) for each in owners]
    try:
        yield
    finally:
        for snapshot in snapshots:
            snapshot.restore()


def _copy_content(value: Any, max_bytes: int) -> Any:
    """Returns a copy of the content of a value that can be changed in place, or None."""
    if isinstance(value, list | dict | set | deque):
        return copy.copy(value)
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= max_bytes:
        return value.copy()
    if type(value) is Tensor and is_dense(value) and not value.is_meta and value.nbytes <= max_bytes:
        return None if value.is_inference() else (value.detach().clone(), value._version)
    return get_generator_state(value) if isinstance(value, GENERATOR_TYPES) else None


def _restore_content(value: Any, content: Any) -> None:
    if isinstance(value, GENERATOR_TYPES):
        set_generator_state(value, content)
    elif isinstance(value, Tensor):
        saved, version = content
        if value._version != version and value.shape == saved.shape:
            value.detach().copy_(saved)
    elif isinstance(value, np.ndarray):
        value[...] = content
    elif isinstance(value, dict):
        value.clear()
        for key, item in content.items():  # A Counter's `update` would add to the items.
            value[key] = item
    elif isinstance(value, set):
        value.clear()
        value.update(content)
    else:
        value.clear()
        value.extend(content)
