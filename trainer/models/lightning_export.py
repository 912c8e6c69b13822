"""Writes a Lightning module as a checkpoint that its `load_from_checkpoint` opens."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from trainer.core.errors import UsageError
from trainer.core.names import listed
from trainer.storage.atomic import atomic_write
from trainer.storage.encoding import decode, encode
from trainer.storage.headers import header_of, translate_file_errors
from trainer.storage.model_lookup import model_file
from trainer.storage.tensors import read_tensors

_VERSION = "pytorch-lightning_version"


def _lightning_class(network: Any) -> Any:
    return next((each for each in type(network).__mro__ if each.__name__ == "LightningModule"), None)


def _arguments_of(module: Any) -> dict[str, Any]:
    """Returns the entries of a checkpoint from which Lightning builds the module again."""
    base = _lightning_class(module)
    if base is None:
        raise UsageError(f"its network is a {type(module).__name__}, and only a LightningModule has this format")
    entries = {_VERSION: sys.modules[base.__module__.partition(".")[0]].__version__}
    if module.hparams:
        entries |= {"hparams_name": getattr(module, "_hparams_name", None), "hyper_parameters": dict(module.hparams)}
    return entries


def describe_lightning(network: Any) -> dict[str, Any]:
    """Returns what a model file's header says of a Lightning module, so that it can be exported without its code."""
    if (base := _lightning_class(network)) is None:
        return {}
    entries = _arguments_of(network)
    saved = {}
    lacking = [] if type(network).on_save_checkpoint is base.on_save_checkpoint else ["on_save_checkpoint"]
    for name, value in entries.pop("hyper_parameters", {}).items():
        try:
            saved[name] = encode(value, None, name)
        except UsageError:
            lacking.append(f"the hyperparameter {name}")
    return {"lightning": {"entries": entries, "hyper_parameters": saved, "lacking": lacking}}


def lightning_checkpoint(
    module: Any, entries: Mapping[str, Any], before_hook: Callable[[dict[str, Any]], None] | None = None
) -> dict[str, Any]:
    """Returns a checkpoint with those further `entries`. With `before_hook`, the module's own hook adds to it too."""
    checkpoint = {**entries, **_arguments_of(module), "state_dict": module.state_dict()}
    if before_hook:
        before_hook(checkpoint)
        module.on_save_checkpoint(checkpoint)
    return checkpoint


def write_checkpoint(checkpoint: Mapping[str, Any], path: Path) -> None:
    with atomic_write(path) as temporary:
        torch.save(checkpoint, temporary)


def export_module(module: Any, path: Path) -> None:
    write_checkpoint(lightning_checkpoint(module, {"epoch": 0, "global_step": 0}, lambda _: None), path)


def export_saved_module(model: Path, path: Path) -> None:
    """Does the same from a model file alone."""
    file = model_file(model)
    header = header_of(file) or {}
    if "lightning" not in header:
        raise UsageError(f"{model} does not say that it is a Lightning module's; if it is, give its config (--config)")
    with translate_file_errors(file):
        described = header["lightning"]
        if described["lacking"]:
            raise UsageError(
                f"a checkpoint of this module needs {listed(described['lacking'], 4)}, which {model} cannot hold; give "
                'its config (--config), or in Python call export_model(load_model(path, module), out, "lightning")'
            )
        checkpoint = {"epoch": 0, "global_step": header["step"], **described["entries"]}
        if saved := described["hyper_parameters"]:
            checkpoint["hyper_parameters"] = {name: decode(value, {}) for name, value in saved.items()}
    write_checkpoint(checkpoint | {"state_dict": read_tensors(file)}, path)
