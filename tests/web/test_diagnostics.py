"""The figures of the page's Model view, against scikit-learn."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import calibration, dummy, metrics
from support import blobs, mlp, small_run
from torch import nn

from trainer import scorers
from trainer.analysis import validation_sample


def diagnosed(network, loss, train, validation, *attached):
    run = small_run(network, loss=loss, data={"train": train, "validation": validation}, out="run")
    for each in attached:
        run.add_scorer(each)
    run.fit(epochs=2)
    with torch.no_grad():
        return json.loads(Path("run/diagnostics.json").read_text())["validation"], network.eval()(validation[0])


def test_several_classes():
    x, y = blobs(300, 1)
    found, outputs = diagnosed(mlp(), "cross_entropy", blobs(), (x, y), scorers.Accuracy(top=[1, 2]))
    chances, prior = outputs.softmax(1), dummy.DummyClassifier().fit(x, y).predict_proba(x)
    assert found["confusion"] == metrics.confusion_matrix(y, chances.argmax(1)).tolist()
    for label, curve in enumerate(found["curves"]):
        assert curve["auc"] == pytest.approx(metrics.roc_auc_score(y == label, chances[:, label]))
        assert curve["average_precision"] == pytest.approx(
            metrics.average_precision_score(y == label, chances[:, label])
        )
        assert metrics.auc(curve["false_positives"], curve["recall"]) == pytest.approx(curve["auc"], abs=0.005)
    top = {name: metrics.top_k_accuracy_score(y, prior, k=k) for name, k in (("accuracy", 1), ("accuracy_top2", 2))}
    assert found["baseline"] == pytest.approx(top | {"loss": metrics.log_loss(y, prior)})


def test_one_logit():
    (x, y), (a, b) = blobs(200, 1, classes=2), blobs(classes=2)
    found, outputs = diagnosed(mlp(outputs=1), nn.BCEWithLogitsLoss(), (a, b[:, None].float()), (x, y[:, None].float()))
    observed, predicted = calibration.calibration_curve(y, outputs.sigmoid()[:, 0], n_bins=10)
    sums = {name: np.array(found["calibration"][name]) for name in ("weights", "observed", "predicted")}
    used = sums["weights"] > 0
    assert sums["observed"][used] / sums["weights"][used] == pytest.approx(observed)
    assert sums["predicted"][used] / sums["weights"][used] == pytest.approx(predicted, rel=1e-4)


def test_a_regression():
    x, _ = blobs(100, 1)
    y = 3 * x[:, :1] + 5
    found, outputs = diagnosed(mlp(outputs=1), nn.MSELoss(), (x, y), (x, y), scorers.MAE())
    assert found["residuals"][0]["predicted"] == pytest.approx(outputs[:, 0].tolist(), abs=1e-5)
    constant = dummy.DummyRegressor().fit(x, y).predict(x)
    expected = {"mae": metrics.mean_absolute_error(y, constant), "loss": metrics.mean_squared_error(y, constant)}
    assert found["baseline"] == pytest.approx(expected, rel=1e-5)


def test_a_large_sorted_set_is_sampled_evenly_and_its_pictures_show_mistakes(monkeypatch):
    monkeypatch.setattr(validation_sample, "_MAX_VALUES", 2000)
    x, y = torch.randn(3000, 1, 4, 4), torch.arange(3000) // 1000
    found, _ = diagnosed(nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), "cross_entropy", (x, y), (x, y))
    assert found["total"] == 3000 and 250 <= found["rows"] <= 500
    assert np.sum(found["confusion"], 1) / found["rows"] == pytest.approx([1 / 3] * 3, abs=0.02)
    assert [each["actual"] != each["predicted"] for each in found["samples"]] == [True] * 12 + [False] * 12
