import contextlib
import dataclasses
import doctest
import importlib
import inspect
import re
import shlex
import subprocess
import tempfile
import tomllib
import urllib.request
from pathlib import Path

import pytest
from forks import forked_workers
from support import ROOT, command, small_run, start, until

import trainer
from trainer import Trainer
from trainer.cli import main
from trainer.config.spec import one_fold, read_spec
from trainer.core import catalogue
from trainer.data.splitting.splits import Split
from trainer.data.tables.reader import TableReader
from trainer.experiments import sweep
from trainer.experiments.space import Dimension, SweepOptions
from trainer.scheduling.hook import OPTIONS
from trainer.scheduling.intervals import EVENTS
from trainer.training.options import DistributedOptions, RunOptions

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKS = dict.fromkeys(("tables", "exporting"), pytest.mark.long)
MARKS |= {page: [pytest.mark.long, pytest.mark.versions] for page in ("recipes", "experiments")}
MARKS["finetuning"] = [pytest.mark.pretrained, pytest.mark.long]
QUOTED = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", "".join(page.read_text() for page in PAGES)))))


def is_excerpt(part, whole):
    if not isinstance(part, dict):
        return part == whole
    return all(key in whole and is_excerpt(value, whole[key]) for key, value in part.items())


def run_toml(code):
    """A block is an excerpt of an example, or else replaces those sections of the Iris example.

    A comment such as `# After two epochs: run.step = 8, optimizer.lr = 0.01` is held against the registry.
    """
    if source := re.match(r"# From (\S+)", code):
        assert is_excerpt(tomllib.loads(code), tomllib.loads((ROOT / source[1]).read_text()))
        return
    spec = read_spec("iris/config.toml", tomllib.loads(code))
    run = Trainer.from_config(one_fold(spec), out=tempfile.mkdtemp(dir="."))
    assert run.fit(epochs=2)["run.epoch"] == 2
    for claims in re.findall(r"# After two epochs: (.*)", code):
        for key, value in (claim.split(" = ") for claim in claims.split(", ")):
            assert run.registry[key] == pytest.approx(tomllib.loads(f"value = {value}")["value"]), key
    if "sweep" in spec.tables:
        assert sweep(spec, {"run.epochs": 4}, out=tempfile.mkdtemp(dir="."), trials=2)["sweep.trials"] == 2


def run_line(line, stack):
    program, *words = shlex.split(line, comments=True)
    assert program == "trainer"
    if not line.endswith("# leave this running"):
        command(*words)
        return
    process = stack.enter_context(start(*words, stdout=subprocess.PIPE))
    stack.callback(process.kill)
    if words[0] == "watch":
        assert b"<title>" in urllib.request.urlopen(process.stdout.readline()).read()
    else:
        until(Path(words[words.index("--out") + 1], "metrics.jsonl").exists)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("page", [pytest.param(p, id=p.name, marks=MARKS.get(p.stem, ())) for p in PAGES])
def test_the_samples_run(page):
    text, names = page.read_text(), {"__name__": "sample"}
    if not re.search(r"^trainer init demo\b", text, re.MULTILINE):
        command("init", "demo")
    command("init", "iris", "iris")
    Trainer.from_config("iris/config.toml", out="iris/first").fit(epochs=1)
    with forked_workers(), contextlib.ExitStack() as stack:
        for language, code in re.findall(r"```(python|sh|toml)\n(.*?)```", text, re.DOTALL):
            if language == "python":
                exec(compile(code, page.name, "exec"), names)
            elif language == "toml":
                run_toml(code)
            else:
                for line in code.splitlines():
                    run_line(line, stack)
    for code in re.findall(r"```bash\n(.*?)```", text, re.DOTALL):  # .ci/run and tests/distributed run these
        assert all(
            line.startswith(("make ", "pip install ", "torchrun ", "#SBATCH ", "srun ")) for line in code.splitlines()
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    text = page.read_text()
    for link in re.findall(r"\]\(([^)]+)\)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)):
        if link.startswith("https:"):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_python_sample_that_trains_or_predicts_asserts_something(page):
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        is_ours = "lightning." not in code
        assert "assert " in code or not (is_ours and re.search(r"\.(fit|predict)\(|sweep\(|load_weights\(", code)), code


def test_the_docstrings_examples_run():
    files = [p for folder in ("trainer", "hooks", "mergers", "scorers") for p in (ROOT / folder).rglob("*.py")]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in files if ">>>" in path.read_text()]
    results = [doctest.testmod(importlib.import_module("trainer." + name.removeprefix("trainer."))) for name in names]
    assert sum(result.attempted for result in results) > 10 and not any(result.failed for result in results)


def test_every_type_option_and_key_is_in_the_reference():
    makers = [catalogue.built_in(kind, name) for kind, names in catalogue.TYPES.items() for name in names]
    makers += [TableReader, Trainer, trainer.check_gradients, trainer.maximise]
    wanted = {name for names in catalogue.TYPES.values() for name in names}
    wanted |= {name for maker in makers for name in inspect.signature(maker).parameters}
    wanted |= {
        field.name
        for options in (RunOptions, DistributedOptions, SweepOptions, Dimension, Split)
        for field in dataclasses.fields(options)
    }
    wanted |= {word for command in main.commands for word in command.split("-")}
    wanted |= {*OPTIONS, *" ".join(EVENTS).split(), *trainer.__all__}
    wanted |= {path.split(".")[1] for path in small_run().registry.select("{run,train,loss}.*") if "._" not in path}
    assert wanted - QUOTED <= {"args", "kwargs", "tensor", "each", "settings", "model", "module"}


def test_the_architecture_page_draws_the_layers_that_the_linter_enforces():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    drawn = re.search(r"## Layers.*?```text\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1]
    assert [line.split()[0].rstrip("/") for line in drawn.splitlines()] == contract["layers"]
