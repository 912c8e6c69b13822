"""The gradient check of a run's network and loss."""

from typing import Any

from torch import nn

from trainer.analysis.gradcheck.module_check import check_gradients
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
        objective = Objective(_float64_loss(loss))

        def forward(module: nn.Module, inputs: Any) -> Any:
            return objective(module, inputs, targets).loss

        return check_gradients(network, batch.inputs, forward=forward, **settings)

    losses = registry.select("losses.*.self")
    if len(losses) < 2:
        return check(registry["loss.self"], **options)
    # With several losses, each is meant to reach only the parameters that its optimizers train.
    chosen = registry.select(options.get("parameters", "layers.**"))
    only_parameters = dict.fromkeys(("feedback", "activations", "frozen", "alive"), False)
    reports = []
    for path, loss in losses.items():
        trained = _ids_of_parameters_trained_by(registry, path.split(".")[1])
        names = [name for name, value in chosen.items() if id(value) in trained]
        if names:
            reports.append(check(loss, **(options | only_parameters | {"parameters": names})))
    if not reports:
        raise UsageError("parameters matches nothing that an optimizer trains")
    for other in reports[1:]:
        reports[0].comparisons += other.comparisons
        reports[0].culprits += other.culprits
    return reports[0]


def _float64_loss(loss: Any) -> Any:
    """Returns a float64 copy on the CPU of a loss that is a module or wraps one, and any other loss as it is."""
    inner = getattr(loss, "function", loss)
    if not isinstance(inner, nn.Module):
        return loss
    copy = copy_of(inner).cpu().double()
    return copy if inner is loss else BatchLoss(copy)


def _ids_of_parameters_trained_by(registry: Registry, loss_name: str) -> set[int]:
    ids: set[int] = set()
    for optimizer in registry.select("optimizers.*").values():
        if optimizer["loss"] == loss_name:
            for group in optimizer["self"].param_groups:
                ids.update(map(id, group["params"]))
    return ids
