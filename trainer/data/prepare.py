"""Turns what the user gave as `data` into data sets: split, preprocessed and checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainer.core.construction import construct
from trainer.core.errors import UsageError, error_context
from trainer.core.log import logger
from trainer.core.names import check_name, suggestion
from trainer.core.randomness import make_generator
from trainer.data.array_preparation import prepare_arrays
from trainer.data.batching.datasets import Data
from trainer.data.batching.map_style import MapStyleData
from trainer.data.input_spec import InputSpec
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.data.preprocessing.preprocessor import Preprocessor
from trainer.data.preprocessing.rearrangements import Shuffle
from trainer.data.seen_rows import SeenRows, TableHashes
from trainer.data.source import Source
from trainer.data.source_splitting import split_source
from trainer.data.splitting.splits import Split, is_split, shared_split_key
from trainer.data.user_data import as_source, row_count
from trainer.storage.headers import FORMAT


@dataclass
class PreparedData:
    """A run's data sets by name, and the preprocessing that was fitted on `train`."""

    sets: dict[str, Data]
    pipeline: Pipeline


@dataclass(frozen=True)
class Start:
    """What the data of a run needs to know of the model that the run starts from."""

    pipeline: Pipeline
    seen: SeenRows
    allow_shift: bool
    all_rows_are_new: bool

    def find_seen_rows(self, table: Source, hashes: TableHashes, is_by_time: bool) -> Tensor:
        """Returns which rows the model has seen, and raises if a column of the others is no longer what it was.

        A row that is nearly an old one counts as seen, unless a split by time says that such rows are to come.
        """
        is_seen = self.seen.among(hashes, finds_changed_rows=not (is_by_time or self.all_rows_are_new))
        (new,) = (~is_seen).nonzero()
        logger.info(f"{len(new):,} of the {len(is_seen):,} rows are new to the model, and only those can be scored")
        if len(new) and (check := self.pipeline.shift_check()):
            check.update(replace(table, inputs=table.inputs[new], place=lambda row: table.place(int(new[row]))))
            check.verify("the new part of data.train", self.allow_shift, "set allow_shift = true under [start]")
        return torch.from_numpy(is_seen)


def prepare(
    given: Mapping[str, Any],
    steps: Sequence[Preprocessor] | Pipeline,
    spec: InputSpec,
    seed: int,
    first_format: int = FORMAT,
    start: Start | None = None,
) -> PreparedData:
    """Splits the data, and fits `steps` on the training rows unless they are a saved model's fitted `Pipeline`.

    `first_format` is the format that the run was begun in; see old_formats.py.
    """
    sources, splits = _read_sources(given, spec.batch_size, first_format)
    train = sources["train"]

    rows: dict[str, Tensor] = {}  # A set that is not in here has all the rows of its source.
    halves: dict[str, Tensor] = {}
    own = _hashes_of(train, splits)
    is_by_time = any(split.time is not None for split in splits.values())
    is_seen = start.find_seen_rows(train, own, is_by_time) if start and own and isinstance(train, Source) else None
    if splits:
        rows, halves = split_source(train, given["train"], splits, seed, first_format, is_seen)

    if isinstance(steps, Pipeline):
        pipeline = steps
        to_fit = None
    else:
        pipeline = Pipeline(getattr(train, "schema", None), first_format, start.pipeline if start else None)
        to_fit = steps
    if not pipeline.labels:
        pipeline.labels = train.labels if isinstance(train, Source) else None
    for step in to_fit or ():
        if isinstance(step, Shuffle):
            rows["train"] = _shuffled_rows(rows.get("train", torch.arange(row_count(train))), step, seed)

    sets: dict[str, Data] = {}
    for name, source in sources.items():
        with error_context(f"data.{name}"):
            data = _prepare_set(name, source, rows.get(name), pipeline, to_fit, spec)
        if name in splits:
            data.fold = splits[name].fold
            data.halves = halves[name]
            data.is_later = is_by_time
        sets[name] = data
    sets["train"].seen = (start.seen if start else SeenRows()).joined(own) if own else None
    return PreparedData(sets, pipeline)


def _hashes_of(train: Source | Data, splits: Mapping[str, Split]) -> TableHashes | None:
    """Returns those of a table from a file or a config, which are what a later run can start from."""
    if not (isinstance(train, Source) and train.schema and train.targets is not None):
        return None
    kind, key = shared_split_key(splits) or ("", None)
    return TableHashes.of(train, key if kind == "group" and isinstance(key, str) and train.carried else None)


def _read_sources(
    given: Mapping[str, Any], batch_size: int, first_format: int
) -> tuple[dict[str, Source | Data], dict[str, Split]]:
    """Returns the source of each set, with `train` first, and the `Split` of each set that is a part of `train`."""
    if not isinstance(given, Mapping) or "train" not in given:
        hint = f" ({suggestion('train', given)})" if isinstance(given, Mapping) and given else ""
        raise UsageError(f"data needs a set named train, as in data={{'train': (x, y)}}{hint}")
    sources: dict[str, Source | Data] = {}
    splits: dict[str, Split] = {}
    for name, item in sorted(given.items(), key=lambda pair: pair[0] != "train"):
        check_name(name, "a data set")
        if is_split(item):
            with error_context(f"data.{name}"):
                item = construct(Split, dict(item), None)
        if isinstance(item, float | int | Split) and name != "train":
            splits[name] = item if isinstance(item, Split) else Split(item)
            # A loader that shuffles by itself can be split only as a map-style data set.
            sources["train"] = getattr(sources["train"], "as_map_style", None) or sources["train"]
            sources[name] = sources["train"]
        else:
            schema = getattr(sources.get("train"), "schema", None)
            with error_context(f"data.{name}"):
                sources[name] = as_source(item, batch_size, schema, first_format)
    return sources, splits


def _shuffled_rows(rows: Tensor, step: Shuffle, run_seed: int) -> Tensor:
    seed = run_seed if step.seed is None else step.seed
    return rows[torch.randperm(len(rows), generator=make_generator(seed, "shuffle"))]


def _prepare_set(
    name: str,
    source: Source | Data,
    rows: Tensor | None,
    pipeline: Pipeline,
    to_fit: Sequence[Preprocessor] | None,
    spec: InputSpec,
) -> Data:
    """Returns the source's `rows`, or all of it, as a data set. The pipeline is fitted on the set named `train`."""
    is_train = name == "train"
    if isinstance(source, Source):
        data = prepare_arrays(source, rows, pipeline, to_fit if is_train else None, spec)
    elif to_fit:
        raise UsageError("preprocess needs arrays or a table; transform in your Dataset")
    else:
        source.spec = spec
        data = source
        if isinstance(source, MapStyleData) and rows is not None:
            data = source.subset(rows, is_trained_on=is_train)
    data.spec = spec
    data.rows = rows
    return data
