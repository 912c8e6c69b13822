"""A loss that returns a mapping: its parts, its weight, and what scorers get."""

import functools
import math

import pytest
import torch
from support import assert_near, assert_resumes, assert_same, blobs, in_type, metrics, mlp, refused, small_run, watch
from torch import nn
from torch.nn import functional
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel

from trainer import BatchLoss, hooks, scorers

X, Y = blobs(24)
MASK = torch.rand(24, 3, generator=torch.Generator().manual_seed(0)) < torch.linspace(0, 1, 24)[:, None]
MASKED = torch.where(MASK, X[:, :3], math.nan)
sgd = functools.partial(torch.optim.SGD, lr=0.5)


def masked(outputs, targets):
    errors = (outputs - targets.nan_to_num())[targets == targets]
    return {"loss": errors.square().mean(), "weight": len(errors), "gap": errors.abs().mean()}


@pytest.mark.parametrize("loss", [masked, BatchLoss(lambda network, batch: masked(network(batch[0]), batch[1]))])
def test_a_weight_makes_accumulation_and_validation_exact(loss):
    def reference(dtype):
        network, (x, y) = in_type(dtype, mlp()), in_type(dtype, (X, MASKED))
        for _ in range(2):
            network.zero_grad()
            (last := masked(network(x), y))["loss"].backward()
            sgd(network.parameters()).step()
        now = masked(network(x), y)
        return network.state_dict(), last["loss"], last["gap"], now["loss"], now["gap"]

    data = dict.fromkeys(("train", "validation"), (X, MASKED))
    run = small_run(network := mlp(), sgd, loss, data, batch_size=2, accumulate=12, shuffle=False)
    assert not MASK[:2].any()  # so one micro-batch's mean is NaN
    run.fit(epochs=2)
    keys = ("train.loss", "train.gap", "scores.validation.loss", "scores.validation.gap")
    assert_near((network.state_dict(), *map(run.registry.get, keys)), reference)


def two_terms(outputs, targets, beta=0.5):
    fit, size = functional.cross_entropy(outputs, targets), outputs.square().mean()
    return {"loss": fit + beta * size, "fit": fit, "size": size}


def test_parts_are_known_before_step_1_logged_and_resumed():
    def make(out):
        run = small_run(loss=functools.partial(two_terms, beta=0.0), out=out)
        run.add_hook(hooks.RunningMean("train.size"))
        run.add_hook(lambda r: r.assign("loss.beta", r["loss.beta"] + 0.1), "anneal", when="train.fit > 0")
        return run

    assert_resumes(make, epochs=3)
    row = next(row for row in metrics("whole") if "train.loss" in row)
    assert row["train.loss"] == pytest.approx(row["train.fit"] + 0.4 * row["train.size"])
    (run := small_run(loss=two_terms)).add_hook(hooks.Log("train.sise"))
    with refused("did you mean train.size"):
        run.fit(epochs=1)
    assert run.registry["run.step"] == 0


def test_a_loss_modules_settings_can_be_annealed_on_either_engine(engine):
    def trained(dtype, engine="torch"):
        run = small_run(
            loss="cross_entropy", engine=engine, network=in_type(dtype, mlp()), data={"train": in_type(dtype, blobs())}
        )
        run.add_hook(lambda r: r.assign("loss.label_smoothing", 0.5), times=1)
        run.fit(epochs=2)
        return run

    assert_near(run := trained(torch.float32, engine), trained)
    assert run.registry["loss.self"].label_smoothing == 0.5 and run.registry["train.loss"] > 1


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda value: {"total": value}, "no key loss"),
        (lambda value: {"loss": value, "output": X}, "did you mean outputs"),
        (lambda value: {"loss": value, "weight": -1}, "from 0 up"),
        (lambda value: {"loss": value, "epoch_loss": 1}, "another name"),
    ],
)
def test_a_wrong_mapping_is_refused(result, message):
    with refused(message):
        small_run(loss=lambda outputs, _: result(outputs.mean())).fit(epochs=1)


def test_a_loss_that_takes_gradients_itself_is_validated():
    def penalised(network, batch):
        inputs = batch[0].requires_grad_()
        return torch.autograd.grad(network(inputs).sum(), inputs, create_graph=True)[0].square().mean()

    run = small_run(network := mlp(), loss=BatchLoss(penalised))
    assert run.fit(epochs=1)["scores.validation.loss"] == pytest.approx(penalised(network, blobs(21, 1)).item())


TOKENS = torch.randint(11, (12, 7), generator=torch.Generator().manual_seed(0))
KEPT = torch.arange(7) < torch.tensor([2, 7, 3, 2, 6, 7, 7, 2, 3, 5, 2, 4])[:, None]
TEXTS = {"input_ids": TOKENS, "attention_mask": KEPT.long(), "labels": TOKENS.masked_fill(~KEPT, -100)}


def tiny(kind):
    torch.manual_seed(0)
    if kind == "causal":
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        return GPT2LMHeadModel(
            GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5, **dropouts)
        )
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return BertForMaskedLM(
        BertConfig(vocab_size=11, **sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    )


@pytest.mark.parametrize(
    ("kind", "loss", "compiles"),
    [
        ("causal", BatchLoss(lambda network, batch: network(**batch).loss), False),
        pytest.param(
            "causal",
            BatchLoss(lambda network, batch: network(**batch).loss),
            True,
            # Dynamo causes this warning at a break in the model's graph, and hides it unless it is an error.
            marks=[pytest.mark.long, pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")],
        ),
        ("causal", BatchLoss(lambda network, batch: network(**batch)), False),
        ("causal", "cross_entropy", False),
        ("masked", BatchLoss(lambda network, batch: network(**batch).loss), False),
    ],
)
def test_a_hugging_face_model_is_weighed_and_scored_by_token(kind, loss, compiles, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))

    def reference(dtype):
        (network := tiny(kind).to(dtype))(**TEXTS).loss.backward()
        sgd(network.parameters()).step()
        return network

    data = dict.fromkeys(("train", "validation"), TEXTS)
    run = small_run(network := tiny(kind), sgd, loss, data, batch_size=5, accumulate=3, compile=compiles)
    run.add_scorer(scorers.Accuracy()), run.add_scorer(scorers.Perplexity())
    summary = run.fit(epochs=1)
    assert_near(network, reference)
    output, labels = network.eval()(**TEXTS), TEXTS["labels"]
    chosen, labels = (output.logits[:, :-1], labels[:, 1:]) if kind == "causal" else (output.logits, labels)
    accuracy = (chosen.argmax(-1) == labels)[labels != -100].float().mean()
    wanted = [each.item() for each in (output.loss, accuracy, output.loss.exp())]
    assert [summary[f"scores.validation.{key}"] for key in ("loss", "accuracy", "perplexity")] == pytest.approx(
        wanted, 1e-5
    )


def test_labels_that_are_shifted_already_are_not_shifted_again():
    run = small_run(
        network := tiny("causal"), sgd, "cross_entropy", {"train": (TOKENS[:, :-1], TOKENS[:, 1:])}, batch_size=12
    )
    wanted, seen = network(TOKENS, labels=TOKENS).loss.item(), watch(run, "train.loss")
    run.fit(epochs=1)
    assert seen == pytest.approx([wanted])


def test_a_name_is_the_built_in_loss(engine):
    runs = [small_run(loss=loss, engine=engine) for loss in ("cross_entropy", nn.CrossEntropyLoss())]
    assert [run.fit(epochs=1)["run.engine"] for run in runs] == [engine] * 2
    assert_same(*runs)
    with refused("did you mean cross_entropy"):
        small_run(loss="crossentrpy")
