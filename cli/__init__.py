"""The `trainer` command. Commands import the library when they run, so `--help` needs no torch."""

import click

from trainer.cli import control, examples, inspecting, models, pages, predicting, rewinding, scoring, sweeping, training
from trainer.cli.console import CommandGroup

__all__ = ["main"]


@click.group(cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hooktrainer")
def main() -> None:
    """Train PyTorch networks from a TOML config.

    Start with: trainer init demo && trainer fit demo/config.toml
    """


for _command in (
    examples.init,
    training.fit,
    sweeping.sweep,
    inspecting.describe,
    inspecting.profile,
    inspecting.check,
    rewinding.find_lr,
    rewinding.explain,
    rewinding.replay,
    rewinding.fork,
    rewinding.diff,
    pages.watch,
    pages.report,
    scoring.score,
    scoring.importance,
    predicting.predict,
    models.export,
    models.merge,
    models.maximise,
    control.get,
    control.set_,
    control.pause,
    control.continue_,
    control.save,
    control.stop,
):
    main.add_command(_command)
