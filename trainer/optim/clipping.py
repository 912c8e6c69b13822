"""Gradient clipping, by norm and then by value."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.distributed.dtensors import full_tensor, is_dtensor, local_tensor
from trainer.native.finite import stored
from trainer.registry.optimizers import Clipping


def clip_gradients(parameters: Sequence[Tensor], clipping: Clipping) -> None:
    gradients = []
    is_dense = True
    for parameter in parameters:
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse:  # It may list an element twice.
            parameter.grad = parameter.grad.coalesce()
        gradient = parameter.grad
        if gradient.layout is not torch.strided or is_dtensor(gradient):
            is_dense = False
        gradients.append(gradient)
    if clipping.norm and gradients:
        if is_dense:
            nn.utils.clip_grad_norm_(parameters, clipping.norm)
        else:
            _clip_norm_of_sparse_or_sharded(gradients, clipping.norm)
    if clipping.value:
        # Torch's `clip_grad_value_` makes two passes over each gradient, and takes up to twice as long on a CPU.
        for gradient in gradients:
            local_tensor(stored(gradient)).clamp_(-clipping.value, clipping.value)


# Torch's `clip_grad_norm_` refuses sparse gradients, and expects either all to be `DTensor`s or none.
def _clip_norm_of_sparse_or_sharded(gradients: Sequence[Tensor], max_norm: float) -> None:
    values = [stored(gradient) for gradient in gradients]
    norm = full_tensor(nn.utils.get_total_norm(values))
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for each in values:
        local_tensor(each).mul_(scale.to(each.device))
