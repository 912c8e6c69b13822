"""A torchmetrics metric never ignores sample weights in silence."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import accuracy_score
from support import config, refused

from trainer import Model, Trainer

METRIC = '[scorers.theirs]\ntype = "torchmetrics.classification:MulticlassAccuracy"\nnum_classes = 3\naverage = "micro"'


@pytest.mark.parametrize(("scale", "weighted"), [(1, True), (0.3, False), (0.3, True)])
def test_whole_weights_are_used_and_others_are_refused_unless_turned_off(scale, weighted):
    path, table, weights = config(METRIC), pl.read_csv("data/iris.csv"), np.arange(150) % 4 * scale
    table.with_columns(weight=weights).write_csv("data/iris.csv")
    run = Trainer.from_config(path, {"data.train.weights": "weight", "scorers.theirs.weighted": weighted})
    if weighted and scale != 1:
        with refused("torchmetrics", "weighted = false"):
            run.fit(epochs=1)
        assert run.registry["run.step"] == 0
        return
    found, rows = run.fit(steps=2)["scores.validation.theirs"], run.registry["data.validation.rows"].numpy()
    labels = Model.of(run.registry).predict(table[rows]).labels
    assert found == pytest.approx(
        accuracy_score(table[rows, -1], labels, sample_weight=weights[rows] if weighted else None)
    )
