"""The page in Chromium: a history of a million steps, how soon a curve follows, and what watching costs a run."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import machine, print_table

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from browser import chromium, running, watching
from support import command, until

LOSSES = "document.querySelector('.chart:has(svg)')?.chart.figure.layers.find(each => each.key === 'train.loss')"
LAST_STEP = f"{LOSSES}?.x.at(-1)"
CLOCK = """
import time
def note(registry):
    with open("clock.txt", "a") as file:
        print(registry["run.step"], time.time(), registry["run.hook_seconds.control"], file=file)
"""


def long_history(browser):
    Path("long").mkdir()
    Path("long/origin.json").write_text(json.dumps({"format": 3, "config": None}))
    losses = np.random.default_rng(0).uniform(0.5, 1, 1_000_000)
    losses[654_321] = 40
    np.stack([losses, losses], 1).astype("<f4").tofile("long/steps.bin")
    with open("long/metrics.jsonl", "w") as file:
        for step, loss in enumerate(losses.tolist(), 1):
            row = {"run.step": step, "run.epoch": step // 1000, "train.loss": loss, "optimizer.current_lr": 1e-3 * loss}
            print(json.dumps(row | ({} if step % 1000 else {"scores.validation.loss": loss})), file=file)
    with watching("long") as (address, server), browser.new_page() as page:
        began = time.perf_counter()
        page.goto(address)
        until(lambda: page.evaluate(LAST_STEP))
        seconds = time.perf_counter() - began
        assert page.evaluate(f"Math.max(...{LOSSES}.y)") == 40
        peak = int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        heap = page.evaluate("performance.memory.usedJSHeapSize") / 2**20
    size = Path("long/metrics.jsonl").stat().st_size / 2**20
    yield [f"A million steps ({size:.0f} MiB) are drawn after", f"{seconds:.2f} s"]
    yield ["Memory", f"the server {peak:.0f} MiB, the page's scripts {heap:.0f} MiB"]


def clock():
    return np.array([line.split() for line in Path("clock.txt").read_text().split("\n")[:-1]], float)


def cost(server, seconds=15):
    """Returns the share of the run's time that goes to answering, and the share of a core that the server takes."""

    def spent():
        return sum(map(int, Path(f"/proc/{server.pid}/stat").read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK")

    _, began, before = clock()[-1]
    used = spent()
    time.sleep(seconds)
    _, ended, after = clock()[-1]
    share = (after - before) / (ended - began)
    return f"{share:.2%} of the run's time; the server {(spent() - used) / seconds:.1%} of a core"


def live(browser):
    """Yields the figures for a live run. It has a core to itself, so that the browser's drawing is not counted."""
    command("init", "digits", ".")
    Path("clock.py").write_text(CLOCK)
    settings = ["run.epochs=100000000", "run.threads=1", "hooks.halve=none", "hooks.clock={type='clock.py:note'}"]
    with running("fit", "config.toml", "--out", "run", *(f"--set={each}" for each in settings)) as fit:
        os.sched_setaffinity(fit.pid, {OWN_CORE})
        until(Path("clock.txt").exists)
        with watching("run") as (address, server), browser.new_page() as page:
            page.goto(address)
            until(lambda: page.evaluate(LAST_STEP))
            lags = []
            for _ in range(100):
                time.sleep(0.13)
                lags.append(-np.interp(page.evaluate(LAST_STEP), *clock().T[:2]) + time.time())
            yield ["The curve is behind the run by", f"{np.median(lags):.2f} s, and at most {max(lags):.2f} s"]
            for view in ("curves", "model", "registry"):
                page.goto(f"{address}#view={view}")
                yield [f"With {view} open", cost(server)]


if __name__ == "__main__":
    print(machine(), end="\n\n")
    OWN_CORE, *others = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        with chromium() as browser:
            time.sleep(3)  # a browser is busy after it starts
            rows = list(long_history(browser))
        os.sched_setaffinity(0, others)
        with chromium() as browser:
            print_table(["", "Figure"], [*rows, *live(browser)])
