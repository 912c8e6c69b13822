"""Safetensors files a slice at a time. The library maps whole files, which then count as memory."""

import json
import math
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.storage.headers import STATE, header_of, metadata_of, model_file, reading

_TYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
}  # fmt: skip
INDEX = ".safetensors.index.json"


@dataclass(frozen=True)
class Stored:
    """A tensor that is still in its file."""

    file: Path
    offset: int
    type_name: str
    shape: torch.Size

    @property
    def dtype(self) -> torch.dtype:
        return _TYPES[self.type_name]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, start: int = 0, count: int | None = None) -> Tensor:
        """All of it in its shape, or `count` elements flat."""
        values = torch.empty(self.shape if count is None else (count,), dtype=self.dtype)
        with self.file.open("rb") as file:
            file.seek(self.offset + start * self.dtype.itemsize)
            if file.readinto(memory_of(values)) != values.nbytes:
                raise UsageError(f"{self.file} was cut short while it was being read")
        return values


def memory_of(tensor: Tensor) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


class StoredModel:
    """A .safetensors file, a checkpoint, a run folder, or a Hugging Face folder with its shards."""

    def __init__(self, path: Path) -> None:
        self.index = next(iter(sorted(path.glob("*" + INDEX))), None) if path.is_dir() else None
        self.index = path if path.name.endswith(INDEX) else self.index
        alone = sorted(path.glob("*.safetensors")) if path.is_dir() else []
        if self.index:
            with reading(self.index):
                names = sorted(set(json.loads(self.index.read_bytes())["weight_map"].values()))
                if any(Path(name).name != name for name in names):
                    raise ValueError("it names a shard outside its folder")
            self.files = [self.index.parent / name for name in names]
        else:
            self.files = alone if len(alone) == 1 else [model_file(path)]
        self.header = header_of(self.files[0])
        self.tensors = {name: stored for file in self.files for name, stored in _contents(file).items()}


def _contents(path: Path) -> dict[str, Stored]:
    metadata_of(path)  # the library checks the header against the file
    with reading(path), path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
    if odd := [name for name, entry in entries.items() if entry["dtype"] not in _TYPES]:
        raise UsageError(f"{path}: {odd[0]} has the type {entries[odd[0]]['dtype']}, which cannot be merged")
    return {
        name: Stored(path, 8 + length + entry["data_offsets"][0], entry["dtype"], torch.Size(entry["shape"]))
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"])
        if not name.startswith(STATE)
    }


def write_header(file: BinaryIO, tensors: Iterable[tuple[str, Stored]], metadata: dict[str, str]) -> None:
    """The tensors' bytes are to follow in the same order."""
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, stored in tensors:
        entries[name] = {"dtype": stored.type_name, "shape": stored.shape, "data_offsets": [end, end + stored.bytes]}
        end += stored.bytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)


def start_writing_back(file: BinaryIO) -> None:
    """Lets the disk work while the next slices are merged, and not only at the final sync."""
    file.flush()
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
