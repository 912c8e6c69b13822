"""Stores a sweep's trials in an Optuna journal, which several processes share and which survives any kill."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from trainer.core.errors import RunError, SaveError
from trainer.core.log import logger
from trainer.experiments.space import Dimension
from trainer.storage.locks import Lock
from trainer.storage.trials import JOURNAL, STUDY, Trial


class _JournalLock:
    """A re-entrant lock for the journal, which also repairs a half-written last line when it is acquired.

    Optuna's own lock is a file that outlives a killed process, and its reader fails on such a line.
    """

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._lock = Lock(journal.with_name(".journal.lock"))
        self._depth = 0

    def acquire(self) -> bool:
        if not self._depth:
            self._lock.acquire()
            _drop_unfinished_line(self._journal)
        self._depth += 1
        return True

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._lock.release()


def _drop_unfinished_line(journal: Path) -> None:
    """Removes a last line that has no line break, which a killed process leaves."""
    with journal.open("a+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 1))
        if file.read() not in (b"", b"\n"):
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)


def _drop_damaged_end(journal: Path) -> None:
    """Removes a last line that is not JSON, on which Optuna would fail only after the next line is written."""
    text = journal.read_bytes()
    start = text.rfind(b"\n", 0, -1) + 1
    try:
        json.loads(text[start:] or b"{}")
    except ValueError:
        logger.warning(f"the last line of {journal} is damaged, so the sweep goes on from the line before it")
        os.truncate(journal, start)


class Journal:
    """The trials of the sweep in one folder."""

    def __init__(self, folder: Path, mode: str | None = None) -> None:
        """Opens the journal, or creates it. `mode` may be left out only if it exists."""
        self._folder = folder
        self._lock = _JournalLock(folder / JOURNAL)
        self._worst = math.inf if mode == "min" else -math.inf
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            with self.locked():
                _drop_damaged_end(folder / JOURNAL)
                storage = JournalStorage(JournalFileBackend(str(folder / JOURNAL), self._lock))  # type: ignore[arg-type]
                if not storage.get_all_studies():
                    direction: Any = "minimize" if mode == "min" else "maximize"
                    optuna.create_study(storage=storage, study_name=STUDY, direction=direction)
                self._storage = storage
                self._study_id = storage.get_study_id_from_name(STUDY)
                self.trials()  # Reading every trial shows any damage at once.
        except (ValueError, LookupError, TypeError, AssertionError) as error:
            raise RunError(f"{folder / JOURNAL} is damaged ({error}); restore it, or start a new sweep") from None
        finally:
            optuna.logging.set_verbosity(verbosity)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Holds the journal's lock, so that no other process writes inside the block."""
        self._lock.acquire()
        try:
            yield
        except OSError as error:
            reason = f"cannot write in {self._folder}: {error.strerror or error}"
            raise SaveError(f"{reason}; mend that, and go on with --resume") from error
        finally:
            self._lock.release()

    def study(self) -> optuna.Study:
        """Loads the study afresh, since a sampler sees the trials as they were when its study was first read."""
        return optuna.load_study(study_name=STUDY, storage=self._storage)

    def trials(self) -> list[Trial]:
        return [Trial.of(frozen) for frozen in self._storage.get_all_trials(self._study_id, deepcopy=False)]

    def start(self, name: str, settings: Mapping[str, Any], space: Mapping[str, Dimension], **lineage: Any) -> None:
        """Adds a running trial in a single line, so that after a kill it has all its settings or does not exist."""
        trial = optuna.create_trial(
            state=TrialState.RUNNING,
            params={key: each.to_optuna(settings[key]) for key, each in space.items()},
            distributions={key: each.distribution for key, each in space.items()},
            user_attrs={"start": {"name": name, "settings": settings, "lineage": lineage}},
        )
        self._storage.create_new_trial(self._study_id, trial)

    def end(self, trial: Trial, state: str, score: float | None, reason: str, halves: list[float] | None) -> None:
        """Records how a trial ended. `halves` is its goal on each half of the validation rows."""
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(self._study_id, trial.number)
        ending = {"state": state, "score": score, "reason": reason, "halves": halves}
        self._storage.set_trial_user_attr(trial_id, "end", ending)
        # Samplers ignore Optuna's failed trials, so a failure is stored as complete, with the worst possible value.
        if state == "pruned":
            self._storage.set_trial_state_values(trial_id, TrialState.PRUNED)
        else:
            self._storage.set_trial_state_values(
                trial_id, TrialState.COMPLETE, [self._worst if score is None else score]
            )
