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
from trainer.storage.atomic import replacing
from trainer.storage.checksums import UNSEALED, seal
from trainer.storage.encoding import Deferred, decode, encode, is_dense
from trainer.storage.finding import model_file
from trainer.storage.frozen import share
from trainer.storage.headers import EXTRA, FROZEN, KEY, STATE, metadata_of, places_of, reading
from trainer.storage.run_files import prune_frozen
from trainer.storage.streaming import memory_of, write_header


def dense_tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in state.items() if is_dense(value)}


def split_state(state: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A `state_dict` as tensors, and as metadata for what else it holds. It refuses what cannot be saved."""
    tensors, inner = dense_tensors(state), dict[str, Tensor]()
    rest = {name: encode(value, inner, f"layers.{name}", EXTRA) for name, value in state.items() if name not in tensors}
    return tensors | inner, {"extra": json.dumps(rest)} if rest else {}


def _write(path: Path, tensors: Mapping[str, Tensor | Deferred], metadata: dict[str, str]) -> None:
    """A tensor at a time, so that no more than one is fetched from a device or from other workers."""
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, item[0]))  # each is then aligned
    with path.open("wb") as file:
        write_header(file, ordered, metadata)
        for _, each in ordered:
            tensor = each.read() if isinstance(each, Deferred) else each
            file.write(memory_of(tensor.detach().cpu().resolve_conj().contiguous()) if tensor.numel() else b"")


def write_tensors(path: Path, state: Mapping[str, Any], metadata: dict[str, str], frozen: Collection[str] = ()) -> None:
    deferred = {name: value for name, value in state.items() if isinstance(value, Deferred)}
    tensors, extra = split_state({name: value for name, value in state.items() if name not in deferred})
    if shared := share(path, tensors, frozen, write_tensors):
        tensors = {name: tensor for name, tensor in tensors.items() if name not in shared["names"]}
        extra[FROZEN] = json.dumps(shared)
    with replacing(path) as partial:
        _write(partial, {**tensors, **deferred}, {"format": "pt"} | metadata | extra | UNSEALED)
        seal(partial)
    if path.parent.name == "checkpoints":
        prune_frozen(path.parent)


def _read(places: Mapping[str, tuple[Path, str]]) -> dict[str, Tensor]:
    """Copies, so that nothing depends on the files afterwards."""
    with ExitStack() as stack:
        files = {file: stack.enter_context(safe_open(file, "pt")) for file in {file for file, _ in places.values()}}
        return {name: files[file].get_tensor(there).clone() for name, (file, there) in places.items()}


def read_tensors(path: Path, state: Collection[str] = ()) -> dict[str, Any]:
    """The network's, and those among a checkpoint's others that `state` names."""
    with reading(path):
        places, texts = places_of(path), metadata_of(path)
        tensors = _read({name: place for name, place in places.items() if name in state or not name.startswith(STATE)})
        if KEY not in texts:
            return tensors
        rest = {name: decode(data, tensors) for name, data in json.loads(texts.get("extra", "{}")).items()}
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(EXTRA)} | rest


def read_weights(path: Path | str) -> dict[str, Any]:
    """The network's state in a model, a checkpoint or a run folder."""
    return read_tensors(model_file(path))


def read_weight(path: Path, key: str) -> Tensor:
    file = model_file(path)
    if key not in (places := places_of(file)):
        raise UsageError(f"{path} has no {key}; {suggestion(key, places)}")
    with reading(file):
        return _read({key: places[key]})[key]


def differences(saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> list[str]:
    found = [f"layers.{name} is not in the saved model" for name in own if name not in saved]
    found += [f"the saved layers.{name} is not in the network" for name in saved if name not in own]
    return found + [
        f"layers.{name} was saved with shape {tuple(saved[name].shape)} but has {tuple(tensor.shape)}"
        for name, tensor in own.items()
        if name in saved and not name.endswith("_extra_state") and isinstance(tensor, Tensor)
        if not nn.parameter.is_lazy(tensor) and saved[name].shape != tensor.shape
    ]


def fill_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """All or nothing. Of tied tensors, as Hugging Face saves them, one name is enough."""
    own = network.state_dict(keep_vars=True)
    by_identity = {id(own[name]): tensor for name, tensor in weights.items() if isinstance(own.get(name), Tensor)}
    weights = {**{n: by_identity[id(t)] for n, t in own.items() if id(t) in by_identity}, **weights}
    if found := differences(weights, own):
        tops = dict.fromkeys(name.partition(".")[0] for name in weights)
        part = next((top for top in tops if own and all(f"{top}.{name}" in weights for name in own)), None)
        hint = f"; it is the saved network's part {part}, so load the whole and take that" if part else ""
        raise UsageError(f"the weights do not fit the network: {listed(found, 4)}{hint}")
    network.load_state_dict(weights)
