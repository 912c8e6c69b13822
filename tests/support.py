"""Small runs and ways to compare them, for all the tests."""

import contextlib
import copy
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer import Hook, Trainer, UsageError
from trainer.cli import main
from trainer.native import core

ROOT = Path(__file__).resolve().parent.parent
CONFIGS = ROOT / "configs"
FASHION = Path("/usr/share/datasets/fashion-mnist")
COMMAND = [sys.executable, "-m", "trainer"]
STOP = "trainer stop"
needs_fashion = pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
HAS_FSDP = torch.__version__ >= "2.13"
needs_fsdp = pytest.mark.skipif(not HAS_FSDP, reason="fsdp needs torch 2.13")


def blobs(rows=50, seed=0, width=6, classes=3):
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :classes].argmax(1)


def mlp(*middle, seed=0, width=6, hidden=9, outputs=3):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, hidden), *(middle or [nn.Tanh()]), nn.Linear(hidden, outputs))


def in_type(dtype, thing):
    """A copy of a module, or of nested tensors, with its floats in `dtype`."""
    if isinstance(thing, nn.Module):
        return copy.deepcopy(thing).to(dtype)
    return tree_map_only(torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, thing)


def small_run(network=None, optimizer=None, loss=None, data=None, dtype=None, **options):
    """Five steps an epoch, unless the data or the batch size is given. With `dtype`, it trains copies."""
    network = mlp() if network is None else network
    data = data or {"train": blobs(), "validation": blobs(21, 1)}
    if dtype:
        network, loss, data = (in_type(dtype, each) for each in (network, loss, data))
    optimizer = (optimizer or (lambda parameters: torch.optim.Adam(parameters, 0.01)))(network.parameters())
    return Trainer(network, optimizer, loss or nn.CrossEntropyLoss(), data, **{"batch_size": 10} | options)


def weights(thing):
    network = thing.registry["network.self"] if isinstance(thing, Trainer) else thing
    return {
        name: tensor.clone()
        for name, tensor in (network if isinstance(network, dict) else network.state_dict()).items()
    }


def assert_same(one, two):
    torch.testing.assert_close(weights(one), weights(two), rtol=0, atol=0)


def _numbers(thing):
    thing = weights(thing) if isinstance(thing, Trainer | nn.Module) else thing
    return torch.cat([torch.as_tensor(leaf, dtype=torch.float64).detach().flatten() for leaf in tree_leaves(thing)])


def assert_near(ours, reference, others=()):
    """Ours may be a small multiple as far from `reference(torch.float64)` as `reference(torch.float32)` is.

    So the bound follows the processor's rounding, and how much the job amplifies it. Torch's error counts
    as at least one rounding of the largest value, since it can be nothing by luck. Where a job amplifies
    rounding a lot, luck matters more, and the worst of `others`, further float32 results of torch's, counts.
    """
    ours, torchs, exact = _numbers(ours), *(_numbers(reference(dtype)) for dtype in (torch.float32, torch.float64))
    is_finite = exact.isfinite()
    torch.testing.assert_close(ours[~is_finite], exact[~is_finite], equal_nan=True)
    if is_finite.any():
        error, *errors = ((each - exact)[is_finite].abs().max() for each in (ours, torchs, *map(_numbers, others)))
        allowed = max(*errors, torch.finfo(torch.float32).eps * exact[is_finite].abs().max())
        assert error <= 8 * allowed, f"our error is {error:.2g}, and torch's {allowed:.2g}"


def on_torch(**length):
    """A reference for `assert_near`: the default small run on the torch engine."""

    def reference(dtype):
        (run := small_run(engine="torch", dtype=dtype)).fit(**length)
        return run

    return reference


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


@contextlib.contextmanager
def instruction_set(name):
    before = core.instruction_set()
    core.use_instruction_set(name)
    try:
        yield
    except AssertionError as error:
        error.add_note(f"instruction set: {name}")
        raise
    finally:
        core.use_instruction_set(before)


def on_each_instruction_set(check):
    """Calls `check` with each of the kernels' instruction sets, so that they can share one reference."""
    for name in core.instruction_sets():
        with instruction_set(name):
            result = check()
    return result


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


def _outcome(run, folder):
    def steady(values):
        return {
            k: v
            for k, v in values.items()
            if "seconds" not in k
            and "timing" not in k
            and k != "run.folder"
            and ".it.hook_share" not in k
            and "per_second" not in k
        }

    shared = {k: weights(v) if isinstance(v, nn.Module) else v for k, v in run.registry.select("shared.**").items()}
    texts = [steady(json.loads(Path(folder, "summary.json").read_text())), *map(steady, metrics(folder))]
    numbers = {k: v for k, v in steady(shared).items() if not isinstance(v, str | list)}
    return texts, [
        weights(run),
        load_file(f"{folder}/model.safetensors"),
        run.registry["optimizer.self"].state_dict()["state"],
        numbers,
    ]


def assert_resumes(make, breaks=(7, 10, 13), **length):
    """A run that is stopped at each of `breaks`, and made anew, ends with the bits of an unbroken one."""
    end = (whole := make("whole")).fit(**length)["run.step"]
    assert max(breaks) < end
    starts = []
    for step in (*breaks, None, None):  # a finished run resumes to the same end, too
        run = make("broken")
        run.add_hook(lambda r: starts.append((r["run.step"], *r["run.due"])), "begun", every=("start", "resume"))
        run.add_hook(
            lambda registry, step=step: step == registry["run.step"] and registry.assign("run.stop_reason", STOP),
            "break",
            every="1 step",
        )
        assert run.fit(**length, resume=True)["run.step"] == (step or end)
        with open("broken/metrics.jsonl", "a" if step else "r") as file:
            step and file.write('{"run.step": 99, "torn')
    assert starts == [(0, "start"), *((step, "resume") for step in (*breaks, end))]
    (texts, numbers), expected = _outcome(run, "broken"), _outcome(whole, "whole")
    assert texts == expected[0]
    torch.testing.assert_close(numbers, expected[1], rtol=0, atol=0)
