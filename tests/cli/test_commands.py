import csv
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hand_loops import LOOPS
from safetensors.torch import load_file
from sklearn import datasets, metrics
from support import CONFIGS, FASHION, assert_same, command, config, needs_fashion

from trainer import load_model


def summary(run="runs/001"):
    return json.loads(Path(run, "summary.json").read_text())


EXAMPLES = {
    "digits": ([], "scores.validation.accuracy", 0.96),
    "iris": ([], "scores.validation.accuracy", 0.9),
    "wdbc": ([], "scores.validation.accuracy", 0.95),
    "sweep": ([], "scores.validation.accuracy", 0.95),
    "merging": ([], "scores.swa.accuracy", 0.96),
    "maximise": ([], "shared.ideal.success", True),
    "recurrent": (["run.epochs=8"], "scores.validation.accuracy", 0.93),
    "fashion_mnist": (["run.epochs=1", f"data.folder={FASHION}"], "scores.test.accuracy", 0.83),
    "fashion_cnn": (
        ["run.steps=60", f"data.folder={FASHION}", "data.test=none", "data.test.split=0.01"],
        "scores.test.accuracy",
        0.65,
    ),
    "finetune": (["run.steps=3"], "run.step", 3),
}
DOWNLOADS = [pytest.mark.pretrained, pytest.mark.long]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(p.stem, marks=needs_fashion if "fashion" in p.stem else DOWNLOADS * (p.stem == "finetune"))
        for p in sorted(CONFIGS.glob("*.toml"))
        if p.stem not in (*LOOPS, "shakespeare", "ppo", "pinn", "lstm", "diffusion")  # which tests/recipes has
    ],
)
def test_each_example_trains(name):
    settings, key, least = EXAMPLES[name]
    assert name in command("init", "--help").stdout
    command("init", name, "demo")
    command("fit", "demo/config.toml", *(f"--set={each}" for each in settings))
    assert summary()[key] >= least


def test_help_and_the_live_commands_import_no_torch():
    command("fit", config(), "--set", "run.epochs=1")
    code = """if True:
        import sys
        from trainer.cli import main
        for line in ("--help", "fit --help", "get runs/001 layers.*.weight", "set runs/001 a=1", "stop runs/001"):
            main(line.split(), standalone_mode=False)
        assert "torch" not in sys.modules
    """
    assert (
        "layers.out.weight"
        in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


def test_the_resolved_config_reproduces_the_run_from_anywhere():
    command("init", "demo")
    command(
        "fit",
        "demo/config.toml",
        "--set",
        "layers.hidden.size=20",
        "--set",
        "run.epochs=2",
        "--set",
        "hooks.halve.factor=.1",
    )
    assert sorted(os.listdir("runs/001")) == [
        ".lock",
        "checkpoints",
        "config.toml",
        "diagnostics.json",
        "journal.jsonl",
        "log.txt",
        "metrics.jsonl",
        "model.safetensors",
        "origin.json",
        "past",
        "seen_rows.npz",
        "setup.json",
        "source",
        "steps.bin",
        "summary.json",
    ]
    command("fit", "runs/001/config.toml")
    assert_same(load_file("runs/001/model.safetensors"), load_file("runs/002/model.safetensors"))
    assert tomllib.loads(Path("runs/002/config.toml").read_text())["hooks"]["halve"]["factor"] == 0.1
    assert (
        load_model("runs/002").network.hidden.out_features == 20 and "epoch 2/2" in Path("runs/002/log.txt").read_text()
    )
    assert "already exists" in command("init", "demo", code=2).stderr


MINE = """
import torch
from beside import SCALE
from trainer import Hook
from trainer.scorers import Accuracy

class Net(torch.nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.inner = torch.nn.Linear(width, 3)
    def forward(self, x):
        return self.inner(x)

class Scaled(Accuracy):
    def compute(self):
        return SCALE

def loss(outputs, targets, scale=1.0):
    return scale * torch.nn.functional.cross_entropy(outputs, targets)

def note(registry, text):
    registry["shared.note"] = text

class Broken(Hook):
    def invoke(self, registry):
        return [][registry["run.step"]]
"""


def test_the_users_own_files_and_their_imports_work_in_each_folder():
    for scale in (7, 8):
        os.mkdir(f"p{scale}"), os.chdir(f"p{scale}")
        extra = '[network]\ntype="mine.py:Net"\nwidth=4\n[scorers.own]\ntype="mine.py:Scaled"\n'
        extra += '[hooks.note]\ntype="mine.py:note"\ntext="hi"'
        path = config(extra, mine=MINE, beside=f"SCALE = {scale}")
        path.write_text(
            re.sub(r"\[\[layers\]\][^\[]*", "", path.read_text())
            .replace('"cross_entropy"', '"mine.py:loss"\nscale=2\nlink="softmax"')
            .replace("[optimizer]", "[optimiser]")
        )
        command("fit", path, "--set", "loss.type=cross_entropy", "--set", "loss.scale=none", "--set", "run.epochs=1")
        assert (summary()["scores.validation.own"], summary()["shared.note"]) == (scale, "hi")
        assert "--config" in command("predict", "runs/001", "data/iris.csv", "--out", "p.csv", code=2).stderr
        command("predict", "runs/001", "data/iris.csv", "--out", "p.csv", "--config", path)
        command("fit", path, "--set", "run.epochs=1")
        assert summary("runs/002")["train.epoch_loss"] == pytest.approx(2 * summary()["train.epoch_loss"], rel=1e-3)
        os.chdir("..")


def test_an_error_in_the_users_code_shows_their_frames_the_hook_and_the_step():
    text = command("fit", config('[hooks.mine]\ntype="mine.py:Broken"', mine=MINE, beside="SCALE = 1"), code=1).stderr
    assert re.findall(r'File ".*/(\w+\.py)"', text) == ["mine.py"] and text.endswith(
        "IndexError: list index out of range\nin hook mine, at step 8\n"
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("run.epocs=3", "config.toml: run: unknown key 'epocs'; did you mean epochs"),
        ("run.epochs=ten", "epochs = 'ten' should be a valid integer"),
        ("run.epochs=none", "needs a length"),
        ("optimizer.type=adan", "optimizer: there is no type 'adan'; did you mean adam"),
        ("optimizer.lr=-1", "optimizer: Invalid learning rate"),
        ("optimizer.groups.b={match='layers.*.bais'}", "did you mean layers.*.bias"),
        ("optimizer.groups.b={match='layers.*.bias', decay=1}", "group b: unknown key 'decay'"),
        ("optimizer.schedule={type='cosine', warmup=5}", "optimizer.schedule: warmup = 5"),
        ("layers.hiden.size=3", "did you mean hidden"),
        ("layers.out.size=4", "3 labels but the network 4 outputs"),
        ("data.train.path=data/irs.csv", "did you mean iris.csv"),
        ("data.train.target=specie", "did you mean species"),
        ("scorer.a.type=f1", "did you mean scorers"),
        ("scorers.accuracy.on=test", "no validation run"),
        ("hooks.stop.patience=0", "hooks.stop: patience = 0"),
        ("hooks.stop.when=scores.validation.acuracy > 0.9", "did you mean scores.validation.accuracy"),
        ("hooks.x.type=hook.py:A", "did you mean hooks.py"),
        ("hooks.x.type=hooks.py:Halve", "did you mean HalveRate"),
        ("hooks.progres.enabled=false", "did you mean progress"),
        ("loss.type=squared_error", "'setosa' is not a number"),
        ("distributed.every=5 steps", 'only for strategy = "merge"'),
        ("epochs", "KEY=VALUE"),
    ],
)
def test_a_mistake_gets_place_value_and_remedy_and_leaves_no_folder(setting, message):
    text = command("fit", config(), "--set", setting, code=2).stderr
    assert message in text and "Traceback" not in text and not os.path.exists("runs")


def test_a_config_as_windows_saves_it_and_one_that_is_not_toml():
    path = config()
    text = path.read_text()
    path.write_bytes(b"\xef\xbb\xbf" + text.replace('"adam"', '"Adam"').replace("\n", "\r\n").encode())
    assert "engine: native" in command("describe", path).stdout
    path.write_text(text.replace('"adam"', "adam"))
    assert "type = adam" in command("fit", path, code=2).stderr


def test_describe_shows_layers_engine_hooks_and_keys():
    path = config(example="recurrent")
    text = command("describe", path).stdout
    assert re.search(r"reader +GRU +8 x 8 +96 +16,704", text) and "engine: native (" in text
    assert (
        text.index("control") < text.index("score_validation") < text.index("metrics") and "validation.accuracy" in text
    )
    assert command("describe", path, "optimizer.lr").stdout == "optimizer.lr  0.01\n" and not os.path.exists("unused")


def test_a_regression_goes_from_a_table_to_predictions_in_its_own_units():
    data = datasets.load_diabetes(scaled=False)
    frame = pl.DataFrame(data.data, data.feature_names).with_columns(
        y=data.target, id=pl.int_range(442).cast(pl.String).str.zfill(4)
    )
    frame.write_csv("d.csv")
    frame.drop("y").select(pl.all().exclude("age"), "age").reverse().write_parquet("new.parquet")
    path = config('[[preprocess]]\ntype="standardise"\non="targets"')
    settings = [
        "data.train={path='d.csv', target='y', ignore='id'}",
        "layers.out.size=1",
        "loss.type=squared_error",
        "scorers={r2={type='r2'}}",
    ]
    command("fit", path, *(f"--set={each}" for each in settings))
    command("predict", "runs/001", "new.parquet", "--out", "p.parquet", "--id", "id")
    found = pl.read_parquet("p.parquet").reverse()
    assert found.columns == ["id", "prediction"] and found["id"].equals(frame["id"])
    assert metrics.r2_score(data.target, found["prediction"]) > 0.45
    scores = json.loads(command("score", "runs/001/config.toml", "runs/001", "--json").stdout)
    assert scores["scores.validation.r2"] == summary()["scores.validation.r2"]


def test_labels_stay_text_in_a_spreadsheet():
    path = config()
    table = Path("data/iris.csv")
    table.write_text(table.read_text().replace("setosa", "<script>").replace("versicolor", "=1+$x$"))
    command("fit", path, "--out", "<b>")
    command("predict", "<b>", table, "--out", "p.csv")
    with open("p.csv") as file:
        rows = list(csv.DictReader(file))
    assert [rows[i]["prediction"] for i in (0, 50, 100)] == ["<script>", "'=1+$x$", "virginica"]
    assert sum(float(value) for key, value in rows[0].items() if key.startswith("probability_")) == pytest.approx(1)


def test_npy_files_train_and_predict():
    iris = datasets.load_iris()
    np.save("x.npy", iris.data), np.save("y.npy", iris.target)
    command("fit", config(), "--set", "data.train={inputs='x.npy', targets='y.npy'}")
    command("predict", "runs/001", "x.npy", "--out", "p.csv")
    assert metrics.accuracy_score(iris.target, pl.read_csv("p.csv")["prediction"]) > 0.95
    np.save("x.npy", iris.data[:, :3])
    assert "shape (3,)" in command("predict", "runs/001", "x.npy", "--out", "p.csv", code=2).stderr


def test_a_missing_extra_names_the_package_itself(monkeypatch):
    command("fit", config(), "--set", "run.epochs=1")
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    refusal = command("merge", "runs/001", "runs/001", "--align", "--out", "m.safetensors", code=2).stderr
    assert "pip install scipy" in refusal and "hooktrainer" not in refusal


def test_an_ended_run_is_scored_on_its_own_split_and_is_not_resumed_to_a_shorter_length():
    command("fit", path := config(), "--set", "run.seed=3", "--set", "run.epochs=4")
    scores = json.loads(command("score", path, "runs/001", "--json").stdout)
    assert scores["scores.validation.loss"] == summary()["scores.validation.loss"]
    shorter = ("--set", "run.seed=3", "--set", "run.epochs=2", "--resume")
    assert "already at step 32" in command("fit", path, *shorter, code=2).stderr
    found = json.loads(command("get", "runs/001", "layers.*.weight", "optimizer.lr", "--json").stdout)
    assert list(found) == ["layers.hidden.weight", "layers.out.weight", "optimizer.lr"]
