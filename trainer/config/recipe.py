"""The default config for a table, by a fixed rule from its size and columns. `docs/tables.md` gives the reasons."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tomlkit
from tomlkit.items import AoT, InlineTable, Table

from trainer.core.names import counted
from trainer.data.schema import Column
from trainer.data.survey.split_choice import SplitChoice

_MIN_ROWS_FOR_FOLDS = 10
_SCORERS: Mapping[str, Mapping[str, str]] = {
    "binary": {"accuracy": "accuracy", "auc": "roc_auc", "average_precision": "average_precision"},
    "classes": {"accuracy": "accuracy", "f1": "f1"},
    "labels": {"f1": "f1", "auc": "roc_auc"},
    "numbers": {"rmse": "rmse", "mae": "mae", "r2": "r2"},
}


@dataclass(frozen=True)
class TableProblem:
    """What the recipe needs to know about a table and its target."""

    rows: int
    columns: Sequence[Column]
    outputs: int  # This counts a classifier's labels, or else the target columns.
    kind: str  # This is "binary", "classes", "labels" (several yes-or-no targets) or "numbers".
    split: SplitChoice | None = None
    is_skewed: bool = False  # whether the target is an amount from 0 up with a long tail
    quantiles: Sequence[float] = ()  # what to predict in place of the mean

    @property
    def is_poisson(self) -> bool:
        return self.is_skewed and not self.quantiles

    @property
    def is_wide(self) -> bool:
        """True for a classifier with so few rows for its columns that it would soon know them by heart."""
        return self.kind != "numbers" and self.rows < 10 * len(self.columns) and 100 <= self.rows <= 8000

    @property
    def has_text(self) -> bool:
        return any(column.slots for column in self.columns)

    @property
    def is_by_time(self) -> bool:
        return self.split is not None and self.split.kind == "time"

    @property
    def has_validation(self) -> bool:
        return self.rows >= _MIN_ROWS_FOR_FOLDS


def commented_table(comment: str = "", /, **values: Any) -> Table:
    """Returns a TOML table of `values`, which begins with `comment` if there is one."""
    table = tomlkit.table()
    if comment:
        table.add(tomlkit.comment(comment))
    table.update(values)
    return table


def add_recipe(config: tomlkit.TOMLDocument, problem: TableProblem) -> None:
    """Adds all the sections of a config but `[data.train]`."""
    folds = 5 if problem.rows <= 200_000 and not problem.is_by_time else 3
    if problem.split:
        folds = min(folds, problem.split.count)
    train_rows = problem.rows if problem.is_by_time else problem.rows * (folds - 1) // folds
    is_large = train_rows > 8000
    epochs, batch_size = _epochs_and_batch_size(train_rows, is_large)
    if problem.is_wide:
        epochs = math.ceil(epochs / 2)
    config["run"] = {"epochs": epochs, "batch_size": batch_size, "seed": 0}
    if problem.has_validation:
        _add_validation(config, problem, folds, epochs)
    config["preprocess"] = _preprocessing(problem, is_large)
    config["layers"] = _layers(problem, is_large)
    config["loss"] = _loss(problem)
    config["optimizers"] = _optimizers(problem, is_large)
    if problem.kind == "binary":
        config.add(tomlkit.nl())
        config.add(tomlkit.comment("To choose the probability at which a row is positive:"))
        config.add(tomlkit.comment("[hooks.threshold]"))
        config.add(tomlkit.comment('type = "threshold"'))


def recipe_tables(problem: TableProblem) -> dict[str, Any]:
    """Returns the sections that `add_recipe` adds, as plain dicts and lists."""
    config = tomlkit.document()
    add_recipe(config, problem)
    return config.unwrap()


def _epochs_and_batch_size(rows: int, is_large: bool) -> tuple[int, int]:
    max_batch_size = 1024 if rows > 100_000 else 512 if is_large else 128
    batch_size = min(max_batch_size, 2 ** int(math.log2(max(2, rows / 8))))
    # A large table gets about 1,000 steps, but between 8 and 23 epochs.
    steps = max(min(1000, 23 * rows // batch_size), 8 * rows // batch_size) if is_large else 440
    steps_per_epoch = math.ceil(max(1, rows) / batch_size)
    return min(55, round(steps / steps_per_epoch)), batch_size


def _add_validation(config: tomlkit.TOMLDocument, problem: TableProblem, folds: int, epochs: int) -> None:
    keys: dict[str, Any] = {"folds": folds}
    split_comment = 'The model is the mean of the folds. If rows belong together, add group = "column".'
    best_comment = "Each fold keeps its best epoch."
    if problem.split:
        keys[problem.split.kind] = problem.split.column
        if problem.split.missing:
            keys["missing_split"] = "train"
        split_comment = "The rows of a group stay in one fold. The model is the mean of the folds."
    if problem.is_by_time:
        keys["refit"] = 4
        split_comment = (
            "Each fold is scored on later rows than it trains on. The model is then trained again on all rows."
        )
        best_comment = "Each fold keeps its best epoch, and the refits stop at the mean of those."
    data = config.setdefault("data", tomlkit.table(is_super_table=True))
    data["validation"] = commented_table(split_comment, **keys)
    config["validations"] = {"validation": {"every": counted(math.ceil(epochs / 16), "epoch")}}
    if not problem.quantiles:
        config["scorers"] = {name: {"type": kind} for name, kind in _SCORERS[problem.kind].items()}
    config["hooks"] = {"best": commented_table(best_comment, type="early_stop", patience=25, restore_best=True)}


def _preprocessing(problem: TableProblem, is_large: bool) -> AoT:
    steps = tomlkit.aot()

    def add(comment: str, **values: Any) -> None:
        steps.append(commented_table(comment, **values))

    add("A missing number becomes the median, and is flagged.", type="impute", strategy="median", indicator=True)
    if numbers := sum(len(column.parts) or column.is_number for column in problem.columns):
        add("Amounts with a long tail become their logarithms.", type="log")
        # There are fewer bins where they would make the network very wide, or the data very large.
        bins = min(20 if is_large else 16, 480 // numbers, 2**27 // (problem.rows * numbers))
        if bins > 1:
            add("Ramps beside each number let the network learn sharp steps.", type="bins", count=bins)
    add("Numbers get one scale, on which outliers count little.", type="robust", clip=6)
    add("Small categories are one-hot, and larger ones are embedded.", type="codes", min_count=3, max_one_hot=8)
    if problem.is_poisson:
        add("This is undone in scores and predictions.", type="standardise", on="targets", centre=False)
    elif problem.kind == "numbers":
        add("This is undone in scores and predictions.", type="standardise", on="targets")
    return steps


def _layers(problem: TableProblem, is_large: bool) -> AoT:
    layers = tomlkit.aot()

    def add(comment: str = "", **values: Any) -> None:
        layers.append(commented_table(comment, **values))

    add(name="columns", type="columns", size=8)
    add("A learnt scale for each feature turns the useless ones down.", name="scale", type="elementwise")
    if problem.is_wide:
        add(
            "With few rows for so many columns, it must not rely on any one.", name="scale_drop", type="dropout", p=0.25
        )
    size = 64 if problem.outputs <= 10 and problem.rows <= 100_000 else 128
    for name in _hidden_layers(is_large):
        add(name=name, type="dense", size=size, activation="silu" if is_large else "gelu")
        add(name=f"{name}_drop", type="dropout", p=0.05 if is_large else 0.2)
    add(name="out", type="dense", size=1 if problem.kind == "binary" else len(problem.quantiles) or problem.outputs)
    return layers


def _hidden_layers(is_large: bool) -> tuple[str, ...]:
    return ("first", "second", "third") if is_large else ("first", "second")


def _loss(problem: TableProblem) -> Table:
    if problem.quantiles:
        return commented_table(type="quantile", quantiles=list(problem.quantiles))
    if problem.is_poisson:
        return commented_table("It suits amounts from 0 up with a long tail, and predicts their mean.", type="poisson")
    if problem.kind == "numbers":
        return commented_table(type="squared_error")
    table = commented_table(type="cross_entropy" if problem.kind == "classes" else "binary_cross_entropy")
    table.add(tomlkit.comment('weight = "balanced"  # each class counts the same'))
    return table


def _optimizers(problem: TableProblem, is_large: bool) -> Table:
    adamw = commented_table(
        "It trains all that Muon does not.",
        type="adamw",
        lr=0.015,
        betas=[0.9, 0.99],
        weight_decay=0.01 if is_large else 0.5,
    )
    muon = commented_table(
        type="muon",
        match=[f"layers.{name}.weight" for name in _hidden_layers(is_large)],
        lr=0.012 if is_large else 0.005 if problem.is_wide else 0.015,
        weight_decay=0.2 if is_large else 1.0,
        momentum=0.9 if is_large else 0.85,
        ns_steps=5 if is_large else 3,
        adjust_lr_fn="match_rms_adamw",
    )
    for table in (adamw, muon):
        table["schedule"] = _inline_table(type="cosine", warmup="1 epoch")
    scale_group = _inline_table(
        match="layers.scale.weight",
        lr_scale=3 if is_large else 12,
        weight_decay=0.1 if is_large else 0.0,
    )
    adamw.add(tomlkit.key(["groups", "scale"]), scale_group)
    if problem.has_text:
        adamw.add(tomlkit.key(["groups", "text"]), _inline_table(match="layers.columns.texts.**", weight_decay=5.0))
    tables = tomlkit.table(is_super_table=True)
    tables.update(adamw=adamw, muon=muon)
    return tables


def _inline_table(**values: Any) -> InlineTable:
    table = tomlkit.inline_table()
    table.update(values)
    return table
