import copy
import functools
import math

import pytest
import torch
import torchmetrics
from sklearn import metrics
from support import blobs, mlp, refused, small_run, watch
from torch import nn

from trainer import scorers
from trainer.preprocessors import Standardise
from trainer.scorers import Accuracy, BinaryAccuracy, Scorer

RANDOM = torch.Generator().manual_seed(0)
LABELS = torch.randint(4, (101,), generator=RANDOM)
SHARES = (torch.randn(101, 4, generator=RANDOM) + nn.functional.one_hot(LABELS)).double().softmax(1)
TIED = (torch.rand(101, 1, generator=RANDOM) * 0.7 + 0.3 * (LABELS[:, None] > 1)).round(decimals=1)
NUMBERS = 1e6 + torch.randn(101, 2, generator=RANDOM).double()
NOISY = NUMBERS + torch.randn(101, 2, generator=RANDOM) / 2
CHOSEN, IS_HIGH = SHARES.argmax(1), (LABELS > 1).long()

CASES = [
    (Accuracy(), SHARES, LABELS, metrics.accuracy_score(LABELS, CHOSEN)),
    (Accuracy(), SHARES, nn.functional.one_hot(LABELS), metrics.accuracy_score(LABELS, CHOSEN)),
    (Accuracy(top=2), SHARES, LABELS, {"top2": metrics.top_k_accuracy_score(LABELS, SHARES, k=2)}),
    (scorers.ConfusionMatrix(), SHARES, LABELS, metrics.confusion_matrix(LABELS, CHOSEN).tolist()),
    (scorers.RocAuc(), SHARES, LABELS, metrics.roc_auc_score(LABELS, SHARES, multi_class="ovr")),
    (scorers.RocAuc(), TIED, IS_HIGH, metrics.roc_auc_score(IS_HIGH, TIED)),
    (scorers.MAE(), NOISY, NUMBERS, metrics.mean_absolute_error(NUMBERS, NOISY)),
    (scorers.RMSE(), NOISY, NUMBERS, metrics.root_mean_squared_error(NUMBERS, NOISY)),
    (scorers.R2(), NOISY, NUMBERS, metrics.r2_score(NUMBERS, NOISY)),
    (scorers.R2(), NOISY[:, :1], NUMBERS[:, 0], metrics.r2_score(NUMBERS[:, 0], NOISY[:, 0])),
]
for ours, theirs in (
    (scorers.Precision, metrics.precision_score),
    (scorers.Recall, metrics.recall_score),
    (scorers.F1, metrics.f1_score),
):
    CASES.append((ours(), TIED, IS_HIGH, theirs(IS_HIGH, TIED > 0.5)))
    padded = nn.functional.pad(SHARES, (0, 1))  # a class that never occurs
    CASES += [(ours(a), padded, LABELS, theirs(LABELS, CHOSEN, average=a)) for a in ("macro", "micro", "weighted")]


@pytest.mark.parametrize(("scorer", "predictions", "targets", "expected"), CASES)
@pytest.mark.parametrize("size", [1, 7, 101])
def test_scores_are_scikit_learns_whatever_the_batches_and_workers(scorer, predictions, targets, expected, size):
    workers = [copy.deepcopy(scorer) for _ in range(3)]
    for i, batch in enumerate(zip(predictions.split(size), targets.split(size), strict=True)):
        workers[(i + 1) % 3].update(*batch)
    for other in workers[1:]:
        workers[0].merge(other)
    assert workers[0].compute() == (expected if isinstance(expected, list) else pytest.approx(expected, rel=1e-9))


def scored(scorer, predictions, targets):
    scorer.update(torch.as_tensor(predictions), torch.as_tensor(targets))
    return scorer.compute()


def test_time_steps_are_flattened_and_padding_is_left_out():
    steps, labels = SHARES[:100].view(20, 5, 4), LABELS[:100].view(20, 5).clone()
    labels[:, 4] = -100
    expected = (steps.argmax(2) == labels)[:, :4].double().mean()
    channels_first = Accuracy()
    channels_first.class_axis = 1
    assert scored(Accuracy(), steps, labels) == scored(channels_first, steps.transpose(1, 2), labels) == expected


def test_ties_and_nan_earn_nothing():
    assert scored(Accuracy(), torch.zeros(4, 4), [0, 1, 2, 3]) == 0.25
    assert scored(Accuracy(top=(1, 2)), torch.full((2, 2), math.nan), [0, 1]) == {"": 0, "top2": 0}


def test_binary_accuracy_counts_the_middle_as_wrong():
    predictions, targets = [[0.1], [0.3], [0.5], [0.5], [0.7], [0.9]], [0, 0, 0, 1, 1, 1]
    assert scored(BinaryAccuracy(), predictions, targets) == 4 / 6
    assert scored(BinaryAccuracy(lower=0.2, upper=0.8), predictions, targets) == 2 / 6
    with refused("not 4"):
        scored(BinaryAccuracy(), SHARES, LABELS)


def test_binary_accuracy_refuses_logits_from_a_loss_with_no_link():
    def fit(**options):
        x, y = blobs(classes=2)
        data = dict.fromkeys(("train", "validation"), (9 * x, y[:, None].float()))
        run = small_run(
            mlp(outputs=1), loss=lambda o, t: nn.functional.binary_cross_entropy_with_logits(o, t), data=data, **options
        )
        run.add_scorer(BinaryAccuracy())
        return run.fit(epochs=20)

    assert fit(link="sigmoid")["scores.validation.binary_accuracy"] > 0.9
    with refused("0..1", "link"):
        fit()


class Largest(Scorer):
    def reset(self):
        self.value = -math.inf

    def update(self, predictions, targets):
        self.value = max(self.value, float(predictions.max()))

    def compute(self):
        return self.value


def test_scorers_share_one_pass_on_any_set_at_any_interval():
    data = {"train": blobs(), "validation": blobs(9, 1), "test": blobs(8, 2)}
    run, raw, passes = small_run(data=data), Largest(), []
    raw.raw = True
    run.add_scorer(Accuracy(top=(1, 2)), on=["validation", "test"], every="2 epochs")
    run.add_scorer(Largest(), every="4 steps")
    run.add_scorer(raw, name="logit", every="stop")
    run.registry.subscribe(lambda path: path == "scores.validation.loss" and passes.append(run.registry["run.step"]))
    tested = watch(run, when="scores.test.accuracy_top2 > 0")
    summary = run.fit(epochs=4)
    assert (passes, tested) == ([4, 8, 10, 12, 16, 20, 20], [10, 20])
    with torch.no_grad():
        outputs = run.registry["network.self"](data["validation"][0])
    expected = [outputs.max(), outputs.softmax(1).max(), nn.functional.cross_entropy(outputs, data["validation"][1])]
    assert [summary[f"scores.validation.{key}"] for key in ("logit", "largest", "loss")] == pytest.approx(
        list(map(float, expected))
    )
    with refused("did you mean test"):
        run.add_scorer(Accuracy(), on="tset")


def test_any_torchmetrics_metric_attaches():
    run = small_run()
    run.add_scorer(torchmetrics.classification.MulticlassCohenKappa(3), name="kappa")
    x, y = blobs(21, 1)
    assert run.validate()["scores.validation.kappa"] == pytest.approx(
        metrics.cohen_kappa_score(y, mlp()(x).argmax(1)), abs=1e-6
    )
    assert run.registry["run.step"] == 0


def test_standardised_targets_are_scored_in_their_own_units():
    x = blobs()[0]
    data = dict.fromkeys(("train", "validation"), (x, 500 + 100 * x[:, 0]))
    make = functools.partial(small_run, loss=nn.MSELoss(), data=data, preprocess=[Standardise(on="targets")])
    (run := make(mlp(outputs=1))).add_scorer(scorers.RMSE())
    summary = run.fit(epochs=5)
    deviation = float(data["train"][1].std(correction=0))
    assert summary["scores.validation.rmse"] == pytest.approx(
        deviation * summary["scores.validation.loss"] ** 0.5, rel=1e-4
    )


def test_one_output_never_broadcasts_in_a_users_scorer():
    class Gap(Largest):
        def update(self, predictions, targets):
            self.value = float((predictions - targets).abs().mean())

    x = blobs(10)[0]
    data = dict.fromkeys(("train", "validation"), (x, x[:, 0]))
    run = small_run(mlp(outputs=1), loss=lambda outputs, y: (outputs[:, 0] - y).square().mean(), data=data)
    run.add_scorer(Gap()), run.add_scorer(scorers.MAE())
    summary = run.fit(epochs=1)
    assert summary["scores.validation.gap"] == pytest.approx(summary["scores.validation.mae"])


def test_pictures_are_scored_over_all_their_values():
    targets = torch.rand(6, 2, 4, 5, generator=torch.Generator().manual_seed(0)) + torch.arange(5)
    predictions = targets * 0.9
    for kind, peer in ((scorers.RMSE, metrics.root_mean_squared_error), (scorers.R2, metrics.r2_score)):
        (scorer := kind()).update(predictions, targets)
        assert scorer.compute() == pytest.approx(peer(targets.flatten(), predictions.flatten()), rel=1e-5)
