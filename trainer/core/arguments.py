"""Checks values against constructor signatures, which are the only schema that there is."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar, overload

import pydantic

from trainer.core.errors import UsageError
from trainer.core.names import suggestion

MOST = 10**10  # of anything that is allocated or batched
Count = Annotated[int, pydantic.Field(ge=1, le=MOST)]
Processes = Annotated[int, pydantic.Field(ge=0, le=1024)]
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


def validated(name: str, value: Any, kind: Any) -> Any:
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


@overload
def checked(function: Callable[_P, _R]) -> Callable[_P, _R]: ...
@overload
def checked(*, passes_to: Callable[..., Any]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...
def checked(function: Any = None, *, passes_to: Any = None) -> Any:
    """A decorator that checks a call's arguments against their annotations, as a config's values are.

    With `passes_to`, `**keywords` must be keyword arguments of that other function.
    """
    if function is None:
        return functools.partial(checked, passes_to=passes_to)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound, kinds = signature.bind(*args, **kwargs), annotations(function)
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                bound.arguments[name] = _keywords_of(passes_to, value) if passes_to else value
            elif name in kinds and parameter.kind is not parameter.VAR_POSITIONAL:
                bound.arguments[name] = validated(name, value, kinds[name])
        return function(*bound.args, **bound.kwargs)

    return call


def _keywords_of(function: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    known = [p.name for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY]
    if unknown := [key for key in given if key not in known]:
        raise UsageError(f"unknown key {unknown[0]!r}; {suggestion(unknown[0], known)}")
    return {key: validated(key, value, annotations(function).get(key, Any)) for key, value in given.items()}
