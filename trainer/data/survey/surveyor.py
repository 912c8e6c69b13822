"""Looks at a table once, and says what each column is and how the table should be read and split."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from trainer.core.errors import UsageError, error_context
from trainer.core.log import only_new_warnings
from trainer.core.names import counted, listed
from trainer.data.column_patterns import select_columns
from trainer.data.schema import Schema
from trainer.data.source import Source
from trainer.data.splitting.keys import split_keys
from trainer.data.survey.column_roles import ColumnClassifier, as_text
from trainer.data.survey.findings import Finding, Survey, Task
from trainer.data.survey.leaks import find_leaks
from trainer.data.survey.split_choice import SplitChoice, SplitKind, guess_split
from trainer.data.survey.target_survey import SurveyedTarget, describe_targets, survey_targets
from trainer.data.tables.cells import has_uncomputed_formula, holds_scalars, normalize_column, with_name
from trainer.data.tables.columns import FEW_ROWS, ColumnReader
from trainer.data.tables.files.table_file import TableFile, has_semicolons
from trainer.data.tables.numbers import strip_units
from trainer.data.tables.options import as_list
from trainer.data.tables.reader import TableReader
from trainer.data.tables.totals import ends_with_sum, ends_with_total_label


class Surveyor:
    """Surveys one open table. It goes on past each problem, so as to report them all at once."""

    def __init__(self, table: TableReader, file: TableFile, keeps_numbers: bool = False) -> None:
        """Reads the table. With `keeps_numbers`, numbers are taken for an identifier only if named like one."""
        self._table = table
        self._file = file
        self._keeps_numbers = keeps_numbers
        self._names = table.names_in(file)
        self._problems: list[str] = []
        self._missing: list[str] = []  # the texts that are taken as gaps
        self._prose: list[int] = []  # the columns that the user has called text
        self._raw = file.read(text_columns=range(len(self._names)), exact_columns=())
        if not self._raw or not all(isinstance(each, pl.Series) and len(each) for each in self._raw):
            raise UsageError(f"{table.path} has no rows, or is not a table of single values")
        if len(set(map(len, self._raw))) > 1:
            raise UsageError(f"{table.path} has columns of different lengths")
        self._row_count = len(self._raw[0])

    def survey(
        self,
        targets: Sequence[str],
        ignore: Sequence[str] = (),
        task: Task | None = None,
        split_by: tuple[SplitKind, str] | None = None,
        shuffled: bool = False,
    ) -> Survey:
        """Returns what was found, or raises one error that lists every problem.

        `split_by` is a kind of split and its column. Without it, one is guessed unless `shuffled`.
        """
        target_positions = self._select(targets)
        ignored = self._select(ignore)
        self._prose = self._select(as_list(self._table.options.text))
        if both := set(self._prose) & {*target_positions, *ignored}:
            self._problems.append(f"--text: {self._names[min(both)]} is also the target, or ignored; choose one")
        split_positions = self._select([split_by[1]]) if split_by else []
        survey = Survey(self._row_count)
        with only_new_warnings(set(), is_silent=True):
            columns = self._readable_columns(ignored)
            self._check_total_labels(columns.values())
            reader = self._column_reader([column for i, column in columns.items() if i not in ignored + self._prose])
            target = self._survey_targets(survey, columns, target_positions, task, reader)
            categorical = self._classify_columns(survey, columns, target_positions, ignored, reader)
            rows = target.rows if target else np.arange(self._row_count)
            if split_by and split_positions:
                survey.split = self._given_split(split_by[0], self._names[split_positions[0]], rows)
            elif not shuffled and not self._problems:
                others = {self._names[i]: column for i, column in columns.items() if i not in target_positions}
                survey.split = self._guessed_split(survey, others, rows, reader)
        if survey.split and survey.split.kind == "group":
            self._leave_out_group(survey, survey.split)
        self._check_sums(survey, target)
        if target:
            self._note_outlying_target(survey, target)
            _mark_leaks(survey, target)
        self._raise_problems(survey)

        left_out = [each.name for each in survey.findings if not each.column and each.role != "target"]
        keys = {
            "ignore": left_out,
            "categories": [name for name in categorical if name not in left_out],
            "text": [column.name for column in survey.columns if column.slots],
            "missing": sorted(set(self._missing)),
        }
        survey.keys |= {key: value for key, value in keys.items() if value}
        return survey

    def _raise_problems(self, survey: Survey) -> None:
        if not survey.columns and not self._problems:
            roles = listed(f"{each.name} ({each.role})" for each in survey.findings)
            self._problems.append(f"no column is left as a feature: {roles}")
        if self._problems:
            raise UsageError(f"{self._table.path} has {counted(len(self._problems), 'problem')}:", *self._problems)

    def _select(self, wanted: Sequence[str]) -> list[int]:
        positions = []
        for each in wanted:
            try:
                positions += select_columns(each, self._names)
            except UsageError as error:
                self._problems.append(str(error))
        return positions

    def _readable_columns(self, ignored: list[int]) -> dict[int, pl.Series]:
        """Returns the columns of single values by their positions, named and normalized."""
        columns = {}
        for position, (name, raw) in enumerate(zip(self._names, self._raw, strict=True)):
            column = with_name(raw, name)
            if holds_scalars(column) and not (position in ignored and has_uncomputed_formula(column)):
                columns[position] = normalize_column(column)
        return columns

    def _column_reader(self, columns: list[pl.Series]) -> ColumnReader:
        """Returns a reader that knows the decimal mark which the columns show."""
        options = self._table.options
        place = self._file.place
        bare = []
        for column in columns:
            with suppress(UsageError):  # A column of mixed units gets a finding of its own.
                bare.append(strip_units(column, place).bare)
        reader = ColumnReader(self._table.file_options.decimal, options.day_first, time_zone=options.time_zone)
        try:
            reader.begin_chunk(place, bare, suspects_commas=has_semicolons(self._file))
        except UsageError as error:
            self._problems.append(f"{error} (--decimal)")
            reader.decimal = "."
        reader.begin_chunk(place)  # This drops what it has cached of the columns without their units.
        return reader

    def _survey_targets(
        self,
        survey: Survey,
        columns: dict[int, pl.Series],
        positions: list[int],
        task: Task | None,
        reader: ColumnReader,
    ) -> SurveyedTarget | None:
        if not positions:
            return None
        if not all(position in columns for position in positions):
            self._problems.append("the target holds lists or objects; choose a column of single values")
            return None
        targets = [columns[position] for position in positions]
        try:
            return survey_targets(survey, targets, task, reader.decimal or ".", self._file.place)
        except UsageError as error:
            self._problems.append(str(error))
            return None

    def _classify_columns(
        self,
        survey: Survey,
        columns: dict[int, pl.Series],
        targets: list[int],
        ignored: list[int],
        reader: ColumnReader,
    ) -> list[str]:
        """Adds a finding for each column, and returns the names that must be listed in `categories`."""
        classifier = ColumnClassifier(self._table.path, reader, self._keeps_numbers)
        for position, name in enumerate(self._names):
            if position in targets:
                finding = Finding(name, "target", describe_targets(survey, self._row_count))
            elif position in ignored:
                finding = Finding(name, "ignored")
            elif position not in columns:
                finding = Finding(name, "not single values")
            elif position in self._prose:
                finding = as_text(name, columns[position].n_unique())
            else:
                finding = classifier.classify(name, columns[position], is_unnamed=not self._file.names[position])
            survey.findings.append(finding)
        self._problems += classifier.problems
        self._missing += classifier.missing
        return classifier.categorical

    def _split_keys(self, kind: SplitKind, name: str, rows: NDArray[Any], missing: list[str]) -> NDArray[np.int64]:
        """Reads a column's `rows` as groups or times, just as the run will."""
        source = Source(
            None,
            None,
            Schema([], missing=tuple(missing)),
            place=lambda row: self._file.place(int(rows[row])),
            carried=[self._raw[self._names.index(name)][rows].alias(name)],
            day_first=self._table.options.day_first,
        )
        return split_keys(kind, name, source, len(rows), allows_missing=True)

    def _given_split(self, kind: SplitKind, name: str, rows: NDArray[Any]) -> SplitChoice | None:
        try:
            with error_context(f"--{kind}"):
                if not holds_scalars(self._raw[self._names.index(name)]):
                    raise UsageError(f"column {name} holds lists or objects; choose a column of single values")
                choice = SplitChoice(kind, name, self._split_keys(kind, name, rows, self._missing))
                if kind == "time" and choice.count < 4:
                    raise UsageError(f"column {name} has under four different times; choose another")
                if choice.count < 2:
                    raise UsageError(f"column {name} has under two different values; choose another")
        except UsageError as error:
            is_reported = "day_first" in str(error) and self._problems  # The column's finding has the same error.
            if not is_reported:
                self._problems.append(str(error))
            return None
        return choice

    def _guessed_split(
        self, survey: Survey, columns: dict[str, pl.Series], rows: NDArray[Any], reader: ColumnReader
    ) -> SplitChoice | None:
        """Guesses a split. A column that is ignored as a feature still shows which rows belong together."""
        roles = {each.name: each.role for each in survey.findings}
        classifier = ColumnClassifier(self._table.path, reader, self._keeps_numbers)
        for name, column in columns.items():
            if roles[name] == "ignored":
                roles[name] = classifier.classify(name, column).role
        missing = self._missing + classifier.missing
        choice = guess_split(columns, roles, lambda kind, name: self._split_keys(kind, name, rows, missing))
        if choice is None:
            return None
        if choice.missing:  # The run must read the same cells of that column as gaps.
            self._missing = missing
        is_only_feature = [column.name for column in survey.columns] == [choice.column]
        return None if choice.kind == "group" and is_only_feature else choice

    def _leave_out_group(self, survey: Survey, choice: SplitChoice) -> None:
        finding = next(each for each in survey.findings if each.name == choice.column)
        if finding.role == "target":
            self._problems.append(f"--group: {choice.column} is the target; choose another column")
            return
        finding.role = "group"
        finding.note = counted(choice.count, "value")
        finding.column = None

    def _check_total_labels(self, columns: Iterable[pl.Series]) -> None:
        for column in columns:
            if ends_with_total_label(column):
                self._problems.append(f"{self._file.place(self._row_count - 1)} is a row of totals; remove it")

    def _check_sums(self, survey: Survey, target: SurveyedTarget | None) -> None:
        """Reports a last row that holds the sum of some column."""
        last = self._row_count - 1
        if last <= FEW_ROWS or self._problems:
            return
        amounts = {each.name: each.values for each in survey.findings if each.role.startswith(("number", "amount"))}
        if target and _are_many_amounts(survey, target) and target.rows[-1] == last:
            amounts[_target_finding(survey).name] = target.values
        for name, values in amounts.items():
            if ends_with_sum(values):
                self._problems.append(f"{self._file.place(last)} is a row of totals, as its {name} shows; remove it")
                return

    def _note_outlying_target(self, survey: Survey, target: SurveyedTarget) -> None:
        """Points out a target that is so large that it would swamp the others."""
        if not _are_many_amounts(survey, target):
            return
        sizes = np.abs(target.values)
        second_largest = np.partition(sizes, -2)[-2]
        if 0 < 100 * second_largest < sizes.max():
            place = self._file.place(int(target.rows[sizes.argmax()]))
            _target_finding(survey).note += f"; {place} has over 100 times any other, so check it"


def _are_many_amounts(survey: Survey, target: SurveyedTarget) -> bool:
    return not survey.labels and len(target.values) > FEW_ROWS


def _target_finding(survey: Survey) -> Finding:
    return next(each for each in survey.findings if each.role == "target")


def _mark_leaks(survey: Survey, target: SurveyedTarget) -> None:
    """Leaves out the features that are surely the target, unless none would remain, and warns of the likely ones."""
    features = [each for each in survey.findings if each.column and each.values is not None]
    numbers = {each.name: each.values[target.rows] for each in features if each.role != "category"}
    codes = {each.name: each.values[target.rows] for each in features if each.role == "category"}
    leaks = find_leaks(numbers, codes, target.values, is_class=bool(survey.labels))
    is_any_left = len(survey.columns) > sum(leak.is_certain for leak in leaks.values())
    for finding in features:
        if (leak := leaks.get(finding.name)) is None:
            continue
        if leak.is_certain and is_any_left:
            finding.role = "leak"
            finding.note = leak.reason
            finding.column = None
        else:
            finding.note = f"a likely leak: {leak.reason}. Ignore it if it is not known in advance"
