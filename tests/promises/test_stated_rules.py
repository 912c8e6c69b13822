"""Smaller rules of the manual: formulas, limits and the ways in which a run ends."""

import math
import multiprocessing
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.preprocessing import RobustScaler
from support import blobs, command, config, metrics, mlp, refused, small_run, watch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from trainer import Hook, RunError, Trainer, hooks, load_model
from trainer.data.images.image_folders import read_labelled_images
from trainer.preprocessors import Robust

X, Y = blobs()


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("squared_error", functional.mse_loss),
        ("absolute_error", functional.l1_loss),
        ("huber", functional.huber_loss),
        ("binary_cross_entropy", functional.binary_cross_entropy_with_logits),
    ],
)
def test_a_built_in_loss_is_torchs_and_a_weight_of_3_is_three_copies(name, theirs):
    targets, copies = (X[:, :3] > 0).float(), torch.arange(50) % 4
    data = {"train": (X, targets), "plain": (9 * X, targets), "weighted": (9 * X, (targets, copies.float()))}
    scores = small_run(network := mlp(nn.ReLU()), loss=name, data=data, engine="torch").validate()
    for set_name, rows in (("plain", torch.arange(50)), ("weighted", torch.arange(50).repeat_interleave(copies))):
        assert scores[f"scores.{set_name}.loss"] == pytest.approx(theirs(network(9 * X[rows]), targets[rows]).item())


def test_robust_is_scikit_learns_near_the_median_and_never_beyond_its_limit():
    (step := Robust()).fit(values := torch.randn(101, 2, dtype=torch.float64) * 5 + 3)
    near = values.median(0).values[None] + 0.01
    np.testing.assert_allclose(step.transform(near), RobustScaler().fit(values).transform(near), rtol=1e-3)
    assert 2.99 < step.transform(values * 1e6).abs().max() <= 3


def test_a_crop_is_a_window_of_the_picture_padded_with_zeros():
    x = torch.rand(20, 1, 3, 3) + 1
    run = small_run(nn.Sequential(nn.Flatten(), nn.Linear(9, 3)), data={"train": (x, Y[:20])}, shuffle=False)
    run.add_hook(hooks.Crop(1))
    seen = watch(run, "batch.inputs", every="1 step")
    run.fit(epochs=1)
    windows = functional.pad(x, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1).reshape(20, 9, 9)
    matches = (windows == torch.cat(seen).reshape(20, 1, 9)).all(2)
    assert matches.any(1).all() and matches.any(0).sum() > 4


def test_mixup_blends_each_target_as_it_blends_its_sample():
    x = functional.one_hot(Y, 6).float()
    (run := small_run(data={"train": (x, Y)})).add_hook(hooks.Mixup(5.0))
    inputs, targets = (watch(run, f"batch.{part}", every="1 step") for part in ("inputs", "targets"))
    run.fit(epochs=1)
    torch.testing.assert_close(torch.cat(inputs)[:, :3], torch.cat(targets))
    assert torch.cat(targets).amax(1).min() < 0.9


def test_a_run_that_ends_between_two_validations_scores_its_saved_model(engine):
    summary = small_run(out="run", engine=engine).fit(steps=7)
    x, y = blobs(21, 1)
    wanted = functional.cross_entropy(load_model("run", mlp()).network(x), y).item()
    assert summary["scores.validation.loss"] == pytest.approx(wanted, rel=1e-5)


def test_always_overrules_a_hooks_other_options():
    class Last(Hook):
        always, steps = ("stop",), ()

        def invoke(self, registry):
            self.steps = [*self.steps, registry["run.step"]]

    hook = (run := small_run()).add_hook(Last(), every="2 steps", until="3 steps", when="run.step < 3")
    run.fit(steps=7)
    assert hook.steps == [2, 7]


def test_an_exit_in_a_background_hook_ends_the_run():
    (run := small_run()).add_hook(lambda _: sys.exit(3), "leave", every="1 step", background=True, reads="run.step")
    with pytest.raises((SystemExit, RunError)):
        run.fit(epochs=9)
    assert run.registry["run.step"] < 5


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_in_python_a_signal_saves_and_then_raises(number, error):
    (run := small_run(out="run")).add_hook(lambda _: signal.raise_signal(number), every="3 steps", phase="batch")
    with pytest.raises(error):
        run.fit(epochs=9)
    assert Path("run/checkpoints/autosave-000000003.safetensors").exists()


def test_the_history_has_null_for_what_is_not_finite():
    (run := small_run(out="run")).add_hook(lambda r: r.__setitem__("shared.odd", {"a": math.nan, "b": math.inf}))
    run.fit(epochs=1)
    row = metrics("run")[-1]
    assert row["shared.odd.a"] is None and row["shared.odd.b"] is None


def test_statistics_that_are_not_finite_leave_no_model():
    run = small_run(network := mlp(nn.BatchNorm1d(9)), data={"train": (X, Y)}, out="run")
    run.add_hook(lambda _: network[1].running_var.fill_(math.inf))
    with pytest.raises(RunError, match="running_var"):
        run.fit(epochs=1)
    assert not Path("run/model.safetensors").exists()


def test_paths_in_set_are_relative_to_the_config():
    command("init", "iris", "job")
    Path("job/data/iris.csv").rename("job/moved.csv")
    assert Trainer.from_config("job/config.toml", ["data.train.path=moved.csv"]).registry["data.train.size"] == 120


def test_american_spellings_are_accepted():
    changes = {"preprocess": [{"type": "normalize"}, {"type": "standardize"}]}
    changes["initializers"] = {"layers.*.bias": {"type": "constant", "value": 2}}
    registry = Trainer.from_config(config(), changes).registry
    assert registry["layers.out.bias"].eq(2).all() and registry["data.train.self"].inputs.mean().abs() < 1e-5
    assert command("maximize", "--help").stdout


def test_a_config_beyond_its_limits_is_refused():
    path = config("[hooks.a]\nx = " + "[" * 51 + "]" * 51)
    with refused("deep"):
        Trainer.from_config(path)
    path.write_text("#" * (2**24 + 1))
    with refused("over 16,777,216 bytes"):
        Trainer.from_config(path)


def test_too_many_threads_or_folds_are_refused():
    with refused("1024"):
        small_run(threads=1025)
    with refused("folds = 1001"):
        small_run(data={"train": blobs(2000), "validation": {"folds": 1001, "fold": 1}})


def test_a_last_batch_of_one_is_refused_under_accumulation_too():
    run = small_run(mlp(nn.BatchNorm1d(9)), batch_size=7, accumulate=2)
    with refused("batch of one"):
        run.fit(epochs=1)
    assert run.registry["run.step"] == 0


def test_an_ema_warms_up_by_its_formula():
    (run := small_run(engine="torch")).add_hook(hooks.EMA(0.3))
    biases = []
    run.add_hook(lambda registry: biases.append(registry["layers.0.bias"].detach().double()), every="1 step")
    run.fit(steps=6)
    mean = biases[0]
    for count, bias in enumerate(biases[1:], 1):
        mean = bias.lerp(mean, min(0.3, (1 + count) / (10 + count)))
    torch.testing.assert_close(run.registry["shared.ema.network"][0].bias, mean.float())


def test_a_validation_loader_that_drops_its_last_batch_is_still_scored_whole():
    data = {"train": (X, Y), "validation": DataLoader(TensorDataset(X, Y), 16, shuffle=True, drop_last=True)}
    found = small_run(network := mlp(), data=data).validate()["scores.validation.loss"]
    assert found == pytest.approx(functional.cross_entropy(network(X), Y).item())


def test_a_validation_target_that_is_nan_fails_the_run():
    targets = X[:, :3].clone()
    targets[44] = math.nan
    run = small_run(loss=nn.MSELoss(), data={"train": (X, X[:, :3]), "validation": TensorDataset(X, targets)})
    with pytest.raises(RunError, match=r"row 44 .* their targets"):
        run.fit(epochs=1)


def test_early_stopping_on_a_score_that_is_never_a_number_is_no_success():
    run = small_run()
    run.add_hook(lambda registry: registry.__setitem__("shared.error", math.nan), "gaps", writes="shared.error")
    run.add_hook(hooks.EarlyStop("shared.error", patience=2, mode="min"))
    with pytest.raises(RunError, match="never been a number"):
        run.fit(epochs=5)


def test_a_picture_is_read_whatever_its_name_ends_in():
    for label in ("cat", "dog"):
        Path("pictures", label).mkdir(parents=True)
        Path("pictures", label, "notes.txt").write_text("P1 is the first")
        for name in ("a.jpg", "b", "c.jpe", "d.jpg_large"):
            Image.new("RGB", (4, 4)).save(Path("pictures", label, name), "JPEG")
    assert len(read_labelled_images(Path("pictures"), 4).targets) == 8


def test_a_process_that_is_forked_during_a_fit_still_ends_on_sigterm():
    children = []

    def fork(registry):
        with warnings.catch_warnings(action="ignore"):  # Python warns of forking beside threads.
            children.append(multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,)))
            children[0].start()

    (run := small_run()).add_hook(fork, every="start")
    run.fit(epochs=1)
    for _ in range(120):  # A signal that comes before Python is ready in the child is lost.
        children[0].terminate(), children[0].join(0.5)
        if not children[0].is_alive():
            break
    children[0].kill(), children[0].join()
    assert children[0].exitcode == -signal.SIGTERM
