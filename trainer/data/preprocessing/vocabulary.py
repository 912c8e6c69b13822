"""The preprocessor that numbers the tokens of prose for an embedding bag."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.core.arguments import Count, checked
from trainer.core.errors import UsageError
from trainer.data.preprocessing.preprocessor import Preprocessor
from trainer.data.schema import TOKEN_HASHES, Column


class Vocabulary(Preprocessor):
    """Gives a code to each of a text column's `size` commonest tokens that are in at least `min_count` training rows.

    Any other token gets the code 0, which the network passes over.
    """

    @checked
    def __init__(self, min_count: Count = 3, size: Count = 30_000) -> None:
        self.min_count = min_count
        self.size = size

    def takes(self, column: Column, among: Sequence[Column]) -> bool:
        return column.is_token and not column.codes

    def fit(self, values: Tensor) -> None:
        self.slots = [len(list(each)) for _, each in itertools.groupby(self.columns, lambda each: each.source_name)]
        self.hashes = [self._commonest(each) for each in values.split(self.slots, 1)]
        vars(self).pop("_tables", None)

    def _extend(self, values: Tensor) -> None:
        found = map(self._commonest, values.split(self.slots, 1))
        added = [new[~torch.isin(new, old)] for old, new in zip(self.hashes, found, strict=True)]
        self.hashes = list(map(torch.cat, zip(self.hashes, added, strict=True)))
        vars(self).pop("_tables", None)

    def _commonest(self, tokens: Tensor) -> Tensor:
        rows = tokens.nan_to_num(0).int().flatten().bincount(minlength=2)
        rows[0] = 0
        common = (rows >= self.min_count).nonzero().flatten()
        kept = common[rows[common].argsort(descending=True, stable=True)[: self.size]]
        return kept.sort().values.int()

    @functools.cached_property
    def _tables(self) -> list[Tensor]:
        return self._make_tables()

    def _make_tables(self) -> list[Tensor]:
        """Returns each hash's code, for each text column."""
        codes = [torch.arange(1.0, len(each) + 1) for each in self.hashes]
        return [
            torch.zeros(TOKEN_HASHES).index_put((at.long(),), code) for at, code in zip(self.hashes, codes, strict=True)
        ]

    def transform(self, values: Tensor) -> Tensor:
        blocks = torch.where(values == values, values, 0).clamp(0, TOKEN_HASHES - 1).long().split(self.slots, 1)
        tables = self._make_tables() if torch.compiler.is_exporting() else self._tables  # They would fill the file.
        return torch.cat([table[each] for table, each in zip(tables, blocks, strict=True)], 1).to(values.dtype)

    def outputs(self, position: int) -> list[Column]:
        text = sum(end <= position for end in itertools.accumulate(self.slots))
        return [self.columns[position].derive("", codes=len(self.hashes[text]) + 1, is_token=True)]

    def inverse(self, values: Tensor) -> Tensor:
        raise UsageError("tokens cannot be turned back into text")
