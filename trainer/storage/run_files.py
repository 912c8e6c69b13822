"""Writes, prunes and lists the files in a run's folder on behalf of hooks."""

import json
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainer.core.errors import RunError, SaveError, UsageError
from trainer.core.log import logger, tee_log
from trainer.storage import channel
from trainer.storage.atomic import atomic_write, write_text
from trainer.storage.folders import ORIGIN, is_run, origin_of
from trainer.storage.headers import FORMAT, FROZEN, MODEL, PAST, frozen_of, header_of
from trainer.storage.migrations import first_format_in
from trainer.storage.model_lookup import checkpoint_name, checkpoints_in
from trainer.storage.own_files import move_foreign_file_aside, signature_of
from trainer.storage.past_checkpoints import (
    PastCheckpoint,
    described_checkpoint,
    drop_later,
    past_checkpoints,
    past_path,
    room_for_past,
    thinned,
)
from trainer.storage.remote import RemoteFolder
from trainer.storage.uploads import upload_all

SETUP = "setup.json"
DIAGNOSTICS = "diagnostics.json"
# Calling this yields each waiting live command, with the function that answers it.
Requests = Callable[[], Iterator[tuple[Any, Callable[[dict[str, Any]], None]]]]


def prune_frozen(folder: Path) -> None:
    """Removes the files of frozen weights that no checkpoint in `folder` refers to any longer."""
    if not is_run(folder.parent) or (folder / FROZEN).is_symlink():
        return
    shared = {path for path in (folder / FROZEN).glob("*") if re.fullmatch(r"[0-9a-f]{8}\.safetensors", path.name)}
    if not shared:
        return
    with suppress(UsageError, OSError):  # If a checkpoint is damaged, it is not known which file it needs.
        in_use = {
            frozen_of(path)[0] for path in (*folder.glob("*.safetensors"), *folder.parent.glob(f"{PAST}/*.safetensors"))
        }
        for file in shared - in_use:
            if header_of(file) is not None:
                file.unlink()


class _FailedSave(NamedTuple):
    reason: str
    retry: Callable[[], object] | None  # None if any later checkpoint makes up for it


class RunFiles:
    """The value of `run.files`. Each file is replaced whole or not at all, and a failure is a `RunError`."""

    def __init__(self, folder: Path, config: str | None = None, origin: Mapping[str, Any] | None = None) -> None:
        """`config` is the text of the run's config, and `origin` says where that came from."""
        self.folder = folder
        self.model = folder / MODEL
        self.config = config
        self._origin = origin or {}
        self._past: list[PastCheckpoint] = []
        self._failed_saves: dict[str, _FailedSave] = {}  # by the name of the hook

    def writing(self, name: str) -> AbstractContextManager[Path]:
        """Gives a path to write to, which becomes the file `name` if all goes well."""
        return atomic_write(self.folder / name)

    def checkpoint(self, hook: str, step: int, resumable: bool = True) -> Path:
        """Returns the path for a hook's checkpoint or, if that is not `resumable`, for its model."""
        return self.folder / "checkpoints" / checkpoint_name(hook, step, resumable)

    def checkpoints(self, hook: str) -> list[Path]:
        """Returns the checkpoints of one hook, newest first."""
        return checkpoints_in(self.folder, hook)

    def save(
        self, hook: str, path: Path, write: Callable[[Path], object], again: Callable[[], object] | None = None
    ) -> None:
        """Has `write` make one of a hook's checkpoints. If that fails, `check_saved` knows of it.

        A later checkpoint makes up for the failure unless `again` is given, which is then called when the run ends.
        """
        try:
            move_foreign_file_aside(path)
            write(path)
        except RunError as error:
            self.note_unsaved(hook, str(error), again)
            raise
        is_resumable = not path.name.endswith(".model.safetensors")
        for name, failed in list(self._failed_saves.items()):
            is_made_up_for = name == hook if failed.retry else is_resumable
            if is_made_up_for:
                del self._failed_saves[name]

    def note_unsaved(self, hook: str, reason: str, again: Callable[[], object] | None) -> None:
        """Records a failed save for `check_saved`. `again` is as in `save`."""
        self._failed_saves[hook] = _FailedSave(reason, again)

    def check_saved(self) -> None:
        """Raises a `SaveError` if a checkpoint that the run was to leave behind is not on disk."""
        for failed in list(self._failed_saves.values()):
            if failed.retry:
                failed.retry()
        if self._failed_saves:
            hook, failed = next(iter(self._failed_saves.items()))
            raise SaveError(f"hook {hook} did not save: {failed.reason}. Mend that, and resume the run")

    def prune(self, hook: str, newest: Path, keep: int) -> None:
        """Deletes all but `keep` of a hook's files that are of the same run and the same sort as `newest`."""
        signature = signature_of(newest)
        older = [each for each in self.checkpoints(hook) if each != newest and each.suffixes == newest.suffixes]
        if len(older) < keep:
            return
        of_this_run = [each for each in older if signature and signature_of(each) == signature]
        for each in of_this_run[keep - 1 :]:
            each.unlink(missing_ok=True)
        prune_frozen(newest.parent)

    def go_on_from(self, step: int, events: int) -> None:
        """Deletes the past checkpoints beyond that step and that many of the journal's events."""
        drop_later(self.folder, step, events)
        self._past = past_checkpoints(self.folder)

    def last_past_seconds(self) -> float | None:
        """Returns the seconds of training at which the newest past checkpoint was saved."""
        return self._past[-1].seconds if self._past else None

    def has_room_for_past(self, size: int, share: float) -> bool:
        """Returns whether one of about `size` bytes fits, beside the first one, in that share of the disk."""
        first = self._past[0].size if self._past else 0
        return first + size <= room_for_past(self.folder, self._past, share)

    def save_past(
        self, step: int, write: Callable[[Path], object], pinned: Collection[int], gap: float, share: float
    ) -> None:
        """Has `write` make a past checkpoint, and thins out the others as `thinned` says."""
        write(path := past_path(self.folder, step))
        if not (saved := described_checkpoint(path)):
            return
        found = [*(each for each in self._past if each.step < step), saved]
        self._past = thinned(found, pinned, gap, room_for_past(self.folder, found, share))
        for each in set(found) - set(self._past):
            each.path.unlink(missing_ok=True)
        if len(self._past) < len(found):
            prune_frozen(self.folder / "checkpoints")

    def remove_checkpoints(self) -> None:
        """Deletes the checkpoints of a run that is no longer needed, and leaves any other file that lies among them."""
        folder = self.folder / "checkpoints"
        for path in list(folder.glob("*-?????????*.safetensors")):
            if signature_of(path):
                path.unlink(missing_ok=True)
        drop_later(self.folder, -1, 0)
        prune_frozen(folder)
        for each in (folder / FROZEN, self.folder / PAST, folder):
            with suppress(OSError):
                each.rmdir()

    def begin(self) -> None:
        """Records what the run was made from, and removes the results of an earlier stop."""
        self._failed_saves = {hook: failed for hook, failed in self._failed_saves.items() if failed.retry}
        self.record()
        for name in ("summary.json", DIAGNOSTICS):
            (self.folder / name).unlink(missing_ok=True)
        with suppress(UsageError):  # A damaged model is taken for the run's own.
            if self.model.is_file() and header_of(self.model) is None:
                move_foreign_file_aside(self.model)

    def clear_for_restart(self) -> bool:
        """Prepares a folder with no checkpoint for training from the start, and returns whether that may be done.

        The model of a failed run is moved among the checkpoints. That of a finished run stays, and forbids it.
        """
        if not self.model.exists():
            return True
        with suppress(OSError, ValueError, LookupError, TypeError):
            summary = self.folder / "summary.json"
            if not summary.exists() or json.loads(summary.read_bytes())["run.failure"]:  # A full disk leaves none.
                kept = self.checkpoint("failed", (header_of(self.model) or {})["step"], resumable=False)
                kept.parent.mkdir(exist_ok=True)
                move_foreign_file_aside(kept)
                self.model.replace(kept)
                logger.info(f"the failed run's model is now {kept}")
        return not self.model.exists()

    def record(self) -> None:
        """Writes config.toml, if the run has a config, and origin.json."""
        if self.config is not None:
            write_text(self.folder / "config.toml", self.config)
        self.record_origin()

    def record_origin(self) -> None:
        old = origin_of(self.folder)
        origin = {"format": FORMAT, "first_format": first_format_in(old), "config": None, **self._origin}
        origin |= {key: old[key] for key in ("parent", "step") if key in old}  # of a fork
        # A run that resumes from its own copy of the config still belongs to the config that it was first made from.
        if origin.get("relative") == "config.toml":
            origin |= {key: value for key, value in old.items() if key not in ("format", "kept")}
        write_text(self.folder / ORIGIN, json.dumps(origin, default=str))

    def how_to_explain(self) -> str:
        """Returns a sentence that says how to find out what went wrong in this run."""
        place = getattr(RemoteFolder.of(self.folder), "address", str(self.folder))
        if self.config is None:
            return f"To find out why, call explain({place!r}) on this Trainer, or on one that is built alike"
        return f"To find out why, run: trainer explain {shlex.quote(place)}"

    def is_reconfigured(self) -> bool:
        """Returns whether the folder's run was made from another config than this one."""
        stored = self.folder / "config.toml"
        return stored.exists() and stored.read_text(encoding="utf-8") != self.config

    def write_summary(self, values: Mapping[str, Any]) -> None:
        write_text(self.folder / "summary.json", json.dumps(values, indent=2) + "\n")

    def wait_for_uploads(self) -> None:
        """Raises unless a remote folder has all that this one holds."""
        if remote := RemoteFolder.of(self.folder):
            upload_all(remote)

    def write_setup(self, values: Mapping[str, Any], resumed_at: int | None) -> None:
        """Writes setup.json with the steps at which the run resumed. Going back to a checkpoint drops later ones."""
        resumes = []
        if resumed_at is not None:
            with suppress(OSError, ValueError, LookupError, TypeError):
                earlier = json.loads((self.folder / SETUP).read_bytes())["resumes"]
                resumes = [step for step in earlier if step < resumed_at]
            resumes.append(resumed_at)
        write_text(self.folder / SETUP, json.dumps({**values, "resumes": resumes}, default=str) + "\n")

    def write_diagnostics(self, values: Mapping[str, Any]) -> None:
        write_text(self.folder / DIAGNOSTICS, json.dumps(values, separators=(",", ":")) + "\n")

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Copies all that is logged inside the block to log.txt."""

        def write(line: str) -> None:
            with suppress(OSError):  # A full disk must not end the run.
                file.write(line)

        file = (self.folder / "log.txt").open("a", encoding="utf-8", buffering=1)
        try:
            with tee_log(write):
                yield
        finally:
            with suppress(OSError):  # Closing tries once more to write the lines that did not fit.
                file.close()

    @contextmanager
    def listening(self) -> Iterator[Requests]:
        """Gives a function that yields each waiting live command, with the function that answers it."""
        channel.open_channel(self.folder)
        try:
            yield lambda: channel.requests(self.folder)
        finally:
            channel.close_channel(self.folder)
