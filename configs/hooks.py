"""A sample hook. A config names it as `type = "hooks.py:HalveRate"`."""

from trainer import Hook, Registry


class HalveRate(Hook):
    """Lowers the learning rate when the validation loss has not improved for three epochs."""

    every = "1 epoch"
    when = "plateau(scores.validation.loss, 3)"
    writes = ("optimizer.lr",)

    def __init__(self, factor: float = 0.5) -> None:
        self.factor = factor

    def invoke(self, registry: Registry) -> None:
        registry["optimizer.lr"] *= self.factor
