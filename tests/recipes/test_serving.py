"""The ways out: predictions for any form of data, exports, and Hugging Face folders."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_resumes, assert_same, blobs, command, config, mlp, refused, small_run
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from trainer import BatchLoss, Model, RunError, Trainer, export_model, hooks, load_model, scorers
from trainer.preprocessors import Standardise

X, Y = blobs()


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, left, right):
        return self.inner(left * right)


@pytest.mark.parametrize(
    "form",
    [
        (X, Y),
        (X,),
        {"x": X, "labels": Y},
        {"x": X.numpy()},
        TensorDataset(X, Y),
        TensorDataset(X),
        DataLoader(TensorDataset(X, Y), 7, shuffle=True),
        list(zip(X.split(7), Y.split(7), strict=True)),
        DataLoader(X, 7),
        X.tolist(),
        list(X.numpy()),
    ],
    ids=lambda form: type(form).__name__,
)
def test_predict_takes_what_training_takes(form):
    (run := small_run(preprocess=[Standardise()])).fit(steps=1)
    model = Model.of(run.registry)
    torch.testing.assert_close(model.predict(form).values, model.predict(X).values)


@pytest.mark.parametrize("form", [(X, X + 1), (X, X + 1, Y), {"right": X + 1, "left": X}, TensorDataset(X, X + 1, Y)])
def test_predict_and_export_take_several_inputs(form):
    (run := small_run(network := Two(), data={"train": (X, X + 1, Y)})).fit(steps=1)
    wanted = network(X, X + 1).softmax(1)
    torch.testing.assert_close(Model.of(run.registry).predict(form).values, wanted)
    if not isinstance(form, TensorDataset):
        export_model(Model.of(run.registry), "p.pt2", "torch", example=form)
        torch.testing.assert_close(torch.export.load("p.pt2").module()(X, X + 1), wanted)


def served(format, **inputs):
    if format == "onnx":
        return torch.from_numpy(onnxruntime.InferenceSession("out.onnx").run(None, inputs)[0])
    with open("out.torch", "rb") as file:
        outputs = torch.export.load(file).module()(*map(torch.from_numpy, inputs.values()))
    if isinstance(outputs, tuple):
        assert torch.equal(outputs[1], torch.cat([1 - outputs[0], outputs[0]], 1))
        return outputs[0]
    return outputs


@pytest.mark.parametrize("format", ["onnx", "torch"])
@pytest.mark.parametrize(("name", "target"), [("wdbc", "diagnosis"), ("digits", "digit"), ("recurrent", "digit")])
def test_an_export_gives_predicts_values_for_raw_rows(name, target, format):
    if (name, format) == ("recurrent", "onnx") and torch.__version__ < "2.13":
        pytest.skip("this torch cannot export a GRU for any batch size, and the command says so")
    command("fit", config(example=name), "--set", "run.epochs=1", "--out", "run")
    command("export", "run", "--format", format, "--out", f"out.{format}")
    table = next(Path("data").glob("*.csv"))
    raw, wanted = pl.read_csv(table).drop(target).to_numpy().astype(np.float32), load_model("run").predict(table).values
    for rows in (1, 2, len(raw)):
        torch.testing.assert_close(served(format, inputs=raw[:rows]), wanted[:rows], rtol=0, atol=1e-4)


@pytest.mark.parametrize("format", ["onnx", "torch"])
def test_an_export_with_text_columns_gaps_and_scaled_targets(format):
    table = pl.DataFrame(
        {"a": [1.0, None, 3, 9] * 5, "kind": [*"xyz", None] * 5, "b": range(20), "y": range(100, 300, 10)}
    )
    table.write_csv("t.csv")
    steps = [{"type": "impute"}, {"type": "standardise"}, {"type": "standardise", "on": "targets"}]
    tables = {
        "data": {"train": {"path": "t.csv", "target": "y"}},
        "preprocess": steps,
        "layers": [{"type": "dense", "size": 1}],
    }
    Trainer.from_config(tables | {"loss": {"type": "squared_error"}, "optimizer": {"type": "sgd"}}, out="run").fit(
        steps=3
    )
    command("export", "run", "--format", format, "--out", f"out.{format}")
    numbers, codes = table["a", "b"].to_numpy().astype(np.float32), np.array([[0], [1], [2], [-1]] * 5)
    wanted = load_model("run").predict("t.csv").values
    torch.testing.assert_close(served(format, inputs=numbers, categories=codes), wanted, rtol=1e-5, atol=0)
    assert served(format, inputs=numbers, categories=codes + 4).isnan().all()
    if format == "onnx":
        described = onnxruntime.InferenceSession("out.onnx").get_modelmeta().custom_metadata_map
        assert [json.loads(described[key]) for key in ("columns", "categories")] == [["a", "b"], {"kind": list("xyz")}]


def test_a_network_of_ones_own_is_exported_with_its_config_for_any_number_of_tokens():
    command("fit", config(example="gpt"), "--set", "run.steps=1", "--out", "run")
    assert "--config" in command("export", "run", "--format", "onnx", "--out", "out.onnx", code=2).stderr
    command("export", "run", "--format", "onnx", "--out", "out.onnx", "--config", "config.toml")
    model, tokens = (
        load_model("run", Trainer.from_config("config.toml").registry["network.self"]),
        np.arange(14).reshape(2, 7),
    )
    torch.testing.assert_close(served("onnx", inputs=tokens), model.predict(tokens).values, rtol=0, atol=1e-4)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Unfaithful(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1 + torch.compiler.is_exporting())


@pytest.mark.parametrize(("kind", "message"), [(Branching, "cannot export"), (Unfaithful, "differs from predict")])
def test_a_program_that_would_be_wrong_is_not_written(kind, message):
    with pytest.raises(RunError, match=message):
        export_model(Model.of(small_run(kind(6, 3)).registry), "out.torch", "torch")
    assert not os.listdir()


def tuned(out="run"):
    torch.manual_seed(0)
    base = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=1))
    base.save_pretrained("base")
    tokens = torch.randint(11, (20, 5))
    loss = BatchLoss(lambda network, batch: network(**batch).loss)
    small_run(base, loss=loss, data={"train": {"input_ids": tokens, "labels": tokens}}, out=out).fit(epochs=1)
    return base.eval()


def test_a_fine_tune_goes_back_to_hugging_face(log):
    export_model(Model(network := tuned(), None), "folder", "hf")
    assert_same(AutoModelForCausalLM.from_pretrained("folder"), network)
    assert any("has no tokenizer" in line for line in log)
    with refused("not a Hugging Face model"):
        export_model(Model(mlp(), None), "other", "hf")


@pytest.mark.parametrize("is_old", [False, True])
def test_a_run_merges_with_its_base_despite_tied_weights(is_old):
    network = tuned()
    base = AutoModelForCausalLM.from_pretrained("base").state_dict()
    mean = {name: torch.lerp(tensor, base[name], 0.5) for name, tensor in network.state_dict().items()}
    if is_old:  # as GPT-2's own file is: without the body's name, and with its mask
        tensors = {name.removeprefix("transformer."): t for name, t in load_file("base/model.safetensors").items()}
        save_file(tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, "base/model.safetensors", {"format": "pt"})
    for folder, name in (("1_Pooling", "config.json"), ("onnx", "model.onnx"), (".git", "HEAD")):
        Path("base", folder).mkdir(), Path("base", folder, name).write_text("{}")
    command("merge", "run", "base", "--out", "mean.safetensors")
    command("merge", "base", "run", "--out", "folder")
    command(
        "merge",
        "run",
        "run",
        "--base",
        "base",
        "--method",
        "task_arithmetic",
        "--set",
        "scale=0.25",
        "--out",
        "task.safetensors",
    )
    for merged in (
        load_file("mean.safetensors"),
        load_file("task.safetensors"),
        AutoModelForCausalLM.from_pretrained("folder").state_dict(),
    ):
        torch.testing.assert_close(dict(merged), mean)
    assert [path.name for path in Path("folder").glob("*/*")] == ["config.json"]


def test_a_pickled_model_is_told_how_to_convert():
    os.mkdir("old")
    torch.save(mlp().state_dict(), "old/pytorch_model.bin")
    for path in ("old", "old/pytorch_model.bin"):
        assert "save_pretrained" in command("merge", path, path, "--out", "m.safetensors", code=2).stderr


def test_frozen_weights_are_written_once_and_every_reader_finds_them():
    def make(out):
        torch.manual_seed(0)
        run = small_run(mlp(nn.Linear(600, 600), hidden=600), frozen="layers.1", out=out)
        run.add_hook(hooks.EMA(), "ema")
        run.add_hook(hooks.Checkpoint(None), "often")
        return run

    assert_resumes(make, epochs=3)
    sizes = sorted(path.stat().st_size for path in Path("whole/checkpoints").rglob("*.safetensors"))
    assert len(sizes) == 5 and sizes[-2] < 2e5 and sizes[-1] > 600 * 600 * 4
    last = "whole/checkpoints/often-000000015.safetensors"
    command("merge", last, last, "--out", "merged.safetensors")
    os.remove("whole/model.safetensors")
    for path in (last, "whole", "merged.safetensors"):
        assert_same(load_model(path).network, load_model("broken").network)
    assert "[600, 600]" in command("get", "whole", "layers.1.weight").stdout
    with refused("frozen weights", "copy that folder too"):
        load_model(shutil.copy(last, "alone.safetensors"))
    (shared,) = Path("whole/checkpoints/frozen").iterdir()
    shared.write_bytes(shared.read_bytes()[:-1] + b"\x01")
    with refused("checksum"):
        load_model(last)


def test_frozen_weights_that_a_hook_changes_are_written_anew_and_the_old_ones_pruned():
    run = small_run(mlp(nn.Linear(600, 600), hidden=600), frozen="layers.1", out="run")
    run.add_hook(lambda registry: registry["layers.1.bias"].add_(1))
    run.add_hook(hooks.Checkpoint(1), "autosave", priority=1)
    run.fit(epochs=5)
    assert_same(load_model(next(Path("run/checkpoints").glob("*.safetensors"))).network, run)
    assert len(os.listdir("run/checkpoints/frozen")) <= 2


@pytest.mark.parametrize("key", ["model_out", "logits"])
def test_a_network_that_returns_its_input_first_does_not_predict_that(key):
    class Echoing(torch.nn.Linear):
        def forward(self, x):
            return {"model_in": x.clone(), key: super().forward(x)}

    x, network = torch.randn(20, 2), Echoing(2, 2)
    run = small_run(network, loss=lambda outputs, y: (outputs[key] - y).square().mean(), data={"train": (x, -x)})
    run.fit(steps=2)
    if key == "logits":
        torch.testing.assert_close(Model.of(run.registry).predict(x).values, network(x)[key].detach())
    else:
        with refused("first output is its input", "return the prediction first"):
            Model.of(run.registry).predict(x)


class FeaturesFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 2), nn.Linear(2, 3)

    def forward(self, x):
        return (features := self.body(x)), self.head(features)


def of_second(outputs, targets):
    return {"loss": nn.functional.cross_entropy(outputs[1], targets), "outputs": outputs[1].detach()}


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize("loss", [of_second, BatchLoss(lambda network, batch: of_second(network(batch[0]), batch[1]))])
def test_the_model_predicts_the_output_that_the_loss_gave_to_scorers(loss, engine):
    x, _ = blobs()
    for resume in (False, True):  # The second makes no step.
        run = small_run(network := FeaturesFirst(), loss=loss, link="softmax", engine=engine, out="run")
        assert not any("._" in key for key in run.fit(epochs=2, resume=resume))
        right = network(x)[1].softmax(1).detach()
        for model in (Model.of(run.registry), load_model("run", FeaturesFirst())):
            torch.testing.assert_close(model.predict(x).values, right)
        assert resume or run.registry["run.engine"] == {"auto": "native"}.get(engine, engine)
    export_model(model, "model.pt2", "torch", example=x[:4])
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x), right)


@pytest.mark.parametrize("link", ["softmax", None])
def test_features_for_a_head_that_the_loss_applies_are_not_taken_for_logits(link):
    def with_head(network, batch):
        logits = network(batch[0]) @ network.head
        return nn.functional.cross_entropy(logits, batch[1]), logits

    network = nn.Linear(6, 8)
    network.head = nn.Parameter(torch.randn(8, 3))
    (run := small_run(network, loss=BatchLoss(with_head), link=link)).fit(epochs=1)
    x, _ = blobs()
    if link:
        with refused("further layers"):
            Model.of(run.registry).predict(x)
    else:
        torch.testing.assert_close(Model.of(run.registry).predict(x).values, network(x).detach())


class Casting(nn.Module):
    """As in N-BEATS, both outputs come from one layer, in a plain list of lists."""

    def __init__(self, first):
        super().__init__()
        torch.manual_seed(0)
        self.stacks = [[nn.Linear(6, 6)], [nn.Linear(6, 6)]]
        self.weights = nn.ParameterList(each for (block,) in self.stacks for each in block.parameters())
        self.first = first

    def forward(self, x):
        hidden = self.stacks[0][0](x)
        forecast = self.stacks[1][0](hidden)
        return (hidden - self.stacks[1][0](hidden).cos() if self.first == "backcast" else forecast.tanh()), forecast


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize(("first", "place"), [("backcast", 1), ("squashed", 0)])
def test_the_prediction_is_the_first_output_that_the_loss_trains(first, place, engine):
    x, _ = blobs()
    data = dict.fromkeys(("train", "validation"), (x, x.flip(1)))
    for epochs in (2, 3, 3):
        network = Casting(first)
        run = small_run(network, loss=lambda both, y: (both[1] - y).abs().mean(), data=data, engine=engine, out="run")
        run.add_scorer(scorers.MAE())
        summary = run.fit(epochs=epochs, resume=True)
        right = network(x)[place].detach()
        assert summary["scores.validation.mae"] == pytest.approx((right - x.flip(1)).abs().mean().item())
        torch.testing.assert_close(load_model("run", network).predict(x).values, right)
    assert engine == "torch" or run.registry["run.engine"] == "native"


def test_one_of_two_classes_is_scored_although_the_loss_ignores_it():
    x, y = blobs()

    def loss(outputs, targets):
        return nn.functional.cross_entropy(outputs, targets, ignore_index=0)

    data = dict.fromkeys(("train", "validation"), (x, y % 2))
    run = small_run(network := nn.Linear(6, 2), loss=loss, data=data, link="softmax", batch_size=50)
    run.add_scorer(scorers.Accuracy())
    accuracy = run.fit(epochs=3)["scores.validation.accuracy"]
    assert accuracy == pytest.approx((network(x).argmax(1) == y % 2).float().mean().item())


def test_with_several_losses_it_predicts_the_output_of_the_first_that_gives_any():
    network, (x, y) = FeaturesFirst(), blobs()
    optimizers = {name: torch.optim.SGD(each.parameters(), 0.1) for name, each in network.named_children()}
    losses = {
        "body": BatchLoss(lambda network, batch: network(batch[0])[0].square().mean()),
        "head": BatchLoss(lambda network, batch: of_second(network(batch[0]), batch[1])),
    }
    for resume in (False, True):  # The second makes no step.
        Trainer(network, optimizers, losses, {"train": (x, y)}, out="run").fit(epochs=2, resume=resume)
        torch.testing.assert_close(load_model("run", FeaturesFirst()).predict(x).values, network(x)[1].detach())


def test_a_setting_that_training_changed_is_loaded_unless_the_program_has_set_it():
    class Tempered(nn.Sequential):
        def __init__(self):
            super().__init__(*mlp())
            self.temperature = 1

        def forward(self, x):
            return super().forward(x) / self.temperature

    run = small_run(trained := Tempered(), out="run")
    run.add_hook(lambda registry: setattr(trained, "temperature", 1 + registry["run.epoch"]), "anneal")
    run.add_hook(hooks.Checkpoint(), "each")
    run.fit(epochs=2)
    first, second = sorted(Path("run/checkpoints").glob("each-*"))
    for network in (Tempered(), trained):
        assert [load_model(each, network).network.temperature for each in (first, second)] == [2, 3]
        network.temperature = 0.5
        assert load_model(first, network).network.temperature == 0.5


@pytest.mark.parametrize("has_targets", [False, True])
def test_predict_takes_batches_whose_inputs_are_a_tuple(has_targets):
    class Pair(nn.Linear):
        def forward(self, first, second):
            return super().forward(first - second)

    x, y = blobs()
    batches = [((x[rows], x[rows].flip(1)), y[rows]) for rows in torch.arange(50).split(10)]
    (run := small_run(network := Pair(6, 3), data={"train": batches})).fit(epochs=1)
    values = Model.of(run.registry).predict(batches if has_targets else [inputs for inputs, _ in batches]).values
    torch.testing.assert_close(values, network(x, x.flip(1)).softmax(1).detach())


def test_a_first_output_that_is_a_loss_is_no_prediction():
    class WithLoss(nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean(), x

    (run := small_run(WithLoss(6, 3), loss=lambda outputs, _: outputs[0])).fit(steps=1)
    with refused("one number for a whole batch"):
        Model.of(run.registry).predict(blobs()[0])


def test_predict_gives_forward_an_argument_that_is_named_as_targets_are():
    class Decoder(nn.Linear):
        def forward(self, data, target):
            return super().forward(data) + target[:, None]

    x, y = blobs()
    run = small_run(network := Decoder(6, 3), loss=BatchLoss(lambda network, batch: network(*batch).mean()))
    torch.testing.assert_close(Model.of(run.registry).predict({"data": x, "target": y}).values, network(x, y).detach())


def test_predict_takes_a_batch_with_a_sparse_tensor():
    class Spreading(nn.Linear):
        def forward(self, x, links):
            return links @ super().forward(x), x

    x, y = blobs()
    batches = [(x, torch.eye(len(x)).to_sparse(), y)]
    run = small_run(network := Spreading(6, 3), data={"train": batches})
    torch.testing.assert_close(
        Model.of(run.registry).predict(batches).values, network(*batches[0][:2])[0].softmax(1).detach()
    )


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize("name", ["first", "second", "both", "energy"])
def test_outputs_that_the_loss_computes_are_traced_to_the_networks(name, engine):
    def loss(outputs, targets):
        first, second = outputs[0].repeat(1, 2)[:, :3], outputs[1] * 1
        scored = {"first": first, "second": second, "both": first + second, "energy": second.logsumexp(1)}[
            name
        ].detach()
        return {"loss": nn.functional.cross_entropy(first + second, targets), "outputs": scored}

    x, _ = blobs()
    small_run(network := FeaturesFirst(), loss=loss, engine=engine, out="run").fit(epochs=2)
    model = load_model("run", FeaturesFirst())
    if name in ("both", "energy"):
        with refused("from other outputs than the network's first"):
            model.predict(x)
    else:
        torch.testing.assert_close(model.predict(x).values, network(x)[name == "second"].detach())


@pytest.mark.parametrize("sizes", [[25, 25], [2, 2, 46], [50]])
def test_outputs_that_have_time_first_are_joined_along_their_rows(sizes):
    class TimeFirst(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(-1, 2, 3)).transpose(0, 1)

    x, _ = blobs()
    run = small_run(network := TimeFirst(3, 4), loss=lambda outputs, _: outputs.mean())
    torch.testing.assert_close(
        Model.of(run.registry).predict([[each] for each in x.split(sizes)]).values, network(x).detach()
    )


def test_the_first_of_a_decoders_steps_is_no_prediction():
    class Decoder(nn.Linear):
        def forward(self, x):
            return [nn.Linear.forward(self, x * step) for step in (1, 2)], x.sum(1)

    run = small_run(Decoder(6, 3), loss=lambda outputs, _: sum(outputs[0]).mean())
    with refused("first output is a list", "stack them"):
        Model.of(run.registry).predict(blobs()[0])


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize("is_batch_loss", [False, True])
def test_a_segmentations_classes_are_found_behind_a_loss_of_ones_own(engine, is_batch_loss):
    def of_batch(network, batch):
        return nn.functional.cross_entropy(outputs := network(batch[0]), batch[1]), outputs

    x, y = torch.randn(8, 2, 4, 5), torch.randint(3, (8, 4, 5))
    loss = (
        BatchLoss(of_batch) if is_batch_loss else lambda outputs, targets: nn.functional.cross_entropy(outputs, targets)
    )
    for resume in (False, True):  # The second makes no step.
        run = small_run(
            network := nn.Conv2d(2, 3, 1), loss=loss, link="softmax", data={"train": (x, y)}, engine=engine, out="run"
        )
        run.fit(epochs=2, resume=resume)
        predicted = load_model("run", nn.Conv2d(2, 3, 1)).predict(x)
        torch.testing.assert_close(predicted.values, network(x).softmax(1).detach())
        assert predicted.labels == network(x).argmax(1).tolist()


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize(
    ("loss", "link"),
    [
        (nn.BCEWithLogitsLoss(), None),
        ("binary_cross_entropy", None),
        (lambda logits, masks: 1 - (logits.sigmoid() * masks).sum() / (logits.sigmoid() + masks).sum(), "sigmoid"),
    ],
)
def test_a_binary_segmentation_is_scored_by_its_pixels(loss, link, engine):
    pictures = torch.randn(20, 3, 6, 8, generator=torch.Generator().manual_seed(0))
    masks = (pictures[:, :1] > 0.3).float()
    data = dict.fromkeys(("train", "validation"), (pictures, masks))
    run = small_run(network := nn.Conv2d(3, 1, 1), loss=loss, link=link, data=data, engine=engine)
    run.add_scorer(scorers.Accuracy()), run.add_scorer(scorers.F1())
    summary = run.fit(epochs=4)
    found, true = network(pictures) > 0, masks.bool()
    assert summary["scores.validation.accuracy"] == pytest.approx((found == true).float().mean().item())
    assert summary["scores.validation.f1"] == pytest.approx(
        (2 * (found & true).sum() / (found.sum() + true.sum())).item()
    )
    assert engine == "torch" or run.registry["run.engine"] == "native"


@pytest.mark.parametrize("is_batch_loss", [False, True])
def test_masks_and_depth_maps_without_a_channel_axis_are_scored_by_their_pixels(is_batch_loss):
    def trained(loss, targets, *added, **options):
        def batch_loss(network, batch):
            return loss(outputs := network(batch[0]), batch[1]), outputs

        network = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Flatten(1, 2))
        data = dict.fromkeys(("train", "validation"), (pictures, targets))
        run = small_run(network, loss=BatchLoss(batch_loss) if is_batch_loss else loss, data=data, **options)
        for scorer in added:
            run.add_scorer(scorer)
        return run.fit(epochs=4), network(pictures).detach()

    pictures = torch.randn(20, 3, 6, 8, generator=torch.Generator().manual_seed(0))
    true = pictures[:, 0] > 0.3
    summary, logits = trained(nn.BCEWithLogitsLoss(), true.float(), scorers.Accuracy(), scorers.F1(), link="sigmoid")
    found = logits > 0
    assert summary["scores.validation.accuracy"] == pytest.approx((found == true).float().mean().item())
    dice = 2 * (found & true).sum() / (found.sum() + true.sum())
    assert summary["scores.validation.f1"] == pytest.approx(dice.item())

    depths = pictures[:, 0] * torch.arange(8)
    summary, outputs = trained(nn.MSELoss(), depths, scorers.RMSE())
    assert summary["scores.validation.rmse"] == pytest.approx((outputs - depths).square().mean().sqrt().item())


def test_the_softmax_of_a_segmentation_with_one_hot_masks_is_over_its_channels():
    pictures = torch.randn(10, 3, 6, 8)
    masks = nn.functional.one_hot(pictures.argmax(1)).movedim(-1, 1).float()

    def overlap(logits, masks):
        return 1 - (logits.softmax(1) * masks).mean()

    (
        run := small_run(network := nn.Conv2d(3, 3, 1), loss=overlap, link="softmax", data={"train": (pictures, masks)})
    ).fit(epochs=1)
    torch.testing.assert_close(Model.of(run.registry).predict(pictures).values, network(pictures).softmax(1).detach())


def test_an_array_whose_first_axis_is_time_is_not_cut_into_pieces():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.read = nn.Embedding(20, 4), nn.LSTM(4, 3, bidirectional=True)

        def forward(self, tokens):
            return self.read(self.embed(tokens))[0]

    tokens = torch.randint(20, (70, 2))
    loss = BatchLoss(lambda network, batch: network(batch[0]).square().mean())
    network = Tagger()
    (run := Trainer(network, torch.optim.Adam(network.parameters()), loss, {"train": [(tokens, tokens)]})).fit(epochs=1)
    torch.testing.assert_close(Model.of(run.registry).predict(tokens).values, network(tokens).detach())
