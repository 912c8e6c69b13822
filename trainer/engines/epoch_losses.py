"""Each step's loss and gradient norm in this epoch: the values behind `train.*`."""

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
from trainer.engines.logged_steps import SHORT_EPOCH, previous_logged_step
from trainer.registry.nodes import Entry
from trainer.scheduling.state import Counters
from trainer.storage.step_log import StepLog

_MAX_PENDING = 4096
_RECENT_STEPS = 100
_LARGEST_NORM = float(np.finfo(np.float32).max)
_MEASURES = ("grad_norm", "max_loss", "max_loss_step", "max_grad_norm", "max_grad_norm_step")


class EpochLosses:
    def __init__(self, counters: Counters, has_other_workers: bool = False) -> None:
        self._counters = counters
        self._has_other_workers = has_other_workers
        self.step_log = StepLog()
        self._listener: Callable[[int | None], None] | None = None
        self._losses: NDArray[np.float32] = np.zeros(0, np.float32)  # [step of this epoch]
        self._norms: NDArray[np.float32] = np.zeros(0, np.float32)  # of their gradients; NaN without an update
        self._sizes: NDArray[np.int64] = np.zeros(0, np.int64)  # this worker's samples in each
        self._earlier: list[float] = []  # the last losses before this epoch
        self._pending: list[Tensor] = []  # the latest losses, still on an accelerator
        self._pending_norms: list[Tensor] = []  # and the squares of their norms
        self.parts: dict[str, Any] = {}  # the latest value of each named loss, and of each part that a loss returns
        self._published: dict[str, float] = {}  # the values that hooks have given to keys under `train`
        self._published_at = -1  # the step that those belong to
        self._entries = {
            "loss": Entry(lambda: self.at(self._steps_made("train.loss") - 1), clock="step"),
            "losses": Entry(self._all_losses, clock="step"),
            "epoch_loss": Entry(self._epoch_mean, clock="epoch"),
        }
        self._entries |= {name: Entry(functools.partial(self._measure, name), clock="step") for name in _MEASURES}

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

    def reserve(self, steps: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Makes room for the losses and the norms of `steps` more steps, and returns that room.

        The arrays are new ones, so a `train.losses` that has been handed out does not change.
        """
        made = self._counters.epoch_steps
        self._losses = np.concatenate([self._losses[:made], np.zeros(steps, self._losses.dtype)])
        self._sizes = np.concatenate([self._sizes[:made], np.zeros(steps, self._sizes.dtype)])
        self._norms = np.concatenate([self._norms[:made], np.zeros(steps, self._norms.dtype)])
        return self._losses[made:], self._norms[made:]

    def record(self, loss: float | Tensor, squared_norm: float | Tensor | None, samples: int) -> None:
        """Stores the loss of a step that the counters do not include yet."""
        if (position := self._counters.epoch_steps) == len(self._losses):
            self.reserve(position + 1)
        self._sizes[position] = samples
        squares = math.nan if squared_norm is None else squared_norm
        if isinstance(loss, float):
            self._losses[position] = loss
            self._norms[position] = min(math.sqrt(squares), _LARGEST_NORM)
        else:
            self._pending.append(loss)
            self._pending_norms.append(squares if isinstance(squares, Tensor) else loss.float().new_full((), squares))

    def at(self, position: int) -> float:
        return float(self._losses[position])

    def measures(self, step: int, position: int) -> dict[str, float]:
        """Returns a step's gradient norm, and the highest loss and norm since the line that was logged before it."""
        counters = self._counters
        is_short = (counters.steps_per_epoch or math.inf) <= SHORT_EPOCH
        is_averaged = self._has_other_workers and not counters.mid_epoch  # Only now are the others' losses known.
        first = 0 if is_short or is_averaged else max(0, position + 1 - step + previous_logged_step(step))
        found = {"grad_norm": float(self._norms[position])}
        for name, values in (("max_loss", self._losses), ("max_grad_norm", self._norms)):
            highest = first + int(np.fmax(values[first : position + 1], -math.inf).argmax())  # It passes over NaN.
            found[name] = float(values[highest])
            found[f"{name}_step"] = step - position + highest
        return found

    def _measure(self, name: str) -> float:
        if name in self.parts or self._is_published(name):  # The user's loss has a part of that name.
            return self._part(name)
        position = self._steps_made(f"train.{name}") - 1
        return self.measures(self._counters.step, position)[name]

    def update_step_log(self) -> None:
        """Adds the steps that it lacks, apart from those whose losses are still on an accelerator."""
        end = self._counters.epoch_steps - len(self._pending)
        first = self._counters.epoch_steps - (self._counters.step - self.step_log.last_step)
        self.step_log.extend(self._losses[first:end], self._norms[first:end])

    def expect(self, names: Iterable[str]) -> None:
        """Makes the keys `train.<name>`, which have no value until a step gives them one."""
        for name in names:
            if name not in self._entries:
                self._entries[name] = Entry(functools.partial(self._part, name), clock="step")

    def record_parts(self, parts: Mapping[str, Any]) -> None:
        self.expect(parts)
        self.parts |= parts

    def publish(self, step: int, values: Mapping[str, float]) -> None:
        """Gives keys under `train` values that hold only for that step."""
        self.expect(values)
        self._published = (self._published if step == self._published_at else {}) | dict(values)
        self._published_at = step

    def _is_published(self, name: str) -> bool:
        return name in self._published and self._published_at == self._counters.step

    def _part(self, name: str) -> float:
        if self._is_published(name):
            return self._published[name]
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
        losses, squares = torch.stack([torch.stack(self._pending).float(), torch.stack(self._pending_norms)]).cpu()
        self._pending.clear()
        self._pending_norms.clear()
        made = self._counters.epoch_steps
        self._losses[made - len(losses) : made] = losses.numpy()
        self._norms[made - len(losses) : made] = squares.sqrt().numpy()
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
        arrays = {"losses": self._losses[:made], "norms": self._norms[:made], "sizes": self._sizes[:made]}
        return arrays | {"parts": parts, "published": (self._published_at, self._published)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = state["losses"]
        self._norms = state["norms"]
        self._sizes = state["sizes"]
        self._earlier = []
        self._pending.clear()
        self._pending_norms.clear()
        self.record_parts(state["parts"])
        self.publish(*state.get("published", (-1, {})))
