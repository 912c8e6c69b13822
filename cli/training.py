"""The `trainer fit` command."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import click

from trainer.cli.console import RUN, log_to_terminal, set_option
from trainer.cli.workers import run_on_workers
from trainer.core.launchers import rank_and_world_size

_RUNS = Path("runs")


@contextmanager
def run_folder(
    config: Path, out: Path | None, resume: bool, kind: str | None, settings: Sequence[str] = ()
) -> Iterator[Path]:
    """Yields `out`, else the config's newest run if resuming, else a new folder, which is removed if it stays empty."""
    from trainer.config.resuming import newest_run
    from trainer.config.spec import read_spec
    from trainer.storage.folders import new_run

    if resume and not out:
        out = newest_run(_RUNS, read_spec(config, settings), kind == "sweep")
    if out:
        yield out
        return
    had_runs = _RUNS.exists()
    out = new_run(_RUNS)
    try:
        yield out
    finally:
        with suppress(OSError):
            if out.exists():
                out.rmdir()
            if not had_runs:
                _RUNS.rmdir()


def _train(address: str | None, path: Path, out: Path | None, settings: Sequence[str], resume: bool) -> None:
    """Trains the config in this process. `address` is where the workers meet, if `--workers` started several."""
    from trainer.config.resuming import resume_spec_on_all_workers
    from trainer.config.spec import find_folded_set, read_spec
    from trainer.core.log import logger

    log_to_terminal("INFO" if rank_and_world_size()[0] == 0 else "ERROR")
    spec = read_spec(path, settings)  # It is read first, so that a mistake shows before torch has loaded.

    from trainer.config.build import distributed_options
    from trainer.distributed.workers import Workers
    from trainer.facade import Trainer

    workers = Workers.connect(distributed_options(spec).timeout, address)
    with ExitStack() as stack:
        stack.callback(workers.leave)
        if workers.rank == 0:  # Only its host has the run's folder.
            out = stack.enter_context(run_folder(path, out, resume, None, settings))
        out = workers.broadcast(out)
        assert out is not None
        spec = resume_spec_on_all_workers(spec, out, workers) if resume else dataclasses.replace(spec, command="")
        if "sweep" in spec.tables:
            logger.info("training one run with the config's own values; to search [sweep], use trainer sweep")
        if find_folded_set(spec):
            from trainer.experiments.folds import cross_validate

            cross_validate(spec, out=out, resume=resume)
            return
        Trainer.from_config(spec, out=out).fit(resume=resume)


@click.command(short_help="Train the network that a config describes.")
@click.argument("config", type=RUN)
@click.option("--out", type=RUN, metavar="RUN", help="The run folder.  [default: the next of runs/001, runs/002, ...]")
@set_option
@click.option("--resume", is_flag=True, help="Go on from the newest checkpoint, or start afresh if there is none.")
@click.option("--workers", type=click.IntRange(1, 256), default=1, metavar="N", help="Train in N local processes.")
def fit(config: Path, out: Path | None, settings: tuple[str, ...], resume: bool, workers: int) -> None:
    """Train the network that CONFIG describes, into a new run folder. With folds, it trains a run for each.

    With --resume and no --out, it takes this config's newest run. A resume keeps the earlier --set values.
    CONFIG may then also be the run itself.
    """
    if resume and config.is_dir():
        config /= "config.toml"
    if workers == 1:
        return _train(None, config, out, settings, resume)
    if rank_and_world_size()[1] > 1:
        raise click.UsageError("torchrun or srun has started the workers already; leave --workers out")
    from trainer.config.spec import read_spec

    read_spec(config, settings)
    sys.exit(run_on_workers(workers, _train, config, out, settings, resume))
