"""The commands that talk to a live run. None imports torch."""

from pathlib import Path
from typing import Any

import click

from trainer.cli.console import RUN, print_line, print_values
from trainer.core.errors import RunError, UsageError
from trainer.storage.folders import is_alive, kind_of

_run_argument = click.argument("run", type=RUN)


def _ask(run: Path, command: str, argument: Any = None) -> dict[str, Any] | None:
    """Sends a command to the run and returns its reply, or None if the run is not alive."""
    from trainer.storage.channel import ask

    reply = ask(run, [command, argument], lambda: click.echo("waiting for a step or a hook to finish", err=True))
    if reply and "error" in reply:
        error_class = RunError if reply.get("failed") else UsageError
        raise error_class(reply["error"])
    return reply


def _ask_live(run: Path, command: str, argument: Any = None) -> dict[str, Any]:
    """Sends a command to the run and returns its reply. Raises if the run is not alive."""
    if (reply := _ask(run, command, argument)) is None:
        from trainer.storage.remote import RemoteFolder

        if remote := RemoteFolder.of(run):
            raise RunError(f"{remote.address} is not being trained on this machine; give the command where it is")
        verb = "sweep" if kind_of(run) == "sweep" else "fit"
        resume_command = f"trainer {verb} {run}/config.toml --out {run} --resume"
        raise RunError(f"the run in {run} is not alive; go on with: {resume_command}")
    return reply


@click.command(short_help="Show a run's registry values.")
@_run_argument
@click.argument("patterns", nargs=-1, required=True, metavar="PATTERN...")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def get(run: Path, patterns: tuple[str, ...], as_json: bool) -> None:
    """Show the values that PATTERN matches in a live RUN, or the last ones of one that has ended."""
    pattern = patterns[0] if len(patterns) == 1 else "{" + ",".join(patterns) + "}"
    if reply := _ask(run, "get", pattern):
        return print_values(reply["values"], as_json)
    from trainer.storage.saved_values import last_values

    if not is_alive(run):
        print_line(f"the run in {run} is not alive; these are its last saved values", err=True)
    print_values(last_values(run, pattern), as_json)


@click.command("set", short_help="Change values in a live run.")
@_run_argument
@click.argument("settings", nargs=-1, required=True, metavar="KEY=VALUE...")
def set_(run: Path, settings: tuple[str, ...]) -> None:
    """Change values in a live RUN, all at one step or none. KEY may be a pattern."""
    from trainer.config.spec import parse_override

    reply = _ask_live(run, "set", dict(map(parse_override, settings)))
    for path, value in reply["values"].items():
        print_line(f"step {reply['step']}: {path} = {value}")


@click.command()
@_run_argument
def pause(run: Path) -> None:
    """Pause a live run between two steps."""
    print_line(f"paused at step {_ask_live(run, 'pause')['step']}")


@click.command("continue")
@_run_argument
def continue_(run: Path) -> None:
    """Let a paused run go on."""
    print_line(f"continuing from step {_ask_live(run, 'continue')['step']}")


@click.command()
@_run_argument
def save(run: Path) -> None:
    """Have a live run save a checkpoint, which is kept."""
    print_line(f"saved {run / _ask_live(run, 'save')['values']['file']}")


@click.command()
@_run_argument
def stop(run: Path) -> None:
    """End a live run, with a checkpoint and a model."""
    step = _ask_live(run, "stop")["step"]
    print_line(f"stopping the {kind_of(run)}" if kind_of(run) else f"stopped at step {step}")
