"""The `trainer sweep` command, and its live table of trials."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trainer.cli.console import RUN, log_to_terminal, print_line, set_option
from trainer.cli.training import run_folder
from trainer.core.text import printable, printable_lines
from trainer.registry.formatting import format_value

if TYPE_CHECKING:
    from trainer.experiments.searches import Search
    from trainer.storage.trials import Trial

_STYLES = {"running": "cyan", "pruned": "dim", "failed": "red"}


def _progress(folder: Path) -> str:
    """Returns the fold and the step that a running trial has reached."""
    from trainer.storage.metrics import last_metrics

    run = max(folder.glob("fold-*"), key=lambda path: (len(path.name), path.name), default=folder)
    step = last_metrics(run).get("run.step", (0, 0))[0]
    parts = []
    if run != folder:
        parts.append(run.name.replace("-", " "))
    if step:
        parts.append(f"step {step:,}")
    return ", ".join(parts) or "starting"


def _table(search: "Search", trials: list["Trial"], max_rows: int) -> Any:
    """Returns the table to display: the running trials first, and then the best."""
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    counted = search.counted_trials(trials)
    best = search.ranking(trials)
    running = [each for each in trials if each.state == "running"]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in ("trial", "state", search.options.goal.removeprefix("scores."), *search.space):
        table.add_column(Text(printable(name)), justify="left" if len(table.columns) < 2 else "right", overflow="fold")
    incomplete = [each for each in counted if each.state != "complete"]
    for trial in [*running, *best, *incomplete][:max_rows]:
        state = _progress(search.folder / trial.name) if trial in running else trial.state
        cells = [
            trial.name,
            state,
            "" if trial.score is None else format_value(trial.score),
            *map(format_value, trial.settings.values()),
        ]
        style = "bold green" if trial in best[:1] else _STYLES.get(trial.state)
        table.add_row(*(Text(printable(cell)) for cell in cells), style=style)
    states = [each.state for each in counted]
    if trials and trials[-1].lineage:
        head = f"round {trials[-1].lineage['round']}"
    else:
        head = f"{len(counted)}/{search.size} trials"
    notes = "".join(f", {states.count(state)} {state}" for state in ("pruned", "failed") if state in states)
    return Group(Text(head + notes), table)


@contextmanager
def _live_table(search: "Search") -> Iterator[None]:
    """Redraws the table of trials until the block ends. It reads the folder, so it shows every worker's trials."""
    from rich.console import Console
    from rich.live import Live

    from trainer.experiments.journal import Journal

    console = Console(stderr=True)
    journal = Journal(search.folder)
    is_over = threading.Event()

    def draw() -> None:
        with suppress(OSError):
            live.update(_table(search, journal.trials(), max(3, min(12, console.height - 5))), refresh=True)

    def follow() -> None:
        while not is_over.wait(0.5):
            draw()

    with Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty()) as live:
        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()
            draw()


def _print_best(summary: dict[str, Any], out: Path) -> None:
    """Prints the best trial's settings as TOML, with its score in comments."""
    from trainer.config.spec import as_toml

    best = out / Path(summary["sweep.best.run"]).name
    print_line(f"# {summary['sweep.goal']} = {format_value(summary['sweep.best.score'])} in {best}")
    if "sweep.fair_score" in summary:
        fair = format_value(summary["sweep.fair_score"])
        print_line(f"# the best of many is partly luck; on rows that did not choose it, the best trial scores {fair}")
    print_line(f"# the whole config is {out / 'best.toml'}")
    if "sweep.best.schedule" in summary:
        print_line("# its settings at the start, and each time that they changed")
    settings = summary.get("sweep.best.schedule") or summary["sweep.best.settings"]
    click.echo(printable_lines(as_toml(settings)), nl=False)


@click.command(short_help="Search a config's settings.")
@click.argument("config", type=RUN)
@click.option("--out", type=RUN, metavar="DIR", help="The sweep's folder.  [default: the next of runs/001, ...]")
@set_option
@click.option("--workers", type=click.IntRange(1, 256), default=1, metavar="N", help="Train N trials at a time.")
@click.option("--resume", is_flag=True, help="Go on with the sweep, or join it if it is running.")
def sweep(config: Path, out: Path | None, settings: tuple[str, ...], workers: int, resume: bool) -> None:
    """Train a run for each trial of CONFIG's [sweep], and print the best settings.

    With --resume and no --out, it takes this config's newest sweep.
    """
    from trainer.config.spec import read_spec

    log_to_terminal()
    spec = read_spec(config, settings)
    from trainer.experiments.runs import RunFactory
    from trainer.experiments.sweeps import run_sweep

    with run_folder(config, out, resume, "sweep") as out:
        watcher = _live_table if sys.stderr.isatty() else None
        runs = RunFactory.of(spec, (), None, out if resume else None)
        summary = run_sweep(runs, {}, out, workers, resume, watcher)
    if "sweep.best.run" in summary:
        _print_best(summary, out)
