"""Weights are loaded, scored and merged only in the network, and for the data, that they were trained for."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT, assert_same, blobs, command, mlp, refused, small_run
from torch import nn

from trainer import Graph, Trainer, hooks, initialise, load_model, load_weights, save_model
from trainer.mergers import AverageMerger, as_merger, greedy_soup, merge_files

X, Y = blobs()
NET = """
from torch import nn
from torch.nn import functional

class Net(nn.Module):
    def __init__(self, gain=1.0, p=0.1, act=functional.relu):
        super().__init__()
        self.hidden, self.out = nn.Linear(6, 8), nn.Linear(8, 3)
        self.gain, self.p, self.act, self.calls, self.note = gain, p, act, 0, "first"

    def head(self, hidden):
        return self.gain * self.out(hidden)

    def forward(self, x):
        self.calls += 1
        return self.head(functional.dropout(self.act(self.hidden(x)), self.p, self.training))
"""


def own(*edits, name="Net", **arguments):
    """A network of the user's own, after some pairs of old and new text have been replaced in its source."""
    source, names = NET, {"__name__": "theirs"}
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    exec(source, names)
    return names[name](**arguments)


def saved(network, path="m.safetensors"):
    save_model(small_run(network, engine="torch").registry, path)
    return path


def attention(heads):
    return nn.Sequential(nn.Unflatten(1, (1, 6)), nn.TransformerEncoderLayer(6, heads, 4), nn.Flatten())


def graph(**last):
    dense = {"type": "dense", "size": 6}
    return Graph([dense | {"name": "a"}, dense | {"name": "b"}, dense | {"name": "c"} | last], (6,))


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        (lambda: mlp(nn.ReLU()), lambda: mlp(nn.Sigmoid()), "layers.1 was ReLU and is now Sigmoid"),
        (lambda: mlp(nn.LeakyReLU(0.5)), lambda: mlp(nn.LeakyReLU()), "negative_slope was 0.5"),
        (mlp, lambda: mlp().append(nn.Softmax(1)), "wired otherwise"),
        (lambda: attention(2), lambda: attention(3), "num_heads was 2 and is now 3"),
        (graph, lambda: graph(inputs=["a", "b"], combine="add"), "wired otherwise"),
        (graph, lambda: graph(activation="tanh"), "layers.c.activation was none and is now tanh"),
        (own, lambda: own(gain=3), "layers.gain was 1.0 and is now 3"),
        (own, lambda: own(act=torch.tanh), "layers.act was relu() and is now tanh()"),
        (own, lambda: own("self.gain * self", "self.gain + self"), "forward code of Net has changed"),
        (own, lambda: own("Net", "Other", "hidden(x)", "hidden(-x)", name="Other"), "was Net and is now Other"),
    ],
)
def test_another_network_is_refused_and_left_as_it_was(trained, given, message):
    torch.manual_seed(1)
    path, network = saved(first := trained()), given()
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    for load in (lambda: load_weights(network, path), lambda: load_model(path, network)):
        with refused(message, "allow_mismatch=True"):
            load()
    with refused("cannot merge network 2", "allow_mismatch"):
        as_merger("average").merge(network, first)
    with refused("cannot merge network 2"):
        greedy_soup([network, first], lambda _: 0.0)
    with refused(message, "allow_mismatch = true"):
        initialise(network, {"layers.**": {"type": "saved", "path": path}})
    network.load_state_dict(before)
    with refused("cannot merge m.safetensors", message):
        merge_files(as_merger("average"), [saved(network, "other.safetensors"), path], "merged.safetensors")
    assert_same(load_model(path, network, allow_mismatch=True).network, first)


class Stack(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (own, lambda: own("Net", "Renamed", name="Renamed")),
        (own, lambda: own(p=0.5)),
        (own, lambda: own(act=torch.relu)),
        (own, lambda: own('"first"', '"second"', "x):\n", 'rows):\n        """Scores."""\n\n', "(x)", "(rows)")),
        (own, lambda: own("    def head", "    def sample(self):\n        return 1\n\n    def head")),
        (lambda: mlp(nn.Dropout(0.5)), lambda: mlp(nn.Identity())),
        (lambda: mlp(nn.ReLU(inplace=True)), lambda: mlp(nn.ReLU()).append(nn.Dropout())),
        (lambda: mlp(nn.BatchNorm1d(9, momentum=0.5)), lambda: mlp(nn.BatchNorm1d(9))),
        (lambda: mlp(nn.Linear(9, 9)), lambda: mlp(nn.LazyLinear(9))),
        (mlp, Stack),
        (mlp, lambda: load_model("m.safetensors").network),
    ],
)
def test_a_network_that_computes_the_same_is_accepted(trained, given):
    (first := trained())(X)
    model = load_model(saved(first), given())
    torch.testing.assert_close(model.predict(X).values, first.eval()(X).softmax(1))


def test_a_setting_that_changed_in_training_comes_with_the_weights():
    run = small_run(network := own(), engine="torch", out="run")
    run.add_hook(lambda registry: registry.assign("layers.gain", registry["layers.gain"] / 2))
    run.fit(epochs=2)
    assert network.gain == 0.25
    torch.testing.assert_close(load_model("run", own()).predict(X).values, network.eval()(X).softmax(1))


def test_a_released_file_is_held_against_its_layers_and_opens():
    for file in (ROOT / "tests/fixtures").rglob("model.safetensors"):
        with file.open("rb") as opened:
            header = json.loads(
                json.loads(opened.read(int.from_bytes(opened.read(8), "little")))["__metadata__"]["hooktrainer"]
            )
        if header["layers"] and "activation" in header["layers"][0]:
            break
    network = load_model(file).network
    load_weights(network, file)
    next(network.children()).activation = "silu"
    with refused("activation was", "is now silu"):
        load_weights(network, file)


def test_fine_tuning_takes_a_part_into_another_network():
    path, network = (
        saved(first := mlp(nn.ReLU(), nn.Linear(9, 9), nn.ReLU())),
        mlp(nn.ReLU(), nn.Linear(9, 9), nn.Tanh(), seed=1),
    )
    initialise(network, {"layers.0.*": {"type": "saved", "path": path}})
    assert_same(network[0], first[0])
    with refused("layers.3 was ReLU and is now Tanh"):
        initialise(network, {"layers.2.*": {"type": "saved", "path": path}})
    initialise(network, {"layers.**": {"type": "saved", "path": path, "allow_mismatch": True}})
    assert_same(network, first)


def table(path="t.csv", seed=0, labels=("cat", "dog", "fox"), unit=1.0, columns="ab"):
    random = np.random.default_rng(seed)
    numbers = {name: unit * random.normal(5, 1, 90) for name in columns}
    pl.DataFrame(numbers | {"y": [*labels] * 30, "z": [*labels[::-1]] * 30}).write_csv(path)
    return {
        "run": {"steps": 1, "engine": "torch"},
        "data": {"train": {"path": path, "target": "y", "ignore": ["z"]}, "validation": {"split": 0.2}},
        "preprocess": [{"type": "standardise"}],
        "layers": [
            {"name": "hidden", "type": "dense", "size": 4, "activation": "relu"},
            {"name": "out", "type": "dense", "size": 3},
        ],
        "loss": {"type": "cross_entropy"},
        "optimizer": {"type": "sgd"},
    }


def fit(out, tables):
    Trainer.from_config(tables, out=out).fit()


@pytest.mark.parametrize(
    ("change", "message", "unaffected"),
    [
        ({"labels": ("dog", "fox", "owl")}, "the labels were [dog, fox, owl] and are now [cat, dog, fox]", "hidden"),
        ({"columns": "ba"}, "the columns were [b, a]", "out"),
        ({"unit": 100.0}, "standardise was fitted to other values", "out"),
    ],
)
def test_models_of_other_data_are_merged_only_where_that_does_not_matter(change, message, unaffected):
    fit("first", table())
    fit("other", table(**change))
    shutil.copy("other/model.safetensors", "copy.safetensors")
    merge = ("merge", "first", "copy.safetensors", "--out", "m.safetensors")
    said = " ".join(command(*merge, code=2).stderr.split())
    assert message in said and "--allow-mismatch" in said and not Path("m.safetensors").exists()
    command(*merge, "--only", f"layers.{unaffected}.*")
    command(*merge, "--allow-mismatch")

    (run := Trainer.from_config(table())).add_hook(hooks.Merge(["other"]))
    with refused(message):
        run.fit()
    assert run.registry["run.step"] == 0
    (run := Trainer.from_config(table())).add_hook(hooks.Merge(["other"], only=f"layers.{unaffected}.*"))
    assert run.fit()["run.step"] == 1


def test_fine_tunes_of_one_base_merge_but_labels_and_columns_must_keep_their_places():
    fit("base", table(labels=("ant", "bee", "cow")))
    start = {"initialisers": {"layers.**": {"type": "saved", "path": "base"}}}
    for seed in (1, 2):
        fit(f"tuned-{seed}", table(seed=seed) | start)
    command("merge", "tuned-1", "tuned-2", "--base", "base", "--method", "task_arithmetic", "--out", "m.safetensors")
    base, one, two = (load_file(f"{run}/model.safetensors")["out.bias"] for run in ("base", "tuned-1", "tuned-2"))
    torch.testing.assert_close(load_file("m.safetensors")["out.bias"], one + two - base)
    for change, message in (({"labels": ("bee", "cow", "dog")}, "the labels were"), ({"columns": "ba"}, "the columns")):
        with refused(message, "allow_mismatch = true"):
            Trainer.from_config(table(**change) | start)


def test_a_model_is_not_scored_in_other_layers_or_on_another_target():
    fit("run", table())
    shutil.copy("run/model.safetensors", "copy.safetensors")
    score = ("score", "run/config.toml", "copy.safetensors", "--json")
    assert "activation was relu" in command(*score, "--set", "layers.hidden.activation=tanh", code=2).stderr
    other = ("--set", "data.train.target=z", "--set", 'data.train.ignore=["y"]')
    assert "target" in command(*score, *other, code=2).stderr
    table(labels=("cat", "dog", "owl"))
    assert "owl" in command(*score, code=2).stderr


def test_each_command_that_takes_a_config_holds_its_network_against_the_model():
    Path("net.py").write_text(NET)
    pl.DataFrame(X.numpy()).with_columns(y=Y.numpy()).write_csv("t.csv")
    text = (
        'run.steps = 1\nloss.type = "cross_entropy"\noptimizer.type = "sgd"\ndata.validation.split = 0.2\n'
        'data.train = { path = "t.csv", target = "y" }\n[network]\ntype = "net.py:Net"\n'
    )
    Path("c.toml").write_text(text)
    command("fit", "c.toml", "--out", "run", "--set", "network.gain=3")
    model = shutil.copy("run/model.safetensors", "copy.safetensors")
    predict = ("predict", model, "t.csv", "--out", "p.csv", "--config", "c.toml")
    for words in (
        predict,
        ("score", "c.toml", model),
        ("importance", "c.toml", model),
        ("export", model, "--format", "torch", "--out", "m.pt2", "--config", "c.toml"),
        ("maximise", model, "--target", "1", "--out", "m.csv", "--config", "c.toml"),
        ("merge", model, model, "--method", "soup", "--config", "c.toml", "--out", "m.safetensors"),
    ):
        said = " ".join(command(*words, code=2).stderr.split())
        assert "layers.gain was 3" in said and "allow_mismatch = true under [network]" in said
    for more in ("gain = 3\np = 0.9", "allow_mismatch = true"):
        Path("c.toml").write_text(text + more)
        command(*predict)


def test_adapters_are_merged_only_if_their_products_are():
    first, second = torch.randn(2, 4), torch.randn(3, 4, 2)
    for name, a, b in (("one", first, second[0]), ("shared", first, second[1]), ("apart", -first, second[2])):
        save_file({"q.lora_A.default.weight": a, "q.lora_B.default.weight": b}, f"{name}.safetensors")
    assert "--format hf" in command("merge", "one.safetensors", "apart.safetensors", "--dry-run", code=2).stderr
    command("merge", "one.safetensors", "shared.safetensors", "--out", "m.safetensors")
    a, b = (load_file("m.safetensors")[f"q.lora_{factor}.default.weight"] for factor in "AB")
    torch.testing.assert_close(b @ a, (second[:2] @ first).mean(0))


def folder(name, value, **config):
    Path(name, "2_Dense").mkdir(parents=True)
    save_file({"classifier.weight": torch.full((2,), value)}, f"{name}/model.safetensors")
    save_file({"linear.weight": torch.full((2,), 10 * value)}, f"{name}/2_Dense/model.safetensors")
    Path(name, "config.json").write_text(
        json.dumps({"id2label": ["no", "yes"], "hidden_act": "gelu", "dropout": value} | config)
    )


def test_hugging_face_folders_are_merged_whole_and_only_if_they_agree():
    folder("a", 1.0), folder("b", 3.0)
    command("merge", "a", "b", "--out", "mean")
    assert load_file("mean/2_Dense/model.safetensors")["linear.weight"].tolist() == [20, 20]
    for key, value in (("id2label", ["yes", "no"]), ("hidden_act", "relu")):
        folder(key, 3.0, **{key: value})
        assert f"{key} was" in command("merge", "a", key, "--out", "m", code=2).stderr
    for name in "ab":
        Path(name, "2_Dense/model.safetensors").rename(f"{name}/2_Dense/pytorch_model.bin")
    assert "only .safetensors" in " ".join(command("merge", "a", "b", "--out", "m", code=2).stderr.split())
    assert not Path("m").exists()


def test_a_merger_that_never_had_entries_is_refused():
    with refused("no entries"):
        AverageMerger().merge(mlp(), mlp())
    with refused("no entries"):
        merge_files(AverageMerger(), [saved(mlp())] * 2, "out.safetensors")
