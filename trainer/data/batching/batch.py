"""A batch, and how the forms that data sets yield are read as inputs and targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trainer.core.containers import (
    HALF_DTYPES,
    children_of,
    find_nested,
    instance_attributes,
    is_collection,
    map_nested,
    move_to_device,
)
from trainer.core.errors import UsageError
from trainer.data.conversion import as_tensor
from trainer.data.input_spec import InputSpec

TARGET_KEYS = ("targets", "target", "labels", "label", "y")
_TARGET_FIELDS = TARGET_KEYS[:-1]  # In a named tuple, `y` may be the second of `x`, `y` and `z`.


@dataclass(slots=True)
class Batch:
    """The inputs and targets of some rows, on the run's device."""

    inputs: Any
    targets: Any
    rows: int  # 0 for a filler, which only keeps a worker in step with the others
    doubt: str = ""  # why its rows could not be counted, in which case it counts as one
    # Only a stream's first two batches have these, which show whether a resumed stream has started again.
    checksums: list[tuple[int, int]] | None = None  # the size and checksum of each part
    is_random: bool = False  # whether making it drew from the global generators
    raw: Any = None  # a stream's batch as it was yielded


def split_batch(raw: Any, spec: InputSpec, needs_targets: bool = True) -> tuple[Any, Any]:
    """Returns the inputs and targets of a batch in any of its forms. For a `BatchLoss`, the inputs are all of it."""
    is_sequence = isinstance(raw, tuple | list)
    targets = None
    if type(raw) in (tuple, list) and not needs_targets and _are_only_inputs(raw, spec):
        inputs = _one_or_tuple(raw)
    elif is_sequence and len(raw) > 1 and not isinstance(raw, PackedSequence):
        named = [i for i, name in enumerate(getattr(raw, "_fields", ())) if name in _TARGET_FIELDS]
        rest = list(raw)
        targets = rest.pop(named[-1] if named else -1)
        inputs = _one_or_tuple(rest)
    elif _is_graph(raw):
        inputs, targets = _split_graph(raw, spec, needs_targets)
    elif not is_sequence and (items := children_of(raw)):
        needed = () if needs_targets or spec.whole else spec.arguments[1 : spec.required]
        target_key = next((key for key in TARGET_KEYS if key in items and key not in needed), None)
        targets = items.pop(target_key, None)
        is_single = len(items) == 1 and spec.keywords.isdisjoint(items)
        inputs = next(iter(items.values())) if is_single else items
    else:
        inputs = raw
    if targets is None and needs_targets and not spec.whole:
        raise UsageError(
            f"a batch is a {type(raw).__name__} without targets; yield (inputs, targets), or a dict "
            f"with one of the keys {', '.join(TARGET_KEYS)}, or use a BatchLoss"
        )
    return raw if spec.whole else inputs, targets


def _are_only_inputs(raw: Sequence[Any], spec: InputSpec) -> bool:
    """True unless there are more items than `forward` needs, or the first of two holds all that it needs."""
    is_pair = len(raw) == 2 and type(raw[0]) in (tuple, list, dict) and len(raw[0]) >= spec.required
    return 0 < len(raw) <= spec.required and not (is_pair and len(raw[0]) <= max(spec.required, len(spec.arguments)))


def _one_or_tuple(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def _is_graph(raw: Any) -> bool:
    """True for one of PyTorch Geometric's graphs, or a batch of them."""
    return hasattr(type(raw), "edge_stores")


def _split_graph(graph: Any, spec: InputSpec, needs_targets: bool) -> tuple[Any, Any]:
    """Returns a graph's inputs and targets. The inputs are the attributes that `forward` names, or else the graph."""
    items = graph.to_dict()
    # With a mask, only some of the nodes may be trained on, and only the user can say which are to be scored.
    selections = [key for key in items if isinstance(key, str) and key.startswith(("train_mask", "input_id"))]
    if selections and needs_targets and not spec.whole:
        raise UsageError(
            f"the graph has a {selections[0]}, so only some of its nodes are for training; "
            "use a BatchLoss that picks their outputs and targets"
        )
    targets = None if selections else next((items[key] for key in TARGET_KEYS if key in items), None)
    named = {name: items[name] for name in spec.arguments if name in items and name not in TARGET_KEYS}
    takes_attributes = spec.arguments[:1] == ("x",) or (spec.required > 1 and spec.arguments[0] in named)
    return named if takes_attributes and named else graph, targets


def as_batch(
    raw: Any,
    spec: InputSpec,
    device: torch.device,
    samples: int | None = None,
    needs_targets: bool = True,
    usual: int | None = None,
) -> Batch:
    """Converts what a data set yielded to a `Batch`. `samples` is how many were collated into it, if that is known.

    If it could have several numbers of rows, and one of them is the `usual` one, it has that.
    """

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            value = as_tensor(value)
        if isinstance(value, Tensor):
            is_converted = value.dtype is torch.float64 or (spec.widens_halves and value.dtype in HALF_DTYPES)
            return value.to(spec.dtype) if is_converted else value
        return value if is_collection(value) else NotImplemented  # An object of the user's own stays as it is.

    if spec.converts:
        raw = map_nested(raw, convert)
    if device.type != "cpu":
        raw = move_to_device(raw, device)
    inputs, targets = split_batch(raw, spec, needs_targets)
    counts = _possible_row_counts(raw, targets, samples, spec.whole)
    if usual is not None and usual in counts:
        counts = {usual}
    if len(counts) != 1:
        sizes = " or ".join(map(str, sorted(counts)))
        return Batch(inputs, targets, 1, f"they could be {sizes}" if counts else "it holds no tensor")
    rows = counts.pop()
    is_one_item = any(inputs is part for part in children_of(raw).values())
    if type(inputs) in (list, tuple) and is_one_item and spec.required == 1 and _are_samples(inputs, rows):
        inputs = (inputs,)  # The list is one argument, as a detection model's pictures are.
    return Batch(inputs, targets, rows)


def _are_samples(items: Any, rows: int) -> bool:
    """True if a list has an item for each row, as opposed to several tensors that each have all the rows."""
    return len(items) == rows and any(_sizes_of(item) != {rows} for item in items)


def _iter_sizes(value: Any, axis: int) -> Iterator[int]:
    """Yields the length along `axis` of each tensor, array or list of scalars inside the value."""
    if isinstance(value, Tensor | np.ndarray):
        if not getattr(value, "is_nested", False):
            yield from value.shape[axis : axis + 1]
        elif axis == 0:
            yield value.size(0)  # type: ignore[operator]
    elif isinstance(value, PackedSequence):
        yield int(value.batch_sizes[0])
    elif isinstance(value, list | tuple) and value and all(isinstance(item, str | int | float) for item in value):
        if axis == 0 and not hasattr(value, "_fields"):
            yield len(value)
    elif isinstance(count := getattr(value, "num_graphs", None), int):  # PyTorch Geometric
        yield count
    else:
        parts = list(children_of(value).values())
        for part in parts if is_collection(value) else find_nested(parts, (Tensor, np.ndarray, PackedSequence), 4):
            yield from _iter_sizes(part, axis)


def _sizes_of(value: Any, axis: int = 0) -> set[int]:
    return set(_iter_sizes(value, axis))


def _possible_row_counts(raw: Any, targets: Any, samples: int | None, whole: bool) -> set[int]:
    """Returns the numbers of rows that a batch could have.

    `samples` is not always it, since a collate function may drop samples, make several rows of one, or put time first.
    """
    sizes = _sizes_of(raw)
    if samples is not None:
        is_listed = any(
            type(part) in (list, tuple) and len(part) == samples for part in (raw, *children_of(raw).values())
        )
        shows_samples = is_listed or samples in sizes | _sizes_of(raw, axis=1)
        return sizes if len(sizes) == 1 and not shows_samples else {samples}
    if isinstance(declared := instance_attributes(raw).get("batch_size"), int):
        return {declared}
    list_lengths = {len(part) for part in children_of(raw).values() if type(part) is list and part}
    if len(list_lengths) == 1 and type(targets) is list and len(sizes) != 1:
        return list_lengths
    target_sizes = _sizes_of(targets)
    are_targets_guessed = whole and isinstance(raw, tuple | list)  # The last item may be anything.
    return target_sizes if len(target_sizes) == 1 and not are_targets_guessed else sizes
