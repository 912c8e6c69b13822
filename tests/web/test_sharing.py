"""A report and an upload hold no secrets, no absolute paths and, by default, no data."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from support import assert_same, blobs, command, config, small_run
from torch import nn

from trainer import Preprocessor, Trainer, hooks, load_model

HOOKS = """
from pathlib import Path
from trainer import Hook

class Notify(Hook):
    writes = ("shared.row",)

    def __init__(self, api_key, url, outbox: Path):
        self.api_key, self.url, self.outbox = api_key, url, str(outbox)

    def invoke(self, registry):
        registry["shared.row"] = ["Ada Lovelace", 36]
        if registry["run.epoch"] == 2:
            raise RuntimeError(f"{self.api_key} is refused by {self.url}; see {self.outbox}/log")
"""
NOTIFY = (
    '[hooks.notify]\ntype = "mine.py:Notify"\napi_key = "K3Y-42"\nurl = "https://ada:PA55@chat.invalid"\noutbox = "o"\n'
)


def saved_in(*arguments):
    command("report", *arguments, "--out", "page.html")
    return re.search(r'id="saved">(.*?)</script>', Path("page.html").read_text(encoding="utf-8"))[1]


def test_a_report_of_a_failed_run_has_no_secret_path_or_row():
    with pytest.raises(Exception, match="is refused by"):
        Trainer.from_config(
            config(NOTIFY + "[hooks.autosave]\nevery = '1 epoch'", mine=HOOKS), out=Path("a/run").resolve()
        ).fit(epochs=3)
    os.mkdir("b")
    os.symlink("../a/run", "b/run")
    text = saved_in(Path("a/run").resolve(), Path("b/run").absolute())
    assert not [each for each in ("K3Y-42", "PA55", os.getcwd(), Path.cwd().name, "Lovelace") if each in text]
    answers = json.loads(text)["answers"]
    assert list(answers) == ["run", "b/run"]
    assert "*** is refused by https://***@chat.invalid see …/log" in answers["run"]["status"]["reason"]
    assert answers["run"]["curves"]["facts"]["settings"]["data.train.path"] == "…/iris.csv"
    assert "scores.validation.loss" in answers["run"]["curves"]["series"]
    with_data = saved_in("a/run", "--with-data")
    assert "Lovelace" in with_data and "K3Y-42" not in with_data


def test_pictures_and_exact_targets_are_in_a_report_only_on_request():
    pictures, targets = torch.rand(30, 1, 6, 6), 100 * torch.rand(30, 1)
    data = {"train": (pictures, targets), "validation": (pictures, targets)}
    small_run(nn.Sequential(nn.Flatten(), nn.Linear(36, 1)), loss=nn.MSELoss(), data=data, out="run").fit(steps=1)

    def figures(text):
        return json.loads(text)["answers"]["run"]["model"]["sets"]["validation"]["reports"][0]

    plain, whole = saved_in("run"), saved_in("run", "--with-data")
    assert "data:image" in whole and "data:image" not in plain
    (exact,), (coarse,) = figures(whole)["residuals"], figures(plain)["residuals"]
    torch.testing.assert_close(torch.tensor(exact["actual"]), targets.flatten())
    assert set(exact["actual"]).isdisjoint(coarse["actual"])
    assert (targets - torch.tensor(coarse["actual"])).abs().amin(1).max() <= coarse["step"] / 2 <= 2.5


class Lookup(Preprocessor):
    def __init__(self, table, token):
        self.table, self.token, self.unit = table, token, "kg"

    def fit(self, values):
        self.mean = values.mean(0)

    def transform(self, values):
        return values - self.mean


@pytest.mark.long
def test_nothing_that_mlflow_gets_has_a_secret_or_a_path():
    from mlflow import MlflowClient

    here, uri = os.getcwd(), f"sqlite:///{os.getcwd()}/mlflow.db"
    path = config(NOTIFY + f'[hooks.mlflow]\ntype = "mlflow"\nuri = "{uri}"', mine=HOOKS)
    Trainer.from_config(path, out=Path("run").resolve()).fit(epochs=1)
    (run := small_run(preprocess=[Lookup(f"{here}/table.db", "K3Y-42")], out="own")).add_hook(hooks.MLflow(uri))
    run.fit(epochs=1)
    client = MlflowClient(uri)
    for logged in client.search_runs(["0"]):
        os.mkdir(folder := f"got-{logged.info.run_name}")
        client.download_artifacts(logged.info.run_id, "", folder)
        sent = [repr(logged.data).encode(), *(file.read_bytes() for file in Path(folder).iterdir())]
        assert not [each for each in ("K3Y-42", "PA55", here) if any(each.encode() in content for content in sent)]
    assert sorted(os.listdir("got-run")) == ["config.toml", "model.safetensors", "summary.json"]
    assert_same(load_model("got-run/model.safetensors").network, load_model("run").network)
    model = load_model("got-own/model.safetensors", preprocess=[step := Lookup("table.db", "new")])
    wanted = load_model("own", preprocess=[Lookup("", "")]).predict(blobs()[0]).values
    assert model.predict(blobs()[0]).values.equal(wanted) and (step.table, step.token) == ("table.db", "new")
