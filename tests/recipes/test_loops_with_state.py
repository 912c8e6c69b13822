"""The recipes whose loops have more than batches in them, each against a loop written by hand."""

import runpy
from pathlib import Path

import pytest
import torch
from support import assert_resumes, command
from torch import nn

from trainer import Trainer, batch_order


def example(name, **settings):
    command("init", name, "demo")
    return lambda out=None, **more: Trainer.from_config("demo/config.toml", settings | more, out=out)


def update(optimizer, loss, network, clip=None):
    optimizer.zero_grad()
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(network.parameters(), clip)
    optimizer.step()


def ppo(registry, recipe, network):
    optimizer = torch.optim.Adam(network.parameters(), 3e-4, eps=1e-5)
    for epoch in range(6):
        if epoch % 2 == 0:
            rollout, _ = recipe["play"](network, 256, registry["hooks"]["play"].generator, 0.99, 0.95)
        for rows in batch_order(256, 0, epoch).split(64):
            update(optimizer, recipe["clipped_loss"](network, [e[rows] for e in rollout], 0.2)["loss"], network, 0.5)


def pinn(registry, recipe, network):
    batch = recipe["times_and_solution"](128)
    adam = torch.optim.Adam(network.parameters(), 5e-3)
    for _ in range(20):
        update(adam, recipe["residual"](network, batch)[0], network)
    lbfgs = torch.optim.LBFGS(network.parameters(), line_search_fn="strong_wolfe", max_iter=2)

    def closure():
        lbfgs.zero_grad()
        (loss := recipe["residual"](network, batch)[0]).backward()
        return loss

    for _ in range(4):
        lbfgs.step(closure)


def lstm(registry, recipe, network):
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    inputs, targets = recipe["strands"](Path("demo/data/shakespeare.txt.gz"), 0, 0.012)
    for _ in range(3):
        state = None
        for x, y in zip(inputs.split(32), targets.split(32), strict=True):
            logits, state = network(x, state)
            state = tuple(each.detach() for each in state)
            update(optimizer, nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten()), network, 1.0)


def diffusion(registry, recipe, network):
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    data = registry["data.train.self"]
    pixels = next(data.batches(data.size)).inputs[0]
    average = [each.detach().clone() for each in network.parameters()]
    torch.manual_seed(0)
    batches = [rows for epoch in range(2) for rows in batch_order(len(pixels), 0, epoch).split(128)]
    for count, rows in enumerate(batches[:24]):
        update(optimizer, recipe["denoising_loss"](network, [pixels[rows]]), network)
        decay = min(0.99, (1 + count) / (10 + count)) if count else 0
        average = [
            decay * mean + (1 - decay) * p.detach() for mean, p in zip(average, network.parameters(), strict=True)
        ]
    for parameter, mean in zip(network.parameters(), average, strict=True):
        parameter.data = mean


SHORT = {
    ppo: {"data.train.size": 256, "hooks.play.epochs": 2},
    pinn: {"optimizers.adam.until": "20 steps", "optimizers.lbfgs.after": "20 steps", "optimizers.lbfgs.max_iter": 2},
    lstm: {"data.train.end": 0.012, "data.validation.start": 0.99},
    diffusion: {"hooks.ema.every": "1 step"},
}


@pytest.mark.parametrize("loop", SHORT, ids=lambda loop: loop.__name__)
def test_a_recipe_is_its_hand_loop_on_torch_and_natively(loop):
    make = example(loop.__name__, **SHORT[loop])
    registry = make().registry
    loop(registry, runpy.run_path(f"demo/{loop.__name__}.py"), expected := registry["network.self"])
    (run := make(**{"run.engine": "torch"})).fit(steps=24)
    torch.testing.assert_close(run.registry["network.self"].state_dict(), expected.state_dict(), rtol=0, atol=1e-6)
    native = make()
    assert native.fit(steps=24)["run.engine"] == "native"
    losses = [each.history()["train.loss"].drop_nulls()[:3].to_list() for each in (native, run)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("loop", SHORT, ids=lambda loop: loop.__name__)
def test_a_recipe_resumes(loop):
    assert_resumes(example(loop.__name__, **SHORT[loop]), (6, 8, 22), steps=24)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "key", "low", "high"),
    [
        ("ppo", "play.return", 475, 500),
        ("pinn", "validation.rmse", 0, 1e-3),
        ("lstm", "validation.loss", 0, 1.85),
        ("diffusion", "ema.loss", 0, 0.16),
    ],
)
def test_a_recipe_reaches_its_result(name, key, low, high):
    summary = example(name)("run").fit()
    assert low <= summary[f"scores.{key}"] <= high and summary["run.engine"] == "native"
