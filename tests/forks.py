"""Starts the tests' processes from a server that has done the imports, which are most of a small job's time.

`support.start` runs the command as users do, with workers that import for themselves.
"""

import functools
import multiprocessing
import pickle
from unittest import mock

from trainer.distributed import launch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["trainer.experiments", "trainer.distributed.shards", "torch._dynamo", "torchmetrics", "polars"]
)


def forked_workers():
    return mock.patch.object(
        launch, "start_processes", functools.partial(launch.start_processes, start_method="forkserver")
    )


def on_workers(count, work, folder):
    """Runs `work(address, folder)` on each worker, and returns what each left in `COUNT-RANK.results`."""
    with forked_workers():
        assert launch.launch(count, work, str(folder)) == 0
    return [pickle.loads((folder / f"{count}-{rank}.results").read_bytes()) for rank in range(count)]
