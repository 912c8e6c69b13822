"""Modules as native nodes of autograd: `trainer.ops.accelerate`, and the hybrid engine."""

import copy
import io
import random

import pytest
import torch
from forwards import Net
from networks import Residual
from support import (
    assert_near,
    assert_resumes,
    assert_same,
    blobs,
    command,
    config,
    in_type,
    mlp,
    on_torch,
    refused,
    small_run,
    watch,
    weights,
)
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from workloads import focal_loss, table_rows

from trainer import BatchLoss, Model, Trainer
from trainer.native.replaying.replay import Replay
from trainer.ops import accelerate

X, Y = blobs(24)


def twice(network):
    one, other = network(X[:9]), network(X[9:])
    (one.sum() * other.sin().mean()).backward()


def again(network):
    loss = network(X).square().mean()
    loss.backward(retain_graph=True)
    network(2 * X)
    loss.backward()


def penalised(network):
    gradients = torch.autograd.grad(cross_entropy(network(X), Y), network.parameters(), create_graph=True)
    sum(each.square().sum() for each in gradients).backward()


def by_input(network):
    (slope,) = torch.autograd.grad(network(x := X.clone().requires_grad_()).square().sum(), x, create_graph=True)
    slope.square().sum().backward()


def evaluated_between(network):
    loss = network(X).square().sum()
    with torch.inference_mode():
        network.eval()(X)
    network.train()
    loss.backward()


def changed_after(network):
    network(X).mul_(3).tanh_().sum().backward()


def hooked(network):
    network[0].weight.register_hook(lambda gradient: 2 * gradient)
    network(X).square().sum().backward()


def recomputed(network):
    checkpoint(network, X, use_reentrant=False).square().sum().backward()


def fed_its_own_output(network):
    x = X.clone().requires_grad_()
    loss = network(network(x).repeat(1, 2)).square().mean()
    slopes = torch.autograd.grad(loss, [x, network[0].weight], create_graph=True)
    (loss + sum(each.square().sum() for each in slopes)).backward()


@pytest.mark.parametrize(
    "use", [twice, again, penalised, by_input, evaluated_between, changed_after, hooked, recomputed, fed_its_own_output]
)
def test_any_loop_gets_torchs_gradients(use, log):
    results = []
    for wrap in (accelerate, lambda network: network):
        network = mlp(nn.BatchNorm1d(9), nn.SiLU())
        use(wrap(network))
        results.append([[parameter.grad for parameter in network.parameters()], network.state_dict()])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert bool(log) == (use is hooked)


def test_an_input_gets_its_gradient_natively(log):
    network, x = mlp(nn.GELU()), X.clone().requires_grad_()
    output = accelerate(network)(x * 2)
    assert type(output.grad_fn).__name__ == "_NodeBackward" and not log
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (output, network(x * 2))))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize("engine", ["accelerate", "auto"])
def test_both_runs_of_a_checkpoint_have_the_same_masks(is_reentrant, engine):
    def trained(engine):
        torch.manual_seed(0)
        block = mlp(*[nn.Tanh(), nn.Dropout(), nn.Linear(9, 9)] * 2)
        block = accelerate(block) if engine == "accelerate" else block
        network = Net(
            lambda m, x: checkpoint(m.block, x * m.scale, use_reentrant=is_reentrant), block=block, scale=(6,)
        )
        run = small_run(network, data={"train": (X, Y)}, engine=engine.replace("accelerate", "torch"))
        run.fit(steps=9)
        return weights(run)

    torch.testing.assert_close(trained(engine), trained("torch"), rtol=1e-4, atol=1e-5)


def test_it_is_one_node_and_an_unused_head_gets_no_gradient():
    network = Net(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(6, 2), b=nn.Linear(6, 2), c=nn.Linear(1, 1))
    (output := accelerate(network)(X)[0]).sum().backward()
    assert {type(node).__name__ for node, _ in output.grad_fn.next_functions} == {"AccumulateGrad"}
    assert [name for name, parameter in network.named_parameters() if parameter.grad is not None] == [
        "a.weight",
        "a.bias",
    ]


def test_outputs_keep_their_links_and_heads_their_independence():
    results = []
    for wrap in (accelerate, lambda network: network):
        torch.manual_seed(0)
        hidden, y = wrap(Net(lambda m, x: (h := m.a(x), m.b(h)), a=nn.Linear(6, 2), b=nn.Linear(2, 2)))(X)
        heads = Net(lambda m, x: (m.a(x), m.b(x)), a=mlp(), b=mlp(seed=1))
        actor, critic = (forward := wrap(heads))(X)
        actor.sum().backward()
        torch.optim.SGD(heads.a.parameters(), 0.1).step()
        critic.square().sum().backward()
        heads.b[0].bias.register_hook(lambda gradient: gradient.clamp(-1, 1))
        forward(X)[0].sum().backward()
        results.append([torch.autograd.grad(y.sum(), hidden), [parameter.grad for parameter in heads.parameters()]])
    torch.testing.assert_close(*results)


def test_torchs_errors_stay():
    network = accelerate(mlp())
    (loss := network(X).sum()).backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    loss = network(X).sum()
    torch.optim.SGD(network.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    loss = accelerate(queued := Net(lambda m, x: m.a(x) @ m.queue, a=mlp(), queue=torch.ones(3, 2)))(X).sum()
    queued.queue.mul_(3)
    with pytest.raises(RuntimeError, match=r"shape \(3, 2\) is needed"):
        loss.backward()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        network(X[:, :2])
    with refused("takes an nn.Module"):
        accelerate(torch.relu)


def test_it_stands_for_the_module(log):
    plain = mlp(nn.Dropout())
    fast = accelerate(plain)
    assert fast.eval() is fast and not plain.training and accelerate(fast) is fast and len(fast) == 3
    assert list(nn.Sequential(fast).state_dict()) == list(nn.Sequential(plain).state_dict())
    assert list(map(id, fast.parameters())) == list(map(id, plain.parameters()))
    fast.load_state_dict(mlp(seed=1).state_dict())
    torch.save(fast, file := io.BytesIO())
    for each in (
        fast,
        copy.deepcopy(fast),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        nn.Sequential(fast),
    ):
        torch.testing.assert_close(each(X), plain(X))
    assert copy.deepcopy(fast)[0].weight is not plain[0].weight and not log
    assert fast.double()(X.double()).equal(plain(X.double()))
    assert small_run(accelerate(mlp())).fit(steps=1)["run.engine"] == "native"


def test_a_trainer_takes_it_on_any_engine(log):
    for engine in ("hybrid", "torch"):
        (run := small_run(accelerate(mlp()), engine=engine)).fit(epochs=1)
        assert_near(run, on_torch(epochs=1))
    assert not any("leaves" in message for message in log)


def test_dropout_follows_torchs_seed():
    network, outputs = accelerate(mlp(nn.Dropout())), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(network(X))
    assert outputs[0].equal(outputs[1]) and not outputs[0].equal(outputs[2])


def residual_run(loss=focal_loss, dropout=0.0, out=None, data=None, **options):
    torch.manual_seed(0)
    network = Residual(12, 2)
    for block in network.blocks:
        block[3].p = dropout
    data = data or {"train": table_rows(50), "validation": table_rows(21)}
    return small_run(network, lambda p: torch.optim.SGD(p, 0.05, 0.9), loss, data, out=out, **options)


def batches_of(rows):
    (numbers, codes), labels = table_rows(rows)
    return list(zip(numbers.split(10), codes.split(10), labels.split(10), strict=True))


def add_penalty(registry):
    registry["batch.loss"] = registry["batch.loss"] + registry["activations.blocks.0.1"].square().mean()


def noting(loss):
    """A loss with a side effect, so that its Python has to run in each step."""
    seen = []
    return lambda *arguments: seen.append(None) or loss(*arguments)


@pytest.mark.parametrize("job", ["own loss", "batch loss", "loader", "penalty", "accumulation"])
def test_auto_takes_it_and_agrees_with_torch(job, log):
    torch.manual_seed(1)
    options = {"loss": noting(focal_loss)} | {
        "batch loss": {"loss": BatchLoss(noting(lambda network, batch: cross_entropy(network(*batch[0]), batch[1])))},
        "loader": {"data": {"train": batches_of(45)}},
        "penalty": {"loss": "cross_entropy"},
        "accumulation": {"accumulate": 2},
    }.get(job, {})

    def trained(dtype, engine="torch"):
        run = residual_run(dtype=dtype, engine=engine, **options)
        if job == "penalty":
            run.add_hook(add_penalty, every="2 steps", phase="loss", reads="activations.blocks.0.1")
        assert run.fit(epochs=2)["run.engine"] == engine.replace("auto", "hybrid")
        return [weights(run), run.registry.get("scores.validation.loss", 0)]

    ours = trained(torch.float32, "auto")
    assert any(line.startswith("hybrid engine: layers run natively, and the rest in torch: ") for line in log)
    assert_near(ours, trained)


def test_looking_changes_no_bit():
    runs = [residual_run("cross_entropy", 0.3, engine="hybrid", accumulate=2) for _ in range(2)]
    seen = watch(runs[1], "activations.blocks.1.3", every="2 steps", reads="activations.**")
    for run in runs:
        run.fit(steps=6)
    assert_same(*runs)
    assert len(seen) == 3 and seen[0].shape == (10, 24)


def counting_forward(m, x):
    m.count += 1
    hidden = m.second(m.first(x))
    m.last_hidden = hidden
    return m.head(hidden) * (1 + 1 / m.count)


def counting_run(out=None, dtype=None, engine="auto", dropout=0.0):
    torch.manual_seed(0)

    def block():
        return mlp(*(layer for _ in range(4) for layer in (nn.Linear(9, 9), nn.Tanh(), nn.Dropout(dropout))), outputs=6)

    network = Net(counting_forward, count=0, first=block(), second=block(), head=nn.Linear(6, 3))
    return small_run(network, data={"train": blobs()}, out=out, dtype=dtype, engine=engine)


def test_the_largest_modules_without_side_effects_run_natively(log):
    def trained(dtype, engine="torch"):
        (run := counting_run(dtype=dtype, engine=engine)).fit(steps=9)
        return run

    run = trained(torch.float32, "auto")
    network = run.registry["network.self"]
    assert run.registry["run.engine"] == "hybrid" and network.count == 9
    assert any("it changes count (test_hybrid.py, line" in line for line in log)
    node = network.last_hidden.grad_fn
    assert [type(each).__name__ for each in (node, node.next_functions[0][0])] == ["_NodeBackward"] * 2
    assert_near(run, trained)


@pytest.mark.parametrize("step", range(1, 7))
def test_a_run_resumes_to_the_same_bits_on_its_way_to_the_hybrid_engine(step):
    def run(out):
        made = counting_run(out, dropout=0.2)
        made.add_hook(lambda r: delattr(r["network.self"], "last_hidden"), "forget", every="1 step", priority=-9999)
        return made

    (whole := run(None)).fit(steps=8)
    run("run").fit(steps=step)
    (resumed := run("run")).fit(steps=8, resume=True)
    assert_same(resumed, whole)


@pytest.mark.parametrize("engine", ["native", "hybrid"])
def test_a_run_resumes_to_the_same_bits(engine):
    assert_resumes(lambda out: residual_run("cross_entropy", 0.3, out, engine=engine), epochs=3)


def test_a_run_that_began_on_torch_resumes_on_it(log):
    residual_run("cross_entropy", 0.3, "run", engine="torch").fit(steps=4)
    (whole := residual_run("cross_entropy", 0.3, engine="torch")).fit(steps=9)
    (resumed := residual_run("cross_entropy", 0.3, "run")).fit(steps=9, resume=True)
    assert "torch engine: the run began on this engine" in log
    assert_same(resumed, whole)


def test_a_loss_with_side_effects_that_calls_only_small_layers_means_torch(log):
    run = small_run(loss=BatchLoss(noting(lambda network, batch: network[0](batch[0]).square().mean())))
    seen = watch(run, "activations.0", every="1 step", reads="activations.0")
    assert run.fit(steps=4)["run.engine"] == "torch" and len(seen) == 4
    assert log[0].startswith("torch engine: it changes seen")


def test_a_layer_that_keeps_changing_ends_on_torch(log):
    network = mlp(nn.Dropout())
    run = small_run(network, data={"train": blobs(400)})
    run.add_hook(lambda registry: registry.assign("layers.1.p", 1 / (2 + registry["run.step"])), every="1 step")
    assert run.fit(steps=30)["run.engine"] == "torch"
    assert "step 11: moving to the hybrid engine: 1.p keeps changing" in log


def test_describe_names_the_side_effect_and_the_line():
    layer = (
        "import torch\n\n\nclass Odd(torch.nn.Module):\n    def forward(self, x):\n        return print(end='') or x\n"
    )
    path = config(mine=layer)
    path.write_text(path.read_text() + '\n[[layers]]\nname = "odd"\ntype = "mine.py:Odd"\n')
    assert "engine: torch: it calls print (mine.py, line 6)" in command("describe", path).stdout


def with_penalty(network, batch):
    x = batch[0].clone().requires_grad_()
    (slopes,) = torch.autograd.grad(network(x).sum(), x, create_graph=True)
    return network(batch[0]).mean() + (slopes.norm(dim=1) - 1).square().mean()


def with_pseudo_labels(network, batch):
    with torch.inference_mode():
        labels = network(batch[0] + 1).argmax(1)
    return nn.functional.cross_entropy(network(batch[0]), labels.clone())


def changing_an_output(network, batch):
    first, second = network(batch[0])
    first.mul_(2)
    return second.square().mean()


def normalized():
    return mlp(nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 9), nn.Tanh())


def spectral():
    network = mlp()
    nn.utils.parametrizations.spectral_norm(network[0])
    return network


def returning(outputs):
    return lambda: Net(lambda m, x: outputs(m.rest(x)), rest=mlp())


def packing():
    def forward(m, x):
        lengths = torch.tensor([6, 2] * 5)
        packed = nn.utils.rnn.pack_padded_sequence(x.unsqueeze(2), lengths, batch_first=True, enforce_sorted=False)
        return m.rnn(packed)[0]

    return Net(forward, rnn=nn.LSTM(1, 3))


LOSSES_IN_PYTHON = {
    "two calls of a batch norm": (normalized, lambda net, batch: net(batch[0]).exp().mean() - net(-batch[0]).std()),
    "a batch norm in inference mode": (normalized, with_pseudo_labels),
    "a gradient penalty": (spectral, with_penalty),
    "outputs that overlap": (returning(lambda y: (y[:, :2], y[:, 1:])), changing_an_output),
    "an output and its detached self": (returning(lambda y: (y.detach(), y)), changing_an_output),
    "a packed sequence": (packing, lambda net, batch: net(batch[0]).data.square().mean()),
}


@pytest.mark.parametrize("name", LOSSES_IN_PYTHON)
def test_modules_do_what_torchs_do_however_the_loss_uses_them(name):
    make, loss = LOSSES_IN_PYTHON[name]

    def trained(engine):
        torch.manual_seed(0)
        run = small_run(
            make(), lambda each: torch.optim.SGD(each, 0.05), BatchLoss(loss), {"train": blobs()}, engine=engine
        )
        run.fit(steps=5 if name != "a gradient penalty" else 3)
        return run.registry["network.self"].state_dict()

    torch.testing.assert_close(trained("hybrid"), trained("torch"))


@pytest.mark.parametrize("way", ["a checkpoint", "autocast", "a second derivative"])
def test_auto_ends_on_torch_where_no_module_can_gain(way, log):
    def loss(network, batch):
        random.random()
        if way == "a second derivative":
            return with_penalty(network, batch)
        with torch.autocast("cpu", enabled=way == "autocast"):
            return checkpoint(network, batch[0], use_reentrant=False).float().square().mean()

    network = mlp(*[each for _ in range(4) for each in (nn.Linear(9, 9), nn.Tanh())])
    assert small_run(network, loss=BatchLoss(loss), data={"train": blobs()}).fit(steps=9)["run.engine"] == "torch"
    assert any("torch engine" in line for line in log)


def test_a_buffer_that_a_second_call_changes_is_refused_as_torch_refuses_it():
    network = accelerate(Net(lambda m, x: m.rest(x) * m.scale.mul_(2), rest=mlp(), scale=torch.ones(3)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (network(torch.ones(2, 6)) + network(torch.ones(2, 6))).sum().backward()


def test_the_gpt_example_runs_natively():
    path = config(example="gpt")
    assert "engine: native" in command("describe", path).stdout
    assert Trainer.from_config(path).fit(steps=3)["run.engine"] == "native"


def test_long_predictions_and_validation_are_torchs(monkeypatch):
    passes, run_natively = [], Replay.run
    data = {"train": table_rows(50), "validation": table_rows(45)}
    (run := residual_run("cross_entropy", out="run", data=data)).fit(epochs=1)
    monkeypatch.setattr(Replay, "run", lambda *given, **named: passes.append(1) or run_natively(*given, **named))
    network, (inputs, _) = run.registry["network.self"].eval(), table_rows(700)
    list(run.registry["run.evaluate"](network, run.registry["data.validation.self"]))
    before = len(passes)
    expected = lambda dtype: in_type(dtype, network)(*in_type(dtype, inputs)).softmax(1)  # noqa: E731
    assert_near(Model.of(run.registry).predict(inputs).values, expected)
    assert len(passes) > before > 0


class MasksAfterwards(nn.Module):
    """As in Tacotron 2, it zeroes some values through `.data` after a module has read or returned them."""

    def __init__(self, which):
        super().__init__()
        torch.manual_seed(0)
        self.which, self.calls = which, 0
        self.first, self.rest = nn.Linear(6, 6), nn.Sequential(*mlp(nn.Linear(9, 9), nn.Tanh()), nn.Tanh())

    def forward(self, x):
        self.calls += 1
        hidden = x.clone() if self.which == "data" else self.first(x)
        outputs = self.rest(hidden)
        if self.calls > 6:
            (outputs if self.which == "output" else hidden).data[::2] = 0
        return outputs


@pytest.mark.parametrize("which", ["input", "data", "output"])
@pytest.mark.parametrize("how", ["hybrid", "accelerate"])
def test_a_change_through_data_reaches_the_backward_pass_as_in_torch(which, how, monkeypatch):
    monkeypatch.setattr("trainer.engines.hybrid_engine._LEAST_NODES", 0)
    ours, theirs = MasksAfterwards(which), MasksAfterwards(which)
    if how == "accelerate":
        ours.rest = accelerate(ours.rest)
    for network, engine in ((ours, "auto" if how == "hybrid" else "torch"), (theirs, "torch")):
        run = Trainer(
            network,
            torch.optim.SGD(network.parameters(), 0.5),
            "cross_entropy",
            {"train": (X, Y)},
            engine=engine,
            batch_size=8,
        )
        run.fit(steps=5)
        assert run.registry["run.engine"] == {"auto": "hybrid"}.get(engine, engine)
        run.fit(steps=12)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_loss_may_read_a_tensor_that_was_computed_with_gradients_before_the_run():
    def trained(engine):
        points = X.double().requires_grad_().float()

        def loss(network, _):
            return torch.autograd.grad(network(points).sum(), points, create_graph=True)[0].square().mean()

        small_run(network := mlp(nn.Tanh()), loss=BatchLoss(loss), engine=engine).fit(steps=70)
        return network.state_dict()

    torch.testing.assert_close(trained("auto"), trained("torch"), atol=1e-4, rtol=0)
