"""Keeps validation from changing the attributes that training changes, such as a pool of fakes or a carried state."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from trainer.storage.attribute_snapshots import AttributeSnapshot, preserve_attributes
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

    def catch_up(self) -> None:
        """Takes the attributes that have changed since the last validation for training's."""
        for path, owner in self._owners.items():
            left = self._left[path]
            changed = owner.changed_signatures(skip=self._known[path])
            self._known[path] |= {keys for keys, now in changed.items() if keys not in left or left[keys] != now}

    def _note_left(self) -> None:
        self._left = {path: owner.changed_signatures(skip=self._known[path]) for path, owner in self._owners.items()}

    def signatures(self) -> dict[str, Any]:
        """Returns a signature of each attribute that has changed, except those that only validation changes."""
        return {
            path: owner.changed_signatures(skip=self._left[path], sampled=self._known[path])
            for path, owner in self._owners.items()
        }

    @contextmanager
    def preserved(self, first_pass: Callable[[], AbstractContextManager[None]] | None) -> Iterator[None]:
        """Undoes what the block does to training's attributes. Before step 1, a `first_pass` shows which those are."""
        self.catch_up()
        is_early = first_pass is not None
        snapshots = {
            path: AttributeSnapshot(self._owners[path], only=None if is_early else keys)
            for path, keys in self._known.items()
            if keys or is_early
        }
        try:
            yield
        finally:
            if first_pass and any(self.signatures().values()):
                with preserve_attributes(self._owners.values()):
                    for snapshot in snapshots.values():
                        snapshot.restore()
                    with first_pass():
                        self.catch_up()
            for path, snapshot in snapshots.items():
                snapshot.restore(self._known[path])
            self._note_left()

    def state_dict(self) -> dict[str, list[list[Any]]]:
        """Returns training's attributes. Those that have changed since the last validation count, and are not kept."""
        known = {path: set(keys) for path, keys in self._known.items()}
        self.catch_up()
        state = {path: sorted(map(list, keys), key=repr) for path, keys in self._known.items() if keys}
        self._known = known  # Otherwise the time of a checkpoint could decide what a validation restores.
        return state

    def load_state_dict(self, state: Mapping[str, list[list[Any]]]) -> None:
        """The attributes themselves must have been restored."""
        self._known = {path: set(map(tuple, state.get(path, ()))) for path in self._owners}
        self._note_left()
