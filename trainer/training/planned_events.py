"""Makes the journal's planned events happen again, each at its step."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from trainer import keys
from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.registry.tree import Registry
from trainer.scheduling.hook import Hook
from trainer.scheduling.scheduled_hook import ScheduledHook
from trainer.scheduling.state import Counters
from trainer.storage.run_journal import Event, build_after
from trainer.training.configuration import Configuration
from trainer.training.length import RunLength
from trainer.training.settings import apply_settings

REBUILD = "rebuild"  # the reason to stop where the run has to be built anew
EARLY, LATE = "planned edits", "planned events"
_PRIORITIES = {EARLY: -100, LATE: 10_000}  # A live edit comes where the hook that takes commands does.


class _Turn(Hook):
    every = ("start", "resume")
    scope = "together"
    reads = ("run.step",)
    is_passive = True

    def __init__(self, act: Callable[[], None]) -> None:
        self._act = act

    def invoke(self, registry: Registry) -> None:
        self._act()


@dataclass
class PlannedEvents:
    """Every worker has the journal, and applies each event itself."""

    registry: Registry
    counters: Counters
    configuration: Configuration
    apply_length: Callable[[RunLength], None]
    gather_weights: Callable[[], None]  # makes them whole on every worker
    is_replay: bool  # whether steps are only being made again, so that nothing is logged
    stops_to_rebuild: bool
    make_due: Callable[..., None] = lambda name, step, *causes: None  # the scheduler's

    def hooks(self) -> list[ScheduledHook]:
        """Returns the hooks that give it its turns. They are no part of the run's own."""
        self._has_begun = False
        turns = {EARLY: self._apply_edits, LATE: self._apply_others}
        return [ScheduledHook(_Turn(act).scheduled(priority=_PRIORITIES[name]), name) for name, act in turns.items()]

    def _due(self) -> list[Event]:
        due = []
        for event in self.registry[keys.JOURNAL].planned:
            if event["step"] > self.counters.step:
                break
            due.append(event)
        return due

    def _apply_edits(self) -> None:
        for event in filter(_is_early, self._due()):
            self._apply(event)

    def _apply_others(self) -> None:
        journal = self.registry[keys.JOURNAL]
        step = self.counters.step
        if not self._has_begun:  # A checkpoint does not say which timers had just run out.
            self._has_begun = True
            for event in journal.past:
                if event["kind"] == "timer" and event["due"] > step:
                    self.make_due(event["hook"], event["due"], event["cause"])
        for event in self._due():
            if event.get("rebuilt") and not self._may_pass(event):
                return
            self._apply(event)
            if event["kind"] == "timer" and event["due"] <= step:
                break  # That hook has its turn before the next event.
        if journal.planned:
            coming = max(step, journal.planned[0]["step"])
            self.make_due(LATE, coming)
            if coming > step:
                self.make_due(EARLY, coming)

    def _may_pass(self, event: Event) -> bool:
        """Returns whether to go on past a point at which the recorded run was built anew."""
        own = [each for each in self.registry[keys.JOURNAL].past if "rebuilt" in each and not each.get("planned")]
        if self.is_replay or (own and own[-1]["step"] == event["step"]):
            return True
        if self.stops_to_rebuild:
            self.registry[keys.STOP_REASON] = self.registry[keys.STOP_REASON] or REBUILD
            return False
        self._log(
            logger.warning,
            "the run that this one follows was built anew here, or had its weights changed between two calls of fit. "
            "This one goes on as it is built",
        )
        return True

    def _apply(self, event: Event) -> None:
        journal = self.registry[keys.JOURNAL]
        journal.take(event)
        match event["kind"]:
            case "timer":
                self.make_due(event["hook"], event["due"], event["cause"])
            case "edit":
                self._edit(event)
            case "resume":
                apply_settings(self.registry, event["values"])
                self.configuration.settings |= event.get("configured", {})
                self._log_values(event["values"])
                if self.is_replay and "threads" in event:
                    torch.set_num_threads(event["threads"])
            case "rollback":
                self.counters.drops += event.get("drops", 0)
                for path, rate in self.registry.select("optimizers.*.lr").items() if "rate_factor" in event else ():
                    self.registry[path] = rate * event["rate_factor"]
        if "length" in event or event.get("drops"):
            self.apply_length(RunLength.from_list(build_after(journal.past)["length"]))

    def _edit(self, event: Event) -> None:
        self.gather_weights()
        paths: list[str] = []
        for pattern, value in event["values"].items():
            try:
                paths += self.registry.update({pattern: value}, keep_types=True)
            except UsageError as error:
                self._log(logger.warning, f"an edit of the run that this one follows is left out: {error}")
        if paths:
            self.registry[keys.LOGGED] = self.registry.describe(paths) | {"run.edited": paths}
            self._log_values(self.registry.describe(paths))

    def _log_values(self, values: dict[str, object]) -> None:
        if values:
            texts = ", ".join(f"{path} = {value}" for path, value in list(values.items())[:8])
            self._log(logger.info, f"set {texts}, as the run that this one follows did")

    def _log(self, write: Callable[[str], None], text: str) -> None:
        if not self.is_replay and self.registry[keys.WORKERS].rank == 0:
            write(f"step {self.counters.step}: {text}")


def _is_early(event: Event) -> bool:
    return event["kind"] == "edit" and not event.get("late")
