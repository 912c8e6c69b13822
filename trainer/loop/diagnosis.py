"""Finds where a loss that is not finite came from."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer.data.batches import Batch
from trainer.errors import RunError
from trainer.loop.parts import Parts


def _is_bad(value: Any) -> bool:
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    return any(t.is_floating_point() and not bool(t.isfinite().all()) for t in tensors)


def _culprit(parts: Parts, batch: Batch) -> str | None:
    for what, value in (("inputs", batch.inputs), ("targets", batch.targets)):
        if _is_bad(value):
            return f"the batch's {what} are not finite; mend the data"
    faults: list[str] = []

    def watch(name: str, module: torch.nn.Module) -> Any:
        def look(_: object, __: object, output: Any) -> None:
            if _is_bad(output):
                bad = [n for n, p in module.named_parameters(recurse=False) if _is_bad(p)]
                detail = f"its {bad[0]} is not finite" if bad else "its output is not finite"
                where = f"layers.{name}" if name else "the network's own forward"
                faults.append(f"the first layer at fault is {where}: {detail}; try a lower lr")

        return module.register_forward_hook(look)

    handles = [watch(name, module) for name, module in parts.network.named_modules()]
    try:
        with torch.no_grad(), parts.autocast():
            parts.objective(parts.network, batch.inputs, batch.targets)
    finally:
        for handle in handles:
            handle.remove()
    return faults[0] if faults else None


def non_finite_loss(parts: Parts, step: int, loss: float, batches: list[Batch] | None) -> RunError:
    """Without `batches`, the loss was noticed after later steps, as it is on an accelerator."""
    if batches is None:
        return RunError(f"the loss was {loss} at step {step}; no later state was saved")
    found = next(filter(None, (_culprit(parts, batch) for batch in batches)), None)
    cause = found or "every layer's output is finite, so it arose in the loss; try a lower lr"
    return RunError(f"the loss is {loss} at step {step}, which was not applied: {cause}")
