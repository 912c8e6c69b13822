"""Tries the trainer on an accelerator, and prints one table. It needs neither pytest nor a network.

`make test-gpu` runs it. With `--device cpu --brief`, it checks itself on a machine that has no accelerator.
"""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 380  # after which nothing more is begun, so that the table is there within eight minutes


def attempt(work):
    """Runs `work` in an empty folder, and returns the outcome and what it has to say."""
    from checks import NotApplicableError

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.chdir(folder):
        try:
            return "ok", work() or ""
        except NotApplicableError as reason:
            return "skipped", str(reason)
        except Exception as error:
            traceback.print_exc()
            return "FAILED", f"{type(error).__name__}: {error}".splitlines()[0][:100]


def everything(device, is_brief):
    import checks
    import timing

    for check in checks.CHECKS:
        yield check.__name__.replace("_", " "), functools.partial(check, device)
    for name in checks.EXAMPLES:
        yield f"example {name}", functools.partial(checks.example_learns, name, device, 30 if is_brief else 200)
    for job in timing.JOBS:
        sizes = (2, 4) if is_brief else (200, 128)
        yield f"speed, {job.__name__}", functools.partial(timing.compare, job, device, *sizes)


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cuda:1 or mps; by default the accelerator that torch finds")
    parser.add_argument("--brief", action="store_true", help="make only a few steps of each example and timed job")
    options = parser.parse_args()
    import torch
    from loguru import logger

    found = options.device or torch.accelerator.current_accelerator(check_available=True)
    if found is None:
        return f"torch {torch.__version__} finds no accelerator here; install a build of torch for your GPU"
    device, rows = torch.device(found), []
    tasks = list(everything(device, options.brief))
    logger.disable("trainer")
    for title, work in tasks:
        print(f"{title} …", file=sys.stderr, flush=True)
        started = time.monotonic()
        outcome, note = attempt(work) if started - began < SECONDS else ("NOT RUN", "the time was up")
        rows.append((title, outcome, f"{time.monotonic() - started:.1f}", note))
    name = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(device)}" if device.type == "cuda" else device
    print(f"\n{name}, torch {torch.__version__}, {sys.platform}, {time.monotonic() - began:.0f} s\n")
    for title, outcome, seconds, note in [("check", "outcome", "seconds", "measured"), *rows]:
        print(f"{title:42}{outcome:9}{seconds:>7}  {note}".rstrip())
    return int(any(outcome.isupper() for _, outcome, _, _ in rows))


if __name__ == "__main__":
    # A checkout that was never installed works too, in this process and in those that it starts.
    sys.path.append(str(ROOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    sys.exit(main())
