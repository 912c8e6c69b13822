"""The rules that say how torch's operations are computed natively. Importing a file of them adds them to `RULES`."""

from trainer.native.planning.rules import (  # noqa: F401
    copies,
    indexing,
    losses,
    norms,
    pointwise,
    products,
    recurrent,
    reductions,
    windows,
)
from trainer.native.planning.rules.table import RULES

__all__ = ["RULES"]
