"""What two workers do with awkward data and objects. It is run by `distributed/test_faults.py`."""

import contextlib
import os
import pickle
from pathlib import Path
from unittest import mock

import torch
from loguru import logger
from support import HAS_FSDP, blobs, mlp, small_run, watch, weights
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from trainer import TrainerError, copy_of, hooks
from trainer.distributed import shared_memory
from trainer.distributed.shared_memory import SharedAverage
from trainer.distributed.workers import Workers
from trainer.mergers import recompute_statistics

X, Y = blobs(60)


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9)


def shard(rank):
    """The first worker has five batches, and the second two."""
    return [(X[rows], Y[rows]) for rows in (torch.arange(45).split(10), torch.arange(45, 60).split(8))[rank]]


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.heat = nn.Parameter(torch.zeros(()))

    def forward(self, outputs, targets):
        return nn.functional.cross_entropy(outputs * self.heat.exp(), targets)


class Meeting(nn.SyncBatchNorm):
    """Waits for the other workers as the real one does, which needs a GPU."""

    def forward(self, input):
        if self.training:
            distributed.all_reduce(torch.zeros(1))
        return input


def tempered(dtype=torch.float32, batch_size=5):
    loss, network = Tempered().to(dtype), mlp().to(dtype)
    data, optimizer = {"train": (X.to(dtype), Y)}, lambda own: sgd([*own, loss.heat])
    small_run(network, optimizer, loss, data, batch_size=batch_size, engine="torch").fit(epochs=2)
    return [weights(network), loss.heat.detach()]


def line_search(batch_size=15):
    def optimizer(parameters):
        return torch.optim.LBFGS(parameters, max_iter=4, line_search_fn="strong_wolfe")

    run = small_run(optimizer=optimizer, data={"train": (X, Y)}, dtype=torch.float64, batch_size=batch_size)
    run.fit(epochs=1)
    return weights(run)


def sharded(rank):
    rows, found = TensorDataset(X, Y), {}
    loaders = {name: DataLoader(rows, 5, sampler=DistributedSampler(rows)) for name in ("train", "validation")}
    summary = (run := small_run(data=loaders)).fit(epochs=1)
    found["sampler"] = (
        summary["run.samples"],
        summary["run.total_steps"],
        summary["scores.validation.loss"],
        weights(run),
    )
    for name, data, epochs in (("list", shard(rank), 2), ("iterator", iter(shard(rank)), 1), ("same", shard(0), 1)):
        found[name] = (
            (run := small_run(None, sgd, data={"train": data})).fit(epochs=epochs)["run.samples"],
            weights(run),
        )
    for steps in (1, 3, 5, 10):
        (run := small_run(None, sgd, data={"train": shard(rank)}, out="shards")).fit(steps=steps, resume=True)
    found["resumed"] = weights(run)
    try:
        small_run(data={"train": (X[: 40 + rank], Y[: 40 + rank])})
    except TrainerError as error:
        found["arrays"] = str(error)
    return found


def parametrised():
    def publish(registry):
        registry["shared.twin"] = copy_of(registry["network.self"])

    for epochs in (1, 2):
        run = small_run(nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), out="normed")
        run.add_hook(hooks.EMA()), run.add_hook(publish)
        run.fit(epochs=epochs, resume=True)
    return [weights(run.registry[key]) for key in ("network.self", "shared.twin", "shared.ema.network")]


@mock.patch.object(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", mock.Mock())  # it wants a GPU
def synchronised(rank):
    network = mlp(Meeting(9, affine=False))
    steps = small_run(network, data={"train": blobs(23)}, batch_size=4, accumulate=2, engine="torch").fit(epochs=2)[
        "run.step"
    ]
    if rank == 0:
        recompute_statistics(network, [X])
    return steps, float(network[1].running_mean.abs().sum())


def meddled(strategy):
    """A global hook that declares nothing, and goes round the registry."""
    network = mlp(nn.Dropout(0.1))
    network[0].register_buffer("mark", torch.ones(1))
    idle = nn.Parameter(torch.ones(1))
    run = small_run(
        network, lambda own: torch.optim.AdamW([*own, idle], 0.1), distributed={"strategy": strategy}, frozen="layers.0"
    )

    def meddle(registry):
        network[2].weight.data.clamp_(-0.05, 0.05)
        network[0].requires_grad_(True), network[1].eval()
        registry["layers.0.mark"] = torch.tensor([5.0])

    run.add_hook(meddle, every="1 step")
    modes = watch(run, "layers.1", scope="worker", every="2 steps")
    run.fit(steps=4)
    return weights(run), modes[0].training, idle.item()


def with_moments_reset(strategy="ddp", batch_size=5):
    def reset(registry):
        for state in registry["optimizer.self"].state.values():
            state["momentum_buffer"].zero_()

    run = small_run(None, sgd, data={"train": (X, Y)}, batch_size=batch_size, distributed={"strategy": strategy})
    run.add_hook(reset, every="3 steps")
    try:
        run.fit(steps=8)
    except TrainerError as error:
        return str(error)
    return weights(run)


def padded_tokens(batch_size=5):
    """The loss is the user's own, and the workers' batches have different numbers of labels."""
    torch.manual_seed(0)
    tokens = torch.randint(5, (20, 6))
    labels = tokens.where(torch.rand(20, 6) < torch.rand(20, 1) + 0.2, -100)

    def loss(outputs, targets):
        return nn.functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())

    run = small_run(nn.Embedding(5, 5), sgd, loss, {"train": (tokens, labels)}, batch_size=batch_size)
    run.fit(epochs=2)
    return weights(run)


class Pooled(nn.Sequential):
    def forward(self, x):
        return super().forward(x).mean(1)


def ragged():
    """Only the first worker sees so many lengths that it leaves the hybrid engine."""
    batches = [(torch.randn(4, n, 6), Y[:4]) for length in range(2, 72) for n in (length, 2)]
    network = Pooled(nn.Linear(6, 8), *(layer for _ in range(4) for layer in (nn.ReLU(), nn.Linear(8, 8))))
    run = small_run(network, data={"train": iter(batches)})
    return run.fit(epochs=1)["run.engine"], weights(run)


def failure(loss):
    run = small_run(loss=loss)
    try:
        run.fit(epochs=1)
    except Exception as error:
        return type(error).__name__, all(each.isfinite().all() for each in weights(run).values())


def embedded(batch_size=5, sparse=False):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Embedding(9, 5, sparse=sparse), nn.Flatten(), nn.Linear(30, 3))
    data = {"train": (X.abs().mul(3).long().clamp(max=8), Y)}
    (run := small_run(network, sgd, data=data, batch_size=batch_size)).fit(epochs=1)
    return weights(run)


def exchanges():
    """Returns the weights, and whether shared memory was used, for each way in which gradients can travel."""
    ways = {
        "in pieces": mock.patch.object(shared_memory, "_SLOT_BYTES", 72),
        "sparse": contextlib.nullcontext(),
        "another host": mock.patch.object(os, "readlink", os.readlink if os.environ["RANK"] == "0" else str),
    }
    found = {}
    for name, patch in ways.items():
        waits = mock.patch.object(
            SharedAverage, "_wait_for_all", autospec=True, side_effect=SharedAverage._wait_for_all
        )
        with patch, waits as waited:
            found[name] = embedded(sparse=name == "sparse"), waited.called
    return found


def work(address, folder):
    os.chdir(folder)
    logger.remove()
    distributed.init_process_group("gloo", address, rank=int(os.environ["RANK"]), world_size=2)  # the user's own
    rank = (workers := Workers.connect(60)).rank

    def timed_out(outputs, targets):
        raise RuntimeError("the NCCL-free database timed out")

    results = {"tempered": tempered(), "line search": line_search(), "parametrised": parametrised(), **sharded(rank)}
    results["synchronised"] = synchronised(rank)
    results["nan"] = failure(lambda outputs, y: nn.functional.cross_entropy(outputs, y) * (torch.nan if rank else 1))
    steep = small_run(
        loss=lambda outputs, y: nn.functional.cross_entropy(outputs, y) * (900 if rank else 0.01), precision="float16"
    )
    results["float16"] = steep.fit(epochs=5)["run.skipped_steps"], weights(steep)
    results["meddled"] = {strategy: meddled(strategy) for strategy in ("ddp", "merge", *["fsdp"] * HAS_FSDP)}
    results["ragged"], results["strided"] = ragged(), workers.gather(torch.arange(5.0)[None][:, 2])
    results["moments"], results["tokens"] = with_moments_reset(), padded_tokens()
    results["exchanges"] = exchanges()
    results["own error"] = failure(timed_out)
    Path(f"2-{rank}.results").write_bytes(pickle.dumps(results))
    workers.leave()
    return 0
