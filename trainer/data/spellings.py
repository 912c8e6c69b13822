"""Decides which spellings in a column of text stand for the same category."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

_ANSWERS = frozenset({"yes", "no", "true", "false"})  # which mean the same in any letter case


def tidied(text: str) -> str:
    """Returns the same for texts that differ in spacing, a final full stop or how accents are encoded."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).removesuffix(".")


def caseless(text: str) -> str:
    """Returns the same for texts that also differ in letter case."""
    return tidied(text).casefold()


def as_number(text: str) -> str | None:
    """Returns the same for `020`, `20` and `20.0`, which is what a data frame may have made of a code."""
    found = re.fullmatch(r"(?:[+]|(-))?0*(\d+)(?:[.]0*|([.]\d*?)0*)?", text)
    return found and "".join(part or "" for part in found.groups())


def _by_caseless(values: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for value in values:
        groups.setdefault(caseless(value), []).append(value)
    return groups


def clean_spellings(rows: Mapping[str, int], keeps_case: bool) -> dict[str, str]:
    """Maps each spelling in a training column to the one that it is read as. `rows` counts them, commonest first.

    With `keeps_case`, spellings that differ in letter case stay apart if each is common, as the genotypes `AA` and `Aa`
    are. A common one has more rows than the square root of them all: a share that falls as the evidence grows.
    """
    clean: dict[str, str] = {}
    for key, group in _by_caseless(rows).items():
        forms: dict[str, list[str]] = {}
        for value in group if len(group) > 1 and keeps_case and key not in _ANSWERS else ():
            forms.setdefault(tidied(value), []).append(value)
        counts = [sum(rows[value] for value in form) for form in forms.values()]
        are_apart = sum(count > 2 and count**2 > sum(counts) for count in counts) > 1
        for same in forms.values() if are_apart else [group]:
            clean |= dict.fromkeys(same, same[0])
    return clean


def known_spellings(values: Iterable[str], known: Sequence[str], keeps_case: bool) -> dict[str, str]:
    """Maps each spelling in a later table to the `known` one that it stands for, or else to a new one.

    With `keeps_case`, a spelling that could be either of two known ones is neither.
    """
    groups, new = _by_caseless(filter(None, known)), dict[str, str]()
    found: dict[str, str] = {}
    for value in values:
        alike = groups.get(key := caseless(value), [])
        if keeps_case and len(set(map(tidied, alike))) > 1:
            alike = [each for each in alike if tidied(each) == tidied(value)]
        found[value] = alike[0] if alike else new.setdefault(key, value)
    return found


def with_lookalikes(values: Sequence[str], used: Collection[int]) -> list[int]:
    """Returns the positions `used`, and those of values that would be mistaken for one of them if they were unknown."""
    if len(used) == len(values):
        return list(range(len(values)))
    keys = [as_number(value) or caseless(value) for value in values]
    taken = {keys[position] for position in used}
    return [position for position, key in enumerate(keys) if values[position] and key in taken]
