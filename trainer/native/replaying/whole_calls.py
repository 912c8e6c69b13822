"""Replays a whole function, such as a loss with its backward pass, in the place of calling it."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trainer.core.errors import RunError
from trainer.native import core
from trainer.native.program import Arena, Noise, Program
from trainer.native.recording.caches import bind_filled_caches
from trainer.native.recording.record import Recording, record, without_collections
from trainer.native.recording.recorder import Recorder
from trainer.native.replaying.replay import Replay, ReplayCache, Signature
from trainer.native.replaying.retrace_limit import RetraceLimit
from trainer.native.replaying.review import agrees, passes_review, sample_of
from trainer.native.structure import put_tensors
from trainer.native.tensors import UnsupportedError
from trainer.native.timing import is_timing

_SHARED_MEMORY = "it changes a tensor of a batch whose tensors share memory"
_WORTH_TRIMMING = 8 << 20  # bytes
FAULT = "a native result differs from torch's, which is a fault of ours that we would like to hear of"


@dataclass(frozen=True)
class Function:
    """`call(arguments)` returns a dict. Its code starts from `roots`."""

    call: Callable[[Any], dict[str, Any]]
    roots: Mapping[str, Any]
    key: Hashable = None  # It tells apart calls that keep different results, but compute the same.
    own_leaves: Collection[Tensor] = ()  # the tensors whose `grad` it finds empty and leaves empty
    may_change_arguments: bool = False  # True if nothing else will ever see the lists and dicts that it is given.


class Outcome:
    """What a call has returned. A replay's tensors are in its arena, and last only until the next one."""

    def __init__(self, values: dict[str, Any], replay: Replay | None = None, program: Program | None = None) -> None:
        self._values = values
        self.replay = replay  # None unless it can be used again
        self.program = program

    def borrow(self, name: str) -> Any:
        value = self._values[name]
        return put_tensors(value, self._tensor_at) if self.program and value is not None and value != {} else value

    def borrow_list(self, name: str) -> list[Tensor | None]:
        """Does what `borrow` does, and faster, for a list of tensors and Nones."""
        return (
            [each and self._tensor_at(each.place) for each in self._values[name]]
            if self.program
            else list(self._values[name])
        )

    def copy(self, name: str) -> Any:
        value = self._values[name]
        return (
            put_tensors(value, lambda at: self._tensor_at(at).clone()) if self.program and value is not None else value
        )

    def _tensor_at(self, place: int) -> Tensor:
        assert self.program
        return self.program.tensor(self.program.plan.results[place])


class WholeCalls:
    """A call that has to be recorded is then taken back and replayed, so its bits are those of any other replay.

    Its Python runs only once either way. Check `limit.obstacle` after each call. After `UnsupportedError`, nothing
    has changed, and torch is to make the call.
    """

    def __init__(self, limit: RetraceLimit, is_training: bool) -> None:
        self.limit = limit
        self.arena = Arena()
        self._cache = ReplayCache()
        # Outside training, dropout is torch's, and so is the result of a call that has side effects.
        self._is_training = is_training

    def forget(self) -> None:
        self._cache = ReplayCache()

    def begin_fit(self, limit: RetraceLimit) -> None:
        """Has each recording reviewed before it is used again, since anything may have happened meanwhile."""
        self.limit = limit
        self._cache.request_reviews()

    def __call__(self, function: Function, arguments: Any, signature: Signature, noise: Noise, step: int) -> Outcome:
        key = (signature.structure, function.key)
        own_noise = noise if self._is_training else None
        record_with = functools.partial(record, function.call, arguments, inputs=signature.inputs)
        for replay in self._cache.current(key):
            if replay.plan.changed_inputs and signature.shares_memory():
                continue
            if replay.is_due and not passes_review(replay, own_noise, functools.partial(record_with, None)):
                self._cache.drop(replay)
                self.limit.excuse(signature.name, replay.digest)
            elif program := replay.run(self.arena, signature.inputs, noise):
                replay.keep_changed_inputs(program, signature.inputs)
                self._cache.keep(key, replay)
                self.limit.count_replay(signature.name, replay.digest, step)
                return Outcome(replay.template, replay, program)

        if self.arena.size > _WORTH_TRIMMING:
            self.arena.release()  # Torch needs as much memory again.
        with without_collections():
            recording = record_with(function.roots, Recorder(own_noise, finds_places=self._is_training and is_timing()))
            outcome = self._use_recording(recording, function, signature, noise, step)
            del recording
        if outcome.replay:
            self._cache.keep(key, outcome.replay)
        return outcome

    def _use_recording(
        self, recording: Recording, function: Function, signature: Signature, noise: Noise, step: int
    ) -> Outcome:
        """Counts a new recording, and makes its call natively if that can be done."""
        if self._is_training:
            recording.recorder.refuse_outer_graphs()
        pinned = self._check_side_effects(recording, function, signature)
        if recording.obstacle or (recording.impurity and not self._is_training):
            self.limit.give_up(recording.obstacle or recording.impurity)
            _keep_changed_inputs(recording, signature)
            return Outcome(recording.value)
        is_new = True
        if recording.impurity:
            self.limit.count_impure(signature.name, step, recording.impurity)
        else:
            is_new = self.limit.count_recording(signature.name, recording.digest, step, self._cache.last_change)
        expected = sample_of(recording.results) if is_new else None
        recording.take_back()
        if recording.impurity and not bind_filled_caches(recording):
            expected = None
        replay = Replay(recording, is_whole_step=self._is_training)
        replay.pinned_gradients = pinned if self._is_training else []  # Only training adds to gradients.
        program = self._replay_instead(recording, replay, signature, noise, expected)
        can_be_kept = not recording.impurity and program.plan is replay.plan
        return Outcome(replay.template, replay if can_be_kept else None, program)

    @staticmethod
    def _check_side_effects(
        recording: Recording, function: Function, signature: Signature
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Adds what the trace cannot know to the recording's verdict. Returns the gradients that must stay in place."""
        if recording.changed_arguments and not function.may_change_arguments:
            recording.recorder.refuse("it changes the batch's list or dict")
        own = set(function.own_leaves)
        pinned = [(leaf, gradient) for leaf, gradient in recording.recorder.memory.leaves.items() if leaf not in own]
        if any(leaf.grad is not gradient for leaf, gradient in pinned):
            recording.impurity = recording.impurity or "it leaves a new gradient in a tensor that no optimizer trains"
        if any(each._version for each in recording.inputs) and signature.shares_memory():
            if not (recording.impurity or recording.obstacle or recording.changed_arguments):  # It can be run again.
                recording.take_back()
                raise UnsupportedError(_SHARED_MEMORY)
            recording.recorder.refuse(_SHARED_MEMORY)
        return pinned

    def _replay_instead(
        self, recording: Recording, replay: Replay, signature: Signature, noise: Noise, expected: list[Tensor] | None
    ) -> Program:
        """Makes the recorded call natively, and compares a sample. Python has had its values, so none is checked."""
        if replay.plan.arena_bytes > _WORTH_TRIMMING:
            core.trim_heap()  # What torch has freed would otherwise stay resident beside the arena.
        program = replay.run(self.arena, signature.inputs, noise, checks=False)
        if not program:  # Rounding can change a size that depends on the data. Torch's kernels give the recorded one.
            program = Replay(recording, uses_rules=False).run(self.arena, signature.inputs, noise, checks=False)
        if not program or (expected is not None and not agrees(sample_of(program.results()), expected)):
            if program:
                program.undo()
            if recording.impurity:  # The code cannot simply be run again.
                raise RunError(f'{FAULT}. Until it is mended, set engine = "torch"')
            raise UnsupportedError(FAULT)
        replay.keep_changed_inputs(program, signature.inputs)
        return program


def _keep_changed_inputs(recording: Recording, signature: Signature) -> None:
    for original, copy in zip(signature.inputs, recording.inputs, strict=True):
        if copy._version:
            original.detach().copy_(copy.detach())
