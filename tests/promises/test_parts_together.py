"""Built-in parts keep their promises when they meet masks, sequences, parameter groups and merges."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import blobs, command, config, refused, small_run, watch
from torch import nn
from torch.nn import functional

from trainer import BatchLoss, Model, Trainer, hooks, load_model, parameter_groups
from trainer.networks.losses import BinaryCrossEntropy, Quantile
from trainer.preprocessors import OneHot, Standardise


@pytest.mark.parametrize("hook", [hooks.Flip, functools.partial(hooks.Crop, 2)])
@pytest.mark.parametrize("is_batch_loss", [False, True])
def test_a_mask_moves_with_its_picture(hook, is_batch_loss):
    def batch_loss(network, batch):
        assert batch[1].equal((batch[0][:, 0] > 0.5).long())
        return functional.cross_entropy(network(batch[0]), batch[1])

    x = torch.rand(20, 1, 4, 5)
    loss = BatchLoss(batch_loss) if is_batch_loss else nn.CrossEntropyLoss()
    data = {"train": (x, (x[:, 0] > 0.5).long())}
    (run := small_run(nn.Conv2d(1, 2, 1), loss=loss, data=data, shuffle=False)).add_hook(hook())
    inputs, masks = (watch(run, f"batch.{part}", every="1 step") for part in ("inputs", "targets"))
    run.fit(epochs=1)
    pictures = torch.cat([each[0] if is_batch_loss else each for each in inputs])
    assert not pictures.equal(x) and torch.cat(masks).equal((pictures[:, 0] > 0.5).long())


def test_a_target_of_another_size_is_flipped_and_not_cropped():
    def upscaling(hook, targets):
        network = nn.Sequential(nn.ConvTranspose2d(1, 1, 2, 2), nn.Flatten(), nn.Unflatten(1, targets.shape[1:]))
        (run := small_run(network, loss=nn.MSELoss(), data={"train": (x, targets)})).add_hook(hook)
        seen = [watch(run, f"batch.{part}", every="1 step") for part in ("inputs", "targets")]
        run.fit(epochs=1)
        return map(torch.cat, seen)

    large = functional.interpolate(x := torch.rand(20, 1, 4, 5), scale_factor=2)
    pictures, targets = upscaling(hooks.Flip(), large)
    assert targets.equal(functional.interpolate(pictures, scale_factor=2))
    for hook, targets in ((hooks.Crop(), large), (hooks.Flip(), large.movedim(1, -1))):
        with refused("cannot move targets"):
            upscaling(hook, targets)


def test_a_crop_pads_a_mask_with_the_label_that_the_loss_ignores():
    data = {"train": (torch.rand(20, 1, 4, 5) + 1, torch.ones(20, 4, 5, dtype=torch.int64))}
    run = small_run(nn.Conv2d(1, 2, 1), loss=nn.CrossEntropyLoss(ignore_index=255), data=data)
    run.add_hook(hooks.Crop(1))
    inputs, masks = (watch(run, f"batch.{part}", every="1 step") for part in ("inputs", "targets"))
    run.fit(epochs=1)
    assert torch.cat(masks).equal(torch.where(torch.cat(inputs)[:, 0] > 0, 1, 255))


def test_a_folder_of_pictures_is_standardised_by_colour():
    for number in range(8):
        Path(folder := f"pictures/{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).random((4, 4, 3)) * [50, 120, 250]
        Image.fromarray(pixels.astype("u1")).save(f"{folder}/{number}.png")
    tables = {
        "data": {"train": {"images": "pictures", "size": 4}},
        "preprocess": [{"type": "standardise"}],
        "layers": [{"type": "flatten"}, {"type": "dense", "size": 2}],
        "loss": {"type": "cross_entropy"},
        "optimizer": {"type": "sgd", "lr": 0.1},
    }
    Trainer.from_config(tables, out="run").fit(epochs=1)
    seen = watch(run := Trainer.from_config(tables, out="run"), "batch.inputs", every="1 step")
    run.fit(epochs=2, resume=True)
    assert torch.cat(seen).mean((0, 2, 3)).abs().max() < 1e-5


def test_one_hot_targets_are_predicted_as_their_own_values():
    x, y = blobs(200)
    labels = torch.tensor([3, 5, 9])[y]
    run = small_run(data={"train": (x, labels)}, loss="cross_entropy", preprocess=[OneHot(on="targets")], out="run")
    run.fit(epochs=1)
    network = run.registry["network.self"]
    assert load_model("run", network).predict(x).labels == torch.tensor([3, 5, 9])[network(x).argmax(1)].tolist()


@pytest.mark.parametrize("steps", [3, 5])
def test_the_quantiles_of_a_sequence_are_in_each_steps_own_units(steps):
    x, y = torch.randn(40, steps, 2), torch.randn(40, steps) + 100 * torch.arange(steps)
    network = nn.Linear(2, 3)
    run = small_run(network, loss="quantile", data={"train": (x, y)}, preprocess=[Standardise(on="targets")])
    wanted = network(x).detach() * y.std(0, correction=0)[:, None] + y.mean(0)[:, None]
    torch.testing.assert_close(Model.of(run.registry).predict(x).values, wanted.sort(-1).values)
    batches = run.registry["run.evaluate"](network, run.registry["data.train.self"])
    torch.testing.assert_close(torch.cat([each.predictions(-1) for each in batches]), wanted)


def test_scorers_get_quantiles_after_the_link():
    x = torch.randn(8, 2)
    run = small_run(network := nn.Linear(2, 3), loss="quantile", link="rate", data={"train": (x, torch.rand(8))})
    batches = run.registry["run.evaluate"](network, run.registry["data.train.self"])
    torch.testing.assert_close(torch.cat([each.predictions(-1) for each in batches]), network(x).detach().exp())


def test_balanced_weights_count_a_masks_pixels():
    x = torch.rand(20, 1, 4, 5)
    loss = BinaryCrossEntropy(weight="balanced")
    small_run(nn.Conv2d(1, 1, 1), loss=loss, data={"train": (x, (x > 0.8).float())}).fit(steps=1)
    assert loss.pos_weight.item() == pytest.approx(((x <= 0.8).sum() / (x > 0.8).sum()).item())
    with refused("give pos_weight"):
        small_run(nn.Conv2d(1, 2, 1), loss=loss, data={"train": (x, (x > 0.8).float().expand(-1, 2, -1, -1))})


def test_the_built_in_cross_entropy_names_the_one_for_a_segmentation():
    data = {"train": (torch.rand(20, 1, 4, 5), torch.ones(20, 4, 5, dtype=torch.int64))}
    with refused("torch.nn:CrossEntropyLoss"):
        small_run(nn.Conv2d(1, 2, 1), loss="cross_entropy", data=data).fit(steps=1)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("first", "is_named"), [(0.1, False), (0.1, True), (0.0, True)])
def test_a_group_keeps_its_own_value_when_the_optimizers_passes_through_it(first, is_named, order):
    def make(out):
        network = nn.Linear(6, 3)
        groups = [{"params": [network.weight]}, {"params": [network.bias], "weight_decay": 0.0}]
        if is_named:
            groups = parameter_groups(network, {"biases": {"match": "layers.bias", "weight_decay": 0.0}})
        run = small_run(network, lambda _: torch.optim.AdamW(groups[::order], weight_decay=first), out=out)
        assert run.registry["optimizer.weight_decay"] == first
        run.add_hook(lambda r: r.assign("optimizer.weight_decay", (r["run.step"] - 1) / 10), "decay", every="1 step")
        return run

    make("run").fit(steps=1)
    (run := make("run")).fit(steps=3, resume=True)
    assert [each["weight_decay"] for each in run.registry["optimizer.self"].param_groups[::order]] == [0.2, 0.0]


def test_swa_recomputes_only_the_statistics_that_are_not_frozen():
    network = nn.Sequential(nn.BatchNorm1d(6), nn.BatchNorm1d(6), nn.Linear(6, 3))
    x, y = blobs(40)
    run = small_run(network, data={"train": (x + 5, y)}, frozen=["layers.0"], batch_size=40)
    run.add_hook(hooks.SWA(recompute_statistics=True), "swa")
    run.fit(epochs=2)
    average = run.registry["shared.swa.network"]
    assert not average[0].running_mean.any()
    torch.testing.assert_close(average[1].running_mean, x.mean(0) + 5, rtol=1e-4, atol=1e-4)


def test_models_of_other_quantiles_are_not_merged():
    x = torch.randn(40, 2)
    for name, levels in (("a", [0.25, 0.75]), ("b", [0.25, 0.75]), ("c", [0.1, 0.9])):
        small_run(nn.Linear(2, 2), loss=Quantile(levels), data={"train": (x, x[:, 0])}, out=name).fit(steps=1)
    command("merge", "a", "b", "--dry-run")
    assert "the quantiles were" in " ".join(command("merge", "a", "c", "--dry-run", code=2).stderr.split())


def test_a_config_names_the_measure_of_a_metric():
    hook = {"type": "metric", "keys": "layers.*.weight", "measure": "abs_max"}
    (run := Trainer.from_config(config(), {"hooks.size": hook})).fit(epochs=1)
    for path, weight in run.registry.select("layers.*.weight").items():
        assert run.registry[f"shared.size.{path}"] == weight.abs().max().item()


def test_a_merge_of_models_from_different_splits_is_not_scored_on_one_of_those():
    path = config()
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        Trainer.from_config(path, {"data.validation.seed": seed}, out=name).fit(epochs=1)
    for other, code in (("b", 0), ("c", 2)):
        command("merge", "a", other, "--allow-mismatch", "--out", "merged.safetensors")
        result = command("score", "a/config.toml", "merged.safetensors", code=code)
    assert "different splits" in " ".join(result.stderr.split())
