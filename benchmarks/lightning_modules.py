"""Times a whole `fit` of unchanged Lightning modules, under Lightning and with `Trainer.from_lightning`.

Lightning runs without its progress bar, logger and checkpoints, and we without a run folder.
"""

import argparse
import importlib
import logging
import statistics
import time
import warnings

from lightning_jobs import JOBS

import trainer


def under_lightning(module, data, arguments):
    package = type(module).__mro__
    name = next(each.__module__ for each in package if each.__name__ == "LightningModule").partition(".core")[0]
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    run = importlib.import_module(name).Trainer(accelerator="cpu", logger=False, **quiet, **arguments)
    run.fit(module, *data)
    return run


def with_ours(module, data, arguments):
    run = trainer.Trainer.from_lightning(module, *data, **arguments)
    run.registry["hooks.progress.enabled"] = False
    run.fit()
    return run


def validation_loss(module):
    logged = module.trainer.callback_metrics
    return float(logged.get("val_loss", logged.get("valid_loss")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    trainer.logger.disable("trainer")
    print("| Module | Lightning | Ours | Speed-up | Engine | Validation losses |\n|---|---|---|---|---|---|")
    for name in options.jobs:
        seconds = {under_lightning: [], with_ours: []}
        losses = {}
        for _ in range(options.repeats):
            for fit, times in seconds.items():
                module, data, arguments = JOBS[name]()
                began = time.perf_counter()
                run = fit(module, data, arguments)
                times.append(time.perf_counter() - began)
                losses[fit] = f"{validation_loss(module):.3f}"
        theirs, ours = map(statistics.median, seconds.values())
        cells = [name, f"{theirs:.1f} s", f"{ours:.2f} s", f"{theirs / ours:.1f}x", run.registry["run.engine"]]
        print("|", " | ".join([*cells, ", ".join(losses.values())]), "|", flush=True)


if __name__ == "__main__":
    main()
