"""The `trainer init` command, which writes a config for a user's table or copies an example."""

import os
import re
import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import trainer
from trainer.cli.console import PATH, log_to_terminal, print_line, print_table, table_format
from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.core.paths import local_path

_SHAPES = "data/shapes"


def _write_table_config(table: Path, folder: Path, *options: Any) -> None:
    path = folder / "config.toml"
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists; choose another folder")
    from trainer.config.from_table import config_for_table
    from trainer.storage.atomic import write_text

    log_to_terminal()
    text, survey = config_for_table(table, folder, *options)
    write_text(path, text)
    rows = []
    for finding in survey.findings:
        is_left_out = not finding.column and finding.role not in ("target", "ignored")
        rows.append((finding.name, f"left out: {finding.role}" if is_left_out else finding.role, finding.note))
    print_table(("column", "read as", ""), rows)
    if survey.split:
        print_line(survey.split.describe())
    if survey.split and survey.split.is_guessed:
        print_line("that is the cautious choice; to choose for yourself, give --time, --group or --shuffled")
    print_line(f"wrote {path}, for {survey.rows:,} rows")
    print_line(f"next: trainer fit {shlex.quote(str(path))}")


def _write_messy_table(path: Path) -> None:
    from trainer.cli.example_table import write_customers

    if os.path.lexists(path):
        raise UsageError(f"{path} already exists; choose another folder")
    try:
        write_customers(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    print_line(f"wrote {path}")
    print_line(f"next: trainer init --from {shlex.quote(str(path))} --target left churn")


def _copy_example(example: str, folder: Path) -> None:
    """Copies an example's config into `folder`, with the data and the Python files that it mentions."""
    source = Path(trainer.__file__).parent / "configs"
    examples = {path.stem: path for path in sorted(source.glob("*.toml"))}
    if example not in examples:
        raise UsageError(f"there is no example {example!r}; {suggestion(example, [*examples, 'messy'])}")
    mentioned = re.findall(r'"(data/[\w.]+|\w+\.py)[":]', examples[example].read_text(encoding="utf-8"))
    if any(name.startswith("data/") for name in mentioned):
        mentioned.append("data/README.md")  # It credits the sources of the data.
    files = {"config.toml": examples[example]} | {name: source / name for name in ("hooks.py", *mentioned)}
    needs_shapes = files.pop(_SHAPES, None) is not None  # These pictures are drawn, and not copied.
    names = [*files, _SHAPES] if needs_shapes else list(files)
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise UsageError(f"{folder / taken[0]} already exists; choose another folder")
    try:
        for name, original in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, folder / name)
        if needs_shapes:
            from trainer.cli.example_images import draw_shapes

            draw_shapes(folder / _SHAPES)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    click.echo(f"wrote {', '.join(names)} in {folder}")
    click.echo(f"next: trainer {'sweep' if example == 'sweep' else 'fit'} {shlex.quote(str(folder / 'config.toml'))}")


def _levels(context: click.Context, option: click.Parameter, given: str | None) -> list[float]:
    """Returns the levels of `--quantiles` in rising order."""
    with suppress(ValueError):
        levels = [] if given is None else sorted(set(map(float, given.split(","))))
        if all(0 < level < 1 for level in levels):
            return levels
    raise click.BadParameter(f"{given!r} should be numbers between 0 and 1 with commas, such as 0.1,0.5,0.9")


@click.command(short_help="Write a config: for your own table, or an example.")
@click.argument("arguments", nargs=-1, required=True, metavar="[EXAMPLE] DIR")
@click.option("--from", "table", type=PATH, metavar="TABLE", help="Write the config for this table.")
@click.option("--target", "targets", multiple=True, metavar="COLUMN", help="What to predict. Repeatable.")
@click.option("--ignore", multiple=True, metavar="COLUMN", help="Leave this column out. Repeatable.")
@click.option("--time", metavar="COLUMN", help="If you will predict later rows: the column that orders them.")
@click.option("--group", metavar="COLUMN", help="If you will predict new customers, say: the column that names them.")
@click.option("--shuffled", is_flag=True, help="Split at random, although there is a date or a repeated identifier.")
@click.option("--task", type=click.Choice(["classification", "regression"]), help="[default: from the target's values]")
@click.option("--text", multiple=True, metavar="COLUMN", help="Read this column as prose. Repeatable.")
@click.option(
    "--quantiles", metavar="LEVELS", callback=_levels, help="Predict these, such as 0.1,0.5,0.9, and not the mean."
)
@table_format
def init(
    arguments: tuple[str, ...],
    table: Path | None,
    targets: tuple[str, ...],
    ignore: tuple[str, ...],
    time: str | None,
    group: str | None,
    shuffled: bool,
    task: Any,
    text: tuple[str, ...],
    quantiles: list[float],
    **format: Any,
) -> None:
    """Write DIR/config.toml for your own table, or else write an example there with its data and a sample hooks.py.

    EXAMPLE is digits (the default), iris, wdbc, recurrent, merging, maximise, fashion_mnist,
    fashion_cnn, images, gpt, shakespeare, gan, vae, diffusion, lstm, ppo, pinn, distillation, finetune, lora or sweep.
    messy is only a table, to try --from on.
    """
    if (time is not None) + (group is not None) + shuffled > 1:
        raise click.UsageError("--time, --group and --shuffled are three ways to split the rows; give one")
    split_by = None
    if time is not None:
        split_by = ("time", time)
    elif group is not None:
        split_by = ("group", group)
    folder = local_path(arguments[-1], "the folder")
    has_format = any(value is not None for value in format.values())
    if table or targets or ignore or split_by or shuffled or task or text or quantiles or has_format:
        if not (table and targets and len(arguments) == 1):
            raise click.UsageError("for your own table, give --from TABLE, --target COLUMN and a folder")
        return _write_table_config(table, folder, targets, ignore, task, split_by, shuffled, text, quantiles, format)
    if len(arguments) > 2:
        raise click.UsageError("give a folder, with at most an example's name before it")
    example = arguments[0] if len(arguments) == 2 else "digits"
    if example == "messy":
        return _write_messy_table(folder / "data/customers.csv")
    _copy_example(example, folder)
