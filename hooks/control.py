"""Answers `trainer get`, `set`, `pause`, `continue` and `stop`."""

from typing import Any

from loguru import logger

from trainer.arguments import conformed
from trainer.errors import UsageError
from trainer.names import listed
from trainer.registry.nodes import is_plain
from trainer.registry.plain import described
from trainer.registry.tree import OPEN, Registry
from trainer.registry.undo import undoing
from trainer.registry.views import kind_like
from trainer.scheduling.hook import Hook
from trainer.storage import channel

_SWITCHES: dict[str, dict[str, Any]] = {
    "pause": {"run.paused": True},
    "continue": {"run.paused": False},
    "stop": {"run.stop_reason": "trainer stop"},
}


class Control(Hook):
    every = "0.2 s"
    priority = -100
    reads = ("run.step",)
    writes = ("run.paused", "run.stop_reason", "run.logged", "run.edited")

    def setup(self, registry: Registry) -> None:
        self._folder = registry["run.folder"]
        if self._folder:
            channel.open_channel(self._folder)

    def invoke(self, registry: Registry) -> None:
        for request, answer in channel.requests(self._folder):
            try:
                reply = {"values": self._obey(registry, request)}
            except UsageError as error:
                logger.warning(f"step {registry['run.step']}: refused a command: {error}")
                reply = {"error": str(error)}  # type: ignore[dict-item]
            answer(reply | {"step": registry["run.step"]})

    def _obey(self, registry: Registry, request: Any) -> dict[str, Any]:
        command, argument = conformed("the request", request, tuple[str, str | dict[str, Any] | None])
        if command == "get" and isinstance(argument, str):
            if not (found := registry.select(argument + ".**") or registry.select(argument)):
                raise registry.no_match(argument)
            return {path: described(value) for path, value in found.items()}
        if command in _SWITCHES:
            logger.info(f"step {registry['run.step']}: {command}, on request")
            return self._set(registry, _SWITCHES[command])
        if command != "set" or not isinstance(argument, dict):
            raise UsageError(f"{command!r} is not a command")
        changed = self._set(registry, argument)
        logger.info(f"step {registry['run.step']}: set {listed(f'{k} = {v}' for k, v in changed.items())}")
        registry["run.edited"] = list(changed)
        registry["run.logged"] = changed | {"run.edited": list(changed)}
        return changed

    def _set(self, registry: Registry, values: dict[str, Any]) -> dict[str, Any]:
        paths = []
        with undoing(registry, [path for pattern in values for path in registry.select(pattern)]):
            for pattern, value in values.items():
                for path, old in registry.select(pattern).items():
                    if path.startswith(OPEN):  # untyped, so held to what they are now
                        if not is_plain(old):
                            raise UsageError(f"{path} is a {type(old).__name__}, which a command cannot replace")
                        conformed(path, value, kind_like(old) or Any)
                paths += registry.assign(pattern, value)
        return {path: described(registry[path]) for path in paths}

    def teardown(self, registry: Registry) -> None:
        if self._folder:
            channel.close_channel(self._folder)
