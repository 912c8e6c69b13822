"""Turns what the user gave as `data` into data sets: split, preprocessed and checked."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils._pytree import tree_leaves, tree_map

from trainer.core.construction import construct
from trainer.core.errors import UsageError, at
from trainer.core.names import check_name, suggestion
from trainer.core.randomness import generator
from trainer.data.batches import InputSpec, as_tensor, split_batch
from trainer.data.copies import find_copies
from trainer.data.dataset_copies import find_dataset_copies
from trainer.data.images import Pictures
from trainer.data.pipeline import Pipeline
from trainer.data.preprocessors import Preprocessor, Shuffle
from trainer.data.samples import Samples
from trainer.data.sets import Arrays, Data, Mapped
from trainer.data.source import Schema, Source
from trainer.data.splits import Split, divided_by, halve, is_split, split_rows
from trainer.data.streams import Stream, from_loader
from trainer.storage.headers import FORMAT

MOST_IN_MEMORY = 2**29  # elements of a memory-mapped array that are simply loaded
_MOST_FITTED = 2**25  # elements of a larger one that preprocessors are fitted on


@dataclass
class Prepared:
    sets: dict[str, Data]
    pipeline: Pipeline


def prepare(
    given: Mapping[str, Any],
    steps: Sequence[Preprocessor] | Pipeline,
    spec: InputSpec,
    seed: int,
    first_format: int = FORMAT,
) -> Prepared:
    """Splits the data, and fits `steps` on the training rows unless they are a saved model's, already fitted.

    `first_format` is the format that the run was begun in. Before format 3, a split took no notice of copies of a row.
    """
    if not isinstance(given, Mapping) or "train" not in given:
        names = f" ({suggestion('train', given)})" if isinstance(given, Mapping) and given else ""
        raise UsageError(f"data needs a set named train, as in data={{'train': (x, y)}}{names}")
    sources: dict[str, Any] = {}
    splits: dict[str, Split] = {}
    for name, item in sorted(given.items(), key=lambda pair: pair[0] != "train"):
        check_name(name, "a data set")
        if is_split(item):
            with at(f"data.{name}"):
                item = construct(Split, dict(item), None)
        if isinstance(item, float | int | Split) and name != "train":
            sources["train"] = getattr(sources["train"], "unordered", None) or sources["train"]
            splits[name], sources[name] = item if isinstance(item, Split) else Split(item), sources["train"]
            continue
        with at(f"data.{name}"):
            sources[name] = as_source(
                item, spec.batch_size, getattr(sources.get("train"), "schema", None), first_format
            )
    train = sources["train"]
    rows: dict[str, Tensor] = {}
    halves: dict[str, Tensor] = {}
    if splits:
        joins_copies = first_format >= 3 and all(split.copies == "together" for split in splits.values())
        rows, halves = _split(train, splits, seed, _keys(splits, train, given["train"]), joins_copies)
    for step in () if isinstance(steps, Pipeline) else steps:
        if isinstance(step, Shuffle):
            order = rows.get("train", torch.arange(_length(train)))
            own_seed = seed if step.seed is None else step.seed
            rows["train"] = order[torch.randperm(len(order), generator=generator(own_seed, "shuffle"))]
    prepared = prepare_rows(sources, rows, steps, spec, first_format)
    for name, split in splits.items():
        prepared.sets[name].fold = split.fold
        prepared.sets[name].halves = halves[name]
    return prepared


def _split(
    train: Source | Data, splits: Mapping[str, Split], seed: int, keys: Tensor | None, joins_copies: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns the rows of each set and, for those that are split off, the half that each of their rows is in."""
    size = _length(train)
    kind, _ = divided_by(splits) or ("", None)
    classes = _classes(_pair(train, InputSpec(whole=True))[1]) if isinstance(train, Source) else None
    with at("data.train"):
        copies = _copies(train) if joins_copies and size else None
    rows = split_rows(size, splits, seed, classes, keys, copies)
    halves = {}
    for name in splits:
        parts = [None if each is None else each[rows[name]] for each in (classes, copies if keys is None else keys)]
        halves[name] = halve(len(rows[name]), parts[0], parts[1], kind == "time")
    return rows, halves


def _copies(train: Source | Data) -> Tensor | None:
    if isinstance(train, Source):
        inputs, targets = (tree_leaves(each) for each in _pair(train, InputSpec(whole=True)))
        targets = [each for each in targets if each is not None]
        inputs = [each for each in inputs if not any(each is target for target in targets)] or inputs
        if any(isinstance(each, np.ndarray) and each.dtype.kind not in "biuf" for each in inputs + targets):
            return None  # They are refused when they are converted.
        if isinstance(inputs[0], Pictures):
            _check_pictures(inputs[0])
        copies = find_copies(inputs, targets)
    else:
        copies = find_dataset_copies(train) if isinstance(train, Samples) else None
    return None if copies is None else torch.from_numpy(copies)


def _check_pictures(pictures: Pictures) -> None:
    pictures.check(keep=math.prod(pictures.shape) <= 4 * MOST_IN_MEMORY)


def _keys(splits: Mapping[str, Split], train: Source | Data, given: Any) -> Tensor | None:
    if (by := divided_by(splits)) is None:
        return None
    from trainer.data.split_keys import split_keys  # Polars takes a while to import

    kind, key = by
    if isinstance(key, str) and isinstance(given, tuple) and is_frame(given[0]) and key in given[0].columns:
        key = given[0][key]
    allows_missing = any(split.missing == "train" for split in splits.values())
    return torch.from_numpy(split_keys(kind, key, train, _length(train), allows_missing))


def prepare_rows(
    sources: Mapping[str, Source | Data],
    rows: Mapping[str, Tensor],
    steps: Sequence[Preprocessor] | Pipeline,
    spec: InputSpec,
    first_format: int = FORMAT,
) -> Prepared:
    """Each set is the `rows` of its source, or all of it. The first is `train`."""
    fitted, steps = (steps, ()) if isinstance(steps, Pipeline) else (None, steps)
    pipeline = fitted or Pipeline(getattr(sources["train"], "schema", None), first_format)
    pipeline.labels = pipeline.labels or (sources["train"].labels if isinstance(sources["train"], Source) else None)
    sets: dict[str, Data] = {}
    for name, source in sources.items():
        with at(f"data.{name}"):
            if isinstance(source, Source):
                fit = steps if name == "train" and not fitted else None
                sets[name] = _arrays(source, rows.get(name), pipeline, fit, spec)
            elif steps:
                raise UsageError("preprocess needs arrays or a table; transform in your Dataset")
            else:
                source.spec = spec
                sets[name] = (
                    source.subset(rows[name], name == "train")
                    if isinstance(source, Samples) and name in rows
                    else source
                )
            sets[name].spec, sets[name].rows = spec, rows.get(name)
    return Prepared(sets, pipeline)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) or hasattr(value, "to_numpy")


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


def read_frame(frame: Any, known: Schema | None, first_format: int = FORMAT, **format: Any) -> Source:
    from trainer.data.tables import Frame  # Polars takes a while to import

    return Frame(frame, **format).read(None, known, first_format=first_format)


def _with_labels(table: Source, targets: Any, known: Schema | None) -> Source:
    """A frame's targets may be text, as a file's may."""
    from trainer.data import cells
    from trainer.data.columns import ColumnReader
    from trainer.data.frames import as_series
    from trainer.data.targets import read_targets

    assert table.schema
    (reader := ColumnReader(".", None, first_format=table.schema.first_format)).place = table.place
    column = cells.named(as_series(targets), str(getattr(targets, "name", None) or "of targets"))
    y, table.schema.labels = read_targets([column], "classes", known, True, None, reader)
    if len(y) != len(table.inputs):
        raise UsageError(f"the data frame has {len(table.inputs):,} rows, and its targets {len(y):,}")
    return dataclasses.replace(table, targets=y)


def as_source(item: Any, batch_size: int, known: Schema | None, first_format: int = FORMAT) -> Source | Data:
    if isinstance(item, Source | Data):
        return item
    if is_frame(item):
        raise UsageError("a data frame goes with its targets, as (frame.drop(columns='y'), frame['y'])")
    if isinstance(item, tuple) and len(item) == 2 and is_frame(item[0]):
        table = read_frame(item[0], known, first_format)
        if not isinstance(item[1], Tensor | tuple) and (y := np.asarray(item[1])).ndim == 1 and y.dtype.kind in "OUS":
            return _with_labels(table, item[1], known)
        arrays: Any = as_source((table.inputs, item[1]), batch_size, None)
        return dataclasses.replace(table, targets=arrays.inputs[1])
    if isinstance(item, Mapping) and not isinstance(item, dict) and all(map(_is_array, item.values())):
        item = dict(item)  # such as a tokenizer's output
    if _is_array(item) or (isinstance(item, tuple | dict) and all(map(_is_array, tree_leaves(item)))):
        item = tree_map(lambda a: a.to_numpy() if hasattr(a, "to_numpy") else a, item)
        if len(sizes := {a.shape[:1] for a in tree_leaves(item)}) != 1 or () in sizes:
            shapes = " and ".join(str(tuple(a.shape)) for a in tree_leaves(item))
            raise UsageError(f"its arrays have shapes {shapes}, but need the same number of rows")
        return Source(item, None)
    if isinstance(item, torch_data.DataLoader):
        return from_loader(item)
    if isinstance(item, torch_data.IterableDataset):
        return Stream(torch_data.DataLoader(item, batch_size, generator=torch.Generator()))
    if isinstance(item, Sized) and hasattr(item, "__getitem__") and not isinstance(item, list | tuple | str):
        return Samples(item)
    if isinstance(item, Iterable) and not isinstance(item, str | tuple):
        return Stream(item)
    raise UsageError(
        f"a {type(item).__name__} is not data; give a tuple (inputs, targets) of tensors or arrays, "
        "a Dataset, a DataLoader, an iterable of batches, or a share of train such as 0.2"
    )


def _length(source: Source | Data) -> int:
    size = len(tree_leaves(source.inputs)[0]) if isinstance(source, Source) else source.size
    if size is None:
        raise UsageError("a stream, or a loader with its own order, cannot be split; give each set its own data")
    return size


def _pair(source: Source, spec: InputSpec) -> tuple[Any, Any]:
    """Arrays from Python arrive unsplit, in `inputs`."""
    return split_batch(source.inputs, spec) if source.targets is None else (source.inputs, source.targets)


def _classes(targets: Any) -> Tensor | None:
    if not _is_array(targets) or targets.ndim > 2 or math.prod(targets.shape) > MOST_IN_MEMORY:
        return None
    values = _tensor(targets).cpu().reshape(len(targets), -1).double()
    if not bool((values == values.round()).all()):
        return None
    return values[:, 0] if values.shape[1] == 1 else values.argmax(1)


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    if values.dtype.kind not in "biuf":
        raise UsageError(f"an array holds {values.dtype}, not numbers; turn labels into class numbers")
    return as_tensor(values)


def converted(values: Any, spec: InputSpec, is_input: bool) -> Tensor:
    """A tensor of the type that the network takes. The user's own integer tensors stay as they are."""
    tensor = _tensor(values)
    if tensor.dtype is torch.float64 or (tensor.is_floating_point() and not isinstance(values, Tensor)):
        return tensor.to(spec.dtype)
    if is_input and not isinstance(values, Tensor):
        return tensor.long() if spec.integers else tensor.to(spec.dtype)
    return tensor


def _arrays(
    source: Source, rows: Tensor | None, pipeline: Pipeline, fit: Sequence[Preprocessor] | None, spec: InputSpec
) -> Data:
    is_plain_pair = isinstance(source.inputs, tuple) and len(source.inputs) == 2
    is_pair = source.targets is not None or (is_plain_pair and not (spec.whole and hasattr(source.inputs, "_fields")))
    inputs, targets = _pair(source, dataclasses.replace(spec, whole=spec.whole and not is_pair))
    targets = targets if source.weights is None else (targets, source.weights)
    if _length(source) == 0:
        raise UsageError("it has no rows")

    if fit is not None:
        pipeline.find_long_numbers(inputs, targets, fit, spec)

    def pick(values: Any, which: Tensor | None, is_input: bool) -> Any:
        wanted = pipeline.spec_for("inputs" if is_input else "targets", spec)

        def one(array: Any) -> Any:
            part = array if which is None or array is None else array[which.numpy()]
            return None if part is None else converted(part, wanted, is_input and (is_pair or not spec.whole))

        return tree_map(one, values)

    def finish(x: Any, which: Tensor | None, fitting: Sequence[Preprocessor] | None = None) -> tuple[Any, Any]:
        x, y = pick(x, None, True), pick(targets, which, False)
        if isinstance(x, Tensor):
            x, y = (
                pipeline.fit(fitting, x, y, spec.embeds)
                if fitting is not None
                else (pipeline.inputs(x, source.schema), pipeline.targets(y))
            )
        elif fitting:
            raise UsageError("preprocess needs the inputs as one array")
        checks = fitting is not None
        return pipeline.narrowed("inputs", x, spec.dtype, checks), pipeline.narrowed("targets", y, spec.dtype, checks)

    data: Data
    is_large = isinstance(inputs, np.memmap | Pictures) and math.prod(inputs.shape) > MOST_IN_MEMORY
    if isinstance(inputs, Pictures):
        _check_pictures(inputs)
        rows = rows if is_large or rows is not None else torch.arange(len(inputs))
    if is_large:
        rows = torch.arange(len(inputs)) if rows is None else rows
        if fit is not None:
            count = max(2, _MOST_FITTED // math.prod(inputs.shape[1:]))
            sample = rows[torch.randperm(len(rows), generator=generator(0))[:count]].sort().values
            finish(inputs[sample.numpy()], sample, fit)
        data = Mapped(inputs, rows, finish)
    else:
        x, y = finish(inputs if rows is None else tree_map(lambda a: a[rows.numpy()], inputs), rows, fit)
        check_finite(x, source, rows, "input", inputs)
        check_finite(
            y if source.weights is None else y[0],
            source,
            rows,
            "target",
            _pair(source, spec)[1] if source.schema else None,
        )
        data = Arrays((x, y) if spec.whole and is_pair else x, y)
    data.kept = source.kept
    data.labels = source.schema.labels if source.schema else source.labels
    return data


def check_finite(values: Any, source: Source, rows: Tensor | None, what: str, raw: Any) -> None:
    """Names the first cell that is still missing after preprocessing."""
    # Outside a table, the user's loss may give NaN targets a meaning.
    if not isinstance(values, Tensor) or not values.is_floating_point() or (what == "target" and not source.schema):
        return
    if math.isfinite(values.sum()) or not (bad := ~values.isfinite().reshape(len(values), -1).all(1)).any():
        return
    row = int(bad.nonzero()[0])
    row = row if rows is None else int(rows[row])
    cells = _tensor(raw[row : row + 1]).flatten()
    faults = (~cells.isfinite()).nonzero().flatten().tolist()
    if not faults:
        raise UsageError(f"{source.place(row)}: preprocessing gave an {what} that is not finite")
    schema = source.schema
    names = (
        ([column.made_of or column.name for column in schema.features] if what == "input" else schema.targets)
        if schema
        else None
    )
    where = f"{source.place(row)}, " + (f"column {names[faults[0]]}" if names else f"element {faults[0]}")
    if cells[faults[0]].isinf():
        raise UsageError(f"{where}: the value is infinite, or too large for float32; mend it")
    remedy = "train with impute among the preprocessing" if what == "input" else 'set missing_target = "drop"'
    raise UsageError(f"{where}: the value is missing; fill it in, or {remedy}")
