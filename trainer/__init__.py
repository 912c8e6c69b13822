"""Train PyTorch networks through hooks, one registry and a native engine."""

import importlib
from typing import Any

# Each name is imported when first used, so that `trainer --help` and `trainer get` need no torch.
# `__init__.pyi` shows the same names to type checkers.
_HOMES = {
    "analysis.gradcheck.checking": ("check_gradients",),
    "analysis.gradcheck.nudging": ("nudge",),
    "analysis.gradcheck.runs": ("check_run_gradients",),
    "analysis.importance": ("permutation_importance",),
    "analysis.maximisation": ("maximise",),
    "analysis.pictures": ("as_image",),
    "analysis.saving": ("save_found",),
    "core.arguments": ("checked",),
    "core.devices": ("upload",),
    "core.directions": ("usual_mode",),
    "core.errors": ("RunError", "TrainerError", "UsageError"),
    "core.log": ("logger",),
    "core.modules": ("copy_of",),
    "core.randomness": ("fork_rng",),
    "core.redaction": ("redact",),
    "data.batching": ("batch_order",),
    "data.preprocessors": ("Preprocessor",),
    "facade": ("Trainer",),
    "models.ensemble": ("Ensemble",),
    "models.exporting": ("export_model",),
    "models.files": ("load_model", "load_weights", "save_model"),
    "models.model": ("Model",),
    "networks.graph": ("Graph",),
    "networks.initialisers": ("initialise",),
    "networks.objective": ("BatchLoss",),
    "optim.groups": ("parameter_groups",),
    "registry.tree": ("Registry",),
    "scheduling.best_value": ("BestValue",),
    "scheduling.hook": ("Hook",),
    "scheduling.intervals": ("intervals",),
}
__all__ = sorted(["keys", "ops", *(name for names in _HOMES.values() for name in names)])


def __getattr__(name: str) -> Any:
    if name in ("keys", "ops", "hooks", "scorers", "mergers", "preprocessors", "experiments", "estimators"):
        return importlib.import_module(f"trainer.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"trainer.{home}"), name)
    raise AttributeError(f"module 'trainer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
