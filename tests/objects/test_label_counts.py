"""A user's own cross-entropy over padded tokens, when several batches are combined."""

import functools

import pytest
import torch
from support import blobs, mlp, small_run, weights
from torch import nn
from torch.nn import functional

from trainer import BatchLoss, Trainer, scorers

generator = torch.Generator().manual_seed(0)
TOKENS = torch.randint(1, 7, (24, 10), generator=generator)
LABELS = TOKENS.roll(1, 1).where(torch.arange(10) <= torch.arange(24)[:, None] // 3, 0)  # later rows are longer
CLASSES = torch.arange(7.0) + 1


def flat(outputs, targets, **options):
    return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten(), ignore_index=0, **options)


class Module(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.NLLLoss(ignore_index=0)

    def forward(self, outputs, targets):
        return self.inner(outputs.log_softmax(2).transpose(1, 2), targets)


LOSSES = {
    "a function": flat,
    "class weights and smoothing": lambda outputs, targets: flat(outputs, targets, weight=CLASSES, label_smoothing=0.1),
    "a module": Module(),
    "a multiple": lambda outputs, targets: {"loss": 0.5 * flat(outputs, targets)},
    "a batch loss": BatchLoss(lambda network, batch: flat(network(batch[0]), batch[1])),
}


def trained(loss, **options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Embedding(7, 8), nn.Linear(8, 7))
    data = dict.fromkeys(("train", "validation"), (TOKENS, LABELS))
    run = small_run(network, lambda p: torch.optim.SGD(p, 0.5), loss, data, shuffle=False, **options)
    return run.fit(epochs=3)["scores.validation.loss"], weights(run), run.registry["run.engine"]


@pytest.mark.parametrize("engine", ["torch", "hybrid"])
@pytest.mark.parametrize("name", LOSSES)
def test_accumulated_and_validated_batches_give_the_result_of_one_large_batch(name, engine):
    score, found, used = trained(LOSSES[name], batch_size=8, accumulate=3, engine=engine)
    torch.testing.assert_close(
        (score, found), trained(LOSSES[name], batch_size=24, engine="torch")[:2], atol=1e-5, rtol=0
    )
    assert used == engine


def test_a_weight_that_the_loss_returns_is_used_as_it_is():
    def by_rows(outputs, targets):
        return {"loss": flat(outputs, targets), "weight": len(targets)}

    score, found, _ = trained(by_rows, batch_size=8)
    outputs = functional.linear(found["0.weight"][TOKENS], found["1.weight"], found["1.bias"])
    assert score == pytest.approx(sum(map(flat, outputs.split(8), LABELS.split(8))).item() / 3)


def test_counting_labels_leaves_a_compiled_step_in_one_graph(monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append({getattr(node.target, "__name__", "") for node in graph.graph.nodes})
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    torch.compiler.reset()
    loss = BatchLoss(lambda n, batch: functional.cross_entropy(n(batch[0]).mT, batch[1], CLASSES, None, 0))
    found = trained(loss, batch_size=8, accumulate=3, compile=True)[:2]
    assert graphs and all({"embedding", "linear", "cross_entropy"} <= calls for calls in graphs)
    torch.testing.assert_close(found, trained(loss, batch_size=24, engine="torch")[:2], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "loss",
    [
        lambda outputs, targets: functional.cross_entropy(outputs, targets, torch.tensor([1.0, 5.0, 0.2])),
        functools.partial(functional.cross_entropy, ignore_index=1),
        lambda outputs, targets: sum(functional.cross_entropy(k * outputs, targets, ignore_index=1) for k in (1, 2)),
    ],
    ids=["class weights", "an ignored class", "two cross-entropies"],
)
def test_so_do_batches_with_one_label_for_each_row(loss):
    found = []
    for options in ({"batch_size": 10, "accumulate": 5}, {"batch_size": 50}):
        run = small_run(optimizer=lambda p: torch.optim.SGD(p, 0.1), loss=loss, shuffle=False, **options)
        found.append((run.fit(epochs=3)["scores.validation.loss"], weights(run)))
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


def test_a_batch_loss_that_says_it_is_a_sum_is_added_up():
    def summed(network, batch, reduction):
        return functional.cross_entropy(network(batch[0]), batch[1], reduction=reduction)

    found = []
    for options in ({"batch_size": 10, "accumulate": 5}, {"batch_size": 50}):
        loss = BatchLoss(functools.partial(summed, reduction="sum"))
        run = small_run(optimizer=lambda p: torch.optim.SGD(p, 0.01), loss=loss, shuffle=False, **options)
        found.append((run.fit(epochs=3)["scores.validation.loss"], weights(run)))
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


@pytest.mark.parametrize("form", ["an attribute", "an item", "with its graph"])
def test_a_tensor_that_one_loss_leaves_for_the_next_is_that_of_the_same_batch(form):
    def trained(**options):
        torch.manual_seed(0)
        network = nn.ModuleDict({"critic": nn.Linear(2, 1), "maker": nn.Linear(2, 2)})
        kept = {} if form == "an item" else None

        def critic(network, batch):
            fakes = network["maker"](batch[0])
            (vars(network) if kept is None else kept)["fakes"] = fakes if form == "with its graph" else fakes.detach()
            return network["critic"](fakes.detach() * batch[1]).square().mean()

        def maker(network, batch):
            fakes = (vars(network) if kept is None else kept)["fakes"]
            return (network["critic"](fakes * batch[1]) + network["maker"](batch[1])).square().mean()

        optimizers = {name: torch.optim.SGD(network[name].parameters(), 0.1) for name in network}
        losses = {"critic": BatchLoss(critic), "maker": BatchLoss(maker)}
        Trainer(network, optimizers, losses, {"train": tuple(torch.randn(2, 12, 2))}, shuffle=False, **options).fit(3)
        return network.state_dict()

    torch.testing.assert_close(trained(batch_size=2, accumulate=3), trained(batch_size=6))


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_scorers_leave_out_the_label_that_a_cross_entropy_inside_the_loss_ignores(engine, reduction):
    x, y = blobs()

    def loss(outputs, targets):
        other = functional.cross_entropy(outputs[:2], targets[:2] * 0, ignore_index=2)
        return functional.cross_entropy(outputs, targets, ignore_index=1, reduction=reduction).mean() + other

    run = small_run(
        network := mlp(), loss=loss, link="softmax", data={"train": (x, y), "validation": (x, y)}, engine=engine
    )
    run.add_scorer(scorers.Accuracy())
    run.add_scorer(scorers.Perplexity())
    summary = run.fit(epochs=3)
    logits, labels = network(x)[y != 1], y[y != 1]
    assert summary["scores.validation.accuracy"] == pytest.approx((logits.argmax(1) == labels).float().mean().item())
    assert summary["scores.validation.perplexity"] == pytest.approx(
        functional.cross_entropy(logits, labels).exp().item()
    )
