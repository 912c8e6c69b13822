"""Decides which spellings in a column of text stand for the same category."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

_ANSWERS = frozenset({"yes", "no", "true", "false"})  # which mean the same in any letter case
NUMBER_OF_TRUTH = {"true": "1", "false": "0"}


def normalize_spelling(text: str) -> str:
    """Returns a form that texts share if they differ only in spacing, a final full stop or encoded accents."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).removesuffix(".")


def _caseless(text: str) -> str:
    """Returns a form that texts share if they also differ in letter case."""
    return normalize_spelling(text).casefold()


def canonical_number(text: str) -> str | None:
    """Returns a form that `020`, `20` and `20.0` share, or None for a text that is no number.

    A data frame may have made any of them of a code.
    """
    found = re.fullmatch(r"(?:[+]|(-))?0*(\d+)(?:[.]0*|([.]\d*?)0*)?", text)
    return found and "".join(part or "" for part in found.groups())


def _loosest_form(text: str) -> str:
    """Returns the number that a text stands for, or else its caseless form."""
    return canonical_number(text) or NUMBER_OF_TRUTH.get(form := _caseless(text), form)


def spelling_keys(text: str) -> set[str]:
    """Returns the forms by which a text may be taken for another."""
    return {_caseless(text), _loosest_form(text)}


def _group_by_caseless(values: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for value in values:
        groups.setdefault(_caseless(value), []).append(value)
    return groups


def clean_spellings(rows: Mapping[str, int], keeps_case: bool) -> dict[str, str]:
    """Maps each spelling in a training column to the one that it is read as. `rows` counts them, commonest first.

    With `keeps_case`, spellings that differ in letter case stay apart if each is common, as the genotypes `AA` and `Aa`
    are. A common one has more rows than the square root of them all: a share that falls as the evidence grows.
    In a code of one or two letters, case is so often meant that three rows are enough.
    """
    clean: dict[str, str] = {}
    for key, group in _group_by_caseless(rows).items():
        forms: dict[str, list[str]] = {}
        if len(group) > 1 and keeps_case and key not in _ANSWERS:
            for value in group:
                forms.setdefault(normalize_spelling(value), []).append(value)
        counts = [sum(rows[value] for value in form) for form in forms.values()]
        has_common_variants = sum(count > 2 and (len(key) <= 2 or count**2 > sum(counts)) for count in counts) > 1
        for same in forms.values() if has_common_variants else [group]:
            clean |= dict.fromkeys(same, same[0])
    return clean


def known_spellings(values: Iterable[str], known: Sequence[str], keeps_case: bool) -> dict[str, str]:
    """Maps each spelling in a later table to the `known` one that it stands for, or else to a new one.

    With `keeps_case`, a spelling that could be either of two known ones is neither.
    """
    groups = _group_by_caseless(filter(None, known))
    new: dict[str, str] = {}
    found: dict[str, str] = {}
    for value in values:
        key = _caseless(value)
        alike = groups.get(key, [])
        if keeps_case and len(set(map(normalize_spelling, alike))) > 1:
            alike = [each for each in alike if normalize_spelling(each) == normalize_spelling(value)]
        found[value] = alike[0] if alike else new.setdefault(key, value)
    return found


def with_lookalikes(values: Sequence[str], used: Collection[int]) -> list[int]:
    """Returns the positions `used`, and those of values that would be mistaken for one of them if they were unknown."""
    if len(used) == len(values):
        return list(range(len(values)))
    keys = list(map(_loosest_form, values))
    taken = {keys[position] for position in used}
    return [position for position, key in enumerate(keys) if values[position] and key in taken]
