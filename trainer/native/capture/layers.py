"""Rules for products, embeddings, norms and attention."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainer.native import core
from trainer.native.capture.arithmetic import reduced_last
from trainer.native.capture.elements import SHARED, count_of, lead_of
from trainer.native.capture.rules import REWRITES, rewrite, rule
from trainer.native.capture.storages import Storages, Weight
from trainer.native.plan.operations import Function, Kind, Numbers, Place, Slot
from trainer.native.tensors import UnsupportedError


def _dense(s: Storages, x: Numbers, weight: Weight, shape: Sequence[int], bias: Place | None = None) -> Numbers | None:
    """x[..., row, input] times a weight of `shape` [..., input, output], whose leading axis is the groups."""
    *leading, inputs, outputs = shape
    *steps, input_stride, output_stride = weight.strides
    batch = np.broadcast_shapes(x.shape[:-2], leading)
    grouped = [axis - len(steps) - 2 for axis, step in enumerate(steps) if step]
    is_by_rows = input_stride == 1 or inputs == 1 or (output_stride == 1 and outputs > 1)
    spans = sorted((stride, size) for stride, size in zip(weight.strides, shape, strict=True) if stride)
    overlaps = any(stride * size > after for (stride, size), (after, _) in itertools.pairwise(spans))
    if len(grouped) > 1 or (weight.learns and (overlaps or not is_by_rows or (outputs > 1 and not output_stride))):
        return None
    x = np.broadcast_to(x, (*batch, *x.shape[-2:]))
    x = np.moveaxis(x, grouped[0], -2) if grouped else x[..., None, :]
    lead, groups = lead_of(x.shape[:-2], x), x.shape[-2]
    positions = count_of(lead)
    y = s.elements.emit(
        Kind.product, [s.elements.value(x, lead), None, None], positions * groups * outputs, [weight.place, bias],
        positions=positions, groups=groups, inputs=inputs, outputs=outputs, group_stride=max(steps, default=0),
        input_stride=input_stride if inputs > 1 else 1, output_stride=output_stride,
    )  # fmt: skip
    ids = s.elements.ids(y, lead, (groups, outputs))
    return np.moveaxis(ids, -2, grouped[0]) if grouped else ids[..., 0, :]


def _product(s: Storages, x: Tensor, z: Tensor, bias: Place | None = None) -> Numbers | None:
    """x times z, if z is a weight. Both have two axes or more."""
    weight = s.weight(z)
    return weight and _dense(s, s.ids(x), weight, z.shape, bias)


@rule("matmul", "mm", "bmm", "mv", "dot")
def _matmul(s: Storages, x: Tensor, z: Tensor) -> Numbers:
    x, z = x[None] if x.ndim == 1 else x, z[:, None] if z.ndim == 1 else z
    if (found := _product(s, x, z)) is not None:
        return found
    if (found := _product(s, z.mT, x.mT)) is not None:
        return found.swapaxes(-1, -2)
    left, right = s.ids(x), s.ids(z).swapaxes(-1, -2)
    if (right & 3).min() == SHARED:  # a computed weight, which meets each row on its own
        left, right = left[..., None, :], right[..., None, :, :]
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (np.broadcast_to(each, (*batch, *each.shape[-2:])) for each in (left, right))
    lead, (rows, depth), columns = lead_of(batch, left, right), left.shape[-2:], right.shape[-2]
    reads, groups = [s.elements.value(each, lead) for each in (left, right)], count_of(lead)
    y = s.elements.emit(
        Kind.matmul, reads, groups * rows * columns, groups=groups, positions=rows, inputs=depth, outputs=columns
    )
    return s.elements.ids(y, lead, (rows, columns))


@rule("linear")
def _linear(s: Storages, x: Tensor, weight: Tensor, bias: Tensor | None) -> Numbers:
    found = s.weight(bias) if bias is not None and weight.ndim == 2 and bias.shape == weight.shape[:1] else None
    place = found.place if found and found.strides == (len(weight) > 1,) else None
    if place and (ids := _product(s, x[None] if x.ndim == 1 else x, weight.mT, place)) is not None:
        return ids
    ids = _matmul(s, x, weight.t()).reshape(*x.shape[:-1], *weight.shape[:-1])
    return ids if bias is None else s.elements.combined(Function.add, ids, s.ids(bias))


def _sum_of_product(bias: Tensor, x: Tensor, z: Tensor, beta: float, alpha: float) -> Tensor:
    return x @ z * alpha + bias * beta if beta else x @ z * alpha


REWRITES.update(addmm=_sum_of_product, baddbmm=_sum_of_product)


@rule("embedding")
def _embedding(s: Storages, table: Tensor, indices: Tensor, ignored: int = -1, *options: bool) -> Numbers:
    if any(options):
        raise UnsupportedError("has sparse or scaled gradients")
    weight, (count, width) = s.weight(table), table.shape
    if not weight or weight.strides != (width * (count > 1), width > 1) or count > 2**24:
        raise UnsupportedError("has a table that is computed, not contiguous, or of over 16 million rows")
    if not s.is_traced(indices) and ignored < 0:
        rows = s.elements.first_row(weight.place.slot) + weight.place.offset + width * s.freeze(indices).long().numpy()
        return np.asarray(4 * np.add.outer(rows, np.arange(width)) + SHARED)
    lead = lead_of(indices.shape, ids := s.ids(indices))
    positions = count_of(lead)
    sizes: dict[str, Any] = {"positions": positions, "inputs": count, "outputs": width, "index": ignored}
    y = s.elements.emit(Kind.embed, [s.elements.value(ids, lead)], positions * width, [weight.place], **sizes)
    return s.elements.ids(y, lead, (width,))


def looked_up(table: Tensor, indices: Tensor) -> Tensor:
    return functional.embedding(indices, table.reshape(len(table), -1)).reshape(*indices.shape, *table.shape[1:])


@rewrite("one_hot")
def _one_hot(indices: Tensor, classes: int) -> Any:
    return looked_up(torch.eye(classes), indices).long() if 0 < classes <= 1024 else NotImplemented


def _norm(
    s: Storages, ids: Numbers, weight: Tensor | None, bias: Tensor | None, eps: float, centres: bool = True
) -> Numbers:
    """Over the first and the last of [..., position, group, channel]."""
    lead, (positions, groups, width) = lead_of(ids.shape[:-3], ids), ids.shape[-3:]
    x, repeats = s.elements.value(ids, lead), count_of(lead)
    y = s.elements.emit(
        Kind.norm, [x], [x.rows, x.rows, repeats * groups], [s.vector(each, groups * width) for each in (weight, bias)],
        repeats=repeats, positions=positions, groups=groups, outputs=width, a=float(eps), centres=centres,
    )  # fmt: skip
    return s.elements.ids(y, lead, ids.shape[-3:])


@rule("layer_norm")
def _layer_norm(s: Storages, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float, *_: Any) -> Numbers:
    return _norm(s, s.ids(x).reshape(*x.shape[: -len(shape)], 1, 1, -1), weight, bias, eps)


@rule("rms_norm")
def _rms_norm(s: Storages, x: Tensor, shape: Sequence[int], weight: Any, eps: float | None) -> Numbers:
    ids = s.ids(x).reshape(*x.shape[: -len(shape)], 1, 1, -1)
    return _norm(s, ids, weight, None, torch.finfo(torch.float32).eps if eps is None else eps, centres=False)


@rule("group_norm")
def _group_norm(s: Storages, x: Tensor, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Numbers:
    ids = np.moveaxis(s.ids(x).reshape(len(x), groups, x.shape[1] // groups, -1), -1, 1)
    return np.moveaxis(_norm(s, ids, weight, bias, eps), 1, -1)


@rewrite("instance_norm")
def _instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, _: Any, is_own: bool, __: float, eps: float, *___: Any
) -> Any:
    if mean is not None or not is_own:
        raise UnsupportedError("keeps running statistics")
    return functional.group_norm(x, x.shape[1], weight, bias, eps)


@rule("batch_norm")
def _batch_norm(
    s: Storages, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float,
    eps: float, *_: Any,
) -> Numbers:  # fmt: skip
    ids, channels = np.moveaxis(s.ids(x), 1, -1), x.shape[1]
    lead = lead_of(ids.shape[:-1], ids)
    value, sizes = s.elements.value(ids, lead), dict[str, Any](positions=count_of(lead), groups=channels)
    moments = running = [s.vector(each, channels) for each in (mean, variance)]
    if training:
        if lead.flat[0] & 3 == SHARED or any(each is not None and s.root(each) is None for each in (mean, variance)):
            raise UnsupportedError("does not take its statistics over the batch, or does not keep them")
        for place in filter(None, running):
            place.slot.is_statistic = True
        moments = [Place(Slot(channels)), Place(Slot(channels))]
        each = s.elements.emit(Kind.moments, [value], 2 * channels, **sizes) if sizes["positions"] > 1 else value
        s.elements.emit(Kind.statistics, [each], [], [*moments, *running], b=float(momentum), **sizes)
    tensors = [*moments, s.vector(weight, channels), s.vector(bias, channels)]
    y = s.elements.emit(Kind.standardise, [value, None], value.rows, tensors, a=float(eps), **sizes)
    return np.moveaxis(s.elements.ids(y, lead, (channels,)), -1, 1)


def _softmax(function: core.Function, s: Storages, x: Tensor, axis: int, _: bool) -> Numbers:
    ids, lead = reduced_last(s.ids(x), axis)
    value, width = s.elements.value(ids, lead), ids.shape[-1]
    y = s.elements.emit(Kind.softmax, [value], value.rows, function=function, positions=count_of(lead), outputs=width)
    return np.moveaxis(s.elements.ids(y, lead, (width,)), -1, axis)


rule("_softmax")(functools.partial(_softmax, Function.none))
rule("_log_softmax")(functools.partial(_softmax, Function.log))


@rewrite("scaled_dot_product_attention")
def _prepare_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, p: float, is_causal: bool, scale: Any, is_grouped: bool
) -> Any:
    if is_grouped:
        k, v = (
            each.unsqueeze(-3).expand(*each.shape[:-2], q.shape[-3] // each.shape[-3], -1, -1).flatten(-4, -3)
            for each in (k, v)
        )
    elif mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    else:
        return NotImplemented
    return functional.scaled_dot_product_attention(q, k, v, mask, p, is_causal, scale=scale)


@rule("scaled_dot_product_attention")
def _attention(
    s: Storages, q: Tensor, k: Tensor, v: Tensor, mask: Any, p: float, is_causal: bool, scale: Any, _: bool
) -> Numbers:
    elements, batch = s.elements, np.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    operands = [np.broadcast_to(s.ids(each), (*batch, *each.shape[-2:])) for each in (q, k, v)]
    lead, (queries, depth), (keys, width) = lead_of(batch, *operands), q.shape[-2:], v.shape[-2:]
    heads, added = count_of(lead), None
    settings: dict[str, Any] = {
        "groups": heads,
        "positions": queries,
        "repeats": keys,
        "inputs": depth,
        "outputs": width,
    }
    settings |= {"a": float(p), "b": depth**-0.5 if scale is None else float(scale), "is_causal": is_causal}
    if mask is not None:
        ids = np.atleast_2d(s.ids(mask))
        rows = elements.rows_of(np.broadcast_to(ids, (*batch, ids.shape[-2], keys)), lead)
        rows = rows[:1] if (rows == rows[0]).all() else rows
        added = elements.copied(rows.ravel())
        settings |= {"group_stride": rows.shape[1] * (len(rows) > 1), "output_stride": keys * (ids.shape[-2] > 1)}
    if (added and added.learns) or p >= 1:
        raise UnsupportedError("has a mask that learns, or drops everything")
    reads = [*(elements.value(each, lead) for each in operands), added]
    if p:
        settings["index"] = elements.mask(p, lead, (queries, keys))
    y = elements.emit(Kind.attention, reads, [heads * queries * width, 2 * heads * queries], **settings)
    return elements.ids(y, lead, (queries, width))
