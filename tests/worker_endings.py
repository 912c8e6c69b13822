"""Workers that end in the ways that their plans name. It is run by `distributed/test_launch.py`."""

import multiprocessing.util
import os
import signal
import time

from trainer import UsageError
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
