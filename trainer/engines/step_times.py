"""Turns what a timer has collected into the time of each operation, by layer and by the user's line."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.data.batching.batch import Batch
from trainer.engines.step import Step
from trainer.native.planning.tasks import Call
from trainer.native.program import Program
from trainer.native.recording.places import Place, PlaceFinder
from trainer.native.timing import Timer
from trainer.networks.objective import SelfSteppingLoss

_MOST_NAMES = 3  # of the operations that one fused loop stands for


class OperationTime(NamedTuple):
    name: str
    seconds: float
    is_native: bool
    place: Place


def replayed_operations(timer: Timer) -> Iterator[OperationTime]:
    """Yields the total time of each task of the programs that have trained."""
    program: Program
    for program, seconds in timer.programs.items():
        places = program.bindings.places
        for task, names, spent in zip(program.plan.tasks, program.plan.names, seconds.tolist(), strict=False):
            if places and spent:
                name = " + ".join(names[:_MOST_NAMES]) + (" + …" if len(names) > _MOST_NAMES else "")
                yield OperationTime(name, spent, not isinstance(task, Call), places[task.origin])


class _OperationTimer(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.times: list[OperationTime] = []
        self._places = PlaceFinder()
        self._device = device

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = self._places.find()
        began = perf_counter()
        result = op(*args, **(kwargs or {}))
        if self._device.type != "cpu" and torch.accelerator.is_available():
            torch.accelerator.synchronize()
        if not op.is_view:
            self.times.append(OperationTime(op.overloadpacket.__name__, perf_counter() - began, False, place))
        return result


def torch_operations(step: Step, batch: Batch, native_layers: set[nn.Module | None]) -> list[OperationTime]:
    """Has torch make both passes of each loss, and returns the time of each operation outside `native_layers`."""
    with _OperationTimer(step.precision.device) as timer:
        for update in step.updates:
            if isinstance(update.objective.loss, SelfSteppingLoss):
                continue  # It would train.
            step.network.zero_grad()
            with step.precision.autocast():
                loss = update.objective(step.network, batch.inputs, batch.targets).loss
            if loss.requires_grad:
                loss.backward()
    return [each for each in timer.times if each.place.layer not in native_layers]
