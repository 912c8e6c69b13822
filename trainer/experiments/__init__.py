"""Experiments that train many runs in one folder: cross-validation, sweeps and populations."""

from trainer.experiments.folds import cross_validate
from trainer.experiments.sweeps import sweep

__all__ = ["cross_validate", "sweep"]
