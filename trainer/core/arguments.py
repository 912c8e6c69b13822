"""Validates arguments against the annotations of a signature, which is the only config schema."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar, overload

import pydantic

from trainer.core.errors import UsageError
from trainer.core.names import suggestion

MAX_SIZE = 10**10  # The upper limit on any size that is allocated or batched.
Count = Annotated[int, pydantic.Field(ge=1, le=MAX_SIZE)]
ProcessCount = Annotated[int, pydantic.Field(ge=0, le=1024)]
Natural = Annotated[int, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Proportion = Annotated[float, pydantic.Field(ge=0, le=1)]

_P = ParamSpec("_P")
_R = TypeVar("_R")


@functools.lru_cache(maxsize=512)
def type_hints_of(factory: Callable[..., Any]) -> dict[str, Any]:
    """Returns the type hints of a function or of a class's constructor, or nothing if they cannot be evaluated."""
    function = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    try:
        return typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError, AttributeError):  # Some names are imported only for type checkers.
        return {}


@functools.lru_cache(maxsize=512)
def _type_adapter(annotation: Any) -> pydantic.TypeAdapter[Any] | None:
    try:
        return pydantic.TypeAdapter(annotation, config=pydantic.ConfigDict(arbitrary_types_allowed=True))
    except pydantic.PydanticUserError:  # A dataclass or a pydantic model has its own config.
        return None


def validated(name: str, value: Any, annotation: Any) -> Any:
    """Returns `value` as pydantic converts it to `annotation`, or raises a `UsageError` that names the argument."""
    adapter = _type_adapter(annotation)
    try:
        result = adapter.validate_python(value) if adapter else value
    except pydantic.ValidationError as error:
        expected = dict.fromkeys(detail["msg"].removeprefix("Input should be ") for detail in error.errors())
        raise UsageError(f"{name} = {value!r:.80} should be {' or '.join(expected)}") from None
    # pydantic accepts True as 1, except in strict mode, which also refuses a list for a tuple.
    if isinstance(value, bool) and not isinstance(result, bool):
        raise UsageError(f"{name} = {value!r} should be a number")
    return result


@overload
def checked(function: Callable[_P, _R]) -> Callable[_P, _R]: ...
@overload
def checked(*, passes_to: Callable[..., Any]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]: ...
def checked(function: Any = None, *, passes_to: Any = None) -> Any:
    """Decorates a function so that its arguments are validated against their annotations, as config values are.

    With `passes_to`, its `**keywords` must be keyword-only arguments of that other function.
    """
    if function is None:
        return functools.partial(checked, passes_to=passes_to)
    signature = inspect.signature(function)

    # `pydantic.validate_call` accepts True as a number, and its errors give only the index of a positional argument.
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        hints = type_hints_of(function)
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                if passes_to:
                    bound.arguments[name] = _validated_keywords(passes_to, value)
            elif name in hints and parameter.kind is not parameter.VAR_POSITIONAL:
                bound.arguments[name] = validated(name, value, hints[name])
        return function(*bound.args, **bound.kwargs)

    return wrapper


def _validated_keywords(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """Validates `keywords` against the keyword-only arguments of `function`."""
    parameters = inspect.signature(function).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    for key in keywords:
        if key not in known:
            raise UsageError(f"unknown key {key!r}; {suggestion(key, known)}")
    hints = type_hints_of(function)
    return {key: validated(key, value, hints.get(key, Any)) for key, value in keywords.items()}
