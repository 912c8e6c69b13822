"""Keeps an evenly spread sample of a validation pass, in bounded memory."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trainer.engines.evaluation import Evaluated

_MOST_VALUES, _MOST_PICTURES, _MOST_PIXELS = 2**21, 256, 2**22
_MOST_OF_A_ROW = 2**16  # a language model's logits are not kept
_SPREAD = (5**0.5 - 1) / 2  # its multiples are even in 0..1, and follow no period that the data may have


class _Rows:
    """Row n is kept while the fraction of n times `_SPREAD` is below `share`, which halves when there are too many."""

    def __init__(self, most: int) -> None:
        self._most, self.share, self.count, self.seen = most, 1.0, 0, 0
        self.parts: list[tuple[Tensor | range, dict[str, Tensor]]] = []  # the rows' numbers, and their values

    def _thinned(self, numbers: Tensor | range, values: dict[str, Tensor]) -> tuple[Tensor | range, dict[str, Tensor]]:
        if self.share == 1:
            return numbers, values
        numbers = torch.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
        (places,) = ((numbers.double() * _SPREAD).frac() < self.share).nonzero(as_tuple=True)
        return numbers[places], {name: each[places.to(each.device)] for name, each in values.items()}

    def add(self, values: dict[str, Tensor], rows: int) -> None:
        new, self.seen = [self._thinned(range(self.seen, self.seen + rows), values)], self.seen + rows
        self.parts += [part for part in new if len(part[0])]
        self.count += len(new[0][0])
        if self.count > self._most:
            self.thin(self.share / 2)

    def thin(self, share: float) -> None:
        while self.share > share or self.count > self._most:
            self.share /= 2
            self.parts = [self._thinned(*part) for part in self.parts]
            self.count = sum(len(numbers) for numbers, _ in self.parts)


def _joined(rows: list[_Rows]) -> dict[str, Tensor]:
    """Those of several workers, each thinned alike."""
    for each in rows:
        each.thin(min(other.share for other in rows))
    parts = [values for each in rows for _, values in each.parts]
    return {name: torch.cat([part[name].cpu() for part in parts]) for name in (parts[0] if parts else ())}


def _is_picture(inputs: Any) -> bool:
    if not (isinstance(inputs, Tensor) and inputs.ndim in (3, 4) and inputs.layout is torch.strided):
        return False
    is_square = inputs.is_floating_point() and inputs.shape[1] == inputs.shape[2]  # otherwise it may be a sequence
    return min(inputs.shape[-2:]) > 3 and (inputs.shape[1] in (1, 3) if inputs.ndim == 4 else is_square)


class Sample:
    """One worker's part. Each position of a sequence or a picture counts as a row, with its values on the last axis."""

    def __init__(self) -> None:
        self._rows: _Rows | None = None
        self._pictures: _Rows | None = None
        self.link, self.ignore_index, self.is_usable = "none", -100, True

    def watching(self, batches: Iterable[Evaluated]) -> Iterator[Evaluated]:
        for batch in batches:
            if self.is_usable:
                self.is_usable = False
                with suppress(RuntimeError, IndexError, ValueError):  # only scorers make demands of a network's outputs
                    self.is_usable = self._add(batch)
            yield batch

    def _add(self, batch: Evaluated) -> bool:
        outputs, targets = batch.outputs, batch.targets
        targets = targets[0] if batch.sample_weights is not None and not isinstance(targets, Tensor) else targets
        if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor) and outputs.is_floating_point()):
            return False
        if not len(outputs) or outputs[0].numel() > _MOST_OF_A_ROW:
            return not len(outputs)
        predictions, axis = batch.predictions(batch.class_axis), batch.class_axis
        if predictions.ndim == 1:
            predictions, axis = predictions[:, None], 1
        width = predictions.shape[axis]
        values = {"predictions": predictions.movedim(axis, -1).reshape(-1, width)}
        rows = len(values["predictions"])
        is_alike = targets.shape == predictions.shape
        values["targets"] = targets.movedim(axis, -1).reshape(rows, width) if is_alike else targets.reshape(rows)
        if batch.sample_weights is not None:
            values["weights"] = batch.sample_weights.repeat_interleave(rows // len(outputs))
        self.link, self.ignore_index = batch.link, batch.ignore_index
        self._rows = self._rows or _Rows(max(1, _MOST_VALUES // max(4, width)))
        self._rows.add(values, rows)
        if _is_picture(batch.inputs) and len(batch.inputs) == rows:
            self._pictures = self._pictures or _Rows(
                max(8, min(_MOST_PICTURES, _MOST_PIXELS // batch.inputs[0].numel()))
            )
            self._pictures.add(values | {"inputs": batch.inputs}, rows)
        return True


def rows_of(samples: list[Sample]) -> tuple[dict[str, Tensor], int]:
    """The `predictions`, `targets` and any `weights` that were kept, and how many rows there were."""
    rows = [each._rows for each in samples if each._rows]
    return _joined(rows) if all(each.is_usable for each in samples) else {}, sum(each.seen for each in rows)


def pictures_of(samples: list[Sample]) -> dict[str, Tensor]:
    """Fewer rows, with their `inputs`."""
    return _joined([each._pictures for each in samples if each._pictures])
