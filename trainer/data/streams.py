"""Any iterable of batches, and which `DataLoader`s need not be one."""

import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Sized
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from trainer.core.containers import inside
from trainer.core.errors import UsageError
from trainer.core.randomness import derived, fork_rng
from trainer.data.batches import Batch
from trainer.data.loaders import loaders_in, parts, shielding, tell_epoch
from trainer.data.samples import Samples
from trainer.data.sets import Data, checksum
from trainer.distributed.workers import Workers

_OPTIONS = (
    "num_workers", "pin_memory", "timeout", "worker_init_fn", "prefetch_factor", "persistent_workers",
    "multiprocessing_context",
)  # fmt: skip
_ITERATION = ("__iter__", "__len__", "_get_iterator", "_index_sampler", "_auto_collation")
_END = object()


def from_loader(loader: Any) -> Data:
    """One that does only what torch's default samplers do is taken apart, so that its order can be resumed."""
    sampler, stream = loader.sampler, Stream(loader)
    is_random = type(sampler) is RandomSampler and not sampler.replacement and not sampler._num_samples
    if not (is_random or type(sampler) is SequentialSampler) or loader.batch_size is None:
        return stream
    data = Samples(loader.dataset, loader.collate_fn, **{name: getattr(loader, name) for name in _OPTIONS})
    data.batch_size, data.drop_last, data.shuffle = loader.batch_size, loader.drop_last, is_random
    stream.old_digest, stream.labels = data.digest, data.labels
    is_plain = all(getattr(type(loader), name) is getattr(DataLoader, name) for name in _ITERATION)
    if not is_plain or len(sampler) != data.size:
        return stream
    if is_random and sampler.generator is not None:
        stream._unordered, stream.size, stream.batch_size = data, data.size, data.batch_size
        return stream
    return data


def _is_stateful(thing: Any) -> bool:
    has_state = callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))
    return has_state and not isinstance(thing, nn.Module)  # whose state is weights


class Stream(Data):
    _unordered: Samples | None = None
    is_sharded = False  # whether each worker gets other batches from it already

    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source
        self.is_repeatable = not isinstance(source, Iterator)
        try:
            self.length = len(source) if isinstance(source, Sized) else None  # in batches
        except TypeError:  # a DataLoader of a data set that has no length
            self.length = None
        self._loaders = loaders_in(source)
        found = (getattr(part, "generator", None) for each in (source, *self._loaders) for part in parts(each))
        self._generators = list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))
        # A data set's own state moves only where it is read, which with loader processes is not here.
        is_read_here = type(source) is DataLoader and isinstance(source.dataset, IterableDataset)
        owners = [source, *([source.dataset] if is_read_here and not source.num_workers else [])]  # type: ignore[attr-defined]
        self._stateful: Any = next(filter(_is_stateful, owners), None)

    @property
    def unordered(self) -> Samples | None:
        """The same samples, for evaluation, a split, or another order than the loader's."""
        if data := self._unordered:
            data.spec, data.device, data.needs_targets = self.spec, self.device, self.needs_targets
        return data

    def compare(self, workers: Workers) -> None:
        """An iterator cannot be read ahead of training, so its batcher compares it."""
        if not self.is_repeatable or self.unordered:
            return
        samplers = (part for loader in self._loaders for part in parts(loader))
        self.is_sharded = any(getattr(part, "num_replicas", 1) == workers.count for part in samplers)
        if not self.is_sharded:
            position = self.position()
            with closing(self.batches(1)) as batches:  # type: ignore[type-var]
                self.is_sharded = are_different(list(itertools.islice(batches, 2)), workers)
            if position:
                self.restore(position)
        if self.is_sharded and self.length is not None:
            self.length = max(workers.gather(self.length))

    def restore(self, position: dict[str, Any]) -> None:
        self._stateful.load_state_dict(copy.deepcopy(position["state"]))

    def position(self) -> dict[str, Any] | None:
        """The source's own `state_dict`, if it has one."""
        return None if self._stateful is None else {"state": copy.deepcopy(self._stateful.state_dict())}

    def generator_states(self) -> list[Tensor]:
        """Of the user's own generators in the loader and its samplers."""
        return [each.get_state() for each in self._generators]

    def set_generator_states(self, states: list[Tensor]) -> None:
        for each, state in zip(self._generators, states, strict=False):
            each.set_state(state)

    def _sample_counts(self) -> Iterator[int | None]:
        """How many samples each batch was made of, where a loader's settings say so."""
        loader: Any = self._source
        if type(loader) is DataLoader and type(batches := loader.batch_sampler) is BatchSampler:
            size = batches.batch_size
            if (
                not isinstance(loader.dataset, IterableDataset)
                and isinstance(batches.sampler, Sized)
                and loader.in_order
            ):
                return (min(size, left) for left in range(len(batches.sampler), 0, -size))
        return iter(())

    def batch_of_one(self) -> Batch | None:
        """A batch like the last one, if that is known to be of one row."""
        loader: Any = self._source
        if type(loader) is list and loader:
            return last if (last := self._batch(loader[-1])).rows == 1 and not last.doubt else None
        if 1 not in itertools.islice(self._sample_counts(), self.length):
            return None
        return self._batch(loader.collate_fn([loader.dataset[0]]), 1)

    def epoch(self, epoch: int, seed: int, first: int = 0, position: dict[str, Any] | None = None) -> Iterator[Batch]:
        """Seeded batch by batch, so that a resumed run draws the same numbers.

        With a `position`, it goes on from there, and `first` is the number of the batch that comes next.
        """
        tell_epoch(self._source, epoch)
        if position:
            self.restore(position)
        yield from self._read(epoch, seed, first)

    def _read(self, epoch: int, seed: int, first: int) -> Iterator[Batch]:
        counts = itertools.islice(self._sample_counts(), first, None)
        with shielding(self._loaders):  # a generator starts its loader only when it is asked for a batch
            with fork_rng(derived(seed, epoch)):
                batches = iter(self._source)
            with fork_rng(derived(seed, epoch, first)):
                raw = next(batches, _END)
        for index in itertools.count(first + 1):
            if raw is _END:
                return
            if raw is None:
                raise UsageError(f"batch {index} of the data is None; leave it out, or yield a batch")
            yield self._batch(raw, next(counts, None))
            with fork_rng(derived(seed, epoch, index)):
                raw = next(batches, _END)

    def batches(self, size: int, workers: Workers | None = None) -> Iterator[Batch]:
        """Reading the data aside from training leaves its epoch and the user's generators as they were."""
        if self.unordered:
            yield from self.unordered.batches(size, workers)
            return
        workers, states, batch = workers or Workers(), self.generator_states(), None
        try:
            for index, batch in enumerate(self._read(0, 0, 0)):
                if self.is_sharded or index % workers.count == workers.rank:
                    yield batch
        finally:
            self.set_generator_states(states)
        if batch is None:
            raise no_batch()

    @functools.cached_property
    def digest(self) -> str:
        return f"a stream of {self.length or 'uncounted'} batches"


def are_different(batches: Iterable[Batch], workers: Workers) -> bool:
    """Whether the workers have other batches. They were read with the same seeds, so chance plays no part."""
    tensors = (each for batch in batches for each in inside([batch.inputs, batch.targets], Tensor))
    return len(set(workers.gather(checksum(each for each in tensors if each.layout is torch.strided)))) > 1


def no_batch() -> UsageError:
    return UsageError(
        "the data yielded no batch; an iterator or generator can be read only once, "
        "so pass a DataLoader, a list or another object with __iter__"
    )
