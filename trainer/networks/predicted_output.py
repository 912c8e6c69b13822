"""Finds out which of a network's several outputs the loss gives to scorers, so that `predict` gives the same one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import find_nested, main_output
from trainer.core.errors import UsageError
from trainer.native.recording.recorder import unrecorded
from trainer.networks.loss_result import LossResult

_SEVERAL = -1  # This stands for a prediction that the loss computes from several outputs.


class PredictedOutput:
    """It looks at one pass in each mode, since a network may return other things while it trains."""

    def __init__(self) -> None:
        self._seen: set[bool] = set()  # the modes, by whether the network was training
        self._by_mode: dict[bool, int | None] = {}  # for those in which the pass has shown it
        self.saved: int | None = None  # what a checkpoint says

    @property
    def position(self) -> int | None:
        """Returns its place among the tensors that the network returns, or None if it is the usual one."""
        return self._by_mode.get(False, self._by_mode.get(True, self.saved))

    def is_wanted(self, network: nn.Module) -> bool:
        return not torch.compiler.is_compiling() and network.training not in self._seen

    def watch(self, network: nn.Module, compute: Callable[[], LossResult]) -> LossResult:
        """Returns `compute()`, which runs the network and the loss."""
        if isinstance(network, torch.jit.ScriptModule):  # It takes no hooks.
            return compute()
        calls: list[Any] = []
        is_training = network.training
        with network.register_forward_hook(lambda _, __, outputs: calls.append(outputs)):
            result = compute()
        self._seen.add(is_training)
        with unrecorded():
            if not isinstance(result.outputs, Tensor) or all(isinstance(each, Tensor) for each in calls):
                self._by_mode[is_training] = None
                return result
            for outputs in calls:
                if sources := _sources_of(result.outputs, tensors := list(find_nested(outputs, Tensor))):
                    place = sources.pop() if len(sources) == 1 else _SEVERAL
                    is_usual = place != _SEVERAL and tensors[place] is main_output(outputs)
                    self._by_mode[is_training] = None if is_usual else place
                    break
        return result


def _sources_of(scored: Tensor, outputs: list[Tensor]) -> set[int]:
    """Returns the place of the output that is scored, or else of those that it was computed from with gradients."""
    for place, each in enumerate(outputs):
        if _is_same(each, scored):
            return {place}
    places = {
        (each.grad_fn, each.output_nr): place for place, each in reversed(list(enumerate(outputs))) if each.grad_fn
    }
    found = set()
    seen = set()
    waiting: list[Any] = [(scored.grad_fn, scored.output_nr)]
    while waiting:
        if (edge := waiting.pop()) in places:
            found.add(places[edge])
        elif edge[0] is not None and edge[0] not in seen:
            seen.add(edge[0])
            waiting += edge[0].next_functions
    return found


def _is_same(output: Tensor, scored: Tensor) -> bool:
    """True also if the scored tensor is the output detached, or in another shape."""
    if output.layout is not torch.strided or scored.layout is not torch.strided:
        return output is scored
    return output.numel() == scored.numel() and output.data_ptr() == scored.data_ptr()


def output_of(registry: Any) -> int | None:
    """Returns the position of a run's prediction among its network's outputs."""
    found: PredictedOutput | None = registry.get("run._output")
    return None if found is None else found.position


def output_at(outputs: Any, position: int | None) -> Any:
    """Returns the tensor at a `position` that `PredictedOutput` has found, or else all the outputs."""
    if position is None or isinstance(outputs, Tensor):
        return outputs
    if position == _SEVERAL:
        raise UsageError(
            "the loss computed what was scored from several of the network's outputs, so none of them is the "
            "prediction; have the network return that first, or call the model's network yourself"
        )
    tensors = list(find_nested(outputs, Tensor))
    return tensors[position] if 0 <= position < len(tensors) else outputs
