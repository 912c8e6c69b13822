"""Answers `trainer get`, `set`, `pause`, `continue` and `stop`."""

from contextlib import ExitStack
from typing import Any

from trainer import Hook, Registry, UsageError, logger

_SWITCHES: dict[str, dict[str, Any]] = {
    "pause": {"run.paused": True},
    "continue": {"run.paused": False},
    "stop": {"run.stop_reason": "trainer stop"},
}


class Control(Hook):
    state_id = "Control"
    every = "0.2 s"
    priority = -100
    reads = ("run.step",)
    writes = ("run.paused", "run.stop_reason", "run.logged", "run.edited")

    def setup(self, registry: Registry) -> None:
        self._stack, files = ExitStack(), registry["run.files"]
        self._requests = self._stack.enter_context(files.listening()) if files else tuple

    def invoke(self, registry: Registry) -> None:
        for request, answer in self._requests():
            try:
                reply: dict[str, Any] = {"values": self._obey(registry, request)}
            except UsageError as error:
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
        raise UsageError(f"{request!r:.60} is not a command")

    def teardown(self, registry: Registry) -> None:
        self._stack.close()
