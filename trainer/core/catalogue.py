"""The catalogue of every built-in `type` that a config can name. A type's module is imported when it is used."""

import functools
import pkgutil
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.names import canonical_spelling, normalize_name, suggestion

# For each kind of part, this maps the name in a config to "module:attribute".
TYPES: dict[str, dict[str, str]] = {
    "layers": {
        "dense": "trainer.networks.layers:dense",
        "dropout": "trainer.networks.layers:dropout",
        "flatten": "trainer.networks.layers:flatten",
        "reshape": "trainer.networks.layers:reshape",
        "conv1d": "trainer.networks.layers:conv1d",
        "conv2d": "trainer.networks.layers:conv2d",
        "max_pool": "trainer.networks.layers:max_pool",
        "avg_pool": "trainer.networks.layers:avg_pool",
        "global_avg_pool": "trainer.networks.layers:global_avg_pool",
        "batch_norm": "trainer.networks.layers:batch_norm",
        "layer_norm": "trainer.networks.layers:layer_norm",
        "embedding": "trainer.networks.layers:embedding",
        "elementwise": "trainer.networks.layers:elementwise",
        "rnn": "trainer.networks.layers:rnn",
        "gru": "trainer.networks.layers:gru",
        "lstm": "trainer.networks.layers:lstm",
        "attention": "trainer.networks.layers:attention",
        "leaky_relu": "trainer.networks.layers:leaky_relu",
        "identity": "trainer.networks.layers:identity",
        "columns": "trainer.networks.table_layers:columns",
        "embedding_bag": "trainer.networks.table_layers:embedding_bag",
        "relu": "torch.nn:ReLU",
        "sigmoid": "torch.nn:Sigmoid",
        "tanh": "torch.nn:Tanh",
        "gelu": "torch.nn:GELU",
    },
    "network": {},
    "data": {},
    "initialisers": {
        "constant": "trainer.networks.initialisers:constant",
        "gaussian": "trainer.networks.initialisers:gaussian",
        "xavier": "trainer.networks.initialisers:xavier",
        "kaiming": "trainer.networks.initialisers:kaiming",
        "saved": "trainer.networks.initialisers:saved",
    },
    "loss": {
        "cross_entropy": "trainer.networks.losses:CrossEntropy",
        "binary_cross_entropy": "trainer.networks.losses:BinaryCrossEntropy",
        "squared_error": "trainer.networks.losses:SquaredError",
        "absolute_error": "trainer.networks.losses:AbsoluteError",
        "huber": "trainer.networks.losses:Huber",
        "poisson": "trainer.networks.losses:Poisson",
        "quantile": "trainer.networks.losses:Quantile",
        "batch": "trainer.networks.objective:BatchLoss",
    },
    "schedule": {
        "constant": "trainer.optim.schedules:Schedule",
        "warmup": "trainer.optim.schedules:Warmup",
        "step": "trainer.optim.schedules:StepDecay",
        "cosine": "trainer.optim.schedules:Cosine",
        "one_cycle": "trainer.optim.schedules:OneCycle",
    },
    "preprocess": {
        "normalise": "trainer.data.preprocessing.scalers:Normalise",
        "standardise": "trainer.data.preprocessing.scalers:Standardise",
        "one_hot": "trainer.data.preprocessing.categorical:OneHot",
        "impute": "trainer.data.preprocessing.impute:Impute",
        "permute": "trainer.data.preprocessing.rearrangements:Permute",
        "reshape": "trainer.data.preprocessing.rearrangements:Reshape",
        "shuffle": "trainer.data.preprocessing.rearrangements:Shuffle",
        "codes": "trainer.data.preprocessing.categorical:Codes",
        "vocabulary": "trainer.data.preprocessing.vocabulary:Vocabulary",
        "log": "trainer.data.preprocessing.log:Log",
        "bins": "trainer.data.preprocessing.bins:Bins",
        "robust": "trainer.data.preprocessing.scalers:Robust",
    },
    "scorers": {
        "accuracy": "trainer.scorers:Accuracy",
        "binary_accuracy": "trainer.scorers:BinaryAccuracy",
        "precision": "trainer.scorers:Precision",
        "recall": "trainer.scorers:Recall",
        "average_precision": "trainer.scorers:AveragePrecision",
        "log_loss": "trainer.scorers:LogLoss",
        "brier": "trainer.scorers:Brier",
        "f1": "trainer.scorers:F1",
        "roc_auc": "trainer.scorers:RocAuc",
        "confusion_matrix": "trainer.scorers:ConfusionMatrix",
        "mae": "trainer.scorers:MAE",
        "rmse": "trainer.scorers:RMSE",
        "r2": "trainer.scorers:R2",
        "perplexity": "trainer.scorers:Perplexity",
    },
    "augment": {
        "flip": "trainer.hooks:Flip",
        "crop": "trainer.hooks:Crop",
        "mixup": "trainer.hooks:Mixup",
    },
    "mergers": {
        "average": "trainer.mergers:AverageMerger",
        "weighted": "trainer.mergers:WeightedMerger",
        "max": "trainer.mergers:MaxMerger",
        "slerp": "trainer.mergers:SlerpMerger",
        "task_arithmetic": "trainer.mergers:TaskArithmeticMerger",
        "ties": "trainer.mergers:TiesMerger",
        "dare": "trainer.mergers:DareMerger",
    },
    "hooks": {
        "stop": "trainer.hooks:Stop",
        "early_stop": "trainer.hooks:EarlyStop",
        "log": "trainer.hooks:Log",
        "running_mean": "trainer.hooks:RunningMean",
        "metric": "trainer.hooks:Metric",
        "timing": "trainer.hooks:Timing",
        "progress": "trainer.hooks:Progress",
        "checkpoint": "trainer.hooks:Checkpoint",
        "past": "trainer.hooks:Past",
        "rollback": "trainer.hooks:Rollback",
        "merge": "trainer.hooks:Merge",
        "ema": "trainer.hooks:EMA",
        "swa": "trainer.hooks:SWA",
        "maximise": "trainer.hooks:Maximise",
        "gradient_check": "trainer.hooks:GradientCheck",
        "tensorboard": "trainer.hooks:TensorBoard",
        "mlflow": "trainer.hooks:MLflow",
        "wandb": "trainer.hooks:WandB",
        "prune": "trainer.hooks:Prune",
        "set": "trainer.hooks:Set",
        "threshold": "trainer.hooks:Threshold",
        "importance": "trainer.hooks:Importance",
    },
}


def _references(kind: str) -> dict[str, str]:
    """Returns the "module:attribute" of each type of this kind. The optimizers are all those in `torch.optim`."""
    if kind != "optimizer":
        return TYPES[kind]
    from torch import optim

    class_names = [name for name in dir(optim) if name[0].isupper() and name != "Optimizer"]
    return {name.lower(): f"torch.optim:{name}" for name in class_names}


@functools.cache
def _references_by_normalized_name(kind: str) -> dict[str, str]:
    return {normalize_name(name): reference for name, reference in _references(kind).items()}


def _find_reference(kind: str, name: object) -> str | None:
    if not isinstance(name, str):
        return None
    return _references_by_normalized_name(kind).get(normalize_name(canonical_spelling(name.lower())))


def is_built_in(kind: str, name: object) -> bool:
    return _find_reference(kind, name) is not None


def built_in(kind: str, name: str) -> Any:
    """Imports and returns the class or function of a built-in type. Case and separators in `name` do not matter."""
    reference = _find_reference(kind, name)
    if reference is None:
        known = _references(kind)
        hint = f"{suggestion(str(name), known)} " if known else ""
        raise UsageError(f'there is no type {name!r}; {hint}(your own is written "file.py:Name")')
    return pkgutil.resolve_name(reference)


def name_of(kind: str, made_by: type) -> str | None:
    """Returns the name that a config uses for the class `made_by`, or None if it is not built in."""
    return next((name for name in TYPES[kind] if built_in(kind, name) is made_by), None)
