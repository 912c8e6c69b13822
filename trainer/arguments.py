"""Checks values against constructor signatures, which are the only schema that there is."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar

import pydantic

from trainer.errors import UsageError

Count = Annotated[int, pydantic.Field(ge=1)]
Natural = Annotated[int, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]

_P = ParamSpec("_P")
_R = TypeVar("_R")


@functools.lru_cache(maxsize=512)
def annotations(maker: Callable[..., Any]) -> dict[str, Any]:
    """The types of a class's or function's arguments, where they can be worked out."""
    function = maker.__init__ if isinstance(maker, type) else maker  # type: ignore[misc]
    try:
        return typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError, AttributeError):  # names imported only for type checkers
        return {}


@functools.lru_cache(maxsize=512)
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any] | None:
    try:
        return pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(arbitrary_types_allowed=True))
    except pydantic.PydanticUserError:  # a dataclass or a model, which has its own config
        return None


def conformed(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or an error that names it."""
    adapter = _adapter(kind)
    try:
        result = adapter.validate_python(value) if adapter else value
    except pydantic.ValidationError as error:
        wants = dict.fromkeys(e["msg"].removeprefix("Input should be ") for e in error.errors())
        raise UsageError(f"{name} = {value!r:.80} should be {' or '.join(wants)}") from None
    if isinstance(value, bool) and not isinstance(result, bool):
        raise UsageError(f"{name} = {value!r} should be a number")
    return result


def checked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Gives calls from Python the checks that a config's values get."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        bound, kinds = signature.bind(*args, **kwargs), annotations(function)
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if name in kinds and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                bound.arguments[name] = conformed(name, value, kinds[name])
        return function(*bound.args, **bound.kwargs)

    return call
