"""What must hold on an accelerator. Each check takes the device, raises if it fails, and returns what it measured."""

import copy
import math
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainer import RunError, Trainer, batch_order, hooks, load_model

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
EXAMPLES = ("iris", "digits", "wdbc", "merging", "maximise", "recurrent", "gpt", "gan", "vae", "distillation")
OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-4),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9),
    "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, 0.001, eps=1e-4),
}


class NotApplicableError(Exception):
    """This machine lacks what the check needs."""


def needs_cuda(device, count=1):
    if device.type != "cuda" or torch.cuda.device_count() < count:
        raise NotApplicableError("needs CUDA" if count == 1 else f"needs {count} CUDA devices")


def pictures(rows=200):
    inputs = torch.randn(rows, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    return inputs, inputs[:, 0, :3].mean(-1).argmax(1)


def dense(hidden=32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, hidden), nn.Tanh(), nn.Linear(hidden, 3))


def convolutional():
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(288, 3)]
    return nn.Sequential(*layers)


def make_run(device, network=None, optimizer="AdamW", data=None, **options):
    network = network or dense()
    data = {"train": pictures() if data is None else data}
    options = {"batch_size": 10, "device": str(device), "seed": 0} | options
    return Trainer(network, OPTIMIZERS[optimizer](network.parameters()), nn.CrossEntropyLoss(), data, **options)


def weights(run):
    return {name: tensor.cpu().clone() for name, tensor in run.registry["network.self"].state_dict().items()}


def distance(one, two):
    return max(float((one[name].double() - two[name].double()).abs().max()) for name in one)


def follows_a_float64_loop_on_the_cpu(device):
    worst = 0.0
    for name, make_optimizer in OPTIMIZERS.items():
        (run := make_run(device, optimizer=name, tf32=False)).fit(epochs=1)
        network, (inputs, targets) = dense().double(), pictures()
        optimizer = make_optimizer(network.parameters())
        for rows in batch_order(len(inputs), 0, 0).split(10):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs[rows].double()), targets[rows]).backward()
            optimizer.step()
        error, moved = (distance(weights(run), other.state_dict()) for other in (network, dense()))
        assert error < moved / 1000, f"{name} is {error:.2g} from the loop, after moving {moved:.2g}"
        worst = max(worst, error)
    return f"at most {worst:.1e} apart"


def resumes_bit_for_bit(device):
    for out, lengths in (("whole", [50]), ("broken", [13, 31, 50])):
        for steps in lengths:
            (run := make_run(device, convolutional(), out=out)).add_hook(hooks.Flip())
            run.fit(steps=steps, resume=True)
    apart = distance(*(load_file(f"{out}/model.safetensors") for out in ("whole", "broken")))
    assert apart == 0, f"the weights are {apart:.2g} apart"


def attention_resumes_bit_for_bit(device):
    needs_cuda(device)
    for out, lengths in (("whole", [20]), ("broken", [7, 20])):
        for steps in lengths:
            torch.manual_seed(0)
            block = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
            tokens = [nn.Flatten(), nn.Unflatten(1, (64, 1)), nn.Linear(1, 32)]
            network = nn.Sequential(*tokens, block, nn.Flatten(), nn.Linear(64 * 32, 3))
            make_run(device, network, out=out, deterministic=True).fit(steps=steps, resume=True)
    apart = distance(*(load_file(f"{out}/model.safetensors") for out in ("whole", "broken")))
    assert apart == 0, f"the weights are {apart:.2g} apart"


def reads_a_stream_that_refills_one_pinned_buffer(device):
    needs_cuda(device)
    inputs, labels = pictures()

    def batches(buffer):
        for rows, targets in zip(inputs.split(10), labels.split(10), strict=True):
            yield (rows if buffer is None else buffer.copy_(rows)), targets

    runs = [make_run(device, dense(2**15), data=batches(each)) for each in (None, inputs[:10].pin_memory())]
    for run in runs:
        run.fit(steps=20)
    assert distance(*map(weights, runs)) == 0, "a batch was overwritten before the GPU had read it"


def does_not_apply_a_step_that_is_not_finite(device):
    def spoil(registry):
        registry["batch.loss"] = registry["batch.loss"] * (math.nan if registry["run.step"] == 3 else 1)

    for name in OPTIMIZERS:
        (healthy := make_run(device, optimizer=name, engine="torch")).fit(steps=3)
        run = make_run(device, optimizer=name, engine="torch", out=name)
        run.add_hook(spoil, every="1 step", phase="loss", reads="batch.loss", writes="batch.loss")
        try:
            run.fit(epochs=1)
        except RunError as error:
            assert "at step 4" in str(error), error
        else:
            raise AssertionError(f"{name} trained on")
        assert distance(weights(run), weights(healthy)) == 0, f"{name} changed the weights"
        assert all(each.name.endswith(".model.safetensors") for each in Path(name).glob("checkpoints/*"))


def never_waits_for_the_device_between_hooks(device):
    needs_cuda(device)

    def watch(registry):
        torch.cuda.set_sync_debug_mode("error" if 5 <= registry["run.step"] < 25 else "default")

    for options in ({}, {"accumulate": 2, "clip_norm": 1.0}):
        run = make_run(device, data=pictures(2000), **options)
        run.add_hook(watch, every="1 step", phase="batch", reads="run.step")
        for augmentation in (hooks.Flip(), hooks.Crop(1), hooks.Mixup()):
            run.add_hook(augmentation)
        try:
            # The clock stands still, because a timed hook does wait whenever it is due.
            with mock.patch("trainer.scheduling.scheduler.monotonic", lambda: 0.0):
                run.fit(steps=30)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def needs_no_more_memory_than_a_loop(device):
    needs_cuda(device)

    def peak(train):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train(network := dense(500_000))
        return (torch.cuda.max_memory_allocated() - before) / sum(each.numel() for each in network.parameters())

    def by_hand(network):
        optimizer, (inputs, targets) = OPTIMIZERS["AdamW"](network.to(device).parameters()), pictures(10)
        for _ in range(5):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs.to(device)), targets.to(device)).backward()
            optimizer.step()

    theirs, ours = peak(by_hand), peak(lambda network: make_run(device, network).fit(steps=5))
    measured = f"{ours:.1f} bytes a parameter, and the loop {theirs:.1f}"
    assert ours <= 1.1 * theirs, measured
    return measured


def learns_in_half_precision(device):
    losses = {}
    for precision in ("float32", "bfloat16", "float16"):
        losses[precision] = make_run(device, precision=precision).fit(epochs=3)["train.epoch_loss"]
    measured = ", ".join(f"{name} {loss:.3f}" for name, loss in losses.items())
    assert max(losses.values()) < math.log(3) / 2, measured
    return measured


def gives_one_result_wherever_the_data_is(device):
    (resident := make_run(device)).fit(epochs=2)
    with mock.patch("trainer.data.batching.datasets.data_budget_bytes", lambda _: 0):
        (too_large := make_run(device)).fit(epochs=2)
    assert too_large.registry["data.train.self"].inputs.is_cpu
    (loaded := make_run(device, data=DataLoader(Rows(*pictures()), 10, True, num_workers=2))).fit(epochs=2)
    for other in (too_large, loaded):
        assert (apart := distance(weights(resident), weights(other))) < 1e-5, f"the weights are {apart:.2g} apart"


class Rows(TensorDataset):
    """A subclass, so that it goes through a loader and is not read as arrays."""

    def __getitem__(self, row):
        return super().__getitem__(row)


def predicts_as_the_cpu_does(device):
    make_run(device, out="run").fit(epochs=1)
    models = [load_model("run", dense(), device=where) for where in (device, "cpu")]
    assert next(models[0].network.parameters()).device.type == device.type
    here, there = (model.predict(pictures()[0]).values.cpu() for model in models)
    torch.testing.assert_close(here, there)


def uses_tf32_only_when_asked(device):
    needs_cuda(device)
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise NotApplicableError("this GPU has no TF32")
    network, errors = dense(512), {}
    (exact := make_run("cpu", copy.deepcopy(network), "SGD", batch_size=100)).fit(epochs=2)
    for tf32 in (False, True):
        (run := make_run(device, copy.deepcopy(network), "SGD", batch_size=100, tf32=tf32)).fit(epochs=2)
        errors[tf32] = distance(weights(run), weights(exact))
    measured = f"{errors[False]:.1e} from the CPU without, {errors[True]:.1e} with"
    assert errors[True] > 10 * errors[False], measured
    return measured


def command(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "trainer", *map(str, arguments)], capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stderr[-500:]


def two_workers_train_as_one(device):
    needs_cuda(device, 2)
    fit = ("fit", CONFIGS / "iris.toml", "--set", "run.device=cuda", "--set", "run.steps=8")
    command(*fit, "--out", "ddp", "--workers", 2)
    command(*fit, "--out", "fsdp", "--workers", 2, "--set", "distributed.strategy=fsdp")
    apart = distance(*(load_file(f"{out}/model.safetensors") for out in ("ddp", "fsdp")))
    assert apart < 1e-4, f"ddp and fsdp are {apart:.2g} apart"
    return f"ddp and fsdp are {apart:.1e} apart"


def a_sweep_runs_on_two_workers(device):
    needs_cuda(device)
    settings = ("--set", "run.device=cuda", "--set", "sweep.trials=4", "--set", "run.epochs=6")
    command("sweep", CONFIGS / "sweep.toml", "--out", "sweep", "--workers", 2, *settings)
    assert '"sweep.failed": 0' in Path("sweep/summary.json").read_text()


def example_learns(name, device, steps):
    run = Trainer.from_config(CONFIGS / f"{name}.toml", {"run.device": str(device)}, out="run")
    summary = run.fit(steps=steps)
    losses = [row["train.loss"] for row in run.registry["run.metrics"].rows() if "train.loss" in row]
    first, last = losses[0], sum(losses[-3:]) / 3
    measured = f"loss {first:.3g} to {last:.3g} in {summary['run.step']} steps"
    assert math.isfinite(last) and (last < first or name == "gan"), measured  # A GAN's loss need not fall.
    return measured


CHECKS = (
    follows_a_float64_loop_on_the_cpu,
    resumes_bit_for_bit,
    attention_resumes_bit_for_bit,
    reads_a_stream_that_refills_one_pinned_buffer,
    does_not_apply_a_step_that_is_not_finite,
    never_waits_for_the_device_between_hooks,
    needs_no_more_memory_than_a_loop,
    learns_in_half_precision,
    gives_one_result_wherever_the_data_is,
    predicts_as_the_cpu_does,
    uses_tf32_only_when_asked,
    two_workers_train_as_one,
    a_sweep_runs_on_two_workers,
)
