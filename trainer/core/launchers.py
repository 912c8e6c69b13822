"""Reads the job's layout from the variables that torchrun, SLURM's srun or our launcher set. It needs no torch."""

import os
import re


def _is_srun_task() -> bool:
    """Returns whether srun started this process as one of several tasks.

    A batch script has no step of its own, and a shell from `srun --pty` is alone whatever the size of its step.
    """
    is_task = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PROCID" in os.environ
    return is_task and "SLURM_PTY_PORT" not in os.environ


def rank_and_world_size() -> tuple[int, int]:
    """Returns this worker's rank and the world size. `WORLD_SIZE` overrules what srun says."""
    if "WORLD_SIZE" in os.environ:
        world_size = int(os.environ["WORLD_SIZE"])
        rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
        return (rank, world_size) if world_size > 1 else (0, 1)
    if _is_srun_task():
        return int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    return 0, 1


def local_rank() -> int | None:
    """Returns this worker's rank on its host, or None if no launcher started it."""
    srun_rank = os.environ.get("SLURM_LOCALID") if _is_srun_task() else None
    rank = os.environ.get("LOCAL_RANK", srun_rank)
    return None if rank is None else int(rank)


def first_host(hosts: str) -> str:
    """Returns the first name in one of SLURM's lists of hosts.

    >>> first_host("rack[2-3]-gpu[08-11,14],login"), first_host("a,b")
    ('rack2-gpu08', 'a')
    """
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def rendezvous_url() -> str:
    """Returns the `init_method` of the process group.

    Under srun, a missing `MASTER_ADDR` or `MASTER_PORT` is derived from the job, so that all its tasks agree.
    """
    if not _is_srun_task() or {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return "env://"
    host = os.environ.get("MASTER_ADDR") or first_host(os.environ.get("SLURM_STEP_NODELIST", "localhost"))
    job = int(os.environ.get("SLURM_JOB_ID", 0))
    step = int(os.environ.get("SLURM_STEP_ID", 0))
    port = os.environ.get("MASTER_PORT") or 15000 + (job + 1009 * step) % 15000
    return f"tcp://{host}:{port}"


def torchrun_signal_warning() -> str | None:
    """Returns a warning if SIGUSR1, which SLURM is often asked to send before a time limit, would kill torchrun."""
    handled = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGUSR1")
    if "SIGUSR1" in handled or "SLURM_JOB_ID" not in os.environ:
        return None
    return (
        "SIGUSR1 would end torchrun before this run has saved; if your job is sent it, start the workers with srun "
        f"alone, or give torchrun --signals-to-handle {handled},SIGUSR1"
    )
