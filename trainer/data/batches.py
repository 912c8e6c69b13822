"""A batch, and how the forms that data sets yield are read as inputs and targets."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from trainer.core.containers import HALVES, attributes, inside, is_collection, on_device, parts_of, replaced
from trainer.core.errors import UsageError

TARGET_KEYS = ("targets", "target", "labels", "label", "y")
_SURE_TARGETS = TARGET_KEYS[:-1]  # in a named tuple, `y` may be the second of `x`, `y` and `z`


@dataclass(slots=True)
class Batch:
    inputs: Any
    targets: Any
    rows: int  # 0 for a filler, which only keeps a worker in step with the others
    doubt: str = ""  # why its rows could not be counted, in which case it counts as one
    # Only of a stream's first two batches, which show whether a resumed stream has started again:
    checksums: list[tuple[int, int]] | None = None  # the size and checksum of each part
    is_random: bool = False  # whether making it drew from the global generators


@dataclass(frozen=True)
class InputSpec:
    """What the network and the loss need of the data."""

    dtype: torch.dtype = torch.float32  # that float64 values become
    integers: bool = False  # whether integer inputs are indices, and so stay integers
    whole: bool = False  # whether batches go to a BatchLoss unsplit
    batch_size: int = 32
    keywords: frozenset[str] = frozenset()  # the arguments of `forward` that a first positional value is not
    required: int = 1  # how many positional arguments `forward` must be given
    embeds: bool = False  # whether a table's categories become codes, and not one-hot
    widens_halves: bool = False  # whether half-precision values become `dtype` too, as the network's weights did
    arguments: tuple[str, ...] = ()  # the names of all the arguments of `forward`

    @classmethod
    def of(cls, network: nn.Module, whole: bool, batch_size: int) -> "InputSpec":
        is_double = any(p.dtype is torch.float64 for p in network.parameters())
        embeds = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in network.modules())
        named = [p for p in arguments_of(network) if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        first = [p for p in arguments_of(network)[:1] if p.kind is not p.KEYWORD_ONLY]
        keywords = frozenset(p.name for p in named if p not in first)
        required = max(1, sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in arguments_of(network)))
        dtype = torch.float64 if is_double else torch.float32
        return cls(dtype, embeds, whole, batch_size, keywords, required, arguments=tuple(p.name for p in named))


def arguments_of(network: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(getattr(network, "forward", network)).parameters.values())
    except (TypeError, ValueError):  # TorchScript, or a function written in C
        return []


def split_batch(raw: Any, spec: InputSpec, needs_targets: bool = True) -> tuple[Any, Any]:
    """Inputs and targets. For a `BatchLoss`, the inputs are all of `raw`."""
    if type(raw) in (tuple, list) and not needs_targets and 0 < len(raw) <= spec.required:
        inputs, targets = raw[0] if len(raw) == 1 else tuple(raw), None
    elif isinstance(raw, tuple | list) and len(raw) > 1 and not isinstance(raw, PackedSequence):
        named = [i for i, name in enumerate(getattr(raw, "_fields", ())) if name in _SURE_TARGETS]
        rest = list(raw)
        targets = rest.pop(named[-1] if named else -1)
        inputs = rest[0] if len(rest) == 1 else tuple(rest)
    elif _is_graph(raw):
        inputs, targets = _split_graph(raw, spec, needs_targets)
    elif items := {} if isinstance(raw, tuple | list) else parts_of(raw):
        targets = items.pop(next((key for key in TARGET_KEYS if key in items), None), None)
        is_single = len(items) == 1 and spec.keywords.isdisjoint(items)
        inputs = next(iter(items.values())) if is_single else items
    else:
        inputs, targets = raw, None
    if targets is None and needs_targets and not spec.whole:
        raise UsageError(
            f"a batch is a {type(raw).__name__} without targets; yield (inputs, targets), or a dict "
            f"with one of the keys {', '.join(TARGET_KEYS)}, or use a BatchLoss"
        )
    return raw if spec.whole else inputs, targets


def _is_graph(raw: Any) -> bool:
    """Whether it is one of PyTorch Geometric's graphs, or a batch of them."""
    return hasattr(type(raw), "edge_stores")


def _split_graph(graph: Any, spec: InputSpec, needs_targets: bool) -> tuple[Any, Any]:
    """The network gets the attributes that its arguments name, or else the graph itself."""
    items = graph.to_dict()
    # Then only some of the nodes may be trained on, and which of them are to be scored is the user's to say.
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


def as_tensor(values: np.ndarray[Any, Any]) -> Tensor:
    """It shares the array's memory where torch can."""
    is_odd = values.dtype.kind == "u" and values.dtype.itemsize > 1  # torch has few ops for these
    values = np.require(values, np.dtype(np.int64) if is_odd else values.dtype.newbyteorder("="), ["C", "W"])
    return torch.from_numpy(values.copy() if any(stride < 0 for stride in values.strides) else values)


def as_batch(
    raw: Any, spec: InputSpec, device: torch.device, samples: int | None = None, needs_targets: bool = True
) -> Batch:
    """`samples` is how many were collated into `raw`, if that is known."""

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            value = as_tensor(value)
        if isinstance(value, Tensor):
            is_converted = value.dtype is torch.float64 or (spec.widens_halves and value.dtype in HALVES)
            return value.to(spec.dtype) if is_converted else value
        return value if is_collection(value) else NotImplemented  # an object of the user's own stays as it is

    raw = replaced(raw, convert)
    raw = raw if device.type == "cpu" else on_device(raw, device)
    inputs, targets = split_batch(raw, spec, needs_targets)
    counts = _counts(raw, targets, samples, spec.whole)
    if len(counts) != 1:
        sizes = " or ".join(map(str, sorted(counts)))
        return Batch(inputs, targets, 1, f"they could be {sizes}" if counts else "it holds no tensor")
    rows = counts.pop()
    is_one_item = any(inputs is part for part in parts_of(raw).values())
    if type(inputs) in (list, tuple) and is_one_item and spec.required == 1 and _are_samples(inputs, rows):
        inputs = (inputs,)  # one argument, as a detection model's pictures are
    return Batch(inputs, targets, rows)


def _are_samples(items: Any, rows: int) -> bool:
    """Whether a list has an item for each row, as opposed to several tensors that each have all the rows."""
    return len(items) == rows and any(_sizes_of(item) != {rows} for item in items)


def _sizes(value: Any, axis: int) -> Iterator[int]:
    if isinstance(value, Tensor | np.ndarray):
        if getattr(value, "is_nested", False):
            yield from [value.size(0)] * (axis == 0)  # type: ignore[operator]
        else:
            yield from value.shape[axis : axis + 1]
    elif isinstance(value, PackedSequence):
        yield int(value.batch_sizes[0])
    elif isinstance(value, list | tuple) and value and all(isinstance(item, str | int | float) for item in value):
        yield from [len(value)] * (axis == 0 and not hasattr(value, "_fields"))
    elif isinstance(count := getattr(value, "num_graphs", None), int):  # PyTorch Geometric
        yield count
    else:
        parts = list(parts_of(value).values())
        for part in parts if is_collection(value) else inside(parts, (Tensor, np.ndarray, PackedSequence), 4):
            yield from _sizes(part, axis)


def _sizes_of(value: Any, axis: int = 0) -> set[int]:
    return set(_sizes(value, axis))


def _counts(raw: Any, targets: Any, samples: int | None, whole: bool) -> set[int]:
    """The numbers of rows that a batch could have. A collate function may drop samples, or put time first."""
    sizes = _sizes_of(raw)
    if samples is not None:
        is_listed = any(type(part) in (list, tuple) and len(part) == samples for part in (raw, *parts_of(raw).values()))
        is_other = len(sizes) == 1 and not is_listed and samples not in sizes | _sizes_of(raw, 1)
        return sizes if is_other and min(sizes) < samples else {samples}
    if isinstance(own := attributes(raw).get("batch_size"), int):
        return {own}
    lists = {len(part) for part in parts_of(raw).values() if type(part) is list and part}
    if len(lists) == 1 and type(targets) is list and sizes != lists and len(sizes) != 1:
        return lists
    of_targets = _sizes_of(targets)
    is_unnamed = whole and isinstance(raw, tuple | list)  # so its last item may be anything
    return of_targets if len(of_targets) == 1 and not is_unnamed else sizes
