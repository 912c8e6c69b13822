"""Reads and writes safetensors files a slice at a time. The library maps whole files, which then count as memory."""

import json
import math
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.storage.checksums import TYPES
from trainer.storage.folders import is_run
from trainer.storage.headers import (
    EXTRA,
    FORMAT,
    KEY,
    STATE,
    TEXT,
    frozen_of,
    header_of,
    layout_of,
    translate_file_errors,
)
from trainer.storage.model_lookup import model_file

_DTYPES: dict[str, torch.dtype] = {short: getattr(torch, name) for short, name in TYPES.items()}
INDEX = ".safetensors.index.json"
_LONGEST_IN_HEADER = 2**23  # characters of one text, which JSON's escapes may double


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still in its file."""

    file: Path
    offset: int
    type_name: str
    shape: torch.Size

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.type_name]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, start: int = 0, count: int | None = None) -> Tensor:
        """Returns the whole tensor or, as a flat tensor, `count` elements from `start` on."""
        values = torch.empty(self.shape if count is None else (count,), dtype=self.dtype)
        with self.file.open("rb") as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if file.readinto(_as_bytes(values).numpy().data) != values.nbytes:
                raise UsageError(f"{self.file} was cut short while it was being read")
        return values


def memory_of(tensor: Tensor) -> Any:
    """Returns a view of the bytes of a contiguous CPU tensor, to read. `numpy()` would keep it from being resized."""
    return np.from_dlpack(_as_bytes(tensor)).data


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class StoredModel:
    """A .safetensors file, a checkpoint, a run folder, or a Hugging Face folder with its shards."""

    def __init__(self, path: Path) -> None:
        self.index = _index_file(path)  # the list of a Hugging Face model's shards
        self.files = _shard_files(self.index) if self.index else [_single_file(path)]
        self.header = header_of(self.files[0])
        self.contents = {name: stored for file in self.files for name, stored in _weights_in(file).items()}
        frozen_file, frozen_names = frozen_of(self.files[0])
        if frozen_names:
            frozen = _weights_in(frozen_file)
            self.contents |= {name: frozen[key] for name, key in frozen_names.items() if not name.startswith(STATE)}
        # Unlike `contents`, this leaves out the tensors inside modules' extra state.
        self.tensors = {
            name: stored for name, stored in self.contents.items() if not (self.header and name.startswith(EXTRA))
        }


def _index_file(path: Path) -> Path | None:
    if path.name.endswith(INDEX):
        return path
    return min(path.glob("*" + INDEX), default=None) if path.is_dir() else None


def _shard_files(index: Path) -> list[Path]:
    with translate_file_errors(index):
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if any(Path(name).name != name for name in names):
            raise ValueError("it names a shard outside its folder")
    return [index.parent / name for name in names]


def _single_file(path: Path) -> Path:
    """Returns the model's file. In a folder that is not a run's, the only .safetensors file may have any name."""
    files = list(path.glob("*.safetensors")) if path.is_dir() else []
    return model_file(files[0] if len(files) == 1 and not is_run(path) else path)


def _weights_in(path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors in a file, apart from the state of a checkpoint."""
    return {name: stored for name, stored in contents_of(path).items() if not name.startswith(STATE)}


def contents_of(path: Path) -> dict[str, StoredTensor]:
    """Returns all the tensors in a file, in the order of their bytes."""
    start, entries = layout_of(path)
    for name, entry in entries.items():
        if entry["dtype"] not in _DTYPES:
            raise UsageError(f"{path}: {name} has the type {entry['dtype']}, which cannot be read a piece at a time")
    return {
        name: StoredTensor(path, start + entry["data_offsets"][0], entry["dtype"], torch.Size(entry["shape"]))
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"])
    }


def write_header(file: BinaryIO, tensors: Iterable[tuple[str, Any]], metadata: dict[str, str]) -> None:
    """Writes the header for `tensors`, which need only a `shape` and a `dtype`. Their bytes must follow in order."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    long_texts = []
    for key in (KEY, "state", "extra"):
        if KEY in metadata and len(metadata.get(key, "")) > _LONGEST_IN_HEADER:
            content = _aligned(metadata[key])
            long_texts.append(content)
            size = len(content)
            entries[TEXT + key] = {"dtype": "U8", "shape": [size], "data_offsets": [offset, offset + size]}
            offset += size
            # An older release reads this in place of the text, and refuses the file for its format.
            entries["__metadata__"][key] = json.dumps({"format": FORMAT})
    type_names = {dtype: name for name, dtype in _DTYPES.items()}
    for name, each in tensors:
        size = math.prod(each.shape) * each.dtype.itemsize
        entries[name] = {"dtype": type_names[each.dtype], "shape": each.shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = _aligned(json.dumps(entries, separators=(",", ":")))
    file.writelines([struct.pack("<Q", len(text)), text, *long_texts])


def _aligned(text: str) -> bytes:
    """Encodes a text, padded with spaces to a multiple of 8 bytes."""
    content = text.encode()
    return content + b" " * (-len(content) % 8)


def start_writing_back(file: BinaryIO) -> None:
    """Lets the disk work while the next slices are merged, and not only at the final sync."""
    file.flush()
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
