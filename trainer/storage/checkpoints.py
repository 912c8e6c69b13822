"""Reads and writes checkpoints. A checkpoint is a model file that also holds the rest of a run's state."""

import functools
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.core.errors import RunError, UsageError
from trainer.core.log import logger
from trainer.core.paths import local_path
from trainer.storage.encoding import DeferredTensor, decode, encode
from trainer.storage.headers import KEY, STATE, header_of, metadata_of, tensor_locations, translate_file_errors
from trainer.storage.migrations import migrate_state
from trainer.storage.model_lookup import newest_intact_checkpoint
from trainer.storage.own_files import move_aside
from trainer.storage.streaming import contents_of
from trainer.storage.tensors import read_tensors, write_tensors


@dataclass
class CheckpointData:
    """The state of a run at one moment, as the functions in `run.saves` receive it."""

    header: dict[str, Any]
    weights: dict[str, Any]
    state: dict[str, Any]
    fault: str | None = None  # why it must not be written, such as weights that are not finite
    frozen: Collection[str] = ()  # the names of the frozen weights
    _written: set[Path] = field(default_factory=set)  # Several hooks may ask for the same file.

    @functools.cached_property
    def _content(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The tensors and the metadata of the file, which are encoded only once."""
        tensors: dict[str, Tensor] = {}
        texts = {KEY: json.dumps(self.header), "state": json.dumps(encode(self.state, tensors, "state"))}
        return self.weights | tensors, texts

    def write(self, path: Path | str) -> None:
        path = local_path(path)
        if self.fault:
            raise RunError(f"{path.name} was not written, because {self.fault}")
        if path not in self._written:
            write_tensors(path, *self._content, self.frozen)
            self._written.add(path)


def _optimizer_tensor_names(encoded: Any, is_in_optimizers: bool = False) -> Iterator[str]:
    """Yields the names of the tensors under each worker's `optimizers` in an encoded state."""
    if isinstance(encoded, list):
        for item in encoded:
            yield from _optimizer_tensor_names(item, is_in_optimizers)
    elif not isinstance(encoded, dict):
        return
    elif not is_in_optimizers:
        for key, value in encoded.get("dict", ()):
            if key in ("workers", "optimizers"):
                yield from _optimizer_tensor_names(value, key == "optimizers")
    elif "tensor" in encoded:
        yield encoded["tensor"]
    else:
        yield from _optimizer_tensor_names(encoded.get("dict", encoded.get("tuple")), is_in_optimizers)


def read_checkpoint(path: Path, defer_optimizers: bool = False) -> CheckpointData:
    """Reads a file that has been verified. With `defer_optimizers`, their tensors stay in the file until needed."""
    header = header_of(path)
    with translate_file_errors(path):
        if header is None:
            raise ValueError("it is another program's file")
        encoded = json.loads(metadata_of(path)["state"])
        deferred = {}
        if defer_optimizers:
            stored = contents_of(path)
            for name in _optimizer_tensor_names(encoded):
                if name in stored:
                    deferred[name] = DeferredTensor(stored[name].shape, stored[name].dtype, stored[name].read)
        tensors = read_tensors(path, tensor_locations(path).keys() - deferred)
        state = migrate_state(decode(encoded, tensors | deferred), header)
    weights = {name: value for name, value in tensors.items() if not name.startswith(STATE)}
    return CheckpointData(header, weights, state)


def newest_checkpoint(run: Path, defer_optimizers: bool = False) -> CheckpointData | None:
    """Reads a run's newest intact checkpoint, if it has any. Newer ones, which are damaged, are renamed."""
    damaged: list[Path] = []
    if (path := newest_intact_checkpoint(run, damaged=damaged)) is None:
        if damaged:
            raise UsageError(f"every checkpoint in {run} is damaged; restore one, or remove them to start afresh")
        return None
    checkpoint = read_checkpoint(path, defer_optimizers)
    for each in damaged:
        move_aside(each, ".damaged")
    logger.info(f"resuming from {path}")
    return checkpoint
