"""How far a run has come, and what it is doing now: most of the values behind `run.*`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainer.registry.nodes import Entry

INTERRUPTED = "interrupted"  # With this as `run.failure`, the user wants out and nothing more is written.
INSIDE_STEP = ("batch", "loss", "gradients")  # the phases of a step, in order


@dataclass
class Counters:
    """The steps, epochs and samples that a run has finished, and how many it is to make."""

    step: int = 0
    epoch: int = 0
    samples: int = 0
    own_samples: int = 0  # this worker's part of `samples`
    epoch_steps: int = 0  # made in this epoch
    epoch_samples: int = 0
    mid_epoch: bool = False
    has_announced_epoch: bool = False  # whether the hooks of "epoch start" have run for this epoch
    train_seconds: float = 0.0
    total_steps: int | None = None
    total_epochs: int | None = None
    steps_per_epoch: int | None = None  # None for a stream that has no length
    has_learnt: bool = False  # whether any update has been applied
    drops: int = 0  # how many of the coming steps' batches a rollback has asked to leave out
    # If a resume has changed the steps in an epoch, `step + step_shift` is the step that the run would be at, had all
    # its epochs been of the new length.
    step_shift: int = 0

    @property
    def epochs(self) -> float:
        """The finished epochs, plus a half for one that is under way."""
        return self.epoch + 0.5 * self.mid_epoch

    def begin_epoch(self) -> None:
        if not self.mid_epoch:
            self.epoch_steps = self.epoch_samples = 0

    def count(self, steps: int, samples: int, own_samples: int) -> None:
        self.step += steps
        self.epoch_steps += steps
        self.samples += samples
        self.epoch_samples += samples
        self.own_samples += own_samples
        self.mid_epoch = True

    def drop(self, samples: int) -> None:
        """Moves on in the epoch by samples that make no step."""
        self.drops -= 1
        self.epoch_samples += samples
        self.mid_epoch = True

    def end_epoch(self) -> None:
        self.epoch += 1
        self.has_announced_epoch = False
        self.mid_epoch = False

    def entries(self) -> dict[str, Entry]:
        clocks = {"step": "step", "epoch": "epoch", "samples": "step", "own_samples": "step", "train_seconds": "step"}
        names = (*clocks, "total_steps", "total_epochs", "steps_per_epoch")
        return {name: Entry.attribute(self, name, clock=clocks.get(name)) for name in names}

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "epoch": self.epoch,
            "samples": self.samples,
            "own_samples": self.own_samples,
            "epoch_steps": self.epoch_steps,
            "epoch_samples": self.epoch_samples,
            "mid_epoch": self.mid_epoch,
            "has_announced_epoch": self.has_announced_epoch,
            "train_seconds": self.train_seconds,
            "has_learnt": self.has_learnt,
            "drops": self.drops,
            "steps_per_epoch": self.steps_per_epoch,
            "step_shift": self.step_shift,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.epoch = state["epoch"]
        self.samples = state["samples"]
        self.own_samples = state["own_samples"]
        self.epoch_steps = state["epoch_steps"]
        self.epoch_samples = state["epoch_samples"]
        self.mid_epoch = state["mid_epoch"]
        self.has_announced_epoch = state.get("has_announced_epoch", False)
        self.train_seconds = state["train_seconds"]
        self.has_learnt = state.get("has_learnt", self.step > 0)  # formats 1 and 2 do not say
        self.drops = state.get("drops", 0)
        self.steps_per_epoch = state.get("steps_per_epoch", self.steps_per_epoch)
        self.step_shift = state.get("step_shift", 0)


@dataclass
class Status:
    """What a run is doing, and what its hooks have asked of it."""

    has_started: bool = False
    phase: str = "update"
    paused: bool = False
    stop_reason: str | None = None
    failure: str | None = None
    saves: list[Callable[[Any], None]] = field(default_factory=list)
    # These two describe the hook that is running.
    due: tuple[str, ...] = ()
    condition_keys: tuple[str, ...] = ()

    def entries(self) -> dict[str, Entry]:
        kinds = {"paused": bool, "stop_reason": str | None}
        names = ("phase", "failure", "saves", *kinds, "due", "condition_keys")
        return {name: Entry.attribute(self, name, kinds.get(name)) for name in names}
