"""A sweep survives a full disk and a damaged journal, and touches no file of the user's."""

import errno
import json
from pathlib import Path

import pytest
from support import assert_same, blobs, command, config, mlp, small_run

from trainer import RunError, load_model
from trainer.experiments import sweep
from trainer.storage import atomic

SPACE = {"optimizer.lr": {"low": 0.001, "high": 0.1}}


def make(settings, out):
    run = small_run(data={"train": blobs(), "validation": blobs(21, 1)}, epochs=3, out=out, engine="torch")
    run.registry["optimizer.lr"] = settings["optimizer.lr"]
    return run


def search(out, method="random", **options):
    return sweep(make, method=method, trials=2, space=SPACE, out=out, **options)


def assert_alike(one, other):
    assert one["sweep.failed"] == 0 and one["sweep.best.score"] == other["sweep.best.score"]
    assert_same(*(load_model(each["sweep.best.run"], mlp()).network for each in (one, other)))


@pytest.mark.parametrize("method", ["random", "population"])
@pytest.mark.parametrize("name", ["autosave", "model.safetensors"])
@pytest.mark.long
def test_a_sweep_goes_on_after_a_failed_save(method, name, monkeypatch):
    def sync(path):
        if name in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(atomic, "sync", sync)
        search("full", method)
    assert_alike(search("full", method, resume=True), search("whole", method))


def test_a_damaged_last_line_of_the_journal_costs_nothing_and_an_earlier_one_is_named():
    whole, journal = search("s"), Path("s/journal.log")
    journal.write_bytes(journal.read_bytes()[:-20] + b"\n")
    assert search("s", resume=True) == whole
    lines = journal.read_bytes().splitlines(keepends=True)
    for damaged in (b"{\n", b"[]\n", b'{"op_code": 4}\n'):
        journal.write_bytes(b"".join([*lines[:2], damaged, *lines[2:]]))
        with pytest.raises(RunError, match="journal.log is damaged"):
            search("s", resume=True)


def test_a_grid_that_is_too_large_is_refused_before_a_run_is_made():
    space = {key: {"choices": list(range(60))} for key in "abc"}
    with pytest.raises(ValueError, match="216,000 trials"):
        sweep(lambda *_: pytest.fail("a run was made"), method="grid", space=space, out="s")


@pytest.mark.long
def test_a_population_drops_only_its_own_files():
    note = Path("s/member-01-round-001/checkpoints/notes.txt")

    def noting(settings, out):
        if note.parent.exists():
            note.write_text("mine")
        return make(settings, out)

    sweep(noting, method="population", trials=2, space=SPACE, out="s")
    assert list(note.parent.iterdir()) == [note] and note.read_text() == "mine"


def test_a_resumed_sweep_keeps_the_first_commands_settings():
    path = config(example="sweep")
    command("sweep", path, "--out", "s", "--set", "sweep.trials=1", "--set", "run.epochs=1")
    command("sweep", path, "--out", "s", "--resume", "--set", "sweep.trials=2")
    command("sweep", path, "--out", "s", "--resume")
    assert [json.loads(each.read_text())["run.epoch"] for each in Path("s").glob("trial-*/summary.json")] == [1, 1]
