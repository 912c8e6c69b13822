"""Says how two recorded runs differ. It trains nothing, and does not import torch."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.core.redaction import redact
from trainer.registry.formatting import flatten_config
from trainer.rewinding.recorded_run import RecordedRun
from trainer.storage.comparison import MISSING, compare
from trainer.storage.run_journal import Event, build_after

_MOST_SHOWN = 20  # lines of one kind
Pairs = dict[str, list[Any]]  # the first run's value and the second's, with None for one that is not there


@dataclass(frozen=True)
class RunDifferences:
    """How two runs differ. `edits` has, for each run, those of its edits that the other lacks."""

    runs: list[str]
    settings: Pairs
    edits: list[list[Event]]
    code: Pairs
    data: Pairs
    versions: Pairs
    first_step: int | None  # the first whose loss or gradient differs
    compared_steps: int  # those that both have made

    def __str__(self) -> str:
        lines = []
        for title in ("settings", "code", "data", "versions"):
            pairs = [f"  {key}: {_shown(one)} | {_shown(other)}" for key, (one, other) in getattr(self, title).items()]
            lines += [f"{title}, in {self.runs[0]} | {self.runs[1]}:", *_cut(pairs)] if pairs else []
        for run, edits in zip(self.runs, self.edits, strict=True):
            lines += [f"only in {run}:", *_cut([f"  {describe_event(each)}" for each in edits])] if edits else []
        lines = lines or ["Their settings, edits, code, data and versions are the same, as far as they are on record."]
        if self.first_step is None:
            return "\n".join([*lines, f"No loss differs in the {self.compared_steps:,} steps that both have made."])
        return "\n".join([*lines, f"Step {self.first_step:,} is the first whose loss or gradient differs."])


def _shown(value: Any) -> str:
    return "not set" if value is None else str(value)


def _cut(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MOST_SHOWN else [*lines[:_MOST_SHOWN], f"  and {len(lines) - _MOST_SHOWN:,} more"]


def describe_event(event: Event) -> str:
    who = {"edit": "a live edit", "resume": "a resume", "rollback": "a rollback"}.get(event["kind"])
    changes = [f"set {key} = {value}" for key, value in event.get("values", {}).items()]
    if event.get("drops"):
        changes.append("left out the next step's batches")
    if event.get("is_accepted"):
        changes.append("changed nothing, since neither the batch nor the rate was at fault")
    if "rate_factor" in event:
        changes.append(f"multiplied the rate by {event['rate_factor']:.3g}")
    if event.get("rebuilt"):
        changes.append("built the run anew")
    if "new_length" in event:
        changes.append(f"set the length to {event['new_length']}")
    return f"after step {event['step']:,}, {who or 'hook ' + str(event.get('hook'))} {' and '.join(changes)}"


def _edits_of(record: RecordedRun) -> list[Event]:
    edits = []
    length = None
    for event in record.events:
        fields = ("kind", "step", "hook", "values", "drops", "rate_factor", "rebuilt")
        edit = {key: event[key] for key in fields if event.get(key) or key == "step"}
        if length not in (None, event.get("length", length)):
            limits = zip(event["length"], ("steps", "epochs"), strict=True)
            edit["new_length"] = " or ".join(f"{size:,} {unit}" for size, unit in limits if size is not None)
        length = event.get("length", length)
        is_change = edit.keys() & {"values", "drops", "rate_factor", "rebuilt", "new_length"}
        if is_change and event["kind"] != "start" and event["step"] <= record.last_step:
            edits.append(edit)
    return edits


def first_different_step(one: RecordedRun, other: RecordedRun) -> int | None:
    """Returns the first step at which both have a loss or a gradient norm on record, and those differ."""
    count = min(one.last_step, other.last_step)
    first, second = one.steps[:count], other.steps[:count]
    is_known = ~np.isnan(first) & ~np.isnan(second)
    steps = [int(each) + 1 for each in np.flatnonzero(((first != second) & is_known).any(1))[:1]]
    for step, loss in one.logged_losses.items():
        if 0 < step <= count and not is_known[step - 1, 0] and other.logged_losses.get(step, loss) != loss:
            steps.append(step)
    return min(steps, default=None)


def _pairs(both: list[dict[str, Any]], shared_only: bool = False) -> Pairs:
    changes = compare(both[0], both[1], shared_only=shared_only)
    return {each.key: [None if value is MISSING else value for value in each[1:]] for each in changes}


def compare_runs(one: RecordedRun, other: RecordedRun) -> RunDifferences:
    runs = (one, other)
    builds = [build_after(each.events) for each in runs]
    both_say = all(builds)  # A run of an earlier version has no journal, so what it lacks is no difference.
    settings = [flatten_config(redact(each.setup().get("config", {}))) for each in runs]
    code: list[dict[str, Any]] = [{"commit": build.get("git"), **build.get("sources", {})} for build in builds]
    for own_settings, own_code, build in zip(settings, code, builds, strict=True):
        for key, value in build.get("structure", {}).items() if both_say else ():
            if key.startswith("the code of"):
                own_code[key] = value
            elif key.startswith(("hook ", "the schedule", "workers")):
                own_settings[key] = value
    versions = [
        build.get("versions", {}) | {key: build[key] for key in ("processor",) if key in build} for build in builds
    ]
    edits = [_edits_of(each) for each in runs]
    texts = [{json.dumps(edit, sort_keys=True) for edit in each} for each in edits]
    return RunDifferences(
        runs=[str(each.folder) for each in runs],
        settings=_pairs(settings),
        edits=[[edit for edit in edits[at] if json.dumps(edit, sort_keys=True) not in texts[1 - at]] for at in (0, 1)],
        code=_pairs(code) if both_say else {},
        data=_pairs([build.get("data", {}) for build in builds], shared_only=not both_say),
        versions=_pairs(versions, shared_only=True),
        first_step=first_different_step(one, other),
        compared_steps=min(one.last_step, other.last_step),
    )
