"""What each worker does in the distributed tests. One job runs many cases, as starting one is slow."""

import os
import pickle
import signal
from pathlib import Path

import torch
import torchmetrics
from loguru import logger
from support import HAS_FSDP, Script, blobs, mlp, small_run, watch, weights
from torch import nn

from trainer import Hook, hooks, scorers
from trainer.distributed.workers import Workers

DATA = {"train": blobs(97), "validation": blobs(101, 1), "single": blobs(1, 2)}


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1)


def scored(count, **options):
    """The same global batch of 12 whatever the count, so that the last one has a single row."""
    run = small_run(
        **{"optimizer": sgd, "data": DATA, "batch_size": 12 // count // options.get("accumulate", 1)} | options
    )
    for scorer in (
        scorers.Accuracy(),
        scorers.F1(),
        scorers.RocAuc(),
        torchmetrics.classification.MulticlassCohenKappa(3),
    ):
        run.add_scorer(scorer)
    run.add_scorer(scorers.Accuracy(), on="single")
    run.add_scorer(scorers.Recall(), every="4 steps")
    run.add_validation("late", "validation", background=True)
    summary = run.fit(epochs=2)
    return weights(run), {key: value for key, value in summary.items() if key.startswith(("scores", "train", "run.s"))}


LIKE_ONE = {
    "ddp": {},
    "accumulated": {"accumulate": 2, "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 3, 0.5]))},
    **({"fsdp": {"distributed": {"strategy": "fsdp"}}} if HAS_FSDP else {}),
    "merge": {"distributed": {"strategy": "merge", "every": "1 step"}},
    "merge on torch": {"distributed": {"strategy": "merge", "every": "1 step"}, "engine": "torch"},
}


def merging(every="4 steps", **options):
    return {"strategy": "merge", "every": every, **options}


def hooked():
    run, calls = small_run(mlp(nn.BatchNorm1d(9)), data={"train": blobs(96)}, batch_size=4, distributed=merging()), []
    run.add_hook(Script("optimizer.lr", [0.5]), every="3 steps", times=1)
    run.add_hook(
        lambda r: r.assign("layers.2.bias", 7) and calls.append(r["run.step"]),
        every="5 steps",
        times=1,
        writes="layers.2.bias",
    )
    run.add_hook(lambda r: r.assign("optimizer.eps", torch.rand(()).item() / 1e6), every="0.001 s")
    run.add_hook(hooks.Stop(), when="run.step >= 10")
    own, shown, rates = [], [], watch(run, "optimizer.lr", every="1 step", phase="batch")
    run.add_hook(lambda _: shown.append(weights(run)["0.weight"]), every="6 steps")
    run.add_hook(lambda _: own.append(weights(run)["0.weight"]), every="6 steps", scope="worker", priority=1)
    run.fit(epochs=9)
    return {
        "weights": weights(run),
        "calls": calls,
        "rates": rates,
        "own": own,
        "shown": shown,
        "eps": run.registry["optimizer.eps"],
    }


class Tally(Hook):
    every, scope, total = "1 step", "worker", 0.0

    def invoke(self, registry):
        self.total += registry["train.loss"] + float(torch.rand((), generator=self.generator))


def resumed(out, sharing, signal_at=None, rank=0):
    run = small_run(mlp(nn.Dropout()), data=DATA, batch_size=3, distributed=sharing, out=out)
    tally = run.add_hook(Tally())
    run.add_hook(hooks.EMA())
    if signal_at and run.registry["run.workers"].rank == rank:
        run.add_hook(
            lambda _: os.kill(os.getpid(), signal.SIGTERM),
            "signal",
            every=f"{signal_at} steps",
            scope="worker",
            times=1,
        )
    else:
        run.add_hook(lambda _: None, "signal", every=f"{signal_at or 99} steps", scope="worker", times=1)
    try:
        run.fit(epochs=3, resume=True)
    except SystemExit as leaving:
        return leaving.code, run.registry["run.step"]
    return weights(run), weights(run.registry["shared.ema.network"]), tally.total


SHARINGS = {
    "ddp": {},
    **({"fsdp": {"strategy": "fsdp"}} if HAS_FSDP else {}),
    "merge": merging("7 steps"),
    "diloco": merging("7 steps", outer={"type": "sgd", "lr": 0.7, "momentum": 0.9, "nesterov": True}),
    "ties": merging("1 epoch", merger={"type": "ties", "density": 0.5}, only="layers.*.weight"),
}


def regrouped():
    """With plain SGD and a round on every step, merging gives the gradient of the workers' joint batch."""
    return small_run(optimizer=sgd, data=DATA, batch_size=3, distributed=merging("1 step"), out="two")


def one_round(**options):
    run, own = (
        small_run(
            mlp(nn.BatchNorm1d(9)), data={"train": blobs(96)}, batch_size=4, distributed=merging("9 steps", **options)
        ),
        [],
    )
    run.add_hook(lambda _: own.append(weights(run)), every="3 steps", scope="worker")
    run.fit(steps=3)
    return own[0], weights(run)


def work(address, folder):
    os.chdir(folder)
    logger.remove()
    workers = Workers.connect(60, address)
    results = {name: scored(workers.count, **options) for name, options in LIKE_ONE.items()}
    if workers.count == 2:
        results["hooked"] = hooked()
        results["rounds"] = [one_round(merger="max"), one_round(outer={"type": "sgd", "lr": 0.5})]
        for name, sharing in SHARINGS.items():
            results[f"resume {name}"] = [
                resumed(f"whole {name}", sharing),
                resumed(name, sharing, 5, rank=1),
                resumed(name, sharing),
            ]
        results["to three"] = regrouped().fit(steps=5)["run.step"]
    else:
        (run := regrouped()).fit(epochs=2, resume=True)
        results["from two"] = weights(run)
    Path(f"{workers.count}-{workers.rank}.results").write_bytes(pickle.dumps(results))
    workers.leave()
    return 0
