"""Scores leave out what the loss ignores, and take multi-label targets as scikit-learn does."""

import functools
from pathlib import Path

import pytest
import torch
from sklearn import metrics as sk
from support import blobs, metrics, mlp, refused, small_run
from torch import nn
from torch.nn import functional
from torchmetrics.classification import MulticlassCohenKappa

from trainer import BatchLoss, hooks, load_model, scorers

X, Y = blobs(90)


def scores(network, loss, targets, **named):
    run = small_run(network, loss=loss, data={"train": (X, targets), "validation": (X, targets)}, engine="torch")
    for name, scorer in named.items():
        run.add_scorer(scorer, name=name)
    return {key.rpartition(".")[2]: value for key, value in run.validate().items() if not key.endswith("loss")}


@pytest.mark.parametrize("ignored", [0, 2, 255, -1, -100])
@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss, lambda **k: functools.partial(functional.cross_entropy, **k)])
def test_the_ignored_label_is_left_out(ignored, loss):
    y, network = Y.masked_fill(torch.arange(90) < 25, ignored), mlp()
    named = {"accuracy": scorers.Accuracy(), "f1": scorers.F1(), "matrix": scorers.ConfusionMatrix()}
    got = scores(network, loss(ignore_index=ignored), y, **named, kappa=MulticlassCohenKappa(3))
    pair = y[y != ignored], network(X).argmax(1)[y != ignored]
    assert got.pop("matrix") == sk.confusion_matrix(*pair, labels=range(3)).tolist()
    wanted = [sk.accuracy_score(*pair), sk.f1_score(*pair, average="macro"), sk.cohen_kappa_score(*pair)]
    assert list(got.values()) == pytest.approx(wanted, abs=1e-6)


def test_a_one_hot_row_of_zeros_is_left_out():
    y, network = functional.one_hot(Y).float() * (torch.arange(90) >= 25)[:, None], mlp()
    got = scores(network, nn.CrossEntropyLoss(), y, accuracy=scorers.Accuracy())["accuracy"]
    assert got == pytest.approx(sk.accuracy_score(Y[25:], network(X).argmax(1)[25:]))


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("average", [None, "macro", "micro", "weighted", "samples"])
def test_multi_label_scores_are_scikit_learns(width, average):
    y, network = (X[:, :width] > 0.3).float(), mlp(outputs=width)
    y[:10] = functional.one_hot(Y[:10] % 2, width).float()  # a first batch that looks one-hot
    named = {name: getattr(scorers, name)(average) for name in ("Precision", "Recall", "F1")}
    got = scores(network, nn.BCEWithLogitsLoss(), y, **named, accuracy=scorers.Accuracy(), area=scorers.RocAuc())
    shares = network(X).sigmoid().detach()
    wanted = sk.precision_recall_fscore_support(y, shares > 0.5, average=average or "macro", zero_division=0)[:3]
    assert list(got.values()) == pytest.approx(
        [*wanted, sk.accuracy_score(y, shares > 0.5), sk.roc_auc_score(y, shares)]
    )


def test_one_hot_targets_of_a_sigmoid_network_are_still_classes():
    got = scores(network := mlp(), nn.BCEWithLogitsLoss(), functional.one_hot(Y).float(), accuracy=scorers.Accuracy())
    assert got["accuracy"] == pytest.approx(sk.accuracy_score(Y, network(X).argmax(1)))


@pytest.mark.parametrize(
    ("scorer", "loss", "message"),
    [
        (scorers.ConfusionMatrix(), nn.BCEWithLogitsLoss(), "one label for each row"),
        (scorers.Accuracy(top=2), nn.BCEWithLogitsLoss(), "multi-label"),
        (scorers.F1(), nn.MultiLabelSoftMarginLoss(), 'link = "sigmoid"'),
    ],
)
def test_what_has_no_multi_label_meaning_is_refused(scorer, loss, message):
    with refused("scorer it", message):
        scores(mlp(), loss, (X[:, :3] > 0).float(), it=scorer)


def shrink(registry):
    registry["layers.2.weight"] = registry["layers.2.weight"] / 2


@pytest.mark.parametrize(
    ("run_name", "arrange"),
    [
        ("mean", lambda run: None),
        ("mean", lambda run: run.add_validation("mean", "validation", "shared.ema.network", background=True)),
        ("validation", lambda run: run.add_hook(shrink, priority=5)),
        ("validation", lambda run: run.registry.assign("hooks.best.every", "7 steps")),
    ],
)
@pytest.mark.parametrize("steps", [21, 23])
def test_the_best_checkpoint_holds_the_network_that_was_scored(run_name, arrange, steps):
    run = small_run(out="run")
    run.add_hook(hooks.EMA(0.9), "ema")
    run.add_validation("mean", "validation", "shared.ema.network")
    run.add_hook(hooks.Checkpoint(None), "best", when=f"new_min(scores.{run_name}.loss)")
    arrange(run)
    run.fit(steps=steps)
    scored, (x, y) = {row["run.step"]: row.get(f"scores.{run_name}.loss") for row in metrics("run")}, blobs(21, 1)
    files = list(Path("run").glob("*/best*"))
    assert files
    for path in files:
        loss = functional.cross_entropy(load_model(path).network(x), y)
        assert loss.item() == pytest.approx(scored[int(path.name[5:14])], rel=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
def test_roc_auc_of_logits_is_that_of_their_probabilities(classes):
    x, y = blobs(classes=classes)
    loss = BatchLoss(lambda n, b: (nn.functional.cross_entropy(logits := n(b[0]), b[1]), logits))
    run = small_run(network := mlp(outputs=classes), loss=loss, data={"train": (x, y), "validation": (x, y)})
    run.add_scorer(scorers.RocAuc())
    shares = network(x).softmax(1).detach()
    expected = sk.roc_auc_score(y, shares[:, 1] if classes == 2 else shares, multi_class="ovr")
    assert run.validate()["scores.validation.roc_auc"] == pytest.approx(expected)


class OnAccelerator(torch.Tensor):
    """Takes the scorers' path for an accelerator, where ignored rows get the weight 0 and are not dropped."""

    is_cpu = False


@pytest.mark.parametrize("kind", [torch.Tensor, OnAccelerator])
def test_perplexity_leaves_out_ignored_tokens_on_any_device(kind):
    logits = torch.randn(6, 4)
    logits[2, 0] = -torch.inf
    labels = torch.tensor([1, 3, -100, 2, -100, 0])
    scorer = scorers.Perplexity()
    scorer.update(logits, labels.as_subclass(kind))
    assert scorer.compute() == pytest.approx(float(functional.cross_entropy(logits, labels).exp()))


def test_perplexity_uses_sample_weights():
    logits = torch.randn(3, 5, 4)
    labels = torch.randint(4, (3, 5))
    repeats = torch.tensor([2, 0, 1])
    weighted = scorers.Perplexity()
    weighted.sample_weights = repeats.float()
    weighted.update(logits, labels)
    repeated = scorers.Perplexity()
    repeated.update(logits.repeat_interleave(repeats, 0), labels.repeat_interleave(repeats, 0))
    assert weighted.compute() == pytest.approx(repeated.compute())


@pytest.mark.parametrize("mark", [float("nan"), -100])
def test_a_label_that_is_not_known_counts_in_no_multi_label_score(mark):
    generator = torch.Generator().manual_seed(0)
    truth = torch.rand(80, 3, generator=generator) < 0.5
    shares = (truth + 2 * torch.rand(80, 3, generator=generator)).double() / 3
    is_known = torch.rand(80, 3, generator=generator) < 0.6
    columns = [(truth[known, c], shares[known, c]) for c, known in enumerate(is_known.T)]
    is_right = ((shares > 0.5) == truth) | ~is_known
    wanted = {
        scorers.RocAuc: sum(sk.roc_auc_score(*each) for each in columns) / 3,
        scorers.AveragePrecision: sum(sk.average_precision_score(*each) for each in columns) / 3,
        scorers.F1: sum(sk.f1_score(labels, values > 0.5) for labels, values in columns) / 3,
        scorers.LogLoss: sk.log_loss(truth[is_known], shares[is_known]),
        scorers.Accuracy: is_right.all(1)[is_known.any(1)].double().mean().item(),
    }
    for kind, value in wanted.items():
        (scorer := kind()).update(shares, truth.double().masked_fill(~is_known, mark))
        assert scorer.compute() == pytest.approx(value), kind
