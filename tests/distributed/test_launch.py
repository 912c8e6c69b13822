"""How a job of local workers ends, whichever of them is first and however its process then goes down."""

import multiprocessing.util
import os
import signal
import time

import pytest
from forks import forked_workers

from trainer import UsageError
from trainer.cli.workers import run_on_workers
from trainer.core.errors import RunError
from trainer.distributed.workers import LostWorkerError


def work(address, *plans):
    for action in plans[int(os.environ["RANK"])].split():
        if action == "wait":
            time.sleep(1)
        elif action == "crash-at-exit":
            multiprocessing.util.Finalize(None, os.kill, (os.getpid(), signal.SIGKILL), exitpriority=0)
        elif action == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif action == "mistake":
            raise UsageError("no such file")
        elif action == "lose":
            raise LostWorkerError("lost touch", "connection closed")


def ending(*plans):
    with forked_workers():
        try:
            return run_on_workers(2, work, *plans)
        except RunError as error:
            return str(error)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("wait", "crash-at-exit", 0),
        ("wait lose", "crash-at-exit mistake", 2),
        ("crash-at-exit lose", "wait mistake", 2),
        ("die", "wait mistake", 2),
        ("lose", "", "lost touch\n  connection closed"),
        ("wait lose", "die", "worker 1 was killed by SIGKILL; start again with --resume"),
    ],
)
def test_the_job_ends_with_the_cause_and_not_with_its_consequences(first, second, expected):
    assert ending(first, second) == expected
