"""Reads the header and the metadata of a model file or a checkpoint, without torch."""

import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trainer.core.errors import TrainerError, UsageError

FORMAT = 3
KEY = "hooktrainer"  # the key of our JSON in a safetensors file's metadata
STATE = "state/"  # the prefix of a checkpoint's tensors that are not the network's
EXTRA = "extra/"  # the prefix of the tensors inside a module's extra state, or inside a sparse tensor
PAST = "past"  # the folder of the checkpoints that a run keeps to go back to
FROZEN = "frozen"  # the folder of weights that checkpoints share, and the key of their metadata that says which
MODEL = "model.safetensors"
MIXED_SPLITS = "mixed"  # the `split` of a merge of models that were trained on different ones
# A safetensors header holds 100 MB. So a long text of our metadata is a tensor of bytes, with this before its key.
TEXT = "text/"


class DamagedFileError(UsageError):
    """A file that is cut short, altered, or not of the format that it should be."""


@contextmanager
def translate_file_errors(path: Path) -> Iterator[None]:
    """Turns whatever a parser raises for an unreadable or malformed file into one clear error."""
    try:
        yield
    except TrainerError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise DamagedFileError(f"{path} is damaged, or is not a safetensors file of ours: {error}") from None


def _short_metadata(path: Path) -> dict[str, str]:
    """Returns the metadata that is in the header itself."""
    with translate_file_errors(path), safe_open(path, "numpy") as file:
        return dict(file.metadata() or {})


def metadata_of(path: Path) -> dict[str, str]:
    """Returns a file's metadata, with the long texts that are stored as tensors."""
    with translate_file_errors(path), safe_open(path, "numpy") as file:
        texts = dict(file.metadata() or {})
        names = file.keys()
        for name in names:
            if name.startswith(TEXT) and KEY in texts:
                texts[name.removeprefix(TEXT)] = file.get_tensor(name).tobytes().decode().rstrip(" ")
        return texts


def header_of(path: Path) -> dict[str, Any] | None:
    """Returns our description of the model, or None for another program's file."""
    if (text := metadata_of(path).get(KEY)) is None:
        return None
    with translate_file_errors(path):
        header: dict[str, Any] = json.loads(text)
        if header["format"] > FORMAT:
            raise UsageError(
                f"{path} has format version {header['format']}, and this release reads up to {FORMAT}; "
                "update your checkout of hooktrainer, and install it again"
            )
        return header


def layout_of(path: Path) -> tuple[int, dict[str, Any]]:
    """Returns the offset at which the tensors' bytes start, and each one's `dtype`, `shape` and `data_offsets`."""
    is_ours = KEY in _short_metadata(path)  # The library checks the header against the file.
    with translate_file_errors(path), path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
        return 8 + length, {name: entry for name, entry in entries.items() if not (is_ours and name.startswith(TEXT))}


def checkpoint_folder_of(path: Path) -> Path:
    """Returns the folder that has the checkpoint's frozen weights in it, which past checkpoints share too."""
    return path.parent.with_name("checkpoints") if path.parent.name == PAST and path.stem.isdecimal() else path.parent


def frozen_of(path: Path) -> tuple[Path, dict[str, str]]:
    """Returns the file that holds a checkpoint's frozen tensors, and the name that each has there."""
    texts = _short_metadata(path)
    if KEY not in texts or FROZEN not in texts:
        return path, {}
    with translate_file_errors(path):
        shared = json.loads(texts[FROZEN])
        return checkpoint_folder_of(path) / FROZEN / Path(shared["file"]).name, dict(shared["names"])


def tensor_locations(path: Path) -> dict[str, tuple[Path, str]]:
    """Returns the file that holds each tensor, frozen ones too, and the tensor's name in that file."""
    frozen_file, frozen_names = frozen_of(path)
    _, entries = layout_of(path)
    own = {name: (path, name) for name in sorted(entries, key=lambda name: entries[name]["data_offsets"])}
    return own | {name: (frozen_file, stored_name) for name, stored_name in frozen_names.items()}
