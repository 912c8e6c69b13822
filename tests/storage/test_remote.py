"""Runs whose folder is an address. The long tests use an S3 server on loopback."""

import json
import shutil
import signal
import threading
import uuid
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, command, config, metrics, mlp, refused, small_run, start, until

from trainer import RunError, UsageError, hooks, load_model
from trainer.storage import uploads
from trainer.storage.remote import RemoteFolder, fetched_path


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """Moves the test to a machine of that name, which has its own cache."""

    def move_to(name):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))

    move_to("first")
    monkeypatch.setattr(uploads, "_RETRY_SECONDS", 0)
    return move_to


class Store(LocalFileSystem):
    """A store that shows a file while it is being written, and that can fail after so many more changes."""

    protocol = "store"
    cachable = False
    left = None
    gate = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("store://"))

    def _count(self):
        if Store.left is not None:
            Store.left -= 1
            if Store.left < 0:
                raise ConnectionError("the store is down?signature=hunter2")

    def put_file(self, source, target, **options):
        if Store.gate and ".writer" not in target:
            assert Store.gate.wait(60)
        Path(target).write_bytes(Path(source).read_bytes()[:100])
        self._count()
        shutil.copyfile(source, target)

    def rm_file(self, path):
        self._count()
        super().rm_file(path)


@pytest.fixture
def address(tmp_path, monkeypatch):
    fsspec.register_implementation("store", Store, clobber=True)
    monkeypatch.setattr(Store, "left", None)
    monkeypatch.setattr(Store, "gate", None)
    return f"store://{tmp_path}/bucket/run"


def finished(steps=20):
    (run := small_run()).fit(steps=steps)
    return run


@pytest.mark.parametrize("kind", ["store", "memory", "file"])
def test_another_machine_resumes_and_loads_from_the_address(kind, address, machine):
    address = f"memory://{uuid.uuid4().hex}/run" if kind == "memory" else address.replace("store", kind, 1)
    small_run(out=address).fit(steps=7)
    machine("second")
    with refused(f"{address} holds an earlier run"):
        small_run(out=address).fit(steps=20)
    small_run(out=address).fit(steps=20, resume=True)
    for name in ("first", "third"):
        machine(name)
        assert_same(load_model(address, mlp()).network, finished())
    assert not list(Path("third").rglob("autosave*"))
    assert_same(load_model(f"{address}/checkpoints/autosave-000000007.safetensors", mlp()).network, finished(7))
    (fork := small_run(out=f"{address}-fork")).fit(resume=address, at=3)
    assert_same(fork, finished())


def test_the_address_holds_what_the_folder_does(address):
    run = small_run(out=address)
    run.add_hook(hooks.Checkpoint(keep=1), "mine", every="3 steps")
    run.add_hook(lambda registry: registry["run.files"].wait_for_uploads(), every="4 steps")
    run.fit(steps=20)
    folder = run.registry["run.folder"]
    own, sent = (
        {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("[!.]*") if path.is_file()}
        for top in (folder, Path("bucket/run"))
    )
    assert own == sent and "checkpoints/mine-000000018.safetensors" in sent


@pytest.mark.long
def test_wherever_the_uploads_are_cut_off_the_run_resumes_exactly_and_claims_no_success(address, machine):
    def make():
        run = small_run(out=address)
        run.add_hook(hooks.Checkpoint(keep=1), "autosave", every=("4 steps", "stop"))
        return run

    make().fit(steps=7)
    shutil.copytree("bucket", "stopped")
    expected = finished()
    for changes in range(1, 30):
        shutil.rmtree("bucket")
        shutil.copytree("stopped", "bucket")
        machine(f"cut{changes}")
        Store.left = changes
        try:
            make().fit(steps=14, resume=True)
            break
        except RunError as error:
            assert "Resume it on this machine" in str(error) and "hunter2" not in str(error)
        Store.left = None
        if (summary := Path("bucket/run/summary.json")).exists():
            assert_same(load_model("bucket/run", mlp()).network, finished(json.loads(summary.read_text())["run.step"]))
        machine(f"next{changes}")
        (run := make()).fit(steps=20, resume=True)
        assert_same(run, expected)
        assert json.loads(Path("bucket/run/setup.json").read_text())["resumes"][-1] >= 7
    assert 8 < changes < 29


@pytest.mark.parametrize("is_emptied", [False, True])
def test_what_an_outage_has_left_unsent_is_sent_by_a_resume_on_that_machine(address, is_emptied):
    Store.left = 4
    with pytest.raises(RunError, match="the store is down"):
        small_run(out=address).fit(steps=20)
    Store.left = None
    if is_emptied:
        shutil.rmtree("bucket/run")
    (run := small_run(out=address)).add_hook(lambda _: 1 / 0, every="1 step")
    run.fit(steps=20, resume=True)
    assert_same(load_model("bucket/run", mlp()).network, finished())


def test_training_does_not_wait_for_the_store(address):
    Store.gate = threading.Event()
    run = small_run(out=address)
    run.add_hook(hooks.Checkpoint(), "often", every="1 step")
    run.add_hook(lambda _: until(lambda: list(Path("first").rglob(".sending-*"))), every="5 steps", times=1)
    run.add_hook(lambda _: Store.gate.set(), every="20 steps")
    assert run.fit(steps=20)["run.step"] == metrics("bucket/run")[-1]["run.step"] == 20


def test_a_run_that_has_been_taken_over_sends_nothing_more(address):
    run = small_run(out=address)
    run.add_hook(lambda _: Path("bucket/run/.writer").write_text("another"), every="start")
    with pytest.raises(RunError, match="another process has resumed"):
        run.fit(steps=5)
    assert not Path("bucket/run/model.safetensors").exists()


def test_what_cannot_be_used_is_refused_before_step_1(address):
    Store.left = 0
    with refused("cannot use store://", "the store is down"):
        small_run(out=address).fit(steps=5)
    Path("bucket/run/mine.txt").write_text("")
    with refused("holds files that are not a run's"):
        small_run(out=address)
    with refused("cannot use nowhere://a"):
        small_run(out="nowhere://a")
    for secret in ("s3://me:hunter2@bucket/run", "az://bucket/run?sig=hunter2"):
        assert (
            "hunter2"
            not in command("fit", config() if "me:" in secret else "config.toml", "--out", secret, code=2).output
        )


@given(st.lists(st.sampled_from(["/", "/", "run", "é", ".", " ", "?", "u:p@"]), max_size=5).map("".join))
def test_any_address_is_refused_or_stays_in_its_store(rest):
    try:
        folder = fetched_path(f"memory://{rest}")
    except UsageError:
        return
    with RemoteFolder.of(folder).connected() as (system, _):
        assert system.protocol == "memory"


FILES = ["metrics.jsonl", "summary.json", "a/b.txt", *(f"checkpoints/autosave-{n:09}.safetensors" for n in (1, 2))]


@settings(max_examples=settings().max_examples // 3)
@given(st.lists(st.dictionaries(st.sampled_from(FILES), st.booleans(), max_size=4), min_size=1, max_size=3))
def test_another_machine_gets_just_the_files_that_were_last_sent(machine, monkeypatch, rounds):
    def files_in(folder):
        return {path.relative_to(folder): path.read_text() for path in folder.rglob("*") if path.is_file()}

    monkeypatch.setattr("os.fsync", lambda _: None)
    machine("first")
    sender = RemoteFolder(f"memory://{uuid.uuid4().hex}/run")
    machine("second")
    for number, changes in enumerate(rounds):
        for name, is_there in (changes | {"origin.json": True}).items():
            (path := sender.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(name + "+" * number)
            if not is_there:
                path.unlink()
        uploads.upload(sender)
        assert files_in(fetched_path(sender.address)) == files_in(sender.folder)
    fsspec.filesystem("memory").rm(sender.address, recursive=True)


def test_the_commands_take_an_address(address, machine):
    command("fit", config(), "--out", address, "--set", "run.epochs=2")
    machine("second")
    command("fit", address, "--resume", "--set", "run.epochs=3")
    machine("third")
    assert json.loads(command("get", address, "run.epoch", "--json").stdout) == {"run.epoch": 3}
    assert "not being trained on this machine" in command("stop", address, code=1).output
    command("predict", address, "data/iris.csv", "--out", "a.csv")
    command("score", "config.toml", f"{address}/model.safetensors")
    command("fork", address, "--at", 2, "--out", f"{address}2")
    assert json.loads(command("diff", address, f"{address}2", "--json").stdout)["first_step"] is None
    command("merge", address, f"{address}2", "--out", "merged.safetensors")
    command("report", address, "--out", "a.html")
    assert Path("bucket/run2/summary.json").exists()


def test_a_sweep_and_folds_are_mirrored(address, machine):
    path = config('[sweep]\ntrials = 2\n[sweep.space]\n"optimizer.lr" = { low = 0.01, high = 0.1 }')
    command("sweep", path, "--out", address, "--set", "run.epochs=1")
    folds = ("--set", "data.validation={folds = 2}", "--set", "run.epochs=1")
    command("fit", path, "--out", f"{address}2", *folds)
    machine("second")
    assert [load_model(each).labels for each in (address, f"{address}2")] == [load_model("bucket/run").labels] * 2


SECRET = "k3yThatMustStayOutOfOurFiles"


@pytest.fixture
def bucket(monkeypatch):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | {"ACCESS_KEY_ID": "me", "SECRET_ACCESS_KEY": SECRET}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    system = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)
    system.mkdir("bucket")
    yield system
    server.stop()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_a_job_that_is_killed_on_one_machine_resumes_on_another_from_s3(bucket, machine):
    hook = "import os, time\ndef wait(registry):\n    while os.path.exists('hold'):\n        time.sleep(0.05)\n"
    extra = '[hooks.autosave]\nevery = ["5 epochs", "stop"]\n[hooks.wait]\ntype = "wait.py:wait"\nafter = "12 epochs"\n'
    path = config(extra, wait=hook)
    Path("hold").touch()
    job = start("fit", path, "--out", "s3://bucket/run")
    until(lambda: len(bucket.glob("bucket/run/checkpoints/autosave-*")) == 2)
    job.send_signal(signal.SIGKILL)
    job.communicate()
    Path("hold").unlink()
    assert not bucket.exists("bucket/run/summary.json")

    machine("second")
    job = start("fit", "s3://bucket/run", "--resume")
    errors = job.communicate()[1]
    assert job.returncode == 0, errors
    assert json.loads(bucket.cat("bucket/run/setup.json"))["resumes"][0] > 0
    command("fit", path, "--out", "local")
    bucket.get_file("bucket/run/model.safetensors", "fetched.safetensors")
    assert_same(load_model("fetched.safetensors").network, load_model("local").network)
    files = [bucket.cat(each) for each in bucket.find("bucket")]
    files += [each.read_bytes() for each in Path().rglob("*") if each.is_file()]
    assert not any(SECRET.encode() in each for each in files)
