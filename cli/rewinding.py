"""The commands that go back in a run: `fork`, `replay`, `explain`, `diff` and `find-lr`."""

import dataclasses
import json
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trainer.cli.console import RUN, log_to_terminal, set_option
from trainer.cli.workers import run_on_workers
from trainer.core.errors import UsageError
from trainer.core.launchers import rank_and_world_size
from trainer.core.text import printable_lines

if TYPE_CHECKING:
    from trainer.config.spec import RunSpec
    from trainer.facade import Trainer
    from trainer.rewinding.recorded_run import RecordedRun

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_LINE_WIDTH = 100


def _read(run: Path) -> "RecordedRun":
    from trainer.rewinding.recorded_run import RecordedRun

    record = RecordedRun.read(run)
    if not (record.folder / "config.toml").is_file():
        raise UsageError(
            f"{record.folder} was made in Python, so it has no config to build it from. Build its Trainer again, "
            "and call that one's explain(RUN), replay(RUN, first, last) or fit(resume=RUN, at=STEP)"
        )
    return record


def _spec_at(record: "RecordedRun", step: int, settings: Sequence[str] = ()) -> "RunSpec":
    """Returns the config with which that step was made, with the length that the run had at last."""
    from trainer.config.spec import read_spec, read_stored_spec

    stretch = record.stretch_of(step)
    spec = read_stored_spec(record.folder, None if stretch.last_step is None else stretch.build.get("config"))
    length = dict(zip(("run.steps", "run.epochs"), record.length(), strict=True))
    if any(length.values()):
        spec = read_spec(spec, {key: value for key, value in length.items() if value is not None})
    spec = dataclasses.replace(spec, original=spec.tables, overrides={}, command="")
    return read_spec(spec, settings)


def _workers_at(record: "RecordedRun", step: int) -> int:
    if workers := record.stretch_of(step).build.get("workers"):
        return int(workers)
    from trainer.storage.checkpoints import read_checkpoint

    return len(read_checkpoint(record.checkpoints_before(step)[0].path, defer_optimizers=True).state["workers"])


@contextmanager
def _built(address: str | None, spec: "RunSpec", out: Path, level: str = "WARNING") -> Iterator["Trainer"]:
    from trainer.config.build import distributed_options
    from trainer.distributed.workers import Workers
    from trainer.facade import Trainer

    log_to_terminal(level if rank_and_world_size()[0] == 0 else "ERROR")
    workers = Workers.connect(distributed_options(spec).timeout, address)
    try:
        yield Trainer.from_config(spec, out=out)
    finally:
        workers.leave()


def _print(result: Any, as_json: bool, wraps: bool = False) -> None:
    if rank_and_world_size()[0]:
        return
    lines = str(result).split("\n")
    if wraps:  # An indented line is a command.
        lines = [
            each if each.startswith(" ") else textwrap.fill(each, _LINE_WIDTH, break_on_hyphens=False) for each in lines
        ]
    click.echo(json.dumps(dataclasses.asdict(result), indent=2) if as_json else printable_lines("\n".join(lines)))


def _exit_on_failure(code: int) -> None:
    if code:
        sys.exit(code)


def _reach_fork(address: str | None, record: "RecordedRun", at: int, out: Path, settings: Sequence[str]) -> None:
    from trainer.config.spec import as_toml, parse_override
    from trainer.rewinding.forking import make_fork

    accepted = [each for each in settings if parse_override(each)[0] == "run.accept_changes"]
    with _built(address, _spec_at(record, _step_for_fork(record, at), accepted), record.folder) as run:
        make_fork(run._session, record, at, out, as_toml(_spec_at(record, at + 1, settings).tables))


def _step_for_fork(record: "RecordedRun", at: int) -> int:
    """Returns a step of the part of the run that the fork's checkpoint is from."""
    base = record.checkpoints_before(at)[0]
    is_next_part = base.step == at and not any(
        each.get("rebuilt") and each["step"] == at for each in record.events[base.events :]
    )
    return at + 1 if is_next_part else at


def _train_fork(address: str | None, record: "RecordedRun", step: int, out: Path, settings: Sequence[str]) -> None:
    spec = _spec_at(record, step + 1, settings)
    spec = dataclasses.replace(spec, path=out.resolve() / "config.toml", named=tuple(spec.overrides))
    with _built(address, spec, out, "INFO") as run:
        run._session.stops_to_rebuild = True
        run.fit(resume=True)


@click.command(short_help="Start a new run from any step of another.")
@click.argument("run", type=RUN)
@click.option(
    "--at", type=click.IntRange(0), metavar="STEP", help="The last step that both share.  [default: RUN's last]"
)
@click.option("--out", type=RUN, required=True, metavar="DIR", help="The new run's folder.")
@set_option
def fork(run: Path, at: int | None, out: Path, settings: tuple[str, ...]) -> None:
    """Make a new run that is RUN up to a step, and train it on from there with the changes that --set gives.

    RUN's later edits and resumes are repeated, apart from those of the keys that you set. So with no --set, it ends
    as RUN did.
    """
    from trainer.rewinding.forking import step_to_fork_at, warn_if_astray
    from trainer.training.planned_events import REBUILD

    record = _read(run)
    step = at = step_to_fork_at(record, at)
    _spec_at(record, at + 1, settings)  # A mistake shows before anything is made.
    _exit_on_failure(
        run_on_workers(_workers_at(record, _step_for_fork(record, at)), _reach_fork, record, at, out, settings)
    )
    while True:
        _exit_on_failure(run_on_workers(_workers_at(record, step + 1), _train_fork, record, step, out, settings))
        summary = json.loads((out / "summary.json").read_bytes())
        if summary["run.stop_reason"] != REBUILD:
            return warn_if_astray(record, at, out)
        step = summary["run.step"]


def _replay(address: str | None, record: "RecordedRun", first: int, last: int, patterns: Sequence[str]) -> None:
    with _built(address, _spec_at(record, first), record.folder) as run:
        rows = run.replay(record.folder, first, last, patterns)
    for row in rows if rank_and_world_size()[0] == 0 else ():
        click.echo(json.dumps(row))


@click.command(short_help="Make some steps of a run again, and print any values.")
@click.argument("run", type=RUN)
@click.argument("more", nargs=-1, metavar="")
@click.option("--from", "first", type=click.IntRange(1), required=True, metavar="STEP", help="The first step to print.")
@click.option("--to", "last", type=click.IntRange(1), metavar="STEP", help="The last.  [default: the same]")
@click.option(
    "--log", "patterns", multiple=True, metavar="PATTERN...", help="The keys to print.  [default: train.loss]"
)
def replay(run: Path, more: tuple[str, ...], first: int, last: int | None, patterns: tuple[str, ...]) -> None:
    """Make steps of RUN again, and print a line of JSON for each. A tensor is given as its statistics.

    It fails, and prints none of their numbers, if a loss differs from the one that RUN logged. RUN is not changed.
    """
    if more and not patterns:
        raise click.UsageError(f"put --log before {more[0]}")
    record = _read(run)
    last = last or first
    record.check_step("--from", first, lowest=1)
    record.check_step("--to", last, lowest=first)
    while first <= last:
        end = min(last, record.stretch_of(first).last_step or last)
        _exit_on_failure(run_on_workers(_workers_at(record, first), _replay, record, first, end, (*patterns, *more)))
        first = end + 1


def _explain(address: str | None, record: "RecordedRun", step: int, at: int | None, as_json: bool) -> None:
    with _built(address, _spec_at(record, step), record.folder) as run:
        explanation = run.explain(record.folder, at)
    _print(explanation, as_json, wraps=True)


@click.command(short_help="Say why a run failed, or why its loss jumped.")
@click.argument("run", type=RUN)
@click.option("--at", type=click.IntRange(1), metavar="STEP", help="[default: the failure, or else the worst spike]")
@_json_option
def explain(run: Path, at: int | None, as_json: bool) -> None:
    """Replay RUN up to its trouble, and say which step, rows and layer caused it, and what to try."""
    from trainer.rewinding.explaining import first_bad_step

    record = _read(run)
    step = first_bad_step(record, at) or record.last_step
    _exit_on_failure(run_on_workers(_workers_at(record, step), _explain, record, step, at, as_json))


@click.command(short_help="Say how two runs differ, and from which step on.")
@click.argument("runs", type=RUN, nargs=2, metavar="RUN RUN")
@_json_option
def diff(runs: tuple[Path, Path], as_json: bool) -> None:
    """Compare the settings, edits, code, data and versions of two runs, and find the first step that differs."""
    from trainer.rewinding.comparing import compare_runs
    from trainer.rewinding.recorded_run import RecordedRun

    _print(compare_runs(*map(RecordedRun.read, runs)), as_json)


@click.command("find-lr", short_help="Try a range of learning rates, and suggest one.")
@click.argument("config", type=RUN)
@set_option
@click.option("--low", type=click.FloatRange(0, min_open=True), default=1e-7, show_default=True, metavar="RATE")
@click.option("--high", type=click.FloatRange(0, min_open=True), default=10.0, show_default=True, metavar="RATE")
@click.option("--steps", type=click.IntRange(10), default=200, show_default=True, metavar="N")
@_json_option
def find_lr(config: Path, settings: tuple[str, ...], low: float, high: float, steps: int, as_json: bool) -> None:
    """Train CONFIG with a rate that rises in each step, and print the loss at each rate. Nothing is written."""
    from trainer.config.spec import one_fold, read_spec
    from trainer.facade import Trainer

    log_to_terminal("WARNING")
    _print(Trainer.from_config(one_fold(read_spec(config, settings))).find_lr(low, high, steps), as_json)
