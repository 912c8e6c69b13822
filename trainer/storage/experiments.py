"""What a folder of folds or of trials says of its runs, read without torch."""

import json
from pathlib import Path
from typing import Any

from trainer.core.errors import UsageError
from trainer.storage.folders import is_run, kind_of, origin_of
from trainer.storage.headers import FORMAT, header_of

SUMMARY = "summary.json"
STOP = "stop"  # a file that asks the experiment's workers to stop


def fold_name(number: int) -> str:
    return f"fold-{number}"


def _summary(folder: Path, key: str, lacking: str, kind: type = int) -> Any:
    try:
        return kind(json.loads((folder / SUMMARY).read_bytes())[key])
    except (OSError, ValueError, LookupError, TypeError):
        raise UsageError(f"{folder} has {lacking}; go on with --resume, or name one of its runs") from None


def best_of(path: Path) -> Path:
    """A sweep's best trial. Any other path stands for itself."""
    if not (path.is_dir() and kind_of(path) == "sweep"):
        return path
    return path / str(_summary(path, "sweep.best.run", "no finished trial", Path).name)


def refit_name(number: int | str) -> str:
    return f"refit-{number}"


def folds_of(path: Path, held_out: bool = False) -> list[Path]:
    """The runs that a folder of folds stands for, and none for any other path. Refits stand in unless `held_out`."""
    if not ((path := best_of(path)).is_dir() and kind_of(path) == "folds"):
        return []
    count = _summary(path, "folds.count", "folds that are not finished")
    if (refits := _summary(path, "folds.refit", "a damaged summary")) and not held_out:
        return [path / refit_name(number + 1) for number in range(min(refits, 100))]
    return [path / fold_name(number + 1) for number in range(min(count, 1000))]


def runs_in(folder: Path) -> list[Path]:
    """The single runs, at any depth."""
    inner = [path for path in sorted(folder.iterdir()) if path.is_dir() and is_run(path)]
    return [run for path in inner for run in (runs_in(path) if kind_of(path) else [path])]


def first_format(path: Path | str | None) -> int:
    """Returns the format in which a run, or the experiment that it belongs to, was begun. `path` may be a model file.

    The rules for splitting data are those of that format, since a run must keep its rows to resume and to be scored.
    """
    if path is None:
        return FORMAT
    folder, formats = Path(path).resolve(), list[Any]([FORMAT])
    if folder.is_file():
        formats.append((header_of(folder) or {}).get("format"))
        folder = folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent
    folders = [folder]
    while folders[-1].name and kind_of(folders[-1].parent):
        folders.append(folders[-1].parent)
    formats += [origin.get("first_format", origin.get("format")) for origin in map(origin_of, folders)]
    return min(each for each in formats if isinstance(each, int))
