import os

import pytest
from mlflow import MlflowClient
from support import assert_same, config, metrics, refused, small_run

from trainer import Trainer, hooks, load_model


def test_one_mlflow_run_has_the_settings_curves_and_model_across_a_resume():
    uri = f"sqlite:///{os.getcwd()}/mlflow.db"
    path = config(f'[hooks.mlflow]\ntype = "mlflow"\nuri = "{uri}"\nexperiment = "flowers"')
    Trainer.from_config(path).describe()
    Trainer.from_config(path, out="run").fit(epochs=3)
    (run := Trainer.from_config(path, {"optimizer.lr": 0.125}, out="run")).fit(epochs=6, resume=True)
    client = MlflowClient(uri)
    (logged,) = client.search_runs([client.get_experiment_by_name("flowers").experiment_id])
    assert logged.info.status == "FINISHED" and logged.data.tags["optimizer.lr"] == "0.125"
    assert logged.data.params["loss.type"] == run.registry["run.config"]["loss"]["type"]
    assert not any(uri in value for value in logged.data.params.values())
    for key in ("scores.validation.loss", "train.epoch_loss"):
        curve = sorted((each.step, each.value) for each in client.get_metric_history(logged.info.run_id, key))
        assert curve == [(row["run.step"], row[key]) for row in metrics("run") if key in row] and len(curve) == 6
    assert_same(load_model(client.download_artifacts(logged.info.run_id, "model.safetensors", ".")).network, run)

    (failing := small_run()).add_hook(hooks.MLflow(uri, "failures"))
    failing.add_hook(lambda registry: 1 / 0, every="2 epochs")
    with pytest.raises(ZeroDivisionError):
        failing.fit(epochs=3)
    (logged,) = client.search_runs([client.get_experiment_by_name("failures").experiment_id])
    assert logged.info.status == "FAILED" and "train.epoch_loss" in logged.data.metrics


def test_a_store_that_cannot_be_used_is_refused_before_step_1():
    (run := small_run()).add_hook(hooks.MLflow("nothing://here"))
    with refused("cannot use the MLflow store"):
        run.fit(epochs=1)
    assert run.registry["run.step"] == 0
