"""Objects that a loss, a hook and an optimizer hold, or share, go through resumes and trials as they should."""

import argparse
import copy
import itertools
import types
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from support import assert_same, blobs, mlp, refused, small_run
from torch import nn
from torch.nn import functional

from trainer import BatchLoss, Hook, load_model

X, Y = blobs()
GENERATOR = GAME = SETTINGS = None  # Some tests keep their state in globals.


class Anchor:
    """Pulls the weights back to where they were when it was made."""

    def __init__(self, network):
        self.live = dict(network.named_parameters())
        self.means = {name: each.detach().clone() for name, each in self.live.items()}

    def __call__(self):
        return sum((each - self.means[name]).square().sum() for name, each in self.live.items())


def anchored(find_anchor):
    def loss(network, batch):
        anchor = find_anchor()
        return functional.cross_entropy(network(batch[0]), batch[1]) + (anchor() if anchor else 0)

    return BatchLoss(loss)


def test_an_object_that_the_program_gives_a_variable_between_two_fits_is_resumed():
    def fit(out, *lengths):
        anchor = None
        run = small_run(network := mlp(), loss=anchored(lambda: anchor), out=out)
        for steps in lengths:
            anchor = Anchor(network) if run.registry["run.step"] else None
            run.fit(steps=steps, resume=not anchor)
        return run

    fit("run", 6, 9)
    assert_same(fit("run", 20), fit("whole", 6, 20))


def test_a_loss_that_lists_the_networks_own_parameters_resumes():
    def make(out):
        anchor = Anchor(network := mlp())
        return small_run(network, loss=anchored(lambda: anchor), out=out)

    (whole := make(None)).fit(steps=12)
    for steps in (7, 12):
        (resumed := make("run")).fit(steps=steps, resume=True)
    assert_same(resumed, whole)


class Consolidating(Hook):
    every = "epoch start"

    def __init__(self):
        self.anchor = None

    def invoke(self, registry):
        if registry["run.epoch"] == 1:
            self.anchor = Anchor(registry["network.self"])


def test_a_hook_that_the_loss_reads_can_be_profiled_replayed_and_forked():
    def make(out):
        hook = Consolidating()
        (run := small_run(loss=anchored(lambda: hook.anchor), out=out)).add_hook(hook)
        return run

    (whole := make("whole")).fit(steps=20)
    (run := make("run")).profile(steps=8)
    run.fit(steps=12)
    assert len(run.replay(first=3, last=9)) == 7
    run.fit(steps=20)
    assert_same(run, whole)
    (fork := make("fork")).fit(steps=20, resume="whole", at=8)
    assert_same(fork, whole)


class OwnSGD(torch.optim.SGD):
    pass


@pytest.mark.parametrize("kind", [torch.optim.SGD, OwnSGD])
def test_a_scheduler_that_is_kept_on_the_optimizer_is_resumed_and_not_used_up_by_a_profile(kind):
    def make(out):
        run = small_run(optimizer=lambda parameters: kind(parameters, 0.1), out=out)
        optimizer = run.registry["optimizer.self"]
        optimizer.scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 3], 0.5)
        optimizer._opt_called = True
        run.add_hook(lambda _: optimizer.scheduler.step(), "decay", every="1 epoch")
        return run

    (whole := make("whole")).profile(steps=20)
    whole.fit(epochs=4)
    for steps in (7, 20):
        (resumed := make("run")).fit(steps=steps, resume=True)
    assert whole.registry["optimizer.lr"] == resumed.registry["optimizer.lr"] == 0.025
    assert_same(resumed, whole)


class Adversarial(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Linear(3, 1)
        self.optimizer = torch.optim.Adam(self.critic.parameters(), 0.05)

    def forward(self, outputs):
        self.optimizer.zero_grad(), self.critic(outputs.detach()).square().mean().backward(), self.optimizer.step()
        return self.critic(outputs).mean()


class Terms(nn.Module):
    def __init__(self):
        super().__init__()
        self.terms = [{"weight": 0.5, "function": Adversarial()}]

    def forward(self, outputs, targets):
        others = sum(term["weight"] * term["function"](outputs) for term in self.terms)
        return functional.cross_entropy(outputs, targets) + others


@pytest.mark.parametrize("trial", ["describe", "profile", "find_lr", "resume"])
def test_a_loss_that_trains_its_own_critic_is_the_hand_written_loop_after_any_trial(trial):
    def make():
        network = mlp()
        torch.manual_seed(1)
        return network, Terms()

    network, loss = make()
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for inputs, targets in zip(X.split(10), Y.split(10), strict=True):
        optimizer.zero_grad(), loss(network(inputs), targets).backward(), optimizer.step()

    def build():
        made, terms = make()
        return small_run(made, loss=terms, data={"train": (X, Y)}, shuffle=False, out="run")

    run = build()
    build().fit(steps=2) if trial == "resume" else getattr(run, trial)()
    run.fit(epochs=1, resume=True)
    torch.testing.assert_close(run.registry["network.self"].state_dict(), network.state_dict())


def test_a_range_test_tries_its_own_rates_under_a_hook_that_warms_up():
    def curve(rate):
        def warm_up(registry):
            for group in registry["optimizer.self"].param_groups if rate else ():
                group["lr"] = rate

        (run := small_run()).add_hook(warm_up, every="1 step", phase="batch")
        return run.find_lr(steps=40)

    assert curve(0.01).losses == curve(None).losses


def test_a_part_that_no_optimizer_has_may_be_in_evaluation_mode(log):
    network = nn.Sequential(mlp().eval(), nn.Linear(3, 3))
    small_run(network, lambda _: torch.optim.SGD(network[1].parameters(), 0.1)).fit(steps=2)
    assert not any("learns in evaluation mode" in line for line in log)
    small_run(network).fit(steps=2)
    assert any("learns in evaluation mode" in line for line in log)


def test_a_replay_gives_back_an_attribute_that_a_layer_has_made_in_the_run():
    class Carrying(nn.Module):
        def forward(self, x):
            x, self.last = x + getattr(self, "last", 0), x.detach().mean()
            return x

    (whole := small_run(mlp(Carrying()))).fit(steps=12)
    (run := small_run(mlp(Carrying()), out="run")).fit(steps=7)
    run.replay(first=2, last=3)
    run.fit(steps=12)
    assert_same(run, whole)


class Offset(nn.Linear):
    def __init__(self, offsets):
        super().__init__(6, 3)
        self.offsets = np.array(offsets)

    def forward(self, x):
        return super().forward(x) + x.new_tensor(self.offsets)


def test_a_model_does_not_load_into_a_network_whose_array_has_other_values():
    small_run(Offset([0, 10, 30]), out="run").fit(steps=1)
    load_model("run", Offset([0, 10, 30]))
    with refused("layers.offsets has other values than in training"):
        load_model("run", Offset([0, 20, 30]))


def test_predict_draws_the_random_numbers_that_the_network_itself_would():
    class Sampling(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x))

    small_run(Sampling(6, 3), out="run").fit(steps=1)
    model = load_model("run", Sampling(6, 3))
    torch.manual_seed(0)
    predictions = [torch.as_tensor(model.predict(X).values) for _ in range(2)]
    torch.manual_seed(0)
    torch.testing.assert_close(predictions, [model.network(X).softmax(1) for _ in range(2)])


def test_an_object_whose_state_has_not_changed_is_not_given_it_again():
    class Table:
        def state_dict(self):
            return {"scale": 2}

        def load_state_dict(self, state):
            raise NotImplementedError

    table = Table()
    run = small_run(loss=anchored(lambda: table.state_dict() and None))
    run.describe(), run.profile(steps=2)
    assert run.fit(steps=3)["run.step"] == 3


class Normaliser:
    def __init__(self, values):
        self.mean = values.mean(0)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


@pytest.mark.parametrize(("fitted", "name"), [(Normaliser, "mean"), (lambda rows: StandardScaler().fit(rows), "mean_")])
def test_a_loss_is_not_resumed_with_a_normaliser_that_was_fitted_on_other_rows(fitted, name):
    def fit(epochs, rows):
        normaliser = fitted(rows)

        def loss(network, batch):
            return functional.cross_entropy(
                network(batch[0] - torch.as_tensor(getattr(normaliser, name)).float()), batch[1]
            )

        return small_run(loss=BatchLoss(loss), out="run").fit(epochs=epochs, resume=True)

    fit(1, X[:30])
    with refused(f"loss.normaliser.{name} has other values"):
        fit(2, X[20:])
    assert fit(2, X[:30])["run.epoch"] == 2


def test_an_average_that_a_function_only_updates_goes_through_trials_and_resumes():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = mlp().requires_grad_(False)

        def update(self, network):
            for mean, weight in zip(self.module.parameters(), network.parameters(), strict=True):
                mean.lerp_(weight.detach(), 0.1)

    def make(out=None):
        average = Average()
        (run := small_run(out=out)).add_hook(lambda r: average.update(r["network.self"]), "average", every="1 step")
        return run, average

    (whole, right), (tried, after_trial), (resumed, after_resume) = make(), make(), make("run")
    make("run")[0].fit(steps=7), tried.profile(steps=3)
    whole.fit(steps=12), tried.fit(steps=12), resumed.fit(steps=12, resume=True)
    assert_same(after_trial, right)
    assert_same(after_resume, right)


@pytest.mark.parametrize("kind", [argparse.Namespace, types.SimpleNamespace])
def test_settings_that_a_hook_changes_in_a_namespace_go_through_trials_and_resumes(kind):
    def make(out=None):
        args = kind(lr=0.01, folder=Path(out or "none"), device=torch.device("cpu"))

        def decay(registry):
            args.lr *= 0.5
            registry["optimizer.lr"] = args.lr

        (run := small_run(out=out)).add_hook(decay, every="epoch start")
        return run

    (whole := make()).fit(epochs=4)
    (tried := make()).profile(steps=3), tried.fit(epochs=4)
    make("run").fit(epochs=2), (resumed := make("run")).fit(epochs=4, resume=True)
    assert whole.registry["optimizer.lr"] == 0.01 / 16
    assert_same(tried, whole)
    assert_same(resumed, whole)


def test_a_tensor_that_the_loss_resizes_for_each_batch_stays_resizable():
    labels = torch.zeros(1, dtype=torch.long)

    def loss(outputs, targets):
        return functional.cross_entropy(outputs, labels.resize_(len(targets)).copy_(targets))

    (run := small_run(loss=loss, engine="torch", out="run")).fit(epochs=2)
    (plain := small_run(engine="torch")).fit(epochs=2)
    assert_same(run, plain)
    assert labels.untyped_storage().resizable()


def test_a_trained_run_replays_its_first_steps_although_its_teacher_has_moved():
    def make(out):
        teacher = copy.deepcopy(network := mlp()).requires_grad_(False)

        def loss(network, batch):
            logits = network(batch[0])
            return functional.cross_entropy(logits, batch[1]) + functional.mse_loss(logits, teacher(batch[0]))

        def follow(registry):
            for slow, fast in zip(teacher.parameters(), network.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.1)

        (run := small_run(network, loss=BatchLoss(loss), out=out)).add_hook(follow, every="1 step")
        return run

    (whole := make("whole")).fit(steps=20)
    (run := make("run")).fit(steps=12)
    assert run.replay(first=1, last=5) == make(None).replay("whole", first=1, last=5)
    run.fit(steps=20)
    assert_same(run, whole)


def settings():
    """Makes one of the user's modules anew, as a fresh process would."""
    module = types.ModuleType("settings")
    vars(module).update(__file__="settings.py", generator=np.random.default_rng(0), calls=0, scale=1.0, shift=None)
    return module


def by_function(module):
    def loss(outputs, targets):
        module.calls += 1
        noise = module.generator.normal() + module.calls / 10
        shifted = outputs if module.shift is None else outputs + module.shift
        return functional.cross_entropy(shifted * module.scale * noise, targets)

    def anneal(_):
        module.scale *= 0.9
        module.shift = torch.arange(3.0) * module.scale

    return loss, anneal


def by_class(module):
    class Counting:
        def __call__(self, outputs, targets):
            SETTINGS.calls += 1
            return functional.cross_entropy(outputs * SETTINGS.calls, targets)

    global SETTINGS
    SETTINGS = module
    return Counting(), lambda _: None


@pytest.mark.parametrize("parts", [by_function, by_class])
def test_state_in_another_module_of_the_users_goes_through_trials_and_resumes(parts):
    def make(out=None):
        loss, anneal = parts(settings())
        (run := small_run(loss=loss, out=out, data={"train": (X, Y)})).add_hook(anneal, "anneal")
        return run

    (whole := make()).fit(steps=14)
    (first := make("run")).describe(), first.profile(steps=2)
    first.fit(steps=7)
    (resumed := make("run")).fit(steps=14, resume=True)
    assert_same(resumed, whole)


class NoisyRows(torch.utils.data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] * float(GENERATOR.normal()), Y[row]


class NoisyLayer(nn.Module):
    def forward(self, x):
        return x * float(GENERATOR.normal()) if self.training else x


class Playing(Hook):
    every, phase = "1 step", "batch"

    def invoke(self, registry):
        state, _, is_over, _, _ = GAME.step(0)
        if is_over:
            GAME.reset()
        registry["batch.inputs"] = registry["batch.inputs"] * float(state[3])


@pytest.mark.parametrize("user", ["data set", "layer", "hook"])
def test_a_global_generator_or_environment_that_a_method_uses_goes_through_trials_and_resumes(user):
    def make(out=None):
        global GENERATOR, GAME
        GENERATOR, GAME = np.random.default_rng(0), gymnasium.make("CartPole-v1")
        GAME.reset(seed=0)
        data = {"train": NoisyRows() if user == "data set" else (X, Y), "validation": (X, Y)}
        run = small_run(mlp(NoisyLayer()) if user == "layer" else mlp(), data=data, out=out)
        run.add_hook(Playing(), enabled=user == "hook")
        return run

    (whole := make()).fit(steps=24)
    (first := make("run")).describe(), first.profile(steps=2)
    first.fit(steps=7)
    (resumed := make("run")).fit(steps=24, resume=True)
    assert_same(resumed, whole)


def test_a_count_in_a_hooks_function_goes_through_trials_and_resumes():
    def make(out=None):
        calls = itertools.count(2, 3)

        def halve(registry):
            if not next(calls) % 5:
                registry["optimizer.lr"] /= 2

        (run := small_run(out=out)).add_hook(halve, every="1 step")
        return run

    (whole := make()).fit(steps=14)
    (first := make("run")).profile(steps=2)
    first.fit(steps=8)
    first.replay(first=2, last=3)
    first.fit(steps=9)
    (resumed := make("run")).fit(steps=14, resume=True)
    assert_same(resumed, whole)


def test_a_trial_is_refused_if_it_would_move_on_an_iterator_that_the_loss_holds():
    scales = itertools.cycle([1.0, 2.0, 3.0])
    run = small_run(loss=lambda outputs, targets: functional.cross_entropy(outputs * next(scales), targets))
    for trial in (run.profile, run.find_lr):
        with refused("iterator loss.scales"):
            trial()
    assert next(scales) == 1
