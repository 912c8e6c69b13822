"""Finds the step that wrecked the weights. A loss that is not finite shows only the consequence."""

from collections.abc import Sequence

import numpy as np

from trainer.data.batching.batchers import Batcher
from trainer.engines.spikes import onset_of


def describe_origin(losses: Sequence[float], last_step: int, batcher: Batcher, back: int) -> str:
    """Returns a sentence that names the steps to suspect, or nothing if no update has been made.

    `losses` are the latest finite ones, up to that of `last_step`, which lies `back` steps before the batcher's.
    """
    if not last_step:
        return ""
    if (position := onset_of(np.array([*losses, np.inf]), None, len(losses))) == len(losses):
        return f" The weights are from the update of step {last_step}, which had {batcher.place(back)}."
    distance = len(losses) - 1 - position
    step = last_step - distance
    return (
        f" The trouble began at step {step}, which had {batcher.place(back + distance)}: its loss rose from "
        f"{losses[position - 1]:.3g} to {losses[position]:.3g}. Either those samples or the update of step {step - 1}, "
        f"which had {batcher.place(back + distance + 1)}, wrecked the weights."
    )
