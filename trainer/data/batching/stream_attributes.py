"""Saves what a user's samplers and iterables keep in attributes, such as a list that each epoch shuffles in place."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.utils.data import Dataset, IterableDataset, Sampler

from trainer.core.user_code import is_user_code
from trainer.storage.attribute_packing import Packer
from trainer.storage.attribute_slots import is_modest
from trainer.storage.attributes import AttributeTracker


def _is_saved_elsewhere(_: Any, value: Any) -> bool:
    return isinstance(value, nn.Module | Dataset) and not isinstance(value, IterableDataset)


def _is_reader(value: Any) -> bool:
    return isinstance(value, Iterator) or callable(getattr(type(value), "get_nowait", None))


def _tracker(part: Any, follows: Callable[[Any], bool]) -> AttributeTracker:
    return AttributeTracker(part, "data.train", Packer({}), _is_saved_elsewhere, follows)


class StreamAttributes:
    """The attributes of a stream's `parts` that have changed since the run was built."""

    def __init__(self, parts: Iterable[Any]) -> None:
        unique = {id(part): part for part in parts if not _is_saved_elsewhere((), part)}.values()
        own = [part for part in unique if isinstance(part, Sampler) or is_user_code(type(part))]
        self.trackers = [_tracker(part, is_modest) for part in own]
        self._reader_trackers = [_tracker(part, _is_reader) for part in own]

    def readers(self) -> list[Any]:
        """Returns the iterators and queues that the parts hold, whose places no checkpoint can."""
        return [slot.value for each in self._reader_trackers for _, slot in each.leaves()]

    def state(self) -> list[dict[str, Any]]:
        """Returns a copy, which later changes leave as it is."""
        return copy.deepcopy([each.state_dict() for each in self.trackers])

    def restore(self, state: list[dict[str, Any]] | None) -> None:
        for tracker, saved in zip(self.trackers, copy.deepcopy(state or []), strict=False):
            tracker.load_state_dict(saved)
