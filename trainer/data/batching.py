"""Hands out the training batches of each step."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainer.core.arguments import MOST
from trainer.core.devices import upload
from trainer.core.errors import UsageError
from trainer.core.randomness import derived, generator
from trainer.data.batches import Batch
from trainer.data.sets import Arrays, Data, Indexed
from trainer.distributed.workers import Workers


def batch_order(size: int, seed: int, epoch: int) -> Tensor:
    """The order of the training rows in an epoch, counted from 0."""
    return torch.randperm(size, generator=generator(seed, "order", epoch))


class Batcher:
    """A step takes `accumulate` batches on each worker.

    `left` is the number of steps to the epoch's end, which may be unknown (infinite), and
    `ready` how many are known to be there.
    """

    may_end_early = False  # whether the epoch may turn out to be over before `left` says so

    def __init__(self, data: Data, batch_size: int, accumulate: int, seed: int, workers: Workers) -> None:
        self.data, self.batch_size, self.accumulate = data, batch_size, accumulate
        self._seed, self._workers = seed, workers
        self.own_seed = hash((seed, workers.rank)) % 2**64  # for an engine's own random numbers
        self.samples_per_step = batch_size * accumulate * workers.count
        if self.samples_per_step > MOST:
            raise UsageError(f"batch_size times accumulate is {self.samples_per_step:,}; keep it below {MOST:,}")
        self.ready, self.left = 0, 0.0

    def steps_after(self, offset: int) -> int | None:
        """The steps of an epoch once `offset` samples are used."""
        raise NotImplementedError

    def begin(self, epoch: int, offset: int) -> None:
        raise NotImplementedError

    def fetch(self) -> bool:
        """Gets the next step's batches ready, and returns False if the epoch turns out to have no more."""
        return True

    def has_ended(self) -> bool:
        """Whether the epoch is known to be over, after a step or a `fetch` that found nothing."""
        return not self.left

    def take(self) -> tuple[list[Batch], int]:
        """This worker's batches for the next step, and the samples in all the workers' batches."""
        raise NotImplementedError

    def skip(self, steps: int) -> tuple[int, int]:
        """Passes over steps whose rows an engine has read itself. Returns all the workers' samples, and this one's."""
        raise NotImplementedError

    def place(self, back: int = 0) -> str:
        """Names this worker's samples in the last step that was handed out, or in that `back` steps before it."""
        raise NotImplementedError

    def batch_of_one(self) -> Batch | None:
        """A batch like the smallest of an epoch, if that has one row."""
        raise NotImplementedError

    def close(self) -> None:
        """Lets go of loader processes."""

    def state_dict(self) -> dict[str, Any]:
        """What the run's counters do not say of where the data is."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called before `begin`."""


class RowBatcher(Batcher):
    data: Indexed

    def __init__(
        self, data: Indexed, batch_size: int, accumulate: int, seed: int, workers: Workers,
        shuffle: bool, drop_last: bool,
    ) -> None:  # fmt: skip
        super().__init__(data, batch_size, accumulate, seed, workers)
        self._shuffle, self._drop_last = shuffle, drop_last
        self._loaded: Iterator[Batch] | None = None
        self._epoch = self._offset = self._at = 0  # `_at` counts the samples since `begin`, at `_offset`
        if self.steps_after(0) == 0:
            raise UsageError(f"with drop_last, {data.size} samples give no batch of {self.samples_per_step}")

    def _samples_after(self, offset: int) -> int:
        samples = max(0, self.data.size - offset)
        return samples - samples % (self.batch_size * self._workers.count) if self._drop_last else samples

    def steps_after(self, offset: int) -> int:
        return math.ceil(self._samples_after(offset) / self.samples_per_step)

    def batch_of_one(self) -> Batch | None:
        last = (self._samples_after(0) - 1) % self.samples_per_step + 1
        is_one = (max(1, last // self._workers.count) - 1) % self.batch_size == 0
        return next(self.data.load([torch.zeros(1, dtype=torch.int64)], 0)) if is_one else None

    def last_rows(self, back: int = 0) -> Tensor:
        start = ((self._at - 1) // self.samples_per_step - back) * self.samples_per_step
        return self._own(self._order[start : start + self.samples_per_step])

    def place(self, back: int = 0) -> str:
        if (earlier := back - (self._at - 1) // self.samples_per_step) <= 0:
            return self.data.place(self.last_rows(back))
        # The step lies before the point at which this epoch was begun or resumed.
        epoch, position = self._epoch, math.ceil(self._offset / self.samples_per_step) - earlier
        while position < 0:
            epoch, position = epoch - 1, position + self.steps_after(0)
        rows = self._order_of(epoch)[: self._samples_after(0)].split(self.samples_per_step)[position]
        return self.data.place(self._own(rows))

    def _order_of(self, epoch: int) -> Tensor:
        return batch_order(self.data.size, self._seed, epoch) if self._shuffle else torch.arange(self.data.size)

    def begin(self, epoch: int, offset: int) -> None:
        size = self.data.size
        self.data.set_epoch(epoch)
        # A resumed run with a larger batch may find less than one left; it takes that.
        self._order = self._order_of(epoch)[offset:][: self._samples_after(offset) or size]
        if isinstance(self.data, Arrays):
            self._order = upload(self._order, self.data.home)
        self._count, self._at, self._epoch, self._loaded = len(self._order), 0, epoch, None
        self._offset = offset
        self.ready = self.left = math.ceil(self._count / self.samples_per_step)

    def _own(self, rows: Tensor) -> Tensor:
        workers = self._workers
        return rows if workers.count == 1 else rows.tensor_split(workers.count)[workers.rank]

    def own_rows(self) -> Tensor:
        """All that this worker will take in the rest of the epoch, in order."""
        whole = self._count - self._count % self.samples_per_step
        steps = self._order[:whole].view(-1, self._workers.count, self.samples_per_step // self._workers.count)
        return torch.cat([steps[:, self._workers.rank].flatten(), self._own(self._order[whole:])])

    def _micro_batches(self, at: int) -> Iterator[Tensor]:
        share, size = self.samples_per_step // self._workers.count, self.batch_size
        for start in range(at, self._count, self.samples_per_step):
            if start + self.samples_per_step <= self._count:
                first = start + self._workers.rank * share
                yield from (self._order[each : each + size] for each in range(first, first + share, size))
            else:
                rows = self._order[start : self._count]
                yield from own.split(size) if len(own := self._own(rows)) else [rows[:1]]

    def _advance(self, steps: int) -> tuple[int, int]:
        samples = min(steps * self.samples_per_step, self._count - self._at)
        self._at += samples
        self.ready = self.left = self.ready - steps
        return samples, len(range(self._workers.rank, samples, self._workers.count))

    def skip(self, steps: int) -> tuple[int, int]:
        self._loaded = None
        return self._advance(steps)

    def take(self) -> tuple[list[Batch], int]:
        if self._loaded is None:
            seed = derived(self._seed, "load", self._epoch)
            self._loaded = self.data.load(self._micro_batches(self._at), seed)
        (samples, own), batches = self._advance(1), [next(self._loaded)]
        if self.samples_per_step != self.batch_size:
            batches += itertools.islice(self._loaded, max(0, own - 1) // self.batch_size)
            batches[0].rows *= own > 0
        return batches, samples

    def close(self) -> None:
        self._loaded = None
