"""The commands that make something new from saved models: `export`, `merge` and `maximise`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trainer.cli.console import MODEL, PATH, RUN, log_to_terminal, print_line, print_table
from trainer.cli.loading import check_suffix, config_option, load
from trainer.core.errors import error_context

if TYPE_CHECKING:
    from trainer.models.model import Model


def _example_inputs(config: Path) -> Any:
    """Returns the inputs of a small batch of the config's training data, to trace the model with."""
    from trainer.config.spec import one_fold, read_spec
    from trainer.facade import Trainer

    data = Trainer.from_config(one_fold(read_spec(config))).registry["data.train.self"]
    batch = next(data.batches(2))
    if data.spec.whole or not isinstance(batch.inputs, tuple):
        return batch.inputs
    return (*batch.inputs, batch.targets)


def _tokenizer_of(config: Path) -> str | None:
    """Returns the name or the folder of the tokenizer under `[data.train]`, if there is one."""
    from trainer.config.spec import read_spec

    spec = read_spec(config)
    name = spec.tables.get("data", {}).get("train", {}).get("tokenizer")
    if not isinstance(name, str):
        return None
    return str(spec.folder / name) if (spec.folder / name).is_dir() else name


@click.command(short_help="Write a model for ONNX, torch, Hugging Face or Lightning.")
@click.argument("model", type=MODEL)
@click.option(
    "--format", type=click.Choice(["onnx", "torch", "hf", "lightning"]), required=True, help="torch is torch.export's."
)
@click.option("--out", type=PATH, required=True, metavar="PATH", help="The file to write; for hf, a new folder.")
@config_option
@click.option("--tokenizer", metavar="NAME", help="For hf.  [default: that of the model which was fine-tuned]")
def export(model: Path, format: Any, out: Path, config: Path | None, tokenizer: str | None) -> None:
    """Write MODEL for serving.

    onnx and torch take raw values in batches of any size, and include the preprocessing and the link.
    hf is a folder for from_pretrained, with its tokenizer. lightning is a file for load_from_checkpoint.
    """
    if out.suffix == ".safetensors":
        raise click.BadParameter(f"{out} would be taken for a model; choose another name", param_hint="--out")
    from trainer.models.exporting import export_model

    if format == "lightning" and not config:
        from trainer.models.lightning_export import export_saved_module

        export_saved_module(model, out)
        return print_line(f"wrote {out}")
    loaded = load(model, config)
    example = None
    if config and format in ("onnx", "torch") and not (loaded.input_shape or loaded.preprocess.sample_shape):
        example = _example_inputs(config)
    if config and format == "hf" and not tokenizer:
        tokenizer = _tokenizer_of(config)
    export_model(loaded, out, format, example=example, tokenizer=tokenizer)
    print_line(f"wrote {out}")


def _parse_numbers(text: str, option: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} should be numbers with commas between them", param_hint=option) from None


def _soup_members(config: Path, models: tuple[Path, ...], arguments: dict[str, Any]) -> tuple[Path, ...]:
    """Scores the candidates for a soup, prints the result, and returns the models to average."""
    from trainer.config.spec import read_spec
    from trainer.core.construction import construct
    from trainer.experiments.model_scoring import choose_soup

    rows, goal, score = construct(choose_soup, arguments, None, read_spec(config), models)
    cells = [(path, f"{own_score:.5g}", "in the soup" if is_in else "") for path, own_score, is_in in rows]
    print_table(("model", goal, ""), cells)
    print_line(f"the soup scores {score:.5g}")
    kept = tuple(path for path, _, is_in in rows if is_in)
    return kept if len(kept) > 1 else kept * 2  # A merge needs two, and a model's mean with itself is that model.


@click.command(short_help="Merge saved weights.")
@click.argument("models", nargs=-1, required=True, type=MODEL, metavar="MODEL...")
@click.option(
    "--out", type=PATH, metavar="FILE", help="The .safetensors file to write; for Hugging Face folders, a new folder."
)
@click.option(
    "--method",
    metavar="M",
    help="average (the default), weighted, max, slerp, task_arithmetic, ties, dare, soup, or file.py:Name.",
)
@click.option("--weights", metavar="3,8", help="A weight for each model.")
@click.option(
    "--only", multiple=True, metavar="PATTERN", help="Merge these tensors, and keep the first model's others."
)
@click.option("--base", type=MODEL, metavar="MODEL", help="What the models were fine-tuned from.")
@click.option("--align", is_flag=True, help="First match each model's hidden units to the first's.")
@click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="An argument of the method, such as density=0.3."
)
@click.option("--config", type=RUN, metavar="CONFIG", help="For soup: the data and scorers that judge it.")
@click.option("--allow-mismatch", is_flag=True, help="Merge models of other layers, labels, columns or preprocessing.")
@click.option("--dry-run", is_flag=True, help="List each tensor's rule, and write nothing.")
def merge(
    models: tuple[Path, ...],
    out: Path | None,
    method: str | None,
    weights: str | None,
    only: tuple[str, ...],
    base: Path | None,
    align: bool,
    settings: tuple[str, ...],
    config: Path | None,
    allow_mismatch: bool,
    dry_run: bool,
) -> None:
    """Merge MODELs, each a .safetensors file, a checkpoint, a run folder or a Hugging Face folder.

    Tensors are named layers.<key>. Memory follows the largest tensor, not the models' size.
    """
    if out is None and not dry_run:
        raise click.UsageError("give --out FILE, or --dry-run")
    from rich.console import Console
    from rich.progress import Progress

    from trainer.config.spec import parse_override
    from trainer.mergers import as_merger, merge_files

    log_to_terminal("WARNING")
    if (method == "soup") != (config is not None):
        raise click.UsageError("--method soup and --config CONFIG go together")
    if config:
        if weights or only or base or align:
            raise click.UsageError("a soup is the plain mean of whole models; leave out the other methods' options")
        models = _soup_members(config, models, dict(map(parse_override, settings)))
        method = "average"
        settings = ()
        allow_mismatch = True  # Each model has been checked against the config, and their mean has been scored.
    arguments = dict(map(parse_override, settings))
    if "base" in arguments:
        raise click.UsageError("give the base as --base MODEL")
    method = method or "average"
    if weights and method == "average":
        method = "weighted"
    spec = {"type": method, **arguments}
    if weights:
        spec["weights"] = _parse_numbers(weights, "--weights")
    with error_context(f"--method {method}"):
        merger = as_merger(spec, only or None)
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("merging")
        plan = merge_files(
            merger,
            models,
            None if dry_run else out,
            base=base,
            align=align,
            allow_mismatch=allow_mismatch,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    if dry_run:
        rows = [(f"layers.{name}", method if rule else "kept from the first") for name, rule in plan.items()]
        print_table(("tensor", "rule"), rows)
    count = f"{sum(map(bool, plan.values()))} of {len(plan)} tensors"
    print_line(f"would merge {count}" if dry_run else f"merged {count} into {out}")


def _parse_target(text: str, model: "Model") -> Any:
    """Parses numbers with commas as one output vector. Any other text is left for `maximise` to interpret."""
    with suppress(ValueError):
        if text not in map(str, model.labels or ()) and not text.isdecimal():
            numbers = [float(part) for part in text.split(",")]
            return numbers if len(numbers) > 1 else numbers[0]
    return text


@click.command(short_help="Find an input that gives a wanted output.")
@click.argument("model", type=MODEL)
@click.option(
    "--target",
    "targets",
    multiple=True,
    required=True,
    metavar="T",
    help="A class, a label, all, an output such as 0.9,0.1, or a unit such as activations.hidden:3. Repeatable.",
)
@click.option("--out", type=PATH, required=True, metavar="FILE", help="The .npy, .csv or .png file to write.")
@config_option
@click.option(
    "--desired-cost", default=0.05, show_default=True, help="The summed squared difference that counts as reached."
)
@click.option("--max-steps", default=1024, show_default=True, help="Of each attempt.")
@click.option("--attempts", default=2, show_default=True, help="Fresh starts, at most.")
@click.option("--lr", type=float, help="Adam's rate.  [default: 2% of the data's range]")
@click.option("--l2", default=0.0, help="A penalty on the input's size.")
@click.option("--total-variation", default=0.0, help="A penalty on differences between neighbours.")
@click.option(
    "--bounds", default="data", show_default=True, metavar="data|none|LOW,HIGH", help="Where the input must stay."
)
@click.option("--seed", default=0, show_default=True)
def maximise(
    model: Path, targets: tuple[str, ...], out: Path, config: Path | None, bounds: str, **settings: Any
) -> None:
    """Find an input that makes MODEL give each target. Exit 1 if any is not reached."""
    check_suffix(out, ".npy", ".csv", ".png")
    from trainer.analysis import maximisation
    from trainer.analysis.maximisation_output import check_maximise_output, save_found

    check_maximise_output(out)
    loaded = load(model, config)
    wanted = [_parse_target(text, loaded) for text in targets]
    limits: Any = bounds if bounds in ("data", "none") else _parse_numbers(bounds, "--bounds")
    found = maximisation.maximise(loaded, wanted if len(wanted) > 1 else wanted[0], bounds=limits, **settings)
    save_found(found, out, loaded)
    rows = [(each.target, f"{each.cost:.4g}", each.reason or "reached") for each in found]
    print_table(("target", "cost", "result"), rows)
    print_line(f"wrote {out}")
    raise click.exceptions.Exit(0 if all(each.success for each in found) else 1)
