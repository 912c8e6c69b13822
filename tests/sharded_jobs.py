"""What each worker does in the tests of `strategy = "fsdp"`."""

import os
import pickle
from pathlib import Path

import torch
from loguru import logger
from support import blobs, in_type, mlp, small_run, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer import BatchLoss, Trainer, TrainerError, hooks, scorers
from trainer.distributed.workers import Workers

DATA = {"train": blobs(25), "validation": blobs(21, 1)}


class Odd(nn.Module):
    """Blocks, which `forward` uses in one of the ways that sharding could break."""

    def __init__(self, way):
        super().__init__()
        torch.manual_seed(0)
        self.way, self.first, self.last = way, nn.Linear(6, 7), nn.Linear(7, 3)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7)) for _ in range(3))
        self.scale = nn.Parameter(torch.tensor(1.5))
        if way == "tied":
            self.blocks[2][0].weight = self.blocks[0][0].weight
        if way == "parametrised":
            nn.utils.parametrizations.weight_norm(self.first)

    def forward(self, x):
        x = self.first(x[:, None]).relu_()[:, 0] if self.way == "in place" else self.first(x)
        for block in self.blocks[:2] if self.way == "unused" else self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.way == "recomputed" else block(x))
        if self.way == "twice":
            x = self.blocks[0](x)
        if self.way == "outside":
            x = x @ self.blocks[1][0].weight
        return self.last(x) * self.scale


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Linear(1, 4), nn.Linear(24, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 2)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x[..., None])).flatten(1))


class Signed(torch.optim.Optimizer):
    """A user's own, which wants a closure and a tensor's norm."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self, closure):
        with torch.enable_grad():
            closure()
        for p in self.param_groups[0]["params"]:
            self.state[p]["mean"] = 0.5 * self.state[p].get("mean", 0) + p.grad
            p.data.sub_(self.param_groups[0]["lr"] * self.state[p]["mean"] / self.state[p]["mean"].norm())


def _penalise(registry):
    registry["batch.loss"] = registry["batch.loss"] + 0.01 * registry["layers.0.weight"].square().sum()


def _normalise(registry):
    for gradient in registry.select("grads.*.weight").values():
        gradient.div_(gradient.norm())


def _halve(registry):
    with torch.no_grad():
        registry["layers.0.weight"].mul_(0.5)


def _freeze(registry):
    registry["layers.0.frozen"] = registry["run.step"] % 4 == 2


def _frozen():
    (network := mlp())[0].requires_grad_(False)
    return network


def _muon(parameters):
    """Not for the head: its gradient lacks a rank, and Muon would blow the rounding there up to a full update."""
    return torch.optim.Muon([next(p for p in parameters if p.ndim == 2)], 0.01)


WAYS = ("plain", "tied", "parametrised", "in place", "unused", "recomputed", "twice", "outside")
LIKE_ONE = {
    **{way: lambda way=way: {"network": Odd(way)} for way in WAYS},
    "attention": lambda: {"network": Attending()},
    "chosen units": lambda: {"network": Odd("plain"), "shard": ["layers.blocks.*"]},
    "frozen": lambda: {"network": _frozen()},
    "accumulated": lambda: {"accumulate": 2, "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 3, 0.5]))},
    "clipped by norm": lambda: {"clip_norm": 0.1},
    "clipped by value": lambda: {"clip_value": 0.02},
    "adamw": lambda: {"optimizer": lambda p: torch.optim.AdamW(p, 0.01, eps=1e-3)},
    "fused": lambda: {"optimizer": lambda p: torch.optim.Adam(p, 0.01, eps=1e-3, fused=True)},
    "adagrad": lambda: {"optimizer": lambda p: torch.optim.Adagrad(p, 0.1, eps=1e-3)},
    "adafactor": lambda: {"optimizer": torch.optim.Adafactor},
    "adafactor on one row": lambda: {
        "optimizer": torch.optim.Adafactor,
        "network": mlp(nn.Linear(9, 1), nn.Linear(1, 9)),
    },
    "own optimizer": lambda: {"optimizer": Signed},
    "loss hook": lambda: {"hook": (_penalise, {"phase": "loss", "every": "1 step"})},
    "gradient hook": lambda: {"hook": (_normalise, {"phase": "gradients", "every": "2 steps"})},
    "weight hook": lambda: {"hook": (_halve, {"every": "3 steps"})},
    "thawing hook": lambda: {"hook": (_freeze, {"every": "2 steps"})},
    "ema": lambda: {"hook": (hooks.EMA(0.5), {})},
}
ON_THREE = ("outside", "clipped by norm", "adafactor")  # where a worker's part of a weight may be empty


def trained(name, count=1, dtype=torch.float32):
    """The same global batch of 12 whatever the count, so that the last one has a single row."""
    options = {"optimizer": lambda p: torch.optim.SGD(p, 0.05, 0.9)} | LIKE_ONE[name]()
    hook, shard = options.pop("hook", None), options.pop("shard", None)
    sharing = {"strategy": "fsdp"} | ({"shard": shard} if shard else {}) if count > 1 else {}
    size = 12 // count // options.get("accumulate", 1)
    run = small_run(**options, data=DATA, batch_size=size, dtype=dtype, engine="torch", distributed=sharing)
    if hook:
        run.add_hook(hook[0], **hook[1])
    run.fit(epochs=1)
    loss = run.fit(epochs=2)["scores.validation.loss"]
    return weights(run), loss, weights(run.registry.get("shared.ema.network", {}))


def two_losses(count=1, dtype=torch.float32):
    network = in_type(dtype, nn.ModuleDict({"maker": mlp(outputs=6), "critic": mlp(seed=1, outputs=1)}))

    def critic(network, batch):
        return (network.critic(network.maker(batch[0]).detach()) - network.critic(batch[0])).mean()

    losses = {"critic": BatchLoss(critic), "maker": BatchLoss(lambda n, b: -n.critic(n.maker(b[0])).mean())}
    optimizers = {name: torch.optim.SGD(network[name].parameters(), 0.05, 0.9) for name in losses}
    data, sharing = in_type(dtype, {"train": blobs(36)}), {"strategy": "fsdp"} if count > 1 else {}
    Trainer(network, optimizers, losses, data, batch_size=12 // count, distributed=sharing).fit(epochs=2)
    return weights(network)


def beside_ddp(**options):
    """For jobs in which several workers are not like one."""
    found = []
    for strategy in ("ddp", "fsdp"):
        network = mlp(nn.BatchNorm1d(9), nn.Dropout())
        run = small_run(network, batch_size=5, engine="torch", distributed={"strategy": strategy}, **options)
        summary = run.fit(epochs=2)
        found.append((weights(run), summary.get("run.skipped_steps", 0)))
    return found


def continued(count, strategy, out, steps, dtype=torch.float32):
    sharing = {"strategy": strategy} if count > 1 else {}
    run = small_run(
        Odd("tied"), lambda p: torch.optim.Adam(p, 0.01, eps=1e-3), data={"train": blobs(96)}, dtype=dtype,
        batch_size=12 // count, out=out, distributed=sharing, engine="torch",
    )  # fmt: skip
    run.fit(steps=steps, resume=True)
    return weights(run)


def held():
    """How many numbers of the weights and of the optimizer's state this worker has, in a step and in a save."""
    run, found = small_run(mlp(hidden=600), batch_size=5, distributed={"strategy": "fsdp"}, out="held"), {}
    network, optimizer = run.registry["network.self"], run.registry["optimizer.self"]

    def count(_):
        states = [t for state in optimizer.state.values() for t in state.values() if t.ndim]
        found["state"] = sum(t.to_local().numel() for t in states)
        with torch._C.DisableTorchFunctionSubclass():
            found["whole weights"] = sum(p.untyped_storage().nbytes() // 4 for p in network.parameters())

    run.add_hook(count, every="3 steps", times=1, scope="worker", reads="run.step")
    run.fit(steps=4)
    return found


class Norm(scorers.Scorer):
    network = None  # on the class, since the workers exchange their scorers
    reset = update = merge = lambda *_: None

    def compute(self):
        return float(self.network.last.weight.detach().norm())


def validated(with_own_scorer):
    """The share of the weights that is whole whenever a validation pass begins, and the scores."""
    network, shares = Odd("plain"), []
    Norm.network = network
    data = {"train": blobs(20), "validation": blobs(11, 1), "single": blobs(1, 2)}  # the workers' batches are uneven
    run = small_run(network, data=data, batch_size=5, distributed={"strategy": "fsdp"})
    run.add_scorer(Norm() if with_own_scorer else scorers.Accuracy())

    def note(*_):
        if not network.training and run.registry["run.step"]:
            shares.append(sum(type(each) is nn.Parameter for each in network.blocks.parameters()) / 12)

    network.register_forward_pre_hook(note)
    summary = run.fit(epochs=2)
    return set(shares), {key: value for key, value in summary.items() if key.startswith("scores.")}, run.validate()


class Branching(Odd):
    def forward(self, x):
        return self.last(self.blocks[torch.distributed.get_rank()](self.first(x)))


def refusal(network=None, hook=None, shard=None, **options):
    sharing = {"strategy": "fsdp"} | ({"shard": shard} if shard else {})
    try:
        run = small_run(network, batch_size=5, distributed=sharing, **options)
        if hook:
            run.add_hook(hook, every="2 steps", scope="worker", reads="run.step")
        run.fit(steps=4)
    except TrainerError as error:
        return str(error)


class Clamped(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.1, 0.1)
        return super().forward(x)


class Penalised(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.penalty = self.weight.square().mean()
        return y


def penalised(strategy):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, 8), Penalised(8, 8), nn.Linear(8, 3))
    sharing = {"strategy": strategy} | ({"shard": "layers.*"} if strategy == "fsdp" else {})
    run = small_run(
        network,
        loss=lambda outputs, y: nn.functional.cross_entropy(outputs, y) + network[1].penalty,
        distributed=sharing,
    )
    run.fit(steps=4)
    return weights(run)


def refusals():
    x, y = blobs()
    spoilt = nn.CrossEntropyLoss()
    spoilt.register_forward_hook(lambda _, given, loss: loss + (given[0] * 0).sum().sqrt())
    return {
        "branching": refusal(Branching("")),
        "in place": refusal(nn.Sequential(Clamped(6, 3))),
        "lbfgs": refusal(optimizer=torch.optim.LBFGS),
        "pattern": refusal(shard=["layers.nothing"]),
        "undeclared": refusal(hook=lambda registry: registry["layers.0.weight"].sum()),
        "gradient": refusal(loss=spoilt, data={"train": (x, y)}),
    }


def work(address, folder):
    os.chdir(folder)
    logger.remove()
    count = (workers := Workers.connect(60, address)).count
    results = {name: trained(name, count) for name in (LIKE_ONE if count == 2 else ON_THREE)}
    if count == 2:
        results["two losses"] = two_losses(count)
        results["beside ddp"] = {name: beside_ddp(precision=name) for name in ("float32", "bfloat16", "float16")}
        results["beside ddp"]["muon"] = beside_ddp(optimizer=_muon)
        results["penalised"] = penalised("fsdp"), penalised("ddp")
        results["held"], results["refusals"] = held(), refusals()
        results["validated"] = {is_own: validated(is_own) for is_own in (False, True)}
        results["whole"] = continued(2, "fsdp", "whole", 12)
        for out in ("to two", "to three", "to ddp", "to one"):
            continued(2, "fsdp", out, 5)
        continued(2, "ddp", "from ddp", 5)
        results["to two"], results["to ddp"] = continued(2, "fsdp", "to two", 12), continued(2, "ddp", "to ddp", 12)
        results["from ddp"] = continued(2, "fsdp", "from ddp", 12)
    else:
        results["to three"] = continued(3, "fsdp", "to three", 12)
    Path(f"{count}-{workers.rank}.results").write_bytes(pickle.dumps(results))
    workers.leave()
    return 0
