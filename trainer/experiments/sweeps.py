"""Runs a sweep from start to end: checks its space, claims its folder and starts its workers."""

import dataclasses
import json
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from trainer.config.data_cache import caching_data
from trainer.config.spec import Overrides, RunSpec, as_toml, plain_tables
from trainer.core.arguments import ProcessCount, validated
from trainer.core.construction import construct, resolve_type
from trainer.core.errors import RunError, TrainerError, UsageError, error_context
from trainer.core.launchers import rank_and_world_size
from trainer.core.log import logger, only_new_warnings, tee_log
from trainer.core.names import listed
from trainer.distributed.launch import launch
from trainer.experiments.journal import Journal
from trainer.experiments.population import Population
from trainer.experiments.runs import RunFactory, RunSource, StoppedError
from trainer.experiments.searches import Search, grid_of
from trainer.experiments.space import SweepOptions, read_space
from trainer.experiments.space_checks import CheckedSpace, check_space
from trainer.experiments.worker import Worker
from trainer.registry.formatting import flatten_config
from trainer.storage.comparison import compare, without_folders
from trainer.storage.experiments import STOP
from trainer.storage.folders import claim_folder, origin_of
from trainer.storage.remote import fetched_path
from trainer.storage.run_files import RunFiles
from trainer.storage.trials import JOURNAL

Watcher = Callable[[Search], AbstractContextManager[object]]


def sweep(
    config: RunSource,
    overrides: Overrides = (),
    *,
    out: Path | str,
    folds: int | None = None,
    workers: int = 1,
    resume: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Trains a run for each trial under `out`, and returns the summary. `options` are the keys of `[sweep]`.

    `config` is a config, or a function of `(settings, out)` that returns a `Trainer`.
    """
    workers = max(1, validated("workers", workers, ProcessCount))
    out = fetched_path(out, "out")
    return run_sweep(RunFactory.of(config, overrides, folds, out if resume else None), options, out, workers, resume)


def run_sweep(
    runs: RunFactory, given: Mapping[str, Any], folder: Path, workers: int, resume: bool, watcher: Watcher | None = None
) -> dict[str, Any]:
    """Runs a sweep and returns its summary. `given` has keys of `[sweep]` that replace the config's.

    A `watcher` displays the trials, which are otherwise logged.
    """
    if rank_and_world_size()[1] > 1:
        raise UsageError(
            "a sweep starts its own workers; run it without torchrun, and give --workers. For each of srun's tasks "
            "to train trials of one sweep, set WORLD_SIZE=1, and give --out and --resume"
        )
    runs = runs.in_folder(folder)
    spec = runs.source if isinstance(runs.source, RunSpec) else None
    seen_warnings: set[str] = set()  # Each warning is shown only once.
    table = (spec.tables.get("sweep", {}) if spec else {}) | dict(given)
    with caching_data(), tee_log():
        with error_context("sweep"):
            options: SweepOptions = construct(SweepOptions, table, None)
            if options.method == "population" and runs.folds:
                raise UsageError("a population is judged on one validation set; use split in place of folds")
            if isinstance(options.merger, dict) and spec:
                resolve_type("mergers", options.merger, spec.folder)
            space = read_space(options.space)
            grid_of(options, space)  # One that is too large is refused before a run is made for each of its values.
            with only_new_warnings(seen_warnings):
                checked = check_space(runs, space, options, folder)
            search_class = Population if options.method == "population" else Search
            search = search_class(options, checked, folder)
        with claim_folder(folder, resume, (folder / JOURNAL).exists, "sweep"):
            _write_origin(runs, table, options, checked, folder)
            worker = Worker(runs, search, seen_warnings, logs_trials=not watcher)
            is_stopped = True  # It stays so if a StoppedError ends the block below.
            with watcher(search) if watcher else nullcontext(), suppress(StoppedError):
                if workers == 1:
                    worker.work()
                else:
                    _work_in_processes(workers, runs, search, seen_warnings, logs_trials=not watcher)
                is_stopped = (folder / STOP).exists()
            summary = worker.summarise()
    if is_stopped:
        logger.info(f"stopped; go on with --out {folder} --resume")
    elif "sweep.best.run" not in summary:
        raise RunError(f"no trial is complete; the last one: {Journal(folder).trials()[-1].reason}")
    elif summary.get("sweep.best.blends"):
        logger.warning("the winner descends from a blend of members, so its schedule alone does not reproduce it")
    return summary


def _write_origin(
    runs: RunFactory, table: dict[str, Any], options: SweepOptions, checked: CheckedSpace, folder: Path
) -> None:
    """Writes the sweep's config and origin. Raises if it resumes a different sweep, whose trials would not compare."""
    space = {key: dataclasses.asdict(each) for key, each in checked.space.items()}
    merger = options.merger if isinstance(options.merger, str | dict | None) else type(options.merger).__name__
    described = {**(checked.tables or {}), "sweep": vars(options) | {"space": space, "merger": merger}}
    facts = {
        key: without_folders(json.dumps(v, default=str)) for key, v in flatten_config(plain_tables(described)).items()
    }
    facts |= {"folds": str(runs.folds)}
    facts |= {path.removesuffix(".self"): digest for path, digest in checked.data.items()}
    with Journal(folder, options.mode).locked():
        old = origin_of(folder).get("facts", facts)
        free = ["run.threads", "run.device", "run.accept_changes"] + ["sweep.trials"] * (options.method != "population")
        if changes := [change.describe() for change in compare(old, facts, ignore=free)]:
            raise UsageError(f"cannot resume the sweep: {listed(changes, 3)}. Undo that, or start a new one")
        text = as_toml(checked.tables | {"sweep": table}) if checked.tables else None
        RunFiles(folder, text, {"kind": "sweep", "facts": facts, **runs.origin(folder)}).record()
        (folder / STOP).unlink(missing_ok=True)


def _work_in_processes(
    count: int, runs: RunFactory, search: Search, seen_warnings: set[str], logs_trials: bool
) -> None:
    try:
        pickle.dumps((runs, search))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UsageError(f"other processes cannot be given the function ({error}); define it at a file's top") from None
    if code := launch(count, _work, runs, search, seen_warnings, logs_trials, together=False):
        if code == 130:
            raise KeyboardInterrupt
        if code > 128:  # Another signal ended a worker.
            raise SystemExit(code)
        raise RunError("a worker failed; mend the cause above, and go on with --resume")


def _work(_: str, runs: RunFactory, search: Search, seen_warnings: set[str], logs_trials: bool) -> int:
    """Trains trials in a child process, and returns its exit code."""
    try:
        with caching_data(), tee_log(), suppress(StoppedError):
            Worker(runs, search, seen_warnings, logs_trials).work()
    except KeyboardInterrupt:
        return 130
    except TrainerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0
