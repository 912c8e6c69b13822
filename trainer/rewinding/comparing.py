"""Says how two recorded runs differ. It trains nothing, and does not import torch."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.core.errors import UsageError
from trainer.core.redaction import redact
from trainer.registry.formatting import flatten_config
from trainer.rewinding.recorded_run import RecordedRun
from trainer.storage.comparison import MISSING, compare
from trainer.storage.headers import EXTRA, MODEL, STATE, layout_of
from trainer.storage.model_lookup import checkpoints_in
from trainer.storage.past_checkpoints import past_path
from trainer.storage.run_journal import Event, build_after
from trainer.storage.step_log import StepRecords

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
    return f"after step {event['step']:,}, {who or 'hook ' + str(event.get('hook'))} {describe_changes(event)}"


def describe_changes(event: Event) -> str:
    changes = [f"set {key} = {value}" for key, value in event.get("values", {}).items()]
    if event.get("drops"):
        changes.append("left out the next step's batches")
    if event.get("is_accepted"):
        changes.append("changed nothing, since neither the batch nor the rate was at fault")
    if "rate_factor" in event:
        changes.append(f"multiplied the rate by {event['rate_factor']:.3g}")
    if event.get("rebuilt"):
        changes.append("changed what the run is built from")
    if "new_length" in event:
        changes.append(f"set the length to {event['new_length']}")
    return " and ".join(changes)


def edits_of(events: Sequence[Event], last_step: int) -> list[Event]:
    """Returns the events that have changed a run up to that step, with only the fields that say what changed."""
    edits = []
    length = None
    # A fork that is built anew where its parent was has an event of its own for that, and then the parent's.
    last_rebuilds = {event["step"]: event for event in events if event.get("rebuilt")}
    for event in events:
        fields = ("kind", "step", "hook", "values", "drops", "rate_factor")
        edit = {key: event[key] for key in fields if event.get(key) or key == "step"}
        if last_rebuilds.get(event["step"]) is event:
            edit["rebuilt"] = True
        if length not in (None, event.get("length", length)):
            limits = zip(event["length"], ("steps", "epochs"), strict=True)
            edit["new_length"] = " or ".join(f"{size:,} {unit}" for size, unit in limits if size is not None)
        length = event.get("length", length)
        is_change = edit.keys() & {"values", "drops", "rate_factor", "rebuilt", "new_length"}
        if is_change and event["kind"] != "start" and event["step"] <= last_step:
            edits.append(edit)
    return edits


def compare_steps(one: StepRecords, other: StepRecords) -> tuple[NDArray[np.bool_], list[int]]:
    """Returns whether both know each step's loss, and a list with the first step that differs, if any does."""
    first, second = one[: len(other)], other[: len(one)]
    is_known = ~np.isnan(first) & ~np.isnan(second)
    return is_known[:, 0], [int(each) + 1 for each in np.flatnonzero(((first != second) & is_known).any(1))[:1]]


def first_different_step(one: RecordedRun, other: RecordedRun) -> int | None:
    """Returns the first step at which both have a loss or a gradient norm on record, and those differ."""
    count = min(one.last_step, other.last_step)
    is_known, steps = compare_steps(one.steps, other.steps)
    for step, loss in one.logged_losses.items():
        if 0 < step <= count and not is_known[step - 1] and other.logged_losses.get(step, loss) != loss:
            steps.append(step)
    return min(steps, default=None)


def _pairs(both: list[dict[str, Any]], shared_only: bool = False) -> Pairs:
    changes = compare(both[0], both[1], shared_only=shared_only)
    return {each.key: [None if value is MISSING else value for value in each[1:]] for each in changes}


def _weight_shapes(folder: Path) -> dict[str, str]:
    """Returns the shapes that a saved model has, which tell apart the networks that no config describes."""
    files = [folder / MODEL, *checkpoints_in(folder)[:1], past_path(folder, 0)]
    for path in (each for each in files if each.is_file() and each.resolve().is_relative_to(folder.resolve())):
        with suppress(UsageError):
            entries = {name: each for name, each in layout_of(path)[1].items() if not name.startswith((STATE, EXTRA))}
            return {f"the shape of layers.{name}": str(each["shape"]) for name, each in entries.items()}
    return {}


def facts_of(folder: Path, setup: Mapping[str, Any], events: Sequence[Event]) -> dict[str, dict[str, Any]]:
    """Returns what a run was made from, in groups. A run of an earlier version lacks the groups that need a journal."""
    config = setup.get("config", {})
    facts = {"settings": flatten_config(redact(config))}
    if "layers" not in config and (shapes := _weight_shapes(folder)):
        facts["shapes"] = shapes
    if build := build_after(events):
        structure = build.get("structure", {}).items()
        facts["parts"] = {
            key: value for key, value in structure if key.startswith(("hook ", "the schedule", "workers"))
        }
        facts["code"] = {"commit": build.get("git"), **build.get("sources", {})}
        facts["code"] |= {key: value for key, value in structure if key.startswith("the code of")}
        facts["data"] = build.get("data", {})
        facts["versions"] = build.get("versions", {}) | {"processor": build.get("processor")}
    return facts


def compare_runs(one: RecordedRun, other: RecordedRun) -> RunDifferences:
    runs = (one, other)
    facts = [facts_of(each.folder, each.setup(), each.events) for each in runs]
    pairs = {
        group: _pairs([each[group] for each in facts], shared_only=group == "versions")
        for group in facts[0].keys() & facts[1].keys()
    }
    edits = [edits_of(each.events, each.last_step) for each in runs]
    texts = [{json.dumps(edit, sort_keys=True) for edit in each} for each in edits]
    return RunDifferences(
        runs=[str(each.folder) for each in runs],
        settings=pairs["settings"] | pairs.get("parts", {}) | pairs.get("shapes", {}),
        edits=[[edit for edit in edits[at] if json.dumps(edit, sort_keys=True) not in texts[1 - at]] for at in (0, 1)],
        code=pairs.get("code", {}),
        data=pairs.get("data", {}),
        versions=pairs.get("versions", {}),
        first_step=first_different_step(one, other),
        compared_steps=min(one.last_step, other.last_step),
    )
