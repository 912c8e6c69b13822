"""Tries batches, single rows and earlier weights on the user's network, without changing it for good."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.core.containers import find_nested, main_output, map_tensors
from trainer.core.modules import preserve_buffers
from trainer.core.randomness import fork_rng
from trainer.core.user_code import is_user_module
from trainer.data.batching.batch import Batch
from trainer.engines.step import Step
from trainer.native.finite import count_non_finite, squared_norm
from trainer.networks.activations import eval_mode, output_hooks

Measure = Literal["loss", "gradient"]
_MAKE_ANY_VALUE = ("empty", "new_empty", "full", "new_full", "fill", "masked_fill", "scalar_tensor", "lift_fresh")


class BadOperation(NamedTuple):
    """The first operation that made a value which is not finite from ones that were."""

    name: str
    layer: str  # its key, or "loss"
    line: str  # of the user's code, or ""
    is_backward: bool
    smallest: float  # the magnitudes among its operands
    largest: float
    has_negative: bool


def rows_of(batches: Sequence[Batch]) -> Iterator[Batch]:
    """Yields each row as a batch of its own."""
    for batch in batches:
        for row in range(batch.rows):

            def cut(tensor: Tensor, row: int = row, rows: int = batch.rows) -> Tensor:
                return tensor[row : row + 1] if tensor.shape[:1] == (rows,) else tensor

            yield Batch(map_tensors(cut, batch.inputs), map_tensors(cut, batch.targets), 1)


def largest_value(value: Any) -> float:
    """Returns the largest magnitude among the floats in it, which is infinite if one is NaN."""
    tensors = [each.detach() for each in find_nested(value, Tensor) if each.is_floating_point() and each.numel()]
    peaks = [float(each.abs().max()) for each in tensors if each.layout is torch.strided]
    return max((each if math.isfinite(each) else math.inf for each in peaks), default=0.0)


class Probe:
    def __init__(self, step: Step) -> None:
        self._step = step
        self._network = step.network

    def use(self, weights: Mapping[str, Tensor]) -> None:
        state = self._network.state_dict()
        for name, values in weights.items():
            state[name].copy_(values)

    def size(self, batches: Sequence[Batch], measure: Measure) -> float:
        """Returns the mean loss or gradient norm, which is infinite if it is not finite or cannot be computed."""
        with suppress(Exception):
            size = sum(self._size(batch, measure) for batch in batches) / len(batches)
            if math.isfinite(size):
                return size
        return math.inf

    def row_sizes(self, rows: Sequence[Batch], measure: Measure) -> list[float]:
        """A batch norm cannot take one row while it trains, so the network is in evaluation mode."""
        with eval_mode(self._network):
            return [self.size([row], measure) for row in rows]

    def _size(self, batch: Batch, measure: Measure) -> float:
        total = 0.0
        with fork_rng(0), preserve_buffers(self._network), torch.enable_grad():
            for update in self._step.updates:
                inputs, targets = map_tensors(Tensor.clone, (batch.inputs, batch.targets))
                with self._step.precision.autocast(), update.objective.preserving_buffers():
                    loss = update.objective(self._network, inputs, targets).loss
                if measure == "loss":
                    total += float(loss.detach())
                elif loss.requires_grad:
                    learning = [each for each in update.parameters() if each.requires_grad]
                    gradients = torch.autograd.grad(loss, learning, allow_unused=True)
                    total += squared_norm([each for each in gradients if each is not None])
        return total if measure == "loss" else math.sqrt(total)

    def output_sizes(self, batches: Sequence[Batch]) -> dict[str, float]:
        """Returns the largest value that each layer gives, in the order in which they finish."""
        sizes: dict[str, float] = {}

        def note(name: str, output: Any) -> None:
            sizes[name] = max(sizes.get(name, 0.0), largest_value(main_output(output)))

        with output_hooks({f"layers.{name}": each for name, each in self._network.named_modules() if name}, note):
            self.size(batches, "loss")
        return sizes

    def first_bad_operation(self, batches: Sequence[Batch]) -> BadOperation | None:
        watch = _OperationWatch()
        with watch.following(self._network), watch:
            self.size(batches, "gradient")
        return watch.found


class _OperationWatch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: BadOperation | None = None
        self._layers = ["loss"]
        self._forward_places: dict[int, tuple[str, str, str]] = {}  # by the number of autograd's node

    @contextmanager
    def following(self, network: nn.Module) -> Iterator[None]:
        """Keeps track of the layer that is running."""

        def leave(*_: Any) -> None:
            self._layers.pop()

        with ExitStack() as stack:
            for name, module in network.named_modules():
                key = f"layers.{name}" if name else "network"
                stack.enter_context(module.register_forward_pre_hook(lambda *_, key=key: self._layers.append(key)))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.found:
            return op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__.strip("_")
        operands = [each for each in find_nested(args, Tensor) if each.is_floating_point() and each.numel()]
        operands = [each for each in operands if each.layout is torch.strided]
        were_finite = not any(map(count_non_finite, operands))
        magnitudes = [each.abs() for each in operands] if were_finite else []
        has_negative = bool(magnitudes and (operands[0] < 0).any())
        place = (name, self._layers[-1], _users_line())
        if node := torch._C._current_autograd_node():
            place = self._forward_places.get(node._sequence_nr(), place)
        else:
            self._forward_places.setdefault(torch._C._autograd._get_sequence_nr() - 1, place)
        result = op(*args, **(kwargs or {}))
        if (
            magnitudes
            and not name.startswith(_MAKE_ANY_VALUE)
            and any(map(count_non_finite, find_nested(result, Tensor)))
        ):
            smallest = min(float(each.min()) for each in magnitudes)
            largest = max(float(each.max()) for each in magnitudes)
            self.found = BadOperation(*place, node is not None, smallest, largest, has_negative)
        return result


def _users_line() -> str:
    frame = sys._getframe(1)
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code is Probe._size.__code__:
            break
        if is_user_module(frame.f_globals.get("__name__", ""), frame.f_code.co_filename):
            return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
    return ""
