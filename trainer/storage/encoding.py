"""Nested state as JSON and tensors. Decoding makes only the types listed here, and runs no code."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.storage.checksums import TYPES
from trainer.storage.headers import STATE

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_INLINE_TYPES = {str(t): t for t in vars(torch).values() if isinstance(t, torch.dtype)}
_PLAIN = frozenset({type(None), bool, int, float, str})
_SPARSE = {str(layout): layout for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}
_STORED_TYPES = {getattr(torch, name) for name in TYPES.values()}


def is_dense(value: Any) -> bool:
    """Whether it is a tensor that a safetensors file can hold as it is."""
    is_plain = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    return is_plain and value.dtype in _STORED_TYPES


def _sparse(indices: Tensor, values: Tensor, shape: list[int], layout: str) -> Tensor:
    made = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    return made.coalesce().to_sparse(layout=_SPARSE[layout])


@dataclass
class SavedModule:
    """A module's tensors. The module itself is the caller's to supply."""

    weights: dict[str, Tensor]


@dataclass(frozen=True)
class Deferred:
    """A tensor that is fetched only when its turn comes, because all of them would not fit."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]


def encode(value: Any, tensors: dict[str, Any] | None, place: str, prefix: str = STATE) -> Any:
    """Tensors go into `tensors` under new names or, without it, into the JSON."""
    if type(value) in _PLAIN:
        return value

    def inner(item: Any, key: object = "") -> Any:
        if type(item) in _PLAIN:
            return item
        return encode(item, tensors, f"{place}.{key}" if key != "" else place, prefix)

    if type(value) in (list, tuple) and _PLAIN.issuperset(map(type, value)):  # such as a generator's 625 numbers
        return list(value) if type(value) is list else {"tuple": list(value)}
    if type(value) is dict:
        return {"dict": [[inner(key), inner(item, key)] for key, item in value.items()]}
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return {"numpy": inner(np.asarray(value))}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.dtype | torch.device):
        return {type(value).__name__: str(value)}
    if isinstance(value, Tensor) and value.layout in _SPARSE.values():
        listed = value.detach().to_sparse_coo().coalesce()
        return {"sparse": inner([listed.indices(), listed.values(), list(value.shape), str(value.layout)])}
    if isinstance(value, Deferred) and tensors is not None:
        tensors[name := f"{prefix}{len(tensors)}"] = value
        return {"tensor": name}
    if is_dense(value):
        if tensors is None:
            return {"values": value.tolist(), "dtype": str(value.dtype)}
        tensors[name := f"{prefix}{len(tensors)}"] = value.detach()
        return {"tensor": name}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": inner(torch.from_numpy(value.copy()))}
    if isinstance(value, list):
        return [inner(item) for item in value]
    if isinstance(value, Counter):
        return {"counter": inner(dict(value))}
    if isinstance(value, defaultdict) and value.default_factory and value.default_factory in _FACTORIES.values():
        return {"defaultdict": [value.default_factory.__name__, inner(dict(value))]}
    if isinstance(value, Mapping):
        return inner(dict(value))
    if isinstance(value, deque):
        return {"deque": [list(map(inner, value)), value.maxlen]}
    if isinstance(value, nn.Module | SavedModule):
        return {"module": inner(value.state_dict() if isinstance(value, nn.Module) else value.weights)}
    if isinstance(value, PurePath | bytes):
        return {"bytes": value.hex()} if isinstance(value, bytes) else {"path": str(value)}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: list(map(inner, value))}
    kind = f"tensor of {value.dtype} and {value.layout}" if isinstance(value, Tensor) else type(value).__name__
    raise UsageError(
        f"{place} is a {kind}, which cannot be saved; "
        "use tensors, arrays, numbers and text, in lists, tuples, sets and dicts"
    )


def decode(data: Any, tensors: Mapping[str, Any]) -> Any:
    if isinstance(data, list):
        return [decode(item, tensors) for item in data]
    if not isinstance(data, dict):
        return data
    if "values" in data:
        return torch.tensor(data["values"], dtype=_INLINE_TYPES[data["dtype"]])
    ((kind, content),) = data.items()
    content = decode(content, tensors)
    makers: dict[str, Any] = {
        "tensor": tensors.__getitem__, "array": Tensor.numpy, "numpy": lambda array: array[()],
        "dict": dict, "deque": lambda parts: deque(*parts), "module": SavedModule,
        "dtype": _INLINE_TYPES.__getitem__, "device": torch.device, "sparse": lambda parts: _sparse(*parts),
        "bytes": bytes.fromhex, "path": Path, "counter": Counter,
        "defaultdict": lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
    }  # fmt: skip
    return (makers | _COLLECTIONS)[kind](content)
