"""`trainer init`."""

import re
import shlex
import shutil
from pathlib import Path

import click

import trainer
from trainer.core.errors import UsageError
from trainer.core.names import suggestion

_SHAPES = "data/shapes"


@click.command(short_help="Write a runnable config, its data and a sample hooks.py.")
@click.argument("arguments", nargs=-1, required=True, metavar="[EXAMPLE] DIR")
def init(arguments: tuple[str, ...]) -> None:
    """Write an example into DIR: config.toml, its data and a sample hooks.py.

    EXAMPLE is digits (the default), iris, wdbc, recurrent, merging, maximise, fashion_mnist,
    fashion_cnn, images, gpt, gan, vae, distillation, finetune, lora or sweep.
    """
    if len(arguments) > 2:
        raise click.UsageError("give a folder, with at most an example's name before it")
    *_, example, folder = "digits", *arguments
    source = Path(trainer.__file__).parent / "configs"
    examples = {path.stem: path for path in sorted(source.glob("*.toml"))}
    if example not in examples:
        raise UsageError(f"there is no example {example!r}; {suggestion(example, examples)}")
    named = re.findall(r'"(data/[\w.]+|\w+\.py)[":]', examples[example].read_text(encoding="utf-8"))
    credit = ["data/README.md"] * any(name.startswith("data/") for name in named)
    files = {"config.toml": examples[example]} | {name: source / name for name in ("hooks.py", *named, *credit)}
    drawn = [_SHAPES] * (files.pop(_SHAPES, None) is not None)
    if taken := [name for name in (*files, *drawn) if (Path(folder) / name).exists()]:
        raise UsageError(f"{Path(folder) / taken[0]} already exists; choose another folder")
    try:
        for name, original in files.items():
            (Path(folder) / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(original, Path(folder) / name)
        for name in drawn:
            from trainer.cli.shapes import draw_shapes

            draw_shapes(Path(folder) / name)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    click.echo(f"wrote {', '.join([*files, *drawn])} in {folder}")
    click.echo(
        f"next: trainer {'sweep' if example == 'sweep' else 'fit'} {shlex.quote(str(Path(folder) / 'config.toml'))}"
    )
