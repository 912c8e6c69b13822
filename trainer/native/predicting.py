"""Forward passes over many batches, natively where that is faster."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

from trainer.native.accelerated import Accelerator, Diversion
from trainer.native.costs import most_rows_worth_recording
from trainer.native.recordings import Recordings
from trainer.native.tensors import UnsupportedError

_MOST_VALUES = 2**22  # in one layer, for a batch


class Predictor:
    """Each pass over a data set runs natively only for the shape of its first samples, so it records once at most."""

    def __init__(self, network: nn.Module, must_gain: bool = True) -> None:
        self.network, self._accelerator = network, Accelerator(Recordings(network), must_gain)
        self._must_gain = must_gain
        self._shapes: Any = None

    def begin(self) -> None:
        self._shapes = None

    def batch_size(self, arguments: Callable[[int], tuple[Any, dict[str, Any]]], least: int) -> int:
        """A size from `least` up, if the network is known to treat each sample alone."""
        self._expect(least)
        try:
            recording = self._accelerator.recordings.get(*arguments(least))[0]
            widest = max(value.rows for op in recording.operations for value in op.writes)
            size = max(least, min(4096, _MOST_VALUES // widest))
            recording, inputs = self._accelerator.recordings.get(*arguments(size))
            recording.trust(inputs)
        except UnsupportedError:
            return least
        return size

    def _expect(self, samples: int) -> None:
        if self._must_gain:
            self._accelerator.recordings.most_rows = most_rows_worth_recording(samples)

    def active(self) -> AbstractContextManager[None]:
        """Inside, calls of the network come here."""
        return Diversion(self.network, self._run)

    def _run(self, plainly: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        whole = [getattr(leaf, "shape", ()) for leaf in tree_leaves((args, kwargs))]
        shapes = [shape[1:] for shape in whole]
        if self._shapes is None:
            self._shapes = shapes
            self._expect(max((shape[0] for shape in whole if shape), default=1))
        try:
            if shapes == self._shapes:
                return self._accelerator(args, kwargs)
        except UnsupportedError:
            pass
        return plainly(*args, **kwargs)
