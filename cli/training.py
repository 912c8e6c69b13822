"""`trainer fit`."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from trainer.cli.console import PATH, guarded, log_to_terminal, overrides

_RUNS = Path("runs")


def _train(address: str | None, path: Path, out: Path | None, settings: Sequence[str], resume: bool) -> None:
    from trainer.config.spec import read_spec, resumed
    from trainer.core.log import logger
    from trainer.storage.folders import new_run, newest_run, origin_of

    log_to_terminal("INFO" if os.environ.get("RANK", "0") == "0" else "ERROR")
    spec = read_spec(path, settings)  # a mistake in it shows before torch has loaded

    from trainer.config.build import distributed_options
    from trainer.distributed.workers import Workers
    from trainer.facade import Trainer

    workers = Workers.joined(distributed_options(spec).timeout, address)
    is_first, is_new = workers.rank == 0, False
    if is_first and out is None:
        out = newest_run(_RUNS, path.resolve()) if resume else None
        out, is_new = out or new_run(_RUNS), out is None
    out, origin = workers.broadcast((out, origin_of(out)) if is_first and out else None)
    try:
        if resume and origin:
            spec, still = resumed(spec, origin.get("kept", {}))
            for key, value in still.items():
                logger.info(f"keeping {key} = {value!r} from an earlier --resume")
        Trainer.from_config(spec, out=out).fit(resume=resume)
    finally:
        with suppress(OSError):  # each goes only if nothing was written to it
            if is_new and out and out.exists():
                out.rmdir()
            if is_new:
                _RUNS.rmdir()
        workers.leave()


def _worker(address: str, path: Path, out: Path | None, settings: Sequence[str], resume: bool) -> int:
    from trainer.core.errors import UsageError
    from trainer.distributed.workers import LostWorkerError

    def work() -> None:
        try:
            _train(address, path, out, settings, resume)
        except (LostWorkerError, UsageError) as error:
            if os.environ["RANK"] == "0":  # one worker prints
                raise
            sys.exit(2 if isinstance(error, UsageError) else 1)

    return guarded(work)


@click.command(short_help="Train the network that a config describes.")
@click.argument("config", type=PATH)
@click.option("--out", type=PATH, metavar="RUN", help="The run folder.  [default: the next of runs/001, runs/002, ...]")
@overrides
@click.option("--resume", is_flag=True, help="Go on from the newest checkpoint, or start afresh if there is none.")
@click.option("--workers", type=click.IntRange(1, 256), default=1, metavar="N", help="Train in N local processes.")
def fit(config: Path, out: Path | None, settings: tuple[str, ...], resume: bool, workers: int) -> None:
    """Train the network that CONFIG describes, into a new run folder.

    With --resume and no --out, it takes this config's newest run.
    """
    if workers == 1:
        return _train(None, config, out, settings, resume)
    if "WORLD_SIZE" in os.environ:
        raise click.UsageError("under torchrun, give --nproc-per-node in place of --workers")
    from trainer.config.spec import read_spec
    from trainer.distributed.launch import launch

    read_spec(config, settings)
    sys.exit(launch(workers, _worker, config, out, settings, resume))
