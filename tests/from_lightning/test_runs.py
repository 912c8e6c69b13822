"""A Lightning module's run is an ordinary one: it resumes, forks, sweeps and exports."""

import json
import pickle
from pathlib import Path

import lightning
import pytest
import torch
from forks import on_workers
from lightning.pytorch import callbacks
from lit import (
    GAN,
    Classifier,
    Clipping,
    Metrics,
    Scheduled,
    WarmUp,
    WithMetrics,
    assert_close,
    loader,
    under_lightning,
)
from support import assert_same, command, metrics, refused

from trainer import Trainer, export_model, load_model
from trainer.distributed.workers import Workers


class Shrinking(lightning.Callback):
    """It keeps its state in a plain attribute."""

    def __init__(self):
        self.epochs = 0

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1
        with torch.no_grad():
            next(module.parameters()).mul_(1 - 0.01 * self.epochs)


class Annealed(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.hparams.lr * 20

    def on_train_epoch_end(self):
        self.hparams.lr *= 0.9


MODULES = {
    "plain": Annealed,
    "metrics": WithMetrics,
    "one cycle": lambda: Scheduled("one cycle"),
    "plateau": lambda: Scheduled("plateau"),
    "own step": lambda: WarmUp("dict"),
    "hooks": Clipping,
    "manual": GAN,
}


def make(kind, out):
    module = MODULES[kind]()
    data = [loader(shuffle=True)] + [loader(44, 1)] * (kind != "manual")
    saving = callbacks.ModelCheckpoint(monitor="step", mode="max")
    given = [Shrinking(), seen := Metrics(), *[saving] * bool(out)]
    return Trainer.from_lightning(module, *data, callbacks=given, out=out, seed=0, max_epochs=4), seen


def history(folder):
    return [
        {key: value for key, value in row.items() if key.startswith(("train", "scores"))} for row in metrics(folder)
    ]


@pytest.mark.long
@pytest.mark.parametrize("kind", MODULES)
def test_resumes_and_forks_end_in_the_same_bits(kind):
    whole, expected = make(kind, "whole")
    whole.fit()
    for step in (10, 14):
        run, _ = make(kind, f"broken{step}")
        run.add_hook(lambda r: r.assign("run.stop_reason", "trainer stop"), every=f"{step} steps", times=1)
        run.fit()
        run, seen = make(kind, f"broken{step}")
        run.fit(resume=True)
        assert_same(run, whole)
        assert seen.rows == expected.rows and history(f"broken{step}")[-2:] == history("whole")[-2:]
        assert [path.name for path in Path(f"broken{step}").glob("*/*.ckpt")] == [
            "epoch=3-step=28.ckpt"
        ] or kind == "manual"
    (fork := make(kind, "fork")[0]).fit(resume="whole", at=17)
    assert_same(fork, whole)
    assert len(whole.replay(first=3, last=16)) == 14 and len(expected.rows) == 5


@pytest.mark.parametrize("kind", ["plain", "metrics", "plateau", "manual"])
def test_a_second_fit_goes_on_as_if_the_first_had_not_ended(kind):
    (whole := make(kind, None)[0]).fit()
    (run := make(kind, None)[0]).fit(steps=10)
    run.fit(epochs=4)
    assert_same(run, whole)


def test_a_run_that_stopped_early_stays_stopped_unless_it_is_lengthened():
    def stopping():
        given = [callbacks.EarlyStopping("val_loss", min_delta=9, patience=1)]
        return Trainer.from_lightning(Classifier(), loader(), loader(44, 1), callbacks=given, out="run")

    assert [stopping().fit(epochs=epochs, resume=True)["run.epoch"] for epochs in (9, 9, 10)] == [2, 2, 3]


def test_state_that_a_module_puts_into_checkpoints_comes_back():
    outside = {"epochs": 0}

    class Saving(Classifier):
        def on_train_epoch_end(self):
            outside["epochs"] += 1

        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = dict(outside)

        def on_load_checkpoint(self, checkpoint):
            outside.update(checkpoint["mine"])

    Trainer.from_lightning(Saving(), loader(), out="run").fit(epochs=2)
    outside["epochs"] = 0
    Trainer.from_lightning(Saving(), loader(), out="run").fit(epochs=3, resume=True)
    assert outside["epochs"] == 3

    assert "on_save_checkpoint" in command("export", "run", "--format", "lightning", "--out", "a.ckpt", code=2).output
    export_model(load_model("run", Saving()), "a.ckpt", "lightning")
    assert torch.load("a.ckpt")["mine"] == outside


def test_an_edited_training_step_is_noticed():
    def module(step):
        return type("Mine", (Classifier,), {"training_step": step})()

    Trainer.from_lightning(module(lambda s, batch: s._step(batch, 0)[0]), loader(), out="run").fit(epochs=1)
    with refused("the code of the loss has changed"):
        edited = module(lambda s, batch: s._step(batch, 0)[0] * 10)
        Trainer.from_lightning(edited, loader(), out="run").fit(epochs=2, resume=True)


def test_explain_finds_a_huge_row():
    data = loader(400)
    data.dataset.tensors[0][301] = 1e4 * torch.tensor([1.0, -1, -1, 0, 0, 0])
    data.dataset.tensors[1][301] = 1
    module = Classifier()
    module.network[1] = torch.nn.ReLU()
    (run := Trainer.from_lightning(module, data, out="run")).fit(steps=40)
    assert run.explain().rows == [301] and Trainer.from_lightning(Classifier(), loader()).find_lr().suggestion


def test_an_export_opens_in_lightning():
    Trainer.from_lightning(module := Classifier(0.02), loader(), out="run").fit(epochs=1)
    command("export", "run", "--format", "lightning", "--out", "model.ckpt")
    loaded = Classifier.load_from_checkpoint("model.ckpt")
    assert_close(loaded, module, 0)
    assert loaded.hparams.lr == 0.02
    with refused("only a LightningModule"):
        export_model(torch.nn.Linear(1, 1), "other.ckpt", "lightning")


CONFIG = """
[run]
epochs = 3

[lightning]
module = { type = "lit:Classifier", lr = 0.02 }
datamodule = { type = "data.py:Data" }
callbacks = [{ type = "lightning.pytorch.callbacks:EarlyStopping", monitor = "val_loss" }]
gradient_clip_val = 0.5
"""
DATA = """
import lightning, lit
class Data(lightning.LightningDataModule):
    def train_dataloader(self): return lit.loader()
    def val_dataloader(self): return lit.loader(44, 1)
"""


@pytest.mark.long
def test_the_commands_take_a_config():
    Path("config.toml").write_text(CONFIG)
    Path("data.py").write_text(DATA)
    assert "native" in command("describe", "config.toml").output
    command("fit", "config.toml", "--out", "run")
    command("export", "run", "--format", "lightning", "--out", "model.ckpt", "--config", "config.toml")
    trainer = under_lightning(theirs := Classifier(0.02), loader(), loader(44, 1), max_epochs=3, gradient_clip_val=0.5)
    assert_close(Classifier.load_from_checkpoint("model.ckpt"), theirs)
    scores = json.loads(command("score", "config.toml", "run", "--json").stdout)
    assert scores["scores.validation.val_loss"] == pytest.approx(float(trainer.callback_metrics["val_loss"]), 1e-4)

    command("fork", "run", "--at", 10, "--out", "fork", "--set", "lightning.module.lr=0.001")
    assert [row["optimizer.current_lr"] for row in metrics("fork") if "train.epoch_loss" in row] == [0.02, 0.001, 0.001]
    assert "does not go with [lightning]" in command("fit", "config.toml", "--set", "optimizer.lr=1", code=2).output

    sweep = '[sweep]\ntrials = 4\ngoal = "scores.validation.val_loss"\n'
    sweep += '[sweep.space]\n"lightning.module.lr" = { choices = [0.001, 0.1] }\n'
    Path("sweep.toml").write_text(CONFIG + sweep)
    assert "0.1" in command("sweep", "sweep.toml", "--out", "sweep").output


def work(address, folder):
    workers = Workers.connect(60, address)
    given = [callbacks.ModelCheckpoint(monitor="val_loss"), callbacks.EarlyStopping("val_loss")]
    data = (loader(48, batch_size=4), loader(44, 1))
    Trainer.from_lightning(Scheduled("plateau"), *data, callbacks=given, out=Path(folder) / "run").fit(epochs=3)
    (Path(folder) / f"2-{workers.rank}.results").write_bytes(pickle.dumps(None))


@pytest.mark.long
def test_two_workers_train_as_one_with_twice_the_batch(tmp_path):
    on_workers(2, work, tmp_path)
    trainer = under_lightning(theirs := Scheduled("plateau"), loader(48), loader(44, 1), max_epochs=3)
    assert_close(load_model(tmp_path / "run", Scheduled("plateau")).network, theirs)
    last = metrics(tmp_path / "run")[-1]
    assert last["scores.validation.count"] == 44
    assert last["scores.validation.val_loss"] == pytest.approx(float(trainer.callback_metrics["val_loss"]), 1e-4)
    assert last["train.train_loss_epoch"] == pytest.approx(float(trainer.callback_metrics["train_loss_epoch"]), 1e-4)


class Averaging(lightning.Callback):
    """As Lightning's own does, it saves its average as a checkpoint's weights, and not in its `state_dict`."""

    def setup(self, trainer, module, stage):
        self.average = {name: each.clone() for name, each in module.state_dict().items()}

    def on_train_batch_end(self, trainer, module, *_):
        for name, each in module.named_parameters():
            self.average[name].lerp_(each.detach(), 0.1)

    def on_train_end(self, trainer, module):
        module.load_state_dict(self.average)

    def state_dict(self):
        return {"kind": "average"}

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["state_dict"] = dict(self.average)

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.average = {name: each.clone() for name, each in checkpoint["state_dict"].items()}


def test_weights_that_a_callback_puts_into_a_checkpoint_survive_a_resume():
    def averaged(out):
        return Trainer.from_lightning(Classifier(), loader(), callbacks=[Averaging()], out=out, seed=0, max_epochs=3)

    (whole := averaged("whole")).fit()
    (run := averaged("run")).add_hook(lambda r: r.assign("run.stop_reason", "trainer stop"), every="10 steps", times=1)
    run.fit()
    (run := averaged("run")).fit(resume=True)
    assert_same(run, whole)


@pytest.mark.parametrize("options", [{"check_val_every_n_epoch": 2}, {"max_steps": 9}, {"val_check_interval": 4}])
def test_a_closing_validation_does_not_choose_the_best_checkpoint(options):
    options = {"max_epochs": 3, "accelerator": "cpu", "devices": 1} | options
    theirs, ours = (callbacks.ModelCheckpoint(each, monitor="step", mode="max") for each in ("theirs", "ours"))
    under_lightning(Classifier(), loader(), loader(44, 1), callbacks=[theirs], **options)
    Trainer.from_lightning(Classifier(), loader(), loader(44, 1), callbacks=[ours], **options).fit()
    assert Path(ours.best_model_path).name == Path(theirs.best_model_path).name != ""


def test_pruning_is_refused_in_a_run_that_could_not_resume():
    with refused("could not be resumed"):
        Trainer.from_lightning(Classifier(), loader(), callbacks=[callbacks.ModelPruning("l1_unstructured")], out="run")
