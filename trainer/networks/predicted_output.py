"""Which of a network's several outputs is its prediction: the one that the loss gives to scorers."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import find_nested, main_output
from trainer.core.errors import UsageError
from trainer.core.function_modes import ObserverMode
from trainer.core.names import listed
from trainer.native.recording.recorder import unrecorded
from trainer.networks.loss_result import LossResult
from trainer.networks.trained_output import trained_output
from trainer.storage.encoding import is_dense

_COMPUTED = -1  # This stands for a prediction that the loss computes, and that none of the outputs stands for.
_CHOOSE_OUTPUT = 'return the prediction first, or have the loss return it as "outputs"'


class PredictedOutput:
    """It looks at one pass in each mode, since a network may return other things while it trains."""

    def __init__(self) -> None:
        self._watched: set[bool] = set()  # the modes, as whether the network was training
        self._by_mode: dict[bool, int | None] = {}  # for those whose pass has shown it
        self.saved: int | None = None  # what a checkpoint says
        self.has_outputs = False  # whether the loss gives scorers anything

    @property
    def position(self) -> int | None:
        """Returns its place among the tensors that the network returns, or None if it is the usual one."""
        return self._by_mode.get(False, self._by_mode.get(True, self.saved))

    def chosen_from(self, outputs: Any) -> Any:
        """Returns what scorers get of a loss's `outputs`, which are the network's unless the loss has named one."""
        position = self.position
        return outputs if position == _COMPUTED else output_at(outputs, position)

    def is_wanted(self, network: nn.Module) -> bool:
        return not torch.compiler.is_compiling() and network.training not in self._watched

    def watch(self, network: nn.Module, compute: Callable[[], LossResult], has_classes: bool) -> LossResult:
        """Returns `compute()`, which runs the network and the loss. A link says that the prediction `has_classes`."""
        if isinstance(network, torch.jit.ScriptModule):  # It takes no hooks.
            return compute()
        is_training = network.training
        flow = _Flow()
        # No module is replayed under a mode, so a training pass shows only an output that is scored as it is.
        with network.register_forward_hook(flow.note_call), nullcontext() if is_training else flow:
            result = compute()
        with unrecorded():
            self.has_outputs |= result.outputs is not None
            self._watched.add(is_training)
            if isinstance(scored := result.outputs, Tensor):
                is_of_head = has_classes and flow.lacks_classes_of(scored)
                self._by_mode[is_training] = _COMPUTED if is_of_head else flow.position_of(scored)
            elif is_training and flow.last_call is not None and (scored is None or scored is flow.last_call):
                self._by_mode[True] = trained_output(flow.last_call, result.loss)
        return result


class _Flow(ObserverMode):
    """A function mode that follows the outputs of a network which has several into what is computed from them."""

    def __init__(self) -> None:
        self._outputs: list[tuple[Tensor, int | None]] = []  # each with its position, which is None for the usual one
        self._sources: dict[int, tuple[Tensor, set[int | None]]] = {}  # by the id of a tensor, which it keeps alive
        self._lone_outputs: list[Tensor] = []  # of the calls that have returned a single tensor
        self.last_call: Any = None  # what the last one has returned that had several outputs

    def note_call(self, _: nn.Module, __: Any, outputs: Any) -> None:
        if isinstance(outputs, Tensor):
            self._lone_outputs.append(outputs)
        else:
            self.last_call = outputs
            main = main_output(outputs)
            found = [(each, None if each is main else place) for place, each in enumerate(find_nested(outputs, Tensor))]
            self._outputs += found
            self._sources |= {id(each): (each, {position}) for each, position in found}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._sources:
            given = (self._sources.get(id(each)) for each in find_nested([args, kwargs], Tensor))
            if sources := set[int | None]().union(*(each[1] for each in given if each)):
                self._sources |= {id(each): (each, sources) for each in find_nested([result], Tensor)}
        return result

    def lacks_classes_of(self, scored: Tensor) -> bool:
        """True if the network returns one tensor, and that is only the features for a head which the loss applies."""
        if self._outputs or not self._lone_outputs or scored.ndim < 2:
            return False
        classes = {scored.shape[1], scored.shape[-1]}  # They are on one of those axes.
        return 1 not in classes and all(
            not each.is_nested and classes.isdisjoint(each.shape[1:]) and each.numel() != scored.numel()
            for each in self._lone_outputs
        )

    def position_of(self, scored: Tensor) -> int | None:
        """Another output than the usual one stands for what is computed from it only if that is as large."""
        for output, position in self._outputs:
            if _is_same(output, scored):
                return position
        _, sources = self._sources.get(id(scored), (None, {None}))
        if sources == {None}:
            return None
        alike = (
            position for each, position in self._outputs if sources == {position} and each.numel() == scored.numel()
        )
        return next(alike, _COMPUTED)


def _is_same(output: Tensor, scored: Tensor) -> bool:
    """True also if the scored tensor is the output detached, or in another shape."""
    if output.layout is not torch.strided or scored.layout is not torch.strided:
        return output is scored
    return output.numel() == scored.numel() and output.data_ptr() == scored.data_ptr()


def output_of(registry: Any) -> int | None:
    """Returns the position of a run's prediction among its network's outputs, by the first loss that has any."""
    by_loss: Sequence[PredictedOutput] = registry.get("run._outputs", ())
    scored = (each.position for each in by_loss if each.has_outputs or len(by_loss) == 1)
    return next(scored, by_loss[0].saved if by_loss else None)


def output_at(outputs: Any, position: int | None) -> Any:
    """Returns the tensor at a `position` that `PredictedOutput` has found, or else all the outputs."""
    if position == _COMPUTED:
        raise UsageError(
            "the loss computed what was scored from other outputs than the network's first, or with further layers, so "
            "that is not the prediction; have the network return the prediction first, or call the model's network "
            "yourself"
        )
    if position is None or isinstance(outputs, Tensor):
        return outputs
    tensors = list(find_nested(outputs, Tensor))
    return tensors[position] if 0 <= position < len(tensors) else outputs


def check_prediction(outputs: Any, inputs: Any) -> None:
    """Refuses a decoder's list of steps, a loss, and the inputs, which a network may return for its derivatives."""
    if type(outputs) is tuple and outputs and type(outputs[0]) is list and len(outputs[0]) > 1:
        raise UsageError(
            "the network's first output is a list, of which it would predict one item; stack them in forward"
        )
    if (main := main_output(outputs)) is None:
        return
    if not main.ndim:
        raise UsageError(
            f"the network's first output is one number for a whole batch, such as a loss; {_CHOOSE_OUTPUT}"
        )
    if main is not outputs and any(_is_copy(main, each) for each in find_nested(inputs, Tensor)):
        raise UsageError(f"the network's first output is its input, so that is what it would predict; {_CHOOSE_OUTPUT}")


def _is_copy(output: Tensor, given: Tensor) -> bool:
    if not (is_dense(output) and is_dense(given)):
        return False
    return (given.dtype, given.device) == (output.dtype, output.device) and given.equal(output) and bool(given.any())


def join_batches(results: list[Tensor], row_counts: Sequence[int]) -> Tensor:
    """Joins the batches' predictions along their rows, which are the second axis where time comes first."""
    pairs = list(zip(results, row_counts, strict=True))
    has_rows_second = all(result.ndim > 2 and result.shape[1] == rows for result, rows in pairs)
    axis = int(has_rows_second and any(len(result) != rows for result, rows in pairs))
    shapes = {tuple(result.movedim(axis, 0).shape[1:]) for result in results}
    if len(shapes) > 1:
        raise UsageError(
            f"batches give outputs of the shapes {listed(shapes, 3)}; pad them alike, or predict each on its own"
        )
    return torch.cat(results, axis)
