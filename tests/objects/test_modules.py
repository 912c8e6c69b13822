import pytest
import torch
from support import assert_resumes, assert_same, blobs, mlp, refused, small_run
from torch import nn
from torch.nn.utils import parametrizations

from trainer import check_gradients, hooks, load_model
from trainer.mergers import AverageMerger, merge_files

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Sparse")
NORMS = [parametrizations.weight_norm, nn.utils.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm]


class Noted(nn.Module):
    def __init__(self):
        super().__init__()
        self.note = {"calls": 0, "seen": torch.zeros(0), "type": torch.float16}
        self.register_buffer("links", torch.eye(9).to_sparse())
        self.register_buffer("rows", torch.eye(2).to_sparse())

    def forward(self, x):
        if self.training:
            self.note = self.note | {"calls": self.note["calls"] + 1, "seen": torch.ones(self.note["calls"])}
        return (self.links @ x.T).T * (1 + self.note["calls"] / 100)

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_extra_state_and_sparse_buffers_resume_load_average_and_merge():
    def make(out):
        run = small_run(mlp(Noted()), out=out)
        run.add_hook(hooks.EMA(export=True))
        run.add_hook(hooks.Checkpoint(), "best", when="new_min(scores.validation.loss)")
        return run

    make("whole").fit(steps=12)
    make("broken").fit(steps=7)
    make("broken").fit(steps=12, resume=True)
    merge_files(AverageMerger().add_entry("layers.**"), ["whole", "broken"], "merged.safetensors")
    networks = [load_model(path, mlp(Noted(), seed=5)).network for path in ("whole", "broken", "merged.safetensors")]
    for network in networks:
        assert (network[1].note["calls"], network[1].note["type"], len(network[1].note["seen"])) == (
            12,
            torch.float16,
            11,
        )
        assert network(blobs()[0]).equal(networks[0](blobs()[0]))


@pytest.mark.parametrize("state", [object(), torch.ones(1, dtype=torch.complex128)])
def test_state_that_cannot_be_saved_is_refused_before_step_1(state):
    network = mlp(Noted())
    network[1].note["odd"] = state
    with refused("layers.1._extra_state.odd is a"):
        (run := small_run(network, out="run")).fit(epochs=1)
    assert run.registry["run.step"] == 0


def normed(wrap):
    network = mlp()
    wrap(network[0])
    return network


@pytest.mark.parametrize("wrap", NORMS)
@pytest.mark.parametrize("average", [lambda: hooks.EMA(0.5, warmup=False), hooks.SWA])
def test_averages_of_reparametrised_weights(wrap, average):
    run = small_run(network := normed(wrap), lambda p: torch.optim.Adam(p, 0.2))
    run.add_hook(average(), "mean", every="2 steps")
    seen = []
    run.add_hook(lambda _: seen.append({n: p.detach().clone() for n, p in network.named_parameters()}), every="2 steps")
    run.add_validation("late", "validation", "shared.mean.network", background=True)
    run.fit(steps=8)
    shares = [0.25] * 4 if average is hooks.SWA else [0.125, 0.125, 0.25, 0.5]
    mean = run.registry["shared.mean.network"]
    for name, parameter in mean.named_parameters():
        torch.testing.assert_close(parameter, sum(share * each[name] for share, each in zip(shares, seen, strict=True)))
    mean(blobs()[0])
    if "spectral" in wrap.__name__:
        assert torch.linalg.matrix_norm(mean[0].weight, 2).item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("wrap", NORMS)
def test_reparametrised_weights_are_checked_resumed_and_loaded(wrap):
    def make(out):
        run = small_run(normed(wrap), out=out)
        run.add_hook(hooks.EMA(export=True))
        run.add_hook(hooks.GradientCheck())
        return run

    assert_resumes(make, epochs=3)
    assert check_gradients(normed(wrap), blobs(4)[0]).passed
    with refused("your own code"):
        load_model("whole")
    assert load_model("whole", normed(wrap)).predict(blobs()[0]).values.shape == (50, 3)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, outputs, targets):
        self.centre = 0.5 * self.centre + 0.5 * outputs.detach().mean(0)
        return nn.functional.cross_entropy(outputs - self.centre, targets)


def test_checks_and_validation_leave_a_losss_statistics_alone():
    (x, y), network, loss = blobs(), mlp(), Centred()
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for inputs, targets in [*zip(x.split(10), y.split(10), strict=True)] * 2:
        optimizer.zero_grad(), loss(network(inputs), targets).backward(), optimizer.step()
    (run := small_run(loss=Centred(), shuffle=False, engine="torch")).fit(epochs=2)
    assert_same(run, network)
    (run := small_run(loss=Centred(), shuffle=False)).fit(epochs=2)
    torch.testing.assert_close(run.registry["network.self"].state_dict(), network.state_dict())


@pytest.mark.parametrize(
    "thaw", [lambda r: r.assign("layers.0.frozen", False), lambda r: r["layers.0"].requires_grad_()]
)
def test_a_thawed_layer_joins_the_optimizer_and_resumes(thaw, engine, log):
    def make(out, only_learning=True):
        network = mlp()
        network[0].requires_grad_(False)
        optimizer = lambda ps: torch.optim.Adam([p for p in ps if p.requires_grad or not only_learning], 0.01)  # noqa: E731
        (run := small_run(network, optimizer, out=out, engine=engine)).add_hook(thaw, "thaw", times=1)
        return run

    assert_resumes(make, (3, 5, 7), epochs=3)
    (reference := make(None, only_learning=False)).fit(epochs=3)
    assert_same(load_model("whole").network, reference)
    assert any("layers.0.weight, layers.0.bias was thawed" in line for line in log)


def test_a_thawed_layer_is_refused_where_it_cannot_join():
    network = mlp()
    network[0].requires_grad_(False)
    run = small_run(network, lambda _: torch.optim.LBFGS(network[2].parameters(), max_iter=1))
    run.add_hook(lambda registry: registry.assign("layers.0.frozen", False), times=1)
    with refused("would not learn"):
        run.fit(epochs=2)


def test_a_parameter_taken_out_of_its_group_stops_learning_and_resumes():
    def make(out):
        run = small_run(optimizer=lambda p: torch.optim.SGD(p, 0.1), out=out)
        run.add_hook(lambda registry: registry["optimizer.self"].param_groups[0]["params"].pop(), "drop", times=1)
        return run

    assert_resumes(make, epochs=3)
    run, biases = make(None), []
    run.add_hook(lambda registry: biases.append(registry["layers.2.bias"].clone()))
    run.fit(epochs=3)
    assert biases[0].equal(biases[2])
