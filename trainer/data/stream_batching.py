"""Hands out a stream's batches, step by step."""

import math
from typing import Any

import torch

from trainer.data.batches import Batch
from trainer.data.batching import Batcher
from trainer.data.stream_reading import StreamReader
from trainer.data.streams import Stream, are_different, no_batch
from trainer.distributed.workers import Workers


class StreamBatcher(Batcher):
    """Draws a step's batches only when that step begins, since they may depend on the network or on a hook.

    So the end of a stream that has no length is found after its last step, when the next one finds no batch.
    """

    data: Stream

    def __init__(self, data: Stream, batch_size: int, accumulate: int, seed: int, workers: Workers) -> None:
        super().__init__(data, batch_size, accumulate, seed, workers)
        self.may_end_early = not data.has_exact_length
        self._reader = StreamReader(data, batch_size, seed)
        self._filler: list[Batch] = []
        self._samples = 0  # in the step that has been fetched, on all workers
        self._steps = 0  # made in this epoch
        self._last = range(0)  # the numbers of the last step's batches
        self._is_new_epoch = self._has_ended = False
        self._is_compared = workers.count == 1 or data.is_repeatable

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
        self._reader.begin(epoch, offset)
        self._is_new_epoch, self._has_ended, self.ready = not offset, False, 0
        self._steps = math.ceil(self._reader.taken / self._per_step)
        if offset and self.data.is_sharded:  # A short shard may have ended some steps ago.
            self._steps = max(self._workers.gather(self._steps))

    def fetch(self) -> bool:
        if self.ready:
            return True
        for count in () if self._is_compared else (1, 2):  # an iterator could not be compared before training
            self.data.is_sharded = self.data.is_sharded or are_different(self._reader.peek(count), self._workers)
        self._is_compared = True
        step = self._reader.peek(self._per_step)
        found = [len(step), len(step) == self._per_step, sum(batch.rows for batch in step)]
        if self.data.is_sharded:  # the epoch lasts as long as the longest shard
            found = self._workers.add_up(torch.tensor(found)).tolist()
        if not found[0] and self._is_new_epoch:
            raise no_batch()
        self.ready, self._samples, self._is_new_epoch = min(1, found[0]), found[2], False
        expected = (self.steps_after(0) or 0) - self._steps
        self.left = self.ready if not found[1] else expected if expected > 0 else math.inf
        self._has_ended = not found[1]
        return bool(self.ready)

    def take(self) -> tuple[list[Batch], int]:
        first = self._reader.taken
        batches, readers = self._reader.take(self._per_step), self._readers
        self._last = range(first, self._reader.taken)
        self.ready, self.left, self._steps = 0, max(0, self.left - 1), self._steps + 1
        self._filler = batches[:1] or self._filler or [next(self.data.batches(1))]
        own = batches[readers.rank :: readers.count]
        return own or [Batch(self._filler[0].inputs, self._filler[0].targets, 0)], self._samples

    def has_ended(self) -> bool:
        """When the stream's length says that it is over, it is asked once more: a length may be an estimate."""
        if self.left or (not self._has_ended and self.fetch()):
            return False
        self._reader.end_epoch()
        return True

    def place(self, back: int = 0) -> str:
        start = self._last.start - back * self._per_step
        numbers = range(start, start + (self._per_step if back else len(self._last)))
        own = numbers[self._readers.rank :: self._readers.count]
        if start < 0:
            return "one of the last batches of the epoch before"
        return f"batch{'es' * (len(own) > 1)} {', '.join(map(str, own))} of this epoch (counted from 0)"

    def close(self) -> None:
        self._reader.close()

    def state_dict(self) -> dict[str, Any]:
        return self._reader.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reader.load_state_dict(state)
