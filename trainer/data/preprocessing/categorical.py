"""Preprocessors that encode categories: as one-hot columns, or as codes for an embedding."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from trainer.core.arguments import Count, Natural, checked
from trainer.core.errors import UsageError
from trainer.core.feature_layout import take_features
from trainer.core.log import logger
from trainer.core.names import counted, listed
from trainer.data.preprocessing.preprocessor import Features, On, Preprocessor, as_floating
from trainer.data.schema import Column


class Codes(Preprocessor):
    """Numbers each text column's values for an embedding, or makes it one-hot if it has at most `max_one_hot`.

    Being missing is a value. Those in fewer than `min_count` training rows, and unseen ones, share the code 0.
    """

    one_hot: Sequence[bool] = ()  # Once it has been extended, this says which columns are one-hot.

    @checked
    def __init__(self, min_count: Count = 2, max_one_hot: Natural = 0, features: Features = None) -> None:
        self.min_count = min_count
        self.max_one_hot = max_one_hot
        self.features = features

    def takes(self, column: Column, among: Sequence[Column]) -> bool:
        return column.categories is not None

    def fit(self, values: Tensor) -> None:
        if numbers := [column.name for column in self.columns if column.categories is None]:
            raise UsageError(f"column {numbers[0]} holds numbers; list it in categories under [data.train]")
        tables = []
        rare = []
        self.counts = []  # the number of codes of each column
        for column, feature in zip(self.columns, values.T, strict=True):
            table, rare_rows = self._code_table(column, feature)
            tables.append(table)
            self.counts.append(int(table.max()) + 1)
            if rare_rows:
                rare.append(f"{column.name} ({counted(rare_rows, 'row')})")
        self.table = torch.cat(tables).int()
        self.sizes = [len(table) - 2 for table in tables]  # the number of categories of each column
        if rare:
            logger.info(f"values in fewer than {self.min_count} training rows are taken as one: {listed(rare)}")

    def _extend(self, values: Tensor) -> None:
        self.one_hot = [bool(self._one_hot_codes(position)) for position in range(len(self.counts))]
        tables = []
        for column, feature, old in zip(
            self.columns, values.T, self.table.split([n + 2 for n in self.sizes]), strict=True
        ):
            is_kept = self._code_table(column, feature)[0] > 0
            table = torch.cat([old[:-2], old.new_zeros(len(is_kept) - len(old)), old[-2:]]).long()
            is_new = is_kept & (table == 0)
            if column.absent is not None:
                is_new[column.absent] = False
            table += (is_new.cumsum(0) + table.max()) * is_new
            if column.absent is not None:
                table[column.absent] = table[-2]
            tables.append(table)
        self.counts = [int(table.max()) + 1 for table in tables]
        self.table = torch.cat(tables).int()
        self.sizes = [len(table) - 2 for table in tables]

    def _code_table(self, column: Column, feature: Tensor) -> tuple[Tensor, int]:
        """Returns the code for each slot, and the number of rows whose value is too rare for a code of its own.

        There is a slot for each category, then one for a missing value, which `NA` shares, and one for an unseen value.
        """
        missing_slot = len(column.categories or ())
        slots = feature.nan_to_num(missing_slot).long()
        if column.absent is not None:
            slots = slots.masked_fill(slots == column.absent, missing_slot)
        rows = slots.bincount(minlength=missing_slot + 2)
        is_kept = rows >= self.min_count
        table = is_kept.cumsum(0) * is_kept
        if column.absent is not None:
            table[column.absent] = table[missing_slot]
        return table, int(rows[~is_kept].sum())

    def transform(self, values: Tensor) -> Tensor:
        sizes = torch.tensor(self.sizes)
        slots = torch.where(values != values, sizes, torch.where(values < sizes, values, sizes + 1)).long()
        codes = self.table.float()[slots + (sizes + 2).cumsum(0) - (sizes + 2)]
        sources = []  # for each output, the feature that it is made of
        flagged = []  # for each output, the code that it is the flag of, or -1 if it is the code itself
        for position in range(len(self.counts)):
            for code in self._one_hot_codes(position) or [-1]:
                sources.append(position)
                flagged.append(float(code))
        codes = take_features(codes, sources)
        wanted = torch.tensor(flagged)
        return torch.where(wanted < 0, codes, (codes == wanted).float())

    def used_categories(self, position: int) -> list[int]:
        """Returns the positions of the column's categories that have a code of their own."""
        start = sum(self.sizes[:position]) + 2 * position
        codes: Tensor = self.table[start : start + self.sizes[position]]
        return codes.nonzero().flatten().tolist()

    def _one_hot_codes(self, position: int) -> range:
        """Returns the codes that each get a column, or none if the feature has too many to be one-hot."""
        is_one_hot = self.one_hot[position] if self.one_hot else self.counts[position] <= self.max_one_hot + 1
        return range(1, self.counts[position]) if is_one_hot else range(0)

    def outputs(self, position: int) -> list[Column]:
        column = self.columns[position]
        flags = [column.derive(f"={code}", is_flag=True) for code in self._one_hot_codes(position)]
        return flags or [column.derive("", codes=self.counts[position])]

    def inverse(self, values: Tensor) -> Tensor:
        raise UsageError("codes cannot be turned back into a table's values")


MAX_ONE_HOT = 1000


class OneHot(Preprocessor):
    """Makes a column for each value of each feature: of the text ones by default, or of all if none is text."""

    _is_typed = False  # whether it is fitted on a table with typed columns

    @checked
    def __init__(
        self,
        values: Sequence[float] | Sequence[str] | None = None,
        unknown: Literal["error", "zeros"] = "error",
        features: Features = None,
        on: On = "inputs",
    ) -> None:
        self.values = values
        self.unknown = unknown
        self.features = features
        self.on = on

    def takes(self, column: Column, among: Sequence[Column]) -> bool:
        return column.categories is not None or all(other.is_number for other in among)

    def fit(self, values: Tensor) -> None:
        self.known = [self._known_values(values[..., i], c) for i, c in enumerate(self.columns)]

    def _extend(self, values: Tensor) -> None:
        for position, (column, known) in enumerate(zip(self.columns, self.known, strict=True)):
            old = {"", *known}
            known += [each for each in self._known_values(values[..., position], column) if each not in old]

    def _known_values(self, values: Tensor, column: Column) -> list[Any]:
        if self.values is not None:
            return [v if column.categories is None else _text(v) for v in self.values]
        if column.categories is not None and self.unknown == "error":
            # Every category in the file is used, so that a validation row never has an unknown one.
            found = torch.arange(len(column.categories))
        else:
            found = values[values == values].unique()
        embedding_hint = 'begin the network with a layer of type = "columns", which embeds it'
        if len(found) > MAX_ONE_HOT:
            remedy = (
                f"list it in ignore, or {embedding_hint}"
                if column.categories
                else "choose columns with features = [...]"
            )
            raise UsageError(
                f"column {column.name} has {len(found):,} different values, "
                f"and one-hot takes up to {MAX_ONE_HOT:,}; {remedy}"
            )
        if (size := 4 * len(found) * values.numel()) > 2**27 and column.categories:
            logger.warning(
                f"column {column.name} takes {size / 2**20:,.0f} MiB as one-hot; to save that, {embedding_hint}"
            )
        return [column.categories[int(v)] if column.categories else v for v in found.tolist()]

    def _codes(self, position: int, like: Tensor) -> Tensor:
        """Returns the numbers by which a feature holds its known values, with -1 for one that the table lacks."""
        categories = self.columns[position].categories
        known = self.known[position]
        if categories is None and any(isinstance(value, str) for value in known):
            raise UsageError(f"feature {self.columns[position].name} holds numbers, not {known[0]!r}")
        places = {name: code for code, name in enumerate(categories or ())}
        return like.new_tensor([places.get(v, -1) for v in known] if categories else known)

    def transform(self, values: Tensor) -> Tensor:
        values = as_floating(values)
        blocks = []
        for i, column in enumerate(self.columns):
            feature = values[..., i : i + 1]
            hits = feature == self._codes(i, values)
            is_unknown = ~hits.any(-1, keepdim=True) & (feature == feature)
            if torch.compiler.is_exporting():  # An exported program cannot raise, so it gives NaN.
                is_missing = (feature != feature) | (is_unknown & (self.unknown == "error"))
                blocks.append(torch.where(is_missing, math.nan, hits.to(feature.dtype)))
                continue
            unknown_values = feature[is_unknown]
            if len(unknown_values) and self.unknown == "error":
                value = (
                    column.categories[int(unknown_values[0])] if column.categories else _text(unknown_values[0].item())
                )
                where = "[data.train] or one_hot" if column.categories else "one_hot"
                raise UsageError(
                    f"feature {column.name} has the value {value!r}, which is not among "
                    f'{listed(map(_text, self.known[i]))}; mend it, or train with unknown = "zeros" under {where}'
                )
            blocks.append(torch.where(feature == feature, hits, feature))  # A missing value stays missing.
        return torch.cat(blocks, -1)

    def inverse(self, values: Tensor) -> Tensor:
        blocks = values.split([len(known) for known in self.known], -1)
        return torch.stack([self._codes(i, values)[b.argmax(-1)] for i, b in enumerate(blocks)], -1)

    def used_categories(self, position: int) -> list[int]:
        """Returns the positions of the column's categories that have a column of their own."""
        known = set(self.known[position])
        return [place for place, value in enumerate(self.columns[position].categories or ()) if value in known]

    def outputs(self, position: int) -> list[Column]:
        is_flag = self.unknown == "zeros" and self._is_typed
        return [self.columns[position].derive(f"={_text(v)}", is_flag=is_flag) for v in self.known[position]]


def _text(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
