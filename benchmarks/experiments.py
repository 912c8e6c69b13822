"""What a sweep costs, and what a population gains: `python benchmarks/experiments.py [overhead|peer|population]`."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
SPACE = {
    "optimizer.lr": {"low": 1e-4, "high": 1e-1, "log": True},
    "layers.hidden.size": {"choices": [32, 64, 128]},
    "layers.drop.p": {"low": 0.0, "high": 0.5},
}
SETTINGS = {
    "run.epochs": 20,
    "hooks": {},
    "scorers": {"accuracy": {"type": "accuracy"}},
    "sweep.space": SPACE,
    "sweep.goal": "scores.validation.accuracy",
    "sweep.trials": 40,
}


def ours(folder):
    from trainer.experiments import sweep

    return sweep(CONFIGS / "digits.toml", SETTINGS, out=folder)["sweep.best.score"]


def lightning(folder):
    """Runs the same search as `ours` with Lightning and Optuna, with Lightning's default checkpoint and log."""
    import lightning
    import numpy as np
    import optuna
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset, random_split

    table = torch.from_numpy(np.genfromtxt(CONFIGS / "data/digits.csv", delimiter=",", skip_header=1)).float()
    train, validation = random_split(TensorDataset(table[:, :64] / 16, table[:, 64].long()), [0.8, 0.2])

    class Digits(lightning.LightningModule):
        def __init__(self, lr, size, p):
            super().__init__()
            self.lr = lr
            self.layers = nn.Sequential(nn.Linear(64, size), nn.ReLU(), nn.Dropout(p), nn.Linear(size, 10))

        def training_step(self, batch, _):
            return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

        def validation_step(self, batch, _):
            self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr, fused=True)

    def objective(trial):
        lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
        size = trial.suggest_categorical("size", [32, 64, 128])
        p = trial.suggest_float("p", 0, 0.5)
        run = lightning.Trainer(
            max_epochs=20, default_root_dir=folder, enable_progress_bar=False, enable_model_summary=False
        )
        run.fit(Digits(lr, size, p), DataLoader(train, 32, True), DataLoader(validation, 360))
        return run.callback_metrics["accuracy"].item()

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, 40)
    return study.best_value


def peer(folder):
    rows = []
    for name in ("ours", "lightning"):
        began = time.perf_counter()
        line = [sys.executable, __file__, name, f"{folder}/{name}"]
        score = float(subprocess.run(line, check=True, capture_output=True, text=True).stdout.split()[-1])
        rows.append((name, time.perf_counter() - began, score))
    for name, seconds, score in rows:
        print(f"{name}: 40 trials in {seconds:.1f} s ({seconds / rows[0][1]:.1f}x ours), best accuracy {score:.3f}")


def overhead(folder):
    """Prints the time between the ends of two trials, less the second's steps and validation."""
    from loguru import logger

    from trainer.data.tables.reader import TableReader
    from trainer.experiments import sweep

    ends = []
    memory = []
    reads = []
    read = TableReader.read

    def counted_read(*arguments):
        reads.append(1)
        return read(*arguments)

    TableReader.read = counted_read

    def record_trial_end(message):
        ends.append(time.perf_counter())
        memory.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20)

    logger.remove()
    logger.add(record_trial_end, level="INFO", filter=lambda record: record["message"].startswith("trial-"))
    sweep(CONFIGS / "digits.toml", SETTINGS | {"run.epochs": 1, "sweep.trials": 200}, out=folder)
    runs = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("trial-*/summary.json"))]
    training = [run["run.train_seconds"] + run["run.hook_seconds.score_validation"] for run in runs]
    extra = [1e3 * (b - a - spent) for a, b, spent in zip(ends, ends[1:], training[1:], strict=False)]
    usual = statistics.median(extra)
    late = statistics.median(extra[-50:])
    print(f"ms a trial beyond its steps and validation: {usual:.0f}, and {late:.0f} in the last 50")
    print(
        f"MiB after 20, 100 and 200 trials: {memory[19]:.0f}, {memory[99]:.0f}, {memory[199]:.0f}; reads: {len(reads)}"
    )


def population(folder):
    """Compares a population with random search: eight runs of ten epochs, chosen on 10,000 validation rows."""
    from loguru import logger

    from trainer.experiments import sweep

    logger.remove()
    space = {
        "optimizer.lr": {"low": 1e-5, "high": 1e-1, "log": True},
        "optimizer.weight_decay": {"low": 1e-4, "high": 1.0, "log": True},
    }
    changes = {
        "data.validation": {"split": 1 / 6},
        "scorers.accuracy.on": ["validation", "test"],
        "optimizer.type": "adamw",
        "run.batch_size": 128,
        "validations.test.every": "stop",
    }
    for schedule in (None, {"type": "cosine"}):
        for method in ("random", "population"):
            scores = []
            for seed in range(3):
                found = sweep(
                    CONFIGS / "fashion_mnist.toml",
                    changes | {"optimizer.schedule": schedule, "run.seed": seed},
                    out=tempfile.mkdtemp(dir=folder),
                    method=method,
                    trials=8,
                    seed=seed,
                    space=space,
                    goal="scores.validation.accuracy",
                )
                summary = json.loads(Path(found["sweep.best.run"], "summary.json").read_text())
                scores.append(summary["scores.test.accuracy"])
            each = ", ".join(f"{score:.4f}" for score in scores)
            print(
                f"{'cosine' if schedule else 'constant'} rate, {method}: {statistics.mean(scores):.4f} ({each})",
                flush=True,
            )


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1] in ("ours", "lightning"):
        print(globals()[sys.argv[1]](sys.argv[2]))
    else:
        for part in sys.argv[1:] or ("overhead", "peer", "population"):
            with tempfile.TemporaryDirectory() as scratch:
                globals()[part](scratch)
