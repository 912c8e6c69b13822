"""Scores against scikit-learn, with sample weights, class weights and thresholds; and permutation importance."""

import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from support import assert_near, blobs, command, config, mlp, refused, small_run
from torch import nn

from trainer import Trainer, hooks, load_model, permutation_importance, scorers
from trainer.networks.losses import BinaryCrossEntropy, CrossEntropy


def by_label(function, **options):
    return lambda y, p, **weights: function(y, p.argmax(1), **options, **weights)


def by_share(function, **options):
    return lambda y, p, **weights: function(y, p[:, 1] if p.shape[1] == 2 else p, **options, **weights)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("classes", [2, 3])
def test_scores_of_classes_are_scikit_learns(classes, is_weighted):
    (x, y), w = blobs(90, classes=classes), torch.rand(90) * (torch.rand(90) > 0.2)
    run = small_run(
        mlp(outputs=classes), data={"train": (x, y), "validation": (x, (y, w) if is_weighted else y)}, engine="torch"
    )
    average = "binary" if classes == 2 else "macro"
    pairs = {
        scorers.Accuracy: by_label(metrics.accuracy_score),
        scorers.F1: by_label(metrics.f1_score, average=average),
        scorers.Recall: by_label(metrics.recall_score, average=average),
        scorers.ConfusionMatrix: by_label(metrics.confusion_matrix),
        scorers.RocAuc: by_share(metrics.roc_auc_score, multi_class="ovr"),
        scorers.AveragePrecision: by_share(metrics.average_precision_score),
        scorers.LogLoss: by_share(metrics.log_loss),
        scorers.Brier: by_share(metrics.brier_score_loss),
    }
    for kind in pairs:
        run.add_scorer(kind(), name=kind.__name__)
    found, shares = run.fit(epochs=1), run.registry["network.self"](x).double().softmax(1).detach().numpy()
    for kind, theirs in pairs.items():
        wanted = theirs(y.numpy(), shares, sample_weight=w.numpy() if is_weighted else None)
        np.testing.assert_allclose(found[f"scores.validation.{kind.__name__}"], wanted, 1e-5, err_msg=kind.__name__)


def test_a_column_of_weights_is_no_feature_and_weighs_the_loss_and_the_scores():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.random(60), "w": random.integers(0, 4, 60), "y": random.random(60)})
    (
        frame.to_csv("t.csv", index=False),
        frame.loc[frame.index.repeat(frame["w"])].drop(columns="w").to_csv("many.csv", index=False),
    )
    tables = {
        "run": {"epochs": 5, "batch_size": 500},
        "layers": [{"type": "dense", "size": 1}],
        "loss": {"type": "squared_error"},
        "data": {
            "train": {"path": "t.csv", "target": "y", "weights": "w"},
            "same": {"path": "t.csv"},
            "many": {"path": "many.csv"},
        },
        "optimizer": {"type": "sgd", "lr": 0.1},
        "scorers": {n: {"type": n, "on": ["same", "many"]} for n in ("rmse", "mae", "r2")},
    }
    found = (run := Trainer.from_config(tables)).fit()
    for name in ("loss", "rmse", "mae", "r2"):
        assert found[f"scores.same.{name}"] == pytest.approx(found[f"scores.many.{name}"], rel=1e-5)
    (repeated := Trainer.from_config(tables, {"data.train": {"path": "many.csv", "target": "y"}})).fit()
    torch.testing.assert_close(run.registry["layers.0.weight"], repeated.registry["layers.0.weight"])
    frame.assign(w=-frame["w"] - 1).to_csv("t.csv", index=False)
    with refused("line 2, column w", "from 0 up"):
        Trainer.from_config(tables)


def test_balanced_weights_are_scikit_learns():
    x, y = blobs(80)[0], torch.tensor([0] * 60 + [1] * 15 + [2] * 5)
    given = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=y.numpy()))

    def reference(dtype):
        (
            run := small_run(
                loss=nn.CrossEntropyLoss(given.to(dtype)), data={"train": (x, y)}, dtype=dtype, engine="torch"
            )
        ).fit(epochs=2)
        return run

    (run := small_run(loss=CrossEntropy("balanced"), data={"train": (x, y)})).fit(epochs=2)
    assert_near(run, reference)
    small_run(
        mlp(outputs=1), loss=(loss := BinaryCrossEntropy(weight="balanced")), data={"train": (x, (y > 0).float())}
    )
    assert loss.pos_weight.tolist() == [3]
    with refused("as a table or as arrays"):
        small_run(loss=CrossEntropy("balanced"), data={"train": [(x, y)]})


@pytest.mark.parametrize("goal", ["f1", "accuracy", "balanced_accuracy"])
def test_the_threshold_is_the_best_there_is_and_the_scores_and_the_saved_model_follow_it(goal):
    path = config(f'[scorers.f1]\ntype = "f1"\n[hooks.cut]\ntype = "threshold"\ngoal = "{goal}"', "wdbc")
    found = (run := Trainer.from_config(path, {"optimizer.lr": 2e-4}, out="run")).fit(epochs=2)
    rows = pd.read_csv("data/wdbc.csv").iloc[run.registry["data.validation.rows"].numpy()]
    result, truth = load_model("run").predict(rows), rows["diagnosis"] == "malignant"
    said, shares, score = (
        np.array(result.labels) == "malignant",
        result.values.numpy()[:, 0],
        functools.partial(getattr(metrics, f"{goal}_score"), truth),
    )
    assert score(said) == pytest.approx(max(score(shares >= cut) for cut in shares)) and score(said) > score(
        shares > 0.5
    )
    assert found["scores.validation.f1"] == pytest.approx(metrics.f1_score(truth, said))
    assert found["scores.validation.accuracy"] == pytest.approx(metrics.accuracy_score(truth, said))
    assert (
        json.loads(command("score", path, "run", "--json").stdout)["scores.validation.f1"]
        == found["scores.validation.f1"]
    )


def test_a_threshold_for_three_classes_is_refused_before_step_1():
    (run := small_run()).add_hook(hooks.Threshold())
    with refused("two labels"):
        run.fit(epochs=1)
    assert run.registry["run.step"] == 0


def test_importance_names_the_step_that_hides_a_tables_columns():
    with refused("use a reshape layer"):
        permutation_importance(Trainer.from_config(config(example="digits")).registry)


def test_importance_is_what_theory_says_for_a_linear_model():
    x, network = torch.randn(4000, 3), nn.Linear(3, 1, bias=False)
    network.weight.data = torch.tensor([[1.0, 3.0, 0.0]])
    data = dict.fromkeys(("train", "validation"), (x, network(x).detach()))
    run = small_run(network, loss=nn.MSELoss(), data=data, out="run")
    found = permutation_importance(run.registry)
    assert list(found) == ["1", "0", "2"] and list(found.values()) == pytest.approx([18, 2, 0], rel=0.08)
    run.add_hook(hooks.Importance()), run.fit(epochs=0)
    assert json.loads(Path("run/importance.json").read_text()) == pytest.approx(found)


def test_your_own_scorer_keeps_its_own_weights_and_threshold_or_gets_the_runs():
    class Mine(scorers.Scorer):
        weights = (1, 2)

        def reset(self): ...
        def update(self, predictions, targets): ...
        def compute(self):
            return self.threshold + sum(self.weights)

    run, own = small_run(), Mine()
    own.threshold = 0.5
    run.add_scorer(Mine(), name="follows"), run.add_scorer(own, name="own")
    run.registry["run.threshold"] = 0.25
    scores = run.validate()
    assert (scores["scores.validation.follows"], scores["scores.validation.own"]) == (3.25, 3.5)
