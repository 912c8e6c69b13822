"""The merger that takes an elementwise maximum."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.mergers.merger import Merger


class MaxMerger(Merger):
    """Takes the largest value of each element."""

    is_elementwise = True
    reads_in_turn = True

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        return functools.reduce(torch.maximum, tensors)
