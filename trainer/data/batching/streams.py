"""A data set that is any iterable of batches, and the test of whether a `DataLoader` must be treated as one."""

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
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from trainer.core.containers import find_nested, map_tensors
from trainer.core.errors import UsageError
from trainer.core.randomness import (
    GENERATOR_TYPES,
    derive_seed,
    fork_rng,
    get_generator_state,
    has_drawn,
    in_background_thread,
    set_generator_state,
)
from trainer.data.batching.batch import Batch
from trainer.data.batching.datasets import Data, checksum
from trainer.data.batching.loaders import (
    loader_parts,
    loaders_in,
    propagate_epoch,
    shield_workers,
    wait_for_pinned_uploads,
)
from trainer.data.batching.map_style import MapStyleData
from trainer.data.batching.stream_attributes import StreamAttributes
from trainer.distributed.workers import Workers
from trainer.storage.attribute_snapshots import preserve_attributes

_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "prefetch_factor",
    "persistent_workers",
    "multiprocessing_context",
)
_ITERATION_METHODS = ("__iter__", "__len__", "_get_iterator", "_index_sampler", "_auto_collation")
_END = object()


def from_loader(loader: Any) -> Data:
    """Returns a `DataLoader` as a data set.

    One that does only what torch's default samplers do is taken apart, so that its order can be resumed. Any other is a
    stream.
    """
    sampler = loader.sampler
    stream = StreamData(loader)
    is_random = type(sampler) is RandomSampler and not sampler.replacement and not sampler._num_samples
    if not (is_random or type(sampler) is SequentialSampler) or loader.batch_size is None:
        return stream
    data = MapStyleData(loader.dataset, loader.collate_fn, **{name: getattr(loader, name) for name in _LOADER_OPTIONS})
    data.batch_size = loader.batch_size
    data.drop_last = loader.drop_last
    data.shuffle = is_random
    stream.old_digest = data.digest
    stream.labels = data.labels
    is_plain = all(getattr(type(loader), name) is getattr(DataLoader, name) for name in _ITERATION_METHODS)
    if not is_plain or len(sampler) != data.size:
        return stream
    if is_random and sampler.generator is not None:
        stream._map_style = data
        stream.size = data.size
        stream.batch_size = data.batch_size
        return stream
    return data


def _is_stateful(thing: Any) -> bool:
    has_state = callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))
    return has_state and not isinstance(thing, nn.Module)  # A module's state is its weights, and no place in the data.


class StreamData(Data):
    """An iterable of batches, whose order and sizes are its own."""

    _map_style: MapStyleData | None = None
    is_on_trial = False  # whether the steps that read it will be taken back
    is_only_scored = False  # whether its attributes, such as a sampler's cursor, go on from one pass to the next
    is_sharded = False  # whether each worker gets other batches from it already

    def __init__(self, source: Iterable[Any]) -> None:
        self.source = source
        self.is_iterator = isinstance(source, Iterator)
        try:
            self.length = len(source) if isinstance(source, Sized) else None  # in batches
        except TypeError:  # a DataLoader of a data set that has no length
            self.length = None
        self._loaders = loaders_in(source)
        self.drop_last = isinstance(source, DataLoader) and source.drop_last
        self.has_workers = any(loader.num_workers for loader in self._loaders)
        is_map_style = type(source) is DataLoader and not isinstance(source.dataset, IterableDataset)
        self.has_exact_length = self.length is not None and (is_map_style or type(source) is list)
        parts = [part for each in (source, *self._loaders) for part in loader_parts(each)]
        parts += [loader.collate_fn for loader in self._loaders]
        self._generators = _generators_in(parts)
        # A data set's own state moves only where it is read, which with loader processes is not here.
        owners = [source]
        if type(source) is DataLoader and isinstance(source.dataset, IterableDataset) and not source.num_workers:
            owners.append(source.dataset)
        self._stateful: Any = next(filter(_is_stateful, owners), None)
        self.has_state = self._stateful is not None
        self.attributes = StreamAttributes(() if self.is_iterator or self.has_state else parts)

    @property
    def is_repeatable(self) -> bool:
        return not (self.is_iterator or self.attributes.has_open_reader())

    def user_objects(self) -> tuple[Any, Any]:
        loader = self.source
        if not isinstance(loader, DataLoader):
            return None, None
        return None if isinstance(loader.dataset, IterableDataset) else loader.dataset, None

    @property
    def as_map_style(self) -> MapStyleData | None:
        """Returns the same samples as a map-style data set, for evaluation or a split, if that is possible."""
        if data := self._map_style:
            data.spec = self.spec
            data.device = self.device
            data.needs_targets = self.needs_targets
        return data

    def compare(self, workers: Workers) -> None:
        """Finds out whether each worker gets other batches. One that cannot be read ahead is left to its
        batcher.
        """
        if not self.is_repeatable or self.as_map_style:
            return
        samplers = (part for loader in self._loaders for part in loader_parts(loader))
        self.is_sharded = any(getattr(part, "num_replicas", 1) == workers.count for part in samplers)
        if not self.is_sharded:
            position = self.position()
            with closing(self.batches(1)) as batches:  # type: ignore[type-var]
                self.is_sharded = differ_across_workers(list(itertools.islice(batches, 2)), workers)
            if position:
                self.restore(position)
        if self.is_sharded and self.length is not None:
            self.length = max(workers.gather(self.length))

    def restore(self, position: dict[str, Any]) -> None:
        """Moves the source to a place that `position` returned."""
        self._stateful.load_state_dict(copy.deepcopy(position["state"]))

    def position(self) -> dict[str, Any] | None:
        """Returns a copy of the source's own `state_dict`, if it has one."""
        return None if self._stateful is None else {"state": copy.deepcopy(self._stateful.state_dict())}

    def generator_states(self) -> list[Any]:
        """Returns the states of the user's own random generators in the source, its samplers and its data set."""
        return list(map(get_generator_state, self._generators))

    def set_generator_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            set_generator_state(generator, state)

    def _sample_counts(self) -> Iterator[int | None]:
        """Yields how many samples each batch is made of, where a loader's settings say so."""
        loader: Any = self.source
        if type(loader) is not DataLoader or type(loader.batch_sampler) is not BatchSampler:
            return iter(())
        sampler = loader.batch_sampler.sampler
        size = loader.batch_sampler.batch_size
        if isinstance(loader.dataset, IterableDataset) or not isinstance(sampler, Sized) or not loader.in_order:
            return iter(())
        return (min(size, left) for left in range(len(sampler), 0, -size))

    def batch_of_one(self) -> Batch | None:
        """Returns a batch like the last one, if that is known to be of one row."""
        loader: Any = self.source
        if type(loader) is list and loader:
            last = self._batch(loader[-1])
            return last if last.rows == 1 and not last.doubt else None
        if 1 not in itertools.islice(self._sample_counts(), self.length):
            return None
        return self._batch(loader.collate_fn([loader.dataset[0]]), 1)

    def epoch(
        self, epoch: int, seed: int, first: int = 0, position: dict[str, Any] | None = None, is_repeated: bool = False
    ) -> Iterator[Batch]:
        """Yields an epoch's batches, each with a seed of its own, so that a resumed run draws the same numbers.

        With a `position`, it goes on from there, and `first` is the number of the batch that comes next.
        """
        propagate_epoch(self.source, epoch, seed, is_repeated or first > 0, self._generators)
        if position:
            self.restore(position)
        yield from self._read(epoch, seed, first, self.is_on_trial)

    def _read(self, epoch: int, seed: int, first: int, is_trial: bool) -> Iterator[Batch]:
        """A trial gets copies of a list's tensors, since a network or a loss may change its batch in place."""
        counts = itertools.islice(self._sample_counts(), first, None)
        with shield_workers(self._loaders):  # A generator starts its loader only when it is asked for a batch.
            with fork_rng(derive_seed(seed, epoch)):
                batches = iter(self.source)
            raw, is_random = _next_batch(batches, derive_seed(seed, epoch, first), checks_randomness=not first)
        usual = None  # the rows of the last batch that could be counted
        for index in itertools.count(first):
            if raw is _END:
                return
            if raw is None:
                raise UsageError(f"batch {index + 1} of the data is None; leave it out, or yield a batch")
            if is_trial and isinstance(self.source, list | tuple):
                raw = map_tensors(lambda each: each.detach().clone().requires_grad_(each.requires_grad), raw)
            batch = self._batch(raw, next(counts, None), usual)
            if not (batch.doubt or self.has_state):  # A source with a state is resumed without its earlier batches.
                usual = batch.rows
            batch.raw = raw
            if index < 2:
                batch.checksums = checksums_of(raw)
                batch.is_random = is_random
            if self._may_reuse_buffers():
                wait_for_pinned_uploads(raw, self.device)
            yield batch
            raw, is_random = _next_batch(batches, derive_seed(seed, epoch, index + 1), checks_randomness=False)

    def _may_reuse_buffers(self) -> bool:
        """True unless each batch is known to have memory of its own."""
        if isinstance(self.source, DataLoader):
            return not self.source.num_workers and self.source.collate_fn is not default_collate
        return not isinstance(self.source, list)

    def batches(self, size: int, workers: Workers | None = None) -> Iterator[Batch]:
        """Yields the batches outside training, and leaves its generators, and what training uses, as they were."""
        if self.as_map_style:
            yield from self.as_map_style.batches(size, workers)
            return
        workers = workers or Workers()
        states = self.generator_states()
        batch = None
        preserved = [] if self.is_only_scored or in_background_thread() else self.attributes.for_snapshots
        readers = self.attributes.readers() if self.is_only_scored else []
        try:
            with preserve_attributes(preserved):
                for index, batch in enumerate(self._read(0, 0, 0, is_trial=True)):
                    if self.is_sharded or index % workers.count == workers.rank:
                        yield batch
        finally:
            self.set_generator_states(states)
            if readers:
                self.attributes.note_pass(readers)
        if batch is None:
            raise no_batch_error()

    @functools.cached_property
    def digest(self) -> str:
        return f"a stream of {self.length or 'uncounted'} batches"


def _generators_in(owners: list[Any]) -> list[Any]:
    """Returns the owners' generators. Those named `generator` come first: older checkpoints have only their states."""
    first = [each for owner in owners if isinstance(each := getattr(owner, "generator", None), torch.Generator)]
    attributes = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    others = (
        each for each in attributes if isinstance(each, GENERATOR_TYPES) and not isinstance(each, random.SystemRandom)
    )
    return list(dict.fromkeys([*first, *others]))


def _next_batch(batches: Iterator[Any], seed: int, checks_randomness: bool) -> tuple[Any, bool]:
    """Returns the next batch and, if `checks_randomness`, whether making it drew from the global generators."""
    with fork_rng(seed):
        raw = next(batches, _END)
        return raw, checks_randomness and has_drawn(seed)


def checksums_of(raw: Any) -> list[tuple[int, int]]:
    """Returns the size in bytes and the checksum of each tensor, array and text in a batch."""
    found = []
    for part in find_nested(raw, (Tensor, np.ndarray, str)):
        if isinstance(part, Tensor) and part.layout is torch.strided and not part.is_nested:
            found.append((part.nbytes, int(checksum([part]), 16)))
        elif isinstance(part, str) or (isinstance(part, np.ndarray) and part.dtype.kind in "biufcSU"):
            content = part.encode(errors="replace") if isinstance(part, str) else part.tobytes()
            found.append((len(content), zlib.crc32(content)))
    return found


def differ_across_workers(batches: Iterable[Batch], workers: Workers) -> bool:
    """True if the workers have other batches. They were read with the same seeds, so chance plays no part."""
    tensors = (each for batch in batches for each in find_nested([batch.inputs, batch.targets], Tensor))
    return len(set(workers.gather(checksum(each for each in tensors if each.layout is torch.strided)))) > 1


def no_batch_error() -> UsageError:
    return UsageError(
        "the data yielded no batch; an iterator or generator can be read only once, "
        "so pass a DataLoader, a list or another object with __iter__"
    )
