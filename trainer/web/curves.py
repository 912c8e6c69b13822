"""The JSON for the Curves view: a run's curves, the marks on them, and what the run was made from."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from trainer.engines.spikes import find_spikes
from trainer.rewinding.comparing import compare_steps, describe_changes, edits_of, facts_of
from trainer.storage.experiments import SUMMARY
from trainer.storage.run_files import SETUP
from trainer.storage.run_journal import Event
from trainer.storage.step_log import padded_steps
from trainer.web.folders import Folder, Folders, Json
from trainer.web.history import History
from trainer.web.jobs import fork_settings

_MAX_SPIKES = 20
_MAX_CHANGES = 500


def curves(folders: Folders, folder: Folder, first: float = -math.inf, last: float = math.inf) -> Json:
    """Returns the curves between two steps, with their marks."""
    history = folder.history()
    series = history.curves(first, last)
    summary = folder.json(SUMMARY)
    setup = folder.json(SETUP)
    events = folder.events()
    last_step = max([0, summary.get("run.step") or 0, *(step for step, _ in history.lasts().values())])
    # A fork's journal begins as a copy of its parent's, whose later events are only planned.
    last_step = max([last_step, *(each["step"] for each in events if not each.get("planned"))])
    marks = [
        *_changes(history, events, setup, last_step)[-_MAX_CHANGES:],
        *_spikes(folder, history, first, last),
        *_best(history, series),
    ]
    if summary.get("run.failure"):
        marks.append(_mark(last_step, "failure", str(summary["run.failure"]).split(". ")[0]))
    parent = folder.origin.get("parent")
    described: Json = {
        "marks": sorted(marks, key=lambda mark: mark["step"]),
        "facts": facts_of(folder.path, setup, events),
        "fork": parent and {"of": folders.name_of(Path(str(parent))), "step": folder.origin.get("step")},
        "fork_settings": fork_settings(folder),
    }
    # A setting may be a date or an infinity, which JSON lacks.
    plain: Json = json.loads(json.dumps(described, default=str), parse_constant=str)
    return {"series": series, "is_cut": history.is_cut, "last_step": last_step} | plain


def _mark(step: int, kind: str, text: str, **more: Any) -> Json:
    return {"step": step, "kind": kind, "text": text, **more}


def _changes(history: History, events: list[Event], setup: Json, last_step: int) -> list[Json]:
    """Returns a mark for each edit, resume, rollback and fork."""
    # Before a run had a journal, only its metrics knew of its edits, and they merge those of one step.
    journal_start = events[0]["step"] if events else math.inf
    earlier = [
        {"kind": "edit", "step": edit["step"], "values": {key: value}}
        for edit in history.edits()
        for key, value in edit["values"].items()
        if edit["step"] <= journal_start and not (events and events[0]["kind"] == "start")
    ]
    forks = [each["step"] for each in events if each["kind"] == "fork"]
    marks = []
    for event in (*earlier, *edits_of(events, last_step)):
        kind = "fork" if event["kind"] == "resume" and event["step"] in forks else event["kind"]
        if kind != "wrote":
            marks.append(_mark(event["step"], kind, describe_changes(event), is_change=True))
    marked = {mark["step"] for mark in marks if mark["kind"] in ("fork", "resume")}
    marks += [_mark(step, "fork", "began as a copy of another run") for step in set(forks) - marked]
    resumes = {*setup.get("resumes", ()), *(each["step"] for each in events if each["kind"] == "resume")}
    plain = (step for step in resumes - marked - set(forks) if step <= last_step)
    return marks + [_mark(step, "resume", "went on from a checkpoint") for step in plain]


def _spikes(folder: Folder, history: History, first: float, last: float) -> list[Json]:
    """Returns the spikes among all the steps' losses, as `trainer explain` finds them."""
    steps, peaks = history.highs("train.max_loss")  # These are of all the workers, and may be newer.
    recorded = folder.steps()
    if not len(recorded):
        return []
    losses = padded_steps(recorded, max(len(recorded), int(steps.max(initial=0))))[:, 0]
    places = steps.astype(int) - 1
    losses[places] = np.fmax(losses[places], peaks)
    start, stop = np.clip([first - 1, last], 0, len(losses)).astype(int).tolist()
    marks = []
    for place in find_spikes(losses, _MAX_SPIKES, start, stop):
        if math.isfinite(loss := float(losses[place])):
            marks.append(_mark(place + 1, "spike", f"the loss jumped to {loss:.4g}", value=loss))
        else:
            marks.append(_mark(place + 1, "spike", "the loss was not finite"))
    return marks


def _best(history: History, series: Json) -> list[Json]:
    """Returns a mark for the best step, and takes the keys that only say which that is out of `series`."""
    marks = []
    for key in [key for key in series if key.startswith("shared.") and key.endswith(".best_step")]:
        if (step := history.lasts()[key][1]) is not None:
            marks.append(_mark(int(step), "best", f"the best score so far, which hooks.{key.split('.')[1]} follows"))
        del series[key]
        series.pop(key.removesuffix("_step"), None)
    if not marks and (lowest := history.lowest_step("scores.validation.loss")) is not None:
        marks.append(_mark(lowest, "best", "the lowest validation loss"))
    return marks


def first_difference(one: Folder, other: Folder) -> Json:
    """Returns the first step whose loss or gradient differs, if any, and how many steps both have on record."""
    is_known, steps = compare_steps(one.steps(), other.steps())
    return {"step": min(steps, default=None), "compared": int(is_known.sum())}
