"""Recognises a row of units, such as `kg, cm, °C`, directly under a table's header."""

import re
from collections.abc import Sequence

_GAPS = frozenset({"", "-", "--", "\u2013", "\u2014", "?", "na", "n/a", "nan", "null", "none"})
_UNIT_NAMES = (
    r"[kcmdnuhMG]?(?:g|m|l|s|w|wh|v|a|j|n|pa|hz|b|bar|mol|cal)|t|h|k|c|f|in|inch(?:es)?|ft|mi|miles|lbs?|oz|psi|rpm|bpm"
    r"|ppm|ppb|mph|kph|mmhg|deg(?:rees?)? ?[cf]?|secs?|seconds|mins?|minutes|hrs?|hours|days?|weeks|months|y|yrs?"
    r"|years?|usd|eur|gbp|chf|jpy|dollars|euros|percent|pcs|count|units?|sq ?(?:ft|m)|ha|acres"
    r"|met(?:er|re)s|grams|kilograms"
)
_UNIT = re.compile(rf"[(\[][^\d].*[)\]]|[^\d<>]*[%°µμ²³$€£¥‰Ω].*|(?:{_UNIT_NAMES})\^?[23]?(?:/[a-z]+\^?[23]?)*", re.I)
_VALUE = re.compile(r"[-+(\u2212\s]*(?:[A-Z]{0,3}[$€£¥₹]?\s*)?[-+]?[.,]?\d.*", re.S)  # a number, an amount or a date


def is_row_of_units(first: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """True if `first` has units wherever the rows `below` have numbers, and none of their categories.

    A record whose numbers are all missing is not such a row, since its texts are no units, or occur again.
    """
    units: list[str] = []
    for position, cell in enumerate(map(str.strip, first)):
        if cell.lower() in _GAPS:
            continue
        others = [row[position].strip() for row in below if position < len(row)]
        others = [each for each in others if each.lower() not in _GAPS]
        if cell in others or (_VALUE.fullmatch(cell) and not re.fullmatch(r"1/[A-Za-z]+", cell)):
            return False
        if 2 * sum(bool(_VALUE.fullmatch(each)) for each in others) > len(others):
            units.append(cell)
    recognised = sum(bool(_UNIT.fullmatch(each)) for each in units)
    return bool(units) and 3 * recognised >= len(units)
