"""Chooses an accelerator, says what it can do, and copies tensors to it."""

import functools
import os

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.core.launchers import local_rank, rank_and_world_size
from trainer.core.names import counted

_MAX_ASYNC_BYTES = 2**16
_MAX_IN_FLIGHT = 1024
_DEFAULT_DATA_BUDGET_BYTES = 2**30
# These are the sources of copies that a device other than CUDA may not have made yet.
_in_flight: list[Tensor] = []


def resolve_device(wanted: str | torch.device | None, network: torch.nn.Module) -> torch.device:
    """Returns the device that `wanted` names. By default, that is where the network already is."""
    if wanted is None:
        return next((parameter.device for parameter in network.parameters()), torch.device("cpu"))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = (accelerator or torch.device("cpu")) if wanted == "auto" else torch.device(wanted)
    except RuntimeError:
        raise UsageError(f'device = {wanted!r} is not one; use "cpu", "cuda", "cuda:1" or "auto"') from None
    if device.type != "cpu" and (accelerator is None or accelerator.type != device.type):
        raise UsageError(f'device = {wanted!r} is not available here; use "auto" or "cpu"')
    if device.type != "cuda":
        return device
    device = torch.device("cuda", local_gpu_index() if device.index is None else device.index)
    count = torch.cuda.device_count()
    if device.index >= count:
        raise UsageError(
            f"{device} is not here, as this host has {counted(count, 'GPU')}; start one worker for each GPU"
        )
    return device


def local_gpu_index() -> int:
    """Returns the index of this worker's GPU. The workers of a sweep take them in turn, and may share one."""
    rank = local_rank()
    if rank is None:
        return torch.cuda.current_device()
    # srun can bind GPUs to tasks, and a task may then see only its own.
    is_bound_by_srun = "SLURM_STEP_GPUS" in os.environ and "LOCAL_RANK" not in os.environ
    _, world_size = rank_and_world_size()
    if is_bound_by_srun or world_size == 1:
        return rank % torch.cuda.device_count()
    return rank


def data_budget_bytes(device: torch.device) -> int:
    """Returns how many bytes of data may stay on the device. Most of its memory is left for the step."""
    return torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else _DEFAULT_DATA_BUDGET_BYTES


def upload(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Returns `tensor.to(device)`, without making the host wait for the device's earlier work where that is safe.

    CUDA has read its source when a `non_blocking` copy returns, or keeps a pinned one alive. Other devices, such as
    Apple's MPS, read it later, so they get a copy of it that is kept until they have caught up.
    """
    device = torch.device(device)
    if not tensor.is_cpu or device.type in ("cpu", "cuda"):
        return tensor.to(device, non_blocking=tensor.is_cpu)
    if (
        tensor.layout is not torch.strided
        or tensor.is_nested
        or tensor.nbytes > _MAX_ASYNC_BYTES
        or tensor.requires_grad
    ):
        return tensor.to(device)
    if len(_in_flight) >= _MAX_IN_FLIGHT:
        torch.zeros((), device=device).item()  # Reading a value waits until the device has made every copy.
        _in_flight.clear()
    _in_flight.append(tensor.clone())
    return _in_flight[-1].to(device, non_blocking=True)


@functools.cache
def widest_float_dtype(device: torch.device) -> torch.dtype:
    """Returns the dtype for sums on this device: float64, or float32 where there is none, as on Apple's MPS."""
    try:
        return torch.zeros((), dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


def to_float64_device(tensor: Tensor) -> Tensor:
    """Returns `tensor` unchanged if its device supports float64, or else a copy of it on the CPU."""
    return tensor if widest_float_dtype(tensor.device) is torch.float64 else tensor.cpu()
