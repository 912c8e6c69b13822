"""How far a run has come: the values behind `run.*` and `train.*`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainer.errors import UnknownKeyError
from trainer.registry.nodes import Entry

if TYPE_CHECKING:
    from trainer.scheduling.scheduler import Scheduler

INTERRUPTED = "interrupted"  # as `run.failure`: the user wants out, so nothing more is written
_SAVED = ("step", "epoch", "samples", "own_samples", "position", "offset", "mid_epoch", "train_seconds", "fell_back")


class RunState:
    def __init__(self) -> None:
        self.step = self.epoch = self.samples = 0
        self.own_samples = 0  # this worker's part of `samples`
        self.position = self.offset = 0  # steps made and samples used in this epoch
        self.mid_epoch = self.has_started = False
        self.total_steps: int | None = None
        self.total_epochs: int | None = None
        self.train_seconds = 0.0
        self.folder: Path | None = None
        self.engine = "torch"
        self.fell_back: str | None = None  # why a hook's change ended the native engine's part
        self.phase = "update"
        self.paused = False
        self.stop_reason: str | None = None
        self.failure: str | None = None
        self.exported: str | None = None
        self.logged: dict[str, Any] = {}
        self.edited: list[str] = []
        self.saves: list[Callable[[Any], None]] = []
        self.hooks: Scheduler | None = None
        self.losses: NDArray[np.float32] = np.zeros(0, np.float32)  # [step of this epoch]
        self.sizes: NDArray[np.int64] = np.zeros(0, np.int64)  # this worker's samples in each

    @property
    def epochs(self) -> float:
        """Finished epochs, and a half for one that is under way."""
        return self.epoch + 0.5 * self.mid_epoch

    def begin_epoch(self) -> None:
        if not self.mid_epoch:
            self.position = self.offset = 0

    def reserve(self, steps: int) -> None:
        """Makes room for `steps` more, in new arrays: a `train.losses` handed out stays whole."""
        self.losses, self.sizes = (  # type: ignore[assignment]
            np.concatenate([values[: self.position], np.zeros(steps, values.dtype)])
            for values in (self.losses, self.sizes)
        )

    def count(self, steps: int, samples: int, own_samples: int) -> None:
        self.step += steps
        self.position += steps
        self.samples += samples
        self.offset += samples
        self.own_samples += own_samples
        self.mid_epoch = True

    def end_epoch(self) -> None:
        self.epoch += 1
        self.mid_epoch = False

    def _last_loss(self) -> float:
        self._need_a_step("train.loss")
        return float(self.losses[self.position - 1])

    def _epoch_loss(self) -> float:
        self._need_a_step("train.epoch_loss")
        losses, sizes = self.losses[: self.position], self.sizes[: self.position]
        return float((losses.astype(np.float64) * sizes).sum() / max(1, sizes.sum()))

    def _need_a_step(self, key: str) -> None:
        if self.position == 0:
            raise UnknownKeyError(f"{key} has no value until a step of this epoch is made")

    def entries(self) -> dict[str, dict[str, Any]]:
        def mine(name: str, kind: Any = None, clock: str | None = None) -> Entry:
            return Entry.attribute(self, name, kind, clock)

        def scheduling(method: str, otherwise: Any) -> Entry:
            return Entry(lambda: getattr(self.hooks, method)() if self.hooks else otherwise)

        run = {
            "step": mine("step", clock="step"),
            "epoch": mine("epoch", clock="epoch"),
            "samples": mine("samples", clock="step"),
            "own_samples": mine("own_samples", clock="step"),
            "train_seconds": mine("train_seconds", clock="step"),
            **{name: mine(name) for name in ("total_steps", "total_epochs", "folder", "engine")},
            **{name: mine(name) for name in ("phase", "failure", "saves")},
            "paused": mine("paused", bool),
            "stop_reason": mine("stop_reason", str | None),
            "exported": mine("exported", str | None),
            "edited": mine("edited", list[str]),
            "logged": mine("logged", dict[str, Any]),
            "due": scheduling("due", ()),
            "late": scheduling("late", {}),
            "awaited_step": scheduling("awaited_step", None),
        }
        train = {
            "loss": Entry(self._last_loss, clock="step"),
            "losses": Entry(lambda: torch.from_numpy(self.losses[: self.position]), clock="step"),
            "epoch_loss": Entry(self._epoch_loss, clock="epoch"),
        }
        return {"run": run, "train": train}

    def state_dict(self) -> dict[str, Any]:
        arrays = {"losses": self.losses[: self.position], "sizes": self.sizes[: self.position]}
        return {name: getattr(self, name) for name in _SAVED} | arrays

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in (*_SAVED, "losses", "sizes"):
            setattr(self, name, state[name])
        self.has_started = True
