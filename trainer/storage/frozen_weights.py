"""Writes frozen weights once, into a file that a run's checkpoints share."""

import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.storage.checksums import verify_file
from trainer.storage.folders import is_run
from trainer.storage.headers import FORMAT, FROZEN, KEY, checkpoint_folder_of
from trainer.storage.streaming import memory_of

_MIN_BYTES = 2**20  # For fewer frozen bytes, a checkpoint that stands alone is worth more than the space.


def share_frozen(
    path: Path, tensors: Mapping[str, Tensor], frozen: Collection[str], write: Callable[..., None]
) -> dict[str, Any] | None:
    """Has `write` make the shared file of the `frozen` tensors, unless it is there already.

    It returns what the checkpoint at `path` must store in their place: the shared `file`, and the `names` that its
    tensors have there. It returns None if the checkpoint is to hold all its tensors itself.
    """
    frozen = set(frozen)
    folder = checkpoint_folder_of(path)
    is_in_run = folder.name == "checkpoints" and is_run(folder.parent)
    if not is_in_run or sum(tensors[name].nbytes for name in frozen if name in tensors) < _MIN_BYTES:
        return None
    shared, names = _distinct_frozen(tensors, frozen)
    file = folder / FROZEN / f"{_content_checksum(shared):08x}.safetensors"
    try:
        verify_file(file)
    except UsageError:  # It is missing or damaged.
        write(file, shared, {KEY: json.dumps({"format": FORMAT})})
    return {"file": file.name, "names": names}


def _distinct_frozen(tensors: Mapping[str, Tensor], frozen: set[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the distinct frozen tensors and, for each tensor that equals one of them, the name of that one.

    So a copy of a frozen tensor, as in an average of the network, is not stored again either.
    """
    distinct: dict[str, Tensor] = {}
    names: dict[str, str] = {}
    by_shape: dict[Any, list[str]] = defaultdict(list)
    for name in sorted(tensors, key=lambda name: name not in frozen):
        tensor = tensors[name]
        candidates = by_shape[tensor.shape, tensor.dtype]
        equals = (each for each in candidates if torch.equal(distinct[each], tensor.to(distinct[each].device)))
        if equal := next(equals, None):
            names[name] = equal
        elif name in frozen:
            names[name] = name
            distinct[name] = tensor
            candidates.append(name)
    return distinct, names


def _content_checksum(tensors: Mapping[str, Tensor]) -> int:
    total = 0
    for name, tensor in tensors.items():
        total = zlib.crc32(f"{name} {tensor.dtype} {tensor.shape}".encode(), total)
        total = zlib.crc32(memory_of(tensor.detach().cpu().contiguous()), total)
    return total
