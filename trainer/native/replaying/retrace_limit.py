"""Decides when recording is no longer worth its cost.

A resumed run must give up at the same step as an unbroken one, although it has lost its recordings and the code's own
caches. So the counts are in the checkpoint, and no decision turns on what only the first call in a process does.
"""

from dataclasses import dataclass, field

VARIANTS_KEPT = 8  # recordings for one shape of the arguments
_FREE_SHAPES = 4  # These are recorded as soon as they may be.
_CHEAP_SHAPES = 8  # Up to here, a shape must have been seen twice before.
_SIGHTINGS_TO_REPAY = 32  # Any later one must have come so often that replays would have repaid its recording.
_MOST_SHAPES = 256
_MOST_NEW_IN_A_ROW = 64
_FREE_VARIANTS = 8
_STEPS_FOR_A_VARIANT = 20  # A recording costs about as much as replays save in so many steps.
_MOST_IMPURE_IN_A_ROW = 3
_WINDOW = 16  # steps
_MOST_REPEATS_IN_A_WINDOW = 3


@dataclass
class RetraceLimit:
    obstacle: str = ""  # why it has given up
    sightings: dict[str, int] = field(default_factory=dict)  # of each shape that has not been admitted
    new_in_a_row: int = 0  # calls with a shape that had never been seen
    # For each admitted shape, the digests of the recordings that an unbroken run would still have, the latest first.
    digests: dict[str, list[str]] = field(default_factory=dict)
    variants: int = 0  # how many calls have needed another recording than those
    impure_in_a_row: dict[str, int] = field(default_factory=dict)  # calls with side effects, for each shape
    window: int = 0
    repeats: dict[str, int] = field(default_factory=dict)  # recordings of each shape in that window that gave no news
    pending_obstacle: str = ""  # why it will give up when the window ends

    def __post_init__(self) -> None:
        self._seen_here: set[tuple[str, str | None]] = set()  # this process's shapes and digests; None if impure

    def give_up(self, why: str) -> None:
        self.obstacle = self.obstacle or why

    def admits(self, shape: str, step: int, least_sightings: int = 0) -> bool:
        """Counts a call with such arguments, and returns whether it is to be native. Otherwise torch makes it."""
        if self.pending_obstacle and step // _WINDOW != self.window:
            self.give_up(self.pending_obstacle)
        if self.obstacle:
            return False
        if shape in self.digests:
            self.new_in_a_row = 0
            return True
        count = self.sightings.pop(shape, 0)
        self.new_in_a_row = 0 if count else self.new_in_a_row + 1
        admitted = len(self.digests)
        needed = least_sightings if admitted < _FREE_SHAPES else 2 if admitted < _CHEAP_SHAPES else _SIGHTINGS_TO_REPAY
        if count >= needed and admitted < _MOST_SHAPES:
            self.digests[shape] = []
            return True
        if count or len(self.sightings) < 4 * _MOST_SHAPES:
            self.sightings[shape] = count + 1
        if self.new_in_a_row >= _MOST_NEW_IN_A_ROW:
            self.give_up("every batch has another shape, or other text or numbers beside its tensors")
        return False

    def count_replay(self, shape: str, digest: str, step: int, change: str | None = None) -> bool:
        """Counts a native call, and returns whether its recording is a new one. `change` is why that was needed."""
        self.impure_in_a_row.pop(shape, None)
        kept = self.digests[shape]
        if kept and kept[0] == digest:
            return False
        self.digests[shape] = [digest, *(each for each in kept if each != digest)][:VARIANTS_KEPT]
        if digest in kept:
            return False
        self.variants += 1
        if self.variants - len(self.digests) > _FREE_VARIANTS + step // _STEPS_FOR_A_VARIANT:
            self.give_up(_keeps_changing(change))
        return True

    def count_recording(self, shape: str, digest: str, step: int, change: str | None) -> bool:
        """Does what `count_replay` does, for a call without side effects that had to be recorded first."""
        if (shape, digest) in self._seen_here and digest in self.digests[shape]:
            self._count_repeat(shape, step, _keeps_changing(change))
        self._seen_here.add((shape, digest))
        return self.count_replay(shape, digest, step, change)

    def excuse(self, shape: str, digest: str) -> None:
        """Lets a recording that a review has dropped be made again, since a resumed run's reviews come elsewhere."""
        self._seen_here.discard((shape, digest))

    def count_impure(self, shape: str, step: int, impurity: str) -> None:
        """Counts a call with side effects. The first in each process may only fill a cache, or warn once."""
        self.impure_in_a_row[shape] = self.impure_in_a_row.get(shape, 0) + 1
        if (shape, None) in self._seen_here:
            self._count_repeat(shape, step, impurity)
        self._seen_here.add((shape, None))
        # A run that is resumed between any two of three calls still sees two of them in one process.
        if self.impure_in_a_row[shape] >= _MOST_IMPURE_IN_A_ROW and shape in self.repeats:
            self.give_up(impurity)

    def _count_repeat(self, shape: str, step: int, why: str) -> None:
        """A resumed run may miss one repeat. Giving up only at the window's end keeps that from changing the step."""
        if step // _WINDOW != self.window:
            self.window = step // _WINDOW
            self.repeats = {}
        self.repeats[shape] = self.repeats.get(shape, 0) + 1
        if self.repeats[shape] >= _MOST_REPEATS_IN_A_WINDOW:
            self.pending_obstacle = self.pending_obstacle or why


def _keeps_changing(change: str | None) -> str:
    return f"{change} keeps changing" if change else "it depends on values or sizes that keep changing"
