"""Makes a recorded run's steps again, and holds their losses against the record. All ways of going back start here."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainer.core.errors import RunError, TroubleError, UsageError
from trainer.core.names import listed
from trainer.distributed.workers import Workers
from trainer.hooks import Checkpoint, Log
from trainer.hooks.files import Metrics
from trainer.registry.patterns import as_patterns
from trainer.registry.tree import Registry
from trainer.rewinding.recorded_run import RecordedRun
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.scheduling.scheduler import Scheduler, Witness
from trainer.storage.checkpoints import read_checkpoint
from trainer.storage.checksums import verify_file
from trainer.storage.comparison import compare
from trainer.storage.headers import DamagedFileError
from trainer.storage.run_files import RunFiles
from trainer.storage.run_journal import as_planned
from trainer.training import provenance
from trainer.training.recorded_point import RecordedPoint
from trainer.training.scratch_runs import check_repeatable, scratch_folder, scratch_run
from trainer.training.session import Session


def on_first_worker(workers: Workers, work: Callable[[], Any]) -> Any:
    """Returns what `work` gives on the worker that has the run's folder. Its refusal is raised on every worker."""
    outcome: tuple[Any, Exception | None] = (None, None)
    if workers.rank == 0:
        try:
            outcome = (work(), None)
        except (UsageError, RunError) as error:
            if workers.count == 1:
                raise
            outcome = (None, error)
    result, refusal = workers.broadcast(outcome)
    if refusal:
        raise refusal
    return result


def point_before(record: RecordedRun, step: int) -> RecordedPoint:
    """Returns the nearest intact checkpoint that is not beyond `step`, with all that followed it as planned events."""
    for each in record.checkpoints_before(step):
        with suppress(DamagedFileError):
            verify_file(each.path)
            events = as_planned(record.events, each.events, record.last_step)
            return RecordedPoint(read_checkpoint(each.path), events, record.steps[: each.step])
    raise UsageError(f"every checkpoint of {record.folder} up to step {step:,} is damaged")


@dataclass
class Replay:
    """A scratch run that is ready to go on from a checkpoint of `record`. Hooks may be added before `until`."""

    session: Session
    record: RecordedRun
    point: RecordedPoint

    @property
    def first_step(self) -> int:
        return int(self.point.checkpoint.header["step"])

    @contextmanager
    def until(self, step: int, files: RunFiles, witness: Witness | None = None) -> Iterator[Scheduler]:
        """Makes the steps up to that one, checks them, and then runs the block."""
        has_arrived = False
        try:
            with self.session.replaying(self.point, step, files, witness) as scheduler:
                has_arrived = True
                self.check(step)
                yield scheduler
        except TroubleError as error:
            if has_arrived or self.session.registry["run.step"] >= min(step, self.record.last_step):
                raise
            self.check(self.session.registry["run.step"])
            raise self._inexact(f"it has failed where that run went on ({error})") from None
        except UsageError as error:
            if not has_arrived and error.args and str(error.args[0]).startswith("cannot resume"):
                error.prefix(f"to go back in {self.record.folder}, build the run as it was")
                error.args += self._source_hint()
            raise

    def check(self, step: int) -> None:
        """Raises unless the replay has come to `step`, with the recorded loss at every step that has one."""
        on_first_worker(self.session.workers, lambda: self._check(step))

    def _check(self, step: int) -> None:
        record = self.record
        made = self.session.step_log.whole()[:, 0]
        own = {row["run.step"]: row["train.loss"] for row in self.session.outputs.metrics.rows() if "train.loss" in row}
        span = slice(self.first_step, min(len(made), record.last_step))
        recorded = record.steps[span, 0]
        places = np.flatnonzero((recorded != made[span]) & ~np.isnan(recorded))[:1]
        differences = [(span.start + int(each) + 1, float(recorded[each]), float(made[span][each])) for each in places]
        for each, loss in record.logged_losses.items():
            if span.start < each <= span.stop and loss not in (float(made[each - 1]), own.get(each)):
                differences.append((each, loss, float(made[each - 1])))
        if differences:
            each, loss, found = min(differences)
            raise self._inexact(f"at step {each:,} its loss is {found!r}, and that run logged {loss!r}")
        if len(made) < step:
            reason = self.session.registry["run.stop_reason"]
            raise self._inexact(f"it has stopped at step {len(made):,} ({reason}), where that run went on")

    def _inexact(self, what: str) -> RunError:
        causes = self._known_causes() or [
            "look for data, a hook or a loss that depends on the clock, on a file or on an unseeded generator, "
            "and for what your program changed between two calls of fit"
        ]
        text = f"the replay of {self.record.folder} is not exact, so its numbers are not shown: {what}"
        return RunError(f"{text}. Likely cause: {'; '.join(causes)}", *self._source_hint())

    def _known_causes(self) -> list[str]:
        session = self.session
        build = self.record.stretch_of(self.first_step + 1).build
        device = session.step.precision.device
        causes = []
        if build.get("processor") not in (None, now := provenance.processor_of(device)):
            causes.append(f"the run was made on another processor ({build['processor']}; this is {now})")
        if changes := compare(build.get("versions", {}), provenance.library_versions(), shared_only=True):
            causes.append(listed([each.describe() for each in changes], 3))
        if build.get("workers") not in (None, session.workers.count):
            causes.append(f"the run had {build['workers']} workers")
        if changes := compare(build.get("structure", {}), session.journaling.structure(), shared_only=True):
            causes.append(listed([each.describe() for each in changes], 3))
        if edited := self._edited_sources():
            causes.append(f"{listed(edited, 3)} has been edited since")
        if device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
            causes.append("a GPU repeats a step exactly only with deterministic = true")
        if not build:
            causes.append("the run is from a version that kept no journal of its edits and resumes")
        return causes

    def _edited_sources(self) -> list[str]:
        recorded = self.record.stretch_of(self.first_step + 1).build.get("sources", {})
        current = provenance.source_names(self.session.journaling.source_texts())
        return [each.key for each in compare(recorded, current, shared_only=True)]

    def _source_hint(self) -> tuple[str, ...]:
        folder = self.record.folder / provenance.SOURCE
        if not self._edited_sources():
            return ()
        steps = listed(dict.fromkeys(each.step for each in self.record.checkpoints), 30)
        return (
            f"The files that made the run are in {folder}",
            f'With accept_changes = "code", edited code can go on from the steps that have a checkpoint: {steps}',
        )


@contextmanager
def replay_from(session: Session, record: RecordedRun, step: int, keeps_files: bool = False) -> Iterator[Replay]:
    """Yields a replay from the nearest checkpoint that is not beyond `step`, and leaves the user's objects unchanged.

    It has the hooks that the recorded run had and that may matter. With `keeps_files`, it logs and saves as well.
    """
    point: RecordedPoint = on_first_worker(session.workers, lambda: point_before(record, step))
    train_set = session.prepared.sets["train"]
    train_set.check_unspent()
    settings = point.checkpoint.state["settings"]

    def is_wanted(each: ScheduledHook) -> bool:
        if isinstance(each.hook, Metrics):
            return True
        is_needed = not each.options.is_passive or (keeps_files and isinstance(each.hook, Checkpoint | Log))
        return is_needed and f"hooks.{each.name}.enabled" in settings

    with session.first_attributes.restored(), scratch_run(session, is_wanted, needs_all=True) as scratch:
        if session.registry["run.step"]:
            check_repeatable(session, "going back", is_wanted)
        is_used_up = not train_set.is_repeatable
        if not any(isinstance(each.hook, Metrics) for each in scratch.hooks):
            scratch.hooks.add(Metrics(), "metrics")
        try:
            yield Replay(scratch, record, point)
        finally:
            train_set.is_spent = is_used_up


def replay(
    session: Session, record: RecordedRun, first: int, last: int, log: str | Sequence[str]
) -> list[dict[str, Any]]:
    """Returns a row for each of those steps, with the keys that match `log`."""
    record.check_step("the first step", first, lowest=1)
    record.check_step("the last step", last, lowest=first)
    rows: list[dict[str, Any]] = []
    while first <= last:
        end = min(last, record.stretch_of(first).last_step or last)
        rows += _replay_stretch(session, record, first, end, as_patterns(log) or ("train.loss",))
        first = end + 1
    return rows


def _replay_stretch(
    session: Session, record: RecordedRun, first: int, last: int, patterns: Sequence[str]
) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    unmatched = set(patterns)

    def describe_step(registry: Registry) -> None:
        rows.append({"step": registry["run.step"]})
        for pattern in patterns:
            if values := registry.describe(f"{pattern}.**") or registry.describe(pattern):
                unmatched.discard(pattern)
                rows[-1] |= values

    end = record.next_checked_step(last)
    with replay_from(session, record, first - 1) as again, scratch_folder() as files:
        window: dict[str, Any] = {"after": f"{first} steps", "until": f"{last} steps"}
        again.session.hooks.add(describe_step, "replayed_step", every="1 step", reads=patterns, priority=99, **window)
        with again.until(end, files):
            if unmatched and session.workers.count == 1 and not any(each.startswith("scores") for each in unmatched):
                raise again.session.registry.no_match(min(unmatched))
    return list(session.workers.broadcast(rows))
