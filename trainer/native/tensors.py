"""Tensors as the extension takes them."""

import functools
import platform
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from trainer.core.log import logger
from trainer.native import MISSING


class UnsupportedError(Exception):
    """Something that an engine or a kernel cannot run. The message says what."""


def check_installed() -> None:
    if MISSING:
        _advise()
        raise UnsupportedError(MISSING)


@functools.cache
def _advise() -> None:
    logger.warning(
        f"{MISSING}, so torch does the arithmetic. To train faster on a CPU, install g++ or clang and Python's "
        "headers, and run `pip install -v .` in your checkout of hooktrainer"
    )


@functools.cache
def has_bfloat16_products() -> bool:
    """Whether the processor multiplies matrices in bfloat16. Elsewhere torch emulates that, far slower than float32."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill their memory, in any order of the axes."""
    return (
        tensor.is_contiguous()
        or tensor.permute(*sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()
    )


def is_eager() -> bool:
    """Whether operations simply run: nothing traces, transforms or casts them."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not (is_transformed or torch._C._len_torch_dispatch_stack())


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """They go up with each change in place."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
