"""Replays a function that changes no weight, such as a validation loss or a prediction, batch after batch."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from trainer.native import MISSING
from trainer.native.program import Noise
from trainer.native.replaying.patience import Patience
from trainer.native.replaying.replay import Signature
from trainer.native.replaying.whole_calls import Function, WholeCalls
from trainer.native.tensors import UnsupportedError, is_eager
from trainer.native.tracing.trace import ignore_module

ignore_module(__name__)


class InferenceCalls:
    """Which batches run natively follows from the pass alone, so a resumed run scores exactly as an unbroken one.

    Torch makes the first batches of each pass. They fill the code's caches, and a short pass is not worth recording.
    """

    def __init__(self, batches_on_torch: int = 1) -> None:
        self.last_bytes = 0  # the memory that the last call needed if it can be replayed, and otherwise 0
        self._batches_on_torch = batches_on_torch
        self._calls = WholeCalls(Patience(obstacle=MISSING), is_training=False)
        self._count = 0  # the calls of this pass

    def begin_pass(self) -> None:
        self._count = 0
        self._calls.patience = Patience(obstacle=self._calls.patience.obstacle)

    def end_pass(self) -> None:
        self._calls.arena.release()

    def __call__(
        self, call: Callable[[Any], Any], roots: Mapping[str, Any], arguments: Any, key: Hashable = None
    ) -> Any:
        """Returns `call(arguments)`. Calls of different functions must have different keys."""
        self._count += 1
        self.last_bytes = 0
        patience = self._calls.patience
        if (
            self._count <= self._batches_on_torch
            or patience.obstacle
            or not is_eager()
            or torch._C._len_torch_function_stack()
        ):
            return call(arguments)
        try:
            signature = Signature(arguments, key, "the batch")
            if patience.admits(signature.name) and not any(each.requires_grad for each in signature.inputs):
                function = Function(lambda given: {"value": call(given)}, roots)
                outcome = self._calls(function, arguments, signature, Noise(), self._count)
                self.last_bytes = outcome.replay.plan.arena_bytes if outcome.replay else 0
                return outcome.copy("value")
        except UnsupportedError as why:
            patience.give_up(str(why))
        return call(arguments)
