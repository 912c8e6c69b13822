"""No fold or trial goes on from what another has learnt."""

import copy
from pathlib import Path

import pytest
import torch
from support import assert_same, blobs, mlp, refused, weights
from torch import nn

from trainer import Trainer, hooks, load_model
from trainer.experiments import cross_validate, sweep

EXPERIMENTS = {
    "folds": lambda make: cross_validate(make, folds=3, out="all"),
    "sweep": lambda make: sweep(make, method="grid", space={"rate": {"choices": [1, 2, 3]}}, out="all"),
}


def run_of(network, settings, out, optimizer=None, **options):
    data = {"train": blobs(), "validation": {"folds": 3, "fold": settings.get("fold", 1)}}
    optimizer = optimizer or torch.optim.Adam([each for each in network.parameters() if each.requires_grad], 0.01)
    return Trainer(
        network, optimizer, "cross_entropy", data, epochs=1, out=out, engine="torch", batch_size=10, **options
    )


@pytest.mark.parametrize("experiment", EXPERIMENTS)
@pytest.mark.parametrize("part", ["network", "layer", "aliased state", "optimizer", "hook"])
def test_a_shared_part_is_refused_before_it_is_trained(experiment, part):
    network, stopper = mlp(), hooks.EarlyStop(restore_best=True)
    start, aliased, optimizer = weights(network), network.state_dict(), torch.optim.Adam(network.parameters())

    def make(settings, out):
        if part in ("aliased state", "optimizer"):
            network.load_state_dict(start if part == "optimizer" else aliased)
        own = {"layer": nn.Sequential(network[0], nn.Linear(9, 3)), "hook": mlp()}.get(part, network)
        run = run_of(own, settings, out, optimizer if part == "optimizer" else None)
        if part == "hook":
            run.add_hook(stopper)
        return run

    with refused("the runs share", "inside the function"):
        EXPERIMENTS[experiment](make)
    assert_same(network, start)
    assert not Path("all/fold-2" if (experiment, part) == ("folds", "hook") else "all").exists()


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_a_copy_of_the_last_runs_network_is_refused(experiment):
    networks = [mlp()]

    def make(settings, out):
        run = run_of(copy.deepcopy(networks[-1]), settings, out)
        run.add_hook(lambda registry: networks.append(registry["network.self"]), "keep", every="finish")
        return run

    with refused("the runs share the parameter layers."):
        EXPERIMENTS[experiment](make)
    assert len(networks) == 2


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_a_frozen_backbone_and_parts_that_are_reset_are_ordinary(experiment):
    backbone = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)).requires_grad_(False).eval()
    head = mlp()
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    start = copy.deepcopy((head.state_dict(), optimizer.state_dict()))

    def make(settings, out):
        head.load_state_dict(start[0])
        optimizer.load_state_dict(start[1])
        return run_of(nn.Sequential(backbone, head), settings, out, optimizer)

    EXPERIMENTS[experiment](make)
    last = weights(head)
    make({"fold": 3 if experiment == "folds" else 1}, None).fit()
    assert_same(head, last)


def test_a_function_that_builds_its_own_parts_is_called_once_for_each_fold():
    calls = []
    EXPERIMENTS["folds"](lambda settings, out: calls.append(settings["fold"]) or run_of(mlp(), settings, out))
    assert calls == [1, 2, 3]


def test_folds_share_one_split_whatever_torch_is_seeded_with_also_after_a_resume():
    rows = {}

    def make(settings, out):
        run = run_of(mlp(seed=settings["fold"] + len(rows)), settings, out)
        rows[out] = run.registry["data.validation.rows"].tolist()
        return run

    cross_validate(make, folds=3, out="all")
    first = dict(rows)
    assert sorted(row for each in first.values() for row in each) == list(range(50))
    Path("all/fold-3").rename("lost")
    torch.manual_seed(99)
    cross_validate(make, folds=3, out="all", resume=True)
    assert rows == first and len(load_model("all", mlp()).members) == 3


def test_folds_that_were_cut_with_different_seeds_are_refused_before_any_training():
    with refused("earlier fold", '"seed": 0'):
        cross_validate(lambda settings, out: run_of(mlp(), settings, out, seed=settings["fold"]), folds=3, out="all")
    assert not Path("all").exists()
