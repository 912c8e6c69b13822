"""Says which step of a recorded run went wrong first, what caused it, and what to try."""

import math
import shlex
from dataclasses import dataclass

import numpy as np

from trainer.core.errors import TroubleError
from trainer.engines import spikes
from trainer.engines.spikes import LOSS_JUMP, NORM_JUMP, Series
from trainer.rewinding.causes import Finding, Investigation
from trainer.rewinding.evidence import WATCHED_STEPS, Evidence, collect_evidence
from trainer.rewinding.probes import Measure
from trainer.rewinding.recorded_run import RecordedRun
from trainer.rewinding.replaying import replay_from
from trainer.training.scratch_runs import scratch_folder
from trainer.training.session import Session

_STEPS_BEFORE_FORK = 10


@dataclass(frozen=True)
class Explanation:
    """What went wrong in a run. Printing it gives `text`."""

    step: int | None  # the first that went wrong, or None if none did
    rows: list[int]  # those that did most to cause it, the worst first, counted from 0
    layer: str | None  # where it began: a key such as "layers.hidden", or "loss"
    text: str

    def __str__(self) -> str:
        return self.text


def explain(session: Session, record: RecordedRun, at: int | None) -> Explanation:
    """Explains the step `at`, or else the run's failure, or else its worst spike."""
    has_failed = record.has_failed
    if at is not None:
        record.check_step("at", at, lowest=1, beyond=has_failed)
    _fill_in_losses(session, record, at)
    finding = find_cause(session, record, at, has_failed)
    if at is None and has_failed and not finding.is_unusual:
        finding = find_cause(session, record, None, has_failed=False)
        finding.causes.insert(0, f"The run failed, though its last step was an ordinary one: {record.failure}.")
    paragraphs = [" ".join(finding.causes)]
    if finding.is_unusual and finding.step:
        paragraphs.append(" ".join([*finding.advice, _how_to_go_on(record, finding)]))
    return Explanation(finding.step, finding.rows, finding.layer, "\n\n".join(paragraphs))


def _how_to_go_on(record: RecordedRun, finding: Finding) -> str:
    assert finding.step
    if finding.blames_batch:
        return "The hook rollback would skip such a batch by itself."
    before = max(0, min(finding.step - 1 - _STEPS_BEFORE_FORK, finding.changed_at or finding.step))
    if not (record.folder / "config.toml").exists():
        return f"To go on from before it, make the change and call fit(resume={str(record.folder)!r}, at={before})."
    folder = shlex.quote(str(record.folder))
    return f"To go on from before it:\n  trainer fork {folder} --at {before} --out DIR --set KEY=VALUE"


def _fill_in_losses(session: Session, record: RecordedRun, at: int | None) -> None:
    """Replays the steps whose losses a run of an earlier version has not kept, as far as its checkpoints allow."""
    last = min(record.last_step, at or record.last_step)
    first = max(record.checkpoints_before(last)[-1].step, (at or 0) - WATCHED_STEPS)
    unknown = np.flatnonzero(np.isnan(record.steps[first:last, 0])) + first + 1
    checkable = [each for each in record.logged_losses if len(unknown) and each >= unknown[0]]
    if checkable:
        end = min((each for each in checkable if each >= unknown[-1]), default=max(checkable))
        with (
            replay_from(session, record, int(unknown[0]) - 1) as again,
            scratch_folder() as files,
            again.until(end, files),
        ):
            record.steps[again.first_step : end] = session.workers.broadcast(
                again.session.step_log.whole()[again.first_step :]
            )


def _series_of(record: RecordedRun, has_failed: bool) -> tuple[Series, Series]:
    """Returns the losses and the gradient norms. A failure is one more step, whose loss is infinite."""
    losses = np.append(record.known_losses(), np.full(int(has_failed), np.inf, np.float32))
    return losses, np.append(record.steps[:, 1], np.full(int(has_failed), np.nan, np.float32))


def first_bad_step(record: RecordedRun, at: int | None) -> int | None:
    """Returns the step that `explain` will look into, as far as the record alone can say."""
    losses, norms = _series_of(record, record.has_failed)
    place = at - 1 if at else spikes.worst_spike(losses)
    return None if place is None or place >= len(losses) else spikes.onset_of(losses, norms, place) + 1


def find_cause(session: Session, record: RecordedRun, at: int | None, has_failed: bool) -> Finding:
    """All workers must call it together, and get the same finding."""
    losses, norms = _series_of(record, has_failed)
    place = at - 1 if at else spikes.worst_spike(losses)
    if place is None:
        peak = (
            f" The highest is {np.nanmax(losses):.3g}, at step {np.nanargmax(losses) + 1:,}."
            if np.isfinite(losses).any()
            else ""
        )
        return Finding(None, causes=[f"No step's loss stands out from those before it.{peak}"], is_unusual=False)
    target = place + 1
    step = spikes.onset_of(losses, norms, place) + 1
    while True:
        start = max(
            record.stretch_start(step),
            min(step - 1, max(step - 1 - WATCHED_STEPS, record.checkpoints_before(step - 1)[-1].step)),
        )
        with replay_from(session, record, start) as again:
            evidence = collect_evidence(again, step)
            losses[:step] = np.fmax(losses[:step], evidence.worst_losses)  # The record has only the first worker's.
            if (earlier := spikes.onset_of(losses, norms, step - 1) + 1) < step:
                step = earlier
                continue
            with again.session.torch_settings():
                finding = _agreed(session, _investigate(again.session, evidence, losses, norms))
        break
    finding.causes.insert(0, _what_happened(finding, evidence, losses, norms))
    if finding.is_unusual and target > step:
        ending = "failed" if math.isinf(losses[target - 1]) else f"reached a loss of {losses[target - 1]:.3g}"
        finding.causes.insert(1, f"From there the run went on until it {ending} at step {target:,}.")
    return finding


def _investigate(session: Session, evidence: Evidence, losses: Series, norms: Series) -> Finding:
    """Looks into the loss, or into the gradient if only that went wrong."""
    place = evidence.step - 1
    measures: list[tuple[Measure, spikes.Usual | None]] = [("loss", spikes.usual_before(losses, place, LOSS_JUMP))]
    if math.isinf(losses[place]) or spikes.stands_out(norms, place, NORM_JUMP):
        measures.append(("gradient", spikes.usual_before(norms, place, NORM_JUMP)))
    findings = []
    for measure, usual in measures:
        findings.append(Investigation(session.step, evidence, measure, usual).run())
        if any(session.workers.gather(findings[-1].is_unusual and bool(usual or math.isinf(findings[-1].size)))):
            break
    return findings[-1]


def _agreed(session: Session, own: Finding) -> Finding:
    """Returns the finding of the worker that fared worst, with the rows that any of them blames."""
    findings: list[Finding] = sorted(session.workers.gather(own), key=lambda each: (not each.is_unusual, -each.size))
    worst = findings[0]
    if worst.blames_batch:
        worst.rows = [row for each in findings if each.is_unusual for row in each.rows]
    return worst


def _what_happened(finding: Finding, evidence: Evidence, losses: Series, norms: Series) -> str:
    step = evidence.step
    loss = float(losses[step - 1])
    usual = spikes.usual_before(losses, step - 1, LOSS_JUMP)
    usual_norm = spikes.usual_before(norms, step - 1, NORM_JUMP)
    if not finding.is_unusual:
        return f"Nothing went wrong at step {step:,}, and no row is to blame: its loss and its gradient are as usual."
    if math.isinf(loss):
        error = evidence.error
        is_ours = error is None or isinstance(error, TroubleError)
        return f"Step {step:,} failed: " + ("its loss or its gradient is not finite." if is_ours else f"{error}.")
    if usual and loss > usual.limit:
        return f"At step {step:,} the loss jumped to {loss:.3g}, from about {usual.value:.3g}."
    if usual_norm and norms[step - 1] > usual_norm.limit:
        return (
            f"At step {step:,} the gradient's norm jumped to {norms[step - 1]:.3g}, from about {usual_norm.value:.3g}."
        )
    return f"At step {step:,} the loss was {loss:.3g}."
