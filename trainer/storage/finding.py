"""Finds the file that a path stands for, and makes sure that it is whole."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.paths import local_path
from trainer.storage.checksums import verify
from trainer.storage.experiments import best_of, folds_of
from trainer.storage.headers import MODEL, DamagedFileError, header_of, reading

_found: ContextVar[dict[Path, Path] | None] = ContextVar("found", default=None)


def checkpoint_name(hook: str, step: int, resumable: bool = True) -> str:
    return f"{hook}-{step:09d}{'' if resumable else '.model'}.safetensors"


def checkpoints_in(run: Path, hook: str | None = None) -> list[Path]:
    """Newest first: those that a run can resume from or, for one `hook`, all that it wrote."""
    form = rf"{re.escape(hook)}-(\d{{9,}})(?:\.model)?\.safetensors" if hook else r"[\w-]+-(\d{9,})\.safetensors"
    found = [(re.fullmatch(form, path.name), path) for path in (run / "checkpoints").glob("*")]
    steps = [(int(match[1]), path.stat().st_mtime_ns, path) for match, path in found if match and path.is_file()]
    return [path for *_, path in sorted(steps, reverse=True)]


def whole_checkpoint(run: Path, after: int = -1, damaged: list[Path] | None = None) -> Path | None:
    """The newest that is whole, among those of steps `after`. The newer ones are added to `damaged`."""
    for path in checkpoints_in(run):
        if int(path.stem.rpartition("-")[2]) <= after:
            break
        try:
            verify(path)
            if header_of(path) is not None:  # else it is another program's file
                return path
        except DamagedFileError as error:
            logger.warning(f"{error}; trying the checkpoint before it")
            (damaged if damaged is not None else []).append(path)
    return None


@contextmanager
def finding_once() -> Iterator[None]:
    """Inside, a file that is asked for again is not verified again."""
    token = _found.set({})
    try:
        yield
    finally:
        _found.reset(token)


def model_file(path: Path | str) -> Path:
    """The file itself, or a run folder's model: its newest whole checkpoint, if that is of a later step."""
    path = local_path(path, "the model")
    found = {} if (known := _found.get()) is None else known
    return found.get(path) or found.setdefault(path, _model_file(path))


def _is_safetensors(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def _model_file(path: Path) -> Path:
    if not path.exists():
        raise UsageError(
            f"there is no model {path}; give a .safetensors file, or the folder of a run or of a Hugging Face model"
        )
    if folds := folds_of(path):
        raise UsageError(f"{path} holds {len(folds)} models, and this takes one; name a fold, such as {folds[0]}")
    path = best_of(path)
    file = path / MODEL if path.is_dir() else path
    pickled = sorted(path.glob("*model*.bin")) if path.is_dir() and not file.exists() else [path]
    if pickled and pickled[0].suffix in (".bin", ".pt", ".pth", ".ckpt") and not _is_safetensors(pickled[0]):
        raise UsageError(
            f"{pickled[0]} is a pickle, which can run code and so is not opened. If you trust it, convert it: for a "
            "Hugging Face folder, from_pretrained(folder).save_pretrained(new_folder) with the model's class; for a "
            "state_dict, safetensors.torch.save_file(torch.load(file, weights_only=True), 'model.safetensors')"
        )
    try:
        with reading(file):
            step = (header_of(file) or {}).get("step", 0) if file.is_file() else -1
            if path.is_dir() and (newer := whole_checkpoint(path, step)):
                return newer
        if not file.is_file():
            raise UsageError(f"{path} holds no {MODEL} and no whole checkpoint")
        verify(file)
    except DamagedFileError as error:
        # A checkpoint is no stand-in: the model may be an average, or the best of an earlier step.
        remedy = "resume the run to write it again, or name one of its checkpoints"
        raise DamagedFileError(f"{error}; {remedy if checkpoints_in(path) else 'copy it again'}") from None
    return file
