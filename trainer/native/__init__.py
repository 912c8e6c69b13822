"""The C++ extension, and what turns torch's objects into its arguments."""

import os

import torch  # first, so that the extension shares torch's OpenMP threads

from trainer.core.errors import UsageError
from trainer.native import _core as core

__all__ = ["core", "torch"]

if _forced := os.environ.get("TRAINER_ISA", "").strip().lower():
    if _forced not in core.instruction_sets():
        _choices = ", ".join(core.instruction_sets())
        raise UsageError(f"TRAINER_ISA={_forced} is not one that this processor has: {_choices}")
    core.use_instruction_set(_forced)
