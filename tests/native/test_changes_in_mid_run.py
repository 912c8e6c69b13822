"""Code and data that change after the forward pass was recorded. Every engine must then do what a hand loop does."""

import functools

import numpy as np
import pytest
import torch
from forwards import Net, natively
from support import blobs, refused
from torch import nn
from torch.nn import functional

from trainer import Trainer
from trainer.ops import accelerate

X, Y = blobs(24)
ROWS = 8


def around(middle, **parts):
    """Two dense layers with `middle(network, hidden)` between them."""
    return Net(
        lambda m, x: m.last(m.middle(m, m.first(x))),
        first=nn.Linear(6, 5),
        last=nn.Linear(5, 3),
        **parts,
        middle=middle,
    )


def family():
    """New classes for each use, since the cases change them."""

    class Mixin:
        pass

    class Base(nn.Linear):
        gain = 1.0

        def forward(self, x):
            return self.squash(super().forward(x)) * self.gain

        def squash(self, hidden, slope=1.0, *, shift=0.0):
            return (hidden * slope + shift).tanh()

    class Middle(Mixin, Base):
        pass

    class Leaf(Middle):
        pass

    return Leaf(6, 3), {kind.__name__: kind for kind in (Mixin, Base, Middle, Leaf)}


def on_class(owner, name, value):
    def build(patch):
        network, classes = family()
        return network, lambda: setattr(classes[owner], name, value)

    return build


def on_squash(change):
    def build(patch):
        network, classes = family()
        return network, lambda: change(classes["Base"].squash)

    return build


def on_instance(name, value):
    def build(patch):
        network, _ = family()
        return network, lambda: setattr(network, name, value)

    return build


def an_override_is_deleted(patch):
    network, classes = family()
    classes["Leaf"].gain = 0.2
    return network, lambda: delattr(classes["Leaf"], "gain")


def another_class(patch):
    network, classes = family()
    return network, lambda: setattr(network, "__class__", type("Other", (classes["Leaf"],), {"gain": 0.2}))


def other_bases(patch):
    network, classes = family()
    other = type("Other", (classes["Middle"],), {"gain": 0.2})
    return network, lambda: setattr(classes["Leaf"], "__bases__", (other,))


def asked_of_a_class(middle):
    def build(patch):
        settings = type("Settings", (), {})()
        return around(middle, settings=settings), lambda: setattr(type(settings), "gain", 0.2)

    return build


def a_callable_object(patch):
    kind = type("Squash", (), {"__call__": lambda self, m, hidden: hidden.tanh()})
    return around(kind()), lambda: setattr(kind, "__call__", lambda self, m, hidden: hidden.sigmoid())


def in_torch(owner, name, value):
    def build(patch):
        network = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3), Net(lambda m, x: x.tanh()))
        return network, lambda: patch.setattr(owner, name, value, raising=False)

    return build


def a_patch_with_state(patch):
    slope = [1.0]
    patch.setattr(functional, "relu", lambda x, inplace: x.tanh() * slope[0])
    return nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3)), lambda: slope.insert(0, 0.2)


def from_buffer(middle, before=1.0, after=0.1):
    def build(patch):
        network = around(middle, limit=torch.tensor(before))
        return network, lambda: network.limit.numpy().fill(after)  # which leaves the tensor's version as it is

    return build


def sigmoid(self, hidden, slope=1.0, *, shift=0.0):
    return hidden.sigmoid()


CODE = {
    "an attribute of the class that has it": on_class("Base", "gain", 0.2),
    "an attribute of a subclass": on_class("Leaf", "gain", 0.2),
    "an attribute of a class between": on_class("Middle", "gain", 0.2),
    "an attribute of a mixin": on_class("Mixin", "gain", 0.2),
    "an attribute of the instance": on_instance("gain", 0.2),
    "a new property": on_class("Leaf", "gain", property(lambda self: 0.2)),
    "an override that is deleted": an_override_is_deleted,
    "a replaced method": on_class("Base", "squash", sigmoid),
    "an overridden method": on_class("Mixin", "squash", sigmoid),
    "a method on the instance": on_instance("squash", functools.partial(sigmoid, None)),
    "an overridden forward": on_class("Leaf", "forward", nn.Linear.forward),
    "another class": another_class,
    "other bases": other_bases,
    "getattr with a default": asked_of_a_class(lambda m, h: h * getattr(m.settings, "gain", 1.0)),
    "hasattr": asked_of_a_class(lambda m, h: h * (0.2 if hasattr(m.settings, "gain") else 1.0)),
    "a replaced __call__": a_callable_object,
    "replaced code": on_squash(lambda function: setattr(function, "__code__", sigmoid.__code__)),
    "replaced defaults": on_squash(lambda function: setattr(function, "__defaults__", (0.2,))),
    "replaced keyword defaults": on_squash(lambda function: setattr(function, "__kwdefaults__", {"shift": 1.0})),
    "an edited keyword default": on_squash(lambda function: function.__kwdefaults__.update(shift=1.0)),
    "the forward of torch's layer": in_torch(nn.ReLU, "forward", lambda self, x: x.sigmoid()),
    "a function that torch's layer calls": in_torch(functional, "relu", lambda x, inplace: x.sigmoid()),
    "a method of all tensors": in_torch(torch.Tensor, "tanh", lambda x: x.sigmoid()),
    "the state of a patch in torch": a_patch_with_state,
    "a buffer in a list": from_buffer(lambda m, h: h.minimum(torch.tensor([m.limit]))),
    "a buffer in nested tuples": from_buffer(lambda m, h: h.minimum(torch.as_tensor(data=((m.limit,),)))),
    "a buffer in new_tensor": from_buffer(lambda m, h: h.minimum(h.new_tensor([m.limit]))),
    "a buffer in the old constructor": from_buffer(lambda m, h: h.minimum(torch.Tensor([m.limit]))),
    "a buffer in a typed constructor": from_buffer(lambda m, h: h.minimum(torch.FloatTensor([m.limit]))),
    "a buffer's item": from_buffer(lambda m, h: h.clamp(max=m.limit.item())),
    "a buffer as a float": from_buffer(lambda m, h: h.clamp(max=float(m.limit))),
    "a buffer as a setting": from_buffer(lambda m, h: functional.leaky_relu(h, m.limit)),
    "a buffer as a fill": from_buffer(lambda m, h: h * torch.full((5,), m.limit)),
    "a buffer in a list of indices": from_buffer(lambda m, h: h[:, [m.limit, 1, 2, 3, 4]], 0, 3),
    "a buffer as a bound": from_buffer(lambda m, h: h + h[:, m.limit :].sum(1, keepdim=True), 0, 3),
}


def by_hand(network, change, data, loss=functional.cross_entropy, wrap=lambda network: network):
    """Two epochs with the change after the second step. Gives the weights, and the loss on all the rows."""
    optimizer, forward = torch.optim.SGD(network.parameters(), 0.1), wrap(network)
    for step in range(6):
        x, y = data()
        rows = slice(step % 3 * ROWS, (step % 3 + 1) * ROWS)
        optimizer.zero_grad()
        loss(forward(x[rows]), y[rows]).backward()
        optimizer.step()
        if step == 1:
            change()
    with torch.no_grad():
        return list(network.parameters()), float(loss(forward(data()[0]), data()[1]))


def by_trainer(network, change, data, loss, engine):
    sets = {"train": data, "validation": data}
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    run = Trainer(network, optimizer, loss, sets, batch_size=ROWS, shuffle=False, engine=engine)
    run.add_hook(lambda r: list(r["run.evaluate"](network, r["data.validation.self"])), "early", every="start")
    run.add_hook(lambda registry: change(), "change", every="2 steps", times=1)
    score = run.fit(epochs=2)["scores.validation.loss"]
    return list(network.parameters()), score


def trained(build, way):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        network, change = build(patch)
        if way in ("native", "hybrid", "auto"):
            return by_trainer(network, change, (X, Y), nn.CrossEntropyLoss(), way)
        wrap = {"one call at a time": natively, "accelerate": accelerate}.get(way, lambda network: network)
        return by_hand(network, (lambda: None) if way == "unchanged" else change, lambda: (X, Y), wrap=wrap)


@pytest.mark.parametrize("name", CODE)
def test_changed_code_is_followed(name):
    expected = trained(CODE[name], "by hand")
    assert abs(trained(CODE[name], "unchanged")[1] - expected[1]) > 1e-3
    for way in ("native", "hybrid", "one call at a time"):
        torch.testing.assert_close(trained(CODE[name], way), expected, rtol=1e-5, atol=1e-5)


# The dispatcher sees none of these happen.
UNSEEN = {
    "a new parameter": lambda m, h: h + nn.Parameter(h).tanh(),
    "a new frozen parameter": lambda m, h: h + nn.Parameter(h, requires_grad=False),
    "a weight made a parameter again": lambda m, h: h * nn.Parameter(m.first.bias),
    "a weight in a list": lambda m, h: h * torch.tensor([m.first.bias[0].detach()]),
    "a sample in a list": lambda m, h: h * torch.tensor([h.detach()[0, 0]]),
    "a sample in the old constructor": lambda m, h: h * torch.Tensor([h.detach()[0, 0]]),
    "a sample in a list of indices": lambda m, h: h[:, [h.detach()[0].argmax(), 1, 2, 3, 4]],
    "a sample in numpy": lambda m, h: h * float(np.tanh(h.detach().numpy()[0, 0])),
    "a sample in an array": lambda m, h: h * float(np.asarray(h.detach())[0, 0]),
    "a sample as text": lambda m, h: h * float(f"{h.detach()[0, 0]:.1f}"),
    "a sample as the places of cuts": lambda m, h: h.tensor_split(h.detach()[0].argmax()[None], 1)[1].sum() + h,
    "a buffer's list": lambda m, h: h * m.limit.tolist(),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_what_the_dispatcher_does_not_see_is_not_missed(name):
    build = from_buffer(UNSEEN[name])
    for way in ("auto", "accelerate"):
        torch.testing.assert_close(trained(build, way)[0], trained(build, "by hand")[0], rtol=1e-5, atol=1e-5)


def weighted_error(outputs, targets):
    errors = (outputs - targets[:, :3]).square().mean(1)
    return (errors * targets[:, 3]).sum() / targets[:, 3].sum()


def labels_of_type(dtype):
    labels = Y.numpy().astype(dtype)
    return (X, labels), lambda: labels[4:].fill(0), lambda: (X, torch.tensor(labels).long())


def strided_labels():
    labels = torch.stack([Y, Y], 1)[:, 0]
    return (X, labels), lambda: labels.data[4:].fill_(0), lambda: (X, labels)


def targets_in_bfloat16():
    targets = X[:, :3].bfloat16()
    return (X, targets), lambda: targets.data.neg_(), lambda: (X, targets.float()), functional.mse_loss


def strided_inputs():
    x = torch.cat([X, X], 1)[:, :6]
    return (x, Y), lambda: np.negative(x.numpy(), out=x.numpy()), lambda: (x, Y)


def inputs_in_numpy():
    x = X.numpy().copy()
    return (x, Y), lambda: np.negative(x, out=x), lambda: (torch.tensor(x), Y)


def inputs_given_other_memory():
    x = X.clone()
    return (x, Y), lambda: x.share_memory_().neg_(), lambda: (x, Y)


def whole_targets():
    counts = (X[:, :3] > 0).numpy().astype(np.int64)
    return (X, counts), lambda: counts.fill(2), lambda: (X, torch.tensor(counts).float()), functional.mse_loss


def whole_sample_weights():
    weights = np.ones(len(X), np.int64)

    def now():
        return X, torch.cat([X[:, :3], torch.tensor(weights)[:, None]], 1)

    return (X, (X[:, :3].clone(), weights)), lambda: weights[::2].fill(9), now, weighted_error


DATA = {
    **{f"labels of {kind}": functools.partial(labels_of_type, kind) for kind in ("int64", "int32", "uint8", "float32")},
    "strided labels": strided_labels,
    "strided inputs": strided_inputs,
    "inputs in numpy": inputs_in_numpy,
    "inputs that are given other memory": inputs_given_other_memory,
    "targets in bfloat16": targets_in_bfloat16,
    "whole numbers as targets": whole_targets,
    "whole numbers as sample weights": whole_sample_weights,
}


@pytest.mark.parametrize("name", DATA)
def test_data_that_is_changed_in_place_is_followed(name):
    torch.manual_seed(0)
    _, change, now, *loss = DATA[name]()
    expected = by_hand(nn.Linear(6, 3), change, now, *loss)
    for engine in ("native", "hybrid", "torch"):
        torch.manual_seed(0)
        data, change, *_ = DATA[name]()
        ours = by_trainer(nn.Linear(6, 3), change, data, nn.MSELoss() if loss else nn.CrossEntropyLoss(), engine)
        torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)


def test_labels_that_are_no_longer_whole_are_refused():
    labels = Y.numpy().astype(np.float32)
    with refused("not whole class numbers"):
        by_trainer(nn.Linear(6, 3), lambda: labels.fill(0.5), (X, labels), nn.CrossEntropyLoss(), "auto")
