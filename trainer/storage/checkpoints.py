"""A checkpoint: a model file that also holds the rest of a run's state, and a checksum."""

import functools
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from trainer.core.errors import RunError, UsageError
from trainer.storage.encoding import decode, encode
from trainer.storage.headers import KEY, STATE, DamagedFileError, checkpoints_in, header_of, metadata_of, reading
from trainer.storage.migrations import migrated
from trainer.storage.tensors import read_tensors, storable, write_tensors


def _checksum(tensors: Mapping[str, Tensor], texts: Mapping[str, str]) -> str:
    total = zlib.crc32((texts[KEY] + texts["state"]).encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


@dataclass
class Snapshot:
    """The state of a run at one moment, as the functions in `run.saves` receive it."""

    header: dict[str, Any]
    weights: dict[str, Tensor]
    state: dict[str, Any]
    fault: str | None = None

    @functools.cached_property
    def _content(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        tensors: dict[str, Tensor] = {}
        texts = {KEY: json.dumps(self.header), "state": json.dumps(encode(self.state, tensors, "state"))}
        tensors = storable(self.weights | tensors)
        return tensors, texts | {"checksum": _checksum(tensors, texts)}

    def write(self, path: Path) -> None:
        if self.fault:
            raise RunError(f"{path.name} was not written, because {self.fault}")
        write_tensors(path, *self._content)


def read_checkpoint(path: Path) -> Snapshot:
    header, texts, tensors = header_of(path), metadata_of(path), read_tensors(path, with_state=True)
    with reading(path):
        if header is None or _checksum(tensors, texts) != texts["checksum"]:
            raise ValueError("its checksum does not match")
        weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(STATE)}
        return Snapshot(header, weights, migrated(decode(json.loads(texts["state"]), tensors), header["format"]))


def newest_checkpoint(run: Path) -> Snapshot | None:
    """The newest that is whole. Damaged ones that are newer are set aside."""
    damaged: list[Path] = []
    for path in checkpoints_in(run):
        try:
            snapshot = read_checkpoint(path)
        except DamagedFileError as error:
            logger.warning(f"{error}; trying the checkpoint before it")
            damaged.append(path)
            continue
        for each in damaged:
            each.rename(each.with_name(each.name + ".damaged"))
        logger.info(f"resuming from {path}")
        return snapshot
    if damaged:
        raise UsageError(f"every checkpoint in {run} is damaged; restore one, or remove them to start afresh")
    return None
