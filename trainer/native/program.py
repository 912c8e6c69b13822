"""A plan that is bound to memory: the tensors that were recorded, and an arena for everything else."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

from trainer.native import core
from trainer.native.graph import View
from trainer.native.planning.plan import Plan
from trainer.native.planning.tasks import Call
from trainer.native.timing import seconds_of
from trainer.native.torch_calls import TorchCall

_HUGE_PAGE = 2 << 20


class Arena:
    """Memory for the buffers of one pass at a time. It only grows, and any number of programs can share it."""

    def __init__(self) -> None:
        self.memory: mmap.mmap | None = None
        self.address = 0

    @property
    def size(self) -> int:
        return 0 if self.memory is None else len(self.memory)

    def reserve(self, size: int) -> None:
        if self.memory is not None and size <= len(self.memory):
            return
        self.release()
        is_large = size > _HUGE_PAGE // 2
        size = -(-size // _HUGE_PAGE) * _HUGE_PAGE if is_large else max(size, 1)
        self.memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if is_large and hasattr(mmap, "MADV_HUGEPAGE"):
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.address = torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr()

    def abandon(self) -> None:
        """Leaves its memory to the tensors that still view it. The next pass gets new memory."""
        self.memory = None

    def release(self) -> None:
        """Gives the pages back to the system until they are next used. Their contents are lost."""
        if self.memory is not None:
            self.memory.madvise(mmap.MADV_DONTNEED)


class Noise(NamedTuple):
    """What dropout's masks are made from. A step's later passes count their samples on from its earlier ones'."""

    seed: int = 0
    step: int = 0
    first_sample: int = 0
    samples: int = 1  # in this pass


@dataclass
class Bindings:
    """What a graph only stands for."""

    storages: dict[int, UntypedStorage] = field(default_factory=dict)  # of its external buffers
    scalars: list[float] = field(default_factory=list)
    opaques: dict[int, Any] = field(default_factory=dict)  # those that none of its operations makes
    generators: list[torch.Generator] = field(default_factory=list)  # all that it draws from
    places: list[Any] = field(default_factory=list)  # where each node comes from, if that was looked for


class Program:
    def __init__(self, plan: Plan, bindings: Bindings, arena: Arena, is_whole_step: bool = False) -> None:
        self.plan = plan
        # Subnormal numbers are slow, so they count as zero where nothing can magnify them, not even a caller.
        has_extreme_scalar = any(each and not 1e-30 < abs(each) < 1e12 for each in bindings.scalars)
        keeps_subnormals = plan.magnifies_subnormals or has_extreme_scalar or not is_whole_step
        self.executable = core.Executable(plan.instructions, plan.buffer_bytes, keeps_subnormals)
        self.bindings = bindings
        self._arena = arena
        self._memory: mmap.mmap | None = None  # the arena's, when the addresses were last taken
        self._addresses: list[int] = []
        # The first of these is a flag that turns the checks off.
        self._scalars = np.zeros(max(len(bindings.scalars) + 1, plan.buffer_bytes[plan.scalars] // 4), np.float32)
        with np.errstate(over="ignore"):
            self._scalars[1 : len(bindings.scalars) + 1] = bindings.scalars
        self._tensors: dict[View, Tensor] = {}
        self._calls: dict[int, TorchCall] = {}
        self._opaques = dict(bindings.opaques)
        self._generator_states: list[Tensor] = []  # from when this pass began

    def prepare(self) -> None:
        """Makes room in the arena. Tensors that `tensor` has returned before may be stale if it had to grow."""
        self._arena.reserve(self.plan.arena_bytes)
        if self._memory is self._arena.memory:
            return
        self._memory = self._arena.memory
        self._tensors = {}
        self._calls = {}
        addresses = self._addresses = [0] * len(self.plan.buffer_bytes)
        for buffer, offset in self.plan.offsets.items():
            addresses[buffer] = self._arena.address + offset
        for buffer, storage in self.bindings.storages.items():
            addresses[buffer] = storage.data_ptr()
        addresses[self.plan.scalars] = self._scalars.ctypes.data
        self.executable.bind(addresses)

    def rebind(self, addresses: dict[int, int]) -> None:
        """Has the kernels take other memory for some external buffers. Operations that torch runs would not follow."""
        for buffer, address in addresses.items():
            self._addresses[buffer] = address
        self.executable.bind(self._addresses)

    def tensor(self, view: View) -> Tensor:
        """Returns a tensor on the view's own memory, which the next pass in the same arena may overwrite."""
        if (found := self._tensors.get(view)) is None:
            with torch.inference_mode(False):
                found = torch.empty(0, dtype=view.dtype, device="cpu")
                found = self._tensors[view] = found.set_(
                    self._storage(view.buffer), view.offset, view.shape, view.strides
                )
        return found

    def _storage(self, buffer: int) -> UntypedStorage:
        """Returns a storage that is exactly the buffer, since some operations address their operand's storage."""
        if buffer in self.bindings.storages:
            return self.bindings.storages[buffer]
        if not (size := self.plan.buffer_bytes[buffer]):
            return UntypedStorage()
        return torch.frombuffer(
            self._memory, dtype=torch.uint8, count=size, offset=self.plan.offsets[buffer]
        ).untyped_storage()

    def results(self) -> list[Tensor]:
        return [self.tensor(view) for view in self.plan.results]

    def write(self, views: Sequence[View], tensors: Sequence[Tensor]) -> None:
        for view, tensor in zip(views, tensors, strict=True):
            self.tensor(view).copy_(tensor.detach() if tensor.requires_grad else tensor)

    def run(self, begin: int, end: int, noise: Noise, checks: bool = True) -> bool:
        """Runs those tasks, and returns False if one fails. Without `checks`, values need not be what Python read."""
        self._scalars[0] = not checks
        return self.executable.run(begin, end, noise[:3], torch.get_num_threads(), self.call_torch, self._seconds()) < 0

    def train(
        self,
        optimizer: core.Optimizer,
        steps: range,
        first_row: int,
        noise: Noise,
        rates: Sequence[float],
        factors: Sequence[float],
        seconds: float,
    ) -> tuple[int, bool]:
        """Makes some of the `steps` of the epoch that the executable has been given, for about so many seconds.

        Returns how many, and whether the pass after them has failed. That one has been taken back.
        """
        self._scalars[0] = 0
        count, has_failed = self.executable.train(
            first_row,
            steps.start,
            len(steps),
            self.plan.end,
            noise[:3],
            torch.get_num_threads(),
            self.call_torch,
            optimizer,
            rates,
            factors,
            seconds,
            self._seconds(),
        )
        if has_failed:
            self.undo()
        return count, has_failed

    def _seconds(self) -> NDArray[np.float64] | None:
        return seconds_of(self, len(self.plan.tasks))

    def undo(self) -> None:
        """Takes back all that the last pass has changed outside the arena, however far it got."""
        self.executable.run(self.plan.end, len(self.plan.tasks), (0, 0, 0), 1, None)
        for generator, state in zip(self.bindings.generators, self._generator_states, strict=False):
            generator.set_state(state)

    def originals(self) -> list[tuple[Tensor, Tensor]]:
        """Returns each stretch of bytes that the last pass has changed for good, with a copy of what it held."""
        undoing = self.plan.tasks[self.plan.end :]
        return [(self.tensor(task.writes[0]), self.tensor(task.reads[0]).clone()) for task in undoing]

    def call_torch(self, place: int) -> bool:
        task = self.plan.tasks[place]
        if not isinstance(task, Call):
            self._generator_states = [generator.get_state() for generator in self.bindings.generators]
            return True
        if place not in self._calls:
            self._calls[place] = TorchCall(task.node, self.tensor, self.bindings.scalars, self._opaques)
        return self._calls[place](checks=not self._scalars[0])
