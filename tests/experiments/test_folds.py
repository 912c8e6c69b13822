import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from sklearn import metrics
from support import assert_same, blobs, command, config, refused, small_run

from trainer import Ensemble, Trainer, load_model
from trainer.experiments import cross_validate

ONE_SPLIT = ("--set", "data.validation={split=0.2}")
FOLDS = ("--set", "data.validation.split=none", "--set", "data.validation.folds=3", "--set", "run.epochs=4")


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def test_each_fold_is_an_ordinary_run_and_the_folder_has_their_means_and_predictions():
    command("fit", config(example="wdbc"), "--out", "cv", *FOLDS)
    each = [summary(f"cv/fold-{n}")["scores.validation.auc"] for n in (1, 2, 3)]
    assert summary("cv")["scores.validation.auc"] == pytest.approx(np.mean(each)) and summary("cv")["folds.count"] == 3
    assert summary("cv")["folds.std.scores.validation.auc"] == pytest.approx(np.std(each, ddof=1))
    command("fit", "cv/fold-2/config.toml", "--out", "again")
    assert_same(load_model("again").network, load_model("cv/fold-2").network)
    kept, table = pl.read_csv("cv/out_of_fold.csv"), pl.read_csv("data/wdbc.csv")
    assert kept["row"].to_list() == list(range(1, 570))
    for n in (1, 2, 3):
        own = kept["fold"] == n
        values = load_model(f"cv/fold-{n}").predict(table.filter(own)).values.flatten()
        np.testing.assert_allclose(kept.filter(own)["probability_malignant"], values, atol=1e-6)
        assert metrics.roc_auc_score(table.filter(own)["diagnosis"], values) == pytest.approx(each[n - 1], abs=1e-3)
    assert "0.9" in command("get", "cv", "scores.validation.auc").stdout


@pytest.mark.parametrize("task", ["classes", "numbers"])
def test_the_folder_predicts_scores_and_exports_as_the_mean_of_its_folds(task):
    path, table = config("[data.test]\nsplit = 0.2", "wdbc"), pl.read_csv("data/wdbc.csv")
    target = table.columns[0] if task == "numbers" else "diagnosis"
    changes = {"data.validation": {"folds": 3}, "run.epochs": 3, "scorers": {}}
    if task == "numbers":
        changes |= {"data.train.target": target, "data.train.ignore": "diagnosis", "loss.type": "squared_error"}
        changes["preprocess"] = [{"type": "standardise"}, {"type": "standardise", "on": "targets"}]
        changes["scorers"] = {"rmse": {"type": "rmse", "on": ["validation", "test"]}}
    cross_validate(path, changes, out="cv")
    mean = np.mean([load_model(f"cv/fold-{n}").predict(table).values.flatten().numpy() for n in (1, 2, 3)], 0)
    command("predict", "cv", "data/wdbc.csv", "--out", "p.csv")
    np.testing.assert_allclose(pl.read_csv("p.csv")[:, -1], mean, 1e-5, 1e-6)
    command("export", "cv", "--format", "onnx", "--out", "m.onnx")
    inputs = table.drop("diagnosis", target).to_numpy().astype("float32")
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("m.onnx").run(None, {"inputs": inputs})[0][:, 0], mean, 1e-4, 1e-5
    )
    scores = json.loads(command("score", "cv/config.toml", "cv", "--json").stdout)
    test = Trainer.from_config("cv/fold-1/config.toml").registry["data.test.rows"].numpy()
    truth, key = table[target].to_numpy()[test], "scores.test.rmse" if task == "numbers" else "scores.test.loss"
    measure = metrics.root_mean_squared_error if task == "numbers" else metrics.log_loss
    assert scores[key] == pytest.approx(measure(truth, mean[test]), rel=1e-4)
    # Each fold has trained on the others' rows, so there the scores stay out of fold.
    assert scores["scores.validation.loss"] == pytest.approx(summary("cv")["scores.validation.loss"], rel=1e-5)


def test_folds_are_not_scored_on_rows_that_they_trained_on_nor_taken_for_one_network():
    command("fit", path := config(example="wdbc"), "--out", "cv", *FOLDS)
    assert "their own config" in command("score", path, "cv", code=2).output
    assert "cv/fold-1" in command("merge", "cv", "cv", "--out", "m.safetensors", code=2).output
    assert "ensemble" in command("maximise", "cv", "--target", "0", "--out", "x.npy", code=2).output
    assert "holds folds" in command("fit", path, "--out", "cv", "--resume", *ONE_SPLIT, code=2).output
    assert "earlier run" in command("fit", path, "--out", "cv", *FOLDS, code=2).output
    assert "validation" in command("describe", "cv/config.toml").stdout


def test_resumed_folds_finish_the_rest_and_take_a_new_length():
    command("fit", path := config(), "--out", "whole", *FOLDS, "--set", "run.epochs=6")
    command("fit", path, "--out", "cv", *FOLDS)
    shutil.rmtree("cv/fold-3"), Path("cv/summary.json").unlink()
    with refused("not finished", "--resume"):
        load_model("cv")
    command("fit", path, "--out", "cv", *FOLDS, "--set", "run.epochs=6", "--resume")
    assert_same(load_model("cv").network, load_model("whole").network)
    assert Path("cv/out_of_fold.csv").read_text() == Path("whole/out_of_fold.csv").read_text()


def test_a_fold_that_a_hook_ended_stays_ended():
    def make(settings, out):
        run = small_run(data={"train": blobs(), "validation": {"folds": 2, **settings}}, out=out, epochs=9)
        run.add_hook(lambda registry: registry.assign("run.stop_reason", "enough"), "stop", every="2 epochs")
        return run

    cross_validate(make, folds=2, out="cv")
    cross_validate(make, folds=2, out="cv", resume=True)
    assert [summary(f"cv/fold-{n}")["run.epoch"] for n in (1, 2)] == [2, 2]


def test_a_function_that_ignores_its_fold_is_refused():
    def make(settings, out):
        return small_run(data={"train": blobs(), "validation": {"folds": 2, "fold": 1}}, out=out, epochs=1)

    with refused("fold 2", 'settings["fold"]'):
        cross_validate(make, folds=2, out="cv")


def test_models_of_any_form_are_averaged_label_by_label():
    path = config(example="wdbc")
    Trainer.from_config(path, out="one").fit(epochs=2)
    wide = {"loss.type": "cross_entropy", "layers.out.size": 2, "scorers": {}}
    wide["data.train.features"] = pl.read_csv("data/wdbc.csv").columns[3:9]
    Trainer.from_config(path, wide, out="two").fit(epochs=2)
    one, two = (load_model(name).predict("data/wdbc.csv").values[:, -1] for name in ("one", "two"))
    for first, *rest in (("one", "two", "two"), ("two", "one", "two")):
        command("predict", first, "data/wdbc.csv", "--out", "p.csv", "--with", *rest)
        np.testing.assert_allclose(pl.read_csv("p.csv")["probability_malignant"], (one + 2 * two) / 3, atol=1e-6)
    command("init", "iris", "iris"), Trainer.from_config("iris/config.toml", out="iris/run").fit(epochs=1)
    with refused("model 2 predicts the labels", "setosa"):
        Ensemble([load_model("one"), load_model("iris/run")])
    assert "--with" in command("predict", "one", "data/wdbc.csv", "two", "--out", "p.csv", code=2).output


def test_the_soup_command_keeps_only_what_helps():
    path = config(example="wdbc")
    for name, rate, epochs in (("a", 0.004, 30), ("b", 0.0005, 25), ("bad", 1e-7, 1)):
        Trainer.from_config(path, {"optimizer.lr": rate}, out=name).fit(epochs=epochs)
    text = command("merge", "bad", "a", "b", "--method", "soup", "--config", path, "--out", "s.safetensors").stdout
    kept = [line.split()[0] for line in text.splitlines() if line.endswith("in the soup")]
    assert kept and "bad" not in kept
    weights = [load_model(name).network.state_dict() for name in kept]
    mean = {name: torch.stack([each[name] for each in weights]).mean(0) for name in weights[0]}
    torch.testing.assert_close(load_model("s.safetensors").network.state_dict(), mean)
    loss = json.loads(command("score", path, "s.safetensors", "--json").stdout)["scores.validation.loss"]
    assert loss <= min(summary(name)["scores.validation.loss"] for name in "ab") + 1e-9
    Trainer.from_config(path, {"run.seed": 1}, out="other").fit(epochs=1)
    assert (
        "one split" in command("merge", "a", "other", "--method", "soup", "--config", path, "--dry-run", code=2).output
    )


def test_folds_are_not_scored_on_another_division_of_the_rows():
    command("fit", path := config(example="wdbc"), "--out", "cv", *FOLDS)
    assert "another split" in command("score", path, "cv", *FOLDS, "--set", "data.validation.folds=5", code=2).output
    pl.read_csv("data/wdbc.csv").sample(fraction=1, shuffle=True, seed=0).write_csv("data/wdbc.csv")
    assert "another split" in command("importance", "cv/config.toml", "cv", code=2).output


def test_out_of_fold_rows_are_the_tables_although_some_were_dropped():
    path, table = config(), pl.read_csv("data/iris.csv")
    table[[0, 70], table.columns[-1]] = None
    table.write_csv("data/iris.csv")
    command("fit", path, "--out", "cv", *FOLDS, "--set", "data.train.missing_target=drop")
    assert pl.read_csv("cv/out_of_fold.csv")["row"].to_list() == [row for row in range(2, 151) if row != 71]
