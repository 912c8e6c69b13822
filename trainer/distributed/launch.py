"""Starts local workers with torch's launcher, and tells how their job ended."""

import os
import signal
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import connection, resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessExitedException, start_processes

from trainer.core.devices import local_gpu_index
from trainer.core.errors import RunError
from trainer.core.garbage_collection import reduced_garbage_collection
from trainer.core.signals import STOP_SIGNALS
from trainer.distributed.workers import LostWorkerError

_GRACE_SECONDS = 10  # After one worker has failed, the others have this long to end by themselves.


class JobReports:
    """What the local workers have said of their job, kept as files in the folder where they meet."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def at(cls, address: str) -> "JobReports":
        return cls(Path(address.removeprefix("file:///" if os.name == "nt" else "file://")).parent)

    @property
    def address(self) -> str:
        return f"file:///{self.folder.as_posix().lstrip('/')}/meeting"

    def claim_error(self, error: Exception) -> bool:
        """Returns whether this worker should print `error`, so that the workers show each error once.

        A lost connection is mostly the result of another worker's error, so the launcher shows it if there was none.
        """
        if isinstance(error, LostWorkerError):
            self._write("lost", "\n".join(error.args))
            return False
        try:
            (self.folder / f"error-{zlib.crc32(ascii(str(error)).encode()):08x}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def unexplained_loss(self) -> LostWorkerError | None:
        path = self.folder / "lost"
        if not path.exists() or any(self.folder.glob("error-*")):
            return None
        return LostWorkerError(*path.read_text(encoding="utf-8").splitlines())

    def record_exit_code(self, rank: int, code: int) -> None:
        self._write(f"exit-{rank}", str(code))

    def exit_code(self, rank: int, process: BaseProcess) -> int:
        """Returns the code with which a worker ended its work.

        That outranks the code of its process, which gloo's threads can abort while Python is shutting down.
        """
        path = self.folder / f"exit-{rank}"
        return int(path.read_text(encoding="utf-8")) if path.exists() else process.exitcode or 0

    def _write(self, name: str, text: str) -> None:
        partial = self.folder / f".{os.getpid()}"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.folder / name)


def _run_worker(
    rank: int, count: int, threads: int, reports: JobReports, together: bool, main: Callable[..., int], *arguments: Any
) -> None:
    """Sets up a new worker process, and runs `main` in it."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # A terminal's Ctrl-C then reaches the launcher alone, which passes it on once.
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank if together else 0), WORLD_SIZE=str(count if together else 1))
    if together and (loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform)):
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
    if not together and torch.cuda.is_available():
        torch.cuda.set_device(local_gpu_index())  # The user's code may call `cuda()` itself.
    torch.set_num_threads(threads)
    with reduced_garbage_collection():
        code = main(reports.address if together else "", *arguments)
        reports.record_exit_code(rank, code or 0)
        sys.exit(code)


@contextmanager
def _forwarding_signals(processes: Sequence[BaseProcess]) -> Iterator[None]:
    def forward(number: int, _: object) -> None:
        # On Windows every process of the console gets Ctrl-C, and `os.kill` would end one before it has saved.
        if not hasattr(os, "setpgrp"):
            return
        for process in processes:
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    # Under nohup, SIGHUP stays ignored.
    forwarded = [n for n in STOP_SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) is not signal.SIG_IGN]
    old_handlers = {number: signal.signal(number, forward) for number in forwarded}
    try:
        yield
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def _wait_for_failure(processes: Sequence[BaseProcess], reports: JobReports) -> None:
    """Waits until one worker has failed, or all have ended."""
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        ready = connection.wait(running)
        ended = [running.pop(sentinel) for sentinel in list(running) if sentinel in ready]
        for rank in ended:
            processes[rank].join()
        if any(reports.exit_code(rank, processes[rank]) for rank in ended):
            return


def _job_exit_code(codes: Sequence[int], reports: JobReports) -> int:
    """Returns the job's exit code, or raises what no worker could report.

    A negative code is the signal that killed a worker. One that was killed only after another had failed has 0.
    """
    if 2 in codes:
        return 2
    for rank, code in enumerate(codes):
        if code < 0:
            raise RunError(f"worker {rank} was killed by {signal.Signals(-code).name}; start again with --resume")
    if lost := reports.unexplained_loss():
        raise lost
    # One worker's error outranks the others' 143, which would say that the run was saved.
    return 1 if 1 in codes else max(codes)


def launch(count: int, main: Callable[..., int], *arguments: Any, together: bool = True) -> int:
    """Runs `main(address, *arguments)` in `count` processes, and returns the job's exit code.

    Unless they train `together`, each is a job of its own, with no address to meet at.
    """
    threads = max(1, torch.get_num_threads() // count)
    if hasattr(signal, "pthread_sigmask"):
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        resource_tracker.ensure_running()  # Started with the signals blocked, it outlives one to the whole job.
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with tempfile.TemporaryDirectory() as folder:
        reports = JobReports(Path(folder))
        context = start_processes(_run_worker, (count, threads, reports, together, main, *arguments), count, join=False)
        with _forwarding_signals(context.processes):
            _wait_for_failure(context.processes, reports)
            is_late = [process.is_alive() for process in context.processes]
            with suppress(ProcessExitedException):  # This ends the late ones, and raises what a worker has raised.
                while not context.join(grace_period=_GRACE_SECONDS):
                    pass
        codes = [reports.exit_code(rank, process) for rank, process in enumerate(context.processes)]
        return _job_exit_code(
            [0 if late and code < 0 else code for code, late in zip(codes, is_late, strict=True)], reports
        )
