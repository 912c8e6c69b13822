"""Keeps validation from changing the attributes that training changes, such as a pool of fakes or a carried state."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trainer.storage.attribute_snapshots import AttributeSnapshot
from trainer.storage.attributes import AttributeKeys, AttributeTracker


class TrainingAttributes:
    """An attribute is training's once it has changed outside validation, other than back to its first value.

    Any other is left as validation leaves it, so a list of outputs that only validation fills is there for a hook.
    """

    def __init__(self, owners: Mapping[str, AttributeTracker]) -> None:
        self._owners = owners
        self._known: dict[str, set[AttributeKeys]] = {path: set() for path in owners}
        # For the others that have changed, this has their signatures as the last validation left them.
        self._left: dict[str, dict[AttributeKeys, Any]] = {path: {} for path in owners}

    def _catch_up(self) -> None:
        for path, owner in self._owners.items():
            left = self._left[path]
            changed = owner.changed_signatures(skip=self._known[path])
            self._known[path] |= {keys for keys, now in changed.items() if keys not in left or left[keys] != now}

    def _note_left(self) -> None:
        self._left = {path: owner.changed_signatures(skip=self._known[path]) for path, owner in self._owners.items()}

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes what the block does to training's attributes."""
        self._catch_up()
        snapshots = [
            (AttributeSnapshot(self._owners[path], only=keys), keys) for path, keys in self._known.items() if keys
        ]
        try:
            yield
        finally:
            for snapshot, keys in snapshots:
                snapshot.restore(keys)
            self._note_left()

    def state_dict(self) -> dict[str, list[list[Any]]]:
        """Returns training's attributes. Those that have changed since the last validation count, and are not kept."""
        known = {path: set(keys) for path, keys in self._known.items()}
        self._catch_up()
        state = {path: sorted(map(list, keys), key=repr) for path, keys in self._known.items() if keys}
        self._known = known  # Otherwise the time of a checkpoint could decide what a validation restores.
        return state

    def load_state_dict(self, state: Mapping[str, list[list[Any]]]) -> None:
        """The attributes themselves must have been restored."""
        self._known = {path: set(map(tuple, state.get(path, ()))) for path in self._owners}
        self._note_left()
