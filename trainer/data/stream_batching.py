"""Hands out a stream's batches, and finds the place in it at which a run was stopped."""

import itertools
import math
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
from trainer.data.batching import Batcher, batch_order
from trainer.data.streams import Stream, are_different, no_batch
from trainer.distributed.workers import Workers
from trainer.storage.encoding import encode

Position = dict[str, Any] | None


class StreamBatcher(Batcher):
    """Reads one batch ahead, to know an epoch's last step before it is made."""

    data: Stream

    def __init__(self, data: Stream, batch_size: int, accumulate: int, seed: int, workers: Workers) -> None:
        super().__init__(data, batch_size, accumulate, seed, workers)
        self._filler, self._samples_ahead = list[Batch](), 0
        self._batches: Iterator[Batch] | None = None
        self._ahead: list[tuple[Batch, Position]] = []  # each with the source's position after it
        self._taken: int | None = 0  # in this epoch; None if only the samples are known
        self._last = range(0)
        self._position: Position = None  # after the last batch that was taken
        self._generators: list[Tensor] | None = None  # as this epoch found them, or as the next will
        self._start: Position = None  # as this epoch found the source, if its state does not follow the batches
        self._follows = True
        self._is_format_1 = self._has_refused_state = False
        self._is_in_our_order = False  # format 1 shuffled the rows of a loader with a generator itself

    @property
    def _readers(self) -> Workers:
        """Those that take turns at this stream's batches."""
        return self._workers.alone() if self.data.is_sharded else self._workers

    @property
    def _per_step(self) -> int:
        return self.accumulate * self._readers.count

    def steps_after(self, offset: int) -> int | None:
        return None if self.data.length is None or offset else math.ceil(self.data.length / self._per_step)

    def batch_of_one(self) -> Batch | None:
        return self.data.batch_of_one()

    def begin(self, epoch: int, offset: int) -> None:
        if (
            self._batches and self.ready and not self.data.is_repeatable
        ):  # a further fit goes on with what was read ahead
            return
        is_restart, position = self._batches is None, None
        if is_restart:
            self.data.set_generator_states(self._generators or [])
            position = self._position if self._position and self.data.position() else None
        if position and position.get("is_start"):
            self.data.restore(position)
            position, self._follows = None, False
        self._generators, self._ahead, self._start = self.data.generator_states(), [], self.data.position()
        self._is_in_our_order &= offset > 0
        first = (self._taken or 0) if offset and position else 0
        self._batches = self.data.epoch(epoch, self._seed, first, position)
        if self._is_in_our_order:
            self._batches = self._in_our_order(epoch, offset)
        elif offset and not position:
            first = self._replay(self._batches, offset)
        self._taken = first
        if self._workers.count > 1 and not self.data.is_repeatable:
            self._read_ahead()
            self.data.is_sharded |= are_different((batch for batch, _ in self._ahead[:2]), self._workers)
        self._look_ahead()
        if position and not (offset or self.ready):  # its state was that of an epoch's end
            self._batches = self.data.epoch(epoch, self._seed)
            self._look_ahead()
        if offset and not self.ready:
            raise UsageError("the training data ends before the point at which the run was stopped")
        if not self.ready:
            raise no_batch()
        if self._start and not position and len(self._ahead) > 1:
            self._follows = not _are_alike(self._ahead[0][1], self._ahead[1][1])

    def _in_our_order(self, epoch: int, offset: int) -> Iterator[Batch]:
        data: Any = self.data.unordered
        rows = batch_order(data.size, self._seed, epoch)[offset:]
        count = len(rows) // self.batch_size if data.drop_last else None
        data.set_epoch(epoch)
        return itertools.islice(data.load(rows.split(self.batch_size), derived(self._seed, "load", epoch)), count)

    def _replay(self, batches: Iterator[Batch], samples: int) -> int:
        if not self.data.is_repeatable:
            logger.warning("the training data is an iterator without a state_dict, so it goes on from wherever it is")
            return 0
        amount = counted(samples, "sample") if self._taken is None else f"{self._taken:,} batches"
        logger.warning(
            f"replaying the epoch's first {amount} to find the place, since no state_dict of the data holds it; "
            "this is exact if they depend only on the epoch and on seeded generators"
        )
        count = 0
        while (samples > 0 if self._taken is None else count < self._taken) and (batch := next(batches, None)):
            count, samples = count + 1, samples - (_first_length(batch) if self._is_format_1 else batch.rows)
        return count

    def _read_ahead(self) -> None:
        while len(self._ahead) <= self._per_step and self._batches and (batch := next(self._batches, None)):
            self._ahead.append((batch, self.data.position()))

    def _look_ahead(self) -> None:
        self._read_ahead()
        step = self._ahead[: self._per_step]
        found = [len(step), len(self._ahead) - len(step), sum(batch.rows for batch, _ in step)]
        if self.data.is_sharded:  # the epoch lasts as long as the longest shard
            found = self._workers.add_up(torch.tensor(found)).tolist()
        self.ready, self._samples_ahead = min(1, found[0]), found[2]
        self.left = math.inf if found[1] else self.ready

    def take(self) -> tuple[list[Batch], int]:
        step, self._ahead, samples = self._ahead[: self._per_step], self._ahead[self._per_step :], self._samples_ahead
        self._last = range(self._taken or 0, (self._taken or 0) + len(step))
        self._taken, self._position = self._last.stop, step[-1][1] if step else self._position
        self._look_ahead()
        if not self.ready:
            self._position, self._generators = self.data.position(), self.data.generator_states()
        if self._position and not self._follows:
            self._position = ((self.ready and self._start) or self._position) | {"is_start": True}
        batches, readers = [batch for batch, _ in step], self._readers
        self._filler = batches[:1] or self._filler or [next(self.data.batches(1))]
        own = batches[readers.rank :: readers.count]
        return own or [Batch(self._filler[0].inputs, self._filler[0].targets, 0)], samples

    def place(self, back: int = 0) -> str:
        start = self._last.start - back * self._per_step
        numbers = range(start, start + (self._per_step if back else len(self._last)))
        own = numbers[self._readers.rank :: self._readers.count]
        return f"batch{'es' * (len(own) > 1)} {', '.join(map(str, own))} of this epoch (counted from 0)"

    def close(self) -> None:
        if self.data.is_repeatable:
            self._batches, self._ahead = None, []

    def state_dict(self) -> dict[str, Any]:
        position = self._position
        try:
            encode(position, {}, "the training data's state_dict()")
        except UsageError as error:
            if not self._has_refused_state:
                logger.warning(f"{error}; a resumed run will replay its epoch instead")
            position, self._has_refused_state = None, True
        counts = {"taken": self._taken, "batch_size": self.batch_size}
        return counts | {"position": position, "generators": self._generators, "our_order": self._is_in_our_order}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_format_1, self._batches, self._ahead = not state, None, []
        self._is_in_our_order = self.data.unordered is not None and state.get("our_order", self._is_format_1)
        self._taken = state["taken"] if state.get("batch_size") == self.batch_size else None
        self._position, self._generators = state.get("position"), state.get("generators")
        self.data.set_generator_states(self._generators or [])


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
