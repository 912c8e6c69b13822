"""What this package does differently for a run or a model that was begun in an older storage format.

A run keeps the rules for reading data that it began with. Otherwise its data would change, and it could not resume.
"""

from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Rules:
    """The rules for reading and splitting data that format 3 added."""

    categories_keep_case: bool = True  # If not, letter case never tells two categories apart.
    reads_compact_dates: bool = True  # If not, 20240131 is a number.
    sees_seasons_early: bool = True  # If not, dates have a season only if they span a year, and not two thirds of one.
    converts_time_zones: bool = True  # If not, times with and without a zone are mixed as they are.
    keeps_long_numbers: bool = True  # If not, all numbers are rounded to float32 as they are read.
    refuses_doubtful_cells: bool = True  # If not, a word that may stand for a gap becomes a category or a label.
    refuses_new_units: bool = True  # If not, `5 kg` is 5 in a later table although training had bare numbers.
    skips_units_row: bool = True  # If not, a row of units is data.
    refuses_totals: bool = True  # If not, a last row of totals is data.
    reads_hidden_cells: bool = True  # If not, a workbook's errors, uncomputed formulas and merged cells are gaps.
    keeps_copies_together: bool = True  # If not, a split takes no notice of copies of a row.
    keeps_bit_depth: bool = True  # If not, images are cut to 8 bits.
    scales_channels: bool = True  # If not, a scaler's features in a folder of pictures are the columns of pixels.
    drafts_jpegs: bool = True  # If not, a JPEG is decoded at its full size.
    refuses_unsupported_images: bool = True  # If not, they are left out with a warning.
    finds_unnamed_images: bool = True  # If not, only a file's suffix says whether it is a picture.


_CURRENT_RULES = Rules()
_RULES_BEFORE_FORMAT_3 = Rules(**{rule.name: False for rule in fields(Rules)})


def rules_for(first_format: int) -> Rules:
    """Returns the rules of a run that was begun in the given format."""
    return _CURRENT_RULES if first_format >= 3 else _RULES_BEFORE_FORMAT_3


def upgrade_schema_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored `Schema` with the keys that formats 1 and 2 lacked."""
    return {"is_typed": False, "first_format": 2, "long": ()} | state


def upgrade_pipeline_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored `Pipeline` with the keys that formats 1 and 2 lacked."""
    return {"first_format": 2, "long": ()} | state
