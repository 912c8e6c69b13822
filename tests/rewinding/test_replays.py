"""A replay shows a run's own numbers or none, and changes neither the run nor the user's objects."""

import json
import math
from pathlib import Path

import pytest
import torch
from eventful import eventful, keep_only_first_checkpoint, make_eventful_run
from support import assert_same, blobs, command, config, instruction_set, metrics, mlp, refused, small_run, weights
from torch import nn

from trainer import BatchLoss, Hook, RunError, Trainer
from trainer.native import core


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_it_gives_the_values_that_a_hook_would_have_seen(engine):
    seen = []
    run = small_run(out="run", engine=engine)
    run.add_hook(
        lambda r: seen.append(r.describe("{grads.**,activations.1,train.loss}")),
        every="1 step",
        reads=("grads.**", "activations.1"),
    )
    run.fit(steps=19)
    before = contents("run")
    rows = small_run(engine=engine).replay("run", 8, 12, ["grads", "activations.1", "train.loss"])
    assert rows == [{"step": step} | seen[step - 1] for step in range(8, 13)]
    assert contents("run") == before


def test_the_trainer_that_made_the_run_goes_on_as_if_nothing_had_happened():
    class Counting(Hook):
        every = "2 steps"

        def invoke(self, registry):
            self.seen = [*getattr(self, "seen", []), registry["run.step"]]
            registry["optimizer.lr"] = 0.1 / len(self.seen)

    def make(out):
        calls = torch.zeros(())

        def loss(network, batch):
            return nn.functional.cross_entropy(network(batch[0]) * (1 + calls.add_(0.01).clone()), batch[1])

        run = small_run(loss=BatchLoss(loss), out=out)
        run.add_hook(Counting())
        return run

    (run := make("run")).fit(steps=12)
    assert [row["train.loss"] for row in run.replay(first=5, last=5)] == [metrics("run")[0]["train.loss"]]
    assert run.explain().step is None and run.find_lr(steps=20).rates
    run.fit(steps=20)
    (whole := make("whole")).fit(steps=20)
    assert_same(run, whole)
    assert run.validate() == whole.validate()


def test_edits_and_resumes_are_in_it():
    make_eventful_run("run")
    keep_only_first_checkpoint("run")
    rows = eventful(None).replay("run", log="optimizer.lr")
    assert [row["optimizer.lr"] for row in rows] == [0.01] * 6 + [0.03] * 25 + [0.02] * 44


def test_it_fails_if_a_loss_is_not_the_logged_one():
    command("fit", config(), "--out", "run", "--set", "run.steps=30")
    rows = metrics("run")
    rows[1]["train.loss"] = math.nextafter(rows[1]["train.loss"], 9)
    Path("run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    result = command("replay", "run", "--from", 2, "--to", 25, code=1)
    assert f"at step {rows[1]['run.step']} its loss" in result.stderr and not result.stdout


def test_a_run_that_is_built_otherwise_is_told_how():
    small_run(out="run").fit(steps=9)
    with pytest.raises(RunError, match=r"not exact.*batch_size was 10 and is now 5"):
        small_run(batch_size=5).replay("run", 3, 4)


def test_another_instruction_set_is_named():
    def make(out):
        return small_run(data={"train": blobs(500)}, out=out, engine="native")

    if len(core.instruction_sets()) < 2:
        pytest.skip("the processor has only the portable kernels")
    make("run").fit(steps=50)
    with instruction_set("portable"), pytest.raises(RunError, match="another processor"):
        make(None).replay("run", 50, 50)


def test_without_the_record_of_every_step_it_goes_on_to_the_next_logged_loss():
    small_run(out="run").fit(steps=15)
    Path("run/steps.bin").unlink()
    assert [row["step"] for row in small_run().replay("run", 1, 2)] == [1, 2]
    with pytest.raises(RunError, match="at step 5 its loss"):
        small_run(batch_size=9, accumulate=1).replay("run", 1, 2)


def test_wrong_steps_and_patterns_are_refused():
    (run := small_run(out="run")).fit(steps=5)
    with refused("from 3 to 5"):
        run.replay(first=3, last=2)
    with refused("train.los"):
        run.replay(log="train.los")


def test_diff_names_edited_code_and_data():
    code = "import torch\ndef loss(outputs, targets):\n    return torch.nn.functional.cross_entropy(outputs, targets)"
    path = config(mine=code)
    settings = ("--set", "loss.type=mine.py:loss", "--set", "run.steps=9")
    command("fit", path, "--out", "one", *settings)
    assert Path("one/source/mine.py").read_text().strip() == code
    Path("mine.py").write_text(code + " * 10\n")
    table = Path("data/iris.csv")
    table.write_text(table.read_text().replace("5.1,", "5.2,"))
    command("fit", path, "--out", "two", *settings)
    found = json.loads(command("diff", "one", "two", "--json").stdout)
    assert {"mine.py", "the code of the loss"} <= found["code"].keys() and "data.train" in found["data"]
    assert found["first_step"] == 1 and not found["settings"] and not found["versions"]


def test_the_range_test_suggests_a_rate_that_trains_and_writes_nothing():
    def make(lr, **options):
        return small_run(
            optimizer=lambda each: torch.optim.SGD(each, lr), data={"train": blobs(2000)}, batch_size=50, **options
        )

    run = make(1e-5, out="run", schedule={"type": "warmup", "warmup": "1000 steps"})
    before = weights(run)
    curve = run.find_lr(high=1000)
    assert_same(run, before)
    assert run.registry["optimizer.lr"] == 1e-5 and not Path("run").exists() and len(curve.rates) < 200
    final = {factor: make(curve.suggestion * factor).fit(epochs=2)["train.epoch_loss"] for factor in (0.01, 1, 1000)}
    assert final[1] < min(final[0.01], final[1000]) / 3


def test_the_range_test_trains_on_data_that_a_hook_collects():
    def make(data):
        torch.manual_seed(0)
        return small_run(data={"train": torch.utils.data.TensorDataset(*data)}, batch_size=50)

    def collect(registry):
        for room, values in zip(registry["data.train.self"].dataset.tensors, blobs(2000), strict=True):
            room.copy_(values)

    empty = [torch.zeros_like(each) for each in blobs(2000)]
    (run := make(empty)).add_hook(collect, every="epoch start")
    run.add_hook(lambda registry: 1 / 0, "curriculum", every="epoch start", reads="scores.validation.loss")
    curve = run.find_lr()
    assert curve == make(blobs(2000)).find_lr() and curve.suggestion
    assert not any(each.any() for each in empty)


def test_the_range_test_suggests_nothing_for_noise():
    data = {"train": (torch.randn(10_000, 6), torch.randint(3, (10_000,)))}
    network = nn.Linear(6, 3)
    nn.init.zeros_(network.weight), nn.init.zeros_(network.bias)
    assert small_run(network, data=data, batch_size=50).find_lr().suggestion is None
    assert json.loads(command("find-lr", config(), "--json").stdout)["suggestion"] > 0


def test_an_iterator_that_a_replay_has_read_from_is_not_trained_on():
    def make(out):
        return small_run(data={"train": (blobs(10, seed) for seed in range(99))}, out=out)

    (parent := make("run")).fit(steps=20)
    run = make("other")
    assert len(run.replay("run", 3, 3)) == 1
    with refused("a replay has read from an iterator"):
        run.fit(steps=20)
    with refused("resume=True"):
        make("fork").fit(resume="run", at=7)
    (fork := make("fork")).fit(steps=20, resume=True)
    assert_same(fork, parent)


def test_a_run_whose_torch_scheduler_has_ended_replays_itself():
    network = mlp()
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=40)
    (run := Trainer(network, optimizer, "cross_entropy", {"train": blobs()}, schedule=schedule, out="run")).fit(
        steps=40
    )
    assert run.replay(first=10, last=10, log="train.loss")[0]["step"] == 10
