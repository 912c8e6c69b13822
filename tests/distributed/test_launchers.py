"""What the variables of torchrun, srun and a sweep's launcher make of a process."""

import os
import signal
import socket
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same, config, mlp, start, until

from trainer.core import launchers
from trainer.core.devices import resolve_device

TASK = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "8"}


@pytest.mark.parametrize(
    ("variables", "place", "gpu"),
    [
        ({}, (0, 1), 0),
        (TASK, (5, 8), 1),
        (TASK | {"WORLD_SIZE": "1"}, (0, 1), 1),
        (TASK | {"SLURM_PTY_PORT": "1"}, (0, 1), 0),
        (TASK | {"RANK": "11", "LOCAL_RANK": "3", "WORLD_SIZE": "32"}, (11, 32), 3),
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, (0, 1), 0),
        ({"RANK": "0", "LOCAL_RANK": "6", "WORLD_SIZE": "1"}, (0, 1), 2),
    ],
    ids=["alone", "srun", "kept apart", "a shell", "torchrun under srun", "a batch script", "a sweep's worker"],
)
def test_a_process_knows_its_place_and_its_gpu_among_four(monkeypatch, variables, place, gpu):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert launchers.rank_and_world_size() == place and resolve_device("auto", mlp()) == torch.device("cuda", gpu)


def test_sruns_tasks_meet_on_the_first_host_and_two_steps_at_different_ports(monkeypatch):
    monkeypatch.setattr(os, "environ", TASK | {"SLURM_STEP_NODELIST": "gpu[08-11,14],login"})
    first = launchers.rendezvous_url()
    os.environ["SLURM_STEP_ID"] = "1"
    assert first == "tcp://gpu08:15007" != launchers.rendezvous_url()


@pytest.mark.parametrize(("handled", "is_advised"), [("SIGTERM,SIGINT", True), ("SIGTERM,SIGUSR1", False)])
def test_torchrun_under_slurm_is_told_how_to_survive_sigusr1(monkeypatch, handled, is_advised):
    monkeypatch.setattr(os, "environ", TASK | {"TORCHELASTIC_SIGNALS_TO_HANDLE": handled})
    assert (f"--signals-to-handle {handled},SIGUSR1" in str(launchers.torchrun_signal_warning())) == is_advised


@pytest.mark.long
def test_two_tasks_of_srun_are_one_job_which_saves_on_sigusr1():
    def srun(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            job = {"SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": str(free.getsockname()[1])}
        job |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NUM_TASKS": "2", "GLOO_SOCKET_IFNAME": "lo"}
        return [start(*arguments, env=os.environ | job | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in "01"]

    path = config()
    tasks = srun("fit", path, "--set", "run.epochs=1000000")
    until(Path("runs/001/metrics.jsonl").exists)
    for task in tasks:
        task.send_signal(signal.SIGUSR1)
    for task in tasks:
        task.communicate(timeout=120)
    (checkpoint,) = Path("runs").glob("*/checkpoints/*.safetensors")
    steps = f"run.steps={int(checkpoint.stem.rpartition('-')[2]) + 5}"
    for jobs in (
        srun("fit", path, "--resume", "--set", steps),
        [start("fit", path, "--workers", 2, "--out", "ours", "--set", steps)],
    ):
        assert all(job.communicate(timeout=120) and job.returncode == 0 for job in jobs)
    assert os.listdir("runs") == ["001"]
    assert_same(load_file("runs/001/model.safetensors"), load_file("ours/model.safetensors"))
