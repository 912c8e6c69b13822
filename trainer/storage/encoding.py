"""Encodes nested state as JSON and tensors. Decoding makes only the types listed here, and runs no code."""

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
_DTYPES_BY_NAME = {str(t): t for t in vars(torch).values() if isinstance(t, torch.dtype)}
_PLAIN = frozenset({type(None), bool, int, float, str})
_SPARSE = {str(layout): layout for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}
_STORABLE_DTYPES = {getattr(torch, name) for name in TYPES.values()}


def is_dense(value: Any) -> bool:
    """Returns whether a value is a tensor that a safetensors file can hold as it is."""
    is_plain = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    return is_plain and value.dtype in _STORABLE_DTYPES


def _sparse_tensor(indices: Tensor, values: Tensor, shape: list[int], layout: str) -> Tensor:
    made = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    return made.coalesce().to_sparse(layout=_SPARSE[layout])


@dataclass
class SavedModule:
    """The decoded weights of a module, which the caller must load into a module of its own."""

    weights: dict[str, Tensor]


@dataclass(frozen=True)
class DeferredTensor:
    """A tensor that is read only when it is needed, because not all such tensors fit in memory at once."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]


def encode(value: Any, tensors: dict[str, Any] | None, place: str, prefix: str = STATE) -> Any:
    """Returns `value` as JSON data, in which any type that JSON lacks is a dict with one key that names it.

    Tensors are added to `tensors` under new names that start with `prefix`. If that is None, they go into the JSON.
    `place` names the value in the error that is raised if it cannot be saved.
    """
    if type(value) in _PLAIN:
        return value

    def inner(item: Any, key: object = "") -> Any:
        if type(item) in _PLAIN:
            return item
        return encode(item, tensors, f"{place}.{key}" if key != "" else place, prefix)

    # This is a fast path, as for the 625 numbers of a generator's state.
    if type(value) in (list, tuple) and _PLAIN.issuperset(map(type, value)):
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
        coo = value.detach().to_sparse_coo().coalesce()
        return {"sparse": inner([coo.indices(), coo.values(), list(value.shape), str(value.layout)])}
    if isinstance(value, DeferredTensor) and tensors is not None:
        return _add_tensor(value, tensors, prefix)
    if is_dense(value):
        if tensors is None:
            return {"values": value.tolist(), "dtype": str(value.dtype)}
        return _add_tensor(value.detach(), tensors, prefix)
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
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {name: list(map(inner, value))}
    kind = f"tensor of {value.dtype} and {value.layout}" if isinstance(value, Tensor) else type(value).__name__
    raise UsageError(
        f"{place} is a {kind}, which cannot be saved; "
        "use tensors, arrays, numbers and text, in lists, tuples, sets and dicts"
    )


def _add_tensor(tensor: Tensor | DeferredTensor, tensors: dict[str, Any], prefix: str) -> dict[str, str]:
    name = f"{prefix}{len(tensors)}"
    tensors[name] = tensor
    return {"tensor": name}


# For each type's name in the JSON, this makes the value from its decoded content.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "array": Tensor.numpy,
    "bytes": bytes.fromhex,
    "counter": Counter,
    "defaultdict": lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
    "deque": lambda parts: deque(*parts),
    "device": torch.device,
    "dict": dict,
    "dtype": _DTYPES_BY_NAME.__getitem__,
    "module": SavedModule,
    "numpy": lambda array: array[()],
    "path": Path,
    "sparse": lambda parts: _sparse_tensor(*parts),
    **_COLLECTIONS,
}


def decode(data: Any, tensors: Mapping[str, Any]) -> Any:
    """Returns the value that `encode` turned into `data` and `tensors`."""
    if isinstance(data, list):
        return [decode(item, tensors) for item in data]
    if not isinstance(data, dict):
        return data
    if "values" in data:
        return torch.tensor(data["values"], dtype=_DTYPES_BY_NAME[data["dtype"]])
    ((kind, content),) = data.items()
    content = decode(content, tensors)
    return tensors[content] if kind == "tensor" else _DECODERS[kind](content)
