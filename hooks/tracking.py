"""What the hooks of all experiment trackers share: which values and files are sent, and when."""

import functools
import json
import tempfile
import time
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import tomli_w
import torch
from torch import Tensor

from trainer import Hook, Registry, UsageError, as_image, fork_rng, keys, redact, save_model
from trainer.hooks import priorities
from trainer.hooks.files import first_open_step
from trainer.hooks.signals import EXTERNAL_STOP_REASONS
from trainer.hooks.tracker_sender import Connection, Message, Sender, Status

_MAX_IMAGES = 16
_FORMATS: dict[str, Any] = {
    "config.toml": (tomllib.loads, tomli_w.dumps),
    "summary.json": (json.loads, functools.partial(json.dumps, indent=2)),
}


def run_name(registry: Registry) -> str:
    """Returns the run's folder as the user gave it, without what would show where that lies."""
    folder = registry[keys.FOLDER] or Path(time.strftime("%Y%m%d-%H%M%S"))
    return folder.name if folder.is_absolute() or ".." in folder.parts else str(folder)


class Tracker(Hook, ABC):
    """Sends a run's settings, all that metrics.jsonl has, and the model. A subclass makes the `Connection`.

    Passwords, keys and absolute paths are taken out of all that is sent.
    """

    title: ClassVar[str]  # the tracker's name, for messages
    is_passive = True
    every = "10 s"
    always = ("start", "resume", "finish")
    priority = priorities.TRACKER

    _unsent_from: int  # the step of the first line that has not been queued
    _scratch: tempfile.TemporaryDirectory[str]  # for the files that are sent at the end

    def __init__(self, address: str | None, sends_model: bool, images: str | Sequence[str]) -> None:
        self._address = address
        self._sends_model = sends_model
        self._sender: Sender | None = None
        self.reads = (images,) if isinstance(images, str) else tuple(images)
        self._pictures: dict[str, Any] = {}  # the tensors that were last sent as pictures
        self._final_scores: dict[str, float] = {}

    @abstractmethod
    def _connect(self, registry: Registry, config: dict[str, Any]) -> Connection:
        """Returns a connection that is not open yet. `config` is the run's, without its secrets."""

    def invoke(self, registry: Registry) -> None:
        sender = self._sender or self._start(registry)
        self._offer_pictures(registry, sender)
        open_from = first_open_step(registry)
        rows = [row for row in registry[keys.METRICS].rows(self._unsent_from) if row["run.step"] < open_from]
        if rows and sender.offer(functools.partial(self._connection.send_rows, rows)):
            self._unsent_from = open_from  # Rows for which the queue has no room are read again next time.
        if "finish" in registry[keys.DUE]:  # The model may be an average or an earlier best, with scores of its own.
            scores = registry.plain("scores.**")
            self._final_scores = {key: value for key, value in scores.items() if isinstance(value, int | float)}
            if self._sends_model:
                self._write_files(registry, Path(self._scratch.name))

    def _offer_pictures(self, registry: Registry, sender: Sender) -> None:
        """A tensor is a batch of images, or one image of height by width. Each new value is sent once."""
        found = {key: value for key, value in registry.select(self.reads).items() if isinstance(value, Tensor)}
        copies = {key: value.detach().to("cpu", torch.float32, copy=True) for key, value in found.items()}
        new = {
            key: each
            for key, each in copies.items()
            if key not in self._pictures or not each.equal(self._pictures[key])
        }
        batches = {key: each[:_MAX_IMAGES] if each.ndim > 2 else each[None] for key, each in new.items()}
        pictures = {key: [_pixels(sample) for sample in batch] for key, batch in batches.items()}
        if new and sender.offer(functools.partial(self._connection.send_pictures, registry[keys.STEP], pictures)):
            self._pictures |= new

    def _start(self, registry: Registry) -> Sender:
        self._redact = functools.partial(redact, settings=[registry[keys.CONFIG], self._address])
        with fork_rng():
            self._connection = self._connect(registry, self._redact(registry[keys.CONFIG]))
            sender = Sender(self._connection, self.title, self._redact)
            if reason := sender.start():
                raise UsageError(f"cannot use the {self.title} store: {reason}; check this hook's settings")
        self._sender = sender
        self._unsent_from = 0
        self._final_scores = {}
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        return sender

    def _write_files(self, registry: Registry, scratch: Path) -> None:
        """Writes copies of the run's files without the paths and passwords that the originals need to resume."""
        save_model(registry, scratch / "model.safetensors", for_sharing=True)
        for name, (parse, dump) in _FORMATS.items():
            if (folder := registry[keys.FOLDER]) and (folder / name).exists():
                values = self._redact(parse((folder / name).read_text(encoding="utf-8")))
                (scratch / name).write_text(dump(values), encoding="utf-8")

    def teardown(self, registry: Registry) -> None:
        sender = self._sender
        if sender is None:
            return
        self._sender = None
        with self._scratch as scratch:
            connection = self._connection
            messages: list[Message] = [
                functools.partial(connection.send_rows, registry[keys.METRICS].rows(self._unsent_from)),
                functools.partial(connection.send_scores, self._final_scores),
                *(functools.partial(connection.send_file, path) for path in sorted(Path(scratch).iterdir())),
                functools.partial(connection.close, _status(registry)),
            ]
            sender.close(messages)


def _pixels(sample: Tensor) -> Any:
    return (255 * as_image(sample.nan_to_num().numpy())).round().astype("uint8")


def _status(registry: Registry) -> Status:
    if registry[keys.STOP_REASON] in EXTERNAL_STOP_REASONS or registry[keys.FAILURE] == "interrupted":
        return "killed"
    return "failed" if registry[keys.FAILURE] else "finished"
