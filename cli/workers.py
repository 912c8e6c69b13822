"""Runs a command's work in this process, or in each of several workers."""

from collections.abc import Callable
from typing import Any

from trainer.cli.console import run_and_report_errors
from trainer.core.launchers import rank_and_world_size


def run_on_workers(count: int, work: Callable[..., None], *arguments: Any) -> int:
    """Calls `work(address, *arguments)`, and returns the exit code. `address` is where several workers meet."""
    if count == 1 or rank_and_world_size()[1] > 1:
        work(None, *arguments)
        return 0
    from trainer.distributed.launch import launch

    return launch(count, _worker, work, *arguments)


def _worker(address: str, work: Callable[..., None], *arguments: Any) -> int:
    """Works in one of several processes, and returns its exit code. An error that all share is printed once."""
    from trainer.core.errors import TrainerError, UsageError
    from trainer.distributed.launch import JobReports

    reports = JobReports.at(address)
    unprinted_code = 0

    def reporting() -> None:
        nonlocal unprinted_code
        try:
            work(address, *arguments)
        except TrainerError as error:
            if reports.claim_error(error):
                raise
            unprinted_code = 2 if isinstance(error, UsageError) else 1
        except Exception as error:
            reports.claim_error(error)
            error.add_note(f"on worker {rank_and_world_size()[0]}")
            raise

    return run_and_report_errors(reporting) or unprinted_code
