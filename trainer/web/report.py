"""Writes the offline report, which is the page with all the server's replies saved inside it."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer.core.errors import TrainerError
from trainer.core.redaction import redact
from trainer.storage.atomic import write_text
from trainer.storage.output_files import check_output, first_bytes
from trainer.storage.run_files import SETUP
from trainer.web import saved_views
from trainer.web.curves import curves, first_difference
from trainer.web.data_removal import model_without_data, registry_without_data
from trainer.web.folders import Folder, Folders, Json
from trainer.web.models import model
from trainer.web.page import START, page
from trainer.web.status import listing, status

_MAX_TRIALS = 10
_MAX_KEYS = 2000
_MAX_COMPARED = 12  # With more runs than this, the report does not say from which step on two of them differ.


def _or_error(view: Callable[..., Json], *arguments: Any) -> Json:
    try:
        return view(*arguments)
    except TrainerError as error:
        return {"error": str(error)}


def _answers(folders: Folders, folder: Folder, with_data: bool) -> Iterator[tuple[str, Json]]:
    """Yields the name and the replies of `folder` and of each inside it. Of a sweep's trials, only the best come."""
    figures = _or_error(model, folder)
    children = folder.children
    answers = {"status": status(folder), "model": figures if with_data else model_without_data(figures)}
    if folder.kind == "run":
        answers |= {"curves": curves(folders, folder), "hooks": saved_views.hooks(folder)}
        registry = _or_error(saved_views.registry, folder, "**", _MAX_KEYS)
        answers["registry"] = registry if with_data else registry_without_data(registry)
    else:
        from trainer.web.experiments import experiment  # Optuna is slow to import.

        answers["experiment"] = found = _or_error(experiment, folder)
        if "leaders" in found:
            children = [each for each in children if each.name in found["leaders"][:_MAX_TRIALS]]
    yield folder.name, answers
    for each in children:
        yield from _answers(folders, each, with_data)


def report(paths: Sequence[Path], with_data: bool = False) -> str:
    """Returns the page without passwords, keys or absolute paths, and by default without samples of the data."""
    folders = Folders(paths)
    roots = [each for each in folders.all().values() if each.parent is None]
    answers = dict(pair for each in roots for pair in _answers(folders, each, with_data))
    listed = [each for each in listing(folders) if each["name"] in answers]
    configs = [each.toml("config.toml") or each.json(SETUP).get("config") for each in folders.all().values()]
    # The curves are only numbers, so they bypass the redaction that a secret-looking name would cause.
    series: list[Any] = [each["curves"].pop("series") if "curves" in each else {} for each in answers.values()]
    cleaned = redact(list(answers.values()), configs)
    for answer, points in zip(cleaned, series, strict=True):
        answer.get("curves", {})["series"] = {redact(key): each for key, each in points.items()}
    runs = [folders[name] for name, each in answers.items() if "curves" in each]
    pairs = itertools.combinations(runs, 2) if len(runs) <= _MAX_COMPARED else ()
    differences = [{"runs": [one.name, other.name], **first_difference(one, other)} for one, other in pairs]
    saved = {"folders": listed, "answers": dict(zip(answers, cleaned, strict=True)), "differences": differences}
    return page(saved | {"written": time.strftime("%Y-%m-%d %H:%M")})


def write_report(paths: Sequence[Path], out: Path, with_data: bool = False) -> None:
    out = check_output(out, "a report", lambda path: first_bytes(path).startswith(START.encode()))
    write_text(out, report(paths, with_data))
