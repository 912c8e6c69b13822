"""Rules for look-ups by a tensor of indices, and for the sums that are their gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from trainer.native.graph import Node, View
from trainer.native.planning.builder import Builder
from trainer.native.planning.expressions import require
from trainer.native.planning.rules.table import rule

_SUM, _MEAN = range(2)  # torch's numbers for the modes of an embedding bag


def _merged(table: View, indices: View, values: View) -> list[View]:
    """Returns the operands of a look-up, whose table has its indexed axis in front, with the fewest axes."""
    require(indices.dtype is torch.int64 and values.numel and values.rank <= 12)
    columns = [table.strides[1:], indices.expand(values.shape).strides, values.strides]
    sizes = [1]
    strides = [[0, 0, 0]]
    for axis in values.order:
        size = values.shape[axis]
        own = [column[axis] for column in columns]
        if size == 1:
            continue
        if sizes[-1] == 1 or strides[-1] == [size * stride for stride in own]:
            size *= sizes.pop()
            strides.pop()
        sizes.append(size)
        strides.append(own)
    in_table, in_indices, in_values = zip(*strides, strict=True)
    table = table.with_axes((table.shape[0], *sizes), (table.strides[0], *in_table))
    return [table, indices.with_axes(sizes, in_indices), values.with_axes(sizes, in_values)]


def _gather(builder: Builder, table: View, indices: View, values: View, wraps: bool = False) -> None:
    require(table.dtype in (torch.float32, torch.int64))
    table, indices, values = _merged(table, indices, values)
    builder.kernel("gather", [table, indices], [values], [wraps, -1])


def _scatter_add(
    builder: Builder, table: View, indices: View, values: View, wraps: bool = False, skipped: int = -1
) -> None:
    require(table.dtype is values.dtype is torch.float32 and table.buffer != values.buffer)
    table, indices, values = _merged(table, indices, values)
    builder.kernel("scatter_add", [values, indices], [], [wraps, skipped], changed=[table])


def _by_slices(table: View, axis: int, indices: View) -> tuple[View, View]:
    """Returns the table and the indices for a look-up in which the indices' axes take the place of `axis`."""
    require(table.rank)
    axis %= table.rank
    shape = (table.shape[axis], *table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    strides = (table.strides[axis], *table.strides[:axis], *[0] * indices.rank, *table.strides[axis + 1 :])
    return table.with_axes(shape, strides), indices.unsqueeze(
        *range(indices.rank, indices.rank + table.rank - axis - 1)
    )


def _by_elements(table: View, axis: int, indices: View) -> tuple[View, View]:
    """Returns the table and the indices for a look-up with an index for each element."""
    require(table.rank and table.rank == indices.rank)
    axis %= table.rank
    strides = [0 if each == axis else stride for each, stride in enumerate(table.strides)]
    return table.with_axes((table.shape[axis], *indices.shape), (table.strides[axis], *strides)), indices


def gather_elements(builder: Builder, table: View, axis: int, indices: View, values: View) -> None:
    _gather(builder, *_by_elements(table, axis, indices), values)


def _only_index(indices: Sequence[View | None]) -> tuple[int, View]:
    given = [(axis, each) for axis, each in enumerate(indices) if each]
    require(len(given) == 1)
    return given[0]


def _added_to(builder: Builder, node: Node, start: View, values: View) -> View:
    """Returns the tensor that an operation adds to: `start` itself if it works in place, and else a copy of it."""
    require(start.dtype is values.dtype is torch.float32 and start.buffer != values.buffer and values.numel)
    return start if node.mutated else builder.store(node.outputs[0], builder.load(start))


@rule("embedding")
def embedding(builder: Builder, node: Node, table: View, indices: View, *options: Any) -> None:
    _gather(builder, *_by_slices(table, 0, indices), node.outputs[0])


@rule("embedding_dense_backward")
def embedding_backward(
    builder: Builder, node: Node, gradient: View, indices: View, rows: int, padding: int, scales_by_frequency: bool
) -> None:
    require(not scales_by_frequency)
    builder.fill(node.outputs[0], 0)
    _scatter_add(builder, *_by_slices(node.outputs[0], 0, indices), gradient, skipped=padding)


def _bag_operands(builder: Builder, matrix: View, indices: View, offsets: View, weights: View | None) -> list[Any]:
    require(matrix.dtype is torch.float32 and indices.dtype is offsets.dtype is torch.int64 and indices.rank == 1)
    return [each and builder.contiguous(each) for each in (matrix, indices, offsets, weights)]


@rule("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    builder: Builder,
    node: Node,
    table: View,
    indices: View,
    offsets: View,
    scales_by_frequency: bool = False,
    mode: int = _SUM,
    is_sparse: bool = False,
    weights: View | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> None:
    result, *for_backward = node.outputs
    require(mode in (_SUM, _MEAN) and not scales_by_frequency and not is_sparse)
    require(all(builder.readers_of(each) <= {"_embedding_bag_backward"} for each in for_backward))
    builder.kernel("bag", _bag_operands(builder, table, indices, offsets, weights), [result], [mode == _MEAN, padding])
    builder.replaced |= {each.buffer: () for each in for_backward}


@rule("_embedding_bag_backward")
def embedding_bag_backward(
    builder: Builder, node: Node, gradient: View, indices: View, offsets: View, *settings: Any
) -> None:
    scales_by_frequency, mode, _, weights = settings[4:8]
    padding = settings[8] if len(settings) > 8 else -1
    require(mode in (_SUM, _MEAN) and not scales_by_frequency)
    operands = _bag_operands(builder, gradient, indices, offsets, weights)
    builder.fill(node.outputs[0], 0)
    builder.kernel("bag_backward", operands, [], [mode == _MEAN, padding], changed=node.outputs)


@rule("index_select")
def index_select(builder: Builder, node: Node, x: View, axis: int, indices: View) -> None:
    _gather(builder, *_by_slices(x, axis, indices if indices.rank else indices.unsqueeze(0)), node.outputs[0])


@rule("index_add")
def index_add(
    builder: Builder, node: Node, start: View, axis: int, indices: View, values: View, alpha: float = 1
) -> None:
    require(alpha == 1 and indices.rank == 1 and values.rank == start.rank)
    _scatter_add(builder, *_by_slices(_added_to(builder, node, start, values), axis, indices), values)


@rule("index")
def index(builder: Builder, node: Node, x: View, indices: Sequence[View | None]) -> None:
    axis, chosen = _only_index(indices)
    require(chosen.dtype is torch.int64)
    _gather(builder, *_by_slices(x, axis, chosen), node.outputs[0], wraps=True)


@rule("index_put", "_index_put_impl")
def index_put(
    builder: Builder,
    node: Node,
    start: View,
    indices: Sequence[View | None],
    values: View,
    adds: bool = False,
    *_: bool,
) -> None:
    axis, chosen = _only_index(indices)
    require(adds and chosen.dtype is torch.int64 and values.rank < start.rank + chosen.rank)
    table, chosen = _by_slices(_added_to(builder, node, start, values), axis, chosen)
    _scatter_add(builder, table, chosen, values.expand(table.shape[1:]), wraps=True)


@rule("gather")
def gather(builder: Builder, node: Node, x: View, axis: int, indices: View, sparse_grad: bool = False) -> None:
    gather_elements(builder, x, axis, indices, node.outputs[0])


@rule("scatter_add")
def scatter_add(builder: Builder, node: Node, start: View, axis: int, indices: View, values: View) -> None:
    require(values.rank == indices.rank)
    table, indices = _by_elements(_added_to(builder, node, start, values), axis, indices)
    _scatter_add(builder, table, indices, values.with_axes(indices.shape, values.strides))
