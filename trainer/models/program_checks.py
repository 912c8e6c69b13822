"""Holds an exported program against its model, on batches of several sizes and rows of several lengths."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from trainer.core.containers import inside, map_tensors

TOLERANCE = 1e-4
_MOST_PROBED = 1025  # rows in a batch, or tokens in a row


@dataclass(frozen=True)
class Probe:
    """A batch to compare on. A file may turn down one that is not `required`, but must not get it wrong."""

    inputs: Any
    text: str
    required: bool = False
    is_other_length: bool = False


def with_rows(inputs: Any, count: int) -> Any:
    return map_tensors(lambda tensor: tensor[torch.arange(count) % len(tensor)], inputs)


def is_tokens(tensor: Tensor) -> bool:
    """Whole numbers in rows are tokens, or a mask of them, of which there may be any number."""
    return tensor.ndim == 2 and not tensor.is_floating_point()


def _lengthened(inputs: Any, by: int) -> Any:
    def changed(tensor: Tensor) -> Tensor:
        return tensor[:, torch.arange(max(1, tensor.shape[1] + by)) % tensor.shape[1]] if is_tokens(tensor) else tensor

    return map_tensors(changed, inputs)


def has_free_length(program: ExportedProgram) -> bool:
    """Whether tracing has left the length of some input open."""
    inputs = (
        node for node in program.graph.find_nodes(op="placeholder") if node.name in program.graph_signature.user_inputs
    )
    lengths = (length for node in inputs for length in node.meta["val"].shape[1:2])
    return any(isinstance(length, torch.SymInt) and not length.node.expr.is_number for length in lengths)


def _sizes_in_guards(program: ExportedProgram, axis: int) -> set[int]:
    """Returns the sizes around each number that the network's code has compared the size of this axis with."""
    guards = [guard for guard in program._guards_code if f".size()[{axis}]" in guard]
    numbers = {int(number) for guard in guards for number in re.findall(r"(?<![\w\[.])\d+", guard)}
    return {size for number in numbers for size in (number - 1, number, number + 1) if 0 < size <= _MOST_PROBED}


def probes_for(example: Any, program: ExportedProgram, has_any_length: bool) -> Iterator[Probe]:
    yield Probe(example, "the example", required=True)
    yield Probe(with_rows(example, 1), "one row", required=True)
    for count in sorted(_sizes_in_guards(program, 0)):
        yield Probe(with_rows(example, count), f"{count} rows")
    own = next((tensor.shape[1] for tensor in inside(example, Tensor) if is_tokens(tensor)), 0)
    if own and has_any_length:
        for length in sorted(
            {1, 2, own - 1, own + 1, min(2 * own + 1, own + 64), *_sizes_in_guards(program, 1)} - {0, own}
        ):
            yield Probe(
                _lengthened(with_rows(example, 2), length - own), f"rows of length {length}", is_other_length=True
            )


def gap(result: Tensor, wanted: Tensor, unit: float | None = None, tolerance: float = TOLERANCE) -> float | None:
    """Returns the largest difference if it is too large, as a share of `unit`, which is by default the largest value.

    Values near 0 may be the rest of a cancellation, so below 1 they get more room, up to a hundredth of their size.
    """
    if result.shape != wanted.shape:
        return float("inf")
    result, wanted = result.double(), wanted.double()
    if not wanted.numel():
        return None
    largest = float(wanted.nan_to_num(0, 0, 0).abs().max())
    allowed = tolerance * (unit or max(largest, min(1.0, 100 * largest))) + 1e-15 * largest
    is_same = (result == wanted) | (result.isnan() & wanted.isnan())
    error = float((result - wanted).abs().masked_fill(is_same, 0).max())
    return None if error <= allowed else error


def first_failure(
    probes: Iterator[Probe], ours: Callable[[Any], Tensor], file: Callable[[Any], Tensor], unit: float | None
) -> tuple[Probe, float] | None:
    for probe in probes:
        try:
            wanted, result = ours(probe.inputs), file(probe.inputs)
        except Exception:  # the model and each runtime have errors of their own
            if probe.required:
                raise
            continue
        if (error := gap(result, wanted, unit)) is not None:
            return probe, error
    return None
