"""The table of rules, by the name of torch's operation. One rule serves all its overloads, and its form in place."""

from collections.abc import Callable
from typing import Any, TypeVar

from trainer.native.graph import Node, Scalar, View
from trainer.native.planning.builder import Builder
from trainer.native.planning.expressions import Operand

RULES: dict[str, Callable[..., None]] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def rule(*names: str) -> Callable[[_Function], _Function]:
    """Registers `function(builder, node, *args, **kwargs)`, which has the arguments of torch's operation.

    It raises `NoRuleError` for a case that it does not cover, before it has changed any of its operands.
    """

    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def elementwise(*names: str) -> Callable[[_Function], _Function]:
    """Registers a function that gets a `Value` for each tensor among the arguments, and returns the result's."""

    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(names, as_rule(function)))
        return function

    return register


def as_rule(function: Callable[..., Operand]) -> Callable[..., None]:
    def apply(builder: Builder, node: Node, *args: Any, **kwargs: Any) -> None:
        def loaded(argument: Any) -> Any:
            return builder.load(argument) if isinstance(argument, View | Scalar) else argument

        value = function(*map(loaded, args), **{name: loaded(each) for name, each in kwargs.items()})
        builder.store(target_of(builder, node, *args), value)

    return apply


def target_of(builder: Builder, node: Node, *operands: Any) -> View:
    """Returns where an operation's one result goes: its first operand if it works in place, or else a new buffer."""
    target: View = operands[0] if node.mutated else builder.place(node.outputs[0], like=operands)
    return target
