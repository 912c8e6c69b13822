"""Hooks with several workers: the first one decides, and tells the others at meetings.

Workers meet at epoch ends, at events, when a global hook is due, and every few tenths of a second.
Each meeting fixes the step of the next, so clocks and commands cannot make the workers disagree.
"""

from time import monotonic
from typing import Any

import torch
from torch import Tensor, nn

from trainer.distributed.workers import Workers
from trainer.registry.patterns import overlap
from trainer.scheduling.background import Background
from trainer.scheduling.ordering import names_weights
from trainer.scheduling.scheduler import Scheduler
from trainer.scheduling.slot import NEVER, Slot

_MEETING_SECONDS = 0.4
_NOT_SENT = ("run.logged", "run.edited", "run.stop_reason", "run.paused")


class SharedScheduler(Scheduler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._workers: Workers = self.registry["run.workers"]
        self._leads = self._workers.rank == 0
        self._network: nn.Module = self.registry["network.self"]
        self._meeting = self.run.step  # the step of the next one
        self._pace = (monotonic(), self.run.step, 1)  # when and where the last was, and the stride
        self._in_meeting = self._is_previewing = self._is_stopping = self._is_paused = False
        self._outbox: list[str] = []
        self._waiting: dict[Slot, list[str]] = {}  # for the next round

    @property
    def is_stopping(self) -> bool:
        return self._is_stopping

    @property
    def is_paused(self) -> bool:
        return self._is_paused

    def check(self) -> None:
        if self._leads:
            super().check()
        else:  # global hooks are not set up here, so what they provide is unknown
            self.order = sorted(self.slots, key=lambda slot: slot.priority)

    def begin(self, event: str) -> None:
        self._outbox += [path for path in self._written if path.startswith("shared.") and self._is_global(path)]
        self._meeting = self.run.step
        super().begin(event)

    def _is_global(self, path: str) -> bool:
        """Whether a key written during setup is one that the other workers lack."""
        own = [slot for slot in self.slots if slot.scope != "global"]
        return not any(overlap(path, pattern) for slot in own for pattern in slot.writes)

    def _runs_here(self, slot: Slot) -> bool:
        return self._leads or slot.scope != "global"

    def _soonest(self, slot: Slot) -> int:
        return max(self.run.step + 1, 0 if slot.scope == "worker" else self._meeting)

    def _mark(self, slot: Slot, step: float, *causes: str) -> None:
        can_meet = self._in_meeting or self._meeting <= self.run.step or self.run.phase == "stop"
        if slot.scope == "worker" or (self._leads and can_meet):
            super()._mark(slot, step, *causes)
        elif self._leads:
            is_now = step <= self.run.step and "write" not in causes  # an epoch's end or an event
            super()._mark(slot, step if is_now else max(step, self._meeting), *causes)

    def _dispatch(self, is_certain: bool) -> None:
        run = self.run
        if is_certain or run.step >= self._meeting:
            if self._workers.add_up(torch.tensor(int(run.stop_reason is not None))):
                run.stop_reason = next(filter(None, self._workers.gather(run.stop_reason)))
            self._in_meeting = True
            self._lead() if self._leads else self._follow()
            self._in_meeting = False
        super()._dispatch(False)
        self.next_step = min(self.next_step, self._meeting)

    # The first worker's side.

    def _lead(self) -> None:
        rounds, run = self._workers.rounds, self.run
        super()._dispatch(True)
        if self._waiting and rounds and rounds.is_merged():
            waiting, self._waiting = self._waiting, {}
            for slot, causes in waiting.items():
                self._invoke(slot, causes)
            super()._dispatch(True)
        began, step, stride = self._pace
        if run.step > step:
            fitting = (run.step - step) * _MEETING_SECONDS / (monotonic() - began)
            self._pace = (monotonic(), run.step, stride := max(1, min(8 * stride, int(fitting))))
        due = [slot.due_at for slot in self.order if slot.scope != "worker"]
        meeting = min(run.step + stride, *due, rounds.next_step() if rounds and self._waiting else NEVER)
        self._order("end", (max(run.step + 1, int(meeting)), run.stop_reason, run.paused))

    def _turn(self, slot: Slot) -> None:
        if self._in_meeting and self._leads and slot.scope == "worker":
            self._order("turn", slot.name)
        else:
            super()._turn(slot)

    def _invoke(self, slot: Slot, causes: list[str]) -> None:
        if slot.scope == "worker":
            return super()._invoke(slot, causes)
        rounds, writes_weights = self._workers.rounds, names_weights(self.registry, slot.writes)
        if writes_weights and rounds and not rounds.is_merged():
            self._waiting[slot] = causes
            return None
        sees_weights = not slot.declared_reads or names_weights(self.registry, slot.declared_reads)
        may_differ = rounds is not None or next(self._network.buffers(), None) is not None
        if sees_weights and may_differ and not self._is_previewing:
            self._order("preview")
        versions = self._versions()
        if slot.scope == "together" and not slot.job:
            self._order("invoke", (slot.name, causes))
        else:
            unsubscribe = self.registry.subscribe(self._outbox.append)
            try:
                super()._invoke(slot, causes)
            finally:
                unsubscribe()
        if writes_weights or self._versions() != versions:
            self._order("weights")
        return None

    def _deliver(self, job: Background) -> None:
        job.wait()
        self._outbox += [*job.running.values, *job.running.removed] if job.running else []
        super()._deliver(job)

    def _versions(self) -> int:
        return sum(parameter._version for parameter in self._network.parameters())

    def _serve(self) -> None:
        if not self._leads:
            self.run.saves.clear()
        elif self._in_meeting:
            self._order("save")

    def _order(self, action: str, argument: Any = None) -> None:
        """Sends what global hooks have written since the last order, and what to do now."""
        registry, paths, self._outbox = self.registry, dict.fromkeys(self._outbox), []
        weights = [p for p in paths if p.startswith("layers.") and isinstance(registry.get(p), Tensor)]
        sent = [path for path in paths if path not in _NOT_SENT and path not in weights]
        values = {path: registry[path] for path in sent if path in registry}
        rates = [group.get("lr") for group in registry["optimizer.self"].param_groups]
        self._workers.broadcast((action, argument, values, [p for p in sent if p not in values], rates))
        self._act(action, argument)

    # The others' side, and what all do.

    def _follow(self) -> None:
        action = None
        while action != "end":
            action, argument, values, removed, rates = self._workers.broadcast(None)
            for path in [path for path in removed if path in self.registry]:
                del self.registry[path]
            for path, value in values.items():
                self.registry[path] = value
            for group, rate in zip(self.registry["optimizer.self"].param_groups, rates, strict=True):
                group["lr"] = rate
            self.has_run = self.has_run or bool(values)
            self._notice(None)
            self._act(action, argument)

    def _act(self, action: str, argument: Any) -> None:
        rounds, slots = self._workers.rounds, {slot.name: slot for slot in self.slots}
        if action in ("turn", "save", "end") and self._is_previewing:
            self._is_previewing = False
            if rounds:
                rounds.go_on(keep=False)
        if action == "preview":
            self._is_previewing = True
            rounds.preview() if rounds else self._workers.copy_from_first(self._network.buffers())
        elif action == "weights":
            self._workers.copy_from_first([*self._network.parameters(), *self._network.buffers()])
            if rounds:
                rounds.go_on(keep=True)
        elif action == "turn" and slots[argument].due_at <= self.run.step:
            super()._turn(slots[argument])
        elif action == "invoke":
            super()._invoke(slots[argument[0]], argument[1])
        elif action == "save":
            super()._serve()
        elif action == "end":
            self._meeting, reason, self._is_paused = argument
            self.run.stop_reason, self.run.paused = reason or self.run.stop_reason, self._is_paused
            self._is_stopping = reason is not None
