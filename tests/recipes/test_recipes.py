"""Each recipe is written by `trainer init`, matches a hand-written loop, and resumes bit for bit."""

import itertools
import json
import os
import runpy
from pathlib import Path

import pytest
import torch
from hand_loops import LOOPS
from support import assert_resumes, assert_same, command, weights
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer import Trainer, load_weights

STEPS = {"gpt": 4, "gan": 40, "vae": 60, "distillation": 50, "images": 15}


def example(name):
    assert name in command("init", "--help").stdout
    command("init", name, "demo")
    return lambda out=None, **more: Trainer.from_config("demo/config.toml", more, out=out)


def final_score(key):
    return json.loads(Path("runs/001/summary.json").read_text())[f"scores.validation.{key}"]


def by_hand(name, run, steps):
    for _ in itertools.islice(LOOPS[name](run.registry, steps), steps):
        pass
    return run


@pytest.mark.parametrize("name", STEPS)
def test_a_recipe_is_its_hand_loop_and_resumes(name):
    make, steps = example(name), STEPS[name]
    assert_resumes(make, (steps // 2, steps - 1), steps=steps)
    (run := make(**{"run.engine": "torch"})).fit(steps=steps)
    assert_same(run, by_hand(name, make(), steps))


@pytest.mark.parametrize(
    ("name", "setting", "key", "least"),
    [
        ("distillation", "run.epochs=10", "accuracy", 0.93),
        ("vae", "run.epochs=3", "kl", 1),
    ],
)
def test_a_recipe_runs_from_the_command_line(name, setting, key, least):
    example(name)
    shown = command("fit", "demo/config.toml", "--set", setting)
    assert final_score(key) >= least
    assert "warning" not in shown.stderr


def test_the_gpt_learns_more_than_how_often_each_byte_occurs():
    example("gpt")
    shown = command("fit", "demo/config.toml", "--set", "run.steps=60", "--set", "hooks.sample.every=60 steps")
    assert "warning" not in shown.stderr and "step 60: The " in shown.stderr
    # No model that ignores the context can beat the frequencies of the validation targets themselves.
    validation = runpy.run_path("demo/gpt.py")["Characters"](Path("demo/data/notes.txt"), start=0.9)
    targets = torch.cat([next_bytes for _, next_bytes in validation])
    frequencies = targets.bincount() / len(targets)
    unigram_perplexity = frequencies[targets].log().mean().neg().exp()
    assert final_score("perplexity") < 0.8 * unigram_perplexity


@pytest.mark.long
def test_shakespeare_reaches_nanogpts_loss_without_seeing_ahead():
    example("shakespeare")
    command("fit", "demo/config.toml")
    recipe = runpy.run_path("demo/shakespeare.py")
    load_weights(network := recipe["Gpt"](), "runs/001")
    inputs, targets = recipe["passages"](Path("demo/data/shakespeare.txt.gz"), start=0.9)
    assert (targets >= 0).sum() == 111_540 - 1  # nanoGPT's held-out characters
    with torch.no_grad():
        logits = network(inputs)
        torch.testing.assert_close(network(inputs[:9, :20]), logits[:9, :20], rtol=0, atol=1e-3)
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    assert final_score("loss") == pytest.approx(float(loss), abs=1e-4) and loss < 1.88


def test_the_gradients_of_each_of_a_gans_losses_are_checked():
    example("gan")
    assert "of 12 tensors agree" in command("check", "demo/config.toml", "--set", "network.width=8").stdout


@pytest.mark.pretrained
@pytest.mark.long
def test_lora_there_and_back():
    make = example("lora")
    few = {"data.validation.split": 0.02, "data.train.batch_size": 4}
    make("run", **few).fit(steps=1)
    (resumed := make("run", **few)).fit(steps=2, resume=True)  # both steps are in the warm-up, whatever the length
    (whole := make(**few)).fit(steps=2)
    assert_same(resumed, whole)
    native, fresh = make(**few), make(**few)
    for module in (*native.registry["network.self"].modules(), *fresh.registry["network.self"].modules()):
        if isinstance(module, torch.nn.Dropout):  # The native engine draws other masks than a hand loop.
            module.p = 0.0
    assert native.fit(steps=2)["run.engine"] == "native"
    first = {name: tensor for name, tensor in weights(fresh).items() if "lora_" in name}
    ours, theirs = (
        torch.cat([(w[n] - first[n]).flatten() for n in first])
        for w in map(weights, (native, by_hand("lora", fresh, 2)))
    )
    # Rounding turns Adam's step around where a gradient is nearly zero. Weighing by rows would be off by a tenth.
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
    assert len(os.listdir("run/checkpoints/frozen")) == 1
    assert [path.stat().st_size < 3e6 for path in Path("run/checkpoints").glob("*.safetensors")] == [True, True]
    command("export", "run", "--format", "hf", "--out", "tuned", "--config", "demo/config.toml")
    tokens = AutoTokenizer.from_pretrained("tuned")("The lamp was lit", return_tensors="pt")
    logits = AutoModelForCausalLM.from_pretrained("tuned")(**tokens).logits
    torch.testing.assert_close(logits, whole.registry["network.self"].eval()(**tokens).logits, rtol=1e-4, atol=1e-3)
