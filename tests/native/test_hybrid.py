"""The network as one native node: `trainer.ops.accelerate`, and the hybrid engine."""

import copy
import io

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


@pytest.mark.parametrize(
    "use", [twice, again, penalised, by_input, evaluated_between, changed_after, hooked, recomputed]
)
def test_any_loop_gets_torchs_gradients(use, log):
    results = []
    for wrap in (accelerate, lambda network: network):
        network = mlp(nn.BatchNorm1d(9), nn.SiLU())
        use(wrap(network))
        results.append([[parameter.grad for parameter in network.parameters()], network.state_dict()])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert bool(log) == (use is by_input)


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
    with pytest.raises(RuntimeError, match=r"layers\.queue is needed"):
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


@pytest.mark.parametrize("job", ["own loss", "batch loss", "loader", "penalty", "accumulation"])
def test_auto_takes_it_and_agrees_with_torch(job, log):
    torch.manual_seed(1)
    options = {
        "batch loss": {"loss": BatchLoss(lambda network, batch: cross_entropy(network(*batch[0]), batch[1]))},
        "loader": {"loss": "cross_entropy", "data": {"train": batches_of(45)}},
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
    assert log[0].startswith("hybrid engine: the network runs natively, and the rest in torch: ")
    assert_near(ours, trained)


def test_its_masks_are_the_native_engines_and_looking_changes_no_bit():
    runs = [
        residual_run("cross_entropy", 0.3, engine=engine, accumulate=2) for engine in ("native", "hybrid", "hybrid")
    ]
    seen = watch(runs[2], "activations.blocks.1.3", every="2 steps", reads="activations.**")
    for run in runs:
        run.fit(steps=6)
    torch.testing.assert_close(weights(runs[0]), weights(runs[1]))
    assert_same(*runs[1:])
    assert len(seen) == 3 and seen[0].shape == (10, 24)


@pytest.mark.parametrize("engine", ["native", "hybrid"])
def test_a_run_resumes_to_the_same_bits(engine):
    assert_resumes(lambda out: residual_run("cross_entropy", 0.3, out, engine=engine), epochs=3)


def test_a_run_that_began_on_torch_resumes_on_it(log):
    residual_run("cross_entropy", 0.3, "run", engine="torch").fit(steps=4)
    (whole := residual_run("cross_entropy", 0.3, engine="torch")).fit(steps=9)
    (resumed := residual_run("cross_entropy", 0.3, "run")).fit(steps=9, resume=True)
    assert "torch engine: the run began on it" in log
    assert_same(resumed, whole)


def test_a_loss_that_calls_only_parts_means_torch_from_the_start(log):
    run = residual_run(BatchLoss(lambda network, batch: network.head(batch[0][0][:, :12]).square().mean()))
    seen = watch(run, "activations.head.1", every="1 step", reads="activations.head.1")
    assert run.fit(steps=2)["run.engine"] == "torch" and len(seen) == 2
    assert log[0] == "torch engine: the loss calls parts of the network, and not the whole"


def test_what_keeps_changing_ends_on_torch(log):
    run = residual_run("cross_entropy", 0.1)
    run.add_hook(
        lambda registry: registry.assign("layers.blocks.0.3.p", 1 / (2 + registry["run.step"])), every="1 step"
    )
    assert run.fit(steps=12)["run.engine"] == "torch" and "attributes keep changing" in " ".join(log)
    network = Net(lambda m, x: m.deep(x).mean(1), deep=mlp(*(nn.Linear(9, 9) for _ in range(12))))
    batches = [(torch.randn(32, length, 6), torch.randint(3, (32,))) for length in range(1, 9)]
    assert small_run(network, data={"train": batches}, batch_size=32).fit(epochs=1)["run.engine"] == "torch"
    assert "step 6: moving to the torch engine: the shape of the samples keeps changing" in log


def test_auto_leaves_to_torch_what_torch_does_faster(log):
    network = nn.Sequential(nn.Conv2d(32, 128, 3), nn.Conv2d(128, 128, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    data = {"train": (torch.randn(2, 32, 20, 20), torch.zeros(2).long())}
    assert small_run(network, data=data, batch_size=1).fit(steps=1)["run.engine"] == "torch"
    assert "torch is about as fast, or faster, for this network at a batch of 1" in log[0]


def test_describe_names_the_operation_and_the_line():
    layer = "import torch\n\n\nclass Odd(torch.nn.Module):\n    def forward(self, x):\n        return x.cumsum(1)\n"
    path = config(mine=layer)
    path.write_text(path.read_text() + '\n[[layers]]\nname = "odd"\ntype = "mine.py:Odd"\n')
    assert (
        "engine: torch: in layers.odd (mine.py, line 6), cumsum is not an operation" in command("describe", path).stdout
    )


def test_the_gpt_example_runs_natively():
    path = config(example="gpt")
    assert "engine: hybrid" in command("describe", path).stdout
    assert Trainer.from_config(path).fit(steps=2)["run.engine"] == "hybrid"


def test_long_predictions_and_validation_are_torchs(monkeypatch):
    from trainer.native import accelerated

    passes, run_as_node = [], accelerated.run_as_node
    monkeypatch.setattr(accelerated, "run_as_node", lambda *given: passes.append(1) or run_as_node(*given))
    (run := residual_run("cross_entropy", out="run")).fit(epochs=1)
    network, (inputs, _) = run.registry["network.self"].eval(), table_rows(700)
    before = len(passes)
    expected = lambda dtype: in_type(dtype, network)(*in_type(dtype, inputs)).softmax(1)  # noqa: E731
    assert_near(Model.of(run.registry).predict(inputs).values, expected)
    assert len(passes) > before > 0
