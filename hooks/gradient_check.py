"""Checks gradients during a run."""

import copy
from typing import Any

from loguru import logger
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainer.arguments import Count, checked
from trainer.construction import checked_arguments
from trainer.errors import RunError, UsageError
from trainer.gradcheck.checking import check_gradients
from trainer.gradcheck.report import Report
from trainer.networks.objective import Objective
from trainer.randomness import private_randomness
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook


def check_run(registry: Registry, rows: int, **options: Any) -> Report:
    """Checks the network together with the loss, on the first training rows."""
    data, loss = registry["data.train.self"], registry["loss.self"]
    if not getattr(data, "is_repeatable", True):
        raise UsageError("it would use up a batch of the training iterator; give a list or a DataLoader")
    with private_randomness():
        batch = next(data.batches(rows))
    objective = Objective(copy.deepcopy(loss).cpu().double() if isinstance(loss, nn.Module) else loss)
    targets = tree_map_only(Tensor, lambda t: t.cpu().double() if t.is_floating_point() else t.cpu(), batch.targets)
    network = registry["network.self"]
    return check_gradients(
        network, batch.inputs, forward=lambda net, inputs: objective(net, inputs, targets)[1], **options
    )


class GradientCheck(Hook):
    """Publishes `shared.<name>.passed` and `.culprits`. `settings` go to `check_gradients`."""

    every = "start"
    reads = ("network.self", "loss.self", "data.train.self")

    @checked
    def __init__(self, rows: Count = 4, stop_on_failure: bool = True, **settings: Any) -> None:
        self.rows, self.stop_on_failure = rows, stop_on_failure
        self._settings = checked_arguments(check_gradients, settings, None, skip=1)

    def setup(self, registry: Registry) -> None:
        if self.background:
            raise UsageError("it seeds the generators that training uses, so it cannot run in the background")
        self.writes = (f"shared.{self.name}.passed", f"shared.{self.name}.culprits")

    def invoke(self, registry: Registry) -> None:
        report = check_run(registry, self.rows, **self._settings)
        registry[self.writes[0]], registry[self.writes[1]] = report.passed, report.culprits
        if report.passed:
            logger.info(f"step {registry['run.step']}: gradient check {report.verdict}")
        else:
            logger.error(f"step {registry['run.step']}: gradient check\n{report}")
        if not report.passed and self.stop_on_failure:
            raise RunError(f"the gradient check {report.verdict}")
