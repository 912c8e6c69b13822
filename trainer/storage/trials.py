"""Reads the trials in a sweep's journal, without torch."""

import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import FrozenTrial

from trainer.core.errors import RunError

JOURNAL = "journal.log"
STUDY = "sweep"


@dataclass(frozen=True)
class Trial:
    """One trial of a sweep. In a population, it is one round of one member."""

    number: int  # Optuna's, from 0
    name: str  # the name of its folder
    settings: dict[str, Any]
    state: str  # running, complete, pruned or failed
    score: float | None
    reason: str  # why it ended
    lineage: dict[str, Any]  # where it comes from, in a population
    halves: list[float] | None = None  # the goal on each half of the validation rows

    @classmethod
    def of(cls, frozen: FrozenTrial) -> "Trial":
        start = frozen.user_attrs["start"]
        running = {"state": "running", "score": None, "reason": ""}
        end: Any = frozen.user_attrs["end"] if frozen.state.is_finished() else running
        return cls(frozen.number, start["name"], start["settings"], lineage=start["lineage"], **end)


def ranked(trials: list[Trial], mode: str | None) -> list[Trial]:
    """Returns the complete trials, best first."""
    sign = 1 if mode == "min" else -1
    complete = [each for each in trials if each.state == "complete"]
    return sorted(complete, key=lambda each: sign * (each.score or 0))


class TrialReader(BaseJournalBackend):
    """Reads a journal without locking or writing it, so that a viewer can never hold up the sweep."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._ends = [0]  # the offset at which each line that has been read ends
        self._last_line = b""  # It names the process that wrote it, so another sweep's journal does not have it.
        self._lock = threading.Lock()
        self._storage: JournalStorage | None = None

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:
        del self._ends[log_number_from + 1 :]
        with self._journal.open("rb") as file:
            file.seek(self._ends[-1])
            for line in file:
                if not line.endswith(b"\n"):  # The sweep is still writing it.
                    continue
                self._ends.append(self._ends[-1] + len(line))
                self._last_line = line
                yield json.loads(line)

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        raise PermissionError("this journal is open for reading")

    def _is_replaced(self) -> bool:
        with self._journal.open("rb") as file:
            file.seek(max(0, self._ends[-1] - len(self._last_line)))
            return file.read(len(self._last_line)) != self._last_line

    def trials(self) -> list[Trial]:
        try:
            with self._lock:
                if self._is_replaced():
                    self._ends = [0]
                    self._storage = None
                storage = self._storage = self._storage or JournalStorage(self)
                if not storage.get_all_studies():
                    return []
                study = storage.get_study_id_from_name(STUDY)
                return [Trial.of(each) for each in storage.get_all_trials(study, deepcopy=False)]
        except (ValueError, LookupError, TypeError, AssertionError) as error:
            raise RunError(f"{self._journal} is damaged ({error}); restore it") from None
