"""The page in Chromium: a history of a million steps, how soon a curve follows, and what watching costs a run."""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import machine, table

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from browser import chromium, running, watching
from support import command, until

LAST_STEP = "document.querySelector('.js-plotly-plot')?.data?.[0].x.at(-1)"
CLOCK = """
import time
def note(registry):
    with open("clock.txt", "a") as file:
        print(registry["run.step"], time.time(), file=file)
"""


def long_history(browser):
    Path("long").mkdir(), Path("long/origin.json").write_text("{}")
    losses = np.random.default_rng(0).uniform(0.5, 1, 1_000_000)
    losses[654_321] = 40
    with open("long/metrics.jsonl", "w") as file:
        for step, loss in enumerate(losses.tolist()):
            row = {"run.step": step, "run.epoch": step // 1000, "train.loss": loss, "optimizer.current_lr": 1e-3 * loss}
            print(json.dumps(row | ({} if step % 1000 else {"scores.validation.loss": loss})), file=file)
    with watching("long") as (address, server), browser.new_page() as page:
        began = time.perf_counter()
        page.goto(address)
        until(lambda: page.evaluate(LAST_STEP))
        seconds = time.perf_counter() - began
        assert page.evaluate("Math.max(...document.querySelector('.js-plotly-plot').data[0].y)") == 40
        peak = int(Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        heap = page.evaluate("performance.memory.usedJSHeapSize") / 2**20
    size = Path("long/metrics.jsonl").stat().st_size / 2**20
    return [f"A million steps ({size:.0f} MiB)", f"{seconds:.2f} s; the server {peak:.0f} MiB, the page {heap:.0f} MiB"]


def clock():
    return np.array([line.split() for line in Path("clock.txt").read_text().split("\n")[:-1]], float)


def speed(seconds=3):
    began = time.time()
    time.sleep(seconds)
    steps, times = (found := clock())[found[:, 1] > began].T
    return np.ptp(steps) / np.ptp(times)


def live(browser, turns=12):
    """The run has one thread on a core of its own, so that the browser's drawing is not counted."""
    command("init", "digits", "."), Path("clock.py").write_text(CLOCK)
    settings = ["run.epochs=100000000", "run.threads=1", "hooks.halve=none", "hooks.clock={type='clock.py:note'}"]
    with running("fit", "config.toml", "--out", "run", *(f"--set={each}" for each in settings)) as fit:
        os.sched_setaffinity(fit.pid, {OWN_CORE})
        until(Path("clock.txt").exists)
        with watching("run") as (address, _), browser.new_page() as page:
            page.goto(address)
            until(lambda: page.evaluate(LAST_STEP))
            lags = []
            for _ in range(100):
                time.sleep(0.13)
                lags.append(-np.interp(page.evaluate(LAST_STEP), *clock().T) + time.time())
            yield ["The curve is behind the run by", f"{np.median(lags):.2f} s, and at most {max(lags):.2f} s"]
            for view in ("curves", "model", "registry"):
                ratios = []
                for _ in range(turns):
                    page.goto("about:blank")
                    alone = speed()
                    page.goto(f"{address}#view={view}")
                    ratios.append(alone / speed())
                low, middle, high = (f"{each - 1:+.1%}" for each in statistics.quantiles(ratios))
                yield [f"Time of a step with {view} open", f"{middle}, with quartiles {low} and {high}"]


if __name__ == "__main__":
    print(machine(), end="\n\n")
    OWN_CORE, *others = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        with chromium() as browser:
            rows = [long_history(browser)]
        os.sched_setaffinity(0, others)
        with chromium() as browser:
            table(["", "Figure"], [*rows, *live(browser)])
