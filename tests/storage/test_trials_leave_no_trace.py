"""`describe`, `profile`, `find_lr` and `replay` leave the data and the hooks as they were."""

import copy

import pytest
import scipy.sparse
import torch
from support import blobs, mlp, small_run
from torch.nn import functional

from trainer import BatchLoss

X, Y = blobs()


def test_describe_takes_no_batch_from_an_iterator():
    batches = iter(list(zip(X.split(10), Y.split(10), strict=True)))
    small_run(data={"train": batches}).describe()
    assert next(batches)[0].equal(X[:10])


def test_describe_takes_a_loss_whose_training_batches_do_not_fit_its_evaluation():
    def loss(network, batch):
        inputs, targets = batch[0] if network.training else batch
        return functional.cross_entropy(network(inputs), targets)

    assert small_run(loss=BatchLoss(loss), data={"train": [((X, Y), X)]}, engine="torch").describe().layers


@pytest.mark.parametrize("trial", ["profile", "replay"])
def test_what_a_function_hook_changes_in_a_trial_is_taken_back(trial):
    def trained(tries):
        run = small_run(network := mlp(), out=f"run_{tries}")
        average, sums = copy.deepcopy(network), [torch.zeros_like(each) for each in network.parameters()]
        scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(mlp().parameters(), 0.1), 3)

        def follow(registry):
            for mean, total, weight in zip(average.parameters(), sums, network.parameters(), strict=True):
                mean.data.lerp_(weight.data, 0.1), total.add_(weight.data)
            scheduler.optimizer.step(), scheduler.step()

        run.add_hook(follow, every="1 step")
        run.fit(steps=6)
        if tries:
            run.profile(steps=3) if trial == "profile" else run.replay(first=2, last=3)
        run.fit(steps=10)
        return average.state_dict(), sums, scheduler.last_epoch

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


@pytest.mark.parametrize("changes", [False, True])
def test_a_profile_leaves_a_dict_whose_copy_shares_its_items_as_it_was(changes):
    seen = scipy.sparse.dok_matrix((9, 9))
    seen[1, 2] = 3

    def note(registry):
        seen[0, 0] = seen[1, 2] if changes else 0

    (run := small_run()).add_hook(note, every="1 step")
    run.profile(steps=3)
    assert dict(seen.items()) == {(1, 2): 3}


def test_trials_do_not_change_a_list_of_batches_that_the_loss_scales_in_place():
    def scaling(network, batch):
        return functional.cross_entropy(network(batch[0].div_(4)), batch[1]).view(1, 1)

    data = {name: list(zip(X.clone().split(10), Y.split(10), strict=True)) for name in ("train", "validation")}
    run = small_run(network := mlp(), loss=BatchLoss(scaling), data=data)
    run.describe(), run.profile(steps=3), run.find_lr(steps=10)
    assert torch.cat([inputs for inputs, _ in data["train"]]).equal(X)
    score = run.fit(epochs=1)["scores.validation.loss"]
    assert score == pytest.approx(functional.cross_entropy(network(X / 4), Y).item())


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_replay_and_a_fork_score_the_second_network_that_the_program_has_shared(has_trained):
    def make(out):
        network, twin = mlp(), mlp()
        run = small_run(network, data={"train": (X, Y), "validation": (X, Y)}, out=out)
        run.registry["shared.twin"] = twin
        run.add_hook(lambda _: twin.load_state_dict(network.state_dict()), "copy", priority=-1)
        run.add_validation("validation", network="shared.twin")
        return run, twin

    key = "scores.validation.loss"
    run, twin = make("run")
    run.fit(epochs=4)
    logged = run.history()[key].drop_nulls().to_list()
    run, twin = (run, twin) if has_trained else make(None)
    before = copy.deepcopy(twin.state_dict())
    assert [row[key] for row in run.replay("run", 5, 15, log=key)[::5]] == logged[:3]
    run.profile(steps=3)
    torch.testing.assert_close(twin.state_dict(), before, rtol=0, atol=0)
    (fork := make("fork")[0]).fit(epochs=4, resume="run", at=12)
    assert fork.history()[key].drop_nulls().to_list() == logged


def test_a_profile_gives_a_weight_its_layout_back():
    def transpose_memory(_):
        network[0].weight.data = network[0].weight.data.t().contiguous().t()

    (run := small_run(network := mlp())).add_hook(transpose_memory, every="2 steps")
    run.profile(steps=3)
    assert network[0].weight.is_contiguous()


def test_describe_shows_the_shapes_of_a_network_that_squeezes():
    network = torch.nn.Sequential(torch.nn.Linear(6, 1), torch.nn.Linear(1, 3))
    network[1].register_forward_pre_hook(lambda _, inputs: inputs[0].squeeze()[:, None])
    assert small_run(network).describe().layers[-2][2:4] == ("1", "3")
