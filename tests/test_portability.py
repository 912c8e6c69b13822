import subprocess
import sys

from support import config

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
