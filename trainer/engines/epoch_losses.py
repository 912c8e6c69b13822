"""Each step's loss in this epoch: the values behind `train.*`."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.core.errors import UnknownKeyError
from trainer.distributed.workers import Workers
from trainer.registry.nodes import Entry
from trainer.scheduling.state import Counters

_MAX_PENDING = 4096
_RECENT_STEPS = 100


class EpochLosses:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._listener: Callable[[int | None], None] | None = None
        self._losses: NDArray[np.float32] = np.zeros(0, np.float32)  # [step of this epoch]
        self._sizes: NDArray[np.int64] = np.zeros(0, np.int64)  # this worker's samples in each
        self._earlier: list[float] = []  # the last losses before this epoch
        self._pending: list[Tensor] = []  # the latest losses, still on an accelerator
        self.parts: dict[str, Any] = {}  # the latest value of each named loss, and of each part that a loss returns
        self._entries = {
            "loss": Entry(lambda: self.at(self._steps_made("train.loss") - 1), clock="step"),
            "losses": Entry(self._all_losses, clock="step"),
            "epoch_loss": Entry(self._epoch_mean, clock="epoch"),
        }

    @contextmanager
    def on_read_back(self, listener: Callable[[int | None], None]) -> Iterator[None]:
        """Calls `listener`, while this context lasts, each time that losses are read back from an accelerator.

        Its argument is how many steps before the last the first non-finite loss lies, or None if all are finite.
        """
        self._listener = listener
        try:
            yield
        finally:
            self._listener = None  # It would keep the run's data in memory.

    def close_epoch(self) -> None:
        """Keeps the last losses for `recent`. It must be called before the counters move on to a new epoch."""
        self._earlier = self.recent()

    def recent(self, back: int = 0) -> list[float]:
        """Returns the latest losses, across the start of the epoch too, without the last `back` of them."""
        end = self._counters.epoch_steps - back
        return [*self._earlier, *self._losses[max(0, end - _RECENT_STEPS) : end].tolist()][-_RECENT_STEPS:]

    def reserve(self, steps: int) -> NDArray[np.float32]:
        """Makes room for the losses of `steps` more steps, and returns that room.

        The arrays are new ones, so a `train.losses` that has been handed out does not change.
        """
        made = self._counters.epoch_steps
        self._losses = np.concatenate([self._losses[:made], np.zeros(steps, self._losses.dtype)])
        self._sizes = np.concatenate([self._sizes[:made], np.zeros(steps, self._sizes.dtype)])
        return self._losses[made:]

    def record(self, loss: float | Tensor, samples: int) -> None:
        """Stores the loss of a step that the counters do not include yet."""
        if (position := self._counters.epoch_steps) == len(self._losses):
            self.reserve(position + 1)
        self._sizes[position] = samples
        if isinstance(loss, float):
            self._losses[position] = loss
        else:
            self._pending.append(loss)

    def at(self, position: int) -> float:
        return float(self._losses[position])

    def expect(self, names: Iterable[str]) -> None:
        """Makes the keys `train.<name>`, which have no value until a step gives them one."""
        for name in names:
            if name not in self._entries:
                self._entries[name] = Entry(functools.partial(self._part, name), clock="step")

    def record_parts(self, parts: Mapping[str, Any]) -> None:
        self.expect(parts)
        self.parts |= parts

    def _part(self, name: str) -> float:
        if name not in self.parts:
            raise UnknownKeyError(f"train.{name} has no value until a step gives it one")
        return float(self.parts[name])

    @property
    def has_pending(self) -> bool:
        """True while an accelerator holds losses that have not been read back."""
        return bool(self._pending)

    @property
    def has_too_many_pending(self) -> bool:
        return len(self._pending) >= _MAX_PENDING

    def record_fused(self, steps: int, samples: int, batch_size: int) -> None:
        """Stores the sizes of steps that are not counted yet. The engine has written their losses itself."""
        first = self._counters.epoch_steps
        if steps > 1:
            self._sizes[first : first + steps] = batch_size
        self._sizes[first + steps - 1] = samples - batch_size * (steps - 1)

    def synchronise(self) -> None:
        """Waits for the device, so that hooks see the losses of all the steps made."""
        if not self._pending:
            return
        losses = torch.stack(self._pending).float().cpu()
        self._pending.clear()
        made = self._counters.epoch_steps
        self._losses[made - len(losses) : made] = losses.numpy()
        if self._listener:
            bad = (~losses.isfinite()).nonzero()
            self._listener(len(losses) - int(bad[0]) - 1 if len(bad) else None)

    def average_over(self, workers: Workers) -> None:
        """Replaces each step's loss by its mean over the samples of all the workers."""
        if workers.count > 1:
            made = self._counters.epoch_steps
            sizes = self._sizes[:made].astype(np.float64)
            own = torch.from_numpy(np.stack([self._losses[:made] * sizes, sizes]))
            loss_sums, size_sums = workers.all_reduce(own)
            self._losses = (loss_sums / size_sums.clamp(min=1)).float().numpy()
            self._sizes = size_sums.long().numpy()

    def _all_losses(self) -> Tensor:
        self.synchronise()
        return torch.from_numpy(self._losses[: self._counters.epoch_steps])

    def _steps_made(self, key: str) -> int:
        """Returns how many steps this epoch has made, and raises an error about `key` if there are none."""
        self.synchronise()
        if not (made := self._counters.epoch_steps):
            raise UnknownKeyError(f"{key} has no value until a step of this epoch is made")
        return made

    def _epoch_mean(self) -> float:
        made = self._steps_made("train.epoch_loss")
        counters = self._counters
        per_epoch = counters.steps_per_epoch
        may_never_end = not counters.epoch and (per_epoch is None or per_epoch > (counters.total_steps or math.inf))
        first = 0
        if may_never_end:  # The mean since step 1 would then say little about the present weights.
            first = max(0, made - min(_RECENT_STEPS, max(10, made // 10)))
        losses = self._losses[first:made]
        sizes = self._sizes[first:made]
        return float((losses.astype(np.float64) * sizes).sum() / max(1, sizes.sum()))

    def entries(self) -> dict[str, Entry]:
        return self._entries

    def state_dict(self) -> dict[str, Any]:
        self.synchronise()
        made = self._counters.epoch_steps
        parts = {name: float(value) for name, value in self.parts.items()}
        return {"losses": self._losses[:made], "sizes": self._sizes[:made], "parts": parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = state["losses"]
        self._sizes = state["sizes"]
        self.record_parts(state["parts"])
