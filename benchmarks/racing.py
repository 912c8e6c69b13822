"""Times training loops in turns, so that noise affects them alike."""

import os
import tempfile
import time
from contextlib import contextmanager


def race(workload, entrants, rounds, starts=None):
    """Returns each entrant's best epoch, in microseconds a step.

    `starts` gets the seconds that each one's first epoch took beyond its best: compiling, or recording.
    """
    turns = {name: turn for name, make in entrants.items() if (turn := make(workload))}
    seconds = {name: [] for name in turns}
    for _ in range(rounds + 1):
        for name, turn in turns.items():
            time.sleep(0.05)  # This lets the previous entrant's threads stop spinning.
            seconds[name].append(turn())
    if starts is not None:
        starts |= {name: max(0, each[0] - min(each[1:])) for name, each in seconds.items()}
    return {name: min(each[1:]) / workload.steps * 1e6 for name, each in seconds.items()}


@contextmanager
def empty_compile_cache():
    """Makes the times of `torch.compile` those of a first run."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        yield
