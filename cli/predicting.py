"""The `trainer predict` command."""

from pathlib import Path
from typing import Any

import click

from trainer.cli.console import MODEL, PATH, print_line, table_format
from trainer.cli.loading import check_suffix, config_option, load
from trainer.storage.remote import fetched_path


@click.command(short_help="Write a model's predictions for new data.", context_settings={"allow_extra_args": True})
@click.argument("model", type=MODEL)
@click.argument("input", type=PATH)
@click.option("--out", type=PATH, required=True, metavar="FILE", help="The .csv, .tsv or .parquet file to write.")
@click.option("--with", "others", type=MODEL, multiple=True, metavar="MODEL...", help="Average with these models.")
@config_option
@click.option("--id", "ids", multiple=True, metavar="COLUMN", help="Copy this column of INPUT into the result.")
@click.option("--allow-shift", is_flag=True, help="Predict even if a whole column is empty, or seems in another unit.")
@click.option(
    "--device", default="cpu", show_default=True, help="Such as cuda or cuda:1; auto takes a GPU if there is one."
)
@table_format
def predict(
    model: Path,
    input: Path,
    out: Path,
    others: tuple[Path, ...],
    config: Path | None,
    ids: tuple[str, ...],
    allow_shift: bool,
    device: str,
    **format: Any,
) -> None:
    """Apply MODEL, with its saved preprocessing, to each row of INPUT: a table, a .npy or IDX file, or pictures."""
    check_suffix(out, ".csv", ".tsv", ".parquet")
    extra_args = click.get_current_context().args  # In `--with a b c`, these are b and c.
    if extra_args and not others:
        raise click.UsageError(f"got the extra argument {extra_args[0]}; to average several models, use --with")
    if out.exists() and input.exists() and out.samefile(input):
        raise click.BadParameter(f"{out} is the input; choose another file", param_hint="--out")
    if model.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".gz"):
        raise click.UsageError(f"{model} is no model; give the model first, and then the data")
    from trainer.core.devices import resolve_device
    from trainer.models.ensemble import Ensemble
    from trainer.models.prediction_tables import write_predictions

    paths = [model, *others, *(fetched_path(each, "--with", is_model=True) for each in extra_args)]
    models = [load(path, config) for path in paths]
    for each in models:
        each.network.to(resolve_device(device, each.network))
    rows = write_predictions(Ensemble(models) if others else models[0], input, out, ids, format, allow_shift)
    print_line(f"wrote {rows:,} predictions to {out}")
