"""Reads and writes the tensors of a safetensors file."""

import json
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.names import listed, suggestion
from trainer.storage.atomic import atomic_write
from trainer.storage.checksums import CHECKSUM_PLACEHOLDER, write_checksum
from trainer.storage.encoding import DeferredTensor, decode, encode, is_dense
from trainer.storage.frozen_weights import share_frozen
from trainer.storage.headers import EXTRA, FROZEN, KEY, STATE, metadata_of, tensor_locations, translate_file_errors
from trainer.storage.model_lookup import model_file
from trainer.storage.run_files import prune_frozen
from trainer.storage.streaming import memory_of, write_header


def dense_tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in state.items() if is_dense(value)}


def split_state(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Splits a `state_dict` into tensors, and metadata for all else. It raises for what cannot be saved."""
    tensors = dense_tensors(state)
    inner: dict[str, Tensor] = {}  # those inside the other values
    rest = {name: encode(value, inner, f"layers.{name}", EXTRA) for name, value in state.items() if name not in tensors}
    metadata = {"extra": json.dumps(rest)} if rest else {}
    return tensors | inner, metadata


def _write(path: Path, tensors: Mapping[str, Tensor | DeferredTensor], metadata: dict[str, str]) -> None:
    """Writes one tensor at a time, so that no more than one is fetched from a device or from other workers."""
    # With the widest elements first, each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0]))
    with path.open("wb") as file:
        write_header(file, ordered, metadata)
        for _, each in ordered:
            tensor = each.read() if isinstance(each, DeferredTensor) else each
            if tensor.numel():
                file.write(memory_of(tensor.detach().cpu().resolve_conj().contiguous()))


def write_tensors(path: Path, state: Mapping[str, Any], metadata: dict[str, str], frozen: Collection[str] = ()) -> None:
    """Writes a file atomically, with a checksum. A checkpoint's `frozen` tensors may go into a shared file."""
    deferred = {name: value for name, value in state.items() if isinstance(value, DeferredTensor)}
    tensors, extra = split_state({name: value for name, value in state.items() if name not in deferred})
    if shared := share_frozen(path, tensors, frozen, write_tensors):
        tensors = {name: tensor for name, tensor in tensors.items() if name not in shared["names"]}
        extra[FROZEN] = json.dumps(shared)
    with atomic_write(path) as partial:
        _write(partial, {**tensors, **deferred}, {"format": "pt"} | metadata | extra | CHECKSUM_PLACEHOLDER)
        write_checksum(partial)
    if path.parent.name == "checkpoints":
        prune_frozen(path.parent)


def _read(places: Mapping[str, tuple[Path, str]]) -> dict[str, Tensor]:
    """Returns copies of the tensors, so that nothing depends on the mapped files afterwards."""
    with ExitStack() as stack:
        paths = {path for path, _ in places.values()}
        files = {path: stack.enter_context(safe_open(path, "pt")) for path in paths}
        return {name: files[path].get_tensor(stored_name).clone() for name, (path, stored_name) in places.items()}


def read_tensors(path: Path, state: Collection[str] = ()) -> dict[str, Any]:
    """Returns the network's `state_dict`, and those of a checkpoint's other tensors that `state` names."""
    with translate_file_errors(path):
        places = tensor_locations(path)
        texts = metadata_of(path)
        tensors = _read({name: place for name, place in places.items() if name in state or not name.startswith(STATE)})
        if KEY not in texts:
            return tensors
        rest = {name: decode(data, tensors) for name, data in json.loads(texts.get("extra", "{}")).items()}
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(EXTRA)} | rest


def read_weights(path: Path | str) -> dict[str, Any]:
    """Returns the network's `state_dict` from a model, a checkpoint or a run folder."""
    return read_tensors(model_file(path))


def read_weight(path: Path, key: str) -> Tensor:
    file = model_file(path)
    if key not in (places := tensor_locations(file)):
        raise UsageError(f"{path} has no {key}; {suggestion(key, places)}")
    with translate_file_errors(file):
        return _read({key: places[key]})[key]


def weight_differences(saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> list[str]:
    """Describes each name or shape in which a saved `state_dict` does not fit a network's `own`."""
    found = [f"layers.{name} is not in the saved model" for name in own if name not in saved]
    found += [f"the saved layers.{name} is not in the network" for name in saved if name not in own]
    for name, tensor in own.items():
        has_shape = isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
        if has_shape and name in saved and not name.endswith("_extra_state") and saved[name].shape != tensor.shape:
            found.append(f"layers.{name} was saved with shape {tuple(saved[name].shape)} but has {tuple(tensor.shape)}")
    return found


def fill_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Loads all the weights, or raises and loads none. One name is enough for tied tensors, as Hugging Face saves."""
    own = network.state_dict(keep_vars=True)
    by_identity = {id(own[name]): tensor for name, tensor in weights.items() if isinstance(own.get(name), Tensor)}
    with_tied = {name: by_identity[id(tensor)] for name, tensor in own.items() if id(tensor) in by_identity}
    weights = {**with_tied, **weights}
    if found := weight_differences(weights, own):
        part = _matching_part(weights, own)
        hint = f"; it is the saved network's part {part}, so load the whole and take that" if part else ""
        raise UsageError(f"the weights do not fit the network: {listed(found, 4)}{hint}")
    network.load_state_dict(weights)


def _matching_part(saved: Collection[str], own: Collection[str]) -> str | None:
    """Returns the child of the saved network that has all the names in `own`, if there is one."""
    for child in dict.fromkeys(name.partition(".")[0] for name in saved):
        if own and all(f"{child}.{name}" in saved for name in own):
            return child
    return None
