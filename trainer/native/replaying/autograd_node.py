"""One native call of a module, as torch's autograd sees it."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.core.containers import map_nested
from trainer.core.errors import UsageError
from trainer.native.program import Arena, Noise, Program
from trainer.native.recording.hidden_reads import HiddenReads
from trainer.native.recording.record import Recording
from trainer.native.recording.recorder import Recorder
from trainer.native.replaying.replay import Replay
from trainer.native.structure import put_tensors, take_tensors
from trainer.native.tensors import is_eager, versions


@dataclass(frozen=True)
class ModuleCall:
    """`call(arguments)` returns the module's output, and a dict of any inner layers' outputs that are wanted too."""

    call: Callable[[Any], tuple[Any, dict[str, Tensor]]]
    arguments: Any
    noise: Callable[[], Noise]  # It is asked for only if there is dropout, and always gives the same.
    step: int
    samples: int = 1  # those of the noise
    layers: dict[str, nn.Module] = field(default_factory=dict)  # those inner layers
    unpatched: Callable[[], AbstractContextManager[None]] = nullcontext  # In it, the module is as `call` needs it.


class Gradients(NamedTuple):
    """What the second part of a module's graph takes and gives."""

    outputs: list[int]  # the results that require grad, whose gradients are its inputs
    sources: list[int | Tensor]  # for each gradient that it gives, the place of the input or else the weight
    reached_from: list[list[bool]]  # for each of those, which of `outputs` depend on it


class ModuleReplay(Replay):
    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        assert self.graph.second_part
        _, self.input_count, self.output_count = self.graph.second_part
        self.gradients: Gradients = recording.second_part_notes
        # Torch refuses a backward pass if a tensor that it has saved was changed meanwhile.
        self.saved = [each for buffer, each in self.tensors.items() if buffer in self.plan.read_in_second_part]


class ModulePass:
    """It holds an arena, with the values that the backward pass needs, until that is made or can no longer be."""

    def __init__(
        self,
        replay: ModuleReplay,
        call: ModuleCall,
        inputs: Sequence[Tensor],
        idle_arenas: list[Arena],
        on_waste: Callable[[str], None],
    ) -> None:
        """`on_waste` is given the reason if torch has to make both passes again, as it would in later steps too."""
        self._on_waste = on_waste
        self._replay = replay
        self._call = call
        self._inputs = inputs
        self._idle_arenas = idle_arenas
        self._arena: Arena | None = None
        self._noise = call.noise() if replay.has_dropout else Noise()
        self._sources = [inputs[each] if isinstance(each, int) else each for each in replay.gradients.sources]
        self._generator_states = [(each, each.get_state()) for each in replay.bindings.generators]
        self._versions: list[int] = []
        self._shared: list[tuple[Tensor, int]] = []  # the caller's inputs and outputs, with their versions
        self._originals: list[tuple[Tensor, Tensor]] = []  # what the pass has changed for good, and its earlier values

    def __del__(self) -> None:
        self._release()

    def _release(self) -> None:
        if self._arena:
            self._idle_arenas.append(self._arena)
            self._arena = None

    def run(self, checks: bool) -> tuple[Any, dict[str, Tensor]] | None:
        """Returns the module's result, or None if a check has failed and nothing has changed."""
        replay = self._replay
        try:
            self._arena = self._idle_arenas.pop()
        except IndexError:
            self._arena = Arena()
        program = replay.run(self._arena, self._inputs, self._noise, checks)
        if not program:
            return None
        if self._sources:
            self._originals = program.originals()
            self._versions = versions([*replay.saved, *self._inputs])
            outputs = _Node.apply(self, program, *self._sources)  # type: ignore[no-untyped-call]
            self._shared = [(each, each._version) for each in (*self._inputs, *map(Tensor.detach, outputs))]
        else:
            outputs = self.outputs(program)
            self._release()
        result: tuple[Any, dict[str, Tensor]] = put_tensors(replay.template, outputs.__getitem__)
        return result

    def outputs(self, program: Program) -> tuple[Tensor, ...]:
        return tuple(program.tensor(view).clone() for view in program.plan.results[: self._replay.output_count])

    def without_gradients(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [each for place, each in enumerate(outputs) if place not in self._replay.gradients.outputs]

    def backward(self, given: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        replay = self._replay
        present = [given[place] for place in replay.gradients.outputs]
        is_given = [each is not None for each in present]
        is_reached = [any(itertools.compress(reached, is_given)) for reached in replay.gradients.reached_from]
        unreached = {id(source) for source, flag in zip(self._sources, is_reached, strict=True) if not flag}
        self._require_unchanged(replay.saved, unreached)
        is_batched = any(each is not None and torch._C._functorch.is_legacy_batchedtensor(each) for each in present)
        if rewritten := self._rewritten():
            self._on_waste("its input or output is changed through .data before the backward pass")
        if rewritten or not self._arena or torch.is_grad_enabled() or is_batched or not is_eager():
            return self._by_torch(given, unreached, rewritten)
        program = replay.program(self._arena)
        for view, gradient in zip(replay.graph.inputs[replay.input_count :], present, strict=True):
            program.tensor(view).copy_(0 if gradient is None else gradient)  # type: ignore[arg-type]
        has_run = program.run(program.plan.first_end, program.plan.end, self._noise)
        results = zip(program.plan.results[replay.output_count :], is_reached, strict=True)
        gradients = [program.tensor(view).clone() if flag else None for view, flag in results]
        self._release()
        return gradients if has_run else self._by_torch(given, unreached, {})

    def _rewritten(self) -> dict[int, Tensor]:
        """Returns the earlier values of the inputs and outputs that have changed unseen by autograd, by their places.

        Torch's backward pass would read their new values.
        """
        if not self._arena:
            return {}
        replay = self._replay
        program = replay.program(self._arena)
        views = (*replay.graph.inputs[: replay.input_count], *program.plan.results[: replay.output_count])
        found = {}
        for place, (view, (live, version)) in enumerate(zip(views, self._shared, strict=True)):
            ours = program.tensor(view)
            is_comparable = live._version == version and (live.shape, live.dtype) == (ours.shape, ours.dtype)
            if is_comparable and not (live.equal(ours) or live.allclose(ours, 0, 0, equal_nan=True)):
                found[place] = ours.clone()
        return found

    def _require_unchanged(self, tensors: Sequence[Tensor], unreached: set[int]) -> None:
        """Raises as torch does if one of the tensors, which are the first of those with noted versions, has changed."""
        for tensor, now, before in zip(tensors, versions(tensors), self._versions, strict=False):
            if now != before and id(tensor) not in unreached:
                what = f"a tensor of shape {tuple(tensor.shape)}"
                raise RuntimeError(f"{what} is needed for the gradient, and has been modified by an inplace operation")

    def _by_torch(
        self, given: Sequence[Tensor | None], unreached: set[int], rewritten: dict[int, Tensor]
    ) -> Sequence[Tensor | None]:
        """Makes both passes again in torch, with the same masks. That can be repeated, and differentiated."""
        self._require_unchanged([*self._replay.saved, *self._inputs], unreached)
        with self._call.unpatched():
            change = self._replay.changed()
        if change:
            raise UsageError(
                f'{change} has changed between a forward pass and a second backward pass; use engine = "torch"'
            )
        if is_differentiated := torch.is_grad_enabled():
            self._on_waste("its gradient is differentiated again")
        with torch.enable_grad():
            # A weight that an input was computed from must get only this module's share of the gradient.
            gates = {id(each): _Gate.apply(each) for each in self._inputs if each.requires_grad}  # type: ignore[no-untyped-call]
            earlier = {id(each): rewritten[place] for place, each in enumerate(self._inputs) if place in rewritten}
            for key in earlier.keys() & gates.keys():
                gates[key].data.copy_(earlier[key])
            inputs = earlier | gates
            outputs = self._outputs_by_torch(map_nested(self._call.arguments, lambda each: inputs.get(id(each), each)))
            made_again = [*(inputs.get(id(each)) for each in self._inputs), *outputs]
            for place in rewritten:
                made_again[place].data.copy_(self._shared[place][0].data)  # type: ignore[union-attr]
            pairs = [
                (outputs[place], given[place]) for place in self._replay.gradients.outputs if given[place] is not None
            ]
            sources = [gates.get(id(each), each) for each in self._sources]
            with _Gate.closed(gates.values()):
                return torch.autograd.grad(
                    [output for output, _ in pairs],
                    sources,
                    [gradient for _, gradient in pairs],
                    retain_graph=True,
                    create_graph=is_differentiated,
                    allow_unused=True,
                )

    def _outputs_by_torch(self, arguments: Any) -> list[Tensor]:
        """Calls the module in the state that the native pass found, and then puts the present state back."""
        present_values = [(live, live.clone()) for live, _ in self._originals]
        present_states = [(each, each.get_state()) for each, _ in self._generator_states]
        _restore(self._originals, self._generator_states)
        try:
            recorder = Recorder(self._noise)
            with self._call.unpatched(), recorder.active(), HiddenReads(recorder):
                result = self._call.call(arguments)
        finally:
            _restore(present_values, present_states)
        take_tensors(result, outputs := list[Tensor]())
        return outputs


def _restore(values: list[tuple[Tensor, Tensor]], states: list[tuple[torch.Generator, Tensor]]) -> None:
    for live, value in values:
        live.copy_(value)
    for generator, state in states:
        generator.set_state(state)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: ModulePass, program: Program, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.run = run
        outputs = run.outputs(program)
        constant = run.without_gradients(outputs)
        # Torch frees what is saved, and so refuses a second backward pass. Separate outputs may each have one.
        ctx.has_one_output = len(outputs) - len(constant) == 1
        ctx.save_for_backward(torch.empty(0))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*constant)
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        if ctx.has_one_output:
            _ = ctx.saved_tensors
        if all(each is None for each in given):
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *ctx.run.backward(given)


class _Gate(torch.autograd.Function):
    """Passes a tensor on. While it is closed, no gradient goes back through it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.is_closed = False
        ctx.set_materialize_grads(False)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return None if ctx.is_closed else gradient

    @staticmethod
    @contextmanager
    def closed(outputs: Collection[Any]) -> Iterator[None]:
        for each in outputs:
            each.grad_fn.is_closed = True
        try:
            yield
        finally:
            for each in outputs:
                each.grad_fn.is_closed = False
