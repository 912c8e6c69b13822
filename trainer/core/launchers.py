"""What torchrun, SLURM's srun or our own launcher has told this process of the job. It needs no torch."""

import os
import re


def _is_srun_task() -> bool:
    """A batch script has no step of its own, and a shell from `srun --pty` is alone whatever the step's size."""
    is_task = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PROCID" in os.environ
    return is_task and "SLURM_PTY_PORT" not in os.environ


def rank_and_count() -> tuple[int, int]:
    """Returns this worker's number, and how many train together. `WORLD_SIZE` overrules what srun says."""
    if "WORLD_SIZE" in os.environ:
        count = int(os.environ["WORLD_SIZE"])
        rank = int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0)))
        return (rank, count) if count > 1 else (0, 1)
    return (int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])) if _is_srun_task() else (0, 1)


def local_rank() -> int | None:
    """Returns this worker's number on its host, or None if no launcher started it."""
    found = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID") if _is_srun_task() else None)
    return None if found is None else int(found)


def first_host(hosts: str) -> str:
    """Returns the first name in one of SLURM's lists of hosts.

    >>> first_host("rack[2-3]-gpu[08-11,14],login"), first_host("a,b")
    ('rack2-gpu08', 'a')
    """
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def meeting_address() -> str:
    """Returns where the workers meet. Under srun, the job decides what `MASTER_ADDR` and `MASTER_PORT` do not."""
    if not _is_srun_task() or {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return "env://"
    host = os.environ.get("MASTER_ADDR") or first_host(os.environ.get("SLURM_STEP_NODELIST", "localhost"))
    job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return f"tcp://{host}:{os.environ.get('MASTER_PORT') or 15000 + (job + 1009 * step) % 15000}"


def launcher_advice() -> str | None:
    """Says what to change if the signal that SLURM is often asked to send would kill torchrun."""
    handled = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGUSR1")
    if "SIGUSR1" in handled or "SLURM_JOB_ID" not in os.environ:
        return None
    return (
        "SIGUSR1 would end torchrun before this run has saved; if your job is sent it, start the workers with srun "
        f"alone, or give torchrun --signals-to-handle {handled},SIGUSR1"
    )
