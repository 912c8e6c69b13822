"""Finds where a loss that is not finite came from."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainer.core.errors import RunError
from trainer.data.batches import Batch
from trainer.engines.step import Precision
from trainer.networks.objective import Objective


def _is_bad(value: Any) -> bool:
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    return any(t.is_floating_point() and not bool(t.isfinite().all()) for t in tensors)


def _culprit(network: nn.Module, objective: Objective, precision: Precision, batch: Batch) -> str | None:
    for what, value in (("inputs", batch.inputs), ("targets", batch.targets)):
        if _is_bad(value):
            return f"the batch's {what} are not finite; mend the data"
    faults: list[str] = []

    def watch(name: str, module: nn.Module) -> Any:
        def look(_: object, __: object, output: Any) -> None:
            if _is_bad(output):
                bad = [n for n, p in module.named_parameters(recurse=False) if _is_bad(p)]
                detail = f"its {bad[0]} is not finite" if bad else "its output is not finite"
                where = f"layers.{name}" if name else "the network's own forward"
                faults.append(f"the first layer at fault is {where}: {detail}; try a lower lr")

        return module.register_forward_hook(look)

    handles = [watch(name, module) for name, module in network.named_modules()]
    try:
        with torch.no_grad(), precision.autocast():
            objective(network, batch.inputs, batch.targets)
    finally:
        for handle in handles:
            handle.remove()
    return faults[0] if faults else None


def non_finite_loss(
    network: nn.Module, objective: Objective, precision: Precision, step: int, loss: float, batches: list[Batch]
) -> RunError:
    found = next(filter(None, (_culprit(network, objective, precision, batch) for batch in batches)), None)
    cause = found or "every layer's output is finite, so it arose in the loss; try a lower lr"
    return RunError(f"the loss is {loss} at step {step}, which was not applied: {cause}")
