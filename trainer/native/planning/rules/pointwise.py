"""Rules for arithmetic, comparisons and activations, and for the operations that torch's backward pass has for them."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from trainer.native.graph import DROPOUT_MASK, Node, Scalar, View
from trainer.native.planning.builder import Builder
from trainer.native.planning.expressions import (
    LARGEST_EXACT,
    Operand,
    Value,
    binary,
    constant,
    maximum,
    minimum,
    require,
    where,
)
from trainer.native.planning.rules.table import as_rule, elementwise, rule

_MOST_JOINED_SLICES = 8  # Each partial sum is planned in full, before it turns out not to be needed.
_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _function_of_one(op: str) -> Callable[[Value], Value]:
    return lambda x: x.apply(op)


for _name in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos"):
    elementwise(_name)(_function_of_one(_name))

elementwise("mul")(operator.mul)
elementwise("neg")(operator.neg)
elementwise("maximum")(maximum)
elementwise("minimum")(minimum)
elementwise("where")(where)
elementwise("clamp_min")(maximum)
elementwise("clamp_max")(minimum)
elementwise("relu")(lambda x: maximum(x, 0))
elementwise("reciprocal")(lambda x: 1.0 / x)
elementwise("rsqrt")(lambda x: 1.0 / x.apply("sqrt"))
elementwise("log2")(lambda x: x.apply("log") * (1 / math.log(2)))
elementwise("log10")(lambda x: x.apply("log") * (1 / math.log(10)))
elementwise("abs")(lambda x: maximum(x, -x) if x.kind == "int" else x.apply("abs"))
elementwise("sgn", "sign")(lambda x: (x > 0).to("float") - (x < 0))
elementwise("floor")(lambda x: x if x.kind == "int" else x.apply("floor"))
elementwise("ceil")(lambda x: x if x.kind == "int" else -(-x).apply("floor"))
elementwise("isnan")(lambda x: x.ne(x))
elementwise("logical_and")(operator.and_)
elementwise("logical_or")(operator.or_)
elementwise("logical_not")(operator.invert)
elementwise("masked_fill")(lambda x, mask, value: where(mask, constant(value).to(x.kind), x))
elementwise("sub")(lambda x, y, alpha=1: x - y * alpha)
elementwise("rsub")(lambda x, y, alpha=1: y - x * alpha)
elementwise("addcmul")(lambda x, y, z, value=1: x + y * value * z)
elementwise("addcdiv")(lambda x, y, z, value=1: x + y * value / z)
elementwise("sigmoid_backward")(lambda gradient, y: gradient * (1 - y) * y)
elementwise("tanh_backward")(lambda gradient, y: gradient * (1 - y * y))
elementwise("threshold")(lambda x, threshold, value: where(x <= threshold, value, x))
elementwise("silu")(lambda x: x * x.apply("sigmoid"))
elementwise("leaky_relu")(lambda x, slope=0.01: where(x > 0, x, x * slope))
elementwise("leaky_relu_backward")(lambda gradient, x, slope, _: where(x > 0, gradient, gradient * slope))
elementwise("_prelu_kernel")(lambda x, slope: where(x > 0, x, x * slope))
elementwise("hardtanh_backward")(lambda gradient, x, low, high: where((x <= low) | (x >= high), 0.0, gradient))
elementwise("hardsigmoid_backward")(lambda gradient, x: where((x > -3) & (x < 3), gradient * (1 / 6), 0.0))
elementwise("hardswish_backward")(lambda g, x: where(x <= -3, 0.0, where(x < 3, g * (x / 3 + 0.5), g)))


def _comparison(compare: Callable[[Value, Operand], Value]) -> Callable[..., None]:
    def apply(builder: Builder, node: Node, x: View, y: Any) -> None:
        require(x.dtype is not torch.bfloat16 and getattr(y, "dtype", None) is not torch.bfloat16)  # Torch rounds both.
        as_rule(compare)(builder, node, x, y)

    return apply


for _name in ("lt", "le", "gt", "ge"):
    rule(_name)(_comparison(getattr(operator, _name)))
rule("eq")(_comparison(Value.eq))
rule("ne")(_comparison(Value.ne))


def _of_truth_values(combine: Callable[..., Value]) -> Callable[..., Value]:
    def apply(*operands: Operand) -> Value:
        values = [constant(each) for each in operands]
        require(all(each.kind == "bool" for each in values))
        return combine(*values)

    return apply


elementwise("bitwise_and")(_of_truth_values(operator.and_))
elementwise("bitwise_or")(_of_truth_values(operator.or_))
elementwise("bitwise_not")(_of_truth_values(operator.invert))


@rule("add")
def add(builder: Builder, node: Node, x: Any, y: Any, alpha: float = 1) -> None:
    """Autograd adds up the gradients of slices, each padded with zeros. Those only need to be put side by side."""
    first, second = (builder.slices_of(each) if type(each) is View else None for each in (x, y))
    if first and second and alpha == 1 and not node.mutated and x[1:4] == y[1:4] and first[0].axis == second[0].axis:
        places = [place for piece in (*first, *second) for place in piece.places]
        if len(set(places)) == len(places) and len(first) + len(second) <= _MOST_JOINED_SLICES:
            return builder.store_slices(builder.place(node.outputs[0], like=[x]), [*first, *second])
    return as_rule(lambda a, b: a + b * alpha)(builder, node, x, y)


@rule("div")
def divide(builder: Builder, node: Node, x: View, y: Any, rounding_mode: str | None = None) -> None:
    require(rounding_mode is None)
    formula = builder.formula_of(x) if node.mutated and isinstance(y, Scalar) else None
    if formula:  # This is how dropout scales its mask.
        builder.store_formula(x, lambda view: formula(view) * (1.0 / builder.load(y)))
    else:
        as_rule(lambda a, b: constant(a) / b)(builder, node, x, y)


@rule(DROPOUT_MASK)
def dropout_mask(builder: Builder, node: Node, mask: View, chance: float, layer: int, width: int) -> None:
    """Each element is a hash of its place, so the backward pass computes the mask again and no memory holds it."""

    def is_kept(view: View) -> Value:
        draws = Value("random", "float", source=(view._replace(buffer=-1), (layer, width)))
        return draws >= round((1 - chance) * LARGEST_EXACT) / LARGEST_EXACT

    builder.store_formula(mask, is_kept)


@elementwise("clamp")
def clamp(x: Value, low: "Operand | None" = None, high: "Operand | None" = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


elementwise("hardtanh")(lambda x, low=-1, high=1: clamp(x, low, high))
elementwise("hardsigmoid")(lambda x: clamp(x + 3, 0, 6) / 6)
elementwise("hardswish")(lambda x: x * clamp(x + 3, 0, 6) / 6)


@elementwise("round")
def round_to_even(x: Value, decimals: int = 0) -> Value:
    require(decimals == 0 and x.kind == "float")
    return x.apply("round")


@elementwise("remainder")
def remainder(x: Operand, y: Operand) -> Value:
    result = binary("remainder", x, y)
    require(result.kind == "float" or (isinstance(y, int) and y > 0))
    return result


@elementwise("floor_divide")
def floor_divide(x: Operand, y: Operand) -> Value:
    require(constant(x).kind == "int" and isinstance(y, int) and y > 0)
    return binary("floor_divide", x, y)


@elementwise("pow")
def power(x: Operand, exponent: Operand) -> Operand:
    require(isinstance(x, Value) and isinstance(exponent, int | float))
    assert isinstance(x, Value) and not isinstance(exponent, Value)
    require(x.kind == "float" and abs(exponent) in (0, 0.5, 1, 2, 3, 4))
    if exponent == 0:
        return 1.0
    square = x * x
    result = {0.5: x.apply("sqrt"), 1: x, 2: square, 3: square * x, 4: square * square}[abs(exponent)]
    return result if exponent > 0 else 1.0 / result


@elementwise("lerp")
def lerp(start: Value, end: Value, weight: Operand) -> Value:
    weight = constant(weight).to("float")
    return where(weight.apply("abs") < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


@elementwise("xlogy")
def xlogy(x: Operand, y: Operand) -> Value:
    x = constant(x)
    y = constant(y)
    return where(x.eq(0) & y.eq(y), 0.0, x * y.apply("log"))


@elementwise("threshold_backward")
def threshold_backward(gradient: Value, x: Value, threshold: float) -> Value:
    return binary("gate", gradient, x) if threshold == 0 else where(x <= threshold, 0.0, gradient)


@elementwise("silu_backward")
def silu_backward(gradient: Value, x: Value) -> Value:
    share = x.apply("sigmoid")
    return gradient * share * (1 + x * (1 - share))


@elementwise("softplus")
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return where(x * beta > threshold, x, (x * beta).apply("exp").apply("log1p") * (1 / beta))


elementwise("mish")(lambda x: x * softplus(x).apply("tanh"))


@elementwise("softplus_backward")
def softplus_backward(gradient: Value, x: Value, beta: float, threshold: float) -> Value:
    return where(x * beta > threshold, gradient, gradient * (x * beta).apply("sigmoid"))


@elementwise("mish_backward")
def mish_backward(gradient: Value, x: Value) -> Value:
    gate = softplus(x).apply("tanh")
    return gradient * (gate + x * x.apply("sigmoid") * (1 - gate * gate))


@elementwise("elu")
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x > 0, x * scale, (x * input_scale).apply("expm1") * (alpha * scale))


@elementwise("elu_backward")
def elu_backward(gradient: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value) -> Value:
    below = x + alpha * scale if is_result else (x * input_scale).apply("exp") * (alpha * scale)
    return where(x <= 0, gradient * input_scale * below, gradient * scale)


def _gelu_gate(x: Value) -> Value:
    """Returns (1 + tanh(u)) / 2, which is sigmoid(2 u), for the u of the approximate GELU."""
    return (x * (x * x * (2 * _GELU_SCALE * _GELU_CUBIC) + 2 * _GELU_SCALE)).apply("sigmoid")


@elementwise("gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    return x * (_gelu_gate(x) if approximate == "tanh" else x.apply("normal_cdf"))


@elementwise("gelu_backward")
def gelu_backward(gradient: Value, x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        gate = _gelu_gate(x)
        slope = x * x * (6 * _GELU_SCALE * _GELU_CUBIC) + 2 * _GELU_SCALE
        return gradient * (gate * (1 - gate) * x * slope + gate)
    return gradient * ((x * x * -0.5).apply("exp") * (x * (1 / math.sqrt(2 * math.pi))) + x.apply("normal_cdf"))
