"""Reads and writes the tensors of a safetensors file."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.names import listed, suggestion
from trainer.storage.atomic import replacing
from trainer.storage.headers import STATE, header_of, model_file, reading


def storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous, on the CPU, and with a copy for each further name of a shared tensor."""
    made, storages = {}, set()
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise UsageError(f"the network's state {name} is a {type(tensor).__name__}; only tensors can be saved")
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        made[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return made


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as partial:
        save_file(storable(tensors), partial, {"format": "pt"} | metadata)


def read_tensors(path: Path, with_state: bool = False) -> dict[str, Tensor]:
    """Copies, so that nothing depends on the file afterwards."""
    with reading(path), safe_open(path, "pt") as file:
        names = [name for name in file.offset_keys() if with_state or not name.startswith(STATE)]
        return {name: file.get_tensor(name).clone() for name in names}


def read_weights(path: Path | str) -> dict[str, Tensor]:
    """The network's tensors in a model, a checkpoint or a run folder."""
    file = model_file(Path(path))
    header_of(file)  # refuses a newer format
    return read_tensors(file)


def read_weight(path: Path, key: str) -> Tensor:
    file = model_file(path)
    header_of(file)
    with reading(file), safe_open(file, "pt") as opened:
        if key not in (keys := opened.offset_keys()):
            raise UsageError(f"{path} has no {key}; {suggestion(key, keys)}")
        tensor: Tensor = opened.get_tensor(key)
        return tensor


def differences(saved: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> list[str]:
    found = [f"layers.{name} is not in the saved model" for name in own if name not in saved]
    found += [f"the saved layers.{name} is not in the network" for name in saved if name not in own]
    return found + [
        f"layers.{name} was saved with shape {tuple(saved[name].shape)} but has {tuple(tensor.shape)}"
        for name, tensor in own.items()
        if name in saved and not nn.parameter.is_lazy(tensor) and saved[name].shape != tensor.shape
    ]


def fill_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """All or nothing. Of tied tensors, as Hugging Face saves them, one name is enough."""
    own = network.state_dict(keep_vars=True)
    by_identity = {id(own[name]): tensor for name, tensor in weights.items() if name in own}
    weights = {**{n: by_identity[id(t)] for n, t in own.items() if id(t) in by_identity}, **weights}
    if found := differences(weights, own):
        raise UsageError(f"the weights do not fit the network: {listed(found, 4)}")
    network.load_state_dict(weights)
