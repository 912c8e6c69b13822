"""The commands `describe`, `profile` and `check`, which examine a config without training it."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import click

from trainer.cli.console import PATH, RUN, log_to_terminal, print_line, print_table, print_values, set_option
from trainer.cli.loading import check_suffix
from trainer.core.text import printable_lines
from trainer.storage.output_files import check_output, first_bytes

_LONGEST_TABLE = 12
_GRADIENT_REPORT = re.compile(rb'\| tensor \| count \| failed \| kinks |\{\s+"passed": \w+,\s+"culprits"')  # its start


@click.command(short_help="Show a config's layers, engine, hook order and registry keys.")
@click.argument("config", type=RUN)
@click.argument("pattern", required=False)
@set_option
def describe(config: Path, pattern: str | None, settings: tuple[str, ...]) -> None:
    """Check CONFIG, and show its layers, its engine, its hooks' order and its registry keys.

    With PATTERN, show only the registry values that it matches. Nothing is trained or written.
    """
    from trainer.config.spec import one_fold, read_spec
    from trainer.facade import Trainer

    log_to_terminal("WARNING")
    # With a folder, the run has the hooks that `fit` would give it. The folder is never created.
    run = Trainer.from_config(one_fold(read_spec(config, settings)), out="unused").describe(pattern)
    if pattern:
        return print_values(run.values, as_json=False)
    print_table(("layer", "type", "input", "output", "parameters"), run.layers, right=(4,))
    for line in ("", f"data: {run.data}", f"engine: {run.engine}", ""):
        print_line(line)
    print_table(("hook", "type", "runs", "writes"), run.hooks)
    click.echo()
    print_table(("registry", "keys"), run.keys)


@click.command(short_help="Show where the time of a config's steps goes.")
@click.argument("config", type=RUN)
@set_option
@click.option("--steps", type=click.IntRange(1), default=20, show_default=True, help="Steps to time, after a warm-up.")
@click.option("--json", "as_json", is_flag=True, help="Print all the figures, in seconds.")
def profile(config: Path, settings: tuple[str, ...], steps: int, as_json: bool) -> None:
    """Time some steps of CONFIG: the wait for data, each layer and kind of operation, the optimizer and each hook.

    An operation that torch runs is shown with the line of your code that it comes from. No run folder is written.
    """
    from trainer.config.spec import one_fold, read_spec
    from trainer.facade import Trainer

    log_to_terminal("WARNING")
    found = Trainer.from_config(one_fold(read_spec(config, settings)), out="unused").profile(steps)
    if as_json:
        return click.echo(json.dumps(dataclasses.asdict(found), indent=2))

    def show(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> None:
        """Prints rows that start with a name and its seconds."""
        if len(rows) > _LONGEST_TABLE:
            rest = rows[_LONGEST_TABLE - 1 :]
            rows = [*rows[: _LONGEST_TABLE - 1], (f"{len(rest)} more", sum(row[1] for row in rest))]
        cells = [
            (name, f"{1e3 * seconds:,.3f}", f"{seconds / found.seconds:.0%}", *more) for name, seconds, *more in rows
        ]
        click.echo()
        print_table((header[0], "ms", "share", *header[1:]), cells, right=(1, 2))

    print_line(f"{found.engine} engine: {1e3 * found.seconds:,.3f} ms a step, as the mean of {found.steps:,} steps")
    parts = [("waiting for data", found.data), ("forward and backward", found.passes), ("optimizer", found.optimizer)]
    hooks = [(f"hook {name}", seconds) for name, seconds in found.hooks.items() if seconds]
    show(("part",), [*parts, ("Python and autograd", found.other), *hooks])
    show(("layer",), list(found.layers.items()))
    operations = [(each["name"], each["seconds"], each["by"], each["line"] or "") for each in found.operations]
    show(("operation", "run by", "line"), operations)


@click.command(short_help="Check the network's gradients; exit 1 on a failure.")
@click.argument("config", type=RUN)
@set_option
@click.option("--rows", type=click.IntRange(1), default=4, show_default=True, help="Training rows to check on.")
@click.option("--only", multiple=True, metavar="PATTERN", help="Check these parameters, and not all.")
@click.option(
    "--skip",
    multiple=True,
    type=click.Choice(["feedback", "learning", "activations", "frozen", "alive"]),
    help="Leave a part out.",
)
@click.option("--verbose", is_flag=True, help="Add the implemented, measured and difference matrices.")
@click.option("--out", type=PATH, metavar="FILE", help="Also write the report as .md or .json.")
def check(
    config: Path,
    settings: tuple[str, ...],
    rows: int,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    verbose: bool,
    out: Path | None,
) -> None:
    """Compare the derivatives of CONFIG's network and loss with finite differences."""
    is_json = bool(out and out.suffix.lower() == ".json")
    if out:
        check_suffix(out, ".md", ".json")
        out = check_output(out, "a gradient report", lambda path: bool(_GRADIENT_REPORT.match(first_bytes(path))))
    from trainer.analysis.gradcheck.run_check import check_run_gradients
    from trainer.config.spec import one_fold, read_spec
    from trainer.facade import Trainer
    from trainer.storage.atomic import write_text

    log_to_terminal("WARNING")
    options: dict[str, Any] = dict.fromkeys(skip, False) | {"parameters": only or "layers.**", "verbose": verbose}
    run = Trainer.from_config(one_fold(read_spec(config, settings)))
    result = check_run_gradients(run.registry, rows, **options)
    click.echo(printable_lines(repr(result)))
    if out:
        write_text(out, result.to_json() if is_json else result.to_markdown())
    raise click.exceptions.Exit(0 if result.passed else 1)
