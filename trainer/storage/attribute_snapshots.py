"""Restores the attributes of a user's object to an earlier state, within one process."""

import copy
import io
import itertools
import operator
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import psutil
from torch import Tensor, nn

from trainer.core.log import logger
from trainer.core.randomness import GENERATOR_TYPES, get_generator_state, set_generator_state
from trainer.storage.attribute_packing import SCALARS, count_arguments, has_state_dict, is_resource, read_position
from trainer.storage.attribute_slots import is_array, sample_of
from trainer.storage.attributes import AttributeKeys, AttributeTracker
from trainer.storage.encoding import is_dense

_MAX_COPIED_BYTES = 2**26
_MAX_ENTERED_ITEMS = 2**16
_MAX_ENTERED_IN_VALIDATION = 2**10  # A longer list is a history, whose items stay as they are.


class AttributeSnapshot:
    """The attributes at one moment. It holds their own objects, so it also restores what no checkpoint could."""

    def __init__(
        self,
        attributes: AttributeTracker,
        max_bytes: int = _MAX_COPIED_BYTES,
        only: Container[AttributeKeys] | None = None,
        is_thorough: bool = False,
    ) -> None:
        """It has all attributes or `only` some. The content of a tensor or an array of over `max_bytes` is not kept.

        Only if it `is_thorough` does it have that of parameters and modules, such as a teacher's.
        """
        self._attributes = attributes
        max_items = _MAX_ENTERED_ITEMS if only is None else _MAX_ENTERED_IN_VALIDATION
        self._saved = {
            keys: (slot.value, _copy_contents(slot.value, max_bytes, max_items, is_thorough, attributes))
            for keys, slot in attributes.leaves()
            if only is None or keys in only
        }
        self._counts = {keys: found for keys, (value, _) in self._saved.items() if (found := count_arguments(value))}
        uncopied = (value for value, contents in self._saved.values() if is_array(value) and not contents)
        self._samples = [(each, sample_of(each)) for each in uncopied if each.ndim and each.nbytes > max_bytes]
        # A setting that is None may be given an object, and is then an attribute like the others.
        self._saved |= {keys: (value, []) for keys, value in attributes.skipped().items() if value is None}

    def restore(self, only: Container[AttributeKeys] | None = None) -> None:
        """Restores all attributes or `only` some, and removes new ones. A log file or another handle stays as it is."""
        # If an array that was too large to copy has been shuffled in place, those that share its rows must stay so too.
        shuffled = {len(each) for each, sample in self._samples if sample_of(each) != sample}
        slots = dict(self._attributes.leaves())
        for keys in [each for each in self._saved if each not in slots]:
            if (emptied := self._attributes.find(keys)) and emptied.value is None:  # It is gone, or is None now.
                slots[keys] = emptied
        for keys, slot in slots.items():
            is_handle = is_resource(slot.value) and not callable(slot.value)
            if is_handle or (only is not None and keys not in only):
                continue
            if keys not in self._saved:
                self._attributes.remove(keys)
                continue
            value, contents = self._saved[keys]
            if shuffled and _rows_of(value) in shuffled:
                continue
            if keys in self._counts and count_arguments(value) != self._counts[keys]:  # It cannot be turned back.
                value = itertools.count(*self._counts[keys])
            if slot.value is not value and slot.assign:
                slot.assign(value)
            for part, content in contents:
                _restore_content(part, content, self._attributes)

    def report_lasting_changes(self) -> None:
        for array, sample in self._samples:
            if sample_of(array) != sample:
                logger.warning(
                    f"an array of shape {tuple(array.shape)} was changed in place, and is too large to put back; "
                    "make the data anew for a run that is to be repeatable"
                )

    def was_reset(self, keys: AttributeKeys) -> bool:
        """Returns whether the attribute has been given a new value, or has lost items, since the snapshot."""
        slot = self._attributes.find(keys)
        if keys not in self._saved or slot is None:
            return False
        value, contents = self._saved[keys]
        has_lost_items = isinstance(value, list | dict | set | deque) and len(_items_of(value)) < len(contents[0][1])
        return slot.value is not value or has_lost_items


@contextmanager
def preserve_attributes(owners: Iterable[AttributeTracker], is_thorough: bool = False) -> Iterator[None]:
    """Undoes whatever the block does to those attributes."""
    with ExitStack() as stack:
        for each in owners:
            snapshot = (
                AttributeSnapshot(each, _spare_bytes(), is_thorough=True) if is_thorough else AttributeSnapshot(each)
            )
            stack.callback(snapshot.restore)
            if is_thorough:
                stack.callback(snapshot.report_lasting_changes)
        yield


def _spare_bytes() -> int:
    """Returns how large an array a trial may copy, so that it can take back a shuffle in place."""
    return max(_MAX_COPIED_BYTES, int(psutil.virtual_memory().available) // 8)


def _rows_of(value: Any) -> int | None:
    return len(value) if type(value) is list or (is_array(value) and value.ndim) else None


def _copy_contents(
    value: Any, max_bytes: int, max_items: int, is_thorough: bool, tracker: AttributeTracker
) -> list[tuple[Any, Any]]:
    """Returns a value and its parts, as far as they can be changed in place, each with a copy of its content."""
    contents: list[tuple[Any, Any]] = []
    pending = [value]
    seen = set()
    while pending:
        part = pending.pop()
        if type(part) in SCALARS or id(part) in seen or tracker.is_known(part):
            continue
        seen.add(id(part))
        if isinstance(part, list | dict | set | deque):
            contents.append((part, _items_of(part)))
        elif isinstance(part, GENERATOR_TYPES):
            contents.append((part, get_generator_state(part)))
        elif (position := read_position(part)) is not None:
            contents.append((part, position))
        elif isinstance(part, nn.Module):
            pending += [vars(part)] if is_thorough else []
        elif has_state_dict(part):
            contents.append((part, (copy.deepcopy(part.state_dict()), tracker.signature(part))))
        elif is_thorough and type(part) is nn.Parameter and _has_plain_memory(part):
            contents.append((part, part.detach().clone()))
        elif _has_plain_memory(part) and not isinstance(part, nn.Parameter) and part.nbytes <= max_bytes:
            max_bytes -= part.nbytes
            contents.append((part, part.detach().clone() if isinstance(part, Tensor) else part.copy()))
        if isinstance(part, list | tuple | dict | deque) and len(part) <= max_items:
            pending += part.values() if isinstance(part, dict) else part
    return contents


def _items_of(container: Any) -> list[Any]:
    """Returns the items, or a dict's keys and values in turn. A subclass's own copy might share them with it."""
    return list(itertools.chain.from_iterable(container.items()) if isinstance(container, dict) else container)


def _restore_items(container: Any, items: list[Any]) -> None:
    now = _items_of(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):  # A Counter's `update` would add to the items.
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _has_plain_memory(value: Any) -> bool:
    if type(value) in (Tensor, nn.Parameter):
        return is_dense(value) and not (value.is_meta or value.is_inference() or 0 in value.stride())
    return type(value) is np.ndarray and value.flags.writeable


def _restore_content(value: Any, content: Any, tracker: AttributeTracker) -> None:
    if isinstance(value, GENERATOR_TYPES):
        set_generator_state(value, content)
    elif isinstance(value, Tensor):
        # Neither a write through `data` nor this one is counted in the tensor's version.
        if value.shape == content.shape and not (value.is_cpu and content.is_cpu and value.equal(content)):
            value.data.copy_(content)
    elif isinstance(value, io.IOBase):
        if read_position(value) not in (None, content):
            value.seek(content)
    elif isinstance(value, np.ndarray):
        value[...] = content
    elif isinstance(value, list | dict | set | deque):
        _restore_items(value, content)
    else:
        state, signature = content
        if tracker.signature(value) != signature:  # Loading may do more than set the state.
            value.load_state_dict(state)
