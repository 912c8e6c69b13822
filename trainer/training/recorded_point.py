"""A point of a run that is on disk, from which a resume, a replay or a rollback goes on."""

from typing import NamedTuple

from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.distributed.workers import Workers
from trainer.storage.checkpoints import CheckpointData, newest_checkpoint
from trainer.storage.run_files import RunFiles
from trainer.storage.run_journal import Event, read_journal
from trainer.storage.step_log import StepRecords, read_steps


class RecordedPoint(NamedTuple):
    """A checkpoint, with its run's journal and the steps up to it."""

    checkpoint: CheckpointData
    events: list[Event]
    steps: StepRecords


def newest_point(files: RunFiles, workers: Workers, is_sharded: bool) -> RecordedPoint | None:
    """Returns the point to resume from on every worker, or None if the run is to start afresh."""
    folder = files.folder
    point = None
    if workers.rank == 0 and (found := newest_checkpoint(folder, defer_optimizers=is_sharded)):
        point = RecordedPoint(found, read_journal(folder), read_steps(folder, count=found.header["step"]))
    if shared := workers.broadcast(point):
        return RecordedPoint(*shared)
    if not workers.broadcast(workers.rank == 0 and files.clear_for_restart()):
        raise UsageError(f"{folder} has a model but no checkpoint to resume from; train into a new folder")
    logger.info(f"there is no checkpoint in {folder}, so the run starts afresh")
    return None
