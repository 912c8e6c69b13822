"""Runs on the stand-in device, in a process of its own. It is run by `engines/test_devices.py`."""

import math
import pickle
import sys
from pathlib import Path
from unittest import mock

import stand_in
import torch
from loguru import logger
from support import CONFIGS, blobs, mlp, small_run, weights
from torch import nn
from torch.utils._pytree import tree_map_only

from trainer import Trainer, TrainerError, hooks, scorers

# Not `recurrent`: off the CPU, torch's GRU calls a kernel that only real devices have.
EXAMPLES = ("iris", "digits", "wdbc", "merging", "maximise", "gpt", "gan", "vae", "distillation")


OPTIMIZERS = {
    "adam": lambda p: torch.optim.Adam(p, 0.01),
    "momentum": lambda p: torch.optim.SGD(p, 0.1, 0.9),
    "fused": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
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
    """Of a whole run. The clock stands still, because a timed hook waits for the device whenever it is due."""
    run = small_run(data={"train": blobs(900)}, device="standin", **options)
    if hook:
        run.add_hook(hook())
    stand_in.waits.clear()
    with mock.patch("trainer.scheduling.scheduler.monotonic", lambda: 0.0):
        run.fit(steps=steps)
    return stand_in.waits.total()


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
        results["spoilt"] = {
            (optimizer, where): [spoilt(device, optimizer, where) for device in ("standin", "cpu")]
            for optimizer in OPTIMIZERS
            for where in ("batch.loss", "grads.0.weight")
        }
        results["losses"], results["accuracy"] = losses_read_unannounced(), accuracy_alone()
    Path(sys.argv[1]).write_bytes(pickle.dumps(results))
