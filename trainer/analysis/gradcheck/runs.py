"""The gradient check of a run's network and loss."""

from typing import Any

from torch import nn

from trainer.analysis.gradcheck.checking import check_gradients
from trainer.analysis.gradcheck.report import Report
from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.core.modules import copy_of
from trainer.core.randomness import fork_rng
from trainer.networks.objective import BatchLoss, Objective
from trainer.registry.tree import Registry


def check_run_gradients(registry: Registry, rows: int, **options: Any) -> Report:
    """Checks the network together with the loss, on the first training rows. `options` are `check_gradients`'s."""
    data = registry["data.train.self"]
    if not getattr(data, "is_repeatable", True):
        raise UsageError("it would use up a batch of the training iterator; give a list or a DataLoader")
    with fork_rng():
        batch = next(data.batches(rows))
    targets = map_tensors(lambda t: t.cpu().double() if t.is_floating_point() else t.cpu(), batch.targets)
    network = registry["network.self"]

    def check(loss: Any, **settings: Any) -> Report:
        if isinstance(inner := getattr(loss, "function", loss), nn.Module):
            loss = copy_of(inner).cpu().double() if inner is loss else BatchLoss(copy_of(inner).cpu().double())
        objective = Objective(loss)
        return check_gradients(network, batch.inputs, forward=lambda n, x: objective(n, x, targets).loss, **settings)

    if len(losses := registry.select("losses.*.self")) < 2:
        return check(registry["loss.self"], **options)
    # Each loss is meant to reach only what its optimizers train.
    chosen = registry.select(options.get("parameters", "layers.**"))
    only = dict.fromkeys(("feedback", "activations", "frozen", "alive"), False)
    reports = []
    for path, loss in losses.items():
        followers = [o["self"] for o in registry.select("optimizers.*").values() if o["loss"] == path.split(".")[1]]
        own = {id(p) for optimizer in followers for group in optimizer.param_groups for p in group["params"]}
        if names := [name for name, value in chosen.items() if id(value) in own]:
            reports.append(check(loss, **options | only | {"parameters": names}))
    if not reports:
        raise UsageError("parameters matches nothing that an optimizer trains")
    for other in reports[1:]:
        reports[0].comparisons += other.comparisons
        reports[0].culprits += other.culprits
    return reports[0]
