"""What a run keeps by default: its peaks, every step's loss, checkpoints of its past, and what made it."""

import functools
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from eventful import events, planted
from hypothesis import given
from hypothesis import strategies as st
from support import Script, assert_near, blobs, command, config, metrics, refused, small_run, start, watch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from trainer import BatchLoss
from trainer.storage import step_log
from trainer.storage.past_checkpoints import PastCheckpoint, thinned
from trainer.storage.run_journal import read_journal
from trainer.storage.step_log import StepLog, read_steps


@pytest.mark.parametrize("engine", ["native", "hybrid", "torch"])
def test_the_gradient_norm_is_that_of_a_hand_loop_before_clipping(engine):
    x, y = blobs(50)
    make = functools.partial(nn.Sequential, nn.Unflatten(1, (2, 3, 1)))

    def network():
        torch.manual_seed(0)
        return make(nn.Conv2d(2, 4, (2, 1)), nn.Flatten(), nn.Linear(8, 3)).to(memory_format=torch.channels_last)

    def by_hand(dtype):
        norms, own = [], network().to(dtype)
        optimizer = torch.optim.SGD(own.parameters(), 0.1)
        for inputs, labels in zip(x.to(dtype).split(10), y.split(10), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(own(inputs), labels).backward()
            norms.append(nn.utils.clip_grad_norm_(own.parameters(), 0.1))
            optimizer.step()
        return torch.stack(norms)

    options = {"data": {"train": (x, y)}, "shuffle": False, "clip_norm": 0.1, "engine": engine}
    small_run(network(), lambda each: torch.optim.SGD(each, 0.1), out="fused", **options).fit(epochs=1)
    seen = watch(
        run := small_run(network(), lambda each: torch.optim.SGD(each, 0.1), **options),
        "train.grad_norm",
        every="1 step",
        reads="grads",
    )
    run.fit(epochs=1)
    assert_near(torch.tensor(seen), by_hand)
    assert read_steps(Path("fused"))[:, 1].tolist() == seen


def test_every_line_has_the_highest_loss_and_norm_since_the_line_before():
    planted("run", row=337, lr=1e-6).fit(epochs=15)
    steps = read_steps(Path("run"))
    before = 0
    for row in metrics("run"):
        for column, name in enumerate(("loss", "grad_norm")):
            since = steps[before : row["run.step"], column]
            assert (row[f"train.max_{name}"], row[f"train.max_{name}_step"]) == (
                since.max(),
                before + since.argmax() + 1,
            )
        before = row["run.step"]
    assert {row["train.max_loss_step"] for row in metrics("run") if row["train.max_loss"] > 80} == set(
        range(34, 600, 40)
    )
    assert max(row["train.loss"] for row in metrics("run")) < 3


def test_a_part_of_the_loss_keeps_the_name_grad_norm():
    def loss(network, batch):
        return {"loss": F.cross_entropy(network(batch[0]), batch[1]), "grad_norm": torch.tensor(7.0)}

    small_run(loss=BatchLoss(loss), data={"train": blobs(200)}, out="run").fit(epochs=1)
    assert {row["train.grad_norm"] for row in metrics("run")} == {7}


def test_a_run_that_ends_far_above_its_best_loss_says_so(log):
    run = small_run(data={"train": blobs(1000)}, out="run")
    run.add_hook(Script("optimizer.lr", [30.0]), every="300 steps")
    run.fit(steps=300)
    assert "far above" not in " ".join(log)
    run.fit(steps=400)
    assert any("far above" in each and "explain(" in each for each in log)


@given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from(["", "flush", "back"])), max_size=12))
def test_the_file_of_steps_has_what_was_added(tmp_path_factory, monkeypatch, actions):
    monkeypatch.setattr(step_log, "_MOST_KEPT", 16)
    monkeypatch.setattr(step_log, "_FEWEST_KEPT", 4)
    folder = tmp_path_factory.mktemp("steps")
    expected = np.zeros((0, 2), np.float32)
    (log := StepLog()).begin(folder, 0)
    for count, action in actions:
        added = np.random.default_rng(len(expected)).random((count, 2), np.float32)
        log.extend(added[:, 0], added[:, 1])
        expected = np.concatenate([expected, added])
        if action:
            log.flush()
        if action == "back":
            expected = expected[: len(expected) // 2]
            (log := StepLog()).begin(folder, len(expected), read_steps(folder))
    assert np.array_equal(log.whole(), expected) and np.array_equal(read_steps(folder), expected)


@given(st.lists(st.binary(max_size=30) | st.just(b'{"kind": "edit", "step": 3}') | st.just(b'{"step": []}')))
def test_a_damaged_journal_keeps_its_places(lines):
    text = b"".join(line.replace(b"\n", b"").replace(b"\r", b"") + b"\n" for line in lines)
    Path("journal.jsonl").write_bytes(text)
    assert [event["kind"] == "edit" for event in read_journal(Path())] == [b"edit" in line for line in lines]


@pytest.mark.parametrize("room", [1000, 6])
def test_past_checkpoints_stay_few_and_near(room):
    kept, seconds = [], 0.0
    for step in range(400):
        kept = thinned([*kept, PastCheckpoint(step, 0, seconds, 1, Path())], {0, 77}, 0.1, room)
        gaps = np.diff([each.seconds for each in kept])
        assert len(kept) <= min(room, 23) and {0, 77} & set(range(step + 1)) <= {each.step for each in kept}
        assert room < 23 or seconds < 10 or gaps.max() <= seconds / 10
        seconds += max(0.5, seconds / 20)


def test_a_run_keeps_its_past_apart_from_the_checkpoints_that_it_resumes_from():
    run = small_run(out="run")
    run.registry["hooks.past.every"] = "1 step"

    def make_each_step_take_a_second(registry):
        registry["hooks"]["past"]._no_save_until = 0
        run._session.counters.train_seconds = float(registry["run.step"])

    run.add_hook(make_each_step_take_a_second, every="1 step", priority=-1)
    run.fit(steps=60)
    assert 5 < len(list(Path("run/past").iterdir())) < 30
    assert [path.name for path in Path("run/checkpoints").glob("*.*")] == ["autosave-000000060.safetensors"]
    Path("run/checkpoints/autosave-000000060.safetensors").unlink()
    Path("run/model.safetensors").unlink()
    small_run(optimizer=lambda each: torch.optim.Adam(each, 0.5), out="run").fit(steps=2, resume=True)
    assert all(int(path.stem) <= 2 for path in Path("run/past").iterdir()) and len(read_steps(Path("run"))) == 2


def test_nothing_is_kept_beyond_its_share_of_the_disk(log):
    run = small_run(out="run")
    run.registry["hooks.past.disk_share"] = 1e-15
    run.fit(steps=3)
    assert not Path("run/past").exists() and "of the free disk" in " ".join(log)


def test_the_run_has_its_source_files_commit_and_versions():
    path = config(
        '[hooks.mine]\ntype = "mine.py:hook"',
        mine="import helping\n\ndef hook(registry):\n    pass\n",
        helping="X = 1\n",
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        subprocess.run([*git, *arguments], check=True)
    command("fit", path, "--out", "run", "--set", "run.steps=2")
    first = events("run")[0]
    assert first["git"] == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert first["versions"]["torch"] == torch.__version__
    assert {each.name: each.read_text() for each in Path("run/source").iterdir()} == {
        name: Path(name).read_text() for name in ("helping.py", "mine.py")
    }


class Rows(Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, row):
        return blobs()[0][row], row % 3


class OtherRows(Rows):
    def __getitem__(self, row):
        return blobs()[0][row] * (2 if row == 49 and not __debug__ else 1), row % 3


def loss_and_data(change):
    def plain(outputs, targets):
        """The docstring does not count."""
        return F.cross_entropy(outputs, targets)

    def renamed(x, y):
        return F.cross_entropy(x, y)

    def collate(rows):
        return torch.utils.data.default_collate(rows)

    losses = {"loss": lambda x, y: F.cross_entropy(x, y) * 10, "name": renamed}
    collates = {"collate": lambda rows: torch.utils.data.default_collate(rows[::-1][::-1])}
    loader = DataLoader(OtherRows() if change == "rows" else Rows(), 10, collate_fn=collates.get(change, collate))
    return {"loss": losses.get(change, plain), "data": {"train": loader}, "out": "run"}


@pytest.mark.parametrize(("change", "place"), [("loss", "the loss"), ("rows", "data.train"), ("collate", "data.train")])
def test_a_resume_notices_changed_code_in_the_loss_or_the_data(change, place):
    small_run(**loss_and_data(None)).fit(steps=3)
    small_run(**loss_and_data("name")).fit(steps=5, resume=True)
    with refused(f"the code of {place} has changed", 'accept_changes = "code"'):
        small_run(**loss_and_data(change)).fit(steps=7, resume=True)
    assert small_run(**loss_and_data(change), accept_changes="code").fit(steps=7, resume=True)["run.step"] == 7


def test_a_resume_notices_an_edited_constant_that_the_loss_reads(monkeypatch):
    def scaled_by(factor):
        return lambda x, y: F.cross_entropy(x, y, label_smoothing=SMOOTHING) * factor

    small_run(loss=scaled_by(1), out="run").fit(steps=3)
    small_run(loss=scaled_by(1), out="run").fit(steps=5, resume=True)
    with refused("the code of the loss has changed"):
        small_run(loss=scaled_by(20), out="run").fit(steps=7, resume=True)
    monkeypatch.setitem(globals(), "SMOOTHING", 0.2)
    with refused("the code of the loss has changed"):
        small_run(loss=scaled_by(1), out="run").fit(steps=7, resume=True)


SMOOTHING = 0.0


@pytest.mark.long
def test_a_fork_goes_on_from_a_checkpoint_with_edited_code():
    text = "import torch\ndef loss(x, y):\n    return torch.nn.functional.cross_entropy(x, y) * {}\n"
    path = config()
    source = Path(path).parent / "edited.py"
    source.write_text(text.format(1))
    command("fit", path, "--out", "run", "--set", "loss.type=edited.py:loss", "--set", "run.epochs=2")
    source.write_text(text.format(20))
    arguments = ("fork", "run", "--out", "fork", "--set", "run.epochs=3")
    for extra, code in (((), 2), (("--set", "run.accept_changes=code"), 0)):
        process = start(*arguments, *extra)
        errors = process.communicate()[1]
        assert process.returncode == code, errors
    assert metrics("fork")[-1]["run.epoch"] == 3


@given(st.lists(st.integers(0, 9) | st.sampled_from([np.inf, np.nan, None, "", [1], {}]), max_size=5))
def test_any_step_in_a_journal_is_a_whole_number_or_a_lost_event(steps):
    Path("journal.jsonl").write_text("".join(json.dumps({"kind": "edit", "step": each}) + "\n" for each in steps))
    for event, step in zip(read_journal(Path()), steps, strict=True):
        assert event["kind"] == ("edit" if type(step) is int else "lost") and type(event["step"]) is int
