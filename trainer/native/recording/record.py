"""Runs a function once, and keeps all that is needed to do the same again without it."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from trainer.core.containers import children_of, map_nested
from trainer.native.graph import Graph, View, digest_of
from trainer.native.program import Bindings
from trainer.native.recording.hidden_reads import ChangedByRecording, HiddenReads
from trainer.native.recording.memory import is_strided
from trainer.native.recording.recorder import Recorder, unrecorded
from trainer.native.structure import describe, distinct, hides_tensors, take_tensors
from trainer.native.tensors import UnsupportedError
from trainer.native.tracing.trace import PythonTrace, ignore_module

for _name in ("record", "recorder", "hidden_reads", "memory", "places", "scripts"):
    ignore_module(f"trainer.native.recording.{_name}")

# It is given the recording so far and the function's result tensors. It returns the second part's results.
SecondPart = Callable[["Recording", list[Tensor]], Sequence[Tensor]]


@dataclass(eq=False)
class Recording:
    """What one run of a function did. Unless it has an `obstacle`, its graph gives the same results and changes.

    The graph stands for later runs too if it has no `impurity`, and for as long as `changed` finds nothing.
    """

    recorder: Recorder
    inputs: list[Tensor]  # the tensors that the function was given, and then those that its second part was
    value: Any = None  # what the function returned
    results: list[Tensor] = field(default_factory=list)  # the tensors in that, and then the second part's
    template: Any = None  # the value, with a slot for each tensor
    graph: Graph = field(init=False)
    impurity: str = ""
    changed_arguments: bool = False
    changed: Callable[[], str | None] = field(default=lambda: "state that was not traced")
    second_part_notes: Any = None
    input_views: list[View] = field(default_factory=list)

    @property
    def obstacle(self) -> str:
        return self.recorder.obstacle

    @property
    def bindings(self) -> Bindings:
        return self.recorder.memory.bindings

    @property
    def digest(self) -> str:
        return digest_of((self.graph.digest, self.bindings.scalars))

    def take_back(self) -> None:
        """Undoes what the run has done to lasting tensors and to the generators, and frees its own tensors."""
        self.value = None
        self.results = []
        self.inputs = []
        self.recorder.roll_back()

    def add_input(self, tensor: Tensor) -> Tensor:
        """Declares a tensor that has a storage of its own to be an input."""
        with unrecorded():
            self.input_views.append(self.recorder.memory.add(tensor))
        self.inputs.append(tensor)
        return tensor


def run_backward(
    outputs: Sequence[Tensor], gradients: Sequence[Tensor], inputs: Sequence[Tensor] | None = None
) -> tuple[Tensor | None, ...]:
    """Does what `torch.autograd.grad` does or, without `inputs`, `backward`, but keeps function modes on."""
    found: tuple[Tensor | None, ...] = _engine_run_backward(
        tuple(outputs),
        tuple(gradients),
        False,
        False,
        tuple(inputs or ()),
        allow_unreachable=True,
        accumulate_grad=not inputs,
    )
    return found


def record(
    function: Callable[[Any], Any],
    arguments: Any,
    roots: Mapping[str, Any] | None,
    recorder: Recorder,
    inputs: Sequence[Tensor] = (),
    second_part: SecondPart | None = None,
) -> Recording:
    """Calls `function(arguments)`, whose code starts from the objects in `roots`. Without those, Python is not traced.

    The tensors of `inputs` are replaced by copies, so that a tensor which the code also finds elsewhere is not mistaken
    for an input. Any other tensor in the arguments counts as external.
    """
    recording = Recording(recorder, [])
    copies = {
        id(each): recording.add_input(each.detach().clone().requires_grad_(each.requires_grad)) for each in inputs
    }
    given = map_nested(arguments, lambda each: copies.get(id(each), each)) if copies else arguments
    containers = list(_paired_containers(arguments, given))
    trace = None if roots is None else PythonTrace(roots, given)
    if trace:
        recorder.pause_trace = trace.paused
        recorder.outlives_run = trace.has_reached
        recorder.handles_generator = trace.handles_torch_generator
    second = None
    try:
        with recorder.active(), HiddenReads(recorder), trace or nullcontext():
            recording.value = function(given)
            with unrecorded():
                _take_results(recording)
            if second_part and not recorder.obstacle:
                second = (len(recorder.nodes), len(recording.inputs), len(recording.results))
                recording.results += second_part(recording, list(recording.results))
    except ChangedByRecording as why:
        recorder.roll_back()
        raise UnsupportedError(str(why)) from None
    if trace:
        recording.impurity = trace.impurity or ""
        recording.changed_arguments = trace.changed_arguments
        recording.changed = trace.guards.changed
        for owner, name, value in trace.argument_attributes:
            if isinstance(owner, list | tuple | Mapping) and not _holds_only_items(owner, name, value):
                recorder.refuse(f"it reads {name}, which is an attribute of a {type(owner).__name__} and not an item")
    if recording.changed_arguments:
        _write_back(containers, {id(copy): original for original, copy in zip(inputs, recording.inputs, strict=False)})
    if not all(each.is_cpu and is_strided(each) for each in recording.results):
        recorder.refuse("a result or a gradient is sparse")
    if not recorder.obstacle:
        results = tuple(map(recorder.memory.view, recording.results))
        memory = recorder.memory
        recording.graph = Graph(
            tuple(recorder.nodes),
            tuple(memory.buffer_bytes),
            tuple(recording.input_views),
            tuple(memory.tensors),
            results,
            second,
        )
    return recording


def _take_results(recording: Recording) -> None:
    try:
        describe(recording.value, found := list[Tensor]())
    except UnsupportedError as what:
        recording.recorder.refuse(f"its result holds {what}")
        return
    recording.template = take_tensors(recording.value, recording.results)
    assert len(recording.results) == len(distinct(found))
    if hides_tensors(recording.template):
        recording.recorder.refuse("its result holds a list or a mapping with a tensor among its attributes")


def _holds_only_items(container: Any, name: str, attribute: Any) -> bool:
    """Returns whether an attribute is the item of that name, or holds all the items. A replay is given only those."""
    items = children_of(container)
    if name in items:
        return items[name] is attribute
    is_collection = isinstance(attribute, list | tuple | Mapping)
    return is_collection and [*map(id, children_of(attribute).values())] == [*map(id, items.values())]


def _paired_containers(original: Any, copy: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each list or dict in the arguments that was copied, with its copy."""
    if copy is original or isinstance(copy, Tensor):
        return
    if isinstance(copy, list | dict):
        yield original, copy
    originals = children_of(original)
    for key, child in children_of(copy).items():
        yield from _paired_containers(originals[key], child)


def _write_back(containers: list[tuple[Any, Any]], originals: dict[int, Any]) -> None:
    """Does to the caller's lists and dicts what the function has done to their copies."""
    originals = originals | {id(copy): original for original, copy in containers}
    for original, copy in containers:
        items = {key: originals.get(id(child), child) for key, child in children_of(copy).items()}
        original.clear()
        if isinstance(original, list):
            original.extend(items.values())
        else:
            original.update(items)


@contextmanager
def without_collections() -> Iterator[None]:
    """Keeps the garbage collector off. A recording's many short-lived objects would make it walk the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def torch_settings() -> tuple[Any, ...]:
    """Returns those of torch's global settings that decide which operations some code makes."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.is_anomaly_enabled(),
    )
