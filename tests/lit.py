"""Lightning modules for tests, and a way to train one both under Lightning and here."""

import logging
import warnings
from contextlib import contextmanager

import lightning
import torch
import torchmetrics
from support import blobs, mlp
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from trainer import Trainer

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def loader(rows=50, seed=0, batch_size=8, **options):
    return DataLoader(TensorDataset(*blobs(rows, seed)), batch_size, **options)


class Classifier(lightning.LightningModule):
    def __init__(self, lr=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.network = mlp()

    def forward(self, x):
        return self.network(x)

    def _step(self, batch, batch_idx):
        logits = self(batch[0])
        return F.cross_entropy(logits, batch[1]), logits

    def training_step(self, batch, batch_idx):
        loss, logits = self._step(batch, batch_idx)
        self.log("train_loss", loss, on_epoch=True)
        self.log_dict({"train/top": logits.max(), "rows": float(len(logits))})
        self.log("highest", loss, on_step=False, on_epoch=True, reduce_fx="max")
        return loss

    def validation_step(self, batch, batch_idx):
        loss, logits = self._step(batch, batch_idx)
        self.log("val_loss", loss)
        self.log("val/accuracy", (logits.argmax(1) == batch[1]).float().mean())
        self.log("count", float(len(logits)), reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.5)


def schedules(module, optimizer):
    total = module.trainer.estimated_stepping_batches
    plateau = lambda: lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)  # noqa: E731
    return {
        "list": lambda: [optimizer],
        "two lists": lambda: ([optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]),
        "dict": lambda: {"optimizer": optimizer, "lr_scheduler": lr_scheduler.LambdaLR(optimizer, lambda n: 1 + n)},
        "dicts": lambda: [{"optimizer": optimizer, "lr_scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9)}],
        "epochs": lambda: ([optimizer], [lr_scheduler.CosineAnnealingLR(optimizer, module.trainer.max_epochs)]),
        "plateau": lambda: {"optimizer": optimizer, "lr_scheduler": plateau(), "monitor": "val_loss"},
        "plateau by step": lambda: (
            [optimizer],
            [{"scheduler": plateau(), "monitor": "train_loss", "interval": "step", "frequency": 4}],
        ),
        "one cycle": lambda: (
            [optimizer],
            [{"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=total), "interval": "step"}],
        ),
        "warm-up": lambda: (
            [optimizer],
            [
                {
                    "scheduler": lr_scheduler.LinearLR(optimizer, 1 / total, 1, total),
                    "interval": "step",
                    "frequency": 2,
                },
                lr_scheduler.ExponentialLR(optimizer, 0.9),
            ],
        ),
    }


class Scheduled(Classifier):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def configure_optimizers(self):
        return schedules(self, torch.optim.SGD(self.parameters(), 0.05, momentum=0.5))[self.form]()


class WithMetrics(Classifier):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.mean = torchmetrics.MeanMetric()
        self.scores = torchmetrics.MetricCollection(
            [kind("multiclass", num_classes=3, average="macro") for kind in (torchmetrics.F1Score, torchmetrics.Recall)]
        )
        self.outputs = []

    def training_step(self, batch, batch_idx):
        loss, logits = self._step(batch, batch_idx)
        self.accuracy(logits, batch[1])
        self.mean.update(loss)
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.log("loss", loss.item())
        return {"loss": loss, "logits": logits}

    def on_train_epoch_end(self):
        self.log("mean", self.mean.compute())
        self.mean.reset()

    def validation_step(self, batch, batch_idx):
        self.scores.update(logits := self(batch[0]), batch[1])
        self.log_dict(self.scores)
        self.outputs.append(logits.std())

    def on_validation_epoch_end(self):
        self.log("spread", torch.stack(self.outputs).mean())
        self.outputs.clear()


class WarmUp(Scheduled):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        if self.trainer.global_step < 5:
            optimizer.param_groups[0]["lr"] = 0.01 * (self.trainer.global_step + 1)
        optimizer.step(closure=optimizer_closure)

    def backward(self, loss):
        (2 * loss).backward()


class Clipping(Classifier):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, gradient_clip_val, "value")

    def on_after_backward(self):
        self.network[0].bias.grad.mul_(3)

    def on_before_optimizer_step(self, optimizer):
        self.log("grad_norm", self.network[0].weight.grad.norm(), on_epoch=True)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (2 if self.trainer.training else 1), batch[1]


class GAN(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        torch.manual_seed(0)
        self.generator = mlp(nn.Tanh(), nn.Linear(9, 9), width=3, outputs=6)
        self.critic = mlp(nn.Tanh(), nn.Linear(9, 9), seed=1, outputs=1)

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(batch[0][:, :3].sin())
        self.toggle_optimizer(for_generator)
        self.manual_backward(loss := F.softplus(-self.critic(fake)).mean())
        if batch_idx % 3 == 2:
            self.clip_gradients(for_generator, 0.1, "norm")
            for_generator.step()
            for_generator.zero_grad()
        self.untoggle_optimizer(for_generator)
        for_critic.zero_grad()
        self.manual_backward(F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(batch[0])).mean())
        for_critic.step()
        self.log("generator", loss, on_epoch=True)
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.5) for each in (self.generator, self.critic)]
        return optimizers, [lr_scheduler.StepLR(optimizers[1], 1, 0.5)]


class Metrics(lightning.Callback):
    """Keeps `callback_metrics` and the rates as each epoch begins, and at the end."""

    def __init__(self):
        self.rows = []

    def on_train_epoch_start(self, trainer, module):
        rates = {f"rate {n}": each.param_groups[0]["lr"] for n, each in enumerate(trainer.optimizers)}
        values = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.rows.append(values | rates | {"step": trainer.global_step, "epoch": trainer.current_epoch})

    on_train_end = on_train_epoch_start


@contextmanager
def quiet_lightning():
    """Lightning's advice is not ours to take."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric")]
    for each in loggers:
        each.setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        yield


def under_lightning(module, *loaders, package=lightning, **options):
    data = {"datamodule": options.pop("datamodule", None)}
    with quiet_lightning():
        saves = any("Checkpoint" in type(each).__name__ for each in options.get("callbacks", ()))
        trainer = package.Trainer(**QUIET | {"logger": False, "enable_checkpointing": saves} | options)
        trainer.fit(module, *loaders, **data)
    return trainer


def assert_close(ours, theirs, tolerance=2e-5):
    ours, theirs = (each.state_dict() if isinstance(each, torch.nn.Module) else each for each in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def both(make, data=lambda: (loader(), loader(44, 1)), callbacks=list, engine="native", ours=(), **options):
    """Asserts that both give the same weights and logged values, and returns our run and Lightning's module."""
    options = {"max_epochs": 3} | options
    theirs, expected, found = make(), Metrics(), Metrics()
    under_lightning(theirs, *data(), callbacks=[*callbacks(), expected], **options)
    module = make()
    run = Trainer.from_lightning(module, *data(), callbacks=[*callbacks(), found], **options, **dict(ours))
    run.fit()
    assert_close(module, theirs)
    assert_close(found.rows, expected.rows)
    assert engine in (None, run.registry["run.engine"]), run._session.engine_choice.reason
    return run, theirs
