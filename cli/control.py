"""The commands that talk to a live run. None imports torch."""

from pathlib import Path
from typing import Any

import click

from trainer.cli.console import PATH, print_values, say
from trainer.core.errors import RunError, UsageError
from trainer.storage.folders import is_alive, kind_of

_run = click.argument("run", type=PATH)


def _ask(run: Path, command: str, argument: Any = None) -> dict[str, Any] | None:
    from trainer.storage.channel import ask

    reply = ask(run, [command, argument], lambda: click.echo("waiting for a step or a hook to finish", err=True))
    if reply and "error" in reply:
        raise (RunError if reply.get("failed") else UsageError)(reply["error"])
    return reply


def _order(run: Path, command: str, argument: Any = None) -> dict[str, Any]:
    if (reply := _ask(run, command, argument)) is None:
        again = f"trainer {'sweep' if kind_of(run) == 'sweep' else 'fit'} {run}/config.toml --out {run} --resume"
        raise RunError(f"the run in {run} is not alive; go on with: {again}")
    return reply


@click.command(short_help="Show a run's registry values.")
@_run
@click.argument("patterns", nargs=-1, required=True, metavar="PATTERN...")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def get(run: Path, patterns: tuple[str, ...], as_json: bool) -> None:
    """Show the values that PATTERN matches in a live RUN, or the last ones of one that has ended."""
    pattern = patterns[0] if len(patterns) == 1 else "{" + ",".join(patterns) + "}"
    if reply := _ask(run, "get", pattern):
        return print_values(reply["values"], as_json)
    from trainer.storage.records import last_values

    if not is_alive(run):
        say(f"the run in {run} is not alive; these are its last saved values", err=True)
    print_values(last_values(run, pattern), as_json)


@click.command("set", short_help="Change values in a live run.")
@_run
@click.argument("settings", nargs=-1, required=True, metavar="KEY=VALUE...")
def set_(run: Path, settings: tuple[str, ...]) -> None:
    """Change values in a live RUN, all at one step or none. KEY may be a pattern."""
    from trainer.config.spec import setting

    reply = _order(run, "set", dict(map(setting, settings)))
    for path, value in reply["values"].items():
        say(f"step {reply['step']}: {path} = {value}")


@click.command()
@_run
def pause(run: Path) -> None:
    """Pause a live run between two steps."""
    say(f"paused at step {_order(run, 'pause')['step']}")


@click.command("continue")
@_run
def continue_(run: Path) -> None:
    """Let a paused run go on."""
    say(f"continuing from step {_order(run, 'continue')['step']}")


@click.command()
@_run
def save(run: Path) -> None:
    """Have a live run save a checkpoint, which is kept."""
    say(f"saved {run / _order(run, 'save')['values']['file']}")


@click.command()
@_run
def stop(run: Path) -> None:
    """End a live run, with a checkpoint and a model."""
    step = _order(run, "stop")["step"]
    say(f"stopping the {kind_of(run)}" if kind_of(run) else f"stopped at step {step}")
