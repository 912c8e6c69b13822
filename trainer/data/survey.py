"""Looks at a table once, and says what each column is and how it should be read."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import polars as pl

from trainer.core.errors import UsageError, at
from trainer.core.log import quietly
from trainer.core.names import counted, listed
from trainer.data import cells, dates
from trainer.data.columns import ColumnReader, has_uncomputed, plain
from trainer.data.leaks import leaks
from trainer.data.source import Column, Schema, Source, chosen
from trainer.data.split_choice import Kind, SplitChoice, cautious_split
from trainer.data.split_keys import split_keys
from trainer.data.table_files import TableFile
from trainer.data.tables import PANDAS_INDEX, Table
from trainer.data.targets import answers, is_missing, read_targets

Task = Literal["classification", "regression"]
_NAMES_A_CODE = re.compile(r"(?i:(?:^|[\W_])(?:id|code|zip|zipcode|postcode|key))$|[a-z]I[dD]$|^[A-Z]+ID$")
_FEW_ROWS = 20  # in a table so small, any column may differ in every row
_MOST_CLASSES, _MOST_NUMBERED_CLASSES = 1000, 20
_MOST_ODD_TEXTS = 20  # in a column of numbers or dates, which are then taken as missing


@dataclass
class Finding:
    name: str
    role: str  # a type, or why it is left out
    note: str = ""
    column: Column | None = None  # if it is a feature
    values: Any = None


@dataclass
class Survey:
    rows: int
    findings: list[Finding] = field(default_factory=list)
    keys: dict[str, Any] = field(default_factory=dict)  # of `[data.train]`
    labels: list[Any] | None = None
    is_multi_label: bool = False
    split: SplitChoice | None = None

    @property
    def columns(self) -> list[Column]:
        return [each.column for each in self.findings if each.column]


class Surveyor:
    """It goes on past each problem, so as to report them all at once."""

    def __init__(self, table: Table, file: TableFile, keeps_numbers: bool = False) -> None:
        """With `keeps_numbers`, a column of numbers is taken for an identifier only if it is named like one."""
        self._keeps_numbers = keeps_numbers
        self._names, self._table, self._problems = table.names_in(file), table, list[str]()
        self._file, self._missing, self._literal = file, list[str](), list[str]()
        self._dropped = 0
        self._raw = file.read(range(len(self._names)), ())
        if not self._raw or not all(isinstance(each, pl.Series) and len(each) for each in self._raw):
            raise UsageError(f"{table.path} has no rows, or is not a table of single values")
        if len(set(map(len, self._raw))) > 1:
            raise UsageError(f"{table.path} has columns of different lengths")

    def survey(
        self,
        targets: Sequence[str],
        ignore: Sequence[str] = (),
        task: Task | None = None,
        split_by: tuple[Kind, str] | None = None,
        shuffled: bool = False,
    ) -> Survey:
        """`split_by` is a kind of split and its column. Without it, the split is a cautious one unless `shuffled`."""
        names = self._names
        outputs, ignored, splitting = (
            self._chosen(each) for each in (targets, ignore, split_by[1:] if split_by else ())
        )
        columns = {i: cells.named(self._raw[i], name) for i, name in enumerate(names)}
        survey = Survey(len(self._raw[0]))
        with quietly(set(), is_silent=True):
            usable = {
                i: plain(each)
                for i, each in columns.items()
                if _is_flat(each) and not (i in ignored and has_uncomputed(each))
            }
            self._check_last_row(list(usable.values()))
            self._reader = self._begin([each for i, each in usable.items() if i not in ignored])
            target, kept = self._target(survey, [usable.get(i) for i in outputs], task) if outputs else (None, None)
            for i, name in enumerate(names):
                if i in outputs or i in ignored or i not in usable:
                    role = "target" if i in outputs else "ignored" if i in ignored else "not single values"
                    survey.findings.append(Finding(name, role, self._about_target(survey) if i in outputs else ""))
                else:
                    survey.findings.append(self._finding(name, usable[i], not self._file.names[i]))
            if split_by and splitting:
                survey.split = self._given_split(split_by[0], names[splitting[0]], kept)
            elif not shuffled and not self._problems:
                survey.split = self._cautious_split(survey, {i: usable[i] for i in usable if i not in outputs}, kept)
        if survey.split and survey.split.kind == "group":
            self._leave_out_group(survey, survey.split)
        self._check_sums(survey, target, kept)
        if target is not None:
            self._mark_leaks(survey, target, kept)
        if not survey.columns and not self._problems:
            self._problems.append(
                "no column is left as a feature: " + listed(f"{f.name} ({f.role})" for f in survey.findings)
            )
        if self._problems:
            raise UsageError(f"{self._table.path} has {counted(len(self._problems), 'problem')}:", *self._problems)
        left_out = [each.name for each in survey.findings if not each.column and each.role != "target"]
        literal = [name for name in self._literal if name not in left_out]
        more = {"ignore": left_out, "categories": literal, "missing": sorted(set(self._missing))}
        survey.keys |= {key: value for key, value in more.items() if value}
        return survey

    def _check_last_row(self, columns: list[pl.Series]) -> None:
        for column in (each for each in columns if each.dtype == pl.String):
            if re.fullmatch(r"(?i)(grand )?totals?:?|sum:?", column[-1] or "") and (column == column[-1]).sum() == 1:
                self._problems.append(f"{self._file.place(len(column) - 1)} is a row of totals; remove it")

    def _check_sums(self, survey: Survey, target: Any, kept: Any) -> None:
        """A row of totals in any language, and a target that would swamp the others."""
        place, last = self._file.place, len(self._raw[0]) - 1
        amounts = {each.name: each.values for each in survey.findings if each.role.startswith(("number", "amount"))}
        if target is not None and not survey.labels and len(target) > _FEW_ROWS:
            finding, sizes = next(each for each in survey.findings if each.role == "target"), np.abs(target)
            amounts |= {finding.name: target} if kept[-1] == last else {}
            if 0 < 100 * np.partition(sizes, -2)[-2] < sizes.max():
                finding.note += f"; {place(int(kept[sizes.argmax()]))} has over 100 times any other, so check it"
        for name, values in amounts.items() if last > _FEW_ROWS and not self._problems else ():
            total = (values := np.nan_to_num(np.asarray(values, np.float64)))[-1]
            if total > 3 * np.abs(values[:-1]).max() and abs(values[:-1].sum() - total) <= 1e-3 * total:
                return self._problems.append(f"{place(last)} is a row of totals, as its {name} shows; remove it")
        return None

    def _chosen(self, wanted: Sequence[str]) -> list[int]:
        found = []
        for each in wanted:
            try:
                found += chosen(each, self._names)
            except UsageError as error:
                self._problems.append(str(error))
        return found

    def _begin(self, columns: list[pl.Series]) -> ColumnReader:
        table, has_semicolons = self._table, getattr(self._file, "delimiter", "") == ";"
        reader, amounts = ColumnReader(table.format.decimal, table.day_first, time_zone=table.time_zone), []
        for column in columns:  # one of mixed units is reported on its own
            with suppress(UsageError):
                amounts.append(cells.undressed(column, self._file.place)[0])
        try:
            reader.begin(amounts, self._file.place, has_semicolons)
        except UsageError as error:
            self._problems.append(f"{error} (--decimal)")
            reader = ColumnReader(".", table.day_first, time_zone=table.time_zone)
        reader.begin([], self._file.place, False)
        return reader

    def _target(self, survey: Survey, columns: list[pl.Series | None], task: Task | None) -> tuple[Any, Any]:
        """Its values, if there is one target, and the rows that have them."""
        if not (present := [each for each in columns if each is not None]) or len(present) < len(columns):
            self._problems.append("the target holds lists or objects; choose a column of single values")
            return None, None
        kept = (
            ~pl.DataFrame(list(map(is_missing, present))).select(pl.any_horizontal(pl.all())).to_series()
        ).arg_true()
        if len(kept) < survey.rows:
            survey.keys["missing_target"], self._dropped = "drop", survey.rows - len(kept)
        survey.rows, present, name = len(kept), [each[kept] for each in present], cells.name_of(present[0])
        reader = ColumnReader(self._reader.mark or ".", None)
        reader.begin([], lambda row: self._file.place(kept[row]), False)
        try:
            if len(kept) < 2 or all(each.n_unique() < 2 for each in present):
                raise UsageError(f"the target {name} has no two different values; choose another column")
            if len(present) > 1:
                survey.is_multi_label = task != "regression" and all(answers(each) is not None for each in present)
                read_targets(present, "numbers", None, False, None, reader)
                return None, None
            if dates.are_dates(present[0]):
                raise UsageError(f"the target {name} holds dates; make a column of numbers from it, such as days")
            numbers = reader.numbers(present[0], required=task == "regression")
            is_few = numbers is None or numbers.n_unique() <= min(_MOST_NUMBERED_CLASSES, max(2, len(kept) // 5))
            is_whole = numbers is None or bool((numbers == numbers.cast(pl.Float64).round()).all())
            is_class = task == "classification" if task else is_few and is_whole
            values, survey.labels = read_targets(
                present, "classes" if is_class else "numbers", None, False, None, reader
            )
            if survey.labels and len(survey.labels) > min(_MOST_CLASSES, max(_FEW_ROWS, len(kept) // 2)):
                raise UsageError(
                    f"the target {name} has {len(survey.labels):,} different labels; choose another column"
                )
        except UsageError as error:
            self._problems.append(str(error))
            return None, None
        if survey.labels and len(survey.labels) == 2:
            said = answers(pl.Series(list(map(str, survey.labels))))
            survey.keys["positive"] = survey.labels[int(values.mean() <= 0.5) if said is None else said.arg_max() or 0]
        return values.reshape(-1), kept.to_numpy()

    def _about_target(self, survey: Survey) -> str:
        kind = (
            f"the labels {listed(survey.labels, 5)}"
            if survey.labels
            else "yes or no"
            if survey.is_multi_label
            else "a number"
        )
        return kind + (
            f"; {counted(self._dropped, 'row')} without it left out" if "missing_target" in survey.keys else ""
        )

    def _finding(self, name: str, column: pl.Series, is_unnamed: bool) -> Finding:
        if column.dtype.is_float():
            self._missing += cells.as_text(column.filter(column.is_infinite())).unique().to_list()
            column = column.set(~column.is_finite().fill_null(True), None)
        present = (cells.without_missing(column) if column.dtype == pl.String else column).drop_nulls()
        different, gaps = present.n_unique(), len(column) - len(present)
        if different + bool(gaps) < 2:
            return Finding(name, "constant", "empty" if gaps else f"always {present[0]}")
        try:
            finding = self._typed(name, column, present)
        except UsageError as error:
            if any(words in str(error) for words in ("day_first", "one order", "time_zone")):
                self._problems.append(str(error))
            return Finding(name, "unreadable", str(error).removeprefix(f"{self._table.path}, ").partition(";")[0])
        may_count = not self._keeps_numbers or bool(_NAMES_A_CODE.search(name))
        is_unique = may_count and len(present) > _FEW_ROWS and different >= 0.98 * len(present)
        if PANDAS_INDEX.fullmatch(name) or (
            finding.role == "number" and is_unique and _counts(name, finding.values, is_unnamed)
        ):
            return Finding(name, "identifier", "it differs in every row")
        if is_unnamed and finding.column:
            return Finding(name, "unnamed", "give it a name to use it")
        finding.note = "; ".join(filter(None, (finding.note, f"{gaps:,} missing" * bool(gaps and finding.column))))
        return finding

    def _typed(self, name: str, column: pl.Series, present: pl.Series) -> Finding:
        is_text, reader = column.dtype == pl.String, self._reader
        is_code = is_text and present.str.contains(r"^\d+$").all() and present.str.contains(r"^0\d").any()
        if dates.are_compact_dates(column) or (not is_code and dates.are_dates(column)):
            column, note = self._without(column, present, dates.are_spelt_so(present))
            made = reader.feature(column, False, None)[1]
            return Finding(name, "date", "; ".join(filter(None, (", ".join(made.parts), note))), made)
        is_code = is_code or cells.are_too_long(present)
        if not is_code and 2 * (is_number := _look_like_numbers(present)).sum() >= len(present):
            odd = present.filter(~is_number)
            if odd.n_unique() <= _MOST_ODD_TEXTS and (
                len(odd) <= len(present) / 10 or present.n_unique() > 2 * _FEW_ROWS
            ):
                without, note = self._without(column, present, is_number)
                (values,), made = reader.feature(without, False, None)
                is_code = bool(_NAMES_A_CODE.search(name)) and bool((values == values.cast(pl.Float64).round()).all())
                if made.categories is None and not (is_code and 2 < present.n_unique() < 0.98 * len(present)):
                    role = f"amount in {made.unit}" if made.unit else "number"
                    return Finding(name, role, note, made, values.cast(pl.Float64).to_numpy())
            is_code = True
        different = present.n_unique()
        if len(present) > _FEW_ROWS and different > max(_FEW_ROWS, len(present) / 2):
            is_prose = is_text and present.str.count_matches(r"\S+").sum() >= 3 * len(present)
            return Finding(name, "free text" if is_prose else "identifier", f"{different:,} different values")
        is_code = (
            is_code
            or column.dtype.is_numeric()
            or bool(_look_like_numbers(present).any() and _is_refused(reader, column))
        )
        self._literal += [name] * is_code
        (values,), made = reader.feature(column, is_code, None)
        return Finding(name, "category", counted(len(made.categories or ()), "value"), made, values.to_numpy())

    def _without(self, column: pl.Series, present: pl.Series, is_readable: pl.Series) -> tuple[pl.Series, str]:
        """A few cells such as `unknown` are taken as missing."""
        odd = present.filter(~is_readable)
        if not len(odd) or odd.n_unique() > _MOST_ODD_TEXTS:
            return column, ""
        self._missing += (texts := cells.as_text(odd).unique().sort().to_list())
        note = f"{listed(map(repr, texts), 3)} taken as missing in {counted(len(odd), 'row')}"
        return column.set(cells.as_text(column).is_in(texts).fill_null(False), None), note

    def _split_keys(self, kind: Kind, name: str, kept: Any) -> Any:
        column = self._raw[self._names.index(name)]
        rows = np.arange(len(column)) if kept is None else kept
        source = Source(None, None, Schema([], missing=tuple(self._missing)), day_first=self._table.day_first)
        source.place = lambda row: self._file.place(int(rows[row]))
        source.carried = [column[rows].alias(name)]
        return split_keys(kind, name, source, len(rows), allows_missing=True)

    def _given_split(self, kind: Kind, name: str, kept: Any) -> SplitChoice | None:
        try:
            with at(f"--{kind}"):
                if not _is_flat(self._raw[self._names.index(name)]):
                    raise UsageError(f"column {name} holds lists or objects; choose a column of single values")
                choice = SplitChoice(kind, name, self._split_keys(kind, name, kept))
                if choice.count < (4 if kind == "time" else 2):
                    fewest = "four different times" if kind == "time" else "two different values"
                    raise UsageError(f"column {name} has under {fewest}; choose another")
        except UsageError as error:
            self._problems += [str(error)] * ("day_first" not in str(error) or not self._problems)
            return None
        return choice

    def _cautious_split(self, survey: Survey, usable: dict[int, pl.Series], kept: Any) -> SplitChoice | None:
        """A column that is ignored as a feature still shows which rows belong together."""
        columns = {self._names[i]: column for i, column in usable.items()}
        roles = {each.name: each.role for each in survey.findings}
        problems, missing = list(self._problems), list(self._missing)
        roles |= {name: self._finding(name, columns[name], False).role for name in columns if roles[name] == "ignored"}
        choice = cautious_split(columns, roles, lambda kind, name: self._split_keys(kind, name, kept))
        self._problems = problems
        self._missing = self._missing if choice and choice.missing else missing
        is_only_feature = choice and [column.name for column in survey.columns] == [choice.column]
        return None if choice and choice.kind == "group" and is_only_feature else choice

    def _leave_out_group(self, survey: Survey, choice: SplitChoice) -> None:
        finding = next(each for each in survey.findings if each.name == choice.column)
        if finding.role == "target":
            self._problems.append(f"--group: {choice.column} is the target; choose another column")
        else:
            finding.role, finding.note, finding.column = "group", counted(choice.count, "value"), None

    def _mark_leaks(self, survey: Survey, target: Any, kept: Any) -> None:
        usable = [each for each in survey.findings if each.column and each.values is not None]
        numbers, codes = (
            {f.name: f.values[kept] for f in usable if (f.role == "category") == is_code} for is_code in (False, True)
        )
        found = leaks(numbers, codes, target, bool(survey.labels))
        is_any_left = len(survey.columns) > sum(is_sure for is_sure, _ in found.values())
        for finding in (each for each in usable if each.name in found):
            is_sure, finding.note = found[finding.name]
            if is_sure and is_any_left:
                finding.role, finding.column = "leak", None
            else:
                finding.note = f"a likely leak: {finding.note}. Ignore it if it is not known in advance"


def _is_flat(column: pl.Series) -> bool:
    return not (column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object))


def _look_like_numbers(present: pl.Series) -> pl.Series:
    return cells.look_like_numbers(present) if present.dtype == pl.String else present.is_not_null()


def _is_refused(reader: ColumnReader, column: pl.Series) -> bool:
    try:
        return reader.numbers(column, required=False) is not None
    except UsageError:
        return True


def _counts(name: str, values: Any, is_unnamed: bool) -> bool:
    """Whether different numbers only tell the rows apart."""
    values = values[np.isfinite(values)]
    if not len(values) or (values != values.round()).any():
        return False
    steps = np.diff(values)
    is_counter = np.ptp(values) < 2 * len(values) or ((steps > 0).all() and np.median(steps) <= 10)
    return bool(is_unnamed or _NAMES_A_CODE.search(name) or is_counter or name.lower().endswith(("id", "no", "number")))
