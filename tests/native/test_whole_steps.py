"""Jobs as people write them make native steps, and end where the torch engine does."""

import copy
import functools
import threading

import pytest
import torch
from forwards import Net
from support import assert_near, assert_resumes, assert_same, blobs, mlp, small_run, threads, watch, weights
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, Subset, TensorDataset

from trainer import BatchLoss, Trainer
from trainer.core.randomness import BackgroundThread
from trainer.engines.fused_steps import FusedSteps
from trainer.native.program import Arena
from trainer.native.recording.record import record
from trainer.native.recording.recorder import Recorder
from trainer.native.replaying import whole_calls

X, Y = blobs(44)
SGD = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.5)


def with_parts(network, batch):
    hidden = network[:2](batch[0])
    fit, penalty = F.cross_entropy(network[2](hidden), batch[1]), hidden.abs().mean()
    return {"loss": fit + 0.1 * penalty, "fit": fit, "penalty": penalty}


def sampled(network, batch):
    mean, spread = network(batch[0])[:, :2].chunk(2, 1)
    posterior = Normal(mean, F.softplus(spread) + 0.1)
    noise = torch.randn(mean.shape, dtype=torch.float32).to(mean.dtype)
    fit = (mean + posterior.scale * noise - batch[0][:, :1]).square().mean()
    return fit + kl_divergence(posterior, Normal(0.0, 1.0)).mean()


def policy(network, batch):
    choices = Categorical(logits=network(batch[0]))
    gains = batch[0][:, 0]
    gains = (gains - gains.mean()) / (gains.std() + 1e-8)
    return -(choices.log_prob(batch[1]) * gains).mean() - 0.01 * choices.entropy().mean()


def by_inputs(network, batch):
    points = batch[0].clone().requires_grad_()
    (slopes,) = torch.autograd.grad(network(points).sum(), points, create_graph=True)
    (curves,) = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)
    return (slopes[:, 1] - curves[:, 0] - 1).square().mean()


def distilled(network, batch):
    with torch.no_grad():
        for slow, fast in zip(network.teacher.parameters(), network.student.parameters(), strict=True):
            slow.lerp_(fast, 0.1)
        soft = network.teacher(batch[0]).softmax(1)
    return F.kl_div(network.student(batch[0]).log_softmax(1), soft, reduction="batchmean")


def contrastive(network, batch):
    first, second = (F.normalize(network(each)) for each in (batch[0], batch[0].flip(1)))
    return F.cross_entropy(first @ second.T / 0.5, torch.arange(len(first)))


def packed(m, x):
    lengths = (x[:, 0] > 0).long() + 2
    states = m.lstm(pack_padded_sequence(x.view(-1, 3, 2), lengths, batch_first=True, enforce_sorted=False))[0]
    return pad_packed_sequence(states, batch_first=True)[0].sum(1)


def pictures():
    down = [nn.Conv2d(1, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.LeakyReLU(0.2, True)]
    up = [nn.ConvTranspose2d(4, 4, 4, 2, 1), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(2)]
    return nn.Sequential(nn.Linear(6, 16), nn.Unflatten(1, (1, 4, 4)), *down, *up, nn.Flatten(), nn.Linear(16, 3))


def spectral():
    return mlp(nn.Tanh(), parametrizations.spectral_norm(nn.Linear(9, 9)), nn.Tanh())


# The network, and its loss if that is not cross-entropy.
JOBS = {
    "parts, and parts of the network": (mlp, with_parts),
    "random numbers and distributions": (mlp, sampled),
    "batch statistics": (mlp, policy),
    "gradients by the inputs": (mlp, by_inputs),
    "a moving teacher": (
        lambda: nn.ModuleDict({"student": mlp(), "teacher": mlp(seed=1).requires_grad_(False)}),
        distilled,
    ),
    "two passes": (lambda: mlp(nn.BatchNorm1d(9), nn.ReLU()), contrastive),
    "a loss inside forward": (lambda: Net(lambda m, x, y: F.cross_entropy(m.a(x), y), a=mlp()), lambda m, b: m(*b)),
    "an LSTM": (
        lambda: Net(lambda m, x: m.lstm(x.view(-1, 3, 2))[0][:, -1], lstm=nn.LSTM(2, 3, 2, batch_first=True)),
        None,
    ),
    "packed sequences": (lambda: Net(packed, lstm=nn.LSTM(2, 3)), None),
    "pictures": (pictures, None),
    "spectral norm": (spectral, None),
}


def trained(name, dtype, engine="torch", steps=7, **options):
    torch.manual_seed(0)
    make, function = JOBS[name]
    network, loss = make().to(dtype), BatchLoss(function) if function else nn.CrossEntropyLoss()
    data = {
        name: DataLoader(TensorDataset(X.to(dtype), Y), 10, shuffle=name == "train") for name in ("train", "validation")
    }
    learning = [each for each in network.parameters() if each.requires_grad]
    run = Trainer(network, SGD(learning), loss, data, engine=engine, seed=0, **options)
    run.fit(steps=steps)
    assert run.registry["run.engine"] == engine.replace("auto", "native")
    return [weights(run), run.registry.select("{train.{loss,fit,penalty},scores.**}")]


@pytest.mark.parametrize("name", JOBS)
def test_a_job_makes_native_steps(name):
    assert_near(trained(name, torch.float32, "auto"), functools.partial(trained, name))


@pytest.mark.parametrize("name", ["parts, and parts of the network", "two passes"])
def test_a_job_with_accumulation(name):
    assert_near(
        trained(name, torch.float32, "auto", 4, accumulate=2), lambda dtype: trained(name, dtype, steps=4, accumulate=2)
    )


@pytest.mark.parametrize("name", ["parts, and parts of the network", "pictures", "batch statistics"])
def test_bfloat16_is_as_near_to_float32_as_torchs_is(name):
    exact, ours, torchs = (
        torch.cat([each.flatten() for each in trained(name, torch.float32, engine, precision=precision)[0].values()])
        for engine, precision in (("torch", "float32"), ("auto", "bfloat16"), ("torch", "bfloat16"))
    )
    assert 0 < (ours - exact).norm() < 3 * (torchs - exact).norm()


def adversaries(dtype, engine="torch", out=None):
    def noise(batch):
        return torch.randn(len(batch[0]), 6, dtype=torch.float32).to(batch[0].dtype)

    def critic_loss(network, batch):
        return (
            F.softplus(network.critic(network.generator(noise(batch)).detach())).mean()
            + F.softplus(-network.critic(batch[0])).mean()
        )

    network = nn.ModuleDict({"generator": mlp(outputs=6), "critic": mlp(outputs=1, seed=1)}).to(dtype)
    losses = {
        "critic": BatchLoss(critic_loss),
        "generator": BatchLoss(
            lambda network, batch: F.softplus(-network.critic(network.generator(noise(batch)))).mean()
        ),
    }
    optimizers = {
        "critic": SGD(network.critic.parameters()),
        "generator": torch.optim.NAdam(network.generator.parameters()),
    }
    return Trainer(
        network, optimizers, losses, {"train": (X.to(dtype), Y)}, batch_size=10, engine=engine, seed=0, out=out
    )


def test_several_losses_and_optimizers():
    def fitted(dtype, engine="torch"):
        (run := adversaries(dtype, engine)).fit(steps=7)
        return [weights(run), run.registry["train.critic"], run.registry["train.generator"]]

    assert_near(fitted(torch.float32, "native"), fitted)
    assert_resumes(lambda out: adversaries(torch.float32, "native", out), epochs=3)


@pytest.fixture
def recordings(monkeypatch):
    """A list with an item for each time that a step's Python is traced."""
    made, record = [], whole_calls.record

    def counted(function, arguments, roots, *others, **named):
        made.extend([1] if roots else [])
        return record(function, arguments, roots, *others, **named)

    monkeypatch.setattr(whole_calls, "record", counted)
    return made


@pytest.mark.parametrize("rows", [None, [*range(43, 3, -2), -1, -2]], ids=["whole", "subset"])
def test_a_loader_of_tensors_makes_fused_steps_on_the_batches_that_it_would_give(rows, monkeypatch, recordings):
    class BySamples(TensorDataset):
        pass

    fused, run_fused = [], FusedSteps.run
    monkeypatch.setattr(FusedSteps, "run", lambda *given: fused.append(made := run_fused(*given)) or made)

    def fitted(kind):
        data = kind(X, Y) if rows is None else Subset(kind(X, Y), rows)
        run = small_run(data={"train": DataLoader(data, 10, shuffle=True)}, seed=0)
        seen = watch(run, "batch.inputs", every="epoch")
        run.fit(epochs=3)
        return [weights(run), seen]

    ours = fitted(TensorDataset)
    assert len(recordings) == 2 and sum(count for count, _ in fused) == (15 if rows is None else 9) - 2
    torch.testing.assert_close(ours, fitted(BySamples), rtol=0, atol=0)


def of_lengths(lengths, dtype=torch.float32, engine="auto", out=None):
    generator = torch.Generator().manual_seed(0)
    batches = [(torch.randn(4, length, 6, generator=generator).to(dtype), Y[:4]) for length in lengths]
    network = Net(lambda m, x: m.rest(x).mean(1), rest=mlp()).to(dtype)
    return small_run(network, SGD, data={"train": batches}, engine=engine, out=out)


def test_batches_of_many_shapes_are_each_recorded_once(recordings):
    def fitted(dtype, engine="torch"):
        (run := of_lengths(range(1, 9), dtype, engine)).fit(epochs=4)
        return run

    run = fitted(torch.float32, "auto")
    assert run.registry["run.engine"] == "native" and len(recordings) == 8
    assert_near(run, fitted)
    assert_resumes(lambda out: of_lengths(range(1, 7), out=out), epochs=4)


def test_further_shapes_are_recorded_only_once_that_would_have_paid(recordings):
    run = of_lengths(range(1, 12))
    assert run.fit(epochs=32)["run.engine"] == "native" and len(recordings) == 8
    run.fit(epochs=33)
    assert len(recordings) == 11


def test_shapes_that_never_come_again_are_not_recorded(recordings, log):
    assert of_lengths(range(1, 70)).fit(epochs=1)["run.engine"] != "native"
    assert len(recordings) == 4 and "every batch has another shape" in " ".join(log)


@pytest.mark.parametrize("name", ["random numbers and distributions", "pictures", "packed sequences", "spectral norm"])
def test_a_steps_bits_do_not_depend_on_whether_it_was_recorded(name):
    def run(out):
        torch.manual_seed(0)
        make, function = JOBS[name]
        network = nn.Sequential(nn.Dropout(0.1), make())
        return small_run(network, SGD, function and BatchLoss(function), {"train": (X, Y)}, out=out, engine="native")

    (whole := run(None)).fit(steps=6)
    for step in range(1, 7):
        (resumed := run("run")).fit(steps=step, resume=step > 1)
    assert_same(resumed, whole)


def test_a_hook_finds_each_gradient_in_its_parameter_and_may_keep_it():
    def seen_on(engine):
        run, seen = small_run(engine=engine), []
        run.add_hook(lambda r: seen.append(r["layers.0.weight"].grad.clone()), every="1 step")
        run.add_hook(lambda r: seen.append(r["grads.0.bias"]), "keep", every="2 steps", reads="grads.0.bias")
        run.fit(steps=7)
        return [seen, run.registry["layers.0.weight"].grad]

    torch.testing.assert_close(seen_on("native"), seen_on("torch"))


KEEPERS = {"the tensor": lambda grad: grad, "a view": lambda grad: grad.flatten()[1:], "an array": torch.Tensor.numpy}


@pytest.mark.parametrize("every", ["1 step", "3 steps"])
@pytest.mark.parametrize("keeper", KEEPERS)
def test_a_grad_that_a_hook_keeps_stays_as_it_was_and_is_clipped(keeper, every):
    def kept_on(engine):
        run, kept = small_run(engine=engine, clip_norm=0.1, clip_value=0.02), []
        run.add_hook(lambda r: kept.append(KEEPERS[keeper](r["layers.0.weight"].grad)), every=every, times=3)
        run.fit(steps=12)
        return kept

    torch.testing.assert_close(kept_on("native"), kept_on("torch"))


def test_gradients_are_not_copied_for_a_hook_that_keeps_none(monkeypatch):
    monkeypatch.setattr(Arena, "abandon", lambda _: pytest.fail("no gradient was kept"))
    run = small_run(engine="native")
    run.add_hook(lambda r: r["layers.0.weight"].grad.norm(), every="1 step")
    run.add_hook(lambda r: r["network.self"].zero_grad(), "clear", every="2 steps")
    assert run.fit(steps=12)["run.step"] == 12


@pytest.mark.parametrize("makes_its_own", [False, True])
def test_what_a_hook_leaves_in_grad_does_not_reach_the_next_update(makes_its_own):
    def probe(registry):
        registry["network.self"].zero_grad()
        if makes_its_own:
            with torch.enable_grad():
                registry["network.self"](torch.ones(4, 6)).sum().backward()

    runs = [small_run(data={"train": blobs(200)}, engine="native") for _ in range(2)]
    runs[0].add_hook(probe, every="1 step")
    for run in runs:
        run.fit(steps=9)
    assert_same(*runs)


@pytest.mark.parametrize("engine", ["native", "hybrid"])
@pytest.mark.parametrize(("rows", "width"), [(128, 64), (256, 128), (500, 40)])
def test_looking_at_activations_changes_no_bit_of_a_sum(engine, rows, width):
    def make():
        network = mlp(nn.BatchNorm1d(width), nn.SiLU(), nn.LayerNorm(width), nn.Dropout(0.1), hidden=width)
        return small_run(network, data={"train": blobs(2 * rows)}, batch_size=rows, engine=engine)

    plain, watched = make(), make()
    watched.add_hook(lambda _: None, "look", every="1 step", reads="activations.**")
    for run in (plain, watched):
        run.fit(steps=5)
    assert_same(watched, plain)


def test_a_recording_in_the_background_leaves_trainings_generator_alone():
    def forward(m, x):
        if threading.current_thread() is not threading.main_thread():
            reached.set()
            has_drawn.wait(30)
        return x.tanh()

    reached, has_drawn = threading.Event(), threading.Event()
    thread = BackgroundThread(target=lambda: record(Net(forward), torch.ones(3), None, Recorder(None)).take_back())
    thread.start()
    reached.wait(30)
    torch.rand(3)
    state = torch.get_rng_state()
    has_drawn.set()
    thread.join()
    assert torch.get_rng_state().equal(state)


def test_a_constant_may_be_viewed_as_bytes():
    layer = Net(lambda m, x: x * torch.ones(9, dtype=torch.bool).view(torch.uint8).float())
    runs = [small_run(mlp(each), engine="native") for each in (layer, nn.Identity())]
    for run in runs:
        run.fit(steps=3)
    assert_same(*runs)


def test_validation_in_larger_batches_only_where_rows_do_not_meet():
    def sizes(network):
        run = small_run(network, data={"train": blobs(), "validation": blobs(200)})
        return [
            len(each.targets) for each in run.registry["run.evaluate"](network, run.registry["data.validation.self"])
        ]

    assert sizes(mlp(nn.BatchNorm1d(9))) == [10, 10, 180]
    assert sizes(mlp(nn.BatchNorm1d(9, track_running_stats=False))) == [10] * 20
    assert sizes(Net(lambda m, x: m.rest(x) + torch.randn(3), rest=mlp())) == [10] * 20


def test_the_bits_of_a_large_step_do_not_depend_on_the_threads(isa):
    network = nn.Sequential(nn.Embedding(50, 96), nn.LayerNorm(96), nn.Linear(96, 200), nn.GELU(), nn.Linear(200, 50))
    data = {"train": (torch.randint(50, (64, 40)), torch.randint(50, (64, 40)))}
    runs = []
    for count in (1, 3):
        with threads(count):
            runs.append(
                small_run(copy.deepcopy(network), loss="cross_entropy", data=data, batch_size=32, clip_norm=0.1)
            )
            runs[-1].fit(steps=3)
    assert_same(*runs)
