"""What hooks can do with a run's folder."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.core.errors import RunError, SaveError, UsageError
from trainer.core.log import copying_log, logger
from trainer.storage import channel
from trainer.storage.atomic import replacing, write_text
from trainer.storage.finding import checkpoint_name, checkpoints_in
from trainer.storage.folders import ORIGIN, is_run, origin_of
from trainer.storage.headers import FORMAT, FROZEN, MODEL, frozen_of, header_of
from trainer.storage.ownership import make_way, signature_of

SETUP = "setup.json"
DIAGNOSTICS = "diagnostics.json"
Requests = Callable[[], Iterator[tuple[Any, Callable[[dict[str, Any]], None]]]]


def prune_frozen(folder: Path) -> None:
    """Removes the files of frozen weights that no checkpoint in `folder` refers to any longer."""
    own = (path for path in (folder / FROZEN).glob("*") if re.fullmatch(r"[0-9a-f]{8}\.safetensors", path.name))
    if is_run(folder.parent) and not (folder / FROZEN).is_symlink() and (shared := set(own)):
        with suppress(UsageError, OSError):  # what a damaged checkpoint needs is not known
            for file in shared - {frozen_of(path)[0] for path in folder.glob("*.safetensors")}:
                if header_of(file) is not None:
                    file.unlink()


class RunFiles:
    """`run.files`. Each file is replaced whole or not at all, and a failure is a `RunError`."""

    def __init__(self, folder: Path, config: str | None = None, origin: Mapping[str, Any] | None = None) -> None:
        """`config` is the text of the run's config, and `origin` says where that came from."""
        self.folder, self._config, self._origin = folder, config, origin or {}
        self.model = folder / MODEL
        # By hook: why its last save failed, and for one that no later checkpoint makes up for, how to try it again.
        self._unsaved: dict[str, tuple[str, Callable[[], object] | None]] = {}

    def writing(self, name: str) -> AbstractContextManager[Path]:
        """Gives a path to write to, which becomes the file `name` if all goes well."""
        return replacing(self.folder / name)

    def checkpoint(self, hook: str, step: int, resumable: bool = True) -> Path:
        """Where a checkpoint goes or, if it is not `resumable`, a model."""
        return self.folder / "checkpoints" / checkpoint_name(hook, step, resumable)

    def checkpoints(self, hook: str) -> list[Path]:
        """Those of one hook, newest first."""
        return checkpoints_in(self.folder, hook)

    def save(
        self, hook: str, path: Path, write: Callable[[Path], object], again: Callable[[], object] | None = None
    ) -> None:
        """Has `write` make one of a hook's checkpoints. If that fails, `check_saved` knows of it.

        A later checkpoint makes up for the failure unless `again` is given, which is then called when the run ends.
        """
        try:
            make_way(path)
            write(path)
        except RunError as error:
            self.note_unsaved(hook, str(error), again)
            raise
        is_resumable = not path.name.endswith(".model.safetensors")
        for name, (_, retry) in list(self._unsaved.items()):
            if (name == hook and retry) or (is_resumable and not retry):
                del self._unsaved[name]

    def note_unsaved(self, hook: str, reason: str, again: Callable[[], object] | None) -> None:
        self._unsaved[hook] = (reason, again)

    def check_saved(self) -> None:
        """Raises a `SaveError` if a checkpoint that the run was to leave behind is not on disk."""
        for _, again in list(self._unsaved.values()):
            if again:
                again()
        if self._unsaved:
            hook, (reason, _) = next(iter(self._unsaved.items()))
            raise SaveError(f"hook {hook} did not save: {reason}. Mend that, and resume the run")

    def prune(self, hook: str, newest: Path, keep: int) -> None:
        """Deletes all but `keep` of a hook's files that are of the same run and the same sort as `newest`."""
        own = signature_of(newest)
        alike = (each for each in self.checkpoints(hook) if each != newest and each.suffixes == newest.suffixes)
        if len(older := list(alike)) >= keep:
            for each in [each for each in older if own and signature_of(each) == own][keep - 1 :]:
                each.unlink(missing_ok=True)
            prune_frozen(newest.parent)

    def remove_checkpoints(self) -> None:
        """Deletes the checkpoints of a run that is no longer needed, and leaves any other file that lies among them."""
        folder = self.folder / "checkpoints"
        for path in list(folder.glob("*-?????????*.safetensors")):
            if signature_of(path):
                path.unlink(missing_ok=True)
        prune_frozen(folder)
        for each in (folder / FROZEN, folder):
            with suppress(OSError):
                each.rmdir()

    def begin(self) -> None:
        """Records what the run was made from, and removes the results of an earlier stop."""
        self._unsaved = {hook: entry for hook, entry in self._unsaved.items() if entry[1]}
        self.record()
        for name in ("summary.json", DIAGNOSTICS):
            (self.folder / name).unlink(missing_ok=True)
        with suppress(UsageError):  # a damaged model is the run's own
            if self.model.is_file() and header_of(self.model) is None:
                make_way(self.model)

    def clear_for_restart(self) -> bool:
        """For a run with no checkpoint. A failed run's model makes way; with a finished run's, it returns False."""
        if not self.model.exists():
            return True
        with suppress(OSError, ValueError, LookupError, TypeError):
            summary = self.folder / "summary.json"
            if not summary.exists() or json.loads(summary.read_bytes())["run.failure"]:  # a full disk leaves none
                kept = self.checkpoint("failed", (header_of(self.model) or {})["step"], resumable=False)
                kept.parent.mkdir(exist_ok=True)
                make_way(kept)
                self.model.replace(kept)
                logger.info(f"the failed run's model is now {kept}")
        return not self.model.exists()

    def record(self) -> None:
        if self._config is not None:
            write_text(self.folder / "config.toml", self._config)
        self.record_origin()

    def record_origin(self) -> None:
        old = origin_of(self.folder)
        origin = {"format": FORMAT, "first_format": old.get("first_format", old.get("format", FORMAT))}
        origin |= {"config": None, **self._origin}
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

        file = (self.folder / "log.txt").open("a", encoding="utf-8", buffering=1)
        try:
            with copying_log(write):
                yield
        finally:
            with suppress(OSError):  # closing it tries the lines that did not fit again
                file.close()

    @contextmanager
    def listening(self) -> Iterator[Requests]:
        """Gives a function that yields each waiting live command, with the function that answers it."""
        channel.open_channel(self.folder)
        try:
            yield lambda: channel.requests(self.folder)
        finally:
            channel.close_channel(self.folder)
