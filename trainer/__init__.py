"""Train PyTorch networks through hooks, one registry and a native engine."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer import ops
    from trainer.data.feed import batch_order
    from trainer.errors import RunError, TrainerError, UsageError
    from trainer.facade import Trainer
    from trainer.gradcheck.checking import check_gradients
    from trainer.gradcheck.nudging import nudge
    from trainer.loop.optimizers import parameter_groups
    from trainer.maximisation import maximise
    from trainer.networks.graph import Graph
    from trainer.networks.initialisers import initialise
    from trainer.networks.objective import BatchLoss
    from trainer.preprocessors import Preprocessor
    from trainer.registry.tree import Registry
    from trainer.scheduling.hook import Hook
    from trainer.storage.models import Model, load_model, save_model

__all__ = [
    "BatchLoss", "Graph", "Hook", "Model", "Preprocessor", "Registry", "RunError", "Trainer",
    "TrainerError", "UsageError", "batch_order", "check_gradients", "initialise", "load_model",
    "maximise", "nudge", "ops", "parameter_groups", "save_model",
]  # fmt: skip

# Each name is imported when first used, so that `trainer --help` and `trainer get` need no torch.
_HOMES = {
    "data.feed": ("batch_order",),
    "preprocessors": ("Preprocessor",),
    "errors": ("RunError", "TrainerError", "UsageError"),
    "facade": ("Trainer",),
    "gradcheck.checking": ("check_gradients",),
    "gradcheck.nudging": ("nudge",),
    "loop.optimizers": ("parameter_groups",),
    "maximisation": ("maximise",),
    "networks.graph": ("Graph",),
    "networks.initialisers": ("initialise",),
    "networks.objective": ("BatchLoss",),
    "registry.tree": ("Registry",),
    "scheduling.hook": ("Hook",),
    "storage.models": ("Model", "load_model", "save_model"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("ops", "hooks", "scorers", "mergers", "preprocessors"):
            return importlib.import_module(f"trainer.{name}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"trainer.{home}"), name)
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
