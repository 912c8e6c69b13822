"""Registry paths that tell a type checker what they lead to."""

from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")


class Key(Generic[T]):
    """The static type of a path whose value is a `T`. It has no instances, since `typed_key` returns the string itself.

    It does not subclass `str`, or a write of the wrong type would pass as a write to an untyped path.
    """


def typed_key(path: str) -> Key[Any]:
    """Returns `path` unchanged, for a constant that is annotated as `Key[T]`. So a typed look-up costs nothing more."""
    return cast(Key[Any], path)
