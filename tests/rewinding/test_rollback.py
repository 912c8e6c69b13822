"""The hook `rollback` mends what `explain` finds, also across kills and with several workers."""

import itertools
import shutil
from pathlib import Path

import eventful
import pytest
import torch
from eventful import events, planted, send, with_huge_row
from forks import on_workers
from support import HAS_FSDP, assert_near, assert_same, blobs, metrics, mlp, refused, small_run
from torch import nn

from trainer import RunError, hooks
from trainer.storage import past_checkpoints, run_journal


def mended(out, limit=10, **options):
    run = planted(out, **options)
    run.add_hook(hooks.Rollback(limit))
    return run


def without_the_batch(dtype, size=10, epochs=2):
    x, y = blobs(400)
    network = mlp(nn.ReLU()).to(dtype)
    optimizer = torch.optim.SGD(network.parameters(), 0.05)
    for _, rows in itertools.product(range(epochs), torch.arange(400).split(size)):
        if (137 if size == 10 else 155) not in rows:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x[rows].to(dtype)), y[rows]).backward()
            optimizer.step()
    return network


@pytest.mark.parametrize("value", [1e4, 3e38])
@pytest.mark.parametrize("engine", ["native", "hybrid", "torch"])
def test_the_batch_at_fault_is_left_out(engine, value, log):
    summary = (run := mended("run", value=value, engine=engine)).fit(epochs=2)
    assert_near(run, without_the_batch)
    assert (summary["run.step"], summary["run.total_steps"], summary["run.failure"]) == (78, 78, None)
    assert max(row["train.max_loss"] for row in metrics("run")) < 2
    assert sum("rolling back" in each and "row 137" in each for each in log) == 2
    assert not list(Path("run").glob("checkpoints/failed*"))
    (fork := mended("fork", value=value, engine=engine)).fit(resume="run", at=5)
    assert_same(fork, run)


def test_a_stream_leaves_its_batch_out_too():
    x, y = with_huge_row()

    def make(out):
        data = {"train": list(zip(x.split(10), y.split(10), strict=True))}
        run = small_run(mlp(nn.ReLU()), lambda each: torch.optim.SGD(each, 0.05), data=data, out=out)
        run.add_hook(hooks.Rollback())
        return run

    make("run").fit(steps=25)
    (run := make("run")).fit(epochs=2, resume=True)
    assert_near(run, without_the_batch)


def test_a_rate_that_is_too_high_is_lowered():
    x = torch.randn(400, 6)
    run = small_run(
        mlp(nn.ReLU()), lambda each: torch.optim.SGD(each, 30.0), nn.MSELoss(), {"train": (x, x[:, :3])}, out="run"
    )
    run.add_hook(hooks.Rollback())
    assert run.fit(epochs=5)["train.epoch_loss"] < 0.1 and run.registry["optimizer.lr"] < 1
    assert not any(event.get("drops") for event in events("run"))


def test_it_goes_back_at_most_limit_times(log):
    with pytest.raises(RunError, match=r"(?s)not applied.*explain"):
        mended("failing", limit=1, value=3e38).fit(epochs=2)
    assert mended("jumping", limit=1).fit(epochs=2)["run.step"] == 79
    assert "as often as it may" in " ".join(log)
    with refused("out="):
        mended(None).fit(epochs=1)


def test_a_live_edit_in_the_steps_that_are_undone_is_made_again():
    send(run := mended("run"), {16: [["set", {"optimizer.weight_decay": 0.1}]]})
    run.fit(epochs=1)
    assert run.registry["optimizer.weight_decay"] == 0.1
    assert [row["run.step"] for row in metrics("run") if "run.edited" in row] == [16]


def test_a_kill_at_any_change_of_the_folder_ends_in_the_same_bits(monkeypatch):
    def make(out):
        run = mended(out)
        run.add_hook(hooks.Checkpoint(keep=None), "often", every="4 steps")
        return run

    copies = []

    def copying(function):
        def call(*arguments, **options):
            result = function(*arguments, **options)
            if Path("whole/checkpoints").exists() and not Path("whole/summary.json").exists() and len(copies) < 40:
                copies.append(shutil.copytree("whole", f"killed-{len(copies)}", ignore=shutil.ignore_patterns(".*")))
            return result

        return call

    with monkeypatch.context() as patch:
        patch.setattr(run_journal, "write_text", copying(run_journal.write_text))
        patch.setattr("trainer.rewinding.rollback.link_or_copy", copying(shutil.copy))
        patch.setattr("trainer.rewinding.rollback.drop_later", copying(past_checkpoints.drop_later))
        send(whole := make("whole"), {16: [["set", {"optimizer.weight_decay": 0.1}]]})
        whole.fit(epochs=1)
    copies = [each for each in copies if any(event["kind"] == "edit" for event in events(each))]
    assert len(copies) >= 4
    for folder in copies:
        (resumed := make(folder)).fit(epochs=1, resume=True)
        assert_same(resumed, whole)


def test_healthy_runs_are_left_alone():
    def make(out):
        return small_run(data={"train": blobs(650)}, out=out, batch_size=16)

    (run := make("run")).add_hook(hooks.Rollback())
    run.fit(epochs=30)
    (plain := make(None)).fit(epochs=30)
    assert_same(run, plain)


@pytest.fixture(scope="module")
def on_two_workers(tmp_path_factory):
    return on_workers(2, eventful.work, tmp_path_factory.mktemp("eventful"))


@pytest.mark.long
@pytest.mark.xdist_group("eventful")
@pytest.mark.parametrize("strategy", [name for name in eventful.STRATEGIES if name != "fsdp" or HAS_FSDP])
def test_two_workers_fork_explain_and_roll_back(on_two_workers, strategy):
    for parent, forks, found in (worker[strategy] for worker in on_two_workers):
        for fork in forks:
            assert_same(fork, parent)
        assert (found["explained"].step, found["explained"].rows) == (8, [155])
        assert_same(found["spike"][0], found["failure"][0])
        assert found["spike"][1] == 19
        if strategy != "merge":
            assert_near(found["spike"][0], lambda dtype: without_the_batch(dtype, 20, 1))


def test_the_rate_is_not_lowered_for_what_a_hook_does_to_the_weights():
    def make(out):
        run = small_run(optimizer=lambda each: torch.optim.SGD(each, 0.2), data={"train": blobs(400)}, out=out)
        run.add_hook(lambda r: r["layers.2.weight"].detach().neg_(), "negate", every="150 steps", times=1)
        return run

    (run := make("run")).add_hook(hooks.Rollback())
    run.fit(steps=220)
    (plain := make(None)).fit(steps=220)
    assert_same(run, plain)
    assert [each["is_accepted"] for each in run_journal.read_journal(Path("run")) if each["kind"] == "rollback"] == [
        True
    ]
