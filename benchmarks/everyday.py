"""Costs other than the training step: everyday.py [registry control gradients tables scaling process]."""

import functools
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import torch
from loguru import logger
from torch import nn
from workloads import FASHION, WORKLOADS, Workload, machine

import trainer

HERE = Path(__file__).parent


def seconds(function, rounds=3):
    return min(timeit.repeat(function, number=1, repeat=rounds))


def measure_process(*arguments):
    """Runs a command, and returns its seconds, its peak memory in MiB, and what it printed."""
    # The command gets a small parent, because a child's peak starts from its parent's size.
    probe = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", probe, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *printed, peak = done.stdout.splitlines()
    return time.perf_counter() - began, int(peak) / 1024, "\n".join([*done.stderr.splitlines(), *printed])


def registry(_):
    for count in (10, 10_000):
        network = nn.Sequential(*(nn.Linear(1, 1) for _ in range(count)))
        known = trainer.Registry.of(network, torch.optim.SGD(network.parameters()))
        known["shared.a.b"] = 1
        for key in ("shared.a.b", "layers.7.weight", "optimizer.lr"):
            best = min(timeit.repeat("known[key]", number=100_000, globals=locals())) * 1e4
            print(f"registry[{key!r}] among {count:,} layers: {best:.0f} ns")


def control(folder):
    tiny = WORKLOADS["tiny"]
    network = tiny.network()
    run = trainer.Trainer(
        network, tiny.optimizer_for(network), nn.CrossEntropyLoss(), {"train": tiny.data()}, out=folder / "run"
    )
    began = time.perf_counter()
    summary = run.fit(steps=500_000)
    spent = time.perf_counter() - began
    for name in ("control", "autosave"):
        print(f"hook {name}: {summary[f'run.hook_seconds.{name}'] / spent:.3%} of {spent:.1f} s on tiny")


def gradient_check(sizes):
    network = Workload(sizes, 4).network()
    x = torch.randn(4, sizes[0])
    count = sum(parameter.numel() for parameter in network.parameters())
    assert trainer.check_gradients(network, x).passed
    line = f"{count:,} parameters: check_gradients {seconds(lambda: trainer.check_gradients(network, x), 1):.2f} s"
    if count < 100_000:
        inputs = (x.double().requires_grad_(), *network.double().parameters())
        spent = seconds(lambda: torch.autograd.gradcheck(lambda x, *_: network(x), inputs), 1)
        line += f", torch's gradcheck {spent:.2f} s"
    return line


def gradients(_):
    for sizes in ((40, 60, 10), (200, 100, 10), (784, 1000, 256, 10)):
        print(gradient_check(sizes))


def scaling(_):
    """Ten times the layers, hooks or rows should cost about ten times as much."""

    def fit(layers=1, hooks=0, rows=320):
        network = trainer.Graph([{"type": "dense", "size": 4}] * layers, (4,))
        data = {"train": (torch.randn(rows, 4), torch.zeros(rows).long()), "validation": 0.2}
        run = trainer.Trainer(network, torch.optim.SGD(network.parameters()), nn.CrossEntropyLoss(), data)
        for i in range(hooks):
            options = {"reads": f"shared.n{max(i - 1, 0)}", "writes": (f"shared.n{i}", "optimizer.lr")}
            run.add_hook(lambda _: None, when="run.step > 0", **options)
        run.fit(epochs=2)

    for what, count in (("layers", 200), ("hooks", 200), ("rows", 200_000)):
        few, many = (seconds(functools.partial(fit, **{what: n}), 2) for n in (count, 10 * count))
        print(f"{count:,} {what}: {few:.2f} s; ten times as many: {many / few:.1f}x that")


def tables(folder):
    import duckdb
    import polars as pl

    from trainer.data.tables.reader import TableReader

    random = np.random.default_rng(0)
    path = folder / "large.csv"
    frame = pl.DataFrame(random.normal(size=(1_000_000, 49)).round(4))
    frame.with_columns(kind=pl.Series(random.choice(["cat", "dog"], len(frame)))).write_csv(path)
    readers = {
        "ours, to a float32 matrix": lambda: TableReader(path, "kind").read("classes"),
        "Polars read_csv": lambda: pl.read_csv(path),
        "DuckDB read_csv, to numpy": lambda: duckdb.read_csv(str(path)).fetchnumpy(),
    }
    for name, read in readers.items():
        print(f"a million rows by 50 columns ({path.stat().st_size / 2**20:.0f} MiB): {name} {seconds(read):.2f} s")
    opening = "from trainer.data.tables.reader import TableReader"
    peaks = [
        measure_process(sys.executable, "-c", code)[1]
        for code in (opening, f"{opening}; TableReader({str(path)!r}, 'kind').read('classes')")
    ]
    print(f"reading it adds {peaks[1] - peaks[0]:.0f} MiB to the peak, the mapped file included")


def whole_processes(folder):
    command = (sys.executable, "-m", "trainer")
    configs = HERE.parent / "configs"
    data = f"--set=data.folder={FASHION}"
    measure_process(*command, "init", "gpt", folder / "gpt")
    jobs = {
        "trainer --help": (*command, "--help"),
        "digits.toml": (*command, "fit", configs / "digits.toml", "--out", folder / "digits"),
        "fashion_mnist.toml": (*command, "fit", configs / "fashion_mnist.toml", "--out", folder / "f", data),
        "the same as a torch script": (sys.executable, HERE / "fashion_script.py"),
        "fashion_cnn.toml": (*command, "fit", configs / "fashion_cnn.toml", "--out", folder / "cnn", data),
        "gpt.toml": (*command, "fit", folder / "gpt/config.toml", "--out", folder / "gpt/run"),
    }
    for name, arguments in jobs.items():
        spent, _, printed = measure_process(*arguments)
        print(f"{name}: {spent:.2f} s; {' '.join(printed.splitlines()[-3:])}")


PARTS = {
    "registry": registry,
    "control": control,
    "gradients": gradients,
    "tables": tables,
    "scaling": scaling,
    "process": whole_processes,
}

if __name__ == "__main__":
    logger.remove()
    print(machine())
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch))
