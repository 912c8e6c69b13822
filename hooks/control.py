"""Answers the commands that talk to a live run, and the page of `trainer watch`."""

import functools
import json
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any

from torch import Tensor

from trainer import Hook, Registry, RunError, UsageError, keys, logger
from trainer.hooks import priorities
from trainer.hooks.live_edits import Edit, why_not_editable
from trainer.hooks.signals import has_failed

_SWITCHES: dict[str, dict[str, Any]] = {
    "pause": {"run.paused": True},
    "continue": {"run.paused": False},
}
_STATUS = "{run.{step,epoch,total_steps,total_epochs,engine,paused,train_seconds},train.loss}"
_Answer = Callable[[dict[str, Any]], None]
_MAX_DESCRIBED_ELEMENTS = 2**21  # in all, when statistics are asked for several tensors


def _matches(registry: Registry, pattern: str) -> dict[str, Any]:
    """Returns the values under `pattern`, or else its own matches. It raises if there are none."""
    if not (found := registry.select(pattern + ".**") or registry.select(pattern)):
        raise registry.no_match(pattern)
    return found


def _is_editable(registry: Registry, path: str) -> bool:
    """Returns whether the page should offer to edit `path`."""
    try:
        values = registry.plain(path)
        registry.check(values)
    except UsageError:
        return False
    if not values or why_not_editable(registry, path, values.get(path)):
        return False
    return not path.startswith(("run.", "scores.", "train."))


def _browse(registry: Registry, pattern: str, limit: int, bins: int) -> dict[str, Any]:
    """Describes the first `limit` matches. A tensor whose statistics would hold the run up has only its shape."""
    found = _matches(registry, pattern)
    budget = math.inf if len(found) == 1 else _MAX_DESCRIBED_ELEMENTS
    values = {}
    for path, value in list(found.items())[:limit]:
        if isinstance(value, Tensor) and value.numel() > budget:
            values[path] = {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        else:
            values |= registry.describe(path, bins=bins)
            budget -= value.numel() if isinstance(value, Tensor) else 0
    editable = [path for path in values if not isinstance(found.get(path), Tensor) and _is_editable(registry, path)]
    return {"values": values, "count": len(found), "editable": editable}


def _save_on_request(registry: Registry, answer: _Answer, snapshot: keys.StateToSave) -> None:
    step = registry[keys.STEP]
    try:
        path = _write_checkpoint(registry, "requested", snapshot)
    except RunError as error:
        logger.error(f"{error}; the run goes on")
        answer({"error": str(error), "failed": True, "step": step})
        return
    logger.info(f"step {step}: saved {path}, on request")
    answer({"values": {"file": f"{path.parent.name}/{path.name}"}, "step": step})


def _write_checkpoint(registry: Registry, hook_name: str, snapshot: keys.StateToSave) -> Path:
    files = registry[keys.FILES]
    assert files  # Commands arrive through the run's folder.
    path = files.checkpoint(hook_name, registry[keys.STEP])
    files.save(hook_name, path, snapshot.write)
    return path


class Control(Hook):
    """Carries out live commands. An edit, a save and a stop are answered only once their checkpoint is on disk."""

    state_id = "Control"
    is_passive = True
    every = "0.2 s"
    always = "idle"  # However it is scheduled, a paused run can be told to go on.
    priority = priorities.CONTROL
    reads = ("run.step",)
    writes = ("run.paused", "run.stop_reason", "run.logged", "run.edited", "run.saves")

    def setup(self, registry: Registry) -> None:
        files = registry[keys.FILES]
        self._stack = ExitStack()
        self._requests = self._stack.enter_context(files.listening()) if files else tuple
        self._unsaved_edits: list[tuple[Edit, _Answer]] = []
        self._unsaved_events: list[dict[str, Any]] = []  # those of the same edits in the journal
        self._stop_answers: list[_Answer] = []
        self._edited: list[str] = []
        self._last_logged: tuple[int, list[str]] = (-1, [])  # the last step with edits, and their keys

    def invoke(self, registry: Registry) -> None:
        if registry[keys.PHASE] != "update":  # The last checkpoint has been saved.
            return
        for request, answer in self._requests():
            try:
                self._handle(registry, request, answer)
            except UsageError as error:
                # The page sends each search as it is typed, so a bad one is not worth a warning.
                if not (isinstance(request, list) and request[:1] == ["browse"]):
                    logger.warning(f"step {registry[keys.STEP]}: refused a command: {error}")
                answer({"error": str(error), "step": registry[keys.STEP]})

    def _handle(self, registry: Registry, request: Any, answer: _Answer) -> None:
        match request:
            case ["save", None]:  # It is saved once the other hooks of this step have run.
                registry[keys.SAVES].append(functools.partial(_save_on_request, registry, answer))
            case ["set", dict(values)]:
                edit = Edit(registry, values)
                if not self._unsaved_edits:
                    registry[keys.SAVES].insert(0, functools.partial(self._save_edits, registry))
                self._unsaved_edits.append((edit, answer))
                is_late = "idle" in registry[keys.DUE]  # The run is paused, so this step's other hooks have run.
                self._unsaved_events.append(
                    registry[keys.JOURNAL].add("edit", registry[keys.STEP], values=values, late=is_late)
                )
                self._log_edit(registry, edit.changed)
                registry[keys.EDITED] = list(edit.changed)
            case ["stop", _]:
                logger.info(f"step {registry[keys.STEP]}: stop, on request")
                registry[keys.STOP_REASON] = registry[keys.STOP_REASON] or "trainer stop"
                self._stop_answers.append(answer)
            case _:
                began = perf_counter()
                values = self._answer_at_once(registry, request)
                answer({"values": values, "seconds": perf_counter() - began, "step": registry[keys.STEP]})

    def _log_edit(self, registry: Registry, values: dict[str, Any]) -> None:
        """Logs the values in the metrics, whose line for a step lists all the keys that were edited at it."""
        step = registry[keys.STEP]
        last_step, last_paths = self._last_logged
        earlier = last_paths if last_step == step else []
        paths = list(dict.fromkeys([*earlier, *values]))
        self._last_logged = (step, paths)
        registry[keys.LOGGED] = values | {"run.edited": paths}

    def _save_edits(self, registry: Registry, snapshot: keys.StateToSave) -> None:
        """Saves a checkpoint with this step's edits and confirms them, or takes them back if that fails."""
        step = registry[keys.STEP]
        edits = self._unsaved_edits
        self._unsaved_edits = []
        try:
            _write_checkpoint(registry, "autosave", snapshot)  # Under this name, the autosave hook prunes it later.
        except RunError as error:
            snapshot.fault = snapshot.fault or "it has an edit that was taken back"
            logger.error(f"{error}; the edit is taken back, and the run goes on")
            self._withdraw_events(registry)
            for edit, answer in reversed(edits):
                self._log_edit(registry, edit.undo())
                answer({"error": f"nothing was changed, as it cannot be saved: {error}", "failed": True, "step": step})
            return
        self._unsaved_events = []
        for edit, answer in edits:
            texts = [f"{path} = {value}" for path, value in edit.changed.items()]
            rest = f" and {len(texts) - 8} more" if len(texts) > 8 else ""
            logger.info(f"step {step}: set {', '.join(texts[:8])}{rest}")
            self._edited += [path for path in edit.changed if path not in self._edited]
            answer({"values": edit.changed, "step": step})

    def _withdraw_events(self, registry: Registry) -> None:
        while self._unsaved_events:
            registry[keys.JOURNAL].withdraw(self._unsaved_events.pop())

    def _answer_at_once(self, registry: Registry, request: Any) -> dict[str, Any]:
        """Carries out a command that needs no checkpoint, and returns the values of its answer."""
        match request:
            case ["get", str(pattern)]:
                if not (found := registry.describe(pattern + ".**") or registry.describe(pattern)):
                    raise registry.no_match(pattern)
                return found
            case [str(command), _] if command in _SWITCHES:
                logger.info(f"step {registry[keys.STEP]}: {command}, on request")
                return registry.describe(registry.update(_SWITCHES[command]))
            case ["status", _]:
                registry[keys.METRICS].flush_for_page()
                return {path.partition(".")[2]: value for path, value in registry.plain(_STATUS).items()}
            case ["browse", [str(pattern), int(limit), int(bins)]] if 0 <= bins <= 1000:
                return _browse(registry, pattern, limit, bins)
            case ["hooks", _]:
                return {"hooks": registry[keys.HOOK_TABLE](), "train_seconds": registry[keys.TRAIN_SECONDS]}
            case ["diagnostics", _]:
                return {"diagnostics": registry[keys.DIAGNOSTICS].compute()}
        raise UsageError(f"{request!r:.60} is not a command")

    def teardown(self, registry: Registry) -> None:
        step = registry[keys.STEP]
        failure = registry[keys.FAILURE]
        failed = {"error": f"the run failed: {failure}", "failed": True, "step": step}
        self._withdraw_events(registry)
        for _, answer in self._unsaved_edits:
            answer(failed | {"error": f"the edit was not saved, because the run failed: {failure}"})
        stopped = {"values": {"run.stop_reason": registry[keys.STOP_REASON]}, "step": step}
        for answer in self._stop_answers:
            answer(failed if failure else stopped)
        if self._edited and has_failed(registry):
            logger.error(
                f"the run failed after live edits. To resume without them, add --set 'run.accept_changes="
                f"{json.dumps(self._edited)}', or give the Trainer that accept_changes"
            )
        self._unsaved_edits = []
        self._stop_answers = []
        self._stack.close()
