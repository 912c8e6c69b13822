import copy
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    Script,
    assert_near,
    assert_same,
    blobs,
    command,
    config,
    in_type,
    metrics,
    mlp,
    refused,
    small_run,
    watch,
    weights,
)
from torch import nn

from trainer import Model, RunError, Trainer, hooks, load_model, maximise
from trainer.preprocessors import Standardise


def history(run, every="1 step"):
    kept = {}
    run.add_hook(lambda registry: kept.update({registry["run.step"]: weights(run)}), every=every)
    return kept


def test_stop_gives_its_condition_as_the_reason(engine):
    run = small_run(engine=engine)
    run.add_hook(hooks.Stop(), when="run.samples >= 70")
    summary = run.fit(epochs=9)
    assert (summary["run.step"], summary["run.stop_reason"]) == (7, "stop: run.samples >= 70")


@pytest.mark.parametrize("ending", ["patience", "length", "error"])
def test_early_stop_exports_the_best_weights_whatever_ends_the_run(ending, engine):
    run = small_run(out="run", engine=engine)
    kept = history(run)
    run.add_hook(Script("shared.x", [5, 2, 1.95, 3, 3]))
    run.add_hook(hooks.EarlyStop("shared.x", 3, "min", min_delta=0.1, restore_best=True))
    if ending == "error":
        run.add_hook(Script("layers.0.bias", [float("nan")]), every="18 steps")
        with pytest.raises(RunError):
            run.fit(epochs=9)
    else:
        summary = run.fit(epochs=9 if ending == "patience" else 4)
        assert (
            summary["run.step"] == (25 if ending == "patience" else 20) and summary["shared.early_stop.best_step"] == 10
        )
        assert summary["scores.validation.loss"] == metrics("run")[1]["scores.validation.loss"]
        assert_same(load_model(next(Path("run/checkpoints").glob("autosave*"))).network, kept[summary["run.step"]])
    assert_same(load_model("run").network, kept[10])


def test_a_best_checkpoint_driven_by_a_background_score_has_the_scored_weights(engine):
    run = small_run(out="run", engine=engine)
    kept = history(run)
    run.add_validation("validation", background=True)
    run.add_hook(hooks.Checkpoint(keep=1), "best", when="new_min(scores.validation.loss)")
    run.add_hook(hooks.EarlyStop(patience=9, restore_best=True))
    run.add_hook(Script("optimizer.lr", [9.0]), after="2 epochs")
    run.fit(epochs=4)
    assert sorted(os.listdir("run/checkpoints")) == [
        "autosave-000000020.safetensors",
        "best-000000010.model.safetensors",
    ]
    assert [(row["run.step"], "scores.validation.loss" in row) for row in metrics("run")] == [
        (n, True) for n in (5, 10, 15, 20)
    ]
    for path in ("run/checkpoints/best-000000010.model.safetensors", "run"):
        assert_same(load_model(path).network, kept[10])


def test_a_running_mean_sees_every_step_however_seldom_it_runs(engine):
    run = small_run(engine=engine)
    losses = watch(run, "train.loss", every="1 step")
    run.add_hook(hooks.RunningMean(window=8), "seldom", every="6 steps")
    run.add_hook(hooks.RunningMean("shared.x", 2), "other")
    run.add_hook(Script("shared.x", [1, 2, 4]), every="4 steps")
    summary = run.fit(steps=12)
    assert (summary["shared.seldom.mean"], summary["shared.other.mean"]) == (pytest.approx(np.mean(losses[4:])), 3)


def test_metrics_and_logs_by_pattern_share_one_line_a_step(log):
    run = small_run(out="run")
    run.add_hook(hooks.Log("shared.norms.layers.0.weight"), every="5 steps")
    run.add_hook(hooks.Log(["train.loss", "layers.0.bias"], quiet=True), every="2 steps")
    run.add_hook(hooks.Metric("{layers,grads}.*.weight"), "norms")
    summary = run.fit(epochs=2)
    rows = metrics("run")
    assert [row["run.step"] for row in rows] == [2, 4, 5, 6, 8, 10] and rows[-1]["train.loss"] == run.registry[
        "train.loss"
    ]
    assert rows[-1]["shared.norms.layers.2.weight"] == pytest.approx(run.registry["layers.2.weight"].norm().item())
    assert "shared.norms.grads.0.weight" in summary and any(
        line.startswith("step 5: shared.norms.layers.0.weight") for line in log
    )


def test_timing_tells_training_from_hooks(monkeypatch):
    """The only time that passes is what the loss and a hook add to the clock."""
    now = [0.0]
    for module in list(sys.modules.values()):
        if module.__name__.startswith("trainer.") and vars(module).get("perf_counter") is time.perf_counter:
            monkeypatch.setattr(module, "perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    def loss(outputs, targets):
        spend(2 * torch.is_grad_enabled())
        return nn.functional.cross_entropy(outputs, targets)

    run = small_run(loss=loss, batch_size=20)
    run.add_hook(lambda _: spend(0.25), every="1 step", phase="gradients")
    run.add_hook(lambda _: spend(1.25), priority=-1)
    run.add_hook(hooks.Timing())
    run.fit(epochs=2)
    assert run.registry["shared.timing"] == {"samples_per_second": 50 / 6, "step_seconds": 2, "hook_share": 0.25}


def test_piped_progress_is_plain_and_rate_limited(log):
    run = small_run()
    run.registry["hooks.progress.seconds"] = 1000
    run.fit(epochs=50)
    assert len(log) == 4 and log[1].startswith("epoch 1/50  step 5/250  loss ") and "samples/s" in log[1]


def test_a_plateau_scheduler_follows_its_key():
    network = mlp()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5)
    run = small_run(network, lambda _: optimizer, schedule=hooks.TorchSchedule(scheduler, "shared.x"))
    run.add_hook(Script("shared.x", [1.0]))
    run.fit(epochs=5)
    assert run.registry["optimizer.current_lr"] == 0.025


def test_ema_and_swa_are_torchs_can_be_scored_and_can_be_the_model(engine):
    run = small_run(engine=engine, out="run")
    averaged, types = torch.optim.swa_utils, (torch.float32, torch.float64)
    ema = {t: averaged.AveragedModel(mlp().to(t), avg_fn=averaged.get_ema_avg_fn(0.9)) for t in types}
    swa = {t: averaged.AveragedModel(mlp().to(t)) for t in types}
    for models, every in ((ema, "1 step"), (swa, "1 epoch")):
        for dtype, model in models.items():
            run.add_hook(lambda r, m=model, t=dtype: m.update_parameters(in_type(t, r["network.self"])), every=every)
    run.add_validation("ema", "validation", "shared.ema.network")
    run.add_hook(hooks.EMA(0.9, warmup=False, export=True))
    run.add_hook(hooks.SWA())
    summary = run.fit(epochs=3)
    assert_near(run.registry["shared.swa.network"], lambda dtype: swa[dtype].module)
    assert_near(load_model("run").network, lambda dtype: ema[dtype].module)
    assert (
        summary["scores.ema.loss"] == summary["scores.validation.loss"] != metrics("run")[-1]["scores.validation.loss"]
    )


class Widen(nn.Module):
    def forward(self, x):
        return x.float()


def test_a_bfloat16_average_still_moves_and_warms_up():
    x, y = blobs()
    network = mlp(Widen())  # The first layer is frozen, so it stays in bfloat16.
    network[0].bfloat16().requires_grad_(False)
    run = small_run(network, lambda p: torch.optim.SGD(p, 0.0), data={"train": (x.bfloat16(), y)})
    run.add_hook(Script("layers.0.bias", [1.0, 2.0]), every="1 step", times=2)
    run.add_hook(hooks.EMA(0.999, warmup=False), "cold")
    run.add_hook(hooks.EMA(0.999), "warm")
    run.fit(steps=101)
    assert run.registry["shared.cold.network"][0].bias[0].item() == pytest.approx(2 - 0.999**100, abs=0.005)
    assert run.registry["shared.warm.network"][0].bias[0].item() == 2


def test_merge_folds_in_modules_and_files_and_recomputes_statistics():
    def normed(seed):
        return mlp(nn.BatchNorm1d(9), seed=seed)

    saved, other, plain, run = small_run(normed(1), out="saved"), normed(2), small_run(normed(0)), small_run(normed(0))
    saved.fit(epochs=1), plain.fit(epochs=1)
    run.add_hook(hooks.Merge(["saved", other], {"type": "weighted", "weights": [2, 1, 1]}, recompute_statistics=True))
    run.fit(epochs=1)
    network = run.registry["network.self"]
    torch.testing.assert_close(
        network[0].weight, (2 * weights(plain)["0.weight"] + weights(saved)["0.weight"] + other[0].weight) / 4
    )
    torch.testing.assert_close(network[1].running_mean, network[0](blobs()[0]).mean(0))


def test_tensorboards_own_reader_gets_everything_back():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = small_run(out="run")
    run.add_hook(hooks.TensorBoard(histograms="grads.*.weight", images="layers.0.weight"))
    run.fit(epochs=2)
    events = EventAccumulator("run/tensorboard", {"histograms": 0, "images": 0}).Reload()
    expected = [(row["run.step"], pytest.approx(row["scores.validation.loss"])) for row in metrics("run")]
    assert [(event.step, event.value) for event in events.Scalars("scores.validation.loss")] == expected
    assert [event.histogram_value.num for event in events.Histograms("grads.0.weight")] == [54, 54]
    assert [(event.height, event.width) for event in events.Images("layers.0.weight/0")] == [(9, 6)] * 2


@pytest.mark.parametrize("written", [1, 0.2], ids=["past the checkpoint", "not up to the checkpoint"])
def test_tensorboard_gets_the_curves_of_a_single_epoch_and_each_step_once_after_a_kill(written):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    def fit(steps):
        run = small_run(data={"train": blobs(400), "validation": blobs(20, 1)}, batch_size=4, out="run")
        run.add_validation("validation", every="4 steps")
        run.add_hook(hooks.TensorBoard())
        run.add_hook(hooks.Checkpoint(), "early", every="5 steps", times=1)
        run.fit(steps=steps, resume=True)

    fit(10)
    for each in [*Path("run").glob("checkpoints/autosave*"), Path("run/model.safetensors")]:
        each.unlink()
    (first,) = Path("run/tensorboard").iterdir()
    os.truncate(first, int(written * first.stat().st_size))
    first.rename(first.with_name("events.out.tfevents.0"))  # The files are read in the order of their names.
    fit(16)
    events = EventAccumulator("run/tensorboard").Reload()
    for key, count in (("train.loss", 16), ("scores.validation.loss", 4)):
        found = [(each.step, each.tensor_proto.float_val[0]) for each in events.Tensors(key)]
        assert found == [(row["run.step"], pytest.approx(row[key])) for row in metrics("run") if key in row]
        assert len(found) == count


def test_all_ten_digits_are_found_in_the_users_units():
    run = Trainer.from_config(config(example="digits"), out="run")
    run.fit(epochs=10)
    model = load_model("run")
    found = maximise(model, "all")
    inputs = torch.stack([each.input for each in found])
    predictions = model.predict(inputs)
    assert all(each.success for each in found) and predictions.labels == list(range(10))
    assert inputs.shape == (10, 64) and inputs.min() >= 0 and 1 < inputs.max() <= 16
    assert (predictions.values - torch.eye(10)).square().sum(1).tolist() == pytest.approx(
        [each.cost for each in found], abs=1e-5
    )
    for suffix in ("npy", "csv", "png"):
        command("maximise", "run", "--target", 3, "--target", 7, "--out", f"found.{suffix}")
    assert model.predict("found.csv").labels == model.predict("found.npy").labels == [3, 7]
    assert Path("found.png").read_bytes().startswith(b"\x89PNG")
    assert (
        "not reached"
        in command(
            "maximise", "run", "--target", ",".join("1" * 10), "--max-steps", 5, "--out", "found.npy", code=1
        ).stdout
    )


@pytest.mark.parametrize("shape", [(6,), (3, 2), (5, 4, 4)])
def test_vectors_sequences_and_images_reach_an_output_vector(shape):
    network = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(int(np.prod(shape)), 2))
    before = copy.deepcopy(network)
    (found,) = maximise(network, [1.0, -1.0], input_shape=shape, desired_cost=1e-3)
    assert found.success and (before.eval()(found.input[None]) - torch.tensor([1, -1])).square().sum() <= 1e-3
    assert network.training and network[2].weight.grad is None


def test_units_penalties_and_dead_units():
    network = mlp(nn.ReLU())
    network[0].bias.data[:2] = torch.tensor([-0.5, -100])

    def search(target, **options):
        return maximise(network, target, input_shape=[6], bounds=(-1, 1), max_steps=150, **options)

    alive, dead = search(["activations.1:0", "activations.1:1"])
    assert alive.success and alive.input.equal(network[0].weight[0].sign())
    assert not dead.success and "dead" in dead.reason
    assert search("activations.0:2", l2=1)[0].input.abs().max() < 0.5
    assert search("activations.0:2", total_variation=1)[0].input.diff().abs().max() < 0.1


def test_the_hook_removes_a_stale_input_and_refuses_a_wrong_target():
    run = small_run(preprocess=[Standardise()], out="run")
    run.add_hook(
        hooks.Maximise(2, desired_cost=0.5, max_steps=60, optimizer="run", picture=True), "ideal", every="5 epochs"
    )
    run.add_hook(Script("hooks.ideal.desired_cost", [0]), after="6 epochs")
    run.fit(epochs=5)
    assert run.registry["shared.ideal.success"] and Model.of(run.registry).predict(
        run.registry["shared.ideal.input"][None]
    ).labels == [2]
    run.fit(epochs=10)
    assert (
        sorted(run.registry["shared.ideal"]) == ["cost", "reason", "success"] and len(os.listdir("run/maximised")) == 4
    )
    run.add_hook(hooks.Maximise(7))
    with refused("hook maximise, in setup", "no label or class"):
        run.fit(epochs=11)


def test_a_further_fit_goes_on_from_the_live_weights_and_only_one_enabled_hook_exports():
    whole, parts, plain = small_run(), small_run(), small_run()
    whole.add_hook(hooks.EMA(export=True)), parts.add_hook(hooks.EMA(export=True))
    whole.fit(epochs=4), parts.fit(epochs=2), parts.fit(epochs=4)
    assert_same(parts, whole)
    parts.registry["hooks.ema.enabled"] = False
    assert parts.fit(epochs=5)["run.exported"] is None
    plain.fit(epochs=5)
    assert_same(parts, plain)
    whole.add_hook(hooks.EarlyStop(restore_best=True))
    with refused("ema and early_stop both choose"):
        whole.fit(epochs=5)


def test_shared_values_are_logged_under_the_step_of_their_write_and_a_failure_keeps_the_weights():
    (run := small_run(out="run")).add_hook(Script("shared.x", [1, 2, 3]), every="3 steps")
    run.add_hook(lambda _: 1 / 0, every="9 steps", priority=1)
    with pytest.raises(ZeroDivisionError):
        run.fit(epochs=2)
    assert {row["run.step"]: row.get("shared.x") for row in metrics("run")} == {3: 1, 5: None, 6: 2, 9: 3}
    assert_same(load_model("run/checkpoints/failed-000000009.model.safetensors").network, run)
