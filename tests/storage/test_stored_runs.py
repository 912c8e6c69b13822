"""Stored runs are never used wrongly in silence."""

import errno
import json
import os
import random
import shutil
import signal
import stat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_same, blobs, command, config, metrics, mlp, refused, small_run, start, until
from torch import nn

from trainer import Hook, Trainer, hooks, load_model
from trainer.storage import metrics as metrics_file


def flip(path, place=-1):
    content = bytearray(Path(path).read_bytes())
    content[place] ^= 1
    Path(path).write_bytes(content)


def test_a_model_with_any_flipped_bit_is_refused_or_unharmed():
    small_run(out="run").fit(steps=1)
    whole, expected, chooser = Path("run/model.safetensors").read_bytes(), load_model("run"), random.Random(0)
    for place in [whole.index(b"hooktrainer"), *chooser.sample(range(len(whole)), 150)]:
        Path("m.safetensors").write_bytes(whole)
        flip("m.safetensors", place)
        key = whole.index(b'"checksum"')
        if key < place <= key + 8 or whole.index(b'"format":"pt"') <= place <= whole.index(b'"format":"pt"') + 12:
            continue  # the file then has no checksum, or another value for a key that nothing reads
        with refused("m.safetensors"):
            load_model("m.safetensors", mlp())
    assert expected.input_shape == (6,)


def readers(model):
    initialiser = f'initialisers."layers.**"={{type="saved", path="{model}"}}'
    return [
        ("predict", model, "data/iris.csv", "--out", "p.csv"),
        ("score", "config.toml", model),
        ("merge", "good", model, "--out", "merged.safetensors"),
        ("maximise", model, "--target", "0", "--out", "m.npy", "--desired-cost", 9),
        ("describe", "config.toml", "--set", initialiser),
        ("get", model, "layers.*.bias"),
    ]


def test_every_reader_verifies_and_falls_back_from_a_damaged_checkpoint():
    command("fit", config("[hooks.often]\ntype = 'checkpoint'"), "--out", "good", "--set", "run.epochs=2")
    shutil.copytree("good", "bad"), shutil.copytree("good", "killed")
    flip("bad/model.safetensors")
    os.remove("killed/model.safetensors")
    newest = max(path.stem[-9:] for path in Path("killed/checkpoints").iterdir())
    for path in Path("killed/checkpoints").glob(f"*{newest}*"):
        flip(path)
    for arguments in readers("bad"):
        assert "checksum does not match; resume the run" in command(*arguments, code=2).stderr
    for arguments in readers("killed")[:-1]:
        assert "trying the checkpoint before it" in command(*arguments).stderr
    command(*readers("killed")[-1])
    assert_same(load_model("killed").network, load_model(min(Path("killed/checkpoints").glob("often*"))).network)
    flip("merged.safetensors")
    with refused("checksum"):
        load_model("merged.safetensors")


def test_a_file_without_a_checksum_opens():
    (run := small_run(out="run")).fit(steps=1)
    texts = {k: v for k, v in safe_open("run/model.safetensors", "pt").metadata().items() if k != "checksum"}
    save_file(load_file("run/model.safetensors"), "old.safetensors", texts)
    assert_same(load_model("old.safetensors").network, run)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace("setosa", "alba"), "the label 'setosa' is now 'alba'"),
        (
            lambda text: text.replace("sepal_length,sepal_width", "sepal_width,sepal_length"),
            "the column 'sepal_length'",
        ),
    ],
)
def test_the_same_numbers_under_other_names_are_refused(edit, message):
    Trainer.from_config(path := config(), out="run").fit(epochs=1)
    Path("data/iris.csv").write_text(edit(Path("data/iris.csv").read_text()))
    with refused("cannot resume", message):
        Trainer.from_config(path, out="run").fit(epochs=2, resume=True)


def encoder(activation):
    return mlp(nn.TransformerEncoderLayer(9, 1, 4, activation=activation))


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (mlp(nn.LeakyReLU(0.1)), mlp(nn.LeakyReLU(0.9))),
        lambda: (mlp(nn.GELU()), mlp(nn.GELU("tanh"))),
        lambda: (encoder("relu"), encoder("gelu")),
    ],
)
def test_another_activation_is_refused_and_the_model_kept(pair):
    first, second = pair()
    small_run(first, out="run").fit(epochs=1)
    before = Path("run/model.safetensors").read_bytes()
    with refused("cannot resume", "layers.1."):
        small_run(second, out="run").fit(epochs=1, resume=True)
    assert Path("run/model.safetensors").read_bytes() == before


def test_a_finished_run_resumed_with_another_loss_reports_no_old_score():
    small_run(out="run").fit(epochs=1)
    run = small_run(loss=nn.CrossEntropyLoss(label_smoothing=0.9), out="run")
    assert run.fit(epochs=1, resume=True)["scores.validation.loss"] == run.validate()["scores.validation.loss"]


class Odd(Hook):
    def __init__(self):
        self._later = None

    def invoke(self, registry):
        self._later = registry["shared.odd"] = object()

    def state_dict(self):
        return {"later": self._later}


def test_state_that_was_not_saved_refuses_the_resume():
    (run := small_run(out="run")).add_hook(Odd(), "it")
    run.fit(epochs=1)
    (run := small_run(out="run")).add_hook(Odd(), "it")
    with refused("lacks hooks.it,", "lacks shared.odd,"):
        run.fit(epochs=2, resume=True)


@pytest.mark.parametrize("ends", ["finished", "break"])
def test_a_capped_hook_fires_once_over_a_stop_and_its_effect_stays(ends):
    fired = []

    def halve(registry):
        fired.append(registry["run.step"])
        registry["optimizer.lr"] /= 2

    for steps in (3 if ends == "finished" else 9, 9):
        (run := small_run(out="run")).add_hook(halve, when="scores.validation.loss < 9", times=1)
        run.add_hook(hooks.Stop(), every="3 steps", times=1, enabled=ends == "break")
        run.fit(steps=steps, resume=True)
    assert fired == [3 if ends == "finished" else 5] and run.registry["optimizer.lr"] == 0.005


def make_project():
    os.makedirs("project/demo")
    os.chdir("project/demo")
    config('[initialisers]\n"layers.**.bias" = { type = "mine.py:ones" }', mine="def ones(t):\n    return t * 0 + 1")
    os.chdir("..")
    command("fit", "demo/config.toml", "--set", "run.epochs=1")


def move_project():
    os.rename("../project", "../moved")


@pytest.mark.parametrize(
    ("move", "path", "run"),
    [
        (move_project, "demo/config.toml", "001"),
        (move_project, "runs/001/config.toml", "001"),
        (lambda: os.chdir(shutil.copytree("../project", "../copy")), "demo/config.toml", "001"),
        (lambda: os.rename("demo", "renamed"), "renamed/config.toml", "001"),
        (lambda: os.rename("demo/config.toml", "demo/iris.toml"), "demo/iris.toml", "001"),
        (lambda: os.rename("runs/001", "runs/baseline"), "demo/config.toml", "baseline"),
    ],
)
def test_what_has_moved_resumes(move, path, run):
    make_project()
    move()
    assert "resuming from" in command("fit", path, "--resume", "--set", "run.epochs=2").stderr
    assert os.listdir("runs") == [run] and metrics(f"runs/{run}")[-1]["run.epoch"] == 2


def test_another_config_that_still_has_its_run_does_not_take_it():
    make_project()
    shutil.copytree("demo", "other")
    command("fit", "other/config.toml", "--resume", "--set", "run.epochs=1")
    assert sorted(os.listdir("runs")) == ["001", "002"]


LOADER = """
import time, torch
class Slow(torch.utils.data.TensorDataset):
    def __getitem__(self, row):
        time.sleep(0.002)
        return super().__getitem__(row)
def data(own):
    rows = Slow(torch.arange(800.0).view(200, 4).sin(), torch.arange(200) % 3)
    sampler = {"sampler": torch.utils.data.SubsetRandomSampler(range(200))} if own else {}
    return torch.utils.data.DataLoader(rows, 4, num_workers=2, persistent_workers=True, **sampler)
"""


@pytest.mark.parametrize(
    ("number", "own", "workers"),
    [
        (signal.SIGTERM, "true", 1),
        pytest.param(signal.SIGHUP, "false", 2, marks=pytest.mark.long),
        (signal.SIGUSR1, "false", 1),
    ],
)
def test_a_signal_to_every_process_of_the_job_saves(number, own, workers):
    Path("mine.py").write_text(LOADER)
    Path("c.toml").write_text(
        f'run.epochs = 9999\ndata.train = {{ type = "mine.py:data", own = {own} }}\nloss.type = "cross_entropy"\n'
        'layers = [{ type = "dense", size = 3 }]\noptimizer.type = "adam"\n'
    )
    job = start("fit", "c.toml", "--out", "run", "--workers", workers, start_new_session=True)
    try:
        until(lambda: os.path.exists("run/metrics.jsonl") and metrics("run"))
        session = [int(p.name) for p in Path("/proc").glob("[0-9]*") if _session_of(p) == job.pid]
        assert len(session) >= 3 * workers
        for pid in reversed(session):  # the loader's processes first, as SLURM and systemd may
            os.kill(pid, number)
        assert "Traceback" not in job.communicate(timeout=100)[1] and job.returncode == 128 + number
    finally:
        job.kill()
    step = json.loads(Path("run/summary.json").read_text())["run.step"]
    assert Path(f"run/checkpoints/autosave-{step:09d}.safetensors").exists()


def _session_of(folder):
    try:
        return os.getsid(int(folder.name))
    except OSError:
        return None


def test_a_programs_own_handler_and_nohup_stand():
    def own(*_):
        pass

    before = signal.signal(signal.SIGUSR1, own), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        (run := small_run()).add_hook(lambda _: [signal.raise_signal(n) for n in (signal.SIGUSR1, signal.SIGHUP)])
        assert run.fit(epochs=2)["run.stop_reason"] == "finished"
    finally:
        signal.signal(signal.SIGUSR1, before[0]), signal.signal(signal.SIGHUP, before[1])


def test_a_file_system_that_cannot_sync_a_directory(monkeypatch, log):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    small_run(out="run").fit(epochs=1)
    assert load_model("run").input_shape == (6,) and not any("cannot write" in line for line in log)


def test_an_unwritable_history_is_not_encoded_again_at_every_step(monkeypatch):
    encoded, dumps = [], json.dumps
    (run := small_run(out="run", data={"train": blobs()})).add_hook(hooks.Log(quiet=True), every="1 step")
    run.add_hook(lambda _: (os.remove("run/metrics.jsonl"), os.mkdir("run/metrics.jsonl")), "spoil", times=1)
    run.add_hook(lambda _: os.rmdir("run/metrics.jsonl"), "mend", every="1000 steps")
    monkeypatch.setattr(metrics_file, "monotonic", lambda: len(encoded))  # time passes by the line
    monkeypatch.setattr(metrics_file.json, "dumps", lambda row, **k: encoded.append(1) or dumps(row, **k))
    run.add_hook(lambda _: encoded.append(1), "tick", every="1 step")
    run.fit(steps=1000)
    assert len(encoded) < 6000 and metrics("run")[-1]["run.step"] == 1000 and len(metrics("run")) > 990


ROWS = st.lists(st.dictionaries(st.sampled_from(["a", "a.1", "a.2", 'b": ', "é"]), st.integers() | st.text(max_size=4)))


@given(ROWS, st.integers(1, 200), st.booleans())
def test_the_last_values_are_those_of_a_full_read(monkeypatch, rows, piece, is_torn):
    monkeypatch.setattr(metrics_file, "_CHUNK_BYTES", piece)
    rows = [{"run.step": step} | row for step, row in enumerate(rows)]
    Path("metrics.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in rows) + '{"run.step": 9, "a": ' * is_torn
    )
    assert metrics_file.last_metrics(Path()) == {k: (row["run.step"], v) for row in rows for k, v in row.items()}
