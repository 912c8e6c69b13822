"""The preprocessor that fills in missing values."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from trainer.core.arguments import checked
from trainer.core.errors import UsageError
from trainer.core.feature_layout import join_features, take_features
from trainer.data.preprocessing.preprocessor import Features, Preprocessor, as_floating
from trainer.data.schema import Column


class Impute(Preprocessor):
    """Fills missing values with `value`, or by `strategy`. Text gets its most frequent value.

    With `indicator`, a number that is missing in any training row gains a column that says where.
    Text is then left alone.
    """

    indicator = False
    flagged: Sequence[int] = ()  # the positions of the features that gain a column

    @checked
    def __init__(
        self,
        strategy: Literal["mean", "median", "most_frequent"] = "mean",
        value: float | None = None,
        features: Features = None,
        indicator: bool = False,
    ) -> None:
        self.strategy = strategy
        self.value = value
        self.features = features
        self.indicator = indicator

    def takes(self, column: Column, among: Sequence[Column]) -> bool:
        return not column.is_token and not (self.indicator and column.categories is not None)

    def fit(self, values: Tensor) -> None:
        rows = as_floating(values).reshape(-1, values.shape[-1])
        self.fill = torch.stack([self._fill_value(rows[:, i], c) for i, c in enumerate(self.columns)])
        self.flagged = rows.isnan().any(0).nonzero().flatten().tolist() if self.indicator else []

    def _fill_value(self, values: Tensor, column: Column) -> Tensor:
        if self.value is not None and column.categories is None:
            return torch.tensor(self.value, dtype=torch.float64)
        present = values[values == values].double()
        if not len(present) and self.indicator:
            return torch.tensor(0, dtype=torch.float64)
        if not len(present):
            raise UsageError(f"column {column.name} is empty in every training row; ignore it")
        if column.categories is not None or self.strategy == "most_frequent":
            kinds, counts = present.unique(return_counts=True)
            return kinds[counts.argmax()]  # type: ignore[no-any-return]
        if self.strategy == "mean":
            return present.mean()
        return (present.median() - (-present).median()) / 2  # torch's median is the lower of the two middle values.

    def transform(self, values: Tensor) -> Tensor:
        is_missing = values != values
        filled = torch.where(is_missing, self.fill.to(values), values)
        if not self.flagged:
            return filled
        flags = take_features(is_missing, self.flagged).to(filled.dtype)
        flag_positions = {feature: len(self.columns) + number for number, feature in enumerate(self.flagged)}
        order = []  # Each flag goes right after its feature.
        for feature in range(len(self.columns)):
            order.append(feature)
            if feature in flag_positions:
                order.append(flag_positions[feature])
        return take_features(join_features([filled, flags]), order)

    def inverse(self, values: Tensor) -> Tensor:
        kept = [i + sum(each < i for each in self.flagged) for i in range(len(self.columns))]
        return values[..., kept] if self.flagged else values

    def outputs(self, position: int) -> list[Column]:
        column = self.columns[position]
        return [column, column.derive(".missing", is_flag=True)] if position in self.flagged else [column]
