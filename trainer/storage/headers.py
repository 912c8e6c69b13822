"""Finds model files and reads what they say of themselves, without torch."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trainer.core.errors import TrainerError, UsageError

FORMAT = 2
KEY = "hooktrainer"  # of our JSON among a safetensors file's metadata
STATE = "state/"  # in front of a checkpoint's tensors that are not the network's
MODEL = "model.safetensors"


class DamagedFileError(UsageError):
    """A file that is cut short, altered, or not of the format that it should be."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever a malformed file makes a parser raise becomes one clear error."""
    try:
        yield
    except TrainerError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise DamagedFileError(f"{path} is damaged, or is not a safetensors file of ours: {error}") from None


def metadata_of(path: Path) -> dict[str, str]:
    with reading(path), safe_open(path, "numpy") as file:
        return dict(file.metadata() or {})


def header_of(path: Path) -> dict[str, Any] | None:
    """Our description of the model, or None for another program's file."""
    if (text := metadata_of(path).get(KEY)) is None:
        return None
    with reading(path):
        header: dict[str, Any] = json.loads(text)
        if header["format"] > FORMAT:
            raise UsageError(
                f"{path} has format version {header['format']}, and this release reads up to {FORMAT}; "
                "run: pip install --upgrade hooktrainer"
            )
        return header


def checkpoint_name(hook: str, step: int, resumable: bool = True) -> str:
    return f"{hook}-{step:09d}{'' if resumable else '.model'}.safetensors"


def checkpoints_in(run: Path, hook: str | None = None) -> list[Path]:
    """Newest first: those that a run can resume from or, for one `hook`, all that it wrote."""
    form = rf"{re.escape(hook)}-(\d+)(?:\.model)?\.safetensors" if hook else r"[\w-]+-(\d+)\.safetensors"
    found = [(re.fullmatch(form, path.name), path) for path in (run / "checkpoints").glob("*")]
    steps = [(int(match[1]), path.stat().st_mtime_ns, path) for match, path in found if match]
    return [path for *_, path in sorted(steps, reverse=True)]


def model_file(path: Path) -> Path:
    """The file itself, or a run folder's model: its newest checkpoint, if that is of a later step."""
    if not path.exists():
        raise UsageError(f"there is no model {path}; give a .safetensors file or a run folder")
    if not path.is_dir():
        return path
    model, newest = path / MODEL, next(iter(checkpoints_in(path)), None)
    if model.is_file():
        with reading(model):
            is_behind = newest and (header_of(model) or {}).get("step", 0) < int(newest.stem.rpartition("-")[2])
        return newest if newest and is_behind else model
    if newest:
        return newest
    raise UsageError(f"{path} holds no {MODEL} and no checkpoint")
