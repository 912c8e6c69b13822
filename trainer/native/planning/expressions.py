"""Element-wise expressions, in which the rules say what an operation computes. Operands broadcast as in torch."""

from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import torch

from trainer.native.graph import View

Kind: TypeAlias = Literal["bool", "int", "float"]
Operand: TypeAlias = "Value | float"

KINDS: dict[torch.dtype, Kind] = {
    torch.float32: "float",
    torch.bfloat16: "float",
    torch.bool: "bool",
    torch.int64: "int",
}
LARGEST_EXACT = 2**24  # A float32 holds every whole number up to this.


class NoRuleError(Exception):
    """The rule does not cover this case, so torch runs the operation."""


def require(condition: object) -> None:
    if not condition:
        raise NoRuleError


class Value:
    """An expression. `op` names a step of a fused loop (csrc/operators/opcodes.h), and a leaf has a `source`."""

    __slots__ = ("kind", "op", "operands", "source")

    def __init__(self, op: str, kind: Kind, operands: tuple["Value", ...] = (), source: Any = None) -> None:
        self.op = op
        self.kind = kind
        self.operands = operands
        self.source = source

    def loads(self) -> Iterator[View]:
        """Yields the views that it reads."""
        if self.op == "load":
            yield self.source
        for operand in self.operands:
            yield from operand.loads()

    def to(self, kind: Kind) -> "Value":
        if kind == self.kind:
            return self
        if self.op in ("number", "integer"):
            return constant({"bool": bool, "int": int, "float": float}[kind](self.source))
        if kind == "bool":
            return self.ne(0)
        if kind == "int":
            return Value("to_int", kind, (self,))
        return (
            Value("to_float", kind, (self,)) if self.kind == "int" else Value(self.op, kind, self.operands, self.source)
        )

    def apply(self, op: str) -> "Value":
        """Returns a function of one float, such as "exp"."""
        return Value(op, "float", (self.to("float"),))

    def __add__(self, other: Operand) -> "Value":
        return binary("add", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return binary("subtract", self, other)

    def __rsub__(self, other: float) -> "Value":
        return binary("subtract", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self if not isinstance(other, Value) and other == 1 else binary("multiply", self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return binary("divide", self.to("float"), other)

    def __rtruediv__(self, other: float) -> "Value":
        return binary("divide", other, self.to("float"))

    def __neg__(self) -> "Value":
        return 0 - self if self.kind == "int" else self.apply("negate")

    def __lt__(self, other: Operand) -> "Value":
        return _compare("less", self, other)

    def __le__(self, other: Operand) -> "Value":
        return _compare("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Value":
        return _compare("less", other, self)

    def __ge__(self, other: Operand) -> "Value":
        return _compare("less_equal", other, self)

    def eq(self, other: Operand) -> "Value":
        return _compare("equal", self, other)

    def ne(self, other: Operand) -> "Value":
        return _compare("not_equal", self, other)

    def __and__(self, other: "Value") -> "Value":
        return Value("multiply", "bool", (self.to("bool"), other.to("bool")))

    def __or__(self, other: "Value") -> "Value":
        return Value("maximum", "bool", (self.to("bool"), other.to("bool")))

    def __invert__(self) -> "Value":
        return self.eq(0)

    __radd__ = __add__
    __rmul__ = __mul__


def constant(number: Operand) -> Value:
    if isinstance(number, Value):
        return number
    require(isinstance(number, int | float))
    if isinstance(number, bool):
        return Value("number", "bool", source=float(number))
    if isinstance(number, int):
        require(abs(number) < 2**63)
        return Value("integer", "int", source=number)
    return Value("number", "float", source=number)


def positions(shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> Value:
    """Returns, as a float, the place that each element would have in a view with these strides."""
    require(offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) <= LARGEST_EXACT)
    return Value("position", "float", source=View(-1, torch.float32, offset, shape, strides))


def _promoted(first: Operand, second: Operand) -> tuple[Kind, tuple[Value, Value]]:
    a = constant(first)
    b = constant(second)
    kinds = (a.kind, b.kind)
    kind: Kind = "float" if "float" in kinds else "int" if "int" in kinds else "bool"
    return kind, (a.to(kind), b.to(kind))


def binary(op: str, first: Operand, second: Operand) -> Value:
    kind, operands = _promoted(first, second)
    return Value(f"int_{op}", kind, operands) if kind == "int" else Value(op, "float", operands)


def _compare(op: str, first: Operand, second: Operand) -> Value:
    if isinstance(first, Value) and first.kind == "bool" and second in (0, 1):
        second = float(second)
    kind, operands = _promoted(first, second)
    return Value(f"int_{op}" if kind == "int" else op, "bool", operands)


def maximum(first: Operand, second: Operand) -> Value:
    return binary("maximum", first, second)


def minimum(first: Operand, second: Operand) -> Value:
    return binary("minimum", first, second)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    kind, operands = _promoted(chosen, otherwise)
    return Value("int_where" if kind == "int" else "where", kind, (condition.to("bool"), *operands))


def as_dtype(value: Operand, dtype: torch.dtype) -> Value:
    """Returns the value as a tensor of that type would hold it."""
    require(dtype in KINDS)
    value = constant(value).to(KINDS[dtype])
    is_rounded = value.op == "load" and value.source.dtype is torch.bfloat16
    return value.apply("round_to_bfloat16") if dtype is torch.bfloat16 and not is_rounded else value
