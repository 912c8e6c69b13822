"""The config for a table: a fixed rule from its size and its columns' types. `docs/tables.md` gives the reasons."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tomli_w

from trainer.core.names import counted
from trainer.core.text import printable
from trainer.data.source import Column
from trainer.data.split_choice import SplitChoice

_FEWEST_FOR_FOLDS = 10


@dataclass(frozen=True)
class Job:
    rows: int
    columns: Sequence[Column]
    outputs: int  # the labels of a classifier, or the target columns
    kind: str  # "binary", "classes", "labels" (several of yes and no) or "numbers"
    split: SplitChoice | None = None

    @property
    def is_by_time(self) -> bool:
        return self.split is not None and self.split.kind == "time"


def line(key: str, value: Any, comment: str = "") -> str:
    if isinstance(value, list):
        items = [line("x", item).removeprefix("x = ") for item in value]
        is_short = sum(map(len, items)) + 2 * len(items) < 90
        text = (
            f"{key} = [{', '.join(items)}]"
            if is_short
            else f"{key} = [\n" + "".join(f"    {i},\n" for i in items) + "]"
        )
    else:
        text = tomli_w.dumps({key: value}).strip()
    return text + (f"  # {printable(comment)}" if comment else "")


def _table(head: str, comment: str = "", /, **values: Any) -> str:
    lines = [f"# {comment}"] * bool(comment) + [head] + [line(key, value) for key, value in values.items()]
    return "\n".join(lines) + "\n"


def recipe(job: Job) -> str:
    """All of the config but `[data.train]`."""
    folds = 5 if job.rows <= 200_000 and not job.is_by_time else 3
    folds = min(folds, job.split.count) if job.split else folds
    rows = job.rows if job.is_by_time else job.rows * (folds - 1) // folds  # that one network trains on
    is_large = rows > 8000
    batch = min(512 if rows > 100_000 else 256 if is_large else 128, 2 ** int(math.log2(max(2, rows / 8))))
    steps = max(min(3500, 40 * rows // batch), 10 * rows // batch) if is_large else 800
    epochs = min(100, round(steps / math.ceil(max(1, rows) / batch)))
    loss = {"classes": "cross_entropy", "numbers": "squared_error"}.get(job.kind, "binary_cross_entropy")
    parts = [
        _table("[run]", epochs=epochs, batch_size=batch, seed=0),
        *_validation(job, folds, epochs),
        *_preprocessing(job, is_large),
        *_layers(job, is_large),
        _table("[loss]", type=loss) + '# weight = "balanced"  # each class counts the same\n' * (job.kind != "numbers"),
        _optimizer(is_large),
    ]
    if job.kind == "binary":
        parts.append(
            '# To choose the probability at which a row is positive:\n# [hooks.threshold]\n# type = "threshold"\n'
        )
    return "\n".join(parts)


def _validation(job: Job, folds: int, epochs: int) -> Iterator[str]:
    if job.rows < _FEWEST_FOR_FOLDS:
        return
    keys: dict[str, Any] = {"folds": folds}
    comment = 'The model is the mean of the folds. If rows belong together, add group = "column".'
    if job.split:
        keys |= {job.split.kind: job.split.column} | ({"missing": "train"} if job.split.missing else {})
        comment = "The rows of a group stay in one fold. The model is the mean of the folds."
    if job.is_by_time:
        keys["refit"] = 4
        comment = "Each fold is scored on later rows than it trains on. The model is then trained again on all rows."
    yield _table("[data.validation]", comment, **keys)
    yield _table("[validations.validation]", every=counted(math.ceil(epochs / 25), "epoch"))
    yield from (_table(f"[scorers.{name}]", type=kind) for name, kind in _SCORERS[job.kind].items())
    comment = "Each fold keeps its best epoch" + (
        ", and the refits stop at the mean of those." if job.is_by_time else "."
    )
    yield _table("[hooks.best]", comment, type="early_stop", patience=25, restore_best=True)


def _preprocessing(job: Job, is_large: bool) -> Iterator[str]:
    step = functools.partial(_table, "[[preprocess]]")
    numbers = sum(len(each.parts) or each.is_number for each in job.columns)
    yield step("A missing number becomes the median, and is flagged.", type="impute", strategy="median", indicator=True)
    # Fewer where they would make the network very wide, or the data very large.
    if numbers and (count := min(20 if is_large else 16, 480 // numbers, 2**27 // (job.rows * numbers))) > 1:
        yield step("Ramps beside each number let the network learn sharp steps.", type="bins", count=count)
    yield step("Numbers get one scale, on which outliers count little.", type="robust")
    yield step("Small categories are one-hot, and larger ones are embedded.", type="codes", min_count=3, max_one_hot=8)
    if job.kind == "numbers":
        yield step("This is undone in scores and predictions.", type="standardise", on="targets")


def _layers(job: Job, is_large: bool) -> Iterator[str]:
    layer = functools.partial(_table, "[[layers]]")
    yield layer(name="columns", type="columns", size=8)
    yield layer("A learnt scale for each feature turns the useless ones down.", name="scale", type="elementwise")
    size = 64 if is_large and job.outputs <= 10 and job.rows <= 100_000 else 128
    for name in ("first", "second", "third")[: 2 + is_large]:
        yield layer(name=name, type="dense", size=size, activation="silu" if is_large else "gelu")
        yield layer(name=f"{name}_drop", type="dropout", p=0.05 if is_large else 0.25)
    yield layer(name="out", type="dense", size=1 if job.kind == "binary" else job.outputs)


def _optimizer(is_large: bool) -> str:
    rate, faster, decay = (0.015, 3, 0.1) if is_large else (0.003, 12, 0.0)
    return (
        _table("[optimizer]", type="adamw", lr=rate, betas=[0.9, 0.99], weight_decay=0.01)
        + 'schedule = { type = "cosine", warmup = "1 epoch" }\n'
        + f'groups.scale = {{ match = "layers.scale.weight", lr_scale = {faster}, weight_decay = {decay} }}\n'
    )


_SCORERS: Mapping[str, Mapping[str, str]] = {
    "binary": {"accuracy": "accuracy", "auc": "roc_auc", "average_precision": "average_precision"},
    "classes": {"accuracy": "accuracy", "f1": "f1"},
    "labels": {"f1": "f1", "auc": "roc_auc"},
    "numbers": {"rmse": "rmse", "mae": "mae", "r2": "r2"},
}
