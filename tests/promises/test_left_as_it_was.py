"""What the manual says is left alone, or put back afterwards."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from loguru import logger
from safetensors.torch import save_file
from support import assert_same, blobs, mlp, refused, small_run, weights
from torch import nn

from trainer import Hook, fork_rng, hooks, load_model, load_weights
from trainer.mergers import AverageMerger


def test_pythons_and_numpys_generators_are_seeded_in_a_fit_and_put_back_after_it():
    def draws(outside):
        random.seed(outside), np.random.seed(outside)
        run, drawn = small_run(seed=3, engine="torch"), []
        run.add_hook(lambda _: drawn.extend([random.random(), np.random.rand()]))
        run.fit(epochs=1)
        assert random.random() == random.Random(outside).random()
        assert np.random.rand() == np.random.RandomState(outside).rand()
        return drawn

    assert draws(1) == draws(2)


def test_a_message_after_a_fit_reaches_the_users_sink_and_not_the_runs_log(log):
    small_run(out="run").fit(steps=1)
    logger.warning("afterwards")
    assert log[-1] == "afterwards" and "afterwards" not in Path("run/log.txt").read_text()


def test_the_log_can_be_silenced(log):
    logger.disable("trainer")
    try:
        small_run(mlp(nn.BatchNorm1d(9).eval()), out="run").fit(epochs=1)
    finally:
        logger.enable("trainer")
    assert not log


@pytest.mark.parametrize("call", [lambda run: run.fit(steps=1), lambda run: run.validate()], ids=["fit", "validate"])
def test_a_second_thread_is_refused_and_disturbs_nothing(call):
    other, plain, run = (small_run(mlp(nn.Dropout()), engine="torch") for _ in range(3))

    def meanwhile(_):
        with ThreadPoolExecutor(1) as pool, refused("thread"):
            pool.submit(call, other).result()

    run.add_hook(meanwhile, every="2 steps", times=1)
    run.fit(steps=4), plain.fit(steps=4)
    assert_same(run, plain)


class Drawing(Hook):
    every = "1 step"

    def invoke(self, registry):
        torch.rand(3, generator=self.generator)
        with fork_rng(1):
            torch.rand(3)


def test_a_hooks_own_generator_and_fork_rng_change_no_dropout_mask(engine):
    plain, run = (small_run(mlp(nn.Dropout()), engine=engine) for _ in range(2))
    run.add_hook(Drawing())
    run.fit(steps=4), plain.fit(steps=4)
    assert_same(run, plain)


class Noisy(nn.Module):
    def forward(self, x):
        return x + 0.1 * torch.randn_like(x)  # in evaluation mode too


@pytest.mark.parametrize("choice", ["auto", "torch"])
def test_validation_changes_neither_running_statistics_nor_trainings_random_numbers(choice):
    x, y = blobs(9, 1)
    plain, scored = (
        small_run(mlp(nn.BatchNorm1d(9), Noisy()), data={"train": blobs(), **more}, engine=choice)
        for more in ({}, {"validation": (100 * x, y)})
    )
    plain.fit(epochs=2), scored.fit(epochs=2)
    assert_same(scored, plain)


def test_explain_diff_and_find_lr_leave_the_folder_as_it_is():
    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    (run := small_run(out="run", engine="torch")).fit(steps=6)
    before = contents()
    run.explain(at=4), run.diff("run"), run.find_lr(steps=10)
    assert contents() == before


@pytest.mark.parametrize("is_passive", [True, False])
def test_a_replay_leaves_out_only_a_passive_hook(is_passive):
    def make(out):
        run = small_run(out=out, engine="torch")
        run.add_hook(Noting())
        return run

    class Noting(Hook):
        every = "1 step"

        def invoke(self, registry):
            Path("note").touch()

    Noting.is_passive = is_passive
    make("run").fit(steps=3)
    Path("note").unlink()
    make(None).replay("run", 1, 3)
    assert Path("note").exists() != is_passive


def test_weights_are_loaded_all_or_not_at_all():
    save_file(weights(mlp(seed=1, outputs=4)), "other.safetensors")
    with refused("2.weight"):
        load_weights(network := mlp(), "other.safetensors", allow_mismatch=True)
    assert_same(network, mlp())


def test_a_check_of_values_or_a_refused_update_changes_nothing():
    registry = small_run().registry
    registry.check({"optimizer.lr": 0.5})
    for call in (registry.check, registry.update):
        with refused("betas"):
            call({"optimizer.lr": 0.5, "optimizer.betas": [0.9, 2]})
    assert registry["optimizer.self"].param_groups[0]["lr"] == 0.01


def test_a_mergers_plan_changes_nothing():
    first = mlp()
    assert AverageMerger().add_entry("layers.**").plan(first, mlp(seed=1))
    assert_same(first, mlp())


def test_prune_does_nothing_outside_a_sweep():
    (run := small_run(engine="torch")).add_hook(hooks.Prune())
    assert run.fit(epochs=7)["run.stop_reason"] == "finished"


def test_the_model_is_complete_without_the_file_of_frozen_weights():
    def network(seed):
        torch.manual_seed(seed)
        return mlp(nn.Linear(600, 600), hidden=600)

    (run := small_run(network(0), frozen="layers.1", out="run", engine="torch")).fit(steps=1)
    assert list(Path("run/checkpoints/frozen").iterdir())
    shutil.move("run/model.safetensors", "alone.safetensors"), shutil.rmtree("run")
    assert_same(load_model("alone.safetensors", network(1)).network, run)


def test_a_run_opens_no_port():
    def listening():
        own = (each for each in psutil.net_connections() if each.pid == os.getpid())
        return {each.laddr for each in own if each.status == psutil.CONN_LISTEN}

    before, seen = listening(), []
    (run := small_run(out="run")).add_hook(lambda _: seen.append(listening()))
    run.fit(epochs=1)
    assert len(seen) == 1 and seen[0] <= before


def test_a_hook_that_changes_a_batch_in_place_leaves_the_users_tensors_alone(engine):
    x, y = blobs()
    run = small_run(data={"train": (x, y)}, shuffle=False, engine=engine)
    run.add_hook(lambda registry: registry["batch.inputs"].add_(1), every="1 step", phase="batch")
    run.fit(epochs=1)
    assert x.equal(blobs()[0])


def test_a_frozen_layer_is_not_moved_by_weight_decay_or_momentum(engine):
    run = small_run(optimizer=lambda each: torch.optim.AdamW(each, 0.01, weight_decay=0.5), engine=engine)
    run.fit(steps=2)
    run.registry["layers.0.frozen"] = True
    before = weights(run.registry["layers.0"])
    run.fit(steps=5)
    assert_same(run.registry["layers.0"], before)
