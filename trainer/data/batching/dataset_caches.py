"""Finds the data sets whose caches change their samples, as one does that keeps a randomly augmented sample."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from trainer.data.batching.sample_probes import are_same, copy_for_reading, preserving_shared, probe_rows, read_sample
from trainer.storage.attribute_packing import Packer
from trainer.storage.attribute_slots import DATASETS_WITH_MEMORY
from trainer.storage.attributes import AttributeTracker
from trainer.storage.bytecode import caches_of

_ROWS = 8


def note_caches_that_matter(dataset: Any) -> None:
    """Makes such caches, in a data set or in those inside it, state that checkpoints hold and trials put back."""
    for each in AttributeTracker(dataset, "", Packer({}), has_baseline=False).holders():
        if isinstance(each, Dataset) and isinstance(each, Sized) and not isinstance(each, IterableDataset):
            kind: type = type(each)
            filled = caches_of(kind).filled
            names = [name for name, value in vars(each).items() if name in filled and isinstance(value, dict)]
            if names and id(each) not in DATASETS_WITH_MEMORY and _depends_on(each, names):
                DATASETS_WITH_MEMORY[id(each)] = each


def _depends_on(dataset: Any, names: list[str]) -> bool:
    """True if a row that was cached under one seed then differs, under another, from what it would have been."""
    if copy_for_reading(dataset) is dataset:
        return False

    def read(seed: int, caches: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        duplicate = copy_for_reading(dataset)
        vars(duplicate).update(caches)
        with preserving_shared(dataset):
            samples = [read_sample(duplicate, row, seed + row) for row in probe_rows(len(dataset))[:_ROWS]]
        return [part for sample in samples for part in sample or ()], {name: vars(duplicate)[name] for name in names}

    def agree(first: list[Any], second: list[Any]) -> bool:
        return len(first) == len(second) and all(map(are_same, first, second))

    _, filled = read(len(dataset), {})
    if all([*map(id, filled[name].values())] == [*map(id, vars(dataset)[name].values())] for name in names):
        return False
    fresh, _ = read(0, {})
    return not agree(fresh, read(0, filled)[0]) and agree(fresh, read(0, {})[0])
