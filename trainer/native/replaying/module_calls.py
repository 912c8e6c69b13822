"""Replays a module's forward and backward passes as one node of torch's autograd."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import find_nested
from trainer.native.graph import View
from trainer.native.program import Arena
from trainer.native.recording.record import Recording, record, run_backward
from trainer.native.recording.recorder import Recorder, unrecorded
from trainer.native.replaying.autograd_node import Gradients, ModuleCall, ModulePass, ModuleReplay
from trainer.native.replaying.replay import ReplayCache, Signature
from trainer.native.replaying.retrace_limit import RetraceLimit
from trainer.native.replaying.review import passes_review
from trainer.native.structure import Slot
from trainer.native.tensors import UnsupportedError, is_eager, versions
from trainer.native.timing import is_timing
from trainer.native.tracing.trace import ignore_module

ignore_module(__name__)


class ModuleCalls:
    """The first call of each kind is a trial on the real tensors. Its result stands if no replay is possible.

    If it can, running it again does no harm. So it is then recorded on tensors cut off from the caller's graph.
    A module with fewer than `least_nodes` operations is left to torch.
    """

    def __init__(self, module: nn.Module, limit: RetraceLimit, is_repeatable: bool, least_nodes: int = 0) -> None:
        """With `is_repeatable`, which calls run natively does not depend on what the process has done before."""
        self.limit = limit
        self._module = module
        self._is_repeatable = is_repeatable
        self._least_nodes = least_nodes
        self._cache = ReplayCache()
        self._tried: set[str] = set()  # the signatures that have had a trial in this process
        self._idle_arenas: list[Arena] = []

    def __call__(self, call: ModuleCall) -> tuple[Any, bool] | None:
        """Returns the call's result and whether it was native, or None if the caller is to make it with torch."""
        if self.limit.obstacle or not can_replay_now():
            return None
        try:
            signature = Signature(call.arguments, call.samples, "its input")
            was_admitted = signature.name in self.limit.digests
            # Torch makes a first call, which may fill caches.
            if not self.limit.admits(signature.name, call.step, least_sightings=int(self._is_repeatable)):
                return None
            return self._replay_or_record(call, signature, was_admitted)
        except UnsupportedError as why:
            self.limit.give_up(str(why))
            return None

    def _replay_or_record(self, call: ModuleCall, signature: Signature, was_admitted: bool) -> tuple[Any, bool] | None:
        key = (signature.structure, *call.layers)
        for replay in self._cache.current(key):
            assert isinstance(replay, ModuleReplay)
            record_again = functools.partial(self._record, call, None, signature)
            if replay.is_due and not passes_review(replay, call.noise() if replay.has_dropout else None, record_again):
                self._cache.drop(replay)
                self.limit.excuse(signature.name, replay.digest)
            elif result := self._pass(replay, call, signature).run(checks=True):
                self._cache.keep(key, replay)
                self.limit.count_replay(signature.name, replay.digest, call.step)
                return result, True

        trial = self._trial(call, signature)
        is_first_trial = signature.name not in self._tried
        self._tried.add(signature.name)
        was_pure = self._is_repeatable and was_admitted and signature.name not in self.limit.impure_in_a_row
        if trial.impurity and not trial.obstacle and was_pure and is_first_trial:
            trial.recorder.roll_back()  # The run has been resumed, and the call has only filled caches.
            trial = self._trial(call, signature)
        # A run that is resumed here fills its caches now, so this trial decides nothing in an unbroken run either.
        is_too_early = self._is_repeatable and not was_admitted
        if trial.obstacle or (trial.impurity and self._is_repeatable and was_admitted):
            self.limit.give_up(trial.obstacle or trial.impurity)
        elif trial.impurity:
            self.limit.count_impure(signature.name, call.step, trial.impurity)
        if trial.obstacle or trial.impurity or is_too_early:
            return trial.value, False
        trial.recorder.roll_back()
        # A checkpoint first runs without gradients, and then has torch draw the same masks again.
        has_own_masks = trial.recorder.has_met_dropout and torch.is_grad_enabled()
        del trial

        recorder = Recorder(call.noise() if has_own_masks else None, finds_places=is_timing())
        replay = ModuleReplay(self._record(call, self._roots(call), signature, recorder))
        self.limit.count_recording(signature.name, replay.digest, call.step, self._cache.last_change)
        self._cache.keep(key, replay)
        result = self._pass(replay, call, signature).run(checks=False)
        return result and (result, True)

    def _pass(self, replay: ModuleReplay, call: ModuleCall, signature: Signature) -> ModulePass:
        return ModulePass(replay, call, signature.inputs, self._idle_arenas, self._on_waste)

    def _on_waste(self, reason: str) -> None:
        if self._is_repeatable:
            self.limit.give_up(reason)

    def _roots(self, call: ModuleCall) -> dict[str, Any]:
        return {"the network": self._module, "the layers": call.layers}

    def _trial(self, call: ModuleCall, signature: Signature) -> Recording:
        if any(each._backward_hooks or each._backward_pre_hooks for each in self._module.modules()):
            raise UnsupportedError("a layer has a backward hook")
        before = versions(signature.inputs)
        trial = record(call.call, call.arguments, self._roots(call), Recorder(None))
        refuse = trial.recorder.refuse
        if trial.changed_arguments or versions(signature.inputs) != before:
            refuse("it changes what it is given")
        if trial.recorder.has_tensor_hook or any(leaf._backward_hooks for leaf in trial.recorder.memory.leaves):
            refuse("a tensor has a gradient hook")
        if not trial.obstacle:
            outputs = [trial.results[slot.place] for slot in set(find_nested(trial.template[0], Slot))]
            if any(view.buffer in trial.graph.externals for view in trial.graph.results):
                refuse("it returns a view of its input or of a weight")
            if _are_linked(outputs):
                refuse("one of its outputs is made from another")
            if _overlap([trial.recorder.memory.view(each) for each in outputs]):
                refuse("two of its outputs share their memory")
            if len(trial.graph.nodes) < self._least_nodes:
                refuse("it has too few operations to be faster natively")
        return trial

    def _record(
        self, call: ModuleCall, roots: dict[str, Any] | None, signature: Signature, recorder: Recorder
    ) -> Recording:
        recording = record(call.call, call.arguments, roots, recorder, signature.inputs, _record_backward)
        recorder.roll_back()
        recorder.refuse_outer_graphs()
        if recording.obstacle or recording.impurity:
            raise UnsupportedError(recording.obstacle or recording.impurity)
        return recording


def can_replay_now() -> bool:
    """It cannot under one of torch's modes, or in a checkpoint, whose two runs must save the same tensors."""
    is_in_backward = torch._C._current_graph_task_id() != -1
    may_be_recomputed = is_in_backward or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return is_eager() and not torch._C._len_torch_function_stack() and not may_be_recomputed


def _overlap(views: list[View]) -> bool:
    """Returns whether two of the views have an element in common."""
    for first, second in itertools.combinations(views, 2):
        if first.buffer != second.buffer or not (first.numel and second.numel):
            continue
        if first.dtype is not second.dtype:
            return True
        is_covered = torch.zeros(max(first.end, second.end), dtype=torch.bool, device="cpu")
        is_covered.as_strided(first.shape, first.strides, first.offset).fill_(True)
        if is_covered.as_strided(second.shape, second.strides, second.offset).any():
            return True
    return False


def _are_linked(outputs: list[Tensor]) -> bool:
    """Returns whether one output lies on the way to another. Its gradient would then lack that other's share."""
    differentiable = [each for each in outputs if each.grad_fn]
    if len(differentiable) < 2:
        return False
    edges = {edge for output in differentiable for node in _graph_nodes(output) for edge in node.next_functions}
    return any((each.grad_fn, each.output_nr) in edges for each in differentiable)


def _record_backward(recording: Recording, outputs: list[Tensor]) -> list[Tensor]:
    """Runs the backward pass of all the outputs that require grad, and notes what it reaches."""
    with unrecorded():
        differentiable = [place for place, each in enumerate(outputs) if each.requires_grad]
        inputs = [each for each in recording.inputs if each.requires_grad]
        sources = [*inputs, *recording.recorder.memory.leaves]
        reached = [
            {getattr(node, "variable", None) for node in _graph_nodes(outputs[place])} for place in differentiable
        ]
        given = [recording.add_input(torch.zeros_like(outputs[place])) for place in differentiable]
    gradients = (
        run_backward([outputs[place] for place in differentiable], given, sources) if differentiable and sources else []
    )
    with unrecorded():
        found = [
            (source, gradient) for source, gradient in zip(sources, gradients, strict=False) if gradient is not None
        ]
        numbers = {each: place for place, each in enumerate(recording.inputs)}
        recording.second_part_notes = Gradients(
            differentiable,
            [numbers.get(source, source) for source, _ in found],
            [[source in each for each in reached] for source, _ in found],
        )
    return [gradient for _, gradient in found]


def _graph_nodes(output: Tensor) -> set[Any]:
    """Returns the nodes of autograd that a tensor's gradient passes through."""
    seen: set[Any] = set()
    waiting = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [edge[0] for edge in node.next_functions]
    return seen
