"""Lists torch's optimizers and losses, so that one which a new torch adds is held against a hand loop too."""

import inspect

import pytest
import torch
from support import assert_near, assert_same, blobs, in_type, mlp
from torch import nn

from trainer import BatchLoss, Trainer

X, Y = blobs(24)
SIGNS, SHARES = X[:, :3].sign(), X[:, :3].softmax(1)
EPOCHS = 3


def subclasses_in(module, base):
    found = inspect.getmembers(module, lambda each: isinstance(each, type) and issubclass(each, base))
    return {name: kind for name, kind in found if kind is not base and not name.startswith("_")}


OPTIMIZERS = subclasses_in(torch.optim, torch.optim.Optimizer)
LOSSES = subclasses_in(nn, nn.modules.loss._Loss)
del LOSSES["NLLLoss2d"]  # a deprecated name of NLLLoss


def by_hand(network, optimizer, loss_of, inputs, targets):
    for _ in range(EPOCHS):
        for batch in zip(inputs.split(8), targets.split(8), strict=True):

            def closure(batch=batch):
                optimizer.zero_grad()
                (loss := loss_of(network, batch)).backward()
                return loss

            optimizer.step(closure)
    return network


def assert_like_a_hand_loop(make, loss_of, loss, inputs, targets, engine):
    """`make(dtype)` gives a network and its optimizer. Torch's engine gives the same bits, and the others are near."""
    network, optimizer = make(torch.float32)
    run = Trainer(network, optimizer, loss, {"train": (inputs, targets)}, batch_size=8, shuffle=False, engine=engine)
    run.fit(epochs=EPOCHS)

    def reference(dtype):
        return by_hand(*make(dtype), lambda n, batch: loss_of(dtype, n, batch), *in_type(dtype, (inputs, targets)))

    if engine == "torch":
        assert_same(network, reference(torch.float32))
    else:
        assert_near(network, reference)


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_steps_as_in_a_hand_loop(name, engine):
    is_sparse = name == "SparseAdam"

    def make(dtype):
        torch.manual_seed(0)
        matrices = nn.Sequential(nn.Linear(6, 9, bias=False), nn.Tanh(), nn.Linear(9, 3, bias=False))
        network = (nn.Embedding(3, 3, sparse=True) if is_sparse else matrices).to(dtype)
        return network, OPTIMIZERS[name](network.parameters(), **({"max_iter": 2} if name == "LBFGS" else {}))

    def loss_of(_, network, batch):
        return nn.functional.cross_entropy(network(batch[0]), batch[1])

    assert_like_a_hand_loop(make, loss_of, nn.CrossEntropyLoss(), Y.flip(0) if is_sparse else X, Y, engine)


# For a loss of outputs and targets: the network's last layer, and the targets. Any other is tried as a regression's.
PLAIN = {
    "BCELoss": (nn.Sigmoid(), SHARES),
    "BCEWithLogitsLoss": (nn.Identity(), SHARES),
    "CrossEntropyLoss": (nn.Identity(), Y),
    "HingeEmbeddingLoss": (nn.Identity(), SIGNS),
    "KLDivLoss": (nn.LogSoftmax(1), SHARES),
    "MultiLabelMarginLoss": (nn.Identity(), torch.stack([Y, Y * 0 - 1, Y], 1)),
    "MultiLabelSoftMarginLoss": (nn.Identity(), (SIGNS + 1) / 2),
    "MultiMarginLoss": (nn.Identity(), Y),
    "NLLLoss": (nn.LogSoftmax(1), Y),
    "PoissonNLLLoss": (nn.Identity(), X[:, :3].abs().round()),
    "SoftMarginLoss": (nn.Identity(), SIGNS),
}
# The others take further arguments, so they are called from a `BatchLoss`, with what these make of outputs and targets.
CALLED = {
    "CTCLoss": lambda o, t: (o[:, None].log_softmax(2), torch.tensor([[1, 2]]), [len(o)], [2]),
    "CosineEmbeddingLoss": lambda o, t: (o, t, t[:, 0].sign()),
    "GaussianNLLLoss": lambda o, t: (o, t, o.flip(1).exp()),
    "LinearCrossEntropyLoss": lambda o, t: (o, t.argmax(1)),
    "MarginRankingLoss": lambda o, t: (o[:, 0], o[:, 1], t[:, 0].sign()),
    "TripletMarginLoss": lambda o, t: (o, t, t.flip(1)),
    "TripletMarginWithDistanceLoss": lambda o, t: (o, t, t.flip(1)),
}
ARGUMENTS = {"KLDivLoss": {"reduction": "batchmean"}, "LinearCrossEntropyLoss": {"in_features": 3, "num_classes": 3}}


@pytest.mark.parametrize("engine", ["torch", "auto"])
@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_trains_as_in_a_hand_loop(name, engine):
    last, targets = PLAIN.get(name, (nn.Identity(), X[:, :3] * 2))
    loss, arguments = LOSSES[name](**ARGUMENTS.get(name, {})), CALLED.get(name, lambda *both: both)

    def make(dtype):
        network = nn.Sequential(*mlp(), last).to(dtype)
        return network, torch.optim.SGD(network.parameters(), 0.1)

    def loss_of(dtype, network, batch):
        return in_type(dtype, loss)(*arguments(network(batch[0]), batch[1]))

    given = BatchLoss(lambda network, batch: loss_of(torch.float32, network, batch)) if name in CALLED else loss
    assert_like_a_hand_loop(make, loss_of, given, X, targets, engine)


def test_the_lists_are_not_empty():
    assert {"Adam", "LBFGS", "Rprop"} < OPTIMIZERS.keys() and {"L1Loss", "CTCLoss"} < LOSSES.keys()
