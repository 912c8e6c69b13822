"""Parameters that are thawed in mid-run, although the optimizer was made without them."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import LBFGS

from trainer.core.containers import HALVES
from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.optim.state import create_state
from trainer.optim.stepping import is_torchs


class Thawing:
    def __init__(self, network: nn.Module, optimizers: Sequence[ScheduledOptimizer]) -> None:
        self._network, self._optimizers = network, optimizers
        self._left_out: dict[str, Tensor] = {}  # frozen, and in no optimizer
        self._halves = {name: p for name, p in network.named_parameters() if p.dtype in HALVES}  # all are frozen
        self.note_frozen()

    def _owned(self) -> set[Tensor]:
        return {parameter for each in self._optimizers for parameter in each.parameters()}

    def note_frozen(self) -> None:
        owned = self._owned()
        self._left_out |= {n: p for n, p in self._network.named_parameters() if not p.requires_grad and p not in owned}

    def adopt(self) -> None:
        """Puts those that have been thawed in the optimizer's first group, where that is sure to work."""
        if self._halves and (halves := [n for n, p in self._halves.items() if p.requires_grad and p.dtype in HALVES]):
            raise UsageError(
                f"layers.{halves[0]} was thawed in half precision, in which most updates would be lost; "
                "call network.float() before making the Trainer"
            )
        if not (thawed := {name: p for name, p in self._left_out.items() if p.requires_grad}):
            return
        owned, optimizer = self._owned(), self._optimizers[0].optimizer
        if idle := {name: parameter for name, parameter in thawed.items() if parameter not in owned}:
            names = listed((f"layers.{name}" for name in idle), 4)
            is_general = is_torchs(optimizer) and type(optimizer) is not LBFGS and type(optimizer).__name__ != "Muon"
            if len(self._optimizers) > 1 or not is_general:
                raise UsageError(
                    f"{names} was thawed, but is in no optimizer and would not learn; "
                    "make the optimizer with the frozen parameters too"
                )
            group = optimizer.param_groups[0]
            group["params"] += idle.values()
            group.get("param_names", []).extend(idle)
            create_state(optimizer)
            logger.warning(f"{names} was thawed but not in the optimizer; it now learns with the first group")
        self._left_out = {name: parameter for name, parameter in self._left_out.items() if name not in thawed}
