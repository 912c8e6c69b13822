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
from trainer.storage.checksums import TYPES
from trainer.storage.finding import model_file
from trainer.storage.folders import is_run
from trainer.storage.headers import EXTRA, FORMAT, KEY, STATE, TEXT, frozen_of, header_of, layout_of, reading

_TYPES: dict[str, torch.dtype] = {short: getattr(torch, name) for short, name in TYPES.items()}
INDEX = ".safetensors.index.json"
_LONGEST_IN_HEADER = 2**23  # characters of one text, which JSON's escapes may double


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
            self.files = [model_file(alone[0] if len(alone) == 1 and not is_run(path) else path)]
        self.header = header_of(self.files[0])
        self.contents = {name: stored for file in self.files for name, stored in _contents(file).items()}
        if (shared := frozen_of(self.files[0]))[1]:
            there = _contents(shared[0])
            self.contents |= {name: there[key] for name, key in shared[1].items() if not name.startswith(STATE)}
        self.tensors = {name: s for name, s in self.contents.items() if not (self.header and name.startswith(EXTRA))}


def _contents(path: Path) -> dict[str, Stored]:
    return {name: stored for name, stored in contents_of(path).items() if not name.startswith(STATE)}


def contents_of(path: Path) -> dict[str, Stored]:
    start, entries = layout_of(path)
    if odd := [name for name, entry in entries.items() if entry["dtype"] not in _TYPES]:
        raise UsageError(
            f"{path}: {odd[0]} has the type {entries[odd[0]]['dtype']}, which cannot be read a piece at a time"
        )
    return {
        name: Stored(path, start + entry["data_offsets"][0], entry["dtype"], torch.Size(entry["shape"]))
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"])
    }


def write_header(file: BinaryIO, tensors: Iterable[tuple[str, Any]], metadata: dict[str, str]) -> None:
    """Of anything with a `shape` and a `dtype`. The tensors' bytes are to follow in the same order."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end, names = 0, {dtype: short for short, dtype in _TYPES.items()}
    long_texts = []
    for key in (KEY, "state", "extra") if KEY in metadata else ():
        if len(metadata.get(key, "")) > _LONGEST_IN_HEADER:
            long_texts.append(_aligned(metadata[key]))
            begin, end = end, end + len(long_texts[-1])
            entries[TEXT + key] = {"dtype": "U8", "shape": [end - begin], "data_offsets": [begin, end]}
            entries["__metadata__"][key] = json.dumps({"format": FORMAT})  # by which an earlier release turns it down
    for name, each in tensors:
        begin, end = end, end + math.prod(each.shape) * each.dtype.itemsize
        entries[name] = {"dtype": names[each.dtype], "shape": each.shape, "data_offsets": [begin, end]}
    text = _aligned(json.dumps(entries, separators=(",", ":")))
    file.writelines([struct.pack("<Q", len(text)), text, *long_texts])


def _aligned(text: str) -> bytes:
    content = text.encode()
    return content + b" " * (-len(content) % 8)


def start_writing_back(file: BinaryIO) -> None:
    """Lets the disk work while the next slices are merged, and not only at the final sync."""
    file.flush()
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
