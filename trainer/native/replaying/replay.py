"""A recording that can be run again, and the cache of them."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from trainer.native import core
from trainer.native.graph import DROPOUT_MASK, Graph, digest_of
from trainer.native.planning.plan import plan_for
from trainer.native.program import Arena, Noise, Program
from trainer.native.recording.record import Recording, torch_settings
from trainer.native.replaying.retrace_limit import VARIANTS_KEPT
from trainer.native.structure import describe, distinct
from trainer.native.tensors import UnsupportedError

_FIRST_REVIEW = 64  # replays
_REVIEW_GROWTH = 8
_SIGNATURES_KEPT = 512


class Replay:
    """It keeps nothing that the recorded run has computed."""

    def __init__(self, recording: Recording, is_whole_step: bool = False, uses_rules: bool = True) -> None:
        self.graph: Graph = recording.graph
        self.digest = recording.digest
        self.plan = plan_for(self.graph, uses_rules)
        self.bindings = recording.bindings
        self.template = recording.template
        self.tensors = recording.recorder.memory.tensors
        self.leaves = recording.recorder.memory.leaves
        self.has_dropout = any(node.op == DROPOUT_MASK for node in self.graph.nodes)
        self.count = 0  # how often it has stood in for the code
        self.review_at = _FIRST_REVIEW  # the count at which the code is recorded again, in case a change was missed
        self.needs_review = False  # whether the user's own program has run since it was last reviewed
        self.pinned_gradients: list[tuple[Tensor, Tensor | None]] = []  # tensors whose `grad` must stay the same object
        self._is_whole_step = is_whole_step
        self._changed = recording.changed
        self._addresses = self._current_addresses()
        self._instruction_set = core.instruction_set()
        self._programs: dict[Arena, Program] = {}
        self._changed_tensors = list(recording.recorder.memory.versioned.values())

    @property
    def is_due(self) -> bool:
        return self.needs_review or self.count >= self.review_at

    def pass_review(self) -> None:
        self.needs_review = False
        if self.count >= self.review_at:
            self.review_at *= _REVIEW_GROWTH

    def _current_addresses(self) -> list[int]:
        return list(map(UntypedStorage.data_ptr, self.bindings.storages.values()))

    def changed(self) -> str | None:
        """Names something that has changed since the recording, and may make the code do something else."""
        if change := self._changed():
            return change
        if self._addresses != self._current_addresses():
            return "a tensor's memory"
        if self.pinned_gradients and any(leaf.grad is not gradient for leaf, gradient in self.pinned_gradients):
            return "the gradient of a tensor that no optimizer trains"
        return None if core.instruction_set() == self._instruction_set else "the instruction set"

    def program(self, arena: Arena) -> Program:
        if arena not in self._programs:
            self._programs[arena] = Program(self.plan, self.bindings, arena, self._is_whole_step)
        program = self._programs[arena]
        program.prepare()
        return program

    def run(self, arena: Arena, inputs: Sequence[Tensor], noise: Noise, checks: bool = True) -> Program | None:
        """Runs the graph, or its first part. If that fails, it returns None and nothing has changed."""
        program = self.program(arena)
        program.write(self.graph.inputs[: len(inputs)], inputs)
        if not program.run(0, self.plan.first_end, noise, checks):
            program.undo()
            return None
        self.count_passes(1)
        return program

    def keep_changed_inputs(self, program: Program, inputs: Sequence[Tensor]) -> None:
        """Does to the caller's tensors what the pass has done to its copies of them."""
        for place, view in self.plan.changed_inputs.items():
            inputs[place].detach().copy_(program.tensor(view))

    def count_passes(self, count: int) -> None:
        self.count += count
        if self._changed_tensors:
            torch.autograd.graph.increment_version(self._changed_tensors)


class Signature:
    """All that a call's arguments and torch's settings have, but for the values of the tensors."""

    def __init__(self, arguments: Any, key: Hashable, what: str) -> None:
        self.tensors: list[Tensor] = []  # A tensor that the arguments hold twice is here twice.
        try:
            self.structure = (key, describe(arguments, self.tensors), torch_settings())
        except UnsupportedError as held:
            raise UnsupportedError(f"{what} holds {held}") from None
        self.inputs = distinct(self.tensors)

    @functools.cached_property
    def name(self) -> str:
        """Returns a text that is the same in any process."""
        return _name_of(self.structure)

    def shares_memory(self) -> bool:
        """Returns whether a change to one input may reach another. A program has a separate copy of each."""
        return len({each.untyped_storage()._cdata for each in self.inputs}) < len(self.inputs)


_name_of = functools.lru_cache(maxsize=4096)(digest_of)


class ReplayCache:
    """Keeps a few recordings for each signature, since the code may take several paths."""

    def __init__(self) -> None:
        self._replays: dict[Hashable, list[Replay]] = {}
        self.last_change: str | None = None  # why `current` has found nothing for a signature that has recordings

    def request_reviews(self) -> None:
        for replays in self._replays.values():
            for replay in replays:
                replay.needs_review = True

    def drop(self, replay: Replay) -> None:
        self._replays = {key: [each for each in kept if each is not replay] for key, kept in self._replays.items()}

    def current(self, key: Hashable) -> Iterator[Replay]:
        """Yields the recordings whose Python state is still the same, the latest first."""
        self.last_change = None
        is_stale = True
        for replay in self._replays.get(key, ()):
            if change := replay.changed():
                self.last_change = self.last_change or (change if is_stale else None)
            else:
                is_stale = False
                self.last_change = None
                yield replay

    def keep(self, key: Hashable, replay: Replay) -> None:
        """Puts a recording first, whether it is new or has just been used."""
        kept = self._replays.get(key, [])
        if kept and kept[0] is replay:
            return
        others = [each for each in kept if each is not replay]
        self._replays[key] = [replay, *others][:VARIANTS_KEPT]
        if len(self._replays) > _SIGNATURES_KEPT:
            del self._replays[next(iter(self._replays))]
