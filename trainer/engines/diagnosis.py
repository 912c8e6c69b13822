"""Finds where a number that is not finite came from."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import inside
from trainer.data.batches import Batch
from trainer.data.batching import Batcher, RowBatcher
from trainer.engines.step import Precision
from trainer.native.finite import count_non_finite, stored
from trainer.networks.objective import Objective


def _is_bad(value: Any) -> bool:
    return any(map(count_non_finite, inside(value, Tensor)))


def bad_rows(values: Any, rows: int) -> Tensor:
    """The positions of the rows that hold NaN or infinity."""
    tensors = [t for t in inside(values, Tensor) if t.shape[:1] == (rows,) and t.layout is torch.strided]
    found = [~tensor.isfinite().reshape(rows, -1).all(1).cpu() for tensor in tensors if tensor.numel()]
    return torch.stack([torch.zeros(rows, dtype=torch.bool), *found]).any(0).nonzero().flatten()


def bad_data(batches: list[Batch], batcher: Batcher) -> str | None:
    before = 0
    for batch in batches:
        for what, value in (("inputs", batch.inputs), ("targets", batch.targets)):
            if _is_bad(value):
                where, positions = "", bad_rows(value, batch.rows) + before
                if isinstance(batcher, RowBatcher) and len(positions):
                    rows = batcher.last_rows()
                    is_aligned = len(rows) == sum(each.rows for each in batches)
                    where = f" in {batcher.data.place(rows.cpu()[positions])}" if is_aligned else ""
                return f"the batch's {what} are not finite{where}; mend the data"
        before += batch.rows
    return None


def _bad_layer(network: nn.Module, objective: Objective, precision: Precision, batch: Batch) -> str | None:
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
        with precision.autocast():
            objective(network, batch.inputs, batch.targets)
    finally:
        for handle in handles:
            handle.remove()
    return faults[0] if faults else None


def cause_of_loss(network: nn.Module, objective: Objective, precision: Precision, batches: list[Batch]) -> str:
    found = next(filter(None, (_bad_layer(network, objective, precision, batch) for batch in batches)), None)
    return found or "every layer's output is finite, so it arose in the loss; try a lower lr"


def bad_gradient(network: nn.Module) -> str:
    """Names the last, since a gradient's fault spreads to the layers before it."""
    bad = [name for name, p in network.named_parameters() if p.grad is not None and _is_bad(p.grad)]
    return f"the gradient of layers.{bad[-1]}" if bad else "a gradient"


class FiniteWeights:
    """`run.find_non_finite`. Infinities that a network began with, as in a mask, are its own business."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._allowed = {name: count for name, t in self._tensors(None).items() if (count := count_non_finite(t))}

    def _tensors(self, weights: Any) -> dict[str, Tensor]:
        state = self._network.state_dict() if weights is None else weights
        return {name: value for name, value in state.items() if isinstance(value, Tensor)}

    def __call__(self, weights: Any = None) -> str | None:
        """Says which of the network's tensors, or of other `weights` for it, is no longer finite."""
        for name, tensor in self._tensors(weights).items():
            if count_non_finite(tensor) > self._allowed.get(name, 0) and "_extra_state" not in name:
                return f"layers.{name} holds {'NaN' if stored(tensor).isnan().any() else 'an infinity'}"
        return None
