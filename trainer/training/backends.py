"""Torch's switches for TF32 and for deterministic algorithms, which hold for the whole process."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from trainer.training.options import RunOptions


@contextmanager
def backends_set(options: RunOptions, device: torch.device) -> Iterator[None]:
    """Inside, they are as `options` say. On an accelerator, a run is by default as repeatable as torch can make it."""

    def change(owner: Any, name: str, value: bool) -> None:
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    with ExitStack() as stack:
        if options.tf32 is not None:
            change(torch.backends.cuda.matmul, "allow_tf32", options.tf32)
            change(torch.backends.cudnn, "allow_tf32", options.tf32)
        was_on, only_warned = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        if options.deterministic is not None or (device.type != "cpu" and not was_on):
            stack.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
            torch.use_deterministic_algorithms(options.deterministic is not False, warn_only=not options.deterministic)
            change(
                torch.utils.deterministic, "fill_uninitialized_memory", False
            )  # That costs a kernel for each tensor.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is repeatable only with such a size.
        if options.deterministic:
            change(torch.backends.cudnn, "benchmark", False)  # It chooses algorithms by timing them.
        yield
