"""Checks of the weights after a run's last step."""

from torch import nn

from trainer.core.errors import RunError, TroubleError
from trainer.core.names import counted
from trainer.core.signals import STOP_SIGNALS
from trainer.data.batching.batchers import Batcher
from trainer.distributed.workers import Workers
from trainer.engines.diagnosis import FiniteWeights
from trainer.engines.divergence import describe_origin
from trainer.engines.epoch_losses import EpochLosses
from trainer.engines.loss_scaling import LossScale
from trainer.scheduling.state import Counters, Status
from trainer.training.startup_warnings import has_trainable_parameters

_INTERRUPTIONS = (*(each.name for each in STOP_SIGNALS), "trainer stop")  # values of `run.stop_reason`


def check_weights_finite(
    find_non_finite: FiniteWeights, step: int, batcher: Batcher, losses: EpochLosses, has_stepped: bool
) -> None:
    """Raises if a weight is NaN or infinite. With `has_stepped`, the message also describes the last step."""
    problem = find_non_finite()
    if not problem:
        return
    details = ""
    if has_stepped:
        details = f" The step had {batcher.place()}."
        details += describe_origin(losses.recent(), step, batcher, 0)
    raise TroubleError(f"{problem} after step {step}; try a lower lr.{details}")


def check_weights_changed(
    network: nn.Module, counters: Counters, status: Status, workers: Workers, scale: LossScale
) -> None:
    """Raises if the run has come to its end with its first weights. A run that was interrupted may still learn."""
    if not counters.step or status.stop_reason in _INTERRUPTIONS:
        return
    if any(workers.gather(counters.has_learnt)):
        return
    if scale.skipped:
        cause = 'the gradients overflowed in float16 each time; train for longer, or use precision = "bfloat16"'
    elif not has_trainable_parameters(network):
        cause = "every parameter is frozen; thaw those that should learn"
    else:
        cause = "no gradient reached an optimizer; look for a detach() or a no_grad() before the loss"
    raise RunError(f"none of the run's {counted(counters.step, 'step')} changed a weight, because {cause}")
