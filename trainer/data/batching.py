"""Hands out the training batches of each step."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.core.randomness import derived, generator
from trainer.data.batches import Batch
from trainer.data.sets import Arrays, Data, Indexed, Stream
from trainer.distributed.workers import Workers


def batch_order(size: int, seed: int, epoch: int) -> Tensor:
    """The order of the training rows in an epoch, counted from 0."""
    return torch.randperm(size, generator=generator(seed, "order", epoch))


class Batcher:
    """A step takes `accumulate` batches on each worker.

    `left` is the number of steps to the epoch's end, which may be unknown (infinite), and
    `ready` how many are known to be there.
    """

    def __init__(self, data: Data, batch_size: int, accumulate: int, seed: int, workers: Workers) -> None:
        self.data, self.batch_size, self.accumulate = data, batch_size, accumulate
        self._seed, self._workers = seed, workers
        self.own_seed = hash((seed, workers.rank)) % 2**64  # for an engine's own random numbers
        self.samples_per_step = batch_size * accumulate * workers.count
        self.ready, self.left = 0, 0.0

    def steps_after(self, offset: int) -> int | None:
        """The steps of an epoch once `offset` samples are used."""
        raise NotImplementedError

    def begin(self, epoch: int, offset: int) -> None:
        raise NotImplementedError

    def take(self) -> tuple[list[Batch], int]:
        """This worker's batches for the next step, and the samples in all the workers' batches."""
        raise NotImplementedError

    def skip(self, steps: int) -> tuple[int, int]:
        """Passes over steps whose rows an engine has read itself. Returns all the workers' samples, and this one's."""
        raise NotImplementedError

    def close(self) -> None:
        """Lets go of loader processes."""


class RowBatcher(Batcher):
    data: Indexed

    def __init__(
        self, data: Indexed, batch_size: int, accumulate: int, seed: int, workers: Workers,
        shuffle: bool, drop_last: bool,
    ) -> None:  # fmt: skip
        super().__init__(data, batch_size, accumulate, seed, workers)
        self._shuffle, self._drop_last = shuffle, drop_last
        self._loaded: Iterator[Batch] | None = None
        if self.steps_after(0) == 0:
            raise UsageError(f"with drop_last, {data.size} samples give no batch of {self.samples_per_step}")

    def _samples_after(self, offset: int) -> int:
        samples = max(0, self.data.size - offset)
        return samples - samples % (self.batch_size * self._workers.count) if self._drop_last else samples

    def steps_after(self, offset: int) -> int:
        return math.ceil(self._samples_after(offset) / self.samples_per_step)

    @property
    def smallest_batch(self) -> int:
        last = (self._samples_after(0) - 1) % self.samples_per_step + 1
        return (max(1, last // self._workers.count) - 1) % self.batch_size + 1

    def begin(self, epoch: int, offset: int) -> None:
        size = self.data.size
        order = batch_order(size, self._seed, epoch) if self._shuffle else torch.arange(size)
        # A resumed run with a larger batch may find less than one left; it takes that.
        self._order = order[offset:][: self._samples_after(offset) or size]
        if isinstance(self.data, Arrays):
            self._order = self._order.to(self.data.device, non_blocking=True)
        self._count, self._at, self._epoch, self._loaded = len(self._order), 0, epoch, None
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
        for start in range(at, self._count, self.samples_per_step):
            rows = self._order[start : start + self.samples_per_step]
            if self.samples_per_step == self.batch_size:
                yield rows
            else:
                yield from own.split(self.batch_size) if len(own := self._own(rows)) else [rows[:1]]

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


class StreamBatcher(Batcher):
    """Reads one batch ahead, to know an epoch's last step before it is made."""

    data: Stream

    def steps_after(self, offset: int) -> int | None:
        if self.data.length is None or offset:
            return None
        return math.ceil(self.data.length / (self.accumulate * self._workers.count))

    def begin(self, epoch: int, offset: int) -> None:
        self._batches = self.data.epoch(epoch, self._seed)
        self._ahead: list[Batch] = []
        while offset > 0 and self.data.is_repeatable and (batch := next(self._batches, None)):
            offset -= batch.rows
        self._look_ahead()
        if not self._ahead:
            raise UsageError("the training data ends before the point at which the run was stopped")

    def _look_ahead(self) -> None:
        per_step = self.accumulate * self._workers.count
        self._ahead += itertools.islice(self._batches, per_step + 1 - len(self._ahead))
        self.ready = min(1, len(self._ahead))
        self.left = math.inf if len(self._ahead) > per_step else self.ready

    def take(self) -> tuple[list[Batch], int]:
        per_step = self.accumulate * self._workers.count
        step, self._ahead = self._ahead[:per_step], self._ahead[per_step:]
        self._look_ahead()
        own = step[self._workers.rank :: self._workers.count]
        return own or [Batch(step[0].inputs, step[0].targets, 0)], sum(b.rows for b in step)

    def close(self) -> None:
        self._batches = iter(())
