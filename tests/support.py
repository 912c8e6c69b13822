"""Small runs and ways to compare them, for all the tests."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn

from trainer import Hook, Trainer, UsageError
from trainer.cli import main

ROOT = Path(__file__).resolve().parent.parent
CONFIGS = ROOT / "configs"
FASHION = Path("/usr/share/datasets/fashion-mnist")
COMMAND = [sys.executable, "-m", "trainer"]
needs_fashion = pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")


def blobs(rows=50, seed=0, width=6, classes=3):
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :classes].argmax(1)


def mlp(*middle, seed=0, width=6, hidden=9, outputs=3):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, hidden), *(middle or [nn.Tanh()]), nn.Linear(hidden, outputs))


def small_run(network=None, optimizer=None, loss=None, data=None, **options):
    """Five steps an epoch, unless the data or the batch size is given."""
    network = mlp() if network is None else network
    optimizer = (optimizer or (lambda parameters: torch.optim.Adam(parameters, 0.01)))(network.parameters())
    data = data or {"train": blobs(), "validation": blobs(21, 1)}
    return Trainer(network, optimizer, loss or nn.CrossEntropyLoss(), data, **{"batch_size": 10} | options)


def weights(thing):
    network = thing.registry["network.self"] if isinstance(thing, Trainer) else thing
    return {
        name: tensor.clone()
        for name, tensor in (network if isinstance(network, dict) else network.state_dict()).items()
    }


def assert_same(one, two, atol=0.0):
    torch.testing.assert_close(weights(one), weights(two), rtol=0, atol=atol)


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


class Script(Hook):
    """Writes the next of `values` to `key` each time."""

    def __init__(self, key, values):
        self.writes, self.values, self.position = (key,), list(values), 0

    def invoke(self, registry):
        registry[self.writes[0]] = self.values[min(self.position, len(self.values) - 1)]
        self.position += 1


def watch(run, key="run.step", **options):
    """A list that gets the value of `key` at each firing."""
    seen = []
    run.add_hook(lambda registry: seen.append(registry[key]), **options)
    return seen


def refused(*parts):
    """Expects a UsageError whose message has all of `parts`."""

    @contextlib.contextmanager
    def expecting():
        with pytest.raises(UsageError) as caught:
            yield
        for part in parts:
            assert part in str(caught.value)

    return expecting()


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def command(*arguments, code=0):
    """Runs `trainer` in this process."""
    result = CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def start(*arguments, **options):
    return subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True, **options)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def config(extra="", example="iris", **files):
    """An example in the current folder, with more TOML at its end and other files beside it."""
    command("init", example, ".")
    path = Path("config.toml")
    path.write_text(path.read_text() + "\n" + extra)
    for name, text in files.items():
        Path(f"{name}.py").write_text(text)
    return path
