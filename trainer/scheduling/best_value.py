"""The rule by which a value improves, which `EarlyStop` and the `plateau`, `new_max` and `new_min` conditions share."""

import math
from dataclasses import dataclass


@dataclass
class BestValue:
    """The best of a series of values, and how many have come since. `mode` is "min" or "max".

    >>> loss = BestValue("min")
    >>> [loss.update(value) for value in (3.0, 2.0, 2.5, 2.0)]
    [True, True, False, False]
    >>> loss.best, loss.waited
    (2.0, 2)
    """

    mode: str
    best: float | None = None
    waited: int = 0

    def update(self, value: float, min_delta: float = 0) -> bool:
        """Takes the next value, and returns whether it beats the best by more than `min_delta`. NaN never does."""
        if self.best is None:
            is_better = not math.isnan(value)
        elif self.mode == "max":
            is_better = value > self.best + min_delta
        else:
            is_better = value < self.best - min_delta
        if is_better:
            self.best = value
            self.waited = 0
        else:
            self.waited += 1
        return is_better
