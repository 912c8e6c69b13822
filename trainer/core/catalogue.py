"""Every built-in `type`. A new one is a file and a line here. Nothing is imported until used."""

import functools
import importlib
from typing import Any

from trainer.core.errors import UsageError
from trainer.core.names import respelt, squashed, suggestion


def _all_in(module: str, *names: str, **renamed: str) -> dict[str, str]:
    return {name: f"{module}:{attribute}" for name, attribute in ({n: n for n in names} | renamed).items()}


TYPES: dict[str, dict[str, str]] = {
    "layers": {
        **_all_in("trainer.networks.layers", "dense", "dropout", "flatten", "reshape", "conv1d", "conv2d"),
        **_all_in("trainer.networks.layers", "max_pool", "avg_pool", "global_avg_pool", "batch_norm"),
        **_all_in("trainer.networks.layers", "layer_norm", "embedding", "elementwise", "rnn", "gru"),
        **_all_in("trainer.networks.layers", "lstm", "attention", "leaky_relu", "identity", "columns"),
        **_all_in("torch.nn", relu="ReLU", sigmoid="Sigmoid", tanh="Tanh", gelu="GELU"),
    },
    "network": {},
    "data": {},
    "initialisers": _all_in("trainer.networks.initialisers", "constant", "gaussian", "xavier", "kaiming", "saved"),
    "loss": {
        "cross_entropy": "trainer.networks.losses:CrossEntropy",
        "binary_cross_entropy": "trainer.networks.losses:BinaryCrossEntropy",
        "squared_error": "trainer.networks.losses:SquaredError",
        "absolute_error": "trainer.networks.losses:AbsoluteError",
        "huber": "trainer.networks.losses:Huber",
        "batch": "trainer.networks.objective:BatchLoss",
    },
    "schedule": _all_in(
        "trainer.optim.schedules",
        constant="Schedule", warmup="Warmup", step="Step", cosine="Cosine", one_cycle="OneCycle",
    ),
    "preprocess": _all_in(
        "trainer.data.preprocessors",
        normalise="Normalise", standardise="Standardise", one_hot="OneHot", impute="Impute",
        permute="Permute", reshape="Reshape", shuffle="Shuffle",
    ) | _all_in("trainer.data.encoders", codes="Codes", bins="Bins", robust="Robust"
    ),
    "scorers": _all_in(
        "trainer.scorers",
        accuracy="Accuracy", binary_accuracy="BinaryAccuracy", precision="Precision", recall="Recall",
        average_precision="AveragePrecision", log_loss="LogLoss", brier="Brier",
        f1="F1", roc_auc="RocAuc", confusion_matrix="ConfusionMatrix", mae="MAE", rmse="RMSE", r2="R2",
        perplexity="Perplexity",
    ),
    "augment": _all_in("trainer.hooks", flip="Flip", crop="Crop", mixup="Mixup"),
    "mergers": _all_in(
        "trainer.mergers",
        average="AverageMerger", weighted="WeightedMerger", max="MaxMerger", slerp="SlerpMerger",
        task_arithmetic="TaskArithmeticMerger", ties="TiesMerger", dare="DareMerger",
    ),
    "hooks": _all_in(
        "trainer.hooks",
        stop="Stop", early_stop="EarlyStop", log="Log", running_mean="RunningMean", metric="Metric",
        timing="Timing", progress="Progress", checkpoint="Checkpoint", merge="Merge", ema="EMA",
        swa="SWA", maximise="Maximise", gradient_check="GradientCheck", tensorboard="TensorBoard",
        mlflow="MLflow", prune="Prune", set="Set", threshold="Threshold", importance="Importance",
    ),
}  # fmt: skip


def _targets(kind: str) -> dict[str, Any]:
    if kind != "optimizer":
        return TYPES[kind]
    from torch import optim

    classes = {name: getattr(optim, name) for name in dir(optim) if name[0].isupper()}
    return {name.lower(): f"torch.optim:{name}" for name, c in classes.items() if c is not optim.Optimizer}


@functools.cache
def _loosely(kind: str) -> dict[str, str]:
    return {squashed(key): target for key, target in _targets(kind).items()}


def _target(kind: str, name: object) -> str | None:
    return _loosely(kind).get(squashed(respelt(name.lower()))) if isinstance(name, str) else None


def is_built_in(kind: str, name: object) -> bool:
    return _target(kind, name) is not None


def built_in(kind: str, name: str) -> Any:
    if (target := _target(kind, name)) is None:
        known = f"{suggestion(str(name), _targets(kind))} " if _targets(kind) else ""
        raise UsageError(f'there is no type {name!r}; {known}(your own is written "file.py:Name")')
    module, _, attribute = target.partition(":")
    return getattr(importlib.import_module(module), attribute)


def name_of(kind: str, made_by: type) -> str | None:
    return next((name for name in TYPES[kind] if built_in(kind, name) is made_by), None)
