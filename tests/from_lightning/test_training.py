"""A `LightningModule` trains to Lightning's own weights, and logs its values."""

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.utilities import CombinedLoader
from lit import (
    GAN,
    Classifier,
    Clipping,
    Metrics,
    Scheduled,
    WarmUp,
    WithMetrics,
    assert_close,
    both,
    loader,
    under_lightning,
)
from support import blobs, mlp, refused
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

from trainer import Trainer, hooks, scorers


@pytest.mark.parametrize("engine", ["native", "hybrid", "torch"])
def test_a_plain_module_on_each_engine(engine):
    run, theirs = both(Classifier, engine=engine, ours={"engine": engine})
    logged = theirs.trainer.callback_metrics
    for key, name in {
        "train.train_loss": "train_loss_step",
        "train.train_loss_epoch": "train_loss_epoch",
        "train.train_top": "train/top",
        "train.highest": "highest",
        "scores.validation.val_loss": "val_loss",
        "scores.validation.val_accuracy": "val/accuracy",
        "scores.validation.count": "count",
    }.items():
        assert run.registry[key] == pytest.approx(run.history()[key][-1]) == pytest.approx(float(logged[name]), 1e-4)


def test_logging_leaves_steps_fused():
    calls = []

    run = Trainer.from_lightning(Classifier(), loader(4000))
    run._session.batcher.take = lambda take=run._session.batcher.take: calls.append(1) or take()
    run.fit(epochs=2)
    assert len(calls) < 30 and run.registry["run.step"] == 1000


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate_grad_batches": 3},
        {"gradient_clip_val": 0.1},
        {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
        {"check_val_every_n_epoch": 2, "max_epochs": 4},
        {"val_check_interval": 0.5, "limit_train_batches": 6},
        {"val_check_interval": 3, "limit_val_batches": 2, "limit_train_batches": 0.9},
        {"val_check_interval": 7, "check_val_every_n_epoch": None},
        {"max_steps": 14, "max_epochs": -1},
    ],
    ids=str,
)
def test_the_arguments_of_lightnings_trainer(options):
    both(Classifier, **options)


def test_a_run_that_ends_in_mid_epoch_ends_that_epoch():
    both(Classifier, data=lambda: [loader()], max_steps=10)


FORMS = ["list", "two lists", "dict", "dicts", "epochs", "plateau", "plateau by step", "one cycle", "warm-up"]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_configure_optimizers_with_the_length_given_late(form):
    under_lightning(theirs := Scheduled(form), loader(), loader(44, 1), max_epochs=4)
    run = Trainer.from_lightning(ours := Scheduled(form), loader(), loader(44, 1))
    run.fit(epochs=4)
    assert_close(ours, theirs)
    assert run.registry["optimizer.current_lr"] == pytest.approx(theirs.trainer.optimizers[0].param_groups[0]["lr"])
    assert run.registry["run.engine"] == "native"


def test_an_edited_rate_outlasts_a_scheduler_that_sets_the_rate():
    run = Trainer.from_lightning(Scheduled("dict"), loader())
    run.registry["optimizer.lr"] = 0.001
    run.fit(epochs=3)
    assert run.registry["optimizer.current_lr"] == pytest.approx(0.004)


def test_torchmetrics_objects_and_values_of_an_epochs_end():
    run, theirs = both(WithMetrics, engine=None)
    logged = theirs.trainer.callback_metrics
    assert run.registry["train.mean"] == pytest.approx(float(logged["mean"]), 1e-4)
    assert run.registry["train.logged_loss"] == pytest.approx(float(logged["loss"]), 1e-4)
    assert run.registry["scores.validation.MulticlassRecall"] == pytest.approx(float(logged["MulticlassRecall"]))


class Counting(Classifier):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        if batch_idx == 3:
            return None
        return loss * (1 + batch_idx / 10) / (1 + self.global_step / 20)

    def validation_step(self, batch, batch_idx):
        self.log("index", float(batch_idx))


class ByEpoch(Classifier):
    def training_step(self, batch):
        return super().training_step(batch, 0) * (1 + self.current_epoch)


class ByStep(Classifier):
    def training_step(self, batch, _):
        return super().training_step(batch, 0) / (1 + self.global_step / 10)


class Handed(Classifier):
    def _step(self, batch, batch_idx):
        return F.cross_entropy(logits := self(batch[0]), batch[1]) / (1 + batch_idx), logits


@pytest.mark.parametrize(("make", "engine"), [(Counting, None), (ByEpoch, "native"), (ByStep, None), (Handed, None)])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_steps_that_read_where_the_run_is(make, engine, accumulate):
    both(make, engine=engine, accumulate_grad_batches=accumulate)


class SecondOrder(Classifier):
    def training_step(self, batch):
        return self._step(batch, 0)[0] + self.network[0].weight.square().sum()

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)


@pytest.mark.parametrize("accumulate", [1, 3])
def test_overridden_parts_of_the_update(accumulate):
    options = {"accumulate_grad_batches": accumulate, "gradient_clip_val": 0.05}
    both(lambda: WarmUp("dict"), engine=None, **options)
    both(Clipping, engine="native" if accumulate == 1 else None, **options)


def test_lbfgs():
    both(SecondOrder, max_epochs=1, data=lambda: [loader(24)])


@pytest.mark.parametrize("engine", ["hybrid", "torch"])
def test_manual_optimization(engine):
    run, _ = both(GAN, data=lambda: [loader()], engine=engine, ours={"engine": engine})
    assert run.registry["train.grad_norm"] > 0 and run.registry["train.loss"] > run.registry["train.generator"]
    assert run.describe().engine and run.profile(3).seconds


class Rows(IterableDataset):
    def __iter__(self):
        return zip(*blobs(), strict=True)


class SeveralLoaders(Classifier):
    def training_step(self, batch):
        return self._step(batch["a"], 0)[0] + self._step(batch["b"], 0)[0]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("loss", self._step(batch, batch_idx)[0])


@pytest.mark.parametrize("mode", [None, "min_size"])
def test_several_loaders(mode):
    def data():
        train = {"a": loader(), "b": loader(24, 2)}
        return CombinedLoader(train, mode) if mode else train, [loader(44, 1), loader(16, 3)]

    run, theirs = both(SeveralLoaders, data)
    expected = theirs.trainer.callback_metrics["loss/dataloader_idx_1"]
    assert run.registry["scores.validation.loss_dataloader_idx_1"] == pytest.approx(float(expected), 1e-4)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_stream_without_a_length(accumulate):
    data = lambda: [DataLoader(Rows(), 10), DataLoader(Rows(), 10)]  # noqa: E731
    both(lambda: WithSteps(), data, accumulate_grad_batches=accumulate)


class WithSteps(Classifier):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        by_step = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}
        return [optimizer], [by_step, lr_scheduler.ExponentialLR(optimizer, 0.9)]


def test_batches_keep_their_types():
    class Typed(Classifier):
        def training_step(self, batch):
            assert (batch[0].dtype, type(batch[1]).__name__) == (torch.float64, "ndarray")
            return F.cross_entropy(self(batch[0].float()), torch.from_numpy(batch[1]))

    def collate(rows):
        x, y = torch.utils.data.default_collate(rows)
        return x.double(), y.numpy()

    both(Typed, lambda: [loader(collate_fn=collate)], engine=None)


def test_a_module_of_the_older_package():
    class Older(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = mlp()

        def training_step(self, batch):
            self.log("fit", loss := F.cross_entropy(self.network(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return loader()

    under_lightning(theirs := Older(), package=pytorch_lightning, max_epochs=2)
    ours = Older()
    assert Trainer.from_lightning(ours).fit(epochs=2)["run.engine"] == "native"
    assert_close(ours, theirs)


def test_our_hooks_follow_logged_values():
    run = Trainer.from_lightning(Classifier(), loader(), loader(44, 1), callbacks=[seen := Metrics()])
    run.add_hook(hooks.Stop(), when="train.highest < 0.6 and scores.validation.val_accuracy > 0.5")
    run.add_hook(hooks.EMA(0.5), "ema")
    run.add_validation("average", data="validation", network="shared.ema.network")
    summary = run.fit(epochs=50)
    assert seen.rows[-1]["highest"] < 0.6 <= seen.rows[-2]["highest"]
    assert seen.rows[-1]["val_loss"] == summary["scores.validation.val_loss"] != summary["scores.average.val_loss"]


@pytest.mark.parametrize("key", ["train.hihgest", "scores.validation.val_los"])
def test_a_hook_that_reads_what_is_never_logged_is_refused(key):
    run = Trainer.from_lightning(Classifier(), loader(), loader(44, 1))
    run.add_hook(hooks.EarlyStop(key, mode="min"))
    with refused(key, "has not logged", "did you mean"):
        run.fit(epochs=3)


def overriding(**methods):
    return type("Mine", (Classifier,), methods)()


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (mlp, {}, "instance of a LightningModule"),
        (lambda: overriding(training_epoch_end=print), {}, "Mine.training_epoch_end would not be called"),
        (lambda: overriding(training_step=lambda self, dataloader_iter: 0), {}, "dataloader_iter"),
        (lambda: overriding(configure_optimizers=lambda self: None), {}, "returned None"),
        (lambda: overriding(on_train_batch_start=lambda *_: -1), {}, "returned -1"),
        (lambda: overriding(on_train_start=lambda self: self.trainer.fit_loop), {}, "self.trainer.fit_loop is not"),
        (lambda: overriding(on_train_start=lambda s: setattr(s.trainer, "min_epochs", 3)), {}, "trainer.min_epochs"),
        (lambda: overriding(setup=lambda self, stage: self.trainer.max_epochs), {}, "give from_lightning the same"),
        (Classifier, {"devices": 4}, "devices is not supported for a Lightning module; give device"),
        (Classifier, {"reload_dataloaders_every_n_epochs": 1}, "reload_dataloaders_every_n_epochs is not supported"),
        (Classifier, {"callbacks": [lightning.pytorch.callbacks.Timer()]}, "callback Timer is not supported"),
        (Classifier, {"callbacks": [print]}, "instance of a Callback"),
        (GAN, {"gradient_clip_val": 1.0}, "manual optimization is not supported together with clipping"),
        (GAN, {"max_steps": 5}, "give steps"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_what_would_not_be_honoured_is_refused_by_name(make, options, words):
    with refused(words):
        Trainer.from_lightning(make(), loader(), **options).fit(epochs=2)


def test_scorers_are_refused():
    with refused("scored by its own validation_step"):
        Trainer.from_lightning(Classifier(), loader(), loader()).add_scorer(scorers.Accuracy())
