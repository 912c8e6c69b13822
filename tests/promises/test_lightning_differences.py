"""Where the manual says that a Lightning module is treated otherwise than under Lightning."""

import pytest
import torch
from lit import Classifier, loader
from support import blobs, watch

from trainer import Model, Trainer


def test_an_accumulated_steps_logged_value_is_the_mean_over_its_batches():
    class Numbering(Classifier):
        def training_step(self, batch, batch_idx):
            self.log("place", float(batch_idx))
            return self._step(batch, batch_idx)[0]

    run = Trainer.from_lightning(Numbering(), loader(32), accumulate_grad_batches=2, engine="torch")
    seen = watch(run, "train.place", every="1 step")
    run.fit(epochs=1)
    assert seen == [0.5, 2.5]


def test_a_skipped_batch_counts_as_a_loss_of_0():
    class Skipping(Classifier):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else self._step(batch, batch_idx)[0]

    run = Trainer.from_lightning(Skipping(), loader(24), engine="torch")
    seen = watch(run, "train.loss", every="1 step")
    assert run.fit(epochs=1)["train.epoch_loss"] == pytest.approx(sum(seen) / 3)
    assert [each == 0 for each in seen] == [False, True, False]


def test_predict_runs_forward_and_not_predict_step():
    class Predicting(Classifier):
        def predict_step(self, batch):
            raise AssertionError

    (run := Trainer.from_lightning(module := Predicting(), loader(8), engine="torch")).fit(epochs=1)
    x, _ = blobs(5)
    torch.testing.assert_close(Model.of(run.registry).predict(x).values, module(x).detach())
