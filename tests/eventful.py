"""A run in which much happens that does not follow from its start: live edits, timed hooks and resumes."""

import json
import pickle
import random
import threading
import time
from pathlib import Path

import torch
from support import HAS_FSDP, STOP, blobs, metrics, mlp, small_run, until, weights
from torch import nn

from trainer import Hook, Trainer
from trainer.distributed.workers import Workers
from trainer.hooks import Rollback
from trainer.storage import channel


class Outsider(Hook):
    """Sends live commands at given steps, as a person at another terminal would."""

    every = "1 step"
    priority = -150
    is_passive = True
    reads = ("run.step",)

    def __init__(self, commands):
        self._commands = commands

    def state_dict(self):
        return {}

    def invoke(self, registry):
        folder = registry["run.folder"]
        for request in self._commands.pop(registry["run.step"], ()):
            waiting = len(list(folder.glob("control/*.request")))
            threading.Thread(target=channel.ask, args=(folder, request)).start()
            until(lambda waiting=waiting: len(list(folder.glob("control/*.request"))) > waiting)


class Shrink(Hook):
    """Changes weights whenever its timer runs out, and sets a limit that no replay could work out."""

    every = "0.004 s"
    reads = ("layers.0.weight",)

    def invoke(self, registry):
        registry["layers.0.weight"] = registry["layers.0.weight"].detach() * 0.99
        registry["optimizer.clip_norm"] = 0.1 + time.time() % 0.1


def send(run, commands):
    run.add_hook(Outsider(commands), "outsider")
    run.registry["hooks.control.every"] = "1 step"


def eventful(out, lr=0.01, **options):
    network = mlp(nn.Dropout(0.1), nn.BatchNorm1d(9), nn.ReLU())
    data = {"train": blobs(200), "validation": blobs(21, 1)}
    optimizer = lambda parameters: torch.optim.Adam(parameters, lr)  # noqa: E731
    run = small_run(network, optimizer, data=data, out=out, seed=0, schedule={"type": "cosine"}, **options)
    run.add_hook(Shrink())
    return run


def make_eventful_run(out, **options):
    """It is stopped, resumed at another rate, finished, and trained further by the same program."""
    run = eventful(out, **options)
    send(run, {7: [["set", {"optimizer.lr": 0.03}]], 23: [["set", {"layers.4.bias": 0.5}]], 31: [["stop", None]]})
    assert run.fit(steps=50)["run.stop_reason"] == STOP
    run = eventful(out, lr=0.02, **options)
    send(run, {44: [["set", {"optimizer.weight_decay": 0.1}]]})
    run.fit(steps=60, resume=True)
    run.registry["optimizer.eps"] = 1e-3
    run.fit(steps=75)
    return run


def events(folder):
    return [json.loads(line) for line in Path(folder, "journal.jsonl").read_text().splitlines()]


def keep_only_first_checkpoint(folder):
    for path in sorted(Path(folder).glob("past/*"))[1:] + list(Path(folder).glob("checkpoints/*.*")):
        path.unlink()


def losses(folder):
    return [(row["run.step"], row["train.loss"]) for row in metrics(folder) if "train.max_loss" in row]


def with_huge_row(row=137, value=1e4):
    """That row's label is also wrong, since a row that the network gets right has no loss, however large it is."""
    x, y = blobs(400)
    x[row] = value * torch.tensor([1.0, -1, -1, 0, 0, 0])
    y[row] = 1
    return x, y


def planted(out, row=137, value=1e4, lr=0.05, **options):
    """The row is in step 14 of each epoch of one worker."""
    x, y = with_huge_row(row, value)
    options = {"batch_size": 10, "shuffle": False, "seed": 0} | options
    network = mlp(nn.ReLU())
    return Trainer(
        network, torch.optim.SGD(network.parameters(), lr), nn.CrossEntropyLoss(), {"train": (x, y)}, out=out, **options
    )


STRATEGIES = {"ddp": {}, "merge": {"strategy": "merge", "every": "4 steps"}, "fsdp": {"strategy": "fsdp"}}


def work(address, folder):
    """What two workers do, under each strategy."""
    workers = Workers.connect(60, address)
    results = {}
    for name, distributed in STRATEGIES.items():
        if name == "fsdp" and not HAS_FSDP:
            continue
        home = Path(folder, name)
        options = {"distributed": distributed}
        parent = weights(make_eventful_run(home / "parent", **options))
        if workers.rank == 0:
            keep_only_first_checkpoint(home / "parent")
        forks = []
        for at in random.Random(name).sample(range(75), 2):
            fork = eventful(home / f"fork-{at}", lr=0.01 if at < 31 else 0.02, **options)
            fork.fit(resume=home / "parent", at=at)
            forks.append(weights(fork))
        planted(home / "spike", 155, **options).fit(steps=20)
        found = {"explained": planted(None, 155, **options).explain(home / "spike")}
        for kind in ("spike", "failure"):
            mended = planted(home / f"mended-{kind}", 155, 1e4 if kind == "spike" else 3e38, **options)
            mended.add_hook(Rollback())
            mended.fit(epochs=1)
            found[kind] = (weights(mended), mended.registry["run.step"])
        results[name] = (parent, forks, found)
    Path(folder, f"2-{workers.rank}.results").write_bytes(pickle.dumps(results))
    workers.leave()
    return 0
