"""Loads a saved model for the commands that take one."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from trainer.cli.console import RUN, log_to_terminal

if TYPE_CHECKING:
    from trainer.models.model import Model

config_option = click.option(
    "--config", type=RUN, metavar="CONFIG", help="Needed if the network or a preprocessor is your own code."
)


def check_suffix(out: Path, *suffixes: str) -> None:
    if out.suffix.lower() not in suffixes:
        raise click.BadParameter(f"{out} should end in {' or '.join(suffixes)}", param_hint="--out")


def load(model: Path, config: Path | None) -> "Model":
    """Loads a saved model. `config` is needed if its network or a preprocessor is the user's own code."""
    from trainer.config.spec import read_spec
    from trainer.models.files import load_model

    log_to_terminal("WARNING")
    if config is None:
        return load_model(model)
    from trainer.config.build import load_model_with_config
    from trainer.facade import Trainer

    return load_model_with_config(read_spec(config), model, Trainer)
