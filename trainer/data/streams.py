"""Any iterable of batches, and which `DataLoader`s need not be one."""

import copy
import functools
import itertools
import random
import zlib
from collections.abc import Iterable, Iterator, Sized
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from trainer.core.containers import inside
from trainer.core.errors import UsageError
from trainer.core.randomness import GENERATORS, derived, fork_rng, has_drawn, set_generator_state, state_of_generator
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
        self.drop_last = isinstance(source, DataLoader) and source.drop_last
        self.has_workers = any(loader.num_workers for loader in self._loaders)
        is_map_style = type(source) is DataLoader and not isinstance(source.dataset, IterableDataset)
        self.has_exact_length = self.length is not None and (is_map_style or type(source) is list)
        self._generators = _generators_in([part for each in (source, *self._loaders) for part in parts(each)])
        # A data set's own state moves only where it is read, which with loader processes is not here.
        is_read_here = type(source) is DataLoader and isinstance(source.dataset, IterableDataset)
        owners = [source, *([source.dataset] if is_read_here and not source.num_workers else [])]  # type: ignore[attr-defined]
        self._stateful: Any = next(filter(_is_stateful, owners), None)
        self.has_state = self._stateful is not None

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

    def generator_states(self) -> list[Any]:
        """Of the user's own random generators in the source, its samplers and its data set."""
        return list(map(state_of_generator, self._generators))

    def set_generator_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            set_generator_state(generator, state)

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
            raw, is_random = _draw(batches, derived(seed, epoch, first), is_watched=not first)
        for index in itertools.count(first):
            if raw is _END:
                return
            if raw is None:
                raise UsageError(f"batch {index + 1} of the data is None; leave it out, or yield a batch")
            batch = self._batch(raw, next(counts, None))
            if index < 2:
                batch.checksums, batch.is_random = _checksums(raw), is_random
            yield batch
            raw, is_random = _draw(batches, derived(seed, epoch, index + 1), is_watched=False)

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


def _generators_in(owners: list[Any]) -> list[Any]:
    """Those named `generator` come first, since they are all that older checkpoints have states for."""
    first = [each for owner in owners if isinstance(each := getattr(owner, "generator", None), torch.Generator)]
    attributes = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    others = (each for each in attributes if isinstance(each, GENERATORS) and not isinstance(each, random.SystemRandom))
    return list(dict.fromkeys([*first, *others]))


def _draw(batches: Iterator[Any], seed: int, is_watched: bool) -> tuple[Any, bool]:
    """Returns the next batch and, if `is_watched`, whether making it drew from the global generators."""
    with fork_rng(seed):
        raw = next(batches, _END)
        return raw, is_watched and has_drawn(seed)


def _checksums(raw: Any) -> list[tuple[int, int]]:
    found = []
    for part in inside(raw, (Tensor, np.ndarray, str)):
        if isinstance(part, Tensor) and part.layout is torch.strided and not part.is_nested:
            found.append((part.nbytes, int(checksum([part]), 16)))
        elif isinstance(part, str) or (isinstance(part, np.ndarray) and part.dtype.kind in "biufcSU"):
            content = part.encode(errors="replace") if isinstance(part, str) else part.tobytes()
            found.append((len(content), zlib.crc32(content)))
    return found


def are_different(batches: Iterable[Batch], workers: Workers) -> bool:
    """Whether the workers have other batches. They were read with the same seeds, so chance plays no part."""
    tensors = (each for batch in batches for each in inside([batch.inputs, batch.targets], Tensor))
    return len(set(workers.gather(checksum(each for each in tensors if each.layout is torch.strided)))) > 1


def no_batch() -> UsageError:
    return UsageError(
        "the data yielded no batch; an iterator or generator can be read only once, "
        "so pass a DataLoader, a list or another object with __iter__"
    )
