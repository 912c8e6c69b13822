"""Hands out a stream's batches, step by step."""

import math
from collections.abc import Callable
from typing import Any

import torch

from trainer.data.batching.batch import Batch
from trainer.data.batching.batchers import Batcher
from trainer.data.batching.stream_reader import StreamReader
from trainer.data.batching.streams import StreamData, differ_across_workers, no_batch_error
from trainer.distributed.workers import Workers
from trainer.native.timing import timed


class StreamBatcher(Batcher):
    """Draws a step's batches only when that step begins, since they may depend on the network or on a hook.

    So the end of a stream that has no length is found after its last step, when the next one finds no batch.
    """

    data: StreamData

    def __init__(self, data: StreamData, batch_size: int, accumulate: int, seed: int, workers: Workers) -> None:
        super().__init__(data, batch_size, accumulate, seed, workers)
        self.may_end_early = not data.has_exact_length
        self._reader = StreamReader(data, batch_size, seed)
        self._filler: list[Batch] = []
        self._samples = 0  # in the step that has been fetched, on all workers
        self._steps = 0  # made in this epoch
        self._last_batches = range(0)  # the numbers of the last step's batches
        self._is_new_epoch = False
        self._has_ended = False
        self._is_compared = workers.count == 1 or data.is_repeatable

    @property
    def _readers(self) -> Workers:
        """Returns the workers that take turns at this stream's batches."""
        return self._workers.alone() if self.data.is_sharded else self._workers

    @property
    def _batches_per_step(self) -> int:
        return self.accumulate * self._readers.count

    def steps_after(self, offset: int) -> int | None:
        return None if self.data.length is None or offset else math.ceil(self.data.length / self._batches_per_step)

    def batch_of_one(self) -> Batch | None:
        return self.data.batch_of_one()

    def begin(self, epoch: int, offset: int) -> None:
        self._reader.begin(epoch, offset)
        self._is_new_epoch = not offset
        self._has_ended = False
        self.ready = 0
        self._steps = math.ceil(self._reader.taken / self._batches_per_step)
        if offset and self.data.is_sharded:  # A short shard may have ended some steps ago.
            self._steps = max(self._workers.gather(self._steps))

    def check_place_with(self, check: Callable[[str], None] | None) -> None:
        self._reader.check_mismatch = check

    def fetch(self) -> bool:
        if self.ready:
            return True
        if not self._is_compared:
            self._detect_sharding()
        with timed("data"):
            batches = self._reader.peek(self._batches_per_step)
        totals = [len(batches), len(batches) == self._batches_per_step, sum(batch.rows for batch in batches)]
        if self.data.is_sharded:  # The epoch lasts as long as the longest shard.
            totals = self._workers.all_reduce(torch.tensor(totals)).tolist()
        batch_count, full_steps, self._samples = totals
        if not batch_count and self._is_new_epoch:
            raise no_batch_error()
        self._is_new_epoch = False
        self._has_ended = not full_steps
        self.ready = min(1, batch_count)
        if self._has_ended:
            self.left = self.ready
        else:
            expected = (self.steps_after(0) or 0) - self._steps
            self.left = expected if expected > 0 else math.inf
        return bool(self.ready)

    def _detect_sharding(self) -> None:
        """Compares the workers' first two batches, which for an iterator could not be done before training."""
        for count in (1, 2):
            if not self.data.is_sharded:
                self.data.is_sharded = differ_across_workers(self._reader.peek(count), self._workers)
        self._is_compared = True

    def take(self) -> tuple[list[Batch], int]:
        first = self._reader.taken
        batches = self._reader.take(self._batches_per_step)
        self._last_batches = range(first, self._reader.taken)
        self.ready = 0
        self.left = max(0, self.left - 1)
        self._steps += 1
        self._filler = batches[:1] or self._filler or [next(self.data.batches(1))]
        readers = self._readers
        own = batches[readers.rank :: readers.count]
        if not own:  # A batch of no rows keeps this worker in step with the others.
            own = [Batch(self._filler[0].inputs, self._filler[0].targets, 0)]
        return own, self._samples

    def has_ended(self) -> bool:
        """True if the epoch is over. The stream is asked once more at the end, as its length may be an estimate."""
        if self.left or (not self._has_ended and self.fetch()):
            return False
        self._reader.end_epoch()
        return True

    def place(self, back: int = 0) -> str:
        start = self._last_batches.start - back * self._batches_per_step
        numbers = range(start, start + (self._batches_per_step if back else len(self._last_batches)))
        own = numbers[self._readers.rank :: self._readers.count]
        if start < 0:
            return "one of the last batches of the epoch before"
        noun = "batches" if len(own) > 1 else "batch"
        return f"{noun} {', '.join(map(str, own))} of this epoch (counted from 0)"

    def close(self) -> None:
        self._reader.close()

    def state_dict(self) -> dict[str, Any]:
        return self._reader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reader.load_state_dict(state)
