import copy
import functools

import pytest
import torch
from forwards import Net
from support import (
    assert_near,
    assert_same,
    blobs,
    mlp,
    on_each_instruction_set,
    refused,
    small_run,
    threads,
    watch,
    weights,
)
from torch import nn, optim

from trainer import Graph
from trainer.engines import fused_steps, native_engine
from trainer.networks.losses import BinaryCrossEntropy

partial = functools.partial
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.05),
    "momentum": partial(optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.01),
    "nesterov": partial(optim.SGD, lr=0.02, momentum=0.9, nesterov=True),
    "adam": partial(optim.Adam, weight_decay=0.01),
    "amsgrad": partial(optim.Adam, amsgrad=True, betas=(0.8, 0.9)),
    "adamw": partial(optim.AdamW, weight_decay=0.3),
    "adagrad": partial(optim.Adagrad, lr_decay=0.01, initial_accumulator_value=0.1, weight_decay=0.01),
    "adadelta": partial(optim.Adadelta, weight_decay=0.01),
    "rmsprop": partial(optim.RMSprop, lr=1e-3),
    "centered": partial(optim.RMSprop, lr=3e-4, centered=True, momentum=0.8, weight_decay=0.01),
}
X, LABELS = blobs(53)
SHARES = torch.randn(53, 3, generator=torch.Generator().manual_seed(1)).softmax(1)
WEIGHTS = torch.tensor([0.5, 2.0, 1.0])
LOSSES = {
    "cross_entropy": (nn.CrossEntropyLoss(), LABELS),
    "weighted": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), LABELS.where(torch.arange(53) % 9 > 0, -100)),
    "soft": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), SHARES),
    "binary": (nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), SHARES),
    "smoothed": (BinaryCrossEntropy(2.0, 0.2), (SHARES > 0.3).long()),
    "squared": (nn.MSELoss(), SHARES),
    "absolute": ("absolute_error", SHARES),
    "huber": (nn.HuberLoss(delta=0.3), SHARES),
    "smooth": (nn.SmoothL1Loss(beta=0.3), SHARES),
}
ACTIVATIONS = [nn.ReLU(), nn.LeakyReLU(0.2), nn.Sigmoid(), nn.Tanh(), nn.GELU()]


def on_both(network, prepare=lambda run: None, steps=100, look=lambda run, prepared: [], retries=0, **options):
    """Holds the native engine's weights, and what `look` gives, against the torch engine's.

    Torch has `retries` further runs, in which a random half of the first weights is one rounding larger.
    """

    def trained(dtype, engine="torch", is_retry=False):
        run = small_run(network, dtype=dtype, engine=engine, **options)
        for parameter in run.registry["network.self"].parameters() if is_retry else ():
            values = parameter.detach()
            values.copy_(values.where(torch.rand(values.shape) < 0.5, values.nextafter(2 * values)))
        prepared = prepare(run)
        run.fit(steps=steps)
        return [weights(run), *look(run, prepared)]

    theirs, others = functools.cache(trained), [trained(torch.float32, is_retry=True) for _ in range(retries)]

    def check():
        ours = trained(torch.float32, "native")
        assert len(ours) == len(theirs(torch.float32))
        for at, each in enumerate(ours):
            assert_near(each, lambda dtype, at=at: theirs(dtype)[at], [other[at] for other in others])
        return ours

    return on_each_instruction_set(check)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("batch_size", [1, 10])
def test_each_optimizer_agrees_with_torch(name, batch_size):
    network = mlp(nn.Tanh(), nn.Linear(131, 7, bias=False), nn.Tanh(), nn.Linear(7, 131), hidden=131)

    def state(run, _):
        states = run.registry["optimizer.self"].state_dict()["state"].values()
        return [[each[key] for each in states] for key in sorted(next(iter(states), ()))]

    options = {"optimizer": OPTIMIZERS[name], "data": {"train": (X, LABELS)}, "batch_size": batch_size}
    on_both(network, steps=10 * batch_size, look=state, retries=6, **options)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("steps", [40, pytest.param(100, marks=pytest.mark.long)])
def test_each_loss_and_activation_agrees_with_torch(name, activation, steps):
    loss, targets = LOSSES[name]
    data = {"train": (X, targets), "validation": (X, targets)}

    def scores(run, _):
        return [run.registry["train.epoch_loss"], run.registry["scores.validation.loss"]]

    on_both(mlp(activation), optimizer=OPTIMIZERS["momentum"], loss=loss, data=data, look=scores, steps=steps)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("name", LOSSES)
def test_a_sample_with_a_whole_weight_counts_as_so_many_copies(name, accumulate, engine):
    (loss, targets), counts = LOSSES[name], torch.arange(53) // 4 % 3
    counts[:18] = 0  # so that one micro-batch weighs nothing

    def trained(dtype, is_weighted=False):
        rows = (
            (X, (targets, counts.float()))
            if is_weighted
            else tuple(t.repeat_interleave(counts, 0) for t in (X, targets))
        )
        options = {"batch_size": 54 // accumulate, "accumulate": accumulate, "engine": engine, "shuffle": False}
        options = options if is_weighted else {"batch_size": 99, "engine": "torch"}
        run = small_run(None, OPTIMIZERS["sgd"], loss, {"train": rows, "validation": rows}, dtype, **options)
        run.fit(epochs=4)
        return [weights(run), run.registry["train.loss"], run.registry["scores.validation.loss"]]

    assert_near(trained(torch.float32, True), trained)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (torch.arange(53.0) - 1, "row 0 (counted from 0) has the weight -1"),
        (torch.zeros(53), "every sample"),
        (X, "one weight for each"),
    ],
)
def test_wrong_weights_are_refused(weights, message):
    with refused(message):
        small_run(data={"train": (X, (LABELS, weights))}).fit(steps=1)


@pytest.mark.parametrize(
    "loss", ["cross_entropy", nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1)], ids=["last", "second"]
)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_tokens_with_ignored_labels(loss, accumulate):
    labels = torch.randint(3, (53, 3)).where(torch.rand(53, 3) < 0.7, -100)
    network = nn.Sequential(nn.Embedding(9, 6), mlp())
    on_both(network, loss=loss, data={"train": (torch.randint(9, (53, 3)), labels)}, steps=12, accumulate=accumulate)


def test_a_check_that_fails_in_a_later_micro_batch_loses_no_gradient():
    def forward(m, codes):
        return m.rest(m.table[codes]) * (2 if (codes < 0).any() else 1)

    def trained(dtype, engine="torch"):
        torch.manual_seed(0)
        network = Net(forward, table=(9, 6), rest=mlp(nn.BatchNorm1d(9)))
        codes = torch.randint(9, (53,)).index_fill(0, torch.tensor(35), -1)  # torch counts it from the end
        options = {"engine": engine, "accumulate": 2, "shuffle": False}
        run = small_run(network, OPTIMIZERS["sgd"], None, {"train": (codes, LABELS)}, dtype, **options)
        run.fit(epochs=1)
        return weights(run)

    assert_near(trained(torch.float32, "native"), trained)


def test_a_change_between_the_batches_of_a_step_loses_no_gradient():
    def trained(dtype, engine="torch"):
        run, swaps = small_run(dtype=dtype, engine=engine, accumulate=2), [nn.Tanh(), nn.SiLU(), nn.ReLU()]
        run.add_hook(lambda r: r["network.self"].__setitem__(1, swaps.pop(0)), every="2 steps", phase="batch")
        run.fit(steps=3)
        return weights(run)

    assert_near(trained(torch.float32, "auto"), trained)


def test_changes_to_data_that_had_to_be_copied_are_followed():
    def trained(dtype, engine="torch"):
        x = torch.cat([X, X], 1).to(dtype)[:, :6]
        run = small_run(mlp().to(dtype), data={"train": (x, LABELS)}, engine=engine)
        run.add_hook(lambda _: x.mul_(1.5), every="2 steps")
        run.fit(steps=5)
        return weights(run)

    assert_near(trained(torch.float32, "native"), trained)


def test_graphs_nested_sequences_and_frozen_layers():
    layers = [{"type": "tanh"}, {"type": "flatten"}, {"type": "dense", "size": 6, "activation": "gelu"}]
    network = nn.Sequential(Graph(layers, (2, 3)), mlp(), nn.Identity())
    (trained,) = on_both(network, data={"train": (X.view(-1, 2, 3), LABELS)}, frozen=["layers.0", "layers.1.2.bias"])
    assert [name for name, tensor in trained.items() if tensor.equal(weights(network)[name])] == [
        "0.2.weight",
        "0.2.bias",
        "1.2.bias",
    ]


def wide_run(**options):
    torch.manual_seed(0)
    network = mlp(nn.ReLU(), nn.Dropout(0.3), nn.Linear(260, 260), nn.GELU(), width=150, hidden=260)
    return small_run(
        network,
        data={"train": blobs(200, width=150)},
        engine="native",
        schedule={"type": "cosine"},
        **{"batch_size": 37} | options,
    )


@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.1}, {"batch_size": 2}, {"accumulate": 2}])
def test_the_bits_depend_on_neither_cuts_nor_threads_nor_hooks(isa, options, monkeypatch):
    with threads(1):
        (plain := wide_run(**options)).fit(steps=14)
    for count, hook in [
        (2, {}),
        (5, {"every": "1 step"}),
        (3, {"every": "2 steps", "reads": ("grads.**", "activations.**")}),
        (2, {"every": "3 steps", "phase": "gradients"}),
        (1, {"every": "1 step", "phase": "batch"}),
    ]:
        run = wide_run(threads=count, **options)
        watch(run, **hook)
        run.fit(steps=14)
        assert_same(run, plain)
    monkeypatch.setattr(fused_steps, "CALL_SECONDS", 0.0)
    (run := wide_run(**options)).fit(steps=14)
    assert_same(run, plain)


def test_a_schedule_does_not_cut_a_call(monkeypatch):
    calls, train = [], native_engine.NativeEngine.run_fused
    monkeypatch.setattr(fused_steps, "CALL_SECONDS", 1e9)
    monkeypatch.setattr(
        native_engine.NativeEngine, "run_fused", lambda self, steps, at: calls.append(steps) or train(self, steps, at)
    )
    run = small_run(schedule={"type": "cosine", "warmup": "2 steps"})
    run.registry["hooks.progress.enabled"] = False
    watch(run, every="7 steps")
    run.fit(epochs=2)
    assert calls == [5, 4, 2, 3]  # The first step is recorded, and so is not a fused one.


@pytest.mark.parametrize("phase", ["gradients", "update"])
def test_hooks_see_the_same_values(phase):
    def prepare(run):
        seen, keys = [], ("batch.*", "grads.**", "activations.**", "train.*")

        def look(registry):
            seen.append({k: torch.as_tensor(v).clone() for key in keys for k, v in registry.select(key).items()})

        run.add_hook(look, every="3 steps", reads=keys, phase=phase)
        return seen, watch(run, "batch.outputs", every="4 steps")

    network = nn.Sequential(mlp(nn.ReLU(inplace=True)), nn.Identity())

    def by_key(_, prepared):
        seen, outputs = prepared
        assert {"activations.0.0", "activations.0.self", "grads.0.2.bias", "batch.targets"} < set(seen[0])
        return [*([each[key] for each in seen if key in each] for key in sorted(seen[0])), outputs]

    on_both(network, prepare, steps=12, look=by_key, batch_size=16, clip_norm=0.01)


def test_gradients_and_activations_are_kept_only_when_declared(engine):
    run, seen = small_run(engine=engine), []
    watch(run, every="2 steps", reads="grads.0.weight")
    run.add_hook(lambda registry: seen.append("grads.0.weight" in registry), every="1 step")
    run.fit(steps=4)
    assert seen == [False, True, False, True]


def replace_storage(registry):
    registry["layers.0.weight"].data = registry["layers.0.weight"].data * 0.5


def reload_optimizer(registry):
    registry["optimizer.self"].load_state_dict(copy.deepcopy(registry["optimizer.self"].state_dict()))


def drop_a_gradient(registry):
    registry["layers.0.weight"].grad = None


def double_the_batch(registry):
    for key in ("batch.inputs", "batch.targets"):
        registry[key] = torch.cat([registry[key], registry[key][:3]])


CHANGES = {
    "rate": (lambda r: r.assign("optimizer.lr", 0.02), "update"),
    "direct rate": (lambda r: r["optimizer.self"].param_groups[0].update(lr=0.02), "gradients"),
    "betas": (lambda r: r.assign("optimizer.betas", (0.5, 0.9)), "update"),
    "clip": (lambda r: r.assign("optimizer.clip_norm", 0.01), "gradients"),
    "weight": (lambda r: r.assign("layers.0.weight", 0.1), "update"),
    "dropout": (lambda r: r.assign("layers.2.p", 1.0), "batch"),
    "freeze": (lambda r: r.assign("layers.0.frozen", r["run.step"] < 8), "update"),
    "data": (lambda r: setattr(r["data.train.self"], "inputs", 2 * r["data.train.self"].inputs), "update"),
    "storage": (replace_storage, "update"),
    "state": (reload_optimizer, "update"),
    "cleared state": (lambda r: r["optimizer.self"].state.clear(), "update"),
    "activation": (lambda r: r["network.self"].__setitem__(1, nn.Sigmoid()), "update"),
    "gradient": (lambda r: r.assign("grads.0.weight", 0.5), "gradients"),
    "no gradient": (drop_a_gradient, "gradients"),
    "smoothing": (lambda r: setattr(r["loss.self"], "label_smoothing", 0.3), "update"),
    "forward hook": (lambda r: r["layers.0"].register_forward_hook(lambda _, __, y: 2 * y), "update"),
    "tensor hook": (lambda r: r["layers.0.bias"].register_hook(torch.neg), "batch"),
    "other layer": (lambda r: r["network.self"].__setitem__(1, nn.SiLU()), "update"),
    "unknown layer": (lambda r: r["network.self"].__setitem__(1, nn.Softshrink()), "update"),
    "maximize": (lambda r: r.assign("optimizer.maximize", True), "update"),
    "larger batch": (double_the_batch, "batch"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_hook_changes_holds_from_then_on(name):
    change, phase = CHANGES[name]

    def trained(dtype, wanted="torch", times=2):
        run = small_run(mlp(nn.Tanh(), nn.Dropout(0.0)), engine=wanted, dtype=dtype)
        run.add_hook(change, every="4 steps", phase=phase, times=times)
        assert run.fit(steps=14)["run.engine"] == wanted.replace("auto", "native")
        return weights(run)

    assert_near(trained(torch.float32, "auto"), trained)
    assert (name == "state") == trained(torch.float32)["0.weight"].equal(trained(torch.float32, times=0)["0.weight"])


def hooked(network):
    network[0].register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    return network


UNUSUAL = {
    "a layer that only torch has": {"network": mlp(nn.Softshrink(0.1))},
    "a module hook": {"network": hooked(mlp())},
    "maximize": {"optimizer": partial(optim.Adam, maximize=True)},
    "dampening": {"optimizer": partial(optim.SGD, momentum=0.9, dampening=0.1)},
    "NAdam": {"optimizer": optim.NAdam},
    "LBFGS": {"optimizer": partial(optim.LBFGS, lr=0.1, max_iter=2)},
    "a weight that no optimizer has": {"optimizer": lambda p: optim.SGD(list(p)[1:], 0.1)},
    "a summed loss": {"loss": nn.CrossEntropyLoss(reduction="sum")},
    "a loss that only torch has": {"loss": nn.MultiMarginLoss()},
    "a list of batches": {"data": {"train": list(zip(X.split(10), LABELS.split(10), strict=True))}},
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_what_has_no_kernel_costs_only_itself(name):
    options = {"network": mlp()} | UNUSUAL[name]
    on_both(options.pop("network"), steps=8, retries=2, **options)


def test_float64_is_replayed_with_torchs_own_bits():
    runs = [small_run(dtype=torch.float64, engine=engine) for engine in ("native", "torch")]
    for run in runs:
        run.fit(steps=7)
    assert_same(*runs)


def test_dropouts_rate_scaling_and_gradient(isa):
    network = mlp(nn.Sigmoid(), nn.Dropout(0.3), hidden=500)
    run, seen = small_run(network, data={"train": blobs(200)}, batch_size=100, engine="native"), []

    def look(registry):
        before, after = registry["activations.1"], registry["activations.2"]
        seen.append(kept := after != 0)
        torch.testing.assert_close(after, before * kept / 0.7)
        loss = nn.functional.cross_entropy(
            network[3](network[:2](registry["batch.inputs"]) * kept / 0.7), registry["batch.targets"]
        )
        torch.testing.assert_close(registry["grads.0.weight"], torch.autograd.grad(loss, network[0].weight)[0])

    run.add_hook(look, every="1 step", phase="gradients", reads="activations.*")
    run.fit(steps=4)
    masks = torch.stack(seen).float()
    assert masks.mean() == pytest.approx(0.7, abs=0.005)
    for axis in range(3):  # neighbours along steps, samples and units are independent
        assert (masks * masks.roll(1, axis)).mean() == pytest.approx(0.49, abs=0.006)


@pytest.mark.parametrize("label", [3, -1, 2**62])
def test_a_label_that_goes_out_of_range_is_an_error(isa, label):
    x, y = blobs()
    run = small_run(data={"train": (x, y)}, engine="native")
    run.add_hook(lambda _: y.fill_(label), every="2 steps")
    with refused(f"label {label} is out of range"):
        run.fit(epochs=1)


def test_denormals_work_again_and_stale_graphs_are_noticed():
    run = wide_run(threads=2)
    stale = run.registry["network.self"](torch.ones(1, 150)).sum()
    run.fit(steps=2)
    with threads(2):
        assert (torch.full((200_000,), 1e-30) * 1e-10).min() > 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_change_that_the_native_engine_cannot_follow_is_an_error_when_it_was_demanded():
    run, seen = small_run(engine="native"), []
    run.add_hook(lambda r: r["layers.0"].register_forward_hook(lambda *_: seen.append(1)), every="2 steps", times=1)
    with refused('engine = "native" cannot run this: it changes seen'):
        run.fit(epochs=1)


def test_label_smoothing_over_a_vocabulary_loses_no_small_terms():
    torch.manual_seed(0)
    network, data = nn.Linear(4, 50_257), {"train": (torch.randn(16, 4), torch.arange(16))}
    with torch.no_grad():
        network.weight.mul_(0.1)
        exact = nn.functional.cross_entropy(network(data["train"][0]).double(), torch.arange(16), label_smoothing=0.1)
    run = small_run(network, loss=nn.CrossEntropyLoss(label_smoothing=0.1), data=data, batch_size=16, engine="native")
    run.fit(steps=1)
    assert run.registry["train.loss"] == pytest.approx(exact.item(), rel=1e-5)
