"""Gives each micro-batch the tensors that an earlier loss has left in attributes for that same micro-batch.

A GAN's losses often pass the fakes on in this way. Each loss goes through all of a step's micro-batches before the
next begins, so the attribute would otherwise hold the last one's.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from trainer.core.containers import find_nested
from trainer.storage.attribute_slots import MAX_ITEMS, AttributeSlot, item_slots
from trainer.storage.attributes import AttributeTracker


class Handover:
    def __init__(self, owners: Iterable[AttributeTracker]) -> None:
        self._owners = list(owners)
        self._left: defaultdict[int, dict[Any, AttributeSlot]] = defaultdict(dict)  # by the micro-batch's position

    def clear(self) -> None:
        self._left.clear()

    @contextmanager
    def around(self, position: int) -> Iterator[None]:
        """Encloses one loss's forward pass over the micro-batch at `position`."""
        for slot in self._left[position].values():
            if slot.assign:
                slot.assign(slot.value)
        before = self._slots()
        yield
        for place, slot in self._slots().items():
            is_new = place not in before or before[place].value is not slot.value
            if is_new and (place in self._left[position] or any(True for _ in find_nested(slot.value, Tensor))):
                self._left[position][place] = slot

    def _slots(self) -> dict[Any, AttributeSlot]:
        """Returns the owners' attributes, and the items of those that are small dicts."""
        slots: dict[Any, AttributeSlot] = {}
        for owner in self._owners:
            for keys, slot in owner.leaves():
                slots[owner, keys] = slot
                if type(slot.value) is dict and len(slot.value) <= MAX_ITEMS:
                    slots |= {(owner, keys, key): each for key, each in item_slots(slot.value, slot.value).items()}
        return slots
