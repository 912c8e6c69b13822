"""The trials in a sweep's journal, read without torch."""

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
    """For a population, one round of one member."""

    number: int  # Optuna's, from 0
    name: str  # of its folder
    settings: dict[str, Any]
    state: str  # running, complete, pruned or failed
    score: float | None
    reason: str  # why it ended
    lineage: dict[str, Any]  # in a population
    halves: list[float] | None = None  # the goal on each half of the validation rows

    @classmethod
    def of(cls, frozen: FrozenTrial) -> "Trial":
        start, going = frozen.user_attrs["start"], {"state": "running", "score": None, "reason": ""}
        end: Any = frozen.user_attrs["end"] if frozen.state.is_finished() else going
        return cls(frozen.number, start["name"], start["settings"], lineage=start["lineage"], **end)


def ranked(trials: list[Trial], mode: str | None) -> list[Trial]:
    """The complete ones, best first."""
    sign = 1 if mode == "min" else -1
    return sorted((each for each in trials if each.state == "complete"), key=lambda each: sign * (each.score or 0))


class TrialReader(BaseJournalBackend):
    """For an onlooker. It takes no lock and writes nothing, so whatever becomes of it, the sweep goes on."""

    def __init__(self, journal: Path) -> None:
        self._journal, self._ends, self._lock = journal, [0], threading.Lock()  # of the lines read so far
        self._storage: JournalStorage | None = None

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:
        del self._ends[log_number_from + 1 :]
        with self._journal.open("rb") as file:
            file.seek(self._ends[-1])
            for line in (line for line in file if line.endswith(b"\n")):
                self._ends.append(self._ends[-1] + len(line))
                yield json.loads(line)

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        raise PermissionError("this journal is open for reading")

    def trials(self) -> list[Trial]:
        try:
            with self._lock:
                storage = self._storage = self._storage or JournalStorage(self)
                if not storage.get_all_studies():
                    return []
                return list(map(Trial.of, storage.get_all_trials(storage.get_study_id_from_name(STUDY), False)))
        except (ValueError, LookupError, TypeError, AssertionError) as error:
            raise RunError(f"{self._journal} is damaged ({error}); restore it") from None
