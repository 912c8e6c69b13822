"""The hooks that write a run folder's log, metrics, summary and model."""

import json
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from loguru import logger

from trainer.errors import RunError
from trainer.loop.state import INTERRUPTED
from trainer.registry.plain import plain_values
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook
from trainer.storage.atomic import sync, write_text
from trainer.storage.folders import ORIGIN
from trainer.storage.headers import FORMAT, MODEL, checkpoint_name
from trainer.storage.models import save_model

_INNER = ("due", "late", "saves", "logged", "edited", "phase", "awaited_step", "own_samples")


def summary_of(registry: Registry) -> dict[str, Any]:
    values = registry.select("{run.**,train.epoch_loss,scores.**,shared.**}")
    return plain_values({path: value for path, value in values.items() if path.removeprefix("run.") not in _INNER})


class RunFiles(Hook):
    every = ("start", "resume", "finish")
    priority = 110

    def __init__(self) -> None:
        self.texts = {ORIGIN: json.dumps({"format": FORMAT})}  # written once the run has passed its checks

    def setup(self, registry: Registry) -> None:
        self._stack = ExitStack()
        if (folder := registry["run.folder"]) is None:
            return
        file = self._stack.enter_context((folder / "log.txt").open("a", encoding="utf-8", buffering=1))

        def write(line: str) -> None:
            with suppress(OSError):  # a full disk must not end the run
                file.write(line)

        self._stack.enter_context(logger.contextualize(trainer_run=id(self)))
        form = "{time:YYYY-MM-DD HH:mm:ss} {level: <7} {message}"
        sink = logger.add(write, level=0, format=form, filter=lambda r: r["extra"].get("trainer_run") == id(self))
        self._stack.callback(logger.remove, sink)

    def invoke(self, registry: Registry) -> None:
        if (folder := registry["run.folder"]) is None:
            return
        if registry["run.phase"] == "finish":
            self._write_results(registry, folder, with_model=True)
            return
        (folder / "summary.json").unlink(missing_ok=True)  # of an earlier stop
        for name, text in self.texts.items():
            write_text(folder / name, text)
        logger.info(f"run folder: {folder}")

    def _write_results(self, registry: Registry, folder: Path, with_model: bool) -> None:
        if with_model:
            save_model(registry, folder / MODEL)
        write_text(folder / "summary.json", json.dumps(summary_of(registry), indent=2) + "\n")

    def teardown(self, registry: Registry) -> None:
        with suppress(OSError), self._stack:
            folder, failure = registry["run.folder"], registry["run.failure"]
            if folder and failure not in (None, INTERRUPTED) and registry["run.phase"] != "setup":
                logger.trace(f"the run failed: {failure}")
                with suppress(RunError):
                    self._write_results(registry, folder, with_model=bool(registry["run.exported"]))
                    if registry["run.step"] and not registry["run.exported"]:  # not the state of a whole moment
                        name = checkpoint_name("failed", registry["run.step"], resumable=False)
                        save_model(registry, folder / "checkpoints" / name)


class MetricsFile(Hook):
    """A line for each step with new scores, logged values or plain shared ones, and for each epoch's end.

    The newest lines stay open, and are written anew when a stop or a background hook adds to them.
    """

    every = ("write", "1 epoch", "5 s", "start", "resume", "stop")
    priority = 100
    reads = ("scores.**", "run.logged")

    def __init__(self) -> None:
        self._closed_bytes = 0
        self._open: dict[int, dict[str, Any]] = {}
        self._has_failed = False

    def setup(self, registry: Registry) -> None:
        self._path = registry["run.folder"] and registry["run.folder"] / "metrics.jsonl"

        def note(path: str) -> None:
            if not path.startswith(("scores.", "shared.", "run.logged")):
                return
            phase, value = registry["run.phase"], registry.get(path)
            if phase in ("setup", "finish") or value is None:
                return
            values = {path: value} if not isinstance(value, dict) else registry.select(path + ".**")
            if values := plain_values(value if path == "run.logged" else values):
                late, step = registry["run.late"].get(path), registry["run.step"] + (phase not in ("update", "stop"))
                self._row(*((late.step, late.epoch) if late else (step, registry["run.epoch"]))).update(values)

        self._unsubscribe = registry.subscribe(note)

    def invoke(self, registry: Registry) -> None:
        step, awaited = registry["run.step"], registry["run.awaited_step"]
        if "1 epoch" in registry["run.due"]:
            keys = ("run.epoch", "train.epoch_loss", "optimizer.current_lr")
            self._row(step, 0).update(plain_values({key: registry[key] for key in keys}))
        self._flush(step if awaited is None else awaited)

    def _row(self, step: int, epoch: int) -> dict[str, Any]:
        return self._open.setdefault(step, {"run.step": step, "run.epoch": epoch})

    def _flush(self, open_from: int) -> None:
        if self._path is None:
            return
        lines = {step: (json.dumps(row) + "\n").encode() for step, row in sorted(self._open.items())}
        try:
            with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                if file.seek(0, os.SEEK_END) < self._closed_bytes:  # cut short since the checkpoint
                    file.seek(0)
                    self._closed_bytes = file.read().rfind(b"\n") + 1
                file.seek(self._closed_bytes)
                file.write(b"".join(lines.values()))
                file.truncate()
        except OSError as error:  # the lines stay open, for when there is room again
            if not self._has_failed:
                logger.error(f"cannot write {self._path}: {error.strerror}; the run goes on")
            self._has_failed = True
            return
        for step in [step for step in lines if step < open_from]:
            self._closed_bytes += len(lines[step])
            del self._open[step]

    def teardown(self, registry: Registry) -> None:
        self._unsubscribe()
        if registry["run.failure"] and registry["run.phase"] != "setup":
            self._flush(0)

    def state_dict(self) -> dict[str, Any]:
        if self._path and self._path.exists():
            with suppress(OSError):
                sync(self._path)
        return {"closed_bytes": self._closed_bytes, "open": self._open}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._closed_bytes, self._open = state["closed_bytes"], state["open"]
