"""Decides when recording is no longer worth its cost.

It counts only what is the same in a resumed run as in an unbroken one, and a checkpoint has it. So both decide alike.
"""

from dataclasses import dataclass, field

_FREE_SHAPES = 4  # These are recorded as soon as they may be. Any later one must have been seen twice before.
_MOST_SHAPES = 256
_MOST_NEW_IN_A_ROW = 64
_FREE_VARIANTS = 8
_STEPS_FOR_A_VARIANT = 20  # A recording costs about as much as replays save in so many steps.
_MOST_STALE_IN_A_ROW = 8
_KEPT_DIGESTS = 512


@dataclass
class Patience:
    obstacle: str = ""  # why it has given up
    sightings: dict[str, int] = field(default_factory=dict)  # of each shape of the arguments, or -1 once it is admitted
    admitted: int = 0
    new_in_a_row: int = 0
    digests: list[str] = field(default_factory=list)  # of the latest distinct recordings
    variants: int = 0  # how many distinct recordings there have been
    impure: list[str] = field(default_factory=list)  # the shapes whose last call had side effects
    stale_in_a_row: int = 0  # how many calls have been recorded only to find what was known

    def give_up(self, why: str) -> None:
        self.obstacle = self.obstacle or why

    def is_admitted(self, shape: str) -> bool:
        return self.sightings.get(shape) == -1

    def admits(self, shape: str, least_sightings: int = 0) -> bool:
        """Counts a call with such arguments, and returns whether it is to be native. Otherwise torch makes it."""
        count = self.sightings.get(shape, 0)
        needed = least_sightings if self.admitted < _FREE_SHAPES else 2
        self.new_in_a_row = 0 if count else self.new_in_a_row + 1
        if count < 0:
            return True
        if count >= needed and self.admitted < _MOST_SHAPES:
            self.sightings[shape] = -1
            self.admitted += 1
            return True
        if count or len(self.sightings) < 4 * _MOST_SHAPES:
            self.sightings[shape] = count + 1
        if self.new_in_a_row >= _MOST_NEW_IN_A_ROW:
            self.give_up("every batch has another shape, or other text or numbers beside its tensors")
        return False

    def count_replay(self) -> None:
        self.stale_in_a_row = 0

    def count_impure(self, shape: str, impurity: str) -> None:
        """Counts a call with side effects. One is forgiven, since a first call often fills caches or warns once."""
        if shape in self.impure:
            self.give_up(impurity)
        self.impure = [*self.impure, shape]

    def count_pure(self, shape: str, digest: str, step: int, change: str | None) -> bool:
        """Counts a recording that can be kept, and returns whether it is a new one. `change` is why it was needed."""
        self.impure = [each for each in self.impure if each != shape]
        is_new = digest not in self.digests
        # A resumed run has no earlier recording that could be stale, so it takes a streak to go on.
        self.stale_in_a_row = self.stale_in_a_row + 1 if not is_new and (change or self.stale_in_a_row) else 0
        if is_new:
            self.digests = [*self.digests[1 - _KEPT_DIGESTS :], digest]
            self.variants += 1
        is_too_often = self.variants - self.admitted > _FREE_VARIANTS + step // _STEPS_FOR_A_VARIANT
        if is_too_often or self.stale_in_a_row >= _MOST_STALE_IN_A_ROW:
            self.give_up(f"{change} keeps changing" if change else "it depends on values or sizes that keep changing")
        return is_new
