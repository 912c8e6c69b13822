"""Reads a stream one batch at a time, and finds the place in it at which a run was stopped."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import counted
from trainer.core.randomness import derived
from trainer.data.batches import Batch
from trainer.data.batching import batch_order
from trainer.data.streams import Stream
from trainer.storage.encoding import encode

Position = dict[str, Any] | None
_LEAST_BYTES = 32  # A smaller part of a batch may well be the same in another batch by chance.


class StreamReader:
    """A resumed run goes on from the source's `state_dict` if that tracks the batches, and else replays the epoch."""

    def __init__(self, data: Stream, batch_size: int, seed: int) -> None:
        self._data, self._batch_size, self._seed = data, batch_size, seed
        self.taken = 0  # the batches of this epoch that have been handed out
        self._batches: Iterator[Batch] | None = None
        self._held: list[Batch] = []  # drawn from the source, but not handed out yet
        self._before_held: Position = None  # the source's state before those, if it was taken
        self._is_over = False  # whether the source has said that the epoch has no more batches
        self._generators: list[Any] = []  # the states of the user's generators when this epoch began
        self._start: Position = None  # the source's state when this epoch began
        self._after_first: Position = None  # its state after the epoch's first batch
        self._state_moves = False  # whether that state has been seen to change from one batch to the next
        self._checksums: list[list[tuple[int, int]]] = []  # of the epoch's first two batches
        self._saved: dict[str, Any] | None = None  # the place to go on from, while no epoch is open
        self._is_in_our_order = False  # format 1 shuffled the rows of a loader with a generator itself
        self._has_refused_state = False

    def begin(self, epoch: int, offset: int) -> None:
        """Starts an epoch, or goes on with one of which `offset` samples have been used."""
        if offset and self._batches:
            return
        saved, self._saved = self._saved or {}, None
        self._held, self._checksums, self.taken, self._is_over = [], [], 0, False
        self._is_in_our_order &= offset > 0
        self._data.set_generator_states(saved.get("generators") or [])
        self._generators = self._data.generator_states()
        position = saved.get("position") if self._data.has_state else None
        if position and offset and not position.get("is_start"):
            self.taken, self._start = saved["taken"] or 0, saved.get("start")
            self._checksums, self._state_moves = saved.get("checksums", []), True
            self._batches = self._data.epoch(epoch, self._seed, self.taken, position)
            if saved.get("is_over"):
                self._data.restore(position)
                self._batches, self._is_over = iter(()), True
            return
        if position:
            self._data.restore(position)
        self._start = self._data.position()
        self._batches = self._in_our_order(epoch, offset) if self._is_in_our_order else self._from_start(epoch)
        if position and not self.peek(1):  # its state was that of an epoch's end
            self._batches = self._from_start(epoch)
        if offset and not self._is_in_our_order:
            self._find_place(epoch, offset, saved)

    def _from_start(self, epoch: int) -> Iterator[Batch]:
        return self._data.epoch(epoch, self._seed)

    def _in_our_order(self, epoch: int, offset: int) -> Iterator[Batch]:
        data: Any = self._data.unordered
        rows = batch_order(data.size, self._seed, epoch)[offset:]
        count = len(rows) // self._batch_size if data.drop_last else None
        data.set_epoch(epoch)
        return itertools.islice(data.load(rows.split(self._batch_size), derived(self._seed, "load", epoch)), count)

    def _find_place(self, epoch: int, samples: int, saved: dict[str, Any]) -> None:
        """Passes over the batches that the stopped run has used, unless the source has moved on by itself."""
        before, taken = saved.get("checksums"), saved.get("taken")
        if before and _begins_alike(before, self.peek(1)):
            self._replay(taken, samples, saved.get("is_format_1", False))
            return
        if before or not self._data.is_repeatable:
            logger.warning(
                "the training data does not begin as it did, and has no state_dict that holds its place, "
                "so the batches from here on are not those of an unbroken run"
            )
        if self._data.is_repeatable:
            self._replay(taken, samples, saved.get("is_format_1", False))
            return
        # A random batch that was drawn for the comparison had the first batch's seed, and is drawn again.
        self._held = [batch for batch in self._held if not batch.is_random]
        self.taken, self._checksums = taken or 0, before or []
        self._batches = self._data.epoch(epoch, self._seed, self.taken + len(self._held))

    def _replay(self, batches: int | None, samples: int, is_format_1: bool) -> None:
        """Counts in batches, or in samples if the batch size has changed."""
        amount = counted(samples, "sample") if batches is None else f"{batches:,} batches"
        logger.info(f"replaying the epoch's first {amount} to find the place, since no state_dict of the data holds it")
        while samples > 0 if batches is None else self.taken < batches:
            if not (found := self.take(1)):
                raise UsageError("the training data ends before the point at which the run was stopped")
            samples -= _first_length(found[0]) if is_format_1 else found[0].rows

    def peek(self, count: int) -> list[Batch]:
        """Returns the next `count` batches, or all that are left, without handing them out."""
        while len(self._held) < count and self._batches and (batch := next(self._batches, None)):
            self._held.append(batch)
            if batch.checksums is not None and len(self._checksums) < 2:
                self._checksums.append(batch.checksums)
            if (drawn := self.taken + len(self._held)) == 1:
                self._after_first = self._data.position()
            elif drawn == 2 and self._after_first:
                self._state_moves = not _are_alike(self._after_first, self._data.position())
        return self._held[:count]

    def take(self, count: int) -> list[Batch]:
        batches = self.peek(count)
        del self._held[: len(batches)]
        self._before_held = None
        self.taken += len(batches)
        return batches

    def end_epoch(self) -> None:
        """A checkpoint that is taken from here on holds what the next epoch will begin with."""
        self._batches, self._generators, self._is_over = None, self._data.generator_states(), False

    def close(self) -> None:
        """Ends loader processes. Any other source stays open, so that a further `fit` simply reads on."""
        if self._batches and self._data.is_repeatable and self._data.has_workers:
            self._saved, self._batches = self._place(), None

    def _position(self) -> Position:
        """The source's state if it says which batch comes next, and otherwise the state to replay the epoch from."""
        now = self._before_held if self._held else self._data.position()
        is_a_place = self._state_moves or not self._data.is_repeatable
        if self._batches is None or (now and is_a_place and (self._is_over or not _are_alike(now, self._start))):
            return now
        return self._start and self._start | {"is_start": True}

    def _place(self) -> dict[str, Any]:
        return self._saved or {
            "taken": self.taken,
            "position": self._position(),
            "is_over": self._is_over,
            "start": self._start,
            "generators": self._generators,
            "checksums": self._checksums,
        }

    def state_dict(self) -> dict[str, Any]:
        if self._batches and self._state_moves and self._data.length is None and not self._held:
            # A state that is taken after the last batch may look like a new epoch's, so the source must be asked.
            # The step's hooks have run by now, so the next batch is the one that the next step would have drawn.
            self._before_held = self._data.position()
            self._is_over = not self.peek(1)
        place = self._place()
        try:
            encode(place, {}, "the training data's state_dict()")
        except UsageError as error:
            if not self._has_refused_state:
                logger.warning(f"{error}; a resumed run will replay its epoch instead")
            place, self._has_refused_state = place | {"position": None, "start": None}, True
        facts = {"batch_size": self._batch_size, "our_order": self._is_in_our_order, "state_moves": self._state_moves}
        return place | facts

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches, self._held, self._state_moves = None, [], state.get("state_moves", False)
        self._is_in_our_order = self._data.unordered is not None and state.get("our_order", not state)
        taken = state["taken"] if state.get("batch_size") == self._batch_size else None
        checksums = [] if taken is None else state.get("checksums", [])
        self._saved = {"is_format_1": not state} | state | {"taken": taken, "checksums": checksums}
        self._data.set_generator_states(state.get("generators") or [])


def _begins_alike(before: list[list[tuple[int, int]]], first: list[Batch]) -> bool:
    """Whether a stream has started again from its first batch. Some of a batch's parts may depend on the network."""
    if not first or (now := first[0].checksums) is None:
        return False
    second = before[1] if len(before) > 1 else []
    telling = {part for part in before[0] if part[0] >= _LEAST_BYTES and part not in second}
    return now == before[0] or not telling.isdisjoint(now)


def _are_alike(one: Any, two: Any) -> bool:
    (first, structure), (second, other) = tree_flatten(one), tree_flatten(two)
    pairs = zip(first, second, strict=False)
    return structure == other and all(
        torch.equal(a, b) if isinstance(a, Tensor) else np.array_equal(a, b) for a, b in pairs
    )


def _first_length(batch: Batch) -> int:
    """The rows of a batch as format 1 counted them."""
    leaves = tree_leaves([batch.targets, batch.inputs])
    return next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 1)
