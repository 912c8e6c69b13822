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

_MOST_PENDING = 4096
_RECENT = 100  # steps


class EpochLosses:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._hear: Callable[[int | None], None] | None = None
        self._losses: NDArray[np.float32] = np.zeros(0, np.float32)  # [step of this epoch]
        self._sizes: NDArray[np.int64] = np.zeros(0, np.int64)  # this worker's samples in each
        self._earlier: list[float] = []  # the last losses before this epoch
        self._pending: list[Tensor] = []  # the latest losses, still on an accelerator
        self.parts: dict[str, Any] = {}  # the latest value of each named loss, and of each part that a loss returns
        self._entries = {
            "loss": Entry(lambda: self.at(self._made("train.loss") - 1), clock="step"),
            "losses": Entry(self._all, clock="step"),
            "epoch_loss": Entry(self._mean, clock="epoch"),
        }

    @contextmanager
    def heard_by(self, hear: Callable[[int | None], None]) -> Iterator[None]:
        """Once losses have come from an accelerator, `hear` is told how far back the first bad one lies."""
        self._hear = hear
        try:
            yield
        finally:
            self._hear = None  # it holds the data

    def close_epoch(self) -> None:
        """Before the counters move on to a new epoch."""
        self._earlier = self.recent()

    def recent(self, back: int = 0) -> list[float]:
        """The latest losses, across the start of the epoch too, without the last `back` of them."""
        end = self._counters.epoch_steps - back
        return [*self._earlier, *self._losses[max(0, end - _RECENT) : end].tolist()][-_RECENT:]

    def reserve(self, steps: int) -> NDArray[np.float32]:
        """Makes room for `steps` more and returns it. The arrays are new: a `train.losses` handed out stays whole."""
        made = self._counters.epoch_steps
        self._losses, self._sizes = (  # type: ignore[assignment]
            np.concatenate([values[:made], np.zeros(steps, values.dtype)]) for values in (self._losses, self._sizes)
        )
        return self._losses[made:]

    def record(self, loss: float | Tensor, samples: int) -> None:
        """Of a step that is not counted yet."""
        if (position := self._counters.epoch_steps) == len(self._losses):
            self.reserve(position + 1)
        self._sizes[position] = samples
        if isinstance(loss, float):
            self._losses[position] = loss
            return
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
    def is_behind(self) -> bool:
        return bool(self._pending)

    @property
    def is_far_behind(self) -> bool:
        return len(self._pending) >= _MOST_PENDING

    def record_fused(self, steps: int, samples: int, batch_size: int) -> None:
        """Of steps that are not counted yet, and whose losses an engine has written itself."""
        first = self._counters.epoch_steps
        if steps > 1:
            self._sizes[first : first + steps] = batch_size
        self._sizes[first + steps - 1] = samples - batch_size * (steps - 1)

    def synchronise(self) -> None:
        """Waits for the device, so that hooks see the losses of all the steps made."""
        if not self._pending:
            return
        counters, losses = self._counters, torch.stack(self._pending).float().cpu()
        self._pending.clear()
        self._losses[counters.epoch_steps - len(losses) : counters.epoch_steps] = losses.numpy()
        if self._hear:
            bad = (~losses.isfinite()).nonzero()
            self._hear(len(losses) - int(bad[0]) - 1 if len(bad) else None)

    def pool(self, workers: Workers) -> None:
        """The epoch's losses become those of all the workers' samples."""
        if workers.count > 1:
            made = self._counters.epoch_steps
            sizes = self._sizes[:made].astype(np.float64)
            sums = workers.add_up(torch.from_numpy(np.stack([self._losses[:made] * sizes, sizes])))
            self._losses, self._sizes = (sums[0] / sums[1].clamp(min=1)).float().numpy(), sums[1].long().numpy()

    def _all(self) -> Tensor:
        self.synchronise()
        return torch.from_numpy(self._losses[: self._counters.epoch_steps])

    def _made(self, key: str) -> int:
        self.synchronise()
        if not (made := self._counters.epoch_steps):
            raise UnknownKeyError(f"{key} has no value until a step of this epoch is made")
        return made

    def _mean(self) -> float:
        made = self._made("train.epoch_loss")
        done, first = self._counters, 0
        if not done.epoch and (done.steps_per_epoch is None or done.steps_per_epoch > (done.total_steps or math.inf)):
            # The epoch may never end, and the mean since step 1 would say little of the present weights.
            first = max(0, made - min(_RECENT, max(10, made // 10)))
        losses, sizes = self._losses[first:made], self._sizes[first:made]
        return float((losses.astype(np.float64) * sizes).sum() / max(1, sizes.sum()))

    def entries(self) -> dict[str, Entry]:
        return self._entries

    def state_dict(self) -> dict[str, Any]:
        self.synchronise()
        made = self._counters.epoch_steps
        parts = {name: float(value) for name, value in self.parts.items()}
        return {"losses": self._losses[:made], "sizes": self._sizes[:made], "parts": parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses, self._sizes = state["losses"], state["sizes"]
        self.record_parts(state["parts"])
