"""Writes the config for a table."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from trainer.config.recipe import Job, line, recipe
from trainer.core.names import counted
from trainer.core.text import printable
from trainer.data import cells
from trainer.data.split_choice import Kind
from trainer.data.survey import Survey, Surveyor, Task
from trainer.data.table_files import TableFile
from trainer.data.tables import Table

_COMMENTS = {
    "categories": "codes, although they look like numbers",
    "missing": "among numbers and dates, these mean a gap",
    "missing_target": "rows without a target are left out",
    "positive": "the label that precision, recall and the threshold are about",
    "header": "the columns are named 1, 2 and so on",
}
_IMPORTANCE = """
# How much the model relies on each column, for the page of trainer watch.
[hooks.importance]
type = "importance"
repeats = 1
"""


def _lacks_header(file: TableFile) -> bool:
    """Its first row has numbers that are not simply the columns' positions."""
    is_numbered = all(name.isdecimal() for name in file.names) and len(set(file.names)) == len(file.names)
    is_counting = is_numbered and sorted(map(int, file.names))[-1] <= len(file.names)
    return hasattr(file, "delimiter") and not is_counting and bool(cells.look_like_numbers(pl.Series(file.names)).any())


def config_for(
    path: Path,
    folder: Path,
    targets: Sequence[str],
    ignore: Sequence[str],
    task: Task | None,
    split_by: tuple[Kind, str] | None,
    shuffled: bool,
    format: dict[str, Any],
) -> tuple[str, Survey]:
    """Returns the text of a config in `folder`, and what was found in the table."""
    format = {key: value for key, value in format.items() if value is not None}
    if "header" not in format and all(map(str.isdecimal, targets)):
        file = Table(path, **format).open(())
        format |= {"header": False} if _lacks_header(file) and int(targets[0]) <= len(file.names) else {}
    table = Table(path, **format)
    survey = Surveyor(table, table.open(targets)).survey(targets, ignore, task, split_by, shuffled)
    names = [each.name for each in survey.findings if each.role == "target"]
    relative = os.path.relpath(path.resolve(), folder.resolve())
    keys = {
        "path": relative if relative.count("..") <= 2 else str(path.resolve()),
        "target": names if names[1:] else names[0],
    }
    keys = keys | format | survey.keys
    lines = [
        f"# Predicts {printable(', '.join(names))} from {counted(survey.rows, 'row')} of {printable(path.name)}.",
        "",
        "[data.train]",
    ]
    lines += [line(key, value, _COMMENTS.get(key, "")) for key, value in keys.items() if key != "ignore"]
    if left_out := [each for each in survey.findings if each.name in keys.get("ignore", ())]:
        reasons = (f"{each.role}: {each.note}" if each.note else each.role for each in left_out)
        items = (
            f"    {line('x', each.name)[4:]},  # {printable(why)}" for each, why in zip(left_out, reasons, strict=True)
        )
        lines += ["ignore = [", *items, "]"]
    text = recipe(_job(survey, len(names)))
    return "\n".join([*lines, "", text + _IMPORTANCE * ("[data.validation]" in text)]), survey


def _job(survey: Survey, targets: int) -> Job:
    kind = "labels" if survey.is_multi_label else "numbers"
    if survey.labels:
        kind, targets = "binary" if len(survey.labels) == 2 else "classes", len(survey.labels)
    return Job(survey.rows, survey.columns, targets, kind, survey.split)
