"""Takes a run's own folder back to before its trouble, and plans a remedy in its journal.

A kill may come between any two of these changes. The run then resumes from before the trouble, with every edit still
planned, and meets the same trouble again.
"""

from pathlib import Path

from trainer.core.errors import TrainerError
from trainer.core.log import logger
from trainer.hooks.signals import EXTERNAL_STOP_REASONS
from trainer.rewinding.causes import Finding
from trainer.rewinding.comparing import describe_event
from trainer.rewinding.explaining import find_cause
from trainer.rewinding.forking import link_or_copy
from trainer.rewinding.recorded_run import RecordedRun
from trainer.rewinding.replaying import on_first_worker, point_before
from trainer.storage.past_checkpoints import drop_later
from trainer.storage.run_files import RunFiles
from trainer.storage.run_journal import Event, write_journal
from trainer.training.length import RunLength
from trainer.training.recorded_point import RecordedPoint
from trainer.training.session import Session

_STEPS_BEFORE_ONSET = 10  # A rate that is too high has done harm for a while before the loss shows it.


def fit_with_rollbacks(session: Session, length: RunLength, resume: bool, files: RunFiles | None) -> None:
    """Trains, and goes back whenever the hook `rollback` asks. Any other failure in a step says how to explain it."""
    start: bool | RecordedPoint = resume
    while True:
        try:
            return session.fit(length, start, files)
        except Exception as error:
            if not (files and session.goes_back):
                if files and session.has_failed_in_training(error):
                    _add_line(error, files.how_to_explain())
                raise
        is_interrupted = any(
            each in EXTERNAL_STOP_REASONS for each in session.workers.gather(session.registry["run.stop_reason"])
        )
        start = _roll_back(session, files)
        if is_interrupted:
            return None


def _add_line(error: Exception, line: str) -> None:
    if isinstance(error, TrainerError):
        error.args += (line,)
    else:
        error.add_note(line)


def _roll_back(session: Session, files: RunFiles) -> RecordedPoint:
    """Returns the point from which the run goes on."""
    workers = session.workers
    record: RecordedRun = on_first_worker(workers, lambda: RecordedRun.read(files.folder))
    spike_step = session.recovery.spike_step
    finding = find_cause(session, record, spike_step, has_failed=spike_step is None)
    remedy = _remedy_for(finding, record)
    point: RecordedPoint = on_first_worker(workers, lambda: _rewind(files, record, remedy))
    if workers.rank == 0:
        with files.logging():
            logger.warning(f"rolling back. {' '.join(finding.causes)} The remedy: {describe_event(remedy)}.")
    session.first_attributes.restore()
    return point


def _remedy_for(finding: Finding, record: RecordedRun) -> Event:
    step = finding.step or record.last_step + 1
    event = {"kind": "rollback", "planned": True, "trouble": step}
    if finding.blames_batch:
        return event | {"step": step - 1, "drops": 1}
    if finding.changed_at == step - 1 and not finding.changed_key.startswith("optimizer"):
        return event | {"step": step - 1, "is_accepted": True}  # No update came between the change and the spike.
    earliest = max(record.stretch_start(step), record.checkpoints[0].step, finding.changed_at or 0)
    before = min(step - 1, max(earliest, step - 1 - _STEPS_BEFORE_ONSET))
    return event | {"step": before, "rate_factor": finding.safe_share or 0.1}


def _rewind(files: RunFiles, record: RecordedRun, remedy: Event) -> RecordedPoint:
    point = point_before(record, remedy["step"])
    header = point.checkpoint.header
    place = (header["step"], header.get("events", 0))
    write_journal(files.folder, point.events)
    base = next(each.path for each in reversed(record.checkpoints) if (each.step, each.events) == place)
    later = [each.path for each in reversed(record.checkpoints) if (each.step, each.events) > place]
    _make_newest(base, files.checkpoint("autosave", place[0]), later)
    drop_later(files.folder, *place)
    for path in (files.folder / "checkpoints").glob("*-?????????.model.safetensors"):
        if int(path.name.split(".")[0][-9:]) > place[0] and not path.name.startswith("failed-"):
            path.unlink()  # It has weights from the steps that are undone.

    events = point.events
    after = max((at for at, each in enumerate(events[:-1]) if each["step"] <= remedy["step"]), default=-1) + 1
    events.insert(max(after, place[1]), remedy)
    write_journal(files.folder, events)
    return point


def _make_newest(base: Path, resumable: Path, later: list[Path]) -> None:
    """Leaves `base` as the checkpoint that a resume would take."""
    for path in later:
        if path == resumable:
            path.unlink()
    if not resumable.exists():
        link_or_copy(base, resumable)
    for path in later:
        if path != resumable:
            path.unlink(missing_ok=True)
