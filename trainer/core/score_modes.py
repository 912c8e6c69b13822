"""Infers from a score's name whether lower or higher is better."""

import re
from typing import Literal

from trainer.core.errors import UsageError

Mode = Literal["min", "max"]

_WORDS: dict[Mode, set[str]] = {
    "min": {
        "loss",
        "error",
        "err",
        "cost",
        "mae",
        "mse",
        "rmse",
        "mape",
        "perplexity",
        "ppl",
        "brier",
        "nll",
        "kl",
        "deviance",
        "wer",
        "cer",
        "fid",
    },
    "max": {
        "accuracy",
        "acc",
        "precision",
        "recall",
        "specificity",
        "f1",
        "auc",
        "auroc",
        "r2",
        "iou",
        "miou",
        "dice",
        "jaccard",
        "bleu",
        "rouge",
        "psnr",
        "ssim",
        "ndcg",
        "mrr",
        "reward",
        "return",
        "success",
    },
}


def usual_mode(key: str) -> Mode | None:
    """Returns "min" or "max" if the last part of the registry key is a name whose direction is known.

    >>> usual_mode("scores.validation.top5_accuracy"), usual_mode("train.dice_loss"), usual_mode("shared.size")
    ('max', 'min', None)
    """
    words = re.split("[_-]", key.rpartition(".")[2].lower())
    if words[-1] in ("loss", "error"):  # The last word decides in a name such as "dice_loss".
        return "min"
    if {"neg", "negative"} & set(words):
        return None
    found = [mode for mode, known in _WORDS.items() if known & set(words)]
    return found[0] if len(found) == 1 else None


def resolve_mode(key: str, given: Mode | None) -> Mode:
    """Returns the mode that was given, or else the usual one. Raises if the key's name does not imply one."""
    if mode := given or usual_mode(key):
        return mode
    raise UsageError(f'say whether {key} is best low or high: mode = "min" or "max"')
