"""Finds out which of a network's several outputs the loss gives to scorers, so that `predict` gives the same one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import find_nested, main_output
from trainer.native.recording.recorder import unrecorded
from trainer.networks.loss_result import LossResult


class PredictedOutput:
    """It looks at one pass in each mode, since a network may return other things while it trains."""

    def __init__(self) -> None:
        self._by_mode: dict[bool, int | None] = {}  # by whether the network was training
        self.saved: int | None = None  # what a checkpoint says

    @property
    def position(self) -> int | None:
        """Returns its place among the tensors that the network returns, or None if it is the usual one."""
        return self._by_mode.get(False, self._by_mode.get(True, self.saved))

    def is_wanted(self, network: nn.Module) -> bool:
        return not torch.compiler.is_compiling() and network.training not in self._by_mode

    def watch(self, network: nn.Module, compute: Callable[[], LossResult]) -> LossResult:
        """Returns `compute()`, which runs the network and the loss."""
        if isinstance(network, torch.jit.ScriptModule):  # It takes no hooks.
            return compute()
        calls: list[Any] = []
        is_training = network.training
        with network.register_forward_hook(lambda _, __, outputs: calls.append(outputs)):
            result = compute()
        with unrecorded():
            found = (_position_in(outputs, result.outputs) for outputs in calls if not isinstance(outputs, Tensor))
            self._by_mode[is_training] = next((each for each in found if each is not None), None)
        return result


def _position_in(outputs: Any, scored: Any) -> int | None:
    if not isinstance(scored, Tensor) or _is_same(main_output(outputs), scored):
        return None
    return next((place for place, each in enumerate(find_nested(outputs, Tensor)) if _is_same(each, scored)), None)


def _is_same(output: Tensor | None, scored: Tensor) -> bool:
    """True also if the scored tensor is the output detached, or in another shape."""
    if output is None or output.layout is not torch.strided or scored.layout is not torch.strided:
        return output is scored
    return output.numel() == scored.numel() and output.data_ptr() == scored.data_ptr()


def output_at(outputs: Any, position: int | None) -> Any:
    """Returns the tensor at a `position` that `PredictedOutput` has found, or else all the outputs."""
    if position is None:
        return outputs
    tensors = list(find_nested(outputs, Tensor))
    return tensors[position] if 0 <= position < len(tensors) else outputs
