"""Replays a function that changes no weight, such as a validation loss or a prediction, batch after batch."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from trainer.native import MISSING
from trainer.native.program import Noise
from trainer.native.replaying.replay import Signature
from trainer.native.replaying.retrace_limit import RetraceLimit
from trainer.native.replaying.whole_calls import Function, WholeCalls
from trainer.native.tensors import UnsupportedError, is_eager
from trainer.native.tracing.trace import ignore_module

ignore_module(__name__)


class InferenceCalls:
    """Which batches run natively follows from the pass alone, so a resumed run scores exactly as an unbroken one.

    In each pass, torch makes the first batch of each shape, which fills the code's caches. It also makes the first
    `batches_on_torch`, since a short pass is not worth recording.
    """

    def __init__(self, batches_on_torch: int = 0) -> None:
        self.last_bytes = 0  # the memory that the last call needed if it can be replayed, and otherwise 0
        self._batches_on_torch = batches_on_torch
        self._calls = WholeCalls(RetraceLimit(obstacle=MISSING), is_training=False)
        self._count = 0  # the calls of this pass

    def begin_pass(self) -> None:
        """An obstacle is remembered only if it has left the whole pass to torch, as it then would any other."""
        self._count = 0
        last = self._calls.limit
        self._calls.limit = RetraceLimit(obstacle="" if last.variants else last.obstacle)

    def end_pass(self) -> None:
        self._calls.arena.release()

    def __call__(
        self, call: Callable[[Any], Any], roots: Mapping[str, Any], arguments: Any, key: Hashable = None
    ) -> Any:
        """Returns `call(arguments)`. Calls of different functions must have different keys."""
        self._count += 1
        self.last_bytes = 0
        limit = self._calls.limit
        if (
            self._count <= self._batches_on_torch
            or limit.obstacle
            or not is_eager()
            or torch._C._len_torch_function_stack()
        ):
            return call(arguments)
        try:
            signature = Signature(arguments, key, "the batch")
            needs_gradients = any(each.requires_grad for each in signature.inputs)
            if limit.admits(signature.name, self._count, least_sightings=1) and not needs_gradients:
                function = Function(lambda given: {"value": call(given)}, roots)
                outcome = self._calls(function, arguments, signature, Noise(), self._count)
                self.last_bytes = outcome.replay.plan.arena_bytes if outcome.replay else 0
                return outcome.copy("value")
        except UnsupportedError as why:
            limit.give_up(str(why))
        return call(arguments)
