"""The `trainer score` and `trainer importance` commands."""

from pathlib import Path

import click

from trainer.cli.console import MODEL, RUN, log_to_terminal, print_values, set_option
from trainer.core.errors import UsageError


@click.command(short_help="Run a config's scorers on saved weights.")
@click.argument("config", type=RUN)
@click.argument("model", type=MODEL)
@set_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def score(config: Path, model: Path, settings: tuple[str, ...], as_json: bool) -> None:
    """Run CONFIG's scorers on MODEL: a .safetensors file, a checkpoint or a run folder."""
    from trainer.config.spec import read_spec
    from trainer.experiments.model_scoring import score_saved_model
    from trainer.registry.formatting import plain_values

    log_to_terminal("WARNING")
    if not (scores := score_saved_model(read_spec(config, settings), model)):
        raise UsageError(f"{config} has no data to score on; add a set such as [data.validation]")
    print_values(plain_values(scores), as_json)


@click.command(short_help="Show how much a model relies on each column.")
@click.argument("config", type=RUN)
@click.argument("model", type=MODEL)
@set_option
@click.option("--on", default="validation", show_default=True, metavar="SET", help="The config's set to measure on.")
@click.option("--repeats", type=click.IntRange(1, 1000), default=3, show_default=True, help="Shuffles of each column.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def importance(config: Path, model: Path, settings: tuple[str, ...], on: str, repeats: int, as_json: bool) -> None:
    """Shuffle each column of the table in turn, and show how much MODEL's loss rises."""
    from trainer.config.spec import read_spec
    from trainer.experiments.model_scoring import column_importance

    log_to_terminal("WARNING")
    found = column_importance(read_spec(config, settings), model, on, repeats)
    if as_json:
        return print_values({name: mean for name, (mean, _) in found.items()}, as_json)
    texts = {name: f"{mean:.5g}" + ("" if std is None else f" ± {std:.2g}") for name, (mean, std) in found.items()}
    print_values(texts, as_json)
