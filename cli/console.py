"""The options, logging, error handling and printing that all the commands share."""

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from trainer.core.errors import TrainerError, UsageError
from trainer.core.paths import is_url, local_path
from trainer.core.text import printable, printable_lines
from trainer.core.user_code import is_user_module

_F = TypeVar("_F", bound=Callable[..., Any])


class _LocalPath(click.Path):
    """A path on this machine. `locate` refuses an address such as s3://bucket, or gives the path of its local copy."""

    def __init__(self, locate: Callable[[Any, str], Path]) -> None:
        super().__init__(path_type=Path)
        self._locate = locate

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if param is None:
            name = "the path"
        elif param.opts[0].startswith("-"):
            name = param.opts[0]
        else:
            name = param.human_readable_name
        return super().convert(self._locate(value, name), param, ctx)


def _fetched(value: Any, name: str, is_model: bool) -> Path:
    if not is_url(str(value)):
        return local_path(value, name)
    from trainer.storage.remote import fetched_path

    return fetched_path(value, name, is_model)


PATH = _LocalPath(local_path)
RUN = _LocalPath(functools.partial(_fetched, is_model=False))  # or a config, which may be a run's own
MODEL = _LocalPath(functools.partial(_fetched, is_model=True))
set_option = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Override one value of the config."
)


def table_format(command: _F) -> _F:
    """Adds the options that say how a table is written, for the cases where that cannot be detected."""
    options = (
        click.option("--delimiter", help="What separates the table's cells, if that is unclear."),
        click.option("--decimal", type=click.Choice([".", ","]), help="Its decimal mark, if that is unclear."),
        click.option("--skip", type=click.IntRange(0), metavar="N", help="The lines above its header, if unclear."),
        click.option("--encoding", help="Its encoding.  [default: utf-8]"),
        click.option("--header/--no-header", default=None, help="Whether it names its columns."),
        click.option("--sheet", metavar="NAME", help="The sheet of a workbook, if several have a table."),
        click.option("--day-first/--month-first", default=None, help="How to read a date such as 01/02/2024."),
        click.option("--time-zone", metavar="ZONE", help="That of times which have none, such as Europe/Paris."),
        click.option("--multiline", is_flag=True, default=None, help="Quoted cells hold lines that look like rows."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def print_line(text: str, err: bool = False) -> None:
    """Prints one line with its control characters escaped, since it may hold a user's names."""
    click.echo(printable(text), err=err)


def log_to_terminal(level: str = "INFO") -> None:
    from loguru import logger

    def write(message: Any) -> None:
        name = message.record["level"].name
        colour = {"WARNING": "yellow", "ERROR": "red"}.get(name)
        label = click.style(f"{name.lower()}: ", fg=colour) if colour else ""
        text = label + printable_lines(message.record["message"])
        # A live display replaces sys.stderr, so it is looked up for each message.
        print(text if sys.stderr.isatty() else click.unstyle(text), file=sys.stderr)

    logger.remove()
    logger.add(write, level=level)


def _user_frames(error: BaseException) -> list[str]:
    """Returns the formatted frames of the traceback that are in the user's code, and not in a library."""
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_user_module(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)
        and not frame.f_code.co_filename.startswith("<")
    ]
    return traceback.StackSummary.extract(iter(frames)).format()


def _print_error(error: Exception) -> None:
    """Prints the frames of the user's own code, and then the error. An unexpected error gets its whole traceback."""
    is_ours = isinstance(error, TrainerError)
    frames = _user_frames((error.__cause__ or error) if is_ours else error)
    if frames:
        trace = "Traceback (your code, most recent call last):\n" + "".join(frames)
        click.echo(printable_lines(trace), err=True, nl=False)
    if is_ours:
        click.echo(click.style("error: ", fg="red") + str(error), err=True)
    elif frames or isinstance(error, SyntaxError):
        click.echo(printable_lines("".join(traceback.format_exception_only(error))), err=True, nl=False)
    else:
        click.echo(printable_lines("".join(traceback.format_exception(error))), err=True, nl=False)


def run_and_report_errors(work: Callable[[], object]) -> int:
    """Calls `work`, prints any error that it raises, and returns the exit code."""
    try:
        work()
    except KeyboardInterrupt as interrupt:
        if interrupt.args:  # After a second Ctrl-C, threads and loaders are not waited for.
            sys.stderr.flush()
            os._exit(130)
        return 130
    except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
        raise
    except Exception as error:
        _print_error(error)
        return 2 if isinstance(error, UsageError) else 1
    return 0


class CommandGroup(click.Group):
    """A group that lists its commands in the order they were added, and turns their errors into exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, {"maximize": "maximise"}.get(cmd_name, cmd_name))

    def invoke(self, ctx: click.Context) -> None:
        ctx.exit(run_and_report_errors(lambda: super(CommandGroup, self).invoke(ctx)))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    """Prints aligned columns. `right` has the positions of those that are aligned to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=any(header), header_style="bold")
    for position, name in enumerate(header):
        table.add_column(name, justify="right" if position in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 160)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_values(values: dict[str, Any], as_json: bool) -> None:
    import json

    from trainer.registry.formatting import format_value

    width = max(map(len, map(printable, values)), default=0)
    lines = (f"{printable(path):{width}}  {printable(format_value(value))}" for path, value in values.items())
    click.echo(json.dumps(values, indent=2) if as_json else "\n".join(lines))
