"""Runs on the stand-in device, in a process of its own. It is run by `engines/test_devices.py`."""

import copy
import functools
import math
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import stand_in
import torch
from loguru import logger
from support import CONFIGS, ROOT, blobs, mlp, small_run, weights
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer import Trainer, TrainerError, hooks, load_model, scorers
from trainer.distributed.offloading import keep_on_host

# Not `recurrent`: off the CPU, torch's GRU calls a kernel that only real devices have.
EXAMPLES = ("iris", "digits", "wdbc", "merging", "maximise", "gpt", "gan", "vae", "distillation")


OPTIMIZERS = {
    "adam": lambda p: torch.optim.Adam(p, 0.01),
    "momentum": lambda p: torch.optim.SGD(p, 0.1, 0.9),
    "fused": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    "rmsprop": lambda p: torch.optim.RMSprop(p, 0.01),  # which has no fused step
}


def on_cpu(run):
    return {name: tensor.cpu() for name, tensor in weights(run).items()}


def example(name):
    try:
        return Trainer.from_config(CONFIGS / f"{name}.toml", {"run.device": "standin", "run.steps": 3}, out=name).fit()[
            "run.step"
        ]
    except Exception as error:
        return repr(error)


def scored(device, **options):
    x, y = blobs(21, 1)
    data = {"train": blobs(), "validation": (x, y.where(torch.arange(21) % 5 > 0, -100))}
    run = small_run(
        optimizer=lambda p: torch.optim.Adagrad(p, 0.1), data=data, device=device, engine="torch", **options
    )
    for kind in (scorers.Accuracy, scorers.F1, scorers.RocAuc, scorers.LogLoss):
        run.add_scorer(kind())
    run.add_hook(hooks.Metric("layers.0.weight"))
    return {key: value for key, value in run.fit(epochs=2).items() if key.startswith(("scores.", "shared."))}, on_cpu(
        run
    )


def resumed(out, *lengths):
    def add_up(registry):
        registry["shared.sum"] = registry.get("shared.sum", 0) + registry["layers.0.bias"].detach()

    for steps in lengths:
        run = small_run(mlp(nn.Dropout()), device="standin", out=out)
        run.add_hook(add_up, every="1 step")
        run.fit(steps=steps, resume=True)
    return on_cpu(run), run.registry["shared.sum"].cpu()


def waits_in(steps, hook=None, **options):
    run = small_run(data={"train": blobs(900)}, device="standin", **options)
    if hook:
        run.add_hook(hook())
    return counted_waits(run, steps)


def counted_waits(run, steps):
    """Of a whole run. The clock stands still, because a timed hook waits for the device whenever it is due."""
    stand_in.waits.clear()
    with mock.patch("trainer.scheduling.scheduler.monotonic", lambda: 0.0):
        run.fit(steps=steps)
    return stand_in.waits.total()


def augmented_waits(steps):
    network = nn.Sequential(nn.Flatten(), mlp(width=16))
    x, y = blobs(900, width=16)
    run = small_run(network, data={"train": (x.view(-1, 1, 4, 4), y)}, device="standin", accumulate=2)
    for augmentation in (hooks.Flip(), hooks.Crop(1), hooks.Mixup()):
        run.add_hook(augmentation)
    return counted_waits(run, steps)


def bytes_made_by_a_step():
    """For each parameter, of a network whose activations are small beside its weights."""

    class Counting(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if not (func.is_view or func._schema.is_mutable):
                self.size += sum(each.nbytes for each in tree_leaves(result) if isinstance(each, torch.Tensor))
            return result

    sizes, network = [], mlp(nn.Linear(500, 500), hidden=500)
    run = small_run(network, data={"train": blobs(90)}, batch_size=1, device="standin")
    with Counting() as counting, mock.patch("trainer.scheduling.scheduler.monotonic", lambda: 0.0):
        run.add_hook(lambda _: sizes.append(counting.size), every="1 step", phase="batch", reads="run.step")
        run.fit(steps=6)
    return (sizes[-1] - sizes[-2]) / sum(each.numel() for each in network.parameters())


def too_large_for_the_device():
    with mock.patch("trainer.data.batching.datasets.data_budget_bytes", lambda _: 100):
        (run := small_run(device="standin")).fit(epochs=2)
    (resident := small_run(device="standin")).fit(epochs=2)
    return [(each.registry["data.train.self"].inputs.device.type, on_cpu(each)) for each in (run, resident)]


def kept_on_host():
    network = mlp(nn.BatchNorm1d(9)).eval()
    expected = network(blobs()[0]).detach()
    keep_on_host(network, {None: [*network[1].parameters()], network[0]: [*network[0].parameters()]}, stand_in.DEVICE)
    outputs = network(blobs()[0].to("standin")).detach().cpu()
    return [each.weight.device.type for each in network], outputs, expected


class TiedRecurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(9, 4), nn.RNN(4, 4)

    def forward(self, tokens):
        return self.cell(self.embedding(tokens))[0] @ self.embedding.weight.T


def tied_and_kept_on_host():
    network = TiedRecurrent()
    expected = network(torch.arange(5)).detach()
    keep_on_host(network, {unit: [*unit.parameters()] for unit in network.children()}, stand_in.DEVICE)
    with mock.patch.object(network.cell, "forward", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        network(torch.arange(5).to("standin"))  # This must not leave the weights looking uploaded.
    outputs = copy.deepcopy(network)(torch.arange(5).to("standin")).detach().cpu()
    return {each.device.type for each in network.parameters()}, outputs, expected


def thawed(device):
    """Returns the weights after SGD with momentum has had one layer's first gradient late."""
    network = mlp()
    network[0].requires_grad_(False)
    run = small_run(network, OPTIMIZERS["momentum"], device=device, engine="torch")
    run.add_hook(lambda _: network[0].requires_grad_(True), "thaw")
    run.fit(epochs=2)
    return on_cpu(run)


def predicted():
    Trainer.from_config(CONFIGS / "iris.toml", out="flowers").fit(epochs=1)
    models = [load_model("flowers", device=device) for device in ("standin", "cpu")]
    values = [model.predict(CONFIGS / "data/iris.csv").values for model in models]
    return next(models[0].network.parameters()).device.type, *(each.cpu() for each in values)


def gpu_checks():
    """Returns the outcome of each of `make test-gpu`'s checks."""
    sys.path.append(str(ROOT / "tests/gpu"))
    from checks import CHECKS
    from main import attempt

    return {check.__name__: attempt(functools.partial(check, torch.device("standin"))) for check in CHECKS}


def losses_read_unannounced():
    run, seen = small_run(device="standin"), []
    run.add_hook(lambda registry: seen.append(registry["train.loss"]), every="1 step", reads="layers.0.weight")
    run.fit(steps=4)
    return seen, run.registry["train.losses"].tolist()


def spoilt(device, optimizer, where):
    """Step 4 of 9 is not finite. Gives the error, the weights and the optimizer's state."""
    run = small_run(optimizer=OPTIMIZERS[optimizer], data={"train": blobs(90)}, device=device, engine="torch")

    def spoil(registry):
        registry[where] = registry[where] * (math.nan if registry["run.step"] == 3 else 1)

    phase = "loss" if where == "batch.loss" else "gradients"
    run.add_hook(spoil, every="1 step", phase=phase, reads=where, writes=where)
    try:
        run.fit(epochs=1)
    except TrainerError as error:
        states = run.registry["optimizer.self"].state_dict()["state"]
        return str(error), on_cpu(run), tree_map_only(torch.Tensor, torch.Tensor.cpu, states)


def accuracy_alone():
    scorer, shares = scorers.Accuracy(), torch.eye(3).to("standin")
    labels = [torch.tensor(each).to("standin") for each in ([0, 2, -100], [0, 1, 7])]
    stand_in.waits.clear()
    scorer.update(shares, labels[0])
    found = [stand_in.waits.total(), scorer.compute()]
    scorer.update(shares, labels[1])
    try:
        scorer.compute()
    except TrainerError as error:
        return [*found, str(error)]


if __name__ == "__main__":
    logger.remove()
    torch.set_num_threads(1)
    with stand_in.Present():
        results = {name: example(name) for name in EXAMPLES}
        results["scored"] = [scored(device, accumulate=2) for device in ("standin", "cpu")]
        results["resumed"] = [resumed("whole", 12), resumed("broken", 7, 12)]
        jobs = {
            "plain": {},
            "accumulated": {"accumulate": 2},
            "clipped": {"clip_norm": 1.0},
            "ema": {"hook": hooks.EMA},
        }
        results["waits"] = {name: [waits_in(steps, **options) for steps in (10, 30)] for name, options in jobs.items()}
        results["waits"]["augmented"] = [augmented_waits(steps) for steps in (10, 30)]
        for job in (bytes_made_by_a_step, too_large_for_the_device, kept_on_host, predicted, gpu_checks):
            results[job.__name__] = job()
        results["tied"] = tied_and_kept_on_host()
        results["thawed"] = [thawed(device) for device in ("standin", "cpu")]
        results["spoilt"] = {
            (optimizer, where): [spoilt(device, optimizer, where) for device in ("standin", "cpu")]
            for optimizer in OPTIMIZERS
            for where in ("batch.loss", "grads.0.weight")
        }
        results["losses"], results["accuracy"] = losses_read_unannounced(), accuracy_alone()
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))
