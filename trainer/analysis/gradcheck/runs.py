"""The gradient check of a run's network and loss."""

from typing import Any

from torch import nn

from trainer.analysis.gradcheck.checking import check_gradients
from trainer.analysis.gradcheck.report import Report
from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.core.modules import copy_of
from trainer.core.randomness import fork_rng
from trainer.networks.objective import Objective
from trainer.registry.tree import Registry


def check_run(registry: Registry, rows: int, **options: Any) -> Report:
    """Checks the network together with the loss, on the first training rows. `options` are `check_gradients`'s."""
    data, loss = registry["data.train.self"], registry["loss.self"]
    if not getattr(data, "is_repeatable", True):
        raise UsageError("it would use up a batch of the training iterator; give a list or a DataLoader")
    with fork_rng():
        batch = next(data.batches(rows))
    objective = Objective(copy_of(loss).cpu().double() if isinstance(loss, nn.Module) else loss)
    targets = map_tensors(lambda t: t.cpu().double() if t.is_floating_point() else t.cpu(), batch.targets)
    network = registry["network.self"]
    return check_gradients(
        network, batch.inputs, forward=lambda net, inputs: objective(net, inputs, targets).loss, **options
    )
