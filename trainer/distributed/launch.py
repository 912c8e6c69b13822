"""Starts local workers with torch's launcher."""

import os
import signal
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessExitedException, start_processes

from trainer.core.devices import local_gpu_index
from trainer.core.errors import RunError
from trainer.core.garbage_collection import reduced_garbage_collection
from trainer.core.signals import STOP_SIGNALS


def _run_worker(rank: int, count: int, threads: int, address: str, main: Callable[..., int], *arguments: Any) -> None:
    """Sets up a new worker process, and runs `main` in it. An empty `address` makes it a job of its own."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # A terminal's Ctrl-C then reaches the launcher alone, which passes it on once.
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank if address else 0), WORLD_SIZE=str(count if address else 1))
    if address and (loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform)):
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
    if not address and torch.cuda.is_available():
        torch.cuda.set_device(local_gpu_index())  # The user's code may call `cuda()` itself.
    torch.set_num_threads(threads)
    with reduced_garbage_collection():
        sys.exit(main(address, *arguments))


def should_report_error(address: str, error: str | None) -> bool:
    """Returns whether this worker should print `error`, so that the local workers show each error once.

    None stands for a lost connection, which is shown only if no worker has reported a cause.
    """
    folder = Path(address.removeprefix("file:///" if os.name == "nt" else "file://")).parent
    if error is None:
        time.sleep(0.5)  # The worker that failed left the others before it could say why.
        if any(folder.glob("error-*")):
            return False
    try:
        (folder / f"error-{zlib.crc32(repr(error).encode()):08x}").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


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
        address = f"file:///{Path(folder).as_posix().lstrip('/')}/meeting" if together else ""
        context = start_processes(_run_worker, (count, threads, address, main, *arguments), count, join=False)

        def forward_signal(number: int, _: object) -> None:
            # On Windows every process of the console gets Ctrl-C, and `os.kill` would end one before it has saved.
            if not hasattr(os, "setpgrp"):
                return
            for process in context.processes:
                if process.is_alive():
                    os.kill(process.pid, number)

        # Under nohup, SIGHUP stays ignored.
        forwarded = [n for n in STOP_SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) is not signal.SIG_IGN]
        old_handlers = {number: signal.signal(number, forward_signal) for number in forwarded}
        try:
            while not context.join(grace_period=10):
                pass
        except ProcessExitedException as ended:
            codes = [process.exitcode for process in context.processes]
            if ended.signal_name:
                raise RunError(
                    f"worker {ended.error_index} was killed by {ended.signal_name}; start again with --resume"
                ) from None
            # One worker's error outranks the others' 143, which would say that the run was saved.
            return next((code for code in (2, 1) if code in codes), int(ended.exit_code))
        finally:
            for number, handler in old_handlers.items():
                signal.signal(number, handler)
    return 0
