import collections
import errno
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import (
    Script,
    assert_near,
    assert_resumes,
    assert_same,
    blobs,
    command,
    config,
    metrics,
    mlp,
    on_torch,
    refused,
    small_run,
    weights,
)
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainer import Hook, Trainer, hooks, load_model
from trainer.core import catalogue
from trainer.scorers import Accuracy
from trainer.storage import tensors
from trainer.storage.headers import FORMAT

BUILT_IN = {
    "past": hooks.Past,
    "rollback": hooks.Rollback,
    "stop": lambda: hooks.Stop().scheduled(when="repeated(scores.validation.loss > 0, 4)"),
    "early_stop": lambda: hooks.EarlyStop(patience=3, min_delta=9, restore_best=True),
    "log": lambda: hooks.Log().scheduled(every="3 steps"),
    "running_mean": lambda: hooks.RunningMean(window=30).scheduled(every="3 steps"),
    "metric": lambda: hooks.Metric("grads.**").scheduled(every="4 steps"),
    "timing": hooks.Timing,
    "set": lambda: hooks.Set({"7 steps": {"optimizer.lr": 0.1}, "2 epochs": {"layers.2.p": 0.1}}),
    "prune": hooks.Prune,
    "threshold": hooks.Threshold,
    "importance": hooks.Importance,
    "mlflow": lambda: hooks.MLflow(f"sqlite:///{os.getcwd()}/mlflow.db"),
    "wandb": lambda: hooks.WandB(mode="offline", model=False),
    "progress": hooks.Progress,
    "checkpoint": lambda: hooks.Checkpoint(keep=None).scheduled(when="new_min(scores.validation.loss)"),
    "merge": lambda: hooks.Merge([mlp(nn.Tanh(), nn.Dropout(), seed=5)]).scheduled(every="6 steps"),
    "ema": lambda: hooks.EMA(export=True),
    "swa": lambda: hooks.SWA(export=True).scheduled(every="3 steps"),
    "maximise": lambda: hooks.Maximise(1, max_steps=3).scheduled(background=True),
    "gradient_check": lambda: hooks.GradientCheck().scheduled(every="11 steps"),
    "tensorboard": hooks.TensorBoard,
}


class Noise(Hook):
    """Uses every source of randomness, and every kind of state."""

    every, when, times = "2 steps", "not plateau(train.loss, 2)", 9

    def __init__(self):
        self.count, self._sum = 0, np.zeros(1)

    def invoke(self, registry):
        self.count += 1
        self._sum += (
            random.random() + np.random.rand() + float(torch.rand(()) + torch.rand((), generator=self.generator))
        )
        registry[f"shared.{self.name}"] = {"sum": float(self._sum[0]), "pair": (self.count, torch.tensor(self._sum))}
        registry["optimizer.lr"] *= 0.9
        registry["layers.2.p"] = 0.5 / self.count

    def state_dict(self):
        return {"sum": self._sum}

    def load_state_dict(self, state):
        self._sum = state["sum"]


MARKS = {"wandb": [pytest.mark.long, pytest.mark.filterwarnings("ignore")]}


@pytest.mark.parametrize("kind", [pytest.param(each, marks=MARKS.get(each, ())) for each in catalogue.TYPES["hooks"]])
def test_every_built_in_hook_resumes_bit_for_bit(kind, engine, request):
    if kind == "wandb":
        request.getfixturevalue("wandb_client")

    def make(out):
        run = small_run(
            mlp(nn.Tanh(), nn.Dropout(), outputs=2 if kind == "threshold" else 3),
            out=out,
            engine=engine,
            schedule={"type": "cosine", "warmup": "3 steps"},
            data={"train": blobs(classes=2), "validation": blobs(21, 1, classes=2)} if kind == "threshold" else None,
        )
        run.add_scorer(Accuracy())
        run.add_hook(BUILT_IN[kind](), "it")
        run.add_hook(Noise(), "a")
        run.add_hook(Noise(), "b", every="3 steps")
        return run

    assert_resumes(make, epochs=5)


def test_the_contract_covers_every_public_hook():
    covered = {catalogue.built_in("hooks", kind).__name__ for kind in BUILT_IN}
    # The next test has the first, and the images recipe the others.
    assert set(hooks.__all__) - covered == {"TorchSchedule", "Flip", "Crop", "Mixup"}


def test_background_validation_and_a_torch_scheduler_resume(engine):
    def make(out):
        run = small_run(
            out=out,
            engine=engine,
            schedule={"type": "torch.optim.lr_scheduler:OneCycleLR", "max_lr": 0.1, "total_steps": 30},
        )
        run.add_validation("validation", background=True)
        run.add_hook(hooks.EarlyStop(restore_best=True))
        return run

    assert_resumes(make, epochs=5)


class Augmented(Dataset):
    def __init__(self):
        (self.x, self.y), self.loaded = blobs(), []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        self.loaded.append(row)
        return self.x[row] + torch.rand(6) + np.random.rand() + random.random(), self.y[row]


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "num_workers": 2},
        {"sampler": torch.utils.data.WeightedRandomSampler([1] * 50, 50)},
    ],
)
def test_data_sets_with_augmentation_resume(options):
    assert_resumes(
        lambda out: small_run(
            mlp(nn.Dropout()), data={"train": DataLoader(Augmented(), 5, **options)}, accumulate=2, out=out
        ),
        (7,),
        epochs=2,
    )


def test_samples_already_used_are_not_loaded_again():
    first, second = Augmented(), Augmented()
    small_run(data={"train": first}, out="run").fit(steps=3)
    small_run(data={"train": second}, out="run").fit(epochs=1, resume=True)
    assert sorted(first.loaded + second.loaded) == list(range(50))


def test_convolutions_with_a_fused_optimizer_resume():
    def make(out):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 3))
        data = {"train": (torch.randn(50, 2, 3, 3), blobs()[1])}
        return small_run(network, lambda p: torch.optim.Adam(p, fused=True), data=data, channels_last=True, out=out)

    assert_resumes(make, epochs=3)


@pytest.mark.parametrize(("first", "second"), [("native", "torch"), ("torch", "native")])
def test_a_checkpoint_resumes_on_the_other_engine(first, second):
    small_run(engine=first, out="run").fit(steps=7)
    resumed = small_run(engine=second, out="run")
    assert resumed.fit(steps=20, resume=True)["run.engine"] == second
    assert_near(resumed, on_torch(steps=20))


def test_a_changed_setting_is_applied_and_an_unchanged_one_keeps_its_edits(log):
    def make(lr, patience):
        run = small_run(
            optimizer=lambda p: torch.optim.Adam(p, lr),
            out="run",
            schedule={"type": "step", "every": "5 steps", "gamma": 0.5},
        )
        run.add_hook(hooks.EarlyStop(patience=patience, min_delta=9), "stop")
        run.add_hook(Script("optimizer.weight_decay", [0.5]), every="start")
        return run

    assert make(0.01, 1).fit(epochs=9)["run.step"] == make(0.01, 1).fit(epochs=9, resume=True)["run.step"] == 10
    for epochs in (3, 4):
        (run := make(0.04, 9)).fit(epochs=epochs, resume=True)
        assert run.registry.select("optimizer.{current_lr,weight_decay}") == {
            "optimizer.current_lr": 0.04 / 2**epochs,
            "optimizer.weight_decay": 0.5,
        }
        assert run.registry["optimizer.self"].state_dict()["state"][0]["step"] == 5 * epochs
    assert log.count("resuming with optimizer.lr = 0.04, which was configured as 0.01") == 1


def test_a_rate_set_on_one_resume_holds_for_the_next_until_the_file_changes():
    path = config()

    def rate(epochs, *more):
        command("fit", path, "--resume", "--set", f"run.epochs={epochs}", *more)
        return metrics("runs/001")[-1]["optimizer.current_lr"]

    assert [rate(1), rate(2, "--set", "optimizer.lr=0.002"), rate(3)] == [0.01, 0.002, 0.002]
    path.write_text(path.read_text().replace("1e-2", "3e-2"))
    assert rate(4) == 0.03 and os.listdir("runs") == ["001"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": mlp(hidden=7)}, "layers.0.weight was saved with shape (9, 6) but has (7, 6)"),
        ({"network": mlp(nn.ReLU())}, "layers.1 was Tanh and is now ReLU"),
        ({"data": {"train": blobs(seed=3)}}, "data.train was 50 samples with checksum"),
        ({"optimizer": torch.optim.SGD}, "the optimizer was Adam"),
        ({"optimizer": lambda p: torch.optim.Adam(p, amsgrad=True)}, "amsgrad was False"),
        ({"seed": 1}, "the seed was 0"),
    ],
)
def test_what_cannot_be_applied_is_refused_and_nothing_is_lost(options, message):
    small_run(out="run").fit(steps=3)
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.name != "log.txt"}
    with refused("cannot resume", message):
        small_run(out="run", **options).fit(steps=9, resume=True)
    assert {path: path.read_bytes() for path in before} == before


def test_another_batch_size_goes_on_from_the_same_sample():
    small_run(out="run").fit(steps=2)
    summary = small_run(out="run", batch_size=4).fit(epochs=1, resume=True)
    assert (summary["run.samples"], summary["run.step"], summary["run.total_steps"]) == (50, 10, 10)


def test_a_run_starts_from_anothers_weights_by_pattern():
    path = config()
    Trainer.from_config(path, out="first").fit(epochs=1)
    run = Trainer.from_config(path, ['initialisers."layers.hidden.*"={type="saved", path="first"}'])
    assert [tensor.equal(load_file("first/model.safetensors")[name]) for name, tensor in weights(run).items()] == [
        True,
        True,
        False,
        False,
    ]


def test_state_that_cannot_be_saved_fails_before_step_1():
    class Odd(Noise):
        def state_dict(self):
            return {"file": object()}

    (run := small_run(out="run")).add_hook(Odd(), when=None)
    with refused("hook odd", "state_dict().file is a object"):
        run.fit(epochs=1)
    assert run.registry["run.step"] == 0 and not os.path.exists("run")


@pytest.mark.parametrize(("owner", "name"), [(tensors, "write_header"), (os, "fsync"), (os, "replace")])
def test_a_failed_save_leaves_the_checkpoint_before_it(owner, name, monkeypatch, log):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = small_run(out="run")
    run.add_hook(hooks.Checkpoint(keep=1), every="3 steps")
    run.add_hook(lambda _: monkeypatch.setattr(owner, name, full), every="4 steps")
    run.add_hook(lambda _: 1 / 0, every="8 steps")
    with pytest.raises(ZeroDivisionError):
        run.fit(epochs=2)
    assert os.listdir("run/checkpoints") == ["checkpoint-000000003.safetensors"]
    assert any("000000006.safetensors: No space left on device" in line for line in log)
    assert load_model("run").input_shape == (6,)


def test_any_flipped_bit_or_cut_is_detected_and_the_checkpoint_before_is_used(log):
    from trainer.storage.checkpoints import newest_checkpoint

    (run := small_run(out="run")).add_hook(hooks.Checkpoint(), every="3 steps")
    run.fit(steps=5)
    newest = Path("run/checkpoints/autosave-000000005.safetensors")
    whole, chooser = newest.read_bytes(), random.Random(0)
    for place in [0, 7, len(whole) - 1, *chooser.sample(range(len(whole)), 60)]:
        flipped = whole[:place] + bytes([whole[place] ^ 1 << chooser.randrange(8)]) + whole[place + 1 :]
        for content in (flipped, whole[:place]):
            newest.write_bytes(content)
            assert newest_checkpoint(Path("run")).header["values"]["run.step"] == 3
            assert "is damaged" in log[-2]
    (resumed := small_run(out="run")).fit(steps=5, resume=True)
    assert_same(resumed, run)


def test_only_damaged_checkpoints_are_never_trained_over():
    small_run(out="run").fit(steps=1)
    next(Path("run/checkpoints").iterdir()).write_bytes(b"")
    with refused("every checkpoint"):
        small_run(out="run").fit(steps=2, resume=True)


def test_a_newer_format_is_refused():
    small_run(out="run").fit(steps=1)
    for path in Path("run").rglob("*.safetensors"):
        saved = safe_open(path, "pt").metadata()
        save_file(load_file(path), path, saved | {"hooktrainer": json.dumps({"format": FORMAT + 1})})
    for action in (lambda: load_model("run"), lambda: small_run(out="run").fit(steps=2, resume=True)):
        with refused(f"format version {FORMAT + 1}", "update your checkout"):
            action()


def test_a_folder_stands_for_its_latest_weights_and_keeps_its_earlier_model():
    small_run(out="run").fit(steps=2)
    before = Path("run/model.safetensors").read_bytes()
    (run := small_run(out="run")).add_hook(hooks.Checkpoint(), every="4 steps")
    run.add_hook(lambda _: 1 / 0, every="5 steps")
    with pytest.raises(ZeroDivisionError):
        run.fit(steps=9, resume=True)
    (four := small_run()).fit(steps=4)
    assert_same(load_model("run").network, four)
    assert Path("run/model.safetensors").read_bytes() == before


def test_folders_that_cannot_be_used():
    Path("file").write_text("")
    small_run(out="run").fit(steps=1)
    for out, message in [("file/run", "cannot write"), (".", "not a run's"), ("run", "earlier run")]:
        with refused(message):
            small_run(out=out).fit(steps=2)
    (run := small_run(out="live")).add_hook(lambda _: small_run(out="live").fit(steps=1, resume=True))
    with refused("another process is training"):
        run.fit(epochs=1)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, outputs, targets):
        return nn.functional.cross_entropy(outputs * self.scale, targets)


def test_a_losss_parameters_later_groups_and_odd_shared_values_resume():
    def count(registry):
        if "shared.by_name" not in registry:
            registry["shared.by_name"], registry["shared.empty"] = {"0.weight": 0}, {}
            registry["shared.tally"] = collections.Counter()
        registry["shared.by_name"]["0.weight"] += 1 + len(registry["shared.empty"])
        registry["shared.tally"][registry["run.epoch"]] += 1
        registry["shared.total"] = registry["shared.by_name"]["0.weight"] + registry["shared.tally"].total()

    def make(out):
        network, loss = mlp(), Tempered()
        run = small_run(network, lambda _: torch.optim.Adam([*network[2].parameters(), loss.scale], 0.1), loss, out=out)
        later = {"params": list(network[0].parameters()), "lr": 0.01}
        run.add_hook(lambda registry: registry["optimizer.self"].add_param_group(later), "thaw", times=1)
        run.add_hook(count, every="1 step")
        return run

    assert_resumes(make, epochs=4)


def test_a_function_given_as_when_on_resume_is_kept():
    (first := small_run(out="run")).add_hook(Script("shared.x", [1, 2]), "mine")
    first.fit(epochs=1)
    (second := small_run(out="run")).add_hook(Script("shared.x", [1, 2]), "mine", when=lambda _: False)
    assert second.fit(epochs=3, resume=True)["shared.x"] == 1


def test_a_best_model_saved_at_a_stop_outlives_a_worse_checkpoint():
    for steps in (7, 10):
        (run := small_run(out="run")).add_hook(hooks.Checkpoint(1), "best", when="new_min(scores.validation.loss)")
        run.fit(steps=steps, resume=True)
    assert sorted(path.name for path in Path("run").glob("*/best*")) == [
        "best-000000007.model.safetensors",
        "best-000000010.safetensors",
    ]


def test_resume_trains_over_neither_a_finished_model_nor_a_folder_of_the_users():
    small_run(out="run").fit(steps=1)
    shutil.rmtree("run/checkpoints")
    os.makedirs("mine/checkpoints")
    for out, message in (("run", "a model but no checkpoint"), ("mine", "not a run's")):
        with refused(message):
            small_run(out=out).fit(steps=2, resume=True)


def test_what_would_disturb_trainings_random_numbers_is_refused_in_the_background():
    run = small_run(data={"train": blobs(), "validation": Augmented()})
    run.add_validation("validation", background=True)
    with refused("draws random numbers"):
        run.fit(epochs=1)
    (run := small_run()).add_hook(hooks.GradientCheck(), background=True)
    with refused("cannot run in the background"):
        run.fit(epochs=1)


def test_a_run_that_fails_before_its_first_checkpoint_starts_afresh_and_keeps_the_model_that_it_left():
    def make(out):
        (run := small_run(out=out)).add_hook(hooks.EMA(export=True))
        return run

    (run := make("run")).add_hook(lambda _: 1 / 0, every="3 steps")
    with pytest.raises(ZeroDivisionError):
        run.fit(steps=9)
    left = Path("run/model.safetensors").read_bytes()
    make("run").fit(steps=9, resume=True), make("whole").fit(steps=9)
    assert_same(load_file("run/model.safetensors"), load_file("whole/model.safetensors"))
    assert Path("run/checkpoints/failed-000000003.model.safetensors").read_bytes() == left
