"""A checkpoint: a model file that also holds the rest of a run's state."""

import functools
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.core.errors import RunError, UsageError
from trainer.core.log import logger
from trainer.storage.encoding import decode, encode
from trainer.storage.finding import whole_checkpoint
from trainer.storage.headers import KEY, STATE, header_of, metadata_of, reading
from trainer.storage.migrations import migrated
from trainer.storage.tensors import read_tensors, write_tensors


@dataclass
class Snapshot:
    """The state of a run at one moment, as the functions in `run.saves` receive it."""

    header: dict[str, Any]
    weights: dict[str, Any]
    state: dict[str, Any]
    fault: str | None = None
    frozen: Collection[str] = ()  # among the weights

    @functools.cached_property
    def _content(self) -> tuple[dict[str, Any], dict[str, str]]:
        tensors: dict[str, Tensor] = {}
        texts = {KEY: json.dumps(self.header), "state": json.dumps(encode(self.state, tensors, "state"))}
        return self.weights | tensors, texts

    def write(self, path: Path) -> None:
        if self.fault:
            raise RunError(f"{path.name} was not written, because {self.fault}")
        write_tensors(Path(path), *self._content, self.frozen)


def read_checkpoint(path: Path) -> Snapshot:
    """Of a file that has been verified."""
    header, tensors = header_of(path), read_tensors(path, with_state=True)
    with reading(path):
        if header is None:
            raise ValueError("it is another program's file")
        state = migrated(decode(json.loads(metadata_of(path)["state"]), tensors), header)
    return Snapshot(header, {name: value for name, value in tensors.items() if not name.startswith(STATE)}, state)


def newest_checkpoint(run: Path) -> Snapshot | None:
    """The newest that is whole. Damaged ones that are newer are set aside."""
    damaged: list[Path] = []
    if (path := whole_checkpoint(run, damaged=damaged)) is None:
        if damaged:
            raise UsageError(f"every checkpoint in {run} is damaged; restore one, or remove them to start afresh")
        return None
    snapshot = read_checkpoint(path)
    for each in damaged:
        each.rename(each.with_name(each.name + ".damaged"))
    logger.info(f"resuming from {path}")
    return snapshot
