"""Names: their other spellings, suggestions for wrong ones, and those that are stored."""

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


def respelt(name: str) -> str:
    """Our spelling of `name`, which is `name` itself for most."""
    return _SPELLINGS.get(name, name)


def as_spelt_in(name: str, known: Container[str]) -> str:
    return name if name in known or respelt(name) not in known else respelt(name)


def squashed(name: str) -> str:
    """A form in which `BatchNorm2d`, `batch_norm2d` and `Batch Norm 2D` are equal."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


def snake_case(name: str) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    return re.sub(r"\W+", "_", words).strip("_").lower()


def suggestion(name: str, known: Iterable[str], prefix: str = "", suffix: str = "") -> str:
    """The end of a sentence about an unknown `name`: the nearest known ones, else the first few."""
    by_lower = {other.lower(): other for other in known}
    near = difflib.get_close_matches(name.lower()[:100], by_lower, n=3)
    if near:
        return "did you mean " + " or ".join(prefix + by_lower[n] + suffix for n in near) + "?"
    if not by_lower:
        return f"there is nothing under {prefix[:-1]} yet" if prefix else "there are none"
    return "choose from " + listed([prefix + other for other in by_lower.values()], 16)


def listed(items: Iterable[object], most: int = 8) -> str:
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise UsageError(f"{name!r} cannot name {what}; use letters, digits, _ and -")
    return name


def state_id(thing: object) -> str:
    """What stored state calls the class of `thing`: the `state_id` that it declares, else its name.

    Every class of ours that stored state mentions declares one, so that it can be renamed.
    """
    return vars(type(thing)).get("state_id") or type(thing).__name__
