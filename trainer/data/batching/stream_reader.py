"""Reads a stream one batch at a time, and finds the place in it at which a run was stopped."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

from trainer.core.containers import find_nested
from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import counted
from trainer.core.randomness import derive_seed
from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import batch_order
from trainer.data.batching.loaders import loader_parts, preserve_datasets
from trainer.data.batching.streams import StreamData, checksums_of
from trainer.storage.encoding import encode

_Position = dict[str, Any] | None
_MIN_TELLING_BYTES = 32  # A smaller part of a batch may well be the same in another batch by chance.
_OTHER_START = "the training data does not begin as it did, and has no state_dict that holds its place"
_OTHER_REPLAY = (
    "the training data's batches came out otherwise in the replay, as they do if they depend on the network, "
    "and it has no state_dict that holds its place"
)


class StreamReader:
    """Reads a stream's batches for training, and keeps its place in them.

    A resumed run goes on from the source's `state_dict` if that tracks the batches, and else replays the epoch.
    If the source reads on from one epoch to the next, from an iterator or a queue, the earlier epochs are replayed too.
    """

    def __init__(self, data: StreamData, batch_size: int, seed: int) -> None:
        self._data = data
        self._batch_size = batch_size
        self._seed = seed
        self.taken = 0  # the batches of this epoch that have been handed out
        self._batches: Iterator[Batch] | None = None
        self._peeked: list[Batch] = []  # drawn from the source, but not handed out yet
        self._before_peeked: _Position = None  # the source's state before those, if it was taken
        self._is_over = False  # whether the source has said that the epoch has no more batches
        self._generators: list[Any] = []  # the states of the user's generators when this epoch began
        self._start: _Position = None  # the source's state when this epoch began
        self._after_first: _Position = None  # its state after the epoch's first batch
        self._state_moves = False  # whether that state has been seen to change from one batch to the next
        self._checksums: list[list[tuple[int, int]]] = []  # of the epoch's first two batches
        self._last_raw: Any = None  # the last batch that was handed out, as the source yielded it
        self._first_attributes: list[Any] = []  # those of the source's parts when this epoch began
        self._readers: list[Any] | None = None  # the source's iterators and queues when this epoch began, if not first
        self._reads_on = False  # whether one of those has outlasted an epoch
        self._may_read_on = False  # whether that is so, or cannot be ruled out yet
        self._very_first: list[list[tuple[int, int]]] = []  # the checksums of the first epoch's first two batches
        self._saved: dict[str, Any] | None = None  # the place to go on from, while no epoch is open
        self._has_format_1_order = False  # Format 1 shuffled the rows itself, even for a loader with a generator.
        self._has_refused_state = False
        self.check_mismatch: Callable[[str], None] | None = None  # raises, unless the next `begin` may lose the place

    def begin(self, epoch: int, offset: int) -> None:
        """Starts an epoch, or goes on with one of which `offset` samples have been used."""
        if not (offset and self._batches):
            self._open(epoch, offset, self._saved or {})
            self._saved = None
            self.check_mismatch = None

    def _report_mismatch(self, text: str) -> None:
        if self.check_mismatch:
            self.check_mismatch(text)
        logger.warning(f"{text}, so the batches from here on may not be those of an unbroken run")

    def _open(self, epoch: int, offset: int, saved: dict[str, Any]) -> None:
        self._peeked = []
        self._checksums = []
        self.taken = 0
        self._is_over = False
        if not offset:
            self._has_format_1_order = False
        has_moved_on = False
        if epoch and saved.get("replays_epochs"):
            with preserve_datasets(loader_parts(self._data.source)):
                has_moved_on = not self._replay_epochs(epoch)
            self._data.attributes.restore(None if offset else saved["attributes"])
        elif not offset and (lost := self._data.attributes.unsaved(saved.get("attributes"))):
            self._report_mismatch(f"the checkpoint lacks {lost[0]}, which could not be saved")
        self._readers = self._data.attributes.readers() if epoch else None
        self._data.set_generator_states(saved.get("generators") or [])
        self._generators = self._data.generator_states()
        if offset:
            self._data.attributes.restore(saved.get("first_attributes"))
        self._first_attributes = self._data.attributes.state()
        position = saved.get("position") if self._data.has_state else None
        if position and offset and not position.get("is_start"):
            self._resume_at(position, epoch, saved)
            return
        if position:
            self._data.restore(position)
        self._start = self._data.position()
        self._batches = (
            self._format_1_batches(epoch, offset) if self._has_format_1_order else self._from_start(epoch, offset)
        )
        if position and not self.peek(1):  # Its state was that of an epoch's end.
            self._batches = self._from_start(epoch, offset)
        if offset and not self._has_format_1_order:
            if has_moved_on:
                self._read_on(epoch, saved)
            else:
                self._find_place(epoch, offset, saved)
            self._data.attributes.restore(saved.get("attributes"))

    def _replay_epochs(self, count: int) -> bool:
        """Reads and drops whole epochs. Returns False, and keeps what it has read, if the source has moved on."""
        batches = itertools.chain.from_iterable(map(self._from_start, range(count)))
        first = list(itertools.islice(batches, 1))
        if not _has_restarted(self._very_first, first):
            self._report_mismatch(_OTHER_START)
            self._peeked = first
            return False
        logger.info(f"replaying {counted(count, 'epoch')} of the training data, which reads on from one to the next")
        deque(batches, maxlen=0)
        return True

    def _resume_at(self, position: dict[str, Any], epoch: int, saved: dict[str, Any]) -> None:
        """Goes on from a state of the source's own, which holds its place within the epoch."""
        self.taken = saved["taken"] or 0
        self._start = saved.get("start")
        self._checksums = saved.get("checksums", [])
        self._state_moves = True
        if saved.get("is_over"):
            self._data.restore(position)
            self._batches = iter(())
            self._is_over = True
        else:
            self._batches = self._data.epoch(epoch, self._seed, self.taken, position)

    def _from_start(self, epoch: int, offset: int = 0) -> Iterator[Batch]:
        return self._data.epoch(epoch, self._seed, is_repeated=offset > 0)

    def _format_1_batches(self, epoch: int, offset: int) -> Iterator[Batch]:
        """Returns the rest of an epoch that format 1 began, in the order that it gave a loader's rows."""
        data: Any = self._data.as_map_style
        rows = batch_order(data.size, self._seed, epoch)[offset:]
        count = len(rows) // self._batch_size if data.drop_last else None
        data.set_epoch(epoch, self._seed, is_repeated=True)
        return itertools.islice(data.load(rows.split(self._batch_size), derive_seed(self._seed, "load", epoch)), count)

    def _find_place(self, epoch: int, samples: int, saved: dict[str, Any]) -> None:
        """Passes over the batches that the stopped run has used, unless the source has moved on by itself."""
        before = saved.get("checksums")
        taken = saved.get("taken")
        if before and _has_restarted(before, self.peek(1)):
            self._replay(taken, samples, saved.get("is_format_1", False))
            if not self._has_replayed(set(saved.get("last", ()))):
                self._report_mismatch(_OTHER_REPLAY)
            return
        if before or self._data.is_iterator:
            self._report_mismatch(_OTHER_START)
        if self._data.is_repeatable or not (before or self._data.is_iterator):
            self._replay(taken, samples, saved.get("is_format_1", False))
        else:
            self._read_on(epoch, saved)

    def _has_replayed(self, last: set[tuple[int, int]]) -> bool:
        """True if the replay has ended in the batch that had the checksums `last`."""
        same = last & set(checksums_of(self._last_raw))
        # Samples that are fetched by index do not lead to one another, so it is enough that they are the same ones.
        return same == last or (self._data.has_exact_length and any(size >= _MIN_TELLING_BYTES for size, _ in same))

    def _read_on(self, epoch: int, saved: dict[str, Any]) -> None:
        """Goes on from wherever the source is, so that none of its batches is dropped."""
        # A random batch that was drawn for the comparison had the first batch's seed, and is drawn again.
        self._peeked = [batch for batch in self._peeked if not batch.is_random]
        self.taken = saved.get("taken") or 0
        self._checksums = saved.get("checksums") or []
        self._batches = self._data.epoch(epoch, self._seed, self.taken + len(self._peeked))

    def _replay(self, batches: int | None, samples: int, is_format_1: bool) -> None:
        """Reads and drops the used `batches` or, if the batch size has changed and that is None, the `samples`."""
        amount = counted(samples, "sample") if batches is None else f"{batches:,} batches"
        logger.info(f"replaying the epoch's first {amount} to find the place, since no state_dict of the data holds it")
        while (samples > 0) if batches is None else (self.taken < batches):
            if not (found := self.take(1)):
                raise UsageError("the training data ends before the point at which the run was stopped")
            samples -= _format_1_rows(found[0]) if is_format_1 else found[0].rows

    def peek(self, count: int) -> list[Batch]:
        """Returns the next `count` batches, or all that are left, without handing them out."""
        while len(self._peeked) < count and self._batches and (batch := next(self._batches, None)):
            self._peeked.append(batch)
            if batch.checksums is not None and len(self._checksums) < 2:
                self._checksums.append(batch.checksums)
            if (drawn := self.taken + len(self._peeked)) == 1:
                self._after_first = self._data.position()
            elif drawn == 2 and self._after_first:
                self._state_moves = not _are_equal_states(self._after_first, self._data.position())
        return self._peeked[:count]

    def take(self, count: int) -> list[Batch]:
        batches = self.peek(count)
        del self._peeked[: len(batches)]
        self._before_peeked = None
        self.taken += len(batches)
        if batches:
            self._last_raw = batches[-1].raw
        return batches

    def end_epoch(self) -> None:
        """Closes the epoch, so that a checkpoint from here on holds what the next one will begin with."""
        self._batches = None
        self._last_raw = None
        if self._readers is None:  # The first epoch may have made a lasting reader, or one for itself alone.
            self._very_first = self._very_first or self._checksums
            self._may_read_on = bool(self._data.attributes.readers())
        else:
            self._reads_on |= self._data.attributes.holds_any_of(self._readers)
            self._may_read_on = self._reads_on
        self._generators = self._data.generator_states()
        self._is_over = False

    def close(self) -> None:
        """Ends loader processes. Any other source stays open, so that a further `fit` simply reads on."""
        if self._batches and not self._data.is_iterator and self._data.has_workers:
            self._saved = self._checkpoint()
            self._batches = None

    def _position(self) -> _Position:
        """Returns the source's state if it says which batch comes next, and else the state to replay the epoch from."""
        now = self._before_peeked if self._peeked else self._data.position()
        is_a_place = self._state_moves or self._data.is_iterator
        if self._batches is None or (now and is_a_place and (self._is_over or not _are_equal_states(now, self._start))):
            return now
        return self._start and self._start | {"is_start": True}

    def _checkpoint(self) -> dict[str, Any]:
        """Returns all that `begin` needs to go on from here."""
        return self._saved or {
            "taken": self.taken,
            "position": self._position(),
            "is_over": self._is_over,
            "start": self._start,
            "generators": self._generators,
            "checksums": self._checksums,
            "last": checksums_of(_unchanged_parts(self._last_raw)),
            "first_attributes": self._first_attributes if self._batches else None,
            "attributes": self._data.attributes.state(),
        }

    def state_dict(self) -> dict[str, Any]:
        if self._batches and self._state_moves and self._data.length is None and not self._peeked:
            # A state that is taken after the last batch may look like a new epoch's, so the source must be asked.
            # The step's hooks have run by now, so the next batch is the one that the next step would have drawn.
            self._before_peeked = self._data.position()
            self._is_over = not self.peek(1)
        place = self._checkpoint()
        try:
            encode(place, {}, "the training data's state_dict()")
        except UsageError as error:
            if not self._has_refused_state:
                logger.warning(f"{error}; a resumed run will replay its epoch instead")
            self._has_refused_state = True
            place = place | {"position": None, "start": None}
        return place | {
            "batch_size": self._batch_size,
            "our_order": self._has_format_1_order,
            "state_moves": self._state_moves,
            "reads_on": [self._reads_on, self._may_read_on],
            "very_first": self._very_first,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches = None
        self._peeked = []
        self._state_moves = state.get("state_moves", False)
        self._has_format_1_order = self._data.as_map_style is not None and state.get("our_order", not state)
        taken = state["taken"] if state.get("batch_size") == self._batch_size else None
        checksums = [] if taken is None else state.get("checksums", [])
        self._saved = {"is_format_1": not state} | state | {"taken": taken, "checksums": checksums}
        self._reads_on, self._may_read_on = state.get("reads_on", (False, False))
        self._very_first = state.get("very_first", [])
        self._saved["replays_epochs"] = self._may_read_on and bool(self._very_first)
        if self._saved["replays_epochs"]:  # That starts from the source as it was made.
            return
        self._data.set_generator_states(state.get("generators") or [])
        if state.get("first_attributes") is None:  # No epoch is open, so hooks may change them before the next.
            self._data.attributes.restore(state.get("attributes"))


def _unchanged_parts(raw: Any) -> list[Tensor]:
    """Returns the tensors of a batch that nothing has written to, and so are as the source made them."""
    return [each for each in find_nested(raw, Tensor) if not each.is_inference() and not each._version]


def _has_restarted(before: list[list[tuple[int, int]]], first: list[Batch]) -> bool:
    """True if a stream has started again from its first batch. Some of a batch's parts may depend on the network."""
    if not first or (now := first[0].checksums) is None:
        return False
    second = before[1] if len(before) > 1 else []
    telling = {part for part in before[0] if part[0] >= _MIN_TELLING_BYTES and part not in second}
    return now == before[0] or not telling.isdisjoint(now)


def _are_equal_states(one: Any, two: Any) -> bool:
    first, structure = tree_flatten(one)
    second, other = tree_flatten(two)
    pairs = zip(first, second, strict=False)
    return structure == other and all(
        torch.equal(a, b) if isinstance(a, Tensor) else np.array_equal(a, b) for a, b in pairs
    )


def _format_1_rows(batch: Batch) -> int:
    """Returns the rows of a batch as format 1 counted them."""
    leaves = tree_leaves([batch.targets, batch.inputs])
    return next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 1)
