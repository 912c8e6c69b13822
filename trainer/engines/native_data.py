"""The training arrays as the kernels read them, kept in step with the user's own."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.native.tensors import UnsupportedError, samples

_MOST_COPIED = 2**18  # elements at a time, which take a small part of a call's time


class NativeData:
    """The training arrays, with a copy of each that has another type or layout than the kernels need.

    A write through numpy or `.data` leaves no sign on a tensor, and comparing whole arrays after every hook would
    take too long. So the rows of a copy are copied again just before the steps that use them.
    """

    def __init__(self, originals: Sequence[Tensor], conformed: Sequence[Tensor]) -> None:
        """Takes each of `originals` and, in `conformed`, its values in the type and shape that the program needs."""
        self._originals = originals
        self._layouts = [(each.data_ptr(), each.stride()) for each in originals]
        self.arrays = [samples(each) for each in conformed]
        self._copies = [
            (original.detach(), array)
            for original, array in zip(originals, self.arrays, strict=True)
            if array.ctypes.data != original.data_ptr()
        ]
        self._width = sum(copy[0].size for _, copy in self._copies)

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def has_moved(self) -> bool:
        """Returns whether an original has been given other memory."""
        return [(each.data_ptr(), each.stride()) for each in self._originals] != self._layouts

    def max_steps(self, rows_per_step: int) -> int:
        """Returns how many steps' rows to copy at a time."""
        return max(1, _MOST_COPIED // (rows_per_step * self._width))

    def copy_again(self, rows: NDArray[np.int64]) -> None:
        for original, copy in self._copies:
            # numpy is several times faster at so small a job, but has no bfloat16.
            given = original[rows].float().numpy() if original.dtype is torch.bfloat16 else original.numpy()[rows]
            if given.dtype.kind == "f" and copy.dtype.kind == "i" and not (given == given.round()).all():
                raise UnsupportedError("the targets are not whole class numbers")
            copy[rows] = given.reshape(len(rows), *copy.shape[1:])
