"""Hands out the training batches of each step."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainer.core.arguments import MAX_SIZE
from trainer.core.devices import upload
from trainer.core.errors import UsageError
from trainer.core.randomness import derive_seed, make_generator
from trainer.data.batching.batch import Batch
from trainer.data.batching.datasets import ArrayData, Data, IndexedData
from trainer.distributed.workers import Workers


def batch_order(size: int, seed: int, epoch: int) -> Tensor:
    """Returns the order of the training rows in an epoch, which is counted from 0."""
    return torch.randperm(size, generator=make_generator(seed, "order", epoch))


class Batcher:
    """Hands out the batches of each step, which takes `accumulate` of them on each worker.

    `left` is the number of steps to the epoch's end, or infinity if that is not known. `ready` is how many of them are
    known to be there.
    """

    may_end_early = False  # whether the epoch may turn out to be over before `left` says so

    def __init__(self, data: Data, batch_size: int, accumulate: int, seed: int, workers: Workers) -> None:
        self.data = data
        self.batch_size = batch_size
        self.accumulate = accumulate
        self._seed = seed
        self._workers = workers
        self.own_seed = hash((seed, workers.rank)) % 2**64  # for an engine's own random numbers
        self.samples_per_step = batch_size * accumulate * workers.count
        if self.samples_per_step > MAX_SIZE:
            raise UsageError(f"batch_size times accumulate is {self.samples_per_step:,}; keep it below {MAX_SIZE:,}")
        self.ready = 0
        self.left = 0.0

    def steps_after(self, offset: int) -> int | None:
        """Returns the steps that an epoch has left once `offset` samples are used, or None if that is not known."""
        raise NotImplementedError

    def begin(self, epoch: int, offset: int) -> None:
        """Starts an epoch, or goes on with one of which `offset` samples have been used."""
        raise NotImplementedError

    def check_place_with(self, check: Callable[[str], None] | None) -> None:
        """Has the next `begin` call `check`, which may raise, with the reason if it cannot find the saved place."""

    def fetch(self) -> bool:
        """Gets the next step's batches ready, and returns False if the epoch turns out to have no more."""
        return True

    def has_ended(self) -> bool:
        """True if the epoch is known to be over, after a step or a `fetch` that found nothing."""
        return not self.left

    def take(self) -> tuple[list[Batch], int]:
        """Returns this worker's batches for the next step, and the number of samples in all the workers' batches."""
        raise NotImplementedError

    def skip(self, steps: int) -> tuple[int, int]:
        """Passes over steps whose rows an engine has read itself. Returns all the workers' samples, and this one's."""
        raise NotImplementedError

    def place(self, back: int = 0) -> str:
        """Names this worker's samples in the last step that was handed out, or in that `back` steps before it."""
        raise NotImplementedError

    def batch_of_one(self) -> Batch | None:
        """Returns a batch like the smallest of an epoch if that has one row, and otherwise None."""
        raise NotImplementedError

    def close(self) -> None:
        """Ends any loader processes."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what the run's counters do not say of the place in the data."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores that place, which the next `begin` goes on from."""


class RowBatcher(Batcher):
    """The batcher for data whose rows can be read in any order. The order follows from the seed and the epoch."""

    data: IndexedData

    def __init__(
        self,
        data: IndexedData,
        batch_size: int,
        accumulate: int,
        seed: int,
        workers: Workers,
        shuffle: bool,
        drop_last: bool,
    ) -> None:
        super().__init__(data, batch_size, accumulate, seed, workers)
        self._shuffle = shuffle
        self._drop_last = drop_last
        self._loaded: Iterator[Batch] | None = None
        self._epoch = 0
        self._offset = 0  # the samples of this epoch that were used before `begin`
        self._taken = 0  # the samples that have been used since
        if self.steps_after(0) == 0:
            raise UsageError(f"with drop_last, {data.size} samples give no batch of {self.samples_per_step}")

    def _samples_after(self, offset: int) -> int:
        samples = max(0, self.data.size - offset)
        return samples - samples % (self.batch_size * self._workers.count) if self._drop_last else samples

    def steps_after(self, offset: int) -> int:
        return math.ceil(self._samples_after(offset) / self.samples_per_step)

    def batch_of_one(self) -> Batch | None:
        last_step_samples = (self._samples_after(0) - 1) % self.samples_per_step + 1
        smallest_share = max(1, last_step_samples // self._workers.count)
        is_one = (smallest_share - 1) % self.batch_size == 0
        return next(self.data.load([torch.zeros(1, dtype=torch.int64)], 0)) if is_one else None

    def last_rows(self, back: int = 0) -> Tensor:
        """Returns this worker's rows in the last step that was handed out, or in that `back` steps before it."""
        start = ((self._taken - 1) // self.samples_per_step - back) * self.samples_per_step
        return self._own_share(self._order[start : start + self.samples_per_step])

    def place(self, back: int = 0) -> str:
        if (earlier := back - (self._taken - 1) // self.samples_per_step) <= 0:
            return self.data.place(self.last_rows(back))
        # The step lies before the point at which this epoch was begun or resumed.
        epoch = self._epoch
        position = math.ceil(self._offset / self.samples_per_step) - earlier
        while position < 0:
            epoch -= 1
            position += self.steps_after(0)
        rows = self._order_of(epoch)[: self._samples_after(0)].split(self.samples_per_step)[position]
        return self.data.place(self._own_share(rows))

    def _order_of(self, epoch: int) -> Tensor:
        return batch_order(self.data.size, self._seed, epoch) if self._shuffle else torch.arange(self.data.size)

    def begin(self, epoch: int, offset: int) -> None:
        size = self.data.size
        self.data.set_epoch(epoch, self._seed, is_repeated=offset > 0)
        # A resumed run with a larger batch may find less than one left; it takes that.
        self._order = self._order_of(epoch)[offset:][: self._samples_after(offset) or size]
        if isinstance(self.data, ArrayData):
            self._order = upload(self._order, self.data.storage_device)
        self._order_length = len(self._order)
        self._taken = 0
        self._loaded = None
        self._epoch = epoch
        self._offset = offset
        self.ready = self.left = math.ceil(self._order_length / self.samples_per_step)

    def _own_share(self, rows: Tensor) -> Tensor:
        workers = self._workers
        return rows if workers.count == 1 else rows.tensor_split(workers.count)[workers.rank]

    def own_rows(self) -> Tensor:
        """Returns all the rows that this worker takes from `begin` to the epoch's end, in order."""
        whole = self._order_length - self._order_length % self.samples_per_step
        steps = self._order[:whole].view(-1, self._workers.count, self.samples_per_step // self._workers.count)
        return torch.cat([steps[:, self._workers.rank].flatten(), self._own_share(self._order[whole:])])

    def _micro_batches(self, taken: int) -> Iterator[Tensor]:
        """Yields the rows of each of this worker's batches, from the step that follows `taken` samples."""
        share = self.samples_per_step // self._workers.count
        for start in range(taken, self._order_length, self.samples_per_step):
            if start + self.samples_per_step <= self._order_length:
                own_start = start + self._workers.rank * share
                for first in range(own_start, own_start + share, self.batch_size):
                    yield self._order[first : first + self.batch_size]
            else:  # The epoch's last step is short.
                rows = self._order[start : self._order_length]
                own = self._own_share(rows)
                if len(own):
                    yield from own.split(self.batch_size)
                else:
                    yield rows[:1]  # a filler

    def _advance(self, steps: int) -> tuple[int, int]:
        """Moves on by `steps`, and returns the samples that they have on all the workers, and on this one."""
        samples = min(steps * self.samples_per_step, self._order_length - self._taken)
        self._taken += samples
        self.ready = self.left = self.ready - steps
        return samples, len(range(self._workers.rank, samples, self._workers.count))

    def skip(self, steps: int) -> tuple[int, int]:
        self._loaded = None
        return self._advance(steps)

    def take(self) -> tuple[list[Batch], int]:
        if self._loaded is None:
            seed = derive_seed(self._seed, "load", self._epoch)
            self._loaded = self.data.load(self._micro_batches(self._taken), seed)
        samples, own_samples = self._advance(1)
        batches = [next(self._loaded)]
        if self.samples_per_step != self.batch_size:
            batches += itertools.islice(self._loaded, max(0, own_samples - 1) // self.batch_size)
            if not own_samples:  # The batch is a filler, which only keeps this worker in step with the others.
                batches[0].rows = 0
        return batches, samples

    def close(self) -> None:
        self._loaded = None
