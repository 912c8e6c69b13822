"""Writes the commented config of `trainer init --from` for a table."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl
import tomlkit
from tomlkit.items import Array

from trainer.config.recipe import TableProblem, add_recipe, commented_table
from trainer.core.errors import UsageError
from trainer.core.names import counted
from trainer.core.text import printable
from trainer.data.survey.findings import Survey, Task
from trainer.data.survey.split_choice import SplitKind
from trainer.data.survey.surveyor import Surveyor
from trainer.data.tables import numbers
from trainer.data.tables.files.table_file import TableFile
from trainer.data.tables.reader import TableReader

_COMMENTS = {
    "categories": "codes, although they look like numbers",
    "text": "prose, which is read as words",
    "missing": "among numbers and dates, these mean a gap",
    "missing_target": "rows without a target are left out",
    "positive": "the label that precision, recall and the threshold are about",
    "header": "the columns are named 1, 2 and so on",
}
_IMPORTANCE_COMMENT = "How much the model relies on each column, for the page of trainer watch."
_MAX_LIST_WIDTH = 90  # A list with this many characters is written with one item on each line.


def _lacks_header(file: TableFile) -> bool:
    """True if the first row of a text file has numbers that are not simply the columns' positions."""
    is_numbered = all(name.isdecimal() for name in file.names) and len(set(file.names)) == len(file.names)
    are_positions = is_numbered and max(map(int, file.names)) <= len(file.names)
    if are_positions or not hasattr(file, "delimiter"):
        return False
    return bool(numbers.look_like_numbers(pl.Series(file.names)).any())


def config_for_table(
    path: Path,
    folder: Path,
    targets: Sequence[str],
    ignore: Sequence[str],
    task: Task | None,
    split_by: tuple[SplitKind, str] | None,
    shuffled: bool,
    text: Sequence[str],
    quantiles: Sequence[float],
    format: dict[str, Any],
) -> tuple[str, Survey]:
    """Returns the text of a config in `folder`, and what was found in the table."""
    format = {key: value for key, value in format.items() if value is not None}
    if "header" not in format and all(map(str.isdecimal, targets)):
        file = TableReader(path, **format).open(())
        if _lacks_header(file) and int(targets[0]) <= len(file.names):
            format["header"] = False
    if quantiles and (len(targets) > 1 or task == "classification"):
        raise UsageError("--quantiles are for one target that is a number")
    task = "regression" if quantiles else task
    table = TableReader(path, text=list(text), **format)
    survey = Surveyor(table, table.open(targets)).survey(targets, ignore, task, split_by, shuffled)
    names = [each.name for each in survey.findings if each.role == "target"]
    relative = os.path.relpath(path.resolve(), folder.resolve())
    keys = {
        "path": relative if relative.count("..") <= 2 else str(path.resolve()),
        "target": names if len(names) > 1 else names[0],
    }
    problem = _problem_of(survey, len(names), quantiles)

    config = tomlkit.document()
    title = f"Predicts {', '.join(names)} from {counted(survey.rows, 'row')} of {path.name}."
    config.add(tomlkit.comment(printable(title)))  # A line break in a user's name must not end the comment.
    config.add(tomlkit.nl())
    config["data"] = {"train": _train_table(keys | format | survey.keys, survey)}
    add_recipe(config, problem)
    if problem.has_validation:
        hooks: Any = config["hooks"]
        hooks["importance"] = commented_table(_IMPORTANCE_COMMENT, type="importance", repeats=1)
    return tomlkit.dumps(config), survey


def _train_table(keys: dict[str, Any], survey: Survey) -> tomlkit.items.Table:
    """Returns `[data.train]`, with comments that explain its keys and say why each ignored column is left out."""
    table = tomlkit.table()
    for key, value in keys.items():
        if key == "ignore":
            continue
        item = tomlkit.item(value)
        if isinstance(item, Array):
            item.multiline(len(item.as_string()) >= _MAX_LIST_WIDTH)
        if key in _COMMENTS:
            item.comment(_COMMENTS[key])
        table[key] = item
    ignored = tomlkit.array()
    for finding in survey.findings:
        if finding.name in keys.get("ignore", ()):
            reason = f"{finding.role}: {finding.note}" if finding.note else finding.role
            ignored.add_line(finding.name, comment=printable(reason))
    if ignored:
        ignored.add_line(indent="")
        table["ignore"] = ignored
    return table


def _problem_of(survey: Survey, target_count: int, quantiles: Sequence[float]) -> TableProblem:
    if survey.labels:
        kind = "binary" if len(survey.labels) == 2 else "classes"
        outputs = len(survey.labels)
    else:
        kind = "labels" if survey.is_multi_label else "numbers"
        outputs = target_count
    return TableProblem(survey.rows, survey.columns, outputs, kind, survey.split, survey.is_skewed, quantiles)
