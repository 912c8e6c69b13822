"""Finds the step that wrecked the weights. A loss that is not finite shows only the consequence."""

from collections.abc import Sequence

import numpy as np

from trainer.data.batching.batchers import Batcher

_JUMP = 10  # A loss has jumped if it is this many times the usual one before it.


def first_jump(losses: Sequence[float]) -> int | None:
    """Returns the position of the first loss that jumped and from which the later ones never came back.

    >>> first_jump([2.0, 90.0, 1.5, 1.0]), first_jump([2.0, 1.5, 4e3, 9e9])
    (None, 2)
    """
    sizes = np.abs(np.asarray(losses, np.float64))
    for position in range(1, len(sizes)):
        usual = np.median(sizes[max(0, position - 20) : position])
        if usual > 0 and sizes[position] > _JUMP * usual and sizes[position:].min() > _JUMP * usual / 2:
            return position
    return None


def describe_origin(losses: Sequence[float], last_step: int, batcher: Batcher, back: int) -> str:
    """Returns a sentence that names the steps to suspect, or nothing if no update has been made.

    `losses` are the latest finite ones, up to that of `last_step`, which lies `back` steps before the batcher's.
    """
    if not last_step:
        return ""
    if (position := first_jump(losses)) is None:
        return f" The weights are from the update of step {last_step}, which had {batcher.place(back)}."
    distance = len(losses) - 1 - position
    step = last_step - distance
    return (
        f" The trouble began at step {step}, which had {batcher.place(back + distance)}: its loss rose from "
        f"{losses[position - 1]:.3g} to {losses[position]:.3g}. Either those samples or the update of step {step - 1}, "
        f"which had {batcher.place(back + distance + 1)}, wrecked the weights."
    )
