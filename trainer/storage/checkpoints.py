"""A checkpoint: a model file that also holds the rest of a run's state."""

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
from trainer.storage.encoding import Deferred, decode, encode
from trainer.storage.finding import whole_checkpoint
from trainer.storage.headers import KEY, STATE, header_of, metadata_of, places_of, reading
from trainer.storage.migrations import migrated
from trainer.storage.ownership import move_aside
from trainer.storage.streaming import contents_of
from trainer.storage.tensors import read_tensors, write_tensors


@dataclass
class Snapshot:
    """The state of a run at one moment, as the functions in `run.saves` receive it."""

    header: dict[str, Any]
    weights: dict[str, Any]
    state: dict[str, Any]
    fault: str | None = None
    frozen: Collection[str] = ()  # among the weights
    _written: set[Path] = field(default_factory=set)  # several hooks may ask for the same file

    @functools.cached_property
    def _content(self) -> tuple[dict[str, Any], dict[str, str]]:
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


def _of_optimizers(data: Any, is_inside: bool = False) -> Iterator[str]:
    """The names of the tensors in each worker's `optimizers`, in an encoded state."""
    if isinstance(data, dict) and is_inside and "tensor" in data:
        yield data["tensor"]
    elif isinstance(data, dict) and not is_inside:
        for key, value in data.get("dict", ()):
            if key in ("workers", "optimizers"):
                yield from _of_optimizers(value, key == "optimizers")
    elif isinstance(data, dict):
        yield from _of_optimizers(data.get("dict", data.get("tuple")), is_inside)
    elif isinstance(data, list):
        for each in data:
            yield from _of_optimizers(each, is_inside)


def read_checkpoint(path: Path, defers: bool = False) -> Snapshot:
    """Of a file that has been verified. If it `defers`, the optimizers' tensors are left in the file."""
    header = header_of(path)
    with reading(path):
        if header is None:
            raise ValueError("it is another program's file")
        encoded, stored = json.loads(metadata_of(path)["state"]), contents_of(path) if defers else {}
        left = {name: stored[name] for name in _of_optimizers(encoded) if name in stored} if defers else {}
        tensors = read_tensors(path, places_of(path).keys() - left)
        deferred = {name: Deferred(each.shape, each.dtype, each.read) for name, each in left.items()}
        state = migrated(decode(encoded, tensors | deferred), header)
    return Snapshot(header, {name: value for name, value in tensors.items() if not name.startswith(STATE)}, state)


def newest_checkpoint(run: Path, defers: bool = False) -> Snapshot | None:
    """The newest that is whole. Damaged ones that are newer are set aside."""
    damaged: list[Path] = []
    if (path := whole_checkpoint(run, damaged=damaged)) is None:
        if damaged:
            raise UsageError(f"every checkpoint in {run} is damaged; restore one, or remove them to start afresh")
        return None
    snapshot = read_checkpoint(path, defers)
    for each in damaged:
        move_aside(each, ".damaged")
    logger.info(f"resuming from {path}")
    return snapshot
