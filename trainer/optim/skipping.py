"""An update that the device itself can call off, so that the host need not wait to hear whether to make it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.optim.stepping import bits_of


@contextmanager
def undone_if(skip: Tensor, optimizer: Optimizer) -> Iterator[None]:
    """Around `optimizer.step()`. `skip` is one boolean on the device."""
    groups = optimizer.param_groups
    if getattr(optimizer, "_step_supports_amp_scaling", False) and all(group.get("fused") for group in groups):
        vars(optimizer).update(grad_scale=None, found_inf=skip.float())  # as torch's `GradScaler` tells it
        try:
            yield
        finally:
            del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
        return
    # As integers, since a NaN survives a product with 0. Each line is one launch for all the tensors of a type.
    kinds = defaultdict(list)
    for place, bits in (before := _written(optimizer, skip.device)).items():
        kinds[bits.dtype].append(place)
    kept = {
        kind: torch._foreach_mul([before[place] for place in places], skip.to(kind)) for kind, places in kinds.items()
    }
    yield
    after = _written(optimizer, skip.device)  # an optimizer may put a new tensor in an old one's place
    for kind, places in kinds.items():
        torch._foreach_mul_(tensors := [after[place] for place in places], (~skip).to(kind))
        torch._foreach_add_(tensors, kept[kind])


def _written(optimizer: Optimizer, device: torch.device) -> dict[tuple[Tensor, str], Tensor]:
    return {
        (parameter, name): bits_of(tensor)
        for group in optimizer.param_groups
        for parameter in group["params"]
        for name, tensor in {"": parameter, **optimizer.state.get(parameter, {})}.items()
        if parameter.requires_grad and isinstance(tensor, Tensor)
        if tensor.device == device and tensor.layout is torch.strided
    }


def count_back(optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
    """After an update that was undone: torch counts its steps on the host, unless it is fused."""
    for state in (optimizer.state.get(parameter, {}) for parameter in parameters):
        if isinstance(step := state.get("step"), int) or (isinstance(step, Tensor) and step.is_cpu):
            state["step"] = step - 1
