"""Sets torch's flags for TF32 and for deterministic algorithms, which hold for the whole process."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from trainer.training.options import RunOptions


@contextmanager
def _tf32(is_allowed: bool) -> Iterator[None]:
    """Torch has an older and a newer set of switches, and raises if they disagree. The older ones set both."""
    backends: Any = torch.backends
    owners = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    inherited = backends.fp32_precision
    newer = ["none" if owner.fp32_precision == inherited else owner.fp32_precision for owner in owners]
    # Reading an older switch raises if the user has set only the newer ones. It is then still at its default.
    matmul_precision = "highest"
    cudnn_allows = True
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn_allows = backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = is_allowed
    backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "tf32" if is_allowed else "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        backends.cudnn.allow_tf32 = cudnn_allows
        for owner, precision in zip(owners, newer, strict=True):
            owner.fp32_precision = precision


@contextmanager
def backend_flags(options: RunOptions, device: torch.device) -> Iterator[None]:
    """Sets the flags inside the block. On an accelerator, a run is by default as repeatable as torch can make it."""

    def set_flag(owner: Any, name: str, value: bool) -> None:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    with ExitStack() as stack:
        if device.type == "cuda" and torch.cuda.is_initialized():
            stack.enter_context(torch.cuda.device(device))  # A Trainer that was made later may have chosen another GPU.
        if options.tf32 is not None:
            stack.enter_context(_tf32(options.tf32))
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        if options.deterministic is not None or (device.type != "cpu" and not was_deterministic):
            stack.callback(torch.use_deterministic_algorithms, was_deterministic, warn_only=was_warn_only)
            torch.use_deterministic_algorithms(options.deterministic is not False, warn_only=not options.deterministic)
            # Filling would cost a kernel for each new tensor.
            set_flag(torch.utils.deterministic, "fill_uninitialized_memory", False)
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is repeatable only with such a size.
        if options.deterministic:
            set_flag(torch.backends.cudnn, "benchmark", False)  # It chooses algorithms by timing them.
        yield
