"""Writes the offline report, which is the page with all the server's replies saved inside it."""

import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer.core.errors import TrainerError
from trainer.core.redaction import redact
from trainer.storage.atomic import write_text
from trainer.storage.output_files import check_output, first_bytes
from trainer.web import views
from trainer.web.data_removal import model_without_data, registry_without_data
from trainer.web.folders import Folder, Folders
from trainer.web.page import START, page

_MAX_TRIALS = 10
_MAX_KEYS = 2000


def _or_error(view: Callable[..., views.Json], *arguments: Any) -> views.Json:
    try:
        return view(*arguments)
    except TrainerError as error:
        return {"error": str(error)}


def _answers(folder: Folder, with_data: bool) -> Iterator[tuple[str, views.Json]]:
    """Yields the name and the replies of `folder` and of each inside it. Of a sweep's trials, only the best come."""
    model = _or_error(views.model, folder)
    children = folder.children
    answers = {"status": views.status(folder), "model": model if with_data else model_without_data(model)}
    if folder.kind == "run":
        answers |= {"curves": views.curves(folder), "hooks": views.hooks(folder)}
        registry = _or_error(views.registry, folder, "**", _MAX_KEYS)
        answers["registry"] = registry if with_data else registry_without_data(registry)
    else:
        from trainer.web.experiments import experiment  # Optuna is slow to import.

        answers["experiment"] = found = _or_error(experiment, folder)
        if "leaders" in found:
            children = [each for each in children if each.name in found["leaders"][:_MAX_TRIALS]]
    yield folder.name, answers
    for each in children:
        yield from _answers(each, with_data)


def _short_names(paths: Sequence[Path]) -> dict[Path, Path]:
    """Names each path that leaves the working folder by as few of its last parts as tell it from the others."""
    names = {path: path for path in paths if not path.is_absolute() and ".." not in path.parts}
    for path in (path for path in paths if path not in names):
        parts = Path(os.path.abspath(path)).parts[1:]
        tails = [Path(*parts[-count:]) for count in range(1, len(parts) + 1)]
        choices = itertools.chain(tails[:2], (Path(f"{path.name} ({number})") for number in itertools.count(2)))
        taken = {name.parts[:1] for name in names.values()}
        names[path] = next(name for name in choices if name.parts[:1] not in taken)
    return names


def report(paths: Sequence[Path], with_data: bool = False) -> str:
    """Returns the page without passwords, keys or absolute paths, and by default without samples of the data."""
    folders = Folders(paths, _short_names(paths))
    roots = [each for each in folders.all().values() if each.parent is None]
    answers = dict(pair for each in roots for pair in _answers(each, with_data))
    listed = [each for each in views.listing(folders) if each["name"] in answers]
    configs = [views.config(each) for each in folders.all().values()]
    # The curves are only numbers, so they bypass the redaction that a secret-looking name would cause.
    series: list[Any] = [each["curves"].pop("series") if "curves" in each else {} for each in answers.values()]
    cleaned = redact(list(answers.values()), configs)
    for answer, curves in zip(cleaned, series, strict=True):
        answer.get("curves", {})["series"] = {redact(key): points for key, points in curves.items()}
    saved = {"folders": listed, "answers": dict(zip(answers, cleaned, strict=True))}
    return page(saved | {"written": time.strftime("%Y-%m-%d %H:%M")})


def write_report(paths: Sequence[Path], out: Path, with_data: bool = False) -> None:
    out = check_output(out, "a report", lambda path: first_bytes(path).startswith(START.encode()))
    write_text(out, report(paths, with_data))
