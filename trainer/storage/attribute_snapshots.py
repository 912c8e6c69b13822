"""Puts the attributes of a user's object back as they were, within one process."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from trainer.core.randomness import GENERATORS, set_generator_state, state_of_generator
from trainer.storage.attributes import Attributes, Keys
from trainer.storage.encoding import is_dense
from trainer.storage.packing import is_resource

_MOST_BYTES_COPIED = 2**26


def _content_of(value: Any) -> Any:
    """Returns a copy of what may be changed in place, or None."""
    if isinstance(value, list | dict | set | deque):
        return copy.copy(value)
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _MOST_BYTES_COPIED:
        return value.copy()
    if type(value) is Tensor and is_dense(value) and not value.is_meta and value.nbytes <= _MOST_BYTES_COPIED:
        return None if value.is_inference() else (value.detach().clone(), value._version)
    return state_of_generator(value) if isinstance(value, GENERATORS) else None


def _refill(value: Any, content: Any) -> None:
    if isinstance(value, GENERATORS):
        set_generator_state(value, content)
    elif isinstance(value, Tensor):
        if value._version != content[1] and value.shape == content[0].shape:
            value.detach().copy_(content[0])
    elif isinstance(value, np.ndarray):
        value[...] = content
    elif isinstance(value, dict):
        value.clear()
        for key, item in content.items():
            value[key] = item
    else:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(content)


class AttributeSnapshot:
    """It holds the attributes' own objects, so it also restores what no checkpoint could."""

    def __init__(self, attributes: Attributes) -> None:
        self._attributes = attributes
        self._held = {keys: (slot.value, _content_of(slot.value)) for keys, slot in attributes.leaves()}

    def restore(self, is_wanted: Callable[[Keys], bool] = lambda keys: True) -> None:
        """An attribute that has been made since goes again. A file or another handle stays as it is now."""
        now = dict(self._attributes.leaves())
        for keys, slot in now.items():
            if not is_wanted(keys) or (is_resource(slot.value) and not callable(slot.value)):
                continue
            if keys not in self._held:
                self._attributes.remove(keys)
                continue
            value, content = self._held[keys]
            if slot.value is not value and slot.put:
                slot.put(value)
            if content is not None:
                _refill(value, content)

    def was_reset(self, keys: Keys) -> bool:
        """Whether the attribute has been given a new value, or has lost items, since the snapshot."""
        (value, content), slot = self._held.get(keys, (None, None)), self._attributes.find(keys)
        if keys not in self._held or slot is None:
            return False
        return slot.value is not value or (isinstance(value, list | dict | set | deque) and len(value) < len(content))


@contextmanager
def attributes_kept(owners: Iterable[Attributes]) -> Iterator[None]:
    """What runs inside leaves no trace in those attributes."""
    snapshots = list(map(AttributeSnapshot, owners))
    try:
        yield
    finally:
        for each in snapshots:
            each.restore()
