"""Finds the model file or the checkpoint that a path stands for, and verifies it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.storage.checksums import verify_file
from trainer.storage.experiments import best_trial_of, folds_of
from trainer.storage.headers import MODEL, DamagedFileError, header_of, translate_file_errors
from trainer.storage.remote import fetched_path

_lookup_cache: ContextVar[dict[Path, Path] | None] = ContextVar("lookup_cache", default=None)


def checkpoint_name(hook: str, step: int, resumable: bool = True) -> str:
    return f"{hook}-{step:09d}{'' if resumable else '.model'}.safetensors"


def checkpoints_in(run: Path, hook: str | None = None) -> list[Path]:
    """Returns the checkpoints that a run can resume from or, for one `hook`, all that it wrote, newest first."""
    pattern = rf"{re.escape(hook)}-(\d{{9,}})(?:\.model)?\.safetensors" if hook else r"[\w-]+-(\d{9,})\.safetensors"
    found = []
    for path in (run / "checkpoints").glob("*"):
        if (match := re.fullmatch(pattern, path.name)) and path.is_file():
            step = int(match[1])
            found.append((step, path.stat().st_mtime_ns, path))
    return [path for _, _, path in sorted(found, reverse=True)]


def newest_intact_checkpoint(run: Path, after: int = -1, damaged: list[Path] | None = None) -> Path | None:
    """Returns the newest intact checkpoint of a step later than `after`. Newer ones are appended to `damaged`."""
    for path in checkpoints_in(run):
        step = int(path.stem.rpartition("-")[2])
        if step <= after:
            break
        try:
            verify_file(path)
            if header_of(path) is not None:  # Otherwise it is another program's file.
                return path
        except DamagedFileError as error:
            logger.warning(f"{error}; trying the checkpoint before it")
            if damaged is not None:
                damaged.append(path)
    return None


@contextmanager
def caching_lookups() -> Iterator[None]:
    """Inside the block, `model_file` verifies each file only the first time that it is asked for."""
    token = _lookup_cache.set({})
    try:
        yield
    finally:
        _lookup_cache.reset(token)


def model_file(path: Path | str) -> Path:
    """Returns the file itself, or a run folder's model, or its newest intact checkpoint if that is of a later step."""
    path = fetched_path(path, "the model", is_model=True)
    cache = _lookup_cache.get()
    if cache is None:
        return _find_model_file(path)
    if path not in cache:
        cache[path] = _find_model_file(path)
    return cache[path]


def _is_safetensors(path: Path) -> bool:
    with translate_file_errors(path), path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # The header's JSON follows 8 bytes that give its length.


def _refuse_pickle(path: Path) -> None:
    """Raises if `path` is a pickled model, or a folder whose only model is one."""
    if path.is_dir() and not (path / MODEL).exists():
        path = min(path.glob("*model*.bin"), default=path / MODEL)
    if path.suffix in (".bin", ".pt", ".pth", ".ckpt") and not _is_safetensors(path):
        raise UsageError(
            f"{path} is a pickle, which can run code and so is not opened. If you trust it, convert it: for a "
            "Hugging Face folder, from_pretrained(folder).save_pretrained(new_folder) with the model's class; for a "
            "state_dict, safetensors.torch.save_file(torch.load(file, weights_only=True), 'model.safetensors')"
        )


def _find_model_file(path: Path) -> Path:
    if not path.exists():
        raise UsageError(
            f"there is no model {path}; give a .safetensors file, or the folder of a run or of a Hugging Face model"
        )
    if folds := folds_of(path):
        raise UsageError(f"{path} holds {len(folds)} models, and this takes one; name a fold, such as {folds[0]}")
    path = best_trial_of(path)
    file = path / MODEL if path.is_dir() else path
    _refuse_pickle(path)
    try:
        with translate_file_errors(file):
            step = (header_of(file) or {}).get("step", 0) if file.is_file() else -1
            if path.is_dir() and (newer := newest_intact_checkpoint(path, step)):
                return newer
        if not file.is_file():
            raise UsageError(f"{path} holds no {MODEL} and no whole checkpoint")
        verify_file(file)
    except DamagedFileError as error:
        # A checkpoint is no stand-in: the model may be an average, or the best of an earlier step.
        remedy = "resume the run to write it again, or name one of its checkpoints"
        raise DamagedFileError(f"{error}; {remedy if checkpoints_in(path) else 'copy it again'}") from None
    return file
