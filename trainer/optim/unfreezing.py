"""Handles parameters that are unfrozen in mid-run, although the optimizer was made without them."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import LBFGS

from trainer.core.containers import HALF_DTYPES
from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.optim.closures import is_builtin
from trainer.optim.optimizer import ScheduledOptimizer
from trainer.optim.state import create_state


class UnfrozenParameters:
    """Remembers the frozen parameters that are in no optimizer, so that they can learn once they are unfrozen."""

    def __init__(self, network: nn.Module, optimizers: Sequence[ScheduledOptimizer]) -> None:
        self._network = network
        self._optimizers = optimizers
        self._left_out: dict[str, Tensor] = {}  # frozen, and in no optimizer
        # These are all frozen, since a network with a half-precision weight that learns is made float32.
        self._half_precision = {name: p for name, p in network.named_parameters() if p.dtype in HALF_DTYPES}
        self.track_frozen()

    def _optimized(self) -> set[Tensor]:
        return {parameter for each in self._optimizers for parameter in each.parameters()}

    def track_frozen(self) -> None:
        """Starts to track each parameter that is frozen at this point and in no optimizer."""
        optimized = self._optimized()
        for name, parameter in self._network.named_parameters():
            if not parameter.requires_grad and parameter not in optimized:
                self._left_out[name] = parameter

    def add_to_optimizer(self) -> None:
        """Puts the parameters that have been unfrozen in the optimizer's first group, or raises if that may fail."""
        for name, parameter in self._half_precision.items():
            if parameter.requires_grad and parameter.dtype in HALF_DTYPES:
                raise UsageError(
                    f"layers.{name} was thawed in half precision, in which most updates would be lost; "
                    "call network.float() before making the Trainer"
                )
        if not self._left_out:
            return
        unfrozen = {name: parameter for name, parameter in self._left_out.items() if parameter.requires_grad}
        if not unfrozen:
            return
        optimized = self._optimized()
        if missing := {name: parameter for name, parameter in unfrozen.items() if parameter not in optimized}:
            self._add_to_first_group(missing)
        for name in unfrozen:
            del self._left_out[name]

    def _add_to_first_group(self, parameters: dict[str, Tensor]) -> None:
        optimizer = self._optimizers[0].optimizer
        names = listed((f"layers.{name}" for name in parameters), 4)
        kind = type(optimizer)
        takes_any_parameter = is_builtin(optimizer) and kind is not LBFGS and kind.__name__ != "Muon"
        if len(self._optimizers) > 1 or not takes_any_parameter:
            raise UsageError(
                f"{names} was thawed, but is in no optimizer and would not learn; "
                "make the optimizer with the frozen parameters too"
            )
        group = optimizer.param_groups[0]
        group["params"] += parameters.values()
        group.get("param_names", []).extend(parameters)
        create_state(optimizer)
        logger.warning(f"{names} was thawed but not in the optimizer; it now learns with the first group")
