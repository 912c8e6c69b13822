"""Answers the commands that talk to a live run, and the page of `trainer watch`."""

import functools
import json
import math
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from torch import Tensor

from trainer import Hook, Registry, RunError, UsageError, logger
from trainer.hooks.live_edits import Edit, refusal_of
from trainer.hooks.signals import has_failed

_SWITCHES: dict[str, dict[str, Any]] = {
    "pause": {"run.paused": True},
    "continue": {"run.paused": False},
}
_STATUS = "{run.{step,epoch,total_steps,total_epochs,engine,paused,train_seconds},train.loss}"
_Answer = Callable[[dict[str, Any]], None]
_MOST_MEASURED = 2**21  # numbers, for a list of several tensors


def _matches(registry: Registry, pattern: str) -> dict[str, Any]:
    if not (found := registry.select(pattern + ".**") or registry.select(pattern)):
        raise registry.no_match(pattern)
    return found


def _is_setting(registry: Registry, path: str) -> bool:
    try:
        registry.check(values := registry.plain(path))
    except UsageError:
        return False
    is_editable = bool(values) and not refusal_of(registry, path, values.get(path))
    return is_editable and not path.startswith(("run.", "scores.", "train."))


def _browse(registry: Registry, pattern: str, most: int, bins: int) -> dict[str, Any]:
    """The first `most` matches. Those tensors that would hold the run up have only their shape."""
    found, values = _matches(registry, pattern), {}
    left = math.inf if len(found) == 1 else _MOST_MEASURED
    for path, value in list(found.items())[:most]:
        if isinstance(value, Tensor) and value.numel() > left:
            values[path] = {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        else:
            values |= registry.describe(path, bins=bins)
            left -= value.numel() if isinstance(value, Tensor) else 0
    editable = [path for path in values if not isinstance(found.get(path), Tensor) and _is_setting(registry, path)]
    return {"values": values, "count": len(found), "editable": editable}


def _save(registry: Registry, answer: _Answer, snapshot: Any) -> None:
    step = registry["run.step"]
    try:
        _write(registry, "requested", snapshot)
    except RunError as error:
        logger.error(f"{error}; the run goes on")
        return answer({"error": str(error), "failed": True, "step": step})
    path = registry["run.files"].checkpoint("requested", step)
    logger.info(f"step {step}: saved {path}, on request")
    return answer({"values": {"file": f"{path.parent.name}/{path.name}"}, "step": step})


def _write(registry: Registry, name: str, snapshot: Any) -> None:
    files = registry["run.files"]
    files.save(name, files.checkpoint(name, registry["run.step"]), snapshot.write)


class Control(Hook):
    """An edit, a save and a stop are answered only once their checkpoint is on disk."""

    state_id = "Control"
    every = "0.2 s"
    always = "idle"  # however it is scheduled, a paused run can be told to go on
    priority = -100
    reads = ("run.step",)
    writes = ("run.paused", "run.stop_reason", "run.logged", "run.edited", "run.saves")

    def setup(self, registry: Registry) -> None:
        self._stack, files = ExitStack(), registry["run.files"]
        self._requests = self._stack.enter_context(files.listening()) if files else tuple
        self._unsaved_edits: list[tuple[Edit, _Answer]] = []
        self._stop_answers: list[_Answer] = []
        self._edited: list[str] = []
        self._marked: tuple[int, list[str]] = (-1, [])  # the last step with edits, and their keys

    def invoke(self, registry: Registry) -> None:
        if registry["run.phase"] != "update":  # the last checkpoint has been saved
            return
        for request, answer in self._requests():
            try:
                self._take(registry, request, answer)
            except UsageError as error:
                if not (isinstance(request, list) and request[:1] == ["browse"]):  # a search that is half typed
                    logger.warning(f"step {registry['run.step']}: refused a command: {error}")
                answer({"error": str(error), "step": registry["run.step"]})

    def _take(self, registry: Registry, request: Any, answer: _Answer) -> None:
        match request:
            case ["save", None]:  # when the other hooks of this step have run
                registry["run.saves"].append(functools.partial(_save, registry, answer))
            case ["set", dict(values)]:
                edit = Edit(registry, values)
                if not self._unsaved_edits:
                    registry["run.saves"].insert(0, functools.partial(self._save_edits, registry))
                self._unsaved_edits.append((edit, answer))
                self._mark(registry, edit.changed)
                registry["run.edited"] = list(edit.changed)
            case ["stop", _]:
                logger.info(f"step {registry['run.step']}: stop, on request")
                registry["run.stop_reason"] = registry["run.stop_reason"] or "trainer stop"
                self._stop_answers.append(answer)
            case _:
                began = perf_counter()
                values = self._obey(registry, request)
                answer({"values": values, "seconds": perf_counter() - began, "step": registry["run.step"]})

    def _mark(self, registry: Registry, values: dict[str, Any]) -> None:
        """Logs the values in the metrics, whose line for a step lists all the keys that were edited at it."""
        step = registry["run.step"]
        earlier = self._marked[1] if self._marked[0] == step else []
        self._marked = (step, list(dict.fromkeys([*earlier, *values])))
        registry["run.logged"] = values | {"run.edited": self._marked[1]}

    def _save_edits(self, registry: Registry, snapshot: Any) -> None:
        edits, self._unsaved_edits, step = self._unsaved_edits, [], registry["run.step"]
        try:
            _write(registry, "autosave", snapshot)  # the file that the hook of that name would write, and prunes
        except RunError as error:
            snapshot.fault = snapshot.fault or "it has an edit that was taken back"
            logger.error(f"{error}; the edit is taken back, and the run goes on")
            for edit, answer in reversed(edits):
                self._mark(registry, edit.undo())
                answer({"error": f"nothing was changed, as it cannot be saved: {error}", "failed": True, "step": step})
            return
        for edit, answer in edits:
            texts = [f"{path} = {value}" for path, value in edit.changed.items()]
            rest = f" and {len(texts) - 8} more" * (len(texts) > 8)
            logger.info(f"step {step}: set {', '.join(texts[:8])}{rest}")
            self._edited += [path for path in edit.changed if path not in self._edited]
            answer({"values": edit.changed, "step": step})

    def _obey(self, registry: Registry, request: Any) -> dict[str, Any]:
        match request:
            case ["get", str(pattern)]:
                if not (found := registry.describe(pattern + ".**") or registry.describe(pattern)):
                    raise registry.no_match(pattern)
                return found
            case [str(command), _] if command in _SWITCHES:
                logger.info(f"step {registry['run.step']}: {command}, on request")
                return registry.describe(registry.update(_SWITCHES[command]))
            case ["status", _]:
                registry["run.metrics"].flush(0, may_wait=True)
                return {path.partition(".")[2]: value for path, value in registry.plain(_STATUS).items()}
            case ["browse", [str(pattern), int(most), int(bins)]] if 0 <= bins <= 1000:
                return _browse(registry, pattern, most, bins)
            case ["hooks", _]:
                return {"hooks": registry["run.hook_table"](), "train_seconds": registry["run.train_seconds"]}
            case ["diagnostics", _]:
                return {"diagnostics": registry["run.diagnostics"].compute()}
        raise UsageError(f"{request!r:.60} is not a command")

    def teardown(self, registry: Registry) -> None:
        step, failure = registry["run.step"], registry["run.failure"]
        failed = {"error": f"the run failed: {failure}", "failed": True, "step": step}
        for _, answer in self._unsaved_edits:
            answer(failed | {"error": f"the edit was not saved, because the run failed: {failure}"})
        for answer in self._stop_answers:
            answer(failed if failure else {"values": {"run.stop_reason": registry["run.stop_reason"]}, "step": step})
        if self._edited and has_failed(registry):
            logger.error(
                f"the run failed after live edits. To resume without them, add --set 'run.accept_changes="
                f"{json.dumps(self._edited)}', or give the Trainer that accept_changes"
            )
        self._unsaved_edits, self._stop_answers = [], []
        self._stack.close()
