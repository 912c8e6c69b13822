"""Frozen weights are written once, in a file that a run's checkpoints share."""

import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.storage.checksums import verify
from trainer.storage.folders import is_run
from trainer.storage.headers import FORMAT, FROZEN, KEY

_LEAST_BYTES = 2**20  # below this, a checkpoint that stands alone is worth more


def _bytes(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def share(
    path: Path, tensors: Mapping[str, Tensor], frozen: Collection[str], write: Callable[..., None]
) -> dict[str, Any] | None:
    """Has the `frozen` tensors written, unless they are there already, and returns what `path` must say of them.

    Any other tensor that equals one of them, as in an average of the network, is left out too.
    """
    frozen = set(frozen)
    is_in_run = path.parent.name == "checkpoints" and is_run(path.parent.parent)
    if not is_in_run or sum(tensors[name].nbytes for name in frozen if name in tensors) < _LEAST_BYTES:
        return None
    alike, names, kept = defaultdict[Any, list[str]](list), {}, dict[str, Tensor]()
    for name in sorted(tensors, key=lambda name: name not in frozen):
        tensor = tensors[name]
        twins = alike[tensor.shape, tensor.dtype]
        if twin := next((other for other in twins if torch.equal(kept[other], tensor.to(kept[other].device))), None):
            names[name] = twin
        elif name in frozen:
            names[name], kept[name] = name, tensor
            twins.append(name)
    total = 0
    for name, tensor in kept.items():
        total = zlib.crc32(_bytes(tensor), zlib.crc32(f"{name} {tensor.dtype} {tensor.shape}".encode(), total))
    file = path.parent / FROZEN / f"{total:08x}.safetensors"
    try:
        verify(file)
    except UsageError:
        write(file, kept, {KEY: json.dumps({"format": FORMAT})})
    return {"file": file.name, "names": names}
