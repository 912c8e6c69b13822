"""Answers the commands that talk to a live run, and the page of `trainer watch`."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

from torch import Tensor

from trainer import Hook, Registry, RunError, UsageError, logger

_SWITCHES: dict[str, dict[str, Any]] = {
    "pause": {"run.paused": True},
    "continue": {"run.paused": False},
    "stop": {"run.stop_reason": "trainer stop"},
}
_STATUS = "{run.{step,epoch,total_steps,total_epochs,engine,paused,train_seconds},train.loss}"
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
    return bool(values) and not path.startswith(("run.", "scores.", "train."))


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


def _save(registry: Registry, answer: Callable[[dict[str, Any]], None], snapshot: Any) -> None:
    step = registry["run.step"]
    try:
        snapshot.write(path := registry["run.files"].checkpoint("requested", step))
    except RunError as error:
        logger.error(f"{error}; the run goes on")
        return answer({"error": str(error), "step": step})
    logger.info(f"step {step}: saved {path}, on request")
    return answer({"values": {"file": f"{path.parent.name}/{path.name}"}, "step": step})


class Control(Hook):
    state_id = "Control"
    every = "0.2 s"
    priority = -100
    reads = ("run.step",)
    writes = ("run.paused", "run.stop_reason", "run.logged", "run.edited", "run.saves")

    def setup(self, registry: Registry) -> None:
        self._stack, files = ExitStack(), registry["run.files"]
        self._requests = self._stack.enter_context(files.listening()) if files else tuple

    def invoke(self, registry: Registry) -> None:
        for request, answer in self._requests():
            if request == ["save", None]:  # when the other hooks of this step have run
                registry["run.saves"].append(functools.partial(_save, registry, answer))
                continue
            try:
                began = perf_counter()
                reply: dict[str, Any] = {"values": self._obey(registry, request), "seconds": perf_counter() - began}
            except UsageError as error:
                if not (isinstance(request, list) and request[:1] == ["browse"]):  # a search that is half typed
                    logger.warning(f"step {registry['run.step']}: refused a command: {error}")
                reply = {"error": str(error)}
            answer(reply | {"step": registry["run.step"]})

    def _obey(self, registry: Registry, request: Any) -> dict[str, Any]:
        match request:
            case ["get", str(pattern)]:
                if not (found := registry.describe(pattern + ".**") or registry.describe(pattern)):
                    raise registry.no_match(pattern)
                return found
            case ["set", dict(values)]:
                changed = registry.describe(registry.update(values, keep_types=True))
                edits = [f"{path} = {value}" for path, value in changed.items()]
                rest = f" and {len(edits) - 8} more" * (len(edits) > 8)
                logger.info(f"step {registry['run.step']}: set {', '.join(edits[:8])}{rest}")
                registry["run.edited"] = list(changed)
                registry["run.logged"] = changed | {"run.edited": list(changed)}
                return changed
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
        self._stack.close()
