"""How micro-batches and workers add up to the one large batch."""

from typing import Any

import torch
from torch import Tensor

from trainer.core.devices import widest
from trainer.core.errors import UsageError
from trainer.data.batches import Batch
from trainer.distributed.workers import Workers
from trainer.networks.objective import Objective


def weighed(mean: Tensor, share: Any) -> Tensor:
    """Returns `mean * share`. With every target ignored the mean is NaN, and a share of 0 still makes that 0."""
    if getattr(share, "is_cpu", True) and share != 0:
        return mean * share  # type: ignore[no-any-return]
    # torch.where would upload a condition from the host, and wait for that.
    is_counted = torch.zeros_like(mean, dtype=torch.bool) if getattr(share, "is_cpu", True) else share != 0
    return torch.where(is_counted, mean, 0) * share  # type: ignore[no-any-return]


class Shares:
    """The factor on each micro-batch's loss, in one pass. The replicas' gradients are averaged."""

    def __init__(
        self, objective: Objective, batches: list[Batch], samples: int, replicas: Workers, device: torch.device
    ) -> None:
        self._device = device
        self._batches, self._samples, self._replicas = batches, samples, replicas
        self._given: dict[int, Any] = {}  # the weights that the loss has returned
        if objective.is_summed:
            self.planned: list[Any] = [replicas.count * bool(batch.rows) for batch in batches]
            return
        weights = [batch.rows if objective.counts_rows else objective.weight(batch) for batch in batches]
        total = samples if replicas.count > 1 and objective.counts_rows else self._everyones(sum(weights))
        pairs = zip(weights, batches, strict=True)
        self.planned = [replicas.count * weight / total if batch.rows else 0 for weight, batch in pairs]

    @property
    def is_even(self) -> bool:
        """Whether the first factor is known to be 1, without waiting for a device."""
        return isinstance(self.planned[0], float) and self.planned[0] == 1

    def _everyones(self, amount: Any) -> Any:
        is_alone = self._replicas.count == 1
        # On the device even for a filler, whose amount is a plain 0: all workers must meet on one backend.
        return (
            amount
            if is_alone
            else self._replicas.add_up(torch.as_tensor(amount).to(self._device, widest(self._device), copy=True))
        )

    def of(self, position: int, weight: Any) -> Any:
        """The sum of the loss's own weights is not known until all have been, so the samples stand in for it."""
        if weight is None:
            return self.planned[position]
        self._given[position] = weight * bool(self._batches[position].rows)
        return self._replicas.count * self._given[position] / self._samples

    def correction(self) -> Any:
        """The factor that is then left to apply to the gradients and the loss, or None."""
        given, self._given = self._given, {}
        if not given:
            return None
        if len(given) < len(self._batches):
            raise UsageError("the loss returned a weight for only some batches; return one for all")
        total = torch.as_tensor(self._everyones(sum(given.values())), dtype=widest(self._device))
        return torch.where(total == 0, 0, self._samples / total)
