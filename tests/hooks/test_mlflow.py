import os
import random
import shutil
import socket
from pathlib import Path

import pytest
from mlflow import MlflowClient
from support import assert_same, command, config, metrics, refused, small_run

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


def test_the_values_that_a_killed_run_sent_after_its_checkpoint_are_overruled():
    uri = f"sqlite:///{os.getcwd()}/mlflow.db"
    path = config(f'[hooks.mlflow]\ntype = "mlflow"\nuri = "{uri}"\nmodel = false')
    Trainer.from_config(path, out="run").fit(epochs=2)
    shutil.copytree("run", "at_checkpoint")
    Trainer.from_config(path, out="run").fit(epochs=4, resume=True)
    Trainer.from_config(path, {"optimizer.lr": 0.125}, out="at_checkpoint").fit(epochs=4, resume=True)
    history = MlflowClient(uri).get_metric_history(Path("run/mlflow-run.txt").read_text(), key := "train.epoch_loss")
    newest = {each.step: each.value for each in sorted(history, key=lambda each: each.timestamp)}
    assert newest == {row["run.step"]: row[key] for row in metrics("at_checkpoint") if key in row}
    assert len(history) == 6


def test_a_store_that_cannot_be_used_is_refused_before_step_1():
    (run := small_run()).add_hook(hooks.MLflow("nothing://here"))
    with refused("cannot use the MLflow store"):
        run.fit(epochs=1)
    assert run.registry["run.step"] == 0


def test_a_server_that_is_down_stops_nothing_and_leaves_the_global_generators_alone(log):
    def draws(*hook):
        run, drawn = small_run(), []
        for each in (*hook, lambda _: drawn.append(random.random())):
            run.add_hook(each)
        run.fit(epochs=2)
        return drawn

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert draws(hooks.MLflow(f"http://127.0.0.1:{closed.getsockname()[1]}")) == draws()
    assert any("MLflow lacks some of this run" in line for line in log)


@pytest.mark.long
def test_a_sweeps_workers_share_a_new_database_and_experiment():
    path = config('[hooks.mlflow]\ntype = "mlflow"\nuri = "sqlite:///mlflow.db"\nexperiment = "new"', example="sweep")
    command("sweep", path, "--out", "out", "--workers", "2", "--set", "sweep.trials=4", "--set", "run.epochs=1")
    client = MlflowClient(f"sqlite:///{os.getcwd()}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("new").experiment_id])
    assert [each.info.status for each in runs] == ["FINISHED"] * 4
