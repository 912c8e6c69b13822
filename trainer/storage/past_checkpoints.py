"""The checkpoints in `past/`, from which earlier steps can be made again. A resume does not use them."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainer.core.errors import UsageError
from trainer.storage.headers import PAST, header_of


class PastCheckpoint(NamedTuple):
    step: int
    events: int  # how many of the journal's had happened
    seconds: float  # of training
    size: int  # in bytes
    path: Path


def described_checkpoint(path: Path) -> PastCheckpoint | None:
    """Returns what a checkpoint's header says of it, or None if it is damaged or is another program's file."""
    with suppress(UsageError, OSError, LookupError, TypeError):
        header = header_of(path) or {}
        seconds = header["values"].get("run.train_seconds", 0.0)
        return PastCheckpoint(header["step"], header.get("events", 0), seconds, path.stat().st_size, path)
    return None


def past_checkpoints(run: Path) -> list[PastCheckpoint]:
    """Returns them, the oldest first."""
    paths = (run / PAST).glob("[0-9]*.safetensors")
    return sorted(filter(None, map(described_checkpoint, paths)))


def past_path(run: Path, step: int) -> Path:
    return run / PAST / f"{step:09d}.safetensors"


def drop_later(run: Path, step: int, events: int) -> None:
    """Deletes those that are no longer of the run's past, since it goes on from an earlier point."""
    for each in past_checkpoints(run):
        if (each.step, each.events) > (step, events):
            each.path.unlink(missing_ok=True)


def room_for_past(run: Path, kept: Sequence[PastCheckpoint], share: float) -> float:
    """Returns the bytes that they may take: a share of the space that would be free without them."""
    return share * (shutil.disk_usage(run).free + sum(each.size for each in kept))


def thinned(kept: Sequence[PastCheckpoint], pinned: Collection[int], gap: float, room: float) -> list[PastCheckpoint]:
    """Returns those to keep. No stretch between two gets longer than its own age, or than `gap` of the whole run.

    If they take more than `room`, the stretches grow further, and at last the `pinned` steps go too.
    """
    kept = list(kept)
    now = kept[-1].seconds if kept else 0

    def stretch_without(place: int) -> tuple[bool, float]:
        before, after = kept[place - 1].seconds, kept[place + 1].seconds
        return kept[place].step in pinned, (after - before) / max(min(gap * now, now - after), 1e-9)

    while len(kept) > 2:
        place = min(range(1, len(kept) - 1), key=stretch_without)
        if stretch_without(place) > (False, 1) and sum(each.size for each in kept) <= room:
            break
        del kept[place]
    return kept
