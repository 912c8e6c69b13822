"""A sweep's trials, in an Optuna journal that several processes share and that any kill leaves usable."""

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


class _Turns:
    """Optuna's own lock is a file that outlives a killed process, and its reader fails on a line that a kill tore."""

    def __init__(self, journal: Path) -> None:
        self._journal, self._lock, self._depth = journal, Lock(journal.with_name(".journal.lock")), 0

    def acquire(self) -> bool:
        if not self._depth:
            self._lock.acquire()
            with self._journal.open("a+b") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
                if file.read() not in (b"", b"\n"):
                    file.seek(0)
                    file.truncate(file.read().rfind(b"\n") + 1)
        self._depth += 1
        return True

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._lock.release()


def _drop_damaged_end(journal: Path) -> None:
    """Without its last line, a journal is as a kill would have left it. Optuna fails on it only after the next line."""
    text = journal.read_bytes()
    start = text.rfind(b"\n", 0, -1) + 1
    try:
        json.loads(text[start:] or b"{}")
    except ValueError:
        logger.warning(f"the last line of {journal} is damaged, so the sweep goes on from the line before it")
        os.truncate(journal, start)


class Journal:
    def __init__(self, folder: Path, mode: str | None = None) -> None:
        """Without `mode`, it must exist."""
        self._folder = folder
        self._turns, self._worst = _Turns(folder / JOURNAL), math.inf if mode == "min" else -math.inf
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            with self.alone():
                _drop_damaged_end(folder / JOURNAL)
                storage = JournalStorage(JournalFileBackend(str(folder / JOURNAL), self._turns))  # type: ignore[arg-type]
                if not storage.get_all_studies():
                    direction: Any = "minimize" if mode == "min" else "maximize"
                    optuna.create_study(storage=storage, study_name=STUDY, direction=direction)
                self._storage, self._id = storage, storage.get_study_id_from_name(STUDY)
                self.trials()
        except (ValueError, LookupError, TypeError, AssertionError) as error:
            raise RunError(f"{folder / JOURNAL} is damaged ({error}); restore it, or start a new sweep") from None
        finally:
            optuna.logging.set_verbosity(verbosity)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """No other process writes meanwhile."""
        self._turns.acquire()
        try:
            yield
        except OSError as error:
            reason = f"cannot write in {self._folder}: {error.strerror or error}"
            raise SaveError(f"{reason}; mend that, and go on with --resume") from error
        finally:
            self._turns.release()

    def study(self) -> optuna.Study:
        """A new one, since a sampler sees the trials as they were when its study was first read."""
        return optuna.load_study(study_name=STUDY, storage=self._storage)

    def trials(self) -> list[Trial]:
        return [Trial.of(frozen) for frozen in self._storage.get_all_trials(self._id, deepcopy=False)]

    def start(self, name: str, settings: Mapping[str, Any], space: Mapping[str, Dimension], **lineage: Any) -> None:
        """One line, so a trial has all its settings or does not exist."""
        trial = optuna.create_trial(
            state=TrialState.RUNNING,
            params={key: each.stored(settings[key]) for key, each in space.items()},
            distributions={key: each.distribution for key, each in space.items()},
            user_attrs={"start": {"name": name, "settings": settings, "lineage": lineage}},
        )
        self._storage.create_new_trial(self._id, trial)

    def end(self, trial: Trial, state: str, score: float | None, reason: str, halves: list[float] | None) -> None:
        """A failed trial has the worst value there is: a sampler takes no notice of Optuna's own failures."""
        key = self._storage.get_trial_id_from_study_id_trial_number(self._id, trial.number)
        ending = {"state": state, "score": score, "reason": reason, "halves": halves}
        self._storage.set_trial_user_attr(key, "end", ending)
        if state == "pruned":
            self._storage.set_trial_state_values(key, TrialState.PRUNED)
        else:
            self._storage.set_trial_state_values(key, TrialState.COMPLETE, [self._worst if score is None else score])
