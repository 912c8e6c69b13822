"""Rules for convolution and pooling, which work on channels that come last."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from trainer.native.capture.arithmetic import reduced_last
from trainer.native.capture.elements import check_size, count_of, lead_of
from trainer.native.capture.rules import rule
from trainer.native.capture.storages import Storages
from trainer.native.plan.operations import Kind, Numbers, Windows
from trainer.native.tensors import UnsupportedError


def _reach(size: int, kernel: int, stride: int, padding: int, dilation: int = 1, ceil: bool = False) -> Numbers:
    """Along one axis, the place that each position reads with each tap, which may be outside."""
    span = size + 2 * padding - dilation * (kernel - 1) - 1
    count = (span + (stride - 1) * ceil) // stride + 1
    count -= ceil and (count - 1) * stride >= size + padding
    return np.add.outer(np.arange(count) * stride - padding, np.arange(kernel) * dilation)


def _adaptive_reach(size: int, count: int) -> Numbers:
    starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    places = np.add.outer(starts, np.arange((ends - starts).max()))
    return np.where(places < ends[:, None], places, -1)


def _reaches(sizes: Sequence[int], *settings: Sequence[int], ceil: bool = False) -> list[Numbers]:
    per_axis = [list(each) * (len(sizes) // len(each)) for each in settings]
    return [_reach(*each, ceil=ceil) for each in zip(sizes, *per_axis, strict=True)]  # type: ignore[misc]


class _Sliding:
    """Windows over the last axes of x[..., channel, *space]. Each sample may hold several pictures."""

    def __init__(self, s: Storages, ids: Numbers, reaches: Sequence[Numbers]) -> None:
        self._elements, self._axis = s.elements, -len(reaches) - 1
        self.ids = np.moveaxis(ids, self._axis, -1)
        self.lead = lead_of(self.ids.shape[: self._axis], self.ids)
        self.channels, self._shape = self.ids.shape[-1], [len(reach) for reach in reaches]
        check_size(count_of(self.lead) * math.prod(reach.size for reach in reaches))
        sources = np.arange(count_of(self.lead))[:, None]  # [position, tap], or -1 outside
        for size, reach in zip(self.ids.shape[self._axis : -1], reaches, strict=True):
            old, new = sources[:, None, :, None], reach[None, :, None, :]
            places = np.where((old >= 0) & (new >= 0) & (new < size), old * size + new, -1)
            sources = places.reshape(len(sources) * len(reach), -1)
        positions, taps = np.nonzero(sources >= 0)
        self.windows = Windows.of(positions, len(sources), sources[positions, taps], taps)
        self.positions, self.taps = sources.shape

    def run(self, kind: Any, rows: Any, tensors: Any = (), **settings: Any) -> Numbers:
        reads = [self._elements.value(self.ids, self.lead), *[None, None] * (kind is Kind.product)]
        return self.result(
            self._elements.emit(
                kind, reads, rows, tensors, self.windows, positions=self.positions, taps=self.taps, **settings
            )
        )

    def result(self, y: Any) -> Numbers:
        return np.moveaxis(self._elements.ids(y, self.lead, (*self._shape, y.rows // self.positions)), -1, self._axis)


@rule("convolution")
def _convolution(
    s: Storages, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], is_transposed: bool, _: Any, groups: int,
) -> Numbers:  # fmt: skip
    if is_transposed:
        raise UnsupportedError("is transposed, which the native engine does not run")
    (channels, inputs, *kernel), found = weight.shape, s.weight(weight)
    outputs, taps = channels // groups, math.prod(kernel)
    steps = [math.prod(kernel[axis + 1 :]) * (size > 1) for axis, size in enumerate(kernel)]
    layouts = [(1, inputs), (taps, 1)]  # the strides of inputs and taps, with channels last and first
    fitting = [
        (by_input, by_tap)
        for by_input, by_tap in layouts
        if found
        and found.strides
        == (inputs * taps * (channels > 1), by_input * (inputs > 1), *(by_tap * each for each in steps))
    ]
    if not (found and fitting):
        raise UnsupportedError("has a weight that is computed, or not contiguous")
    sliding = _Sliding(s, s.ids(x), _reaches(x.shape[2:], kernel, stride, padding, dilation))
    return sliding.run(
        Kind.depthwise if inputs == outputs == 1 else Kind.product, sliding.positions * channels,
        [found.place, s.vector(bias, channels)], groups=groups, inputs=inputs, outputs=outputs,
        group_stride=outputs * inputs * taps, output_stride=inputs * taps,
        input_stride=fitting[0][0], tap_stride=fitting[0][1],
    )  # fmt: skip


def _largest(sliding: _Sliding) -> Numbers:
    if not np.diff(sliding.windows.starts).all():
        raise UnsupportedError("has a window that lies in the padding")
    return sliding.run(Kind.max_pool, [sliding.positions * sliding.channels] * 2, [None], groups=sliding.channels)


def _max_pool(
    axes: int, s: Storages, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Numbers:
    return _largest(
        _Sliding(s, s.ids(x), _reaches(x.shape[-axes:], kernel, stride or kernel, padding, dilation, ceil=ceil))
    )


def _adaptive_max_pool(s: Storages, x: Tensor, counts: Sequence[int]) -> Numbers:
    return _largest(_Sliding(s, s.ids(x), list(map(_adaptive_reach, x.shape[-len(counts) :], counts))))


for _axes in (1, 2):
    rule(f"max_pool{_axes}d")(functools.partial(_max_pool, _axes))
    rule(f"adaptive_max_pool{_axes}d")(_adaptive_max_pool)


@rule("max")
def _max(s: Storages, x: Tensor, axis: Any = None, *_: Any) -> Numbers:
    if not isinstance(axis, int):
        raise UnsupportedError("is not along one axis")
    ids, _lead = reduced_last(s.ids(x), axis)
    is_wide = axis % x.ndim < x.ndim - 1 and x.ndim > 2  # then the last of the other axes can be the channels
    return _largest(_Sliding(s, ids if is_wide else ids[..., None, :], [np.arange(ids.shape[-1])[None]]))


def _average(s: Storages, x: Tensor, reaches: Sequence[Numbers], divisors: Any = None) -> Numbers:
    """`divisors` are for one picture, and by default the places that each window has inside it."""
    sliding = _Sliding(s, s.ids(x), reaches)
    windows, channels = sliding.windows, np.arange(sliding.channels)
    rows = s.elements.rows_of(sliding.ids, sliding.lead).reshape(-1, len(channels))
    divisors = np.diff(windows.starts) if divisors is None else np.resize(divisors, sliding.positions)
    positions = np.add.outer(windows.positions * len(channels), channels).ravel()
    factors = np.repeat(1 / divisors[windows.positions], len(channels))
    each = Windows.of(positions, sliding.positions * len(channels), rows[windows.sources].ravel(), None, factors)
    return sliding.result(s.elements.summed(each.starts, each.sources, each.factors))


@rule("avg_pool2d")
def _average_pool(
    s: Storages, x: Tensor, kernel: Any, stride: Any, padding: Any, ceil: bool, counts_padding: bool, divisor: Any
) -> Numbers:
    reaches = _reaches(x.shape[-2:], kernel, stride or kernel, padding, ceil=ceil)
    if counts_padding and divisor is None:
        divisor = np.outer(
            *((reach < size - reach[0, 0]).sum(1) for size, reach in zip(x.shape[-2:], reaches, strict=True))
        )
    return _average(s, x, reaches, divisor)


@rule("adaptive_avg_pool2d")
def _adaptive_average_pool(s: Storages, x: Tensor, counts: Sequence[int]) -> Numbers:
    return _average(s, x, list(map(_adaptive_reach, x.shape[-2:], counts)))
