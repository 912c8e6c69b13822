"""What hooks can do with a run's folder."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.core.log import copying_log, logger
from trainer.storage import channel
from trainer.storage.atomic import replacing, write_text
from trainer.storage.finding import checkpoint_name, checkpoints_in
from trainer.storage.folders import ORIGIN, origin_of
from trainer.storage.headers import FORMAT, MODEL

SETUP = "setup.json"
DIAGNOSTICS = "diagnostics.json"
Requests = Callable[[], Iterator[tuple[Any, Callable[[dict[str, Any]], None]]]]


class RunFiles:
    """`run.files`. Each file is replaced whole or not at all, and a failure is a `RunError`."""

    def __init__(self, folder: Path, config: str | None = None, origin: Mapping[str, Any] | None = None) -> None:
        """`config` is the text of the run's config, and `origin` says where that came from."""
        self.folder, self._config, self._origin = folder, config, origin or {}
        self.model = folder / MODEL

    def writing(self, name: str) -> AbstractContextManager[Path]:
        """Gives a path to write to, which becomes the file `name` if all goes well."""
        return replacing(self.folder / name)

    def checkpoint(self, hook: str, step: int, resumable: bool = True) -> Path:
        """Where a checkpoint goes or, if it is not `resumable`, a model."""
        return self.folder / "checkpoints" / checkpoint_name(hook, step, resumable)

    def checkpoints(self, hook: str) -> list[Path]:
        """Those of one hook, newest first."""
        return checkpoints_in(self.folder, hook)

    def begin(self) -> None:
        """Records what the run was made from, and removes the results of an earlier stop."""
        for name in ("summary.json", DIAGNOSTICS):
            (self.folder / name).unlink(missing_ok=True)
        self.record()

    def clear_for_restart(self) -> bool:
        """For a run with no checkpoint. A failed run's model makes way; with a finished run's, it returns False."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            if (summary := json.loads((self.folder / "summary.json").read_bytes()))["run.failure"]:
                (kept := self.checkpoint("failed", summary["run.step"], resumable=False)).parent.mkdir(exist_ok=True)
                self.model.replace(kept)
                logger.info(f"the failed run's model is now {kept}")
        return not self.model.exists()

    def record(self) -> None:
        if self._config is not None:
            write_text(self.folder / "config.toml", self._config)
        self.record_origin()

    def record_origin(self) -> None:
        old = origin_of(self.folder)
        origin = {"format": FORMAT, "first_format": old.get("first_format", old.get("format", FORMAT)), **self._origin}
        if origin.get("relative") == "config.toml":  # resumed from its own copy, it still belongs to the first
            origin |= {key: value for key, value in old.items() if key not in ("format", "kept")}
        write_text(self.folder / ORIGIN, json.dumps(origin, default=str))

    def is_reconfigured(self) -> bool:
        """Whether the folder's run was made from another config than this one."""
        stored = self.folder / "config.toml"
        return stored.exists() and stored.read_text(encoding="utf-8") != self._config

    def write_summary(self, values: Mapping[str, Any]) -> None:
        write_text(self.folder / "summary.json", json.dumps(values, indent=2) + "\n")

    def write_setup(self, values: Mapping[str, Any], resumed_at: int | None) -> None:
        """A run that goes back to an earlier checkpoint forgets its resumes after that."""
        resumes = []
        if resumed_at is not None:
            with suppress(OSError, ValueError, LookupError, TypeError):
                resumes = [
                    step for step in json.loads((self.folder / SETUP).read_bytes())["resumes"] if step < resumed_at
                ]
            resumes.append(resumed_at)
        write_text(self.folder / SETUP, json.dumps({**values, "resumes": resumes}, default=str) + "\n")

    def write_diagnostics(self, values: Mapping[str, Any]) -> None:
        write_text(self.folder / DIAGNOSTICS, json.dumps(values, separators=(",", ":")) + "\n")

    @contextmanager
    def logging(self) -> Iterator[None]:
        """All that is logged inside also goes to log.txt."""

        def write(line: str) -> None:
            with suppress(OSError):  # a full disk must not end the run
                file.write(line)

        with (self.folder / "log.txt").open("a", encoding="utf-8", buffering=1) as file, copying_log(write):
            yield

    @contextmanager
    def listening(self) -> Iterator[Requests]:
        """Gives a function that yields each waiting live command, with the function that answers it."""
        channel.open_channel(self.folder)
        try:
            yield lambda: channel.requests(self.folder)
        finally:
            channel.close_channel(self.folder)
