"""Remembers how the user's objects were when the run began, since a checkpoint has only what had changed by then."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from trainer.scheduling.hook_list import HookList
from trainer.storage.attribute_snapshots import AttributeSnapshot, preserve_attributes
from trainer.storage.attributes import AttributeTracker

_MAX_COPIED_BYTES = 2**22
_MAX_TEACHER_BYTES = 2**26  # A larger one needs a new Trainer to go back to a step before its first change.


class FirstAttributes:
    def __init__(self, user_attributes: Callable[[], Iterable[AttributeTracker]], hooks: HookList) -> None:
        self._user_attributes = user_attributes
        self._hooks = hooks
        self._snapshots: dict[AttributeTracker, AttributeSnapshot] | None = None

    def record_new(self) -> None:
        """Records the attributes of the layers, losses and data sets once, and those of each new hook."""
        trackers = [each.attributes for each in self._hooks if each.attributes]
        if self._snapshots is None:
            self._snapshots = {}
            trackers += self._user_attributes()
        for each in trackers:
            if each not in self._snapshots:
                self._snapshots[each] = AttributeSnapshot(each, _MAX_COPIED_BYTES, is_thorough=_has_small_teacher(each))

    def restore(self) -> None:
        for snapshot in (self._snapshots or {}).values():
            snapshot.restore()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Has the objects as they first were inside the block, and as they are now after it."""
        with preserve_attributes(self._snapshots or (), is_thorough=True):
            self.restore()
            yield


def _has_small_teacher(tracker: AttributeTracker) -> bool:
    """Returns whether it holds modules outside the network, and a copy of their weights would cost little."""
    weights = {slot.value for _, slot in tracker.leaves() if isinstance(slot.value, nn.Parameter)}
    weights = {each for each in weights if not tracker.is_known(each)}
    return 0 < sum(each.nbytes for each in weights) <= _MAX_TEACHER_BYTES
