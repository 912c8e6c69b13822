"""Rules for elementwise operations, and for sums within a sample."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainer.native import core
from trainer.native.capture.elements import PROBE, SHARED, count_of, lead_of
from trainer.native.capture.rules import REWRITES, rewrite, rule
from trainer.native.capture.storages import Storages
from trainer.native.plan.operations import Function, Kind, Numbers
from trainer.native.tensors import UnsupportedError


def _map(function: core.Function, s: Storages, x: Tensor, a: float = 0, b: float = 0) -> Numbers:
    return s.elements.mapped(function, s.ids(x), a, b)


for _name in ("relu", "sigmoid", "tanh", "silu", "mish", "sin", "cos", "exp", "log", "sqrt", "reciprocal", "erf"):
    rule(_name)(functools.partial(_map, Function[_name]))
for _name in ("leaky_relu", "softplus", "hardtanh"):
    rule(_name)(functools.partial(_map, Function[_name]))
rule("abs", exact=True)(functools.partial(_map, Function.abs))


@rule("gelu")
def _gelu(s: Storages, x: Tensor, approximate: str) -> Numbers:
    return _map(Function.gelu if approximate == "none" else Function.gelu_tanh, s, x)


@rule("elu")
def _elu(s: Storages, x: Tensor, alpha: float, scale: float, input_scale: float) -> Numbers:
    if input_scale != 1 or alpha < 0:
        raise UnsupportedError("has settings that the native engine does not run")
    return _map(Function.elu, s, x, alpha, scale)


@rule("clamp", exact=True)
def _clamp(s: Storages, x: Tensor, low: Any, high: Any) -> Numbers:
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        raise UnsupportedError("has tensors for its limits")
    return _map(Function.clamp, s, x, -math.inf if low is None else low, math.inf if high is None else high)


@rule("add", exact=True)
def _add(s: Storages, x: Any, z: Any, alpha: float) -> Numbers:
    if (number := s.number(z)) is not None:
        return s.ids(x) if number == 0 else _map(Function.affine, s, x, 1, alpha * number)
    if (number := s.number(x)) is not None:
        return s.ids(z) if (number, alpha) == (0, 1) else _map(Function.affine, s, z, alpha, number)
    other = s.ids(z) if abs(alpha) == 1 else _map(Function.affine, s, z, abs(alpha))
    return s.elements.combined(Function.add if alpha > 0 else Function.subtract, s.ids(x), other)


rule("sub", exact=True)(lambda s, x, z, alpha: _add(s, x, z, -alpha))
rule("rsub", exact=True)(lambda s, x, z, alpha: _add(s, z, x, -alpha))


@rule("mul", exact=True)
def _multiply(s: Storages, x: Any, z: Any) -> Numbers:
    for one, other in ((x, z), (z, x)):
        if (number := s.number(other)) is not None:
            return s.ids(one) if number == 1 else _map(Function.affine, s, one, number)
    return s.elements.combined(Function.multiply, s.ids(x), s.ids(z))


@rule("div")
def _divide(s: Storages, x: Any, z: Any, rounding: str | None = None) -> Numbers:
    if rounding:
        raise UnsupportedError("rounds its result")
    number = s.number(z)
    # Only a power of two has an exact inverse, and that of a subnormal one is too large for float32.
    if number and math.frexp(number)[0] == 0.5 and number >= torch.finfo(torch.float32).tiny:
        return _map(Function.affine, s, x, 1 / number)
    return s.elements.combined(Function.divide, s.ids(x), s.ids(z))


def _compare(function: core.Function, is_turned: bool, s: Storages, x: Any, z: Any) -> Numbers:
    if any(getattr(each, "dtype", None) is torch.float64 for each in (x, z)):
        raise UnsupportedError("compares in float64")
    return s.elements.combined(function, *map(s.ids, (z, x) if is_turned else (x, z)))


for _name, _function in (("lt", "less"), ("gt", "less"), ("le", "less_equal"), ("ge", "less_equal"), ("eq", "equal")):
    rule(_name, exact=True)(functools.partial(_compare, Function[_function], _name[0] == "g"))


@rule("where", exact=True)
def _where(s: Storages, condition: Tensor, x: Any = None, z: Any = None) -> Numbers:
    if x is None:
        raise UnsupportedError("has a shape that depends on the data")
    a, b = s.number(x), s.number(z)
    choices = [s.ids(each) if number is None else None for each, number in ((x, a), (z, b))]
    return s.elements.rowwise(Kind.select, s.ids(condition), *choices, a=a or 0.0, b=b or 0.0)


@rule("_to_copy", exact=True)
def _convert(s: Storages, x: Tensor, dtype: torch.dtype | None, *_: Any) -> Numbers:
    if dtype in (None, x.dtype, torch.float32) or x.dtype is torch.bool:
        return s.ids(x)
    if dtype is torch.bool:
        return s.elements.rowwise(Kind.select, s.ids(x), None, None, a=1.0, b=0.0)
    if dtype not in (torch.int64, torch.int32):
        raise UnsupportedError(f"gives {dtype}, and the native engine computes in float32")
    return _map(Function.whole, s, x) if x.is_floating_point() else s.ids(x)


@rule("dropout")
def _dropout(s: Storages, x: Tensor, p: float, _: bool) -> Numbers:
    return _map(Function.affine, s, x) if p == 1 else s.elements.rowwise(Kind.dropout, s.ids(x), a=float(p))


rewrite("dropout")(lambda x, p, train: NotImplemented if train and p else x)


def _scaled_mask(like: Tensor, p: float) -> Tensor:
    return torch.dropout(torch.where(like > 0, 1.0, 1.0), p, True)


@rewrite("feature_dropout")
def _feature_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return x * _scaled_mask(x[(slice(None), slice(None), *[slice(1)] * (x.ndim - 2))], p) if train and p else x


@rewrite("alpha_dropout")
def _alpha_dropout(x: Tensor, p: float, train: bool) -> Any:
    if not (train and 0 < p < 1):
        return x * 0 if train and p else x
    floor = -1.7580993408473766  # SELU's
    scale = ((floor**2 * p + 1) * (1 - p)) ** -0.5
    return torch.where(_scaled_mask(x, p) > 0, x, floor) * scale - floor * scale * p


def reduced_last(ids: Numbers, axes: Any) -> tuple[Numbers, Numbers]:
    """The ids with `axes` as one last axis, and the lead of the others."""
    axes = [axes] if isinstance(axes, int) else axes or range(ids.ndim)
    moved = np.moveaxis(ids, sorted(axis % ids.ndim for axis in axes), range(-len(axes), 0)) if ids.ndim else ids
    moved = moved.reshape(*moved.shape[: ids.ndim - len(axes)], -1)
    return moved, lead_of(moved.shape[:-1], moved)


def _reduce(is_mean: bool, s: Storages, x: Tensor, axes: Any = None, *_: Any) -> Numbers:
    ids, lead = reduced_last(s.ids(x), None if isinstance(axes, torch.dtype) else axes)
    if ids.shape[-1] % PROBE == 0 and lead.flat[0] & 3 == SHARED and len(np.unique(ids)) < ids.size:
        raise UnsupportedError("may mix the samples of a batch")
    rows = s.elements.rows_of(ids, lead)
    starts = np.arange(count_of(lead) + 1) * ids.shape[-1]
    return s.elements.ids(s.elements.summed(starts, rows.ravel(), 1 / ids.shape[-1] if is_mean else None), lead)


rule("sum", exact=True)(functools.partial(_reduce, False))
rule("mean")(functools.partial(_reduce, True))


@rewrite("pow")
def _power(x: Any, exponent: Any) -> Any:
    if not isinstance(x, Tensor):
        return (exponent * math.log(x)).exp() if x > 0 else NotImplemented
    if isinstance(exponent, Tensor) or not x.is_floating_point() or abs(exponent) not in (0.5, 1, 2, 3, 4):
        return NotImplemented
    power = x.sqrt() if abs(exponent) == 0.5 else math.prod([x] * int(abs(exponent)))
    return power if exponent > 0 else power.reciprocal()  # type: ignore[union-attr]


@rewrite("var")
def _variance(x: Tensor, axes: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    if isinstance(axes, bool):
        return NotImplemented
    squares = (x - x.mean(axes, keepdim=True)).square().sum(axes, keepdim)
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


def _root(squares: Tensor) -> Tensor:
    """With no gradient at zero, as torch's norms have."""
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())


@rewrite("linalg_vector_norm")
def _vector_norm(x: Tensor, order: float, axes: Any, keepdim: bool, dtype: Any) -> Any:
    if order not in (1, 2) or dtype:
        return NotImplemented
    return x.abs().sum(axes, keepdim) if order == 1 else _root((x * x).sum(axes, keepdim))


@rewrite("bucketize")
def _bucketize(x: Any, edges: Tensor, is_int32: bool, right: bool) -> Any:
    above = x[..., None] < edges if right else x[..., None] <= edges
    return (len(edges) - above.sum(-1)).to(torch.int32 if is_int32 else torch.int64)


@rewrite("amax")
def _largest(x: Tensor, axes: Any, keepdim: bool) -> Any:
    """Equal values share the gradient."""
    if not (x.is_floating_point() and axes):
        return NotImplemented
    largest = (x + 0).detach()
    for axis in axes:
        largest = largest.max(axis, keepdim=True)[0]
    wins = (x == largest) | x.isnan()
    return torch.where(wins, x, 0).sum(axes, keepdim) / wins.sum(axes, keepdim)


@rewrite("log1p")
def _log_one_plus(x: Tensor) -> Tensor:
    rounded = x + 1
    return rounded.log() + torch.where(x.abs() < 0.5, (x - (rounded - 1)) / rounded, 0).detach()


def _extreme(x: Tensor, z: Tensor, sign: int) -> Any:
    if not (x.is_floating_point() and z.is_floating_point()):
        return NotImplemented
    return torch.where(x * sign > z * sign, x, torch.where(x * sign < z * sign, z, x / 2 + z / 2))


def _logical(function: Any) -> Any:
    return lambda *given: (
        function(*given) if all(getattr(t, "dtype", None) is torch.bool for t in given) else NotImplemented
    )


REWRITES.update(
    maximum=lambda x, z: _extreme(x, z, 1),
    minimum=lambda x, z: _extreme(x, z, -1),
    celu=lambda x, alpha: functional.elu(x / alpha) * alpha if alpha > 0 else NotImplemented,
    neg=lambda x: x * -1,
    rsqrt=lambda x: x.sqrt().reciprocal(),
    std=lambda x, *rest: NotImplemented if (variance := _variance(x, *rest)) is NotImplemented else _root(variance),
    addcmul=lambda x, one, other, value: x.add(one * other, alpha=value),
    lerp=lambda start, end, weight: start + weight * (end - start),
    clamp_min=lambda x, low: x.clamp(low, None),
    clamp_max=lambda x, high: x.clamp(None, high),
    masked_fill=lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
    glu=lambda x, axis: x.chunk(2, axis)[0] * x.chunk(2, axis)[1].sigmoid(),
    _prelu_kernel=lambda x, weight: torch.where(x > 0, x, weight * x),
    log_sigmoid=lambda x: -functional.softplus(-x),
    hardsigmoid=lambda x: functional.hardtanh(x + 3, 0, 6) / 6,
    hardswish=lambda x: x * functional.hardtanh(x + 3, 0, 6) / 6,
    ne=lambda x, z: torch.where(x == z, False, True),
    isnan=lambda x: x != x,
    logical_not=lambda x: x == 0,
    bitwise_not=_logical(lambda x: x == 0),
    **dict.fromkeys(("bitwise_and", "logical_and"), _logical(lambda x, z: torch.where(x, z, False))),
    **dict.fromkeys(("bitwise_or", "logical_or"), _logical(lambda x, z: torch.where(x, True, z))),
)
