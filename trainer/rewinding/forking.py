"""Makes a new run folder that is another run up to some step. An ordinary resume then trains on in it."""

import json
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.rewinding.comparing import first_different_step
from trainer.rewinding.recorded_run import RecordedRun
from trainer.rewinding.replaying import on_first_worker, replay, replay_from
from trainer.storage.atomic import atomic_write_folder, write_text
from trainer.storage.folders import ORIGIN, origin_of
from trainer.storage.headers import FORMAT, FROZEN, frozen_of, header_of
from trainer.storage.migrations import first_format_in
from trainer.storage.run_files import RunFiles, prune_frozen
from trainer.storage.run_journal import Event, read_journal
from trainer.training.provenance import SOURCE
from trainer.training.session import Session


def link_or_copy(source: Path, target: Path) -> None:
    """Checkpoints are never changed in place, so two runs can share one."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def step_to_fork_at(record: RecordedRun, at: int | None) -> int:
    """Returns `at`, or else the step of the named checkpoint, or else the run's last step."""
    if at is None:
        return record.last_step if record.named_step is None else record.named_step
    record.check_step("at", at)
    return at


def is_untrained_fork(out: Path, record: RecordedRun, at: int) -> bool:
    """Returns whether `out` is that fork already, as after a refused change. It raises if it is anything else."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return False
    origin = origin_of(out)
    is_that_fork = (origin.get("parent"), origin.get("step")) == (str(record.folder.resolve()), at)
    if is_that_fork and RecordedRun.read(out).last_step == at:
        return True
    remedy = "resume it (--resume, resume=True), or choose another" if origin else "choose a new or empty folder"
    raise UsageError(f"{out} holds {'an earlier run' if origin else 'other files'}; {remedy}")


def make_fork(session: Session, record: RecordedRun, at: int, out: Path, config: str | None) -> None:
    """Fills `out`, which appears whole or not at all. `config` is the text of its config.toml."""
    workers = session.workers
    if on_first_worker(workers, lambda: is_untrained_fork(out, record, at)):
        return
    has_checkpoint = any(each.step == at for each in record.checkpoints)
    if not has_checkpoint and record.next_checked_step(at) > at:
        replay(session, record, at, at, ())
    with replay_from(session, record, at, keeps_files=True) as again, ExitStack() as stack:
        folder = out
        if workers.rank == 0:
            folder = stack.enter_context(atomic_write_folder(out))
            _copy_past(record, again.first_step, again.point.checkpoint.header.get("events", 0), folder)
            _write_origin(record, at, folder, out, config)
        with again.until(at, files := RunFiles(folder)) as scheduler:
            journal = again.session.outputs.journal
            for event in journal.planned if config is None else ():
                event.pop("configured", None)  # A program is built once, as it is at the fork.
            journal.add("fork", at, parent=str(record.folder.resolve()))
            if workers.rank == 0:
                again.session.registry["run.saves"].append(lambda state: state.write(files.checkpoint("autosave", at)))
            scheduler.serve_saves()
        if workers.rank == 0:
            prune_frozen(folder / "checkpoints")
    workers.gather(None)  # No worker looks for the folder before it is there.


def _copy_past(record: RecordedRun, step: int, events: int, folder: Path) -> None:
    """Copies the run's records, and its checkpoints up to that point. The replay cuts the records short."""
    kept = [each.path for each in record.checkpoints if (each.step, each.events) <= (step, events)]
    for path in (record.folder / "checkpoints").glob("*.model.safetensors"):
        found = re.fullmatch(r"(?!failed-)[\w-]+-(\d+)\.model\.safetensors", path.name)
        if found and int(found[1]) <= step and header_of(path):
            kept.append(path)
    for path in kept if record.folder.is_dir() else ():
        link_or_copy(path, folder / path.parent.name / path.name)
        frozen, names = frozen_of(path)
        if names and not (shared := folder / "checkpoints" / FROZEN / frozen.name).exists():
            link_or_copy(frozen, shared)
    for name in ("metrics.jsonl", "steps.bin"):
        if (record.folder / name).is_file():
            shutil.copyfile(record.folder / name, folder / name)
    if (record.folder / SOURCE).is_dir():
        shutil.copytree(record.folder / SOURCE, folder / SOURCE)


def _write_origin(record: RecordedRun, at: int, folder: Path, out: Path, config: str | None) -> None:
    origin = {"format": FORMAT, "first_format": first_format_in(origin_of(record.folder)), "config": None}
    if config is not None:
        write_text(folder / "config.toml", config)
        origin |= {"config": str(out.resolve() / "config.toml"), "relative": "config.toml"}
    write_text(folder / ORIGIN, json.dumps(origin | {"parent": str(record.folder.resolve()), "step": at}))


def _edited_values(events: Iterable[Event]) -> list[object]:
    return [each["values"] for each in events if each["kind"] == "edit" and each.get("values")]


def warn_if_astray(record: RecordedRun, at: int, out: Path) -> None:
    """Warns if a fork that has changed nothing has still left its parent's path."""
    events = read_journal(out)
    own = [each for each in events if each["step"] >= at and not each.get("planned")]
    own = own[max((place for place, each in enumerate(own) if each["kind"] == "fork"), default=0) :]
    lengths = [each["length"] for each in events if "length" in each]
    is_changed = any(each.get("values") or each.get("rebuilt") for each in own) or lengths[-1:] != [record.length()]
    is_changed |= _edited_values(events) != _edited_values(record.events)  # A setting may have kept an edit out.
    if not is_changed and (step := first_different_step(record, RecordedRun.read(out))):
        logger.warning(
            f"nothing was changed, but from step {step:,} on this run's losses are not those of {record.folder}"
        )
