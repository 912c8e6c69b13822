"""Normalizes and validates names, suggests corrections, and formats lists and counts for messages."""

import difflib
import re
import unicodedata
from collections.abc import Container, Iterable

from trainer.core.errors import UsageError

_SPELLINGS = {
    "optimiser": "optimizer",
    "optimisers": "optimizers",
    "normalize": "normalise",
    "standardize": "standardise",
    "initializers": "initialisers",
    "maximize": "maximise",
    "maximization": "maximisation",
    "weights": "weight",
    "biases": "bias",
}


def canonical_spelling(name: str) -> str:
    """Returns the spelling that this package uses, such as "optimizer" for "optimiser". Most names are unchanged."""
    return _SPELLINGS.get(name, name)


def match_spelling(name: str, known: Container[str]) -> str:
    """Returns the other spelling of `name` if only that one is in `known`, or else `name` itself."""
    if name not in known and canonical_spelling(name) in known:
        return canonical_spelling(name)
    return name


def normalize_name(name: str) -> str:
    """Returns `name` without case or separators, so `BatchNorm2d`, `batch_norm2d` and `Batch Norm 2D` are equal."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def snake_case(name: str) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    return re.sub(r"\W+", "_", words).strip("_").lower()


def suggestion(name: str, known: Iterable[str], prefix: str = "", suffix: str = "") -> str:
    """Returns the end of a message about an unknown `name`: the closest known names, or else the first few."""
    by_lower = {other.lower(): other for other in known}
    near = difflib.get_close_matches(name.lower()[:100], by_lower, n=3)
    if near:
        return "did you mean " + " or ".join(prefix + by_lower[match] + suffix for match in near) + "?"
    if not by_lower:
        return f"there is nothing under {prefix[:-1]} yet" if prefix else "there are none"
    return "choose from " + listed([prefix + other for other in by_lower.values()], 16)


def listed(items: Iterable[object], most: int = 8) -> str:
    """Joins the first `most` items with commas, and counts the rest, as in "a, b and 3 more"."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, as in "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def check_name(name: object, what: str) -> str:
    """Returns `name` if it can be one part of a registry key, and raises otherwise. `what` says what it names."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise UsageError(f"{name!r} cannot name {what}; use letters, digits, _ and -")
    return name


def state_id(thing: object) -> str:
    """Returns the name under which an object's class is stored: its own `state_id`, or else the class's name.

    Every class of ours that stored state mentions declares a `state_id`, so that it can be renamed.
    """
    return vars(type(thing)).get("state_id") or type(thing).__name__
