"""Compares an exported program with its model, on batches of several sizes and rows of several lengths."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from trainer.core.containers import find_nested, map_tensors

TOLERANCE = 1e-4
_MAX_PROBED_SIZE = 1025  # This limits the rows in a batch, and the tokens in a row.


@dataclass(frozen=True)
class Probe:
    """A batch to compare on. An exported file may reject one that is not `required`, but must not get it wrong."""

    inputs: Any
    description: str
    required: bool = False
    is_other_length: bool = False


def with_rows(inputs: Any, count: int) -> Any:
    """Returns the batch cut or repeated to `count` rows."""
    return map_tensors(lambda tensor: tensor[torch.arange(count) % len(tensor)], inputs)


def is_tokens(tensor: Tensor) -> bool:
    """Returns whether the tensor is rows of integers, which are taken as tokens or a mask, of any length."""
    return tensor.ndim == 2 and not tensor.is_floating_point()


def _lengthened(inputs: Any, by: int) -> Any:
    """Returns the batch with each row of tokens `by` longer, through repetition, or shorter if `by` is negative."""

    def resize(tensor: Tensor) -> Tensor:
        if not is_tokens(tensor):
            return tensor
        length = tensor.shape[1]
        return tensor[:, torch.arange(max(1, length + by)) % length]

    return map_tensors(resize, inputs)


def input_placeholders(program: ExportedProgram) -> list[Any]:
    """Returns the fake tensor that tracing made for each of the program's inputs, whose sizes may be symbolic."""
    nodes = program.graph.find_nodes(op="placeholder")
    return [node.meta["val"] for node in nodes if node.name in program.graph_signature.user_inputs]


def has_free_length(program: ExportedProgram) -> bool:
    """Returns whether tracing has left the length of some input dynamic."""
    lengths = [tensor.shape[1] for tensor in input_placeholders(program) if tensor.ndim > 1]
    return any(isinstance(length, torch.SymInt) and not length.node.expr.is_number for length in lengths)


def _sizes_in_guards(program: ExportedProgram, axis: int) -> set[int]:
    """Returns the sizes around each number that the network's code has compared the size of this axis with."""
    guards = [guard for guard in program._guards_code if f".size()[{axis}]" in guard]
    numbers = {int(number) for guard in guards for number in re.findall(r"(?<![\w\[.])\d+", guard)}
    return {size for number in numbers for size in (number - 1, number, number + 1) if 0 < size <= _MAX_PROBED_SIZE}


def probes_for(example: Any, program: ExportedProgram, has_any_length: bool) -> Iterator[Probe]:
    """Yields the example, and batches of the other sizes and lengths at which the trace is likeliest to be wrong."""
    yield Probe(example, "the example", required=True)
    yield Probe(with_rows(example, 1), "one row", required=True)
    for count in sorted(_sizes_in_guards(program, 0)):
        yield Probe(with_rows(example, count), f"{count} rows")
    length = next((tensor.shape[1] for tensor in find_nested(example, Tensor) if is_tokens(tensor)), 0)
    if length and has_any_length:
        much_longer = min(2 * length + 1, length + 64)
        candidates = {1, 2, length - 1, length + 1, much_longer, *_sizes_in_guards(program, 1)}
        for other in sorted(candidates - {0, length}):
            inputs = _lengthened(with_rows(example, 2), other - length)
            yield Probe(inputs, f"rows of length {other}", is_other_length=True)


def excess_error(
    result: Tensor, wanted: Tensor, unit: float | None = None, tolerance: float = TOLERANCE
) -> float | None:
    """Returns the largest difference if it exceeds `tolerance` times `unit`, or else None.

    By default `unit` is the largest wanted value. Values near 0 may be what is left of a cancellation, so below 1 they
    get more room, up to a hundredth of their size.
    """
    if result.shape != wanted.shape:
        return float("inf")
    result = result.double()
    wanted = wanted.double()
    if not wanted.numel():
        return None
    largest = float(wanted.nan_to_num(0, 0, 0).abs().max())
    allowed = tolerance * (unit or max(largest, min(1.0, 100 * largest))) + 1e-15 * largest
    is_same = (result == wanted) | (result.isnan() & wanted.isnan())
    error = float((result - wanted).abs().masked_fill(is_same, 0).max())
    return None if error <= allowed else error


def first_failure(
    probes: Iterator[Probe], run_model: Callable[[Any], Tensor], run_file: Callable[[Any], Tensor], unit: float | None
) -> tuple[Probe, float] | None:
    """Returns the first probe on which the exported file differs from the model, and by how much."""
    for probe in probes:
        try:
            wanted = run_model(probe.inputs)
            result = run_file(probe.inputs)
        except Exception:  # The model and each runtime have their own types of error.
            if probe.required:
                raise
            continue
        if (error := excess_error(result, wanted, unit)) is not None:
            return probe, error
    return None
