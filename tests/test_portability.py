"""Systems and mounts that lack what Linux and a local disk have."""

import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from support import assert_same, config, refused, small_run

from trainer import load_model
from trainer.distributed import launch, process_groups
from trainer.experiments import sweep
from trainer.storage.locks import Lock, is_held

WITHOUT_POSIX = """
import os, signal, sys, enum
import portalocker, psutil, torch._dynamo, optuna, polars, multiprocessing.resource_tracker
usual = {each.name: each.value for each in signal.Signals if each.name not in ("SIGHUP", "SIGUSR1")}
signal.Signals = enum.IntEnum("Signals", usual)
del signal.SIGHUP, signal.SIGUSR1, signal.pthread_sigmask, os.register_at_fork, os.pread, os.fork, os.sysconf
sys.modules.update({"fcntl": None, "resource": None, "trainer.native._core": None})
from trainer.cli import main
main()
"""


def test_a_sweep_needs_neither_the_kernels_nor_the_calls_that_windows_lacks():
    path = config('[sweep]\ntrials = 2\n[sweep.space]\n"optimizer.lr" = { low = 1e-3, high = 1e-1 }')
    arguments = ["sweep", path, "--set", "run.epochs=2"]
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX, *arguments], capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("the C++ kernels are not installed") == 1, done.stderr


FLOCK = "portalocker.portalocker.LOCKER"


def failing_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(("call", "number"), [("os.chmod", errno.EPERM), (FLOCK, errno.ENOSYS), (FLOCK, errno.ENOLCK)])
def test_a_run_resumes_and_keeps_others_out_on_a_mount_that_refuses(monkeypatch, call, number):
    monkeypatch.setattr(call, failing_with(number))
    leases = []
    small_run(out="run").fit(steps=3)
    (resumed := small_run(out="run")).fit(steps=7, resume=True)
    (whole := small_run()).fit(steps=7)
    assert_same(load_model("run", resumed.registry["network.self"]).network, whole)
    (run := small_run(out="live")).add_hook(lambda _: leases.extend(Path("live").glob("*.lease")), "leases")
    run.add_hook(lambda _: small_run(out="live").fit(steps=1, resume=True))
    with refused("another process is training"):
        run.fit(epochs=1)
    assert bool(leases) == (call == FLOCK) and not list(Path().glob("*/*.lease"))


def test_without_flock_a_lock_ends_with_its_process_or_when_another_host_stops_touching_it(monkeypatch):
    monkeypatch.setattr(FLOCK, failing_with(errno.ENOSYS))
    first, second = Lock(Path("lock")), Lock(Path("lock"))
    assert first.acquire(shared=True) and second.acquire(wait=False, shared=True)
    assert not Lock(Path("lock")).acquire(wait=False) and not is_held(Path("lock"))
    first.release(), second.release()
    assert first.acquire() and is_held(Path("lock"))
    (own,) = Path().glob("*.lease")
    first.release()
    (ended := subprocess.Popen(["true"])).wait()
    Path(own.name.replace(f"-{os.getpid()}-", f"-{ended.pid}-")).touch()
    assert not is_held(Path("lock"))
    (foreign := Path("lock.00000000-1-0-sole.lease")).touch()
    assert not first.acquire(wait=False)
    os.utime(foreign, (time.time() - 61,) * 2)
    assert first.acquire(wait=False) and not foreign.exists()
    first.release()


def test_no_file_is_deleted_while_it_is_open(monkeypatch):
    unlink = os.unlink

    def as_on_windows(path, **more):
        assert more or os.path.abspath(path) not in {each.path for each in psutil.Process().open_files()}
        unlink(path, **more)

    def make(settings, out):
        return small_run(optimizer=lambda p: torch.optim.SGD(p, settings.get("optimizer.lr", 0.1)), epochs=1, out=out)

    monkeypatch.setattr(os, "unlink", as_on_windows)
    assert sweep(make, trials=2, space={"optimizer.lr": {"low": 0.01, "high": 0.1}}, out="sweep")["sweep.failed"] == 0
    with refused("epochs"):
        small_run(out="never").fit()
    assert not Path("never").exists()


def test_workers_need_neither_process_groups_nor_nccl(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    monkeypatch.delattr(os, "setpgrp")
    with pytest.raises(SystemExit, match="7"):
        launch._run_worker(0, 2, torch.get_num_threads(), launch.JobReports(Path()), False, lambda _: 7)
    backends = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, **_: backends.append(backend))
    process_groups.join(f"file://{os.getcwd()}/meeting", 0, 1, 10)
    assert backends == ["gloo"]
