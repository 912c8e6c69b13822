"""The C++ extension, and what turns torch's objects into its arguments."""

import os
from typing import TYPE_CHECKING

import torch  # first, so that the extension shares torch's OpenMP threads

from trainer.core.errors import UsageError

__all__ = ["MISSING", "core", "torch"]


class _Absent(type):
    """Stands for every name of an extension that is missing, so that the modules which plan for it still import."""

    def __getattr__(cls, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, name: str) -> type:
        return cls

    def __call__(cls, *args: object, **kwargs: object) -> None:
        raise AssertionError(MISSING)


MISSING = ""  # why there are no kernels
try:
    import trainer.native._core as core
except ImportError as error:
    _is_unbuilt = isinstance(error, ModuleNotFoundError)
    MISSING = "the C++ kernels " + ("are not installed" if _is_unbuilt else f"cannot be loaded ({error})")
    if not TYPE_CHECKING:
        core = _Absent("core", (), {})

if not MISSING and (_forced := os.environ.get("TRAINER_ISA", "").strip().lower()):
    if _forced not in core.instruction_sets():
        _choices = ", ".join(core.instruction_sets())
        raise UsageError(f"TRAINER_ISA={_forced} is not one that this processor has: {_choices}")
    core.use_instruction_set(_forced)
