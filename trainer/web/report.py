"""`trainer report`: the page with all its answers saved inside it."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer.core.errors import TrainerError
from trainer.web import views
from trainer.web.folders import Folder, Folders
from trainer.web.page import page

_MOST_TRIALS, _MOST_KEYS = 10, 2000


def _or_error(view: Callable[..., views.Json], *arguments: Any) -> views.Json:
    try:
        return view(*arguments)
    except TrainerError as error:
        return {"error": str(error)}


def _answers(folder: Folder) -> Iterator[tuple[str, views.Json]]:
    """Each folder's name and answers. Of a sweep, all trials are listed and only the best can be opened."""
    answers, inner = {"status": views.status(folder), "model": _or_error(views.model, folder)}, folder.children
    if folder.kind == "run":
        answers |= {"curves": views.curves(folder), "hooks": views.hooks(folder)}
        answers["registry"] = _or_error(views.registry, folder, "**", _MOST_KEYS)
    else:
        from trainer.web.experiments import experiment  # Optuna takes a while to import

        answers["experiment"] = found = _or_error(experiment, folder)
        if "leaders" in found:
            inner = [each for each in inner if each.name in found["leaders"][:_MOST_TRIALS]]
    yield folder.name, answers
    for each in inner:
        yield from _answers(each)


def report(paths: Sequence[Path]) -> str:
    folders = Folders(paths)
    answers = dict(pair for each in folders.all().values() if each.parent is None for pair in _answers(each))
    listed = [each for each in views.listing(folders) if each["name"] in answers]
    return page({"folders": listed, "answers": answers, "written": time.strftime("%Y-%m-%d %H:%M")})
