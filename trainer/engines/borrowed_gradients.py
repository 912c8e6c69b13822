"""Lets each parameter's `grad` be a replay's own memory, and notices when the user's code has kept one."""

import operator
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from trainer.native.tensors import is_plain

_GRAD = operator.attrgetter("grad")


class BorrowedGradients:
    """The next pass overwrites these gradients, where torch would have made new ones."""

    def __init__(self, parameters: Sequence[Tensor], gradients: list[Tensor | None]) -> None:
        self._parameters = parameters
        self._gradients = gradients
        self._tensors = [each for each in gradients if each is not None and is_plain(each)]
        self._storages = [each.untyped_storage()._cdata for each in self._tensors]
        self._references: tuple[int, int] | None = None  # while only the parameters and the replay have them
        self.is_assigned = False  # whether they have been given to the parameters, and not been taken back
        self.are_in_place = False  # whether each parameter still had its own when `are_kept` last looked

    def assign(self) -> None:
        for parameter, gradient in self._pairs():
            if parameter.grad is not gradient:
                parameter.grad = gradient
        self.is_assigned = True

    def note_references(self) -> None:
        """It must be called after `assign`, before the user's code runs."""
        self._references = self._references or self._count_references()

    def _count_references(self) -> tuple[int, int]:
        return sum(map(sys.getrefcount, self._tensors)), sum(map(torch._C._storage_Use_Count, self._storages))

    def are_kept(self) -> bool:
        """Returns whether something else has one of the gradients, or a view of one."""
        self.are_in_place = all(map(operator.is_, map(_GRAD, self._parameters), self._gradients))
        if self.are_in_place:
            return self._count_references() != self._references
        # The counts hold only while each parameter has its own gradient, so the others are set aside.
        others = {each: each.grad for each, own in self._pairs() if each.grad is not own}
        self.assign()
        is_kept = self._count_references() != self._references
        swap_gradients(list(others), list(others.values()))
        return is_kept

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        return zip(self._parameters, self._gradients, strict=True)

    def note_cleared(self) -> None:
        self.is_assigned = False
        self.are_in_place = False

    def copy_out(self) -> None:
        """Gives memory of its own to each `grad` that is still one of these."""
        self.note_cleared()
        for parameter, gradient in self._pairs():
            if gradient is not None and parameter.grad is gradient:
                parameter.grad = gradient.clone()


def swap_gradients(parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Gives each parameter another `grad`, and returns those that they had."""
    earlier = [parameter.grad for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return earlier


@contextmanager
def gradients_set_aside(parameters: Sequence[Tensor]) -> Iterator[None]:
    """The block begins without gradients, and those that it takes are dropped."""
    earlier = swap_gradients(parameters, [None] * len(parameters))
    try:
        yield
    finally:
        swap_gradients(parameters, earlier)
