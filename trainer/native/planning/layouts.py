"""Keeps a buffer's elements in another order than torch did, such as with the channels last."""

from collections.abc import Sequence

from trainer.native.graph import View, dense_strides


class Layout:
    """The order that was chosen for a buffer, which `whole` covered densely when it was recorded."""

    def __init__(self, whole: View, order: Sequence[int]) -> None:
        self.recorded = whole
        self.actual = whole.with_axes(whole.shape, dense_strides(whole.shape, order))
        # Each axis has its size and its recorded and actual strides. Neighbours in both orders are one.
        self._axes: list[tuple[int, int, int]] = []
        for axis in whole.order:
            size = whole.shape[axis]
            actual = self.actual.strides[axis]
            if size == 1:
                continue
            if self._axes and self._axes[-1][2] == size * actual:
                size *= self._axes.pop()[0]
            self._axes.append((size, whole.strides[axis], actual))

    def translate(self, view: View) -> View | None:
        """Returns where a recorded view's elements really lie, or None if no strides can say that."""
        if view.dtype is not self.recorded.dtype:
            return None
        reach = [view.offset // recorded % size for size, recorded, _ in self._axes]  # the last index on each axis
        offset = sum(index * actual for index, (_, _, actual) in zip(reach, self._axes, strict=True))
        strides = []
        for size, stride in zip(view.shape, view.strides, strict=True):
            if size == 1 or stride == 0:
                strides.append(0)
                continue
            axis = next(axis for axis, (_, recorded, _) in enumerate(self._axes) if recorded <= stride)
            length, recorded, actual = self._axes[axis]
            step, rest = divmod(stride, recorded)
            reach[axis] += (size - 1) * step
            if rest or reach[axis] >= length:
                return None
            strides.append(step * actual)
        return View(view.buffer, view.dtype, offset, view.shape, tuple(strides))


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def order_following(result: View, operand: View) -> list[int]:
    """Returns an order for the axes of `result` that has the same ones innermost as `operand` has."""
    recorded = result.order
    long = [axis for axis in recorded if result.shape[axis] > 1 and operand.shape[axis] > 1 and operand.strides[axis]]
    if not long:
        return recorded
    inner = [axis for axis in long if operand.strides[axis] < operand.strides[long[-1]]]
    return [axis for axis in recorded if axis not in inner] + inner
