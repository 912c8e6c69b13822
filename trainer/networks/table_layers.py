"""The built-in layers for tables: embeddings of their categories and texts."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.core.arguments import Count, Natural
from trainer.core.errors import UsageError
from trainer.core.feature_layout import has_feature_layout, join_features
from trainer.networks.layers import Shape, require_shape

Bag = tuple[Natural, Natural, Count]  # the first of a text's features, the one after its last, and its number of codes


class EmbeddingBag(nn.Module):
    """Adds up a vector for each code of a row, times that code's weight. The code 0 stands for nothing."""

    state_id = "EmbeddingBag"

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(count, size))  # So a code that training never sees adds nothing.

    def forward(self, input: Tensor) -> Tensor:
        """Takes [row, code] or, with weights, [row, 2, code]. Without them, each row's weights have a norm of 1."""
        codes = input if input.ndim == 2 else input[:, 0]
        weights = (codes > 0).to(self.weight.dtype)
        weights = weights * weights.sum(1, keepdim=True).clamp(min=1).rsqrt() if input.ndim == 2 else input[:, 1]
        if torch.compiler.is_exporting():  # ONNX would make a loop over the rows.
            return (functional.embedding(codes.long(), self.weight) * weights[..., None]).sum(1)
        return functional.embedding_bag(codes.long(), self.weight, mode="sum", per_sample_weights=weights)


class Columns(nn.Module):
    """A layer that passes a table's numeric columns through, followed by an embedding of each category and text."""

    state_id = "Columns"

    def __init__(self, counts: Sequence[int], size: int, bags: Sequence[Bag] = ()) -> None:
        super().__init__()
        in_bags = {column for start, stop, _ in bags for column in range(start, stop)}
        are_numbers = [not count and column not in in_bags for column, count in enumerate(counts)]
        runs = itertools.groupby(range(len(counts)), are_numbers.__getitem__)
        self._numbers = [slice(run[0], run[-1] + 1) for is_number, each in runs if is_number and (run := list(each))]
        self._codes = [column for column, count in enumerate(counts) if count]
        self._bags = [slice(start, stop) for start, stop, _ in bags]
        self._width = sum(are_numbers) + size * (len(self._codes) + len(bags))
        if bags:
            self.texts = nn.ModuleList(EmbeddingBag(count, size) for _, _, count in bags)
        if not self._codes:
            return
        # All columns share one embedding matrix, in which each has its own range of rows.
        *starts, total_rows = itertools.accumulate(filter(None, counts), initial=0)
        weight = torch.empty(total_rows, size)
        if not weight.is_meta:  # Arithmetic on the meta device takes seconds to import.
            weight.normal_().mul_(0.1)
            weight[starts] = 0  # Code 0 is an unseen value, which should contribute nothing.
        self.weight = nn.Parameter(weight)
        self.starts = nn.Buffer(torch.tensor(starts, dtype=torch.float32))

    def _output_shape(self, shape: Shape) -> Shape:
        return (self._width,) if self._codes or self._bags else shape

    @torch.no_grad()
    def extend(self, earlier: Any) -> None:
        """Takes the vectors of a layer that knew only the first codes of each column. New ones begin as unseen ones."""
        for parameter in self.parameters():
            parameter.zero_()
        for number in range(len(self._bags)):
            vectors = earlier.texts[number].weight
            self.get_parameter(f"texts.{number}.weight")[: len(vectors)] = vectors
        if self._codes:
            old, new = (each.weight.tensor_split(each.starts[1:].long()) for each in (earlier, self))
            for known, vectors in zip(old, new, strict=True):
                vectors[: len(known)] = known
                vectors[len(known) :] = known[0]

    def forward(self, input: Tensor) -> Tensor:
        if not self._codes and not self._bags:
            return input
        parts = [input[:, run] for run in self._numbers]
        if self._codes:
            parts.append(functional.embedding((input[:, self._codes] + self.starts).long(), self.weight).flatten(1))
        parts += [self.texts[number](input[:, bag]) for number, bag in enumerate(self._bags)]
        if len(parts) == 1:
            return parts[0]
        return join_features(parts) if has_feature_layout(input) else torch.cat(parts, 1)


def columns(input_shape: Shape, size: Count = 8, counts: Sequence[Natural] = (), bags: Sequence[Bag] = ()) -> nn.Module:
    """Builds a `Columns` layer. A config fills in `counts`, each category's number of codes, and the texts' `bags`."""
    require_shape(input_shape, "features")
    fits = len(counts) == input_shape[0] and sum(counts) < 2**24 and all(stop <= len(counts) for _, stop, _ in bags)
    if (counts or bags) and not fits:
        raise UsageError(
            f"it takes the table's {len(counts)} columns, with under 2^24 codes in all; make it the first layer"
        )
    return Columns(counts, size, bags)


def embedding_bag(input_shape: Shape, count: Count, size: Count) -> nn.Module:
    if not input_shape or input_shape[:-1] not in ((), (2,)):
        raise UsageError("it needs samples of (codes) or, with a weight for each, of (2, codes)")
    return EmbeddingBag(count, size)
