"""How a job of local workers ends, whichever of them is first and however its process then goes down."""

import pytest
from forks import forked_workers
from worker_endings import work

from trainer.cli.workers import run_on_workers
from trainer.core.errors import RunError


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
