"""Finds the runs in a folder of folds or of a sweep's trials, without torch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.core.errors import UsageError
from trainer.storage.folders import is_run, kind_of, origin_of
from trainer.storage.headers import FORMAT, header_of
from trainer.storage.migrations import first_format_in

HALVES = "halves.safetensors"  # In a fold's folder, it holds the weights that were best on each half of its rows.
QUANTILE_SHIFTS = "folds.quantile_shifts"  # a key of the summary
SUMMARY = "summary.json"
STOP = "stop"  # a file that asks the experiment's workers to stop


def fold_name(number: int) -> str:
    return f"fold-{number}"


def refit_name(number: int | str) -> str:
    return f"refit-{number}"


def _summary_value(folder: Path, key: str, problem: str, kind: Callable[[Any], Any] = int) -> Any:
    """Returns a value of the folder's summary as a `kind`, or raises an error that says the folder has `problem`."""
    try:
        return kind(json.loads((folder / SUMMARY).read_bytes())[key])
    except (OSError, ValueError, LookupError, TypeError):
        raise UsageError(f"{folder} has {problem}; go on with --resume, or name one of its runs") from None


def best_trial_of(path: Path) -> Path:
    """Returns the best trial if `path` is a sweep's folder, and else `path` itself."""
    if not (path.is_dir() and kind_of(path) == "sweep"):
        return path
    best: Path = _summary_value(path, "sweep.best.run", "no finished trial", Path)
    return path / best.name


def folds_of(path: Path, held_out: bool = False) -> list[Path]:
    """Returns the runs that a folder of folds stands for, and none for any other path.

    Those are its refits on all the data if it has any, unless the folds with `held_out` rows are asked for.
    """
    path = best_trial_of(path)
    if not (path.is_dir() and kind_of(path) == "folds"):
        return []
    folds = _summary_value(path, "folds.count", "folds that are not finished")
    refits = _summary_value(path, "folds.refit", "a damaged summary")
    if refits and not held_out:
        return [path / refit_name(number + 1) for number in range(min(refits, 100))]
    return [path / fold_name(number + 1) for number in range(min(folds, 1000))]


def quantile_shifts_of(path: Path) -> list[float]:
    """Returns the calibration of a folder of folds that predicts quantiles."""

    def numbers(values: Any) -> list[float]:
        return list(map(float, values))

    shifts: list[float] = _summary_value(best_trial_of(path), QUANTILE_SHIFTS, "no calibration", numbers)
    return shifts


def runs_in(folder: Path) -> list[Path]:
    """Returns the single runs in an experiment's folder, at any depth."""
    runs = []
    for path in sorted(folder.iterdir()):
        if path.is_dir() and is_run(path):
            runs += runs_in(path) if kind_of(path) else [path]
    return runs


def first_format(path: Path | str | None) -> int:
    """Returns the format in which a run, or the experiment that it belongs to, was begun. `path` may be a model file.

    The rules for splitting data are those of that format, since a run must keep its rows to resume and to be scored.
    """
    if path is None:
        return FORMAT
    folder = Path(path).resolve()
    formats: list[Any] = [FORMAT]
    if folder.is_file():
        formats.append((header_of(folder) or {}).get("format"))
        folder = folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent
    formats.append(first_format_in(origin_of(folder)))
    while folder.name and kind_of(folder.parent):
        folder = folder.parent
        formats.append(first_format_in(origin_of(folder)))
    return min(each for each in formats if isinstance(each, int))
