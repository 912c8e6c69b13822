"""What is released stays: api.txt may gain lines, and none may change. Run this file to print it."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import click
from support import small_run

from trainer.cli import main
from trainer.config.spec import LISTS, TABLES
from trainer.core import catalogue
from trainer.data.splitting.splits import Split
from trainer.data.tables.reader import TableReader
from trainer.experiments.space import Dimension, SweepOptions
from trainer.scheduling.hook import RESERVED
from trainer.scheduling.intervals import EVENTS
from trainer.training.options import DistributedOptions, RunOptions


def signature(function):
    def shown(parameter):
        default = parameter.default
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**", parameter.KEYWORD_ONLY: ":"}
        value = "" if default is parameter.empty else f"={getattr(default, '__name__', None) or repr(default)}"
        return stars.get(parameter.kind, "") + parameter.name + value

    return "(" + ", ".join(shown(p) for p in inspect.signature(function).parameters.values() if p.name != "self") + ")"


def surface():
    for name in (
        "",
        ".hooks",
        ".scorers",
        ".mergers",
        ".preprocessors",
        ".ops",
        ".experiments",
        ".estimators",
        ".keys",
    ):
        module = importlib.import_module("trainer" + name)
        for item in module.__all__:
            thing = getattr(module, item)
            is_called = callable(thing) and not item.endswith("Error")
            yield f"trainer{name}.{item}{signature(thing) if is_called else ''}"
            if item in (
                "Trainer",
                "Registry",
                "Hook",
                "Graph",
                "Model",
                "Scorer",
                "Merger",
                "ScorerCollection",
                "RunningAverage",
            ) or (item == "Preprocessor" and not name):
                for member in (member for member in vars(thing) if member[0] != "_"):
                    value = getattr(thing, member)
                    yield f"trainer{name}.{item}.{member}{signature(value) if callable(value) else ''}"
    for kind, names in catalogue.TYPES.items():
        for name in names:
            is_ours = catalogue.TYPES[kind][name].startswith("trainer")
            yield f"type {kind} {name}{signature(catalogue.built_in(kind, name)) if is_ours else ''}"
    yield f"table data{signature(TableReader)}"
    for section, options in (
        ("run", RunOptions),
        ("distributed", DistributedOptions),
        ("sweep", SweepOptions),
        ("sweep.space", Dimension),
        ("data", Split),
    ):
        yield from (f"key {section}.{field.name}={field.default!r}" for field in dataclasses.fields(options))
    for kind, names in (("section", TABLES + LISTS), ("reserved", RESERVED), ("event", EVENTS)):
        yield from (f"{kind} {name}" for name in names)
    registry = small_run(out="unused", precision="float16").registry
    keys = registry.select("{run.*,loss.*,data.train.*,hooks.*,optimizer.{self,lr,current_lr,clip_*},*.self}")
    yield from (f"registry {path}" for path in keys if "._" not in path)
    for name, command in main.commands.items():
        yield f"command {name} " + " ".join(p.name.upper() for p in command.params if isinstance(p, click.Argument))
        yield from (f"flag {name} {p.opts[0]}" for p in command.params if isinstance(p, click.Option))


def test_the_public_surface_is_the_pinned_one():
    assert sorted(surface()) == sorted((Path(__file__).parent / "api.txt").read_text().splitlines())


def test_type_checkers_see_the_names_that_are_imported_lazily():
    import trainer

    stub = Path(trainer.__file__).with_suffix(".pyi").read_text()
    exported = re.findall(r"^from \.[\w.]* import (\w+) as \1$", stub, re.MULTILINE)  # Only `x as x` is exported.
    assert set(exported) == {*trainer.__all__, *trainer._SUBMODULES}
    assert all(hasattr(trainer, name) for name in exported)


if __name__ == "__main__":
    print("\n".join(surface()))
