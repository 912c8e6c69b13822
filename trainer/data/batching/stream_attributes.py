"""Saves what a user's samplers and iterables keep in attributes, such as a list that each epoch shuffles in place."""

import copy
import inspect
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from torch.utils.data import Dataset, IterableDataset, Sampler

from trainer.core.user_code import is_user_code
from trainer.storage.attribute_packing import Packer, read_position
from trainer.storage.attribute_slots import is_plain_data
from trainer.storage.attributes import AttributeTracker


def _is_saved_elsewhere(_: Any, value: Any) -> bool:
    return isinstance(value, nn.Module | Dataset) and not isinstance(value, IterableDataset)


def _readers_in(value: Any) -> list[Any]:
    """Returns the iterators and queues that a value is, or that it lists, as a sampler may one for each class."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return list(itertools.takewhile(_is_reader, items))


def _is_reader(value: Any) -> bool:
    if read_position(value) is not None:  # A checkpoint holds its place.
        return False
    return isinstance(value, Iterator) or callable(getattr(type(value), "get_nowait", None))


def _is_used_up(reader: Any) -> bool:
    if inspect.isgenerator(reader):
        return inspect.getgeneratorstate(reader) == inspect.GEN_CLOSED
    return type(reader).__module__ == "builtins" and operator.length_hint(reader, 1) == 0


def _checkpoint_tracker(part: Any) -> AttributeTracker:
    def is_left_out(keys: Any, value: Any) -> bool:
        return _is_saved_elsewhere(keys, value) or bool(_readers_in(value))

    return AttributeTracker(part, "data.train", Packer({}), is_left_out, is_plain_data, samples_large_data=True)


def _snapshot_tracker(part: Any) -> AttributeTracker:
    """Within a process, an attribute can also be given back the reader that it had."""

    def follows(value: Any) -> bool:
        return is_plain_data(value) or _is_reader(value)

    return AttributeTracker(part, "data.train", Packer({}), _is_saved_elsewhere, follows, has_baseline=False)


class StreamAttributes:
    """The attributes of a stream's `parts` that have changed since the run was built."""

    def __init__(self, parts: Iterable[Any]) -> None:
        unique = {id(part): part for part in parts if not _is_saved_elsewhere((), part)}.values()
        self._parts = [part for part in unique if isinstance(part, Sampler) or is_user_code(type(part))]
        self._trackers = list(map(_checkpoint_tracker, self._parts))
        self.for_snapshots = list(map(_snapshot_tracker, self._parts))
        self._reads_on = False  # whether a reader has outlasted a pass outside training

    def trackers_between_passes(self, path: str, packer: Packer) -> dict[str, AttributeTracker]:
        """Returns a tracker for each part of data that is only scored, which no resume replays.

        An iterator that each pass makes anew is no state. One that lasts is, and a checkpoint says that it lacks it.
        """

        def follows(value: Any) -> bool:
            return self._reads_on if _readers_in(value) else is_plain_data(value)

        parts = {f"{path}.part_{position}": part for position, part in enumerate(self._parts)}
        return {
            name: AttributeTracker(part, name, packer, _is_saved_elsewhere, follows, samples_large_data=True)
            for name, part in parts.items()
        }

    def note_pass(self, readers_before: list[Any]) -> None:
        self._reads_on |= self.holds_any_of([each for each in readers_before if not _is_used_up(each)])

    def holds_any_of(self, readers: list[Any]) -> bool:
        return not set(map(id, readers)).isdisjoint(map(id, self.readers()))

    def readers(self) -> list[Any]:
        """Returns the iterators and queues that the parts hold, whose places no checkpoint can."""
        values = (slot.value for each in self.for_snapshots for _, slot in each.leaves())
        return [reader for value in values for reader in _readers_in(value)]

    def has_open_reader(self) -> bool:
        return not all(map(_is_used_up, self.readers()))

    def state(self) -> list[dict[str, Any]]:
        """Returns a copy, which later changes leave as it is."""
        return copy.deepcopy([each.state_dict() for each in self._trackers])

    def unsaved(self, state: list[dict[str, Any]] | None) -> list[str]:
        """Returns the paths of the attributes that had changed, and that a `state` lacks."""
        return [path for each in state or () for path in each["lost"]]

    def restore(self, state: list[dict[str, Any]] | None) -> None:
        for tracker, saved in zip(self._trackers, copy.deepcopy(state or []), strict=False):
            tracker.load_state_dict(saved)
