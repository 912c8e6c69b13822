"""The time to a validation loss of 1.88 on Shakespeare: `python benchmarks/shakespeare.py PATH/TO/nanoGPT`.

Each contestant is a whole process, and each loss is taken over all the held-out text.
"""

import gzip
import json
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.nn import functional
from workloads import machine, print_table

import trainer

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
TEXT = CONFIGS / "data/shakespeare.txt.gz"
passages = runpy.run_path(CONFIGS / "shakespeare.py")["passages"]

# The settings for a CPU that nanoGPT's README gives.
SIZES = {"block_size": 64, "n_layer": 4, "n_head": 4, "n_embd": 128, "dropout": 0.0}
LOOP = {"device": "cpu", "compile": False, "eval_iters": 20, "log_interval": 1, "batch_size": 12}
STEPS = 2000


def seconds_of(*arguments, folder):
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def their_network():
    import model

    return model.GPT(model.GPTConfig(vocab_size=65, bias=False, **SIZES))


@torch.no_grad()
def held_out_loss(weights):
    network = their_network().eval()
    network.load_state_dict(weights)
    inputs, targets = passages(TEXT, start=0.9)
    logits = torch.cat([network(each, each)[0] for each in inputs.split(64)])  # Without targets it scores one place.
    return float(functional.cross_entropy(logits.flatten(0, 1), targets.flatten()))


def their_loop(folder):
    (folder / "data/shakespeare_char/input.txt").write_bytes(gzip.decompress(TEXT.read_bytes()))
    seconds_of("data/shakespeare_char/prepare.py", folder=folder)
    settings = SIZES | LOOP | {"max_iters": STEPS, "lr_decay_iters": STEPS, "always_save_checkpoint": True}
    flags = [f"--{key}={value}" for key, value in settings.items()]
    seconds = seconds_of("train.py", "config/train_shakespeare_char.py", *flags, folder=folder)
    return seconds, held_out_loss(torch.load(folder / "out-shakespeare-char/ckpt.pt")["model"])


def train_their_recipe():
    """Trains nanoGPT's own network with its own optimizer, schedule and clipping, but in our loop."""
    torch.manual_seed(0)
    network = their_network()
    optimizer = network.configure_optimizers(0.1, 1e-3, (0.9, 0.99), "cpu")
    loss = trainer.BatchLoss(lambda network, batch: network(*batch)[1])
    data = {"train": tuple(each[:-1] for each in passages(TEXT, stop=0.9))}
    schedule = {"type": "cosine", "warmup": "100 steps", "floor": 0.1}
    trainer.Trainer(network, optimizer, loss, data, batch_size=12, schedule=schedule, clip_norm=1.0).fit(steps=STEPS)
    torch.save(network.state_dict(), "ours.pt")


def their_recipe(folder):
    seconds = seconds_of(Path(__file__).resolve(), "--their-recipe", folder=folder)
    return seconds, held_out_loss(torch.load(folder / "ours.pt"))


def our_recipe(folder, engine, seed=0):
    out = folder / f"{engine}-{seed}"
    settings = (f"--set=run.engine={engine}", f"--set=run.seed={seed}")
    seconds = seconds_of("-m", "trainer", "fit", CONFIGS / "shakespeare.toml", "--out", out, *settings, folder=folder)
    return seconds, json.loads((out / "summary.json").read_text())["scores.validation.loss"]


def main(checkout):
    print(machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(checkout, Path(scratch, "nanoGPT"), ignore=shutil.ignore_patterns(".git"))
        sys.path.append(str(folder))
        results = {
            "nanoGPT": their_loop(folder),
            "Its network and recipe, in our loop": their_recipe(folder),
            "Our recipe, on the torch engine": our_recipe(folder, "torch"),
            **{f"Our recipe, seed {seed}": our_recipe(folder, "auto", seed) for seed in range(5)},
        }
    theirs = results["nanoGPT"][0]
    rows = [[name, f"{loss:.3f}", f"{each:.1f}", f"{theirs / each:.1f}x"] for name, (each, loss) in results.items()]
    print_table(["", "Loss", "Seconds", "Speed"], rows)


if __name__ == "__main__":
    if sys.argv[1] == "--their-recipe":
        sys.path.append(".")
        train_their_recipe()
    else:
        main(sys.argv[1])
