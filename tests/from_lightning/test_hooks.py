"""The hooks of modules, data modules and callbacks run in Lightning's order, with its arguments."""

from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lit import Classifier, assert_close, both, loader, quiet_lightning, under_lightning
from support import metrics, refused

from trainer import Trainer, load_model

HOOKS = [name for name in dir(lightning.Callback) if name.startswith("on_") and "checkpoint" not in name]
IN_THE_UPDATE = ["on_before_backward", "on_before_zero_grad"]


def summary(value):
    if isinstance(value, dict):
        return {name: summary(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(summary, value))
    return (
        round(float(value.detach().sum()), 3) if isinstance(value, torch.Tensor) else isinstance(value, int) and value
    )


def traced(names):
    trace = []

    def note(who, name, trainer, module, arguments):
        where = (trainer.current_epoch, trainer.global_step, trainer.state.stage, module.training)
        trace.append((who, name, *where, summary(arguments)))

    def for_module(name):
        return lambda self, *arguments: note("module", name, self.trainer, self, arguments)

    def for_callback(name):
        return lambda self, trainer, module, *arguments: note("callback", name, trainer, module, arguments)

    module = type("Traced", (Classifier,), {name: for_module(name) for name in names if hasattr(Classifier, name)})
    return module(), type("Tracing", (lightning.Callback,), {name: for_callback(name) for name in names})(), trace


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("names", [HOOKS, [each for each in HOOKS if each not in IN_THE_UPDATE]], ids=["all", "most"])
def test_the_order_and_the_arguments(names, accumulate):
    options = {"max_epochs": 2, "accumulate_grad_batches": accumulate}
    module, callback, expected = traced(names)
    under_lightning(module, loader(24), loader(40, 1), callbacks=[callback], **options)
    module, callback, found = traced(names)
    summary = Trainer.from_lightning(module, loader(24), loader(40, 1), callbacks=[callback], **options).fit()
    assert found == expected and len(found) > 100
    assert (summary["run.engine"] == "native") == (accumulate == 1 and names is not HOOKS)


class Data(lightning.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.calls = []

    def prepare_data(self):
        self.calls.append("prepare")

    def setup(self, stage):
        self.calls.append(f"setup {stage[:]}")

    def teardown(self, stage):
        self.calls.append(f"teardown {stage[:]}")

    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader(44, 1)

    def test_dataloader(self):
        assert self.calls[-1] == "setup test"
        return loader(30, 2)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + 1, batch[1]]


class Tested(Classifier):
    __test__ = False

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self._step(batch, batch_idx)[0])


def test_a_data_module_and_the_test_step():
    trainer = under_lightning(theirs := Tested(), datamodule=Data(), max_epochs=2)
    with quiet_lightning():
        [expected] = trainer.test(theirs, datamodule=Data(), verbose=False)
    run = Trainer.from_lightning(ours := Tested(), datamodule=(data := Data()))
    assert run.fit(epochs=2)["scores.test.test_loss"] == pytest.approx(expected["test_loss"], 1e-4)
    assert_close(ours, theirs)
    assert sorted(data.calls) == ["prepare", "setup fit", "setup test", "teardown fit", "teardown test"]
    assert run.validate()["scores.test.test_loss"] == pytest.approx(expected["test_loss"], 1e-4)


@pytest.mark.parametrize("options", [{}, {"min_epochs": 5}, {"val_check_interval": 3}], ids=str)
def test_early_stopping(options):
    stopping = lambda: [callbacks.EarlyStopping("val_loss", min_delta=0.1, patience=2)]  # noqa: E731
    run, _ = both(Classifier, callbacks=stopping, max_epochs=50, **options)
    assert "val_loss did not improve" in run.registry["run.stop_reason"] and run.registry["run.epoch"] < 20


def test_a_module_stops_its_run():
    class Stopping(Classifier):
        def training_step(self, batch, batch_idx):
            self.trainer.should_stop = self.global_step == 9
            return super().training_step(batch, batch_idx)

    run, _ = both(Stopping, engine=None)
    assert run.registry["run.step"] == 10


@pytest.mark.parametrize(
    "options",
    [
        {
            "monitor": "val_loss",
            "mode": "max",
            "save_top_k": 2,
            "save_last": True,
            "filename": "{epoch}-{val_loss:.2f}",
        },
        {"monitor": "val_loss"},
        {"every_n_train_steps": 6, "save_top_k": -1},
    ],
    ids=["worst", "best", "steps"],
)
def test_model_checkpoint(options):
    theirs, ours = callbacks.ModelCheckpoint("theirs", **options), callbacks.ModelCheckpoint(**options)
    under_lightning(Classifier(0.02), loader(), loader(44, 1), callbacks=[theirs], max_epochs=4)
    run = Trainer.from_lightning(Classifier(0.02), loader(), loader(44, 1), callbacks=[ours], out="run")
    assert run.fit(epochs=4)["run.engine"] == "native"
    names = sorted(path.name for path in Path("theirs").iterdir())
    assert sorted(path.name for path in Path("run/checkpoints").glob("*.ckpt")) == names
    best = Classifier.load_from_checkpoint(ours.best_model_path)
    assert_close(best, Classifier.load_from_checkpoint(theirs.best_model_path))
    assert best.hparams.lr == 0.02

    twins = list(Path("run/checkpoints").glob("model_checkpoint-*.safetensors"))
    assert len(twins) == len(set(names) - {"last.ckpt"})
    step = torch.load(ours.best_model_path)["global_step"]
    assert_close(load_model(f"run/checkpoints/model_checkpoint-{step:09d}.safetensors", Classifier()).network, best, 0)
    before = {path: path.stat().st_mtime_ns for path in Path("run/checkpoints").iterdir()}
    run.replay(first=1, last=28)
    assert before == {path: path.stat().st_mtime_ns for path in Path("run/checkpoints").iterdir()}


def test_a_model_checkpoint_needs_a_folder():
    with refused("nowhere to save"):
        Trainer.from_lightning(Classifier(), loader(), callbacks=[callbacks.ModelCheckpoint()]).fit(epochs=1)


def test_the_rate_monitor_and_values_that_hooks_log_reach_the_history():
    class Rare(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.log("always", float(trainer.global_step))
            if trainer.global_step % 23 == 0:
                self.log("rare", float(trainer.global_step))

    given = [callbacks.LearningRateMonitor(log_momentum=True), callbacks.TQDMProgressBar(), Rare()]
    Trainer.from_lightning(Classifier(), loader(400), callbacks=given, out="run").fit(epochs=2)
    rows = metrics("run")
    assert [row["run.step"] for row in rows if "train.rare" in row] == [23, 46, 69, 92]
    assert all(
        row.get(f"train.{name}", row["run.step"]) == row["run.step"] for row in rows for name in ("always", "rare")
    )
    assert 30 < sum("train.always" in row for row in rows) < 60
    assert rows[-1]["optimizers.default.groups.default.current_lr"] == 0.05
    assert rows[-1]["optimizers.default.groups.default.momentum"] == 0.5


def test_a_logger_gets_what_it_would_from_lightning():
    import polars

    options = {"max_epochs": 2, "log_every_n_steps": 5}
    under_lightning(Classifier(), loader(), loader(44, 1), logger=CSVLogger("theirs"), **options)
    Trainer.from_lightning(Classifier(), loader(), loader(44, 1), logger=CSVLogger("ours"), **options).fit()
    ours, theirs = (polars.read_csv(f"{each}/lightning_logs/version_0/metrics.csv") for each in ("ours", "theirs"))
    assert_close(*([{k: v for k, v in row.items() if v is not None} for row in e.to_dicts()] for e in (ours, theirs)))


def test_the_modules_code_finds_a_logger_in_the_runs_folder():
    class Drawing(Classifier):
        def on_train_epoch_end(self):
            self.logger.experiment.add_histogram("bias", self.network[0].bias, self.current_epoch)

    Trainer.from_lightning(Drawing(), loader(), out="run").fit(epochs=1)
    assert list(Path("run/tensorboard").rglob("events.*"))


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.network[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.network[0], optimizer)


def test_lightnings_own_fine_tuning():
    class Partial(Classifier):
        def configure_optimizers(self):
            return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1)

    both(Partial, callbacks=lambda: [Thawing()])


def test_callbacks_hear_of_an_error():
    heard = []
    failing = type("Failing", (Classifier,), {"on_train_epoch_end": lambda self: 1 / 0})()
    callback = callbacks.LambdaCallback(on_exception=lambda trainer, module, error: heard.append(type(error)))
    with pytest.raises(ZeroDivisionError):
        Trainer.from_lightning(failing, loader(), callbacks=[callback]).fit(epochs=1)
    assert heard == [ZeroDivisionError]
