"""Writes a traced program as an ONNX or a `torch.export` file, and opens that file again to be checked."""

import io
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError, import_extra
from trainer.models.program_checks import input_placeholders
from trainer.storage.output_files import PRODUCER, first_bytes

Runner = Callable[[Mapping[str, Tensor]], Tensor]  # It runs an exported file on inputs that are given by name.
_MAX_ONNX_BYTES = 1.5 * 2**30


def is_exported(path: Path) -> bool:
    """Returns whether this package wrote the file, in either format, so that it may be overwritten."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return f"archive/extra/{PRODUCER}" in archive.namelist()
    # In ONNX, the second field is the producer's name.
    return first_bytes(path, 64)[2:].startswith(bytes([0x12, len(PRODUCER)]) + PRODUCER.encode())


def _remove_private_data(program: ExportedProgram) -> None:
    """Removes what tracing has kept of the example's rows, and of each operation's place in the source files."""
    # Zeros take the example's place, because torch checks no guards in a program that has no example.
    program.example_inputs = map_tensors(torch.zeros_like, program.example_inputs)
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)


def _length_limits(program: ExportedProgram) -> list[tuple[int, int]]:
    """Returns the shortest and longest row of each input that the trace holds for, where 0 is no limit."""
    limits = []
    for tensor in input_placeholders(program):
        length: Any = tensor.shape[1] if tensor.ndim > 1 else 0
        span = program.range_constraints.get(length.node.expr) if isinstance(length, torch.SymInt) else None
        shortest = int(span.lower) if span and span.lower > 2 else 0  # torch assumes that any size is at least 2.
        longest = int(span.upper) if span and span.upper < 2**31 else 0
        limits.append((shortest, longest))
    return limits


def _enforce_limits(graph: Any, limits: list[tuple[int, int]]) -> None:
    """Makes the ONNX graph fail on an input whose length is outside its limits.

    ONNX has no assertions, so such a length becomes an index that is out of range, in a node that is named after the
    rule.
    """
    ir = import_extra("onnxscript").ir
    tape = ir.tape.Tape()

    def constant(values: Any, dtype: Any = ir.DataType.INT64) -> Any:
        return tape.op("Constant", [], {"value": ir.tensor(values, dtype=dtype)})

    result = output = graph.outputs[0]
    for given, (shortest, longest) in zip(graph.inputs, limits, strict=True):
        if shortest or longest:
            length = tape.op("Shape", [given], {"start": 1, "end": 2})
            allowed = tape.op("Clip", [length, constant(shortest), constant(longest or 2**31)])
            excess = tape.op("Abs", [tape.op("Sub", [length, allowed])])
            name = f"the length of {given.name} must be from {shortest or 1}"
            if longest:
                name += f" to {longest}"
            zero = tape.op("Gather", [constant([0], output.dtype), excess], name=name)
            result = tape.op("Add", [result, zero])
    if result is not output:
        result.name = output.name
        result.type = output.type
        result.shape = output.shape
        output.name = "unchecked"
        graph.extend(tape.nodes)
        graph.outputs[0] = result


def write_onnx(program: ExportedProgram, names: list[str], metadata: dict[str, str], path: Path) -> Runner:
    """Writes the program as ONNX, with inputs called `names`, and returns a function that runs the written file."""
    if sum(tensor.nbytes for tensor in program.state_dict.values()) > _MAX_ONNX_BYTES:
        raise UsageError("an ONNX file holds up to 1.5 GiB of weights; use --format torch or hf")
    _remove_private_data(program)
    limits = _length_limits(program)
    outputs = ["predictions", "probabilities"][: len(program.graph_signature.user_outputs)]
    onnx_program: Any = torch.onnx.export(program, input_names=names, output_names=outputs, verbose=False)
    for node in onnx_program.model.graph.all_nodes():
        node.metadata_props.clear()
    _enforce_limits(onnx_program.model.graph, limits)
    onnx_program.model.producer_name = PRODUCER
    onnx_program.model.producer_version = None
    onnx_program.model.metadata_props.update(metadata)
    onnx_program.save(path, external_data=False)
    runtime = import_extra("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Otherwise it would print an error for each length that it rejects.
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    used = [each.name for each in session.get_inputs()]
    return lambda given: torch.from_numpy(session.run(None, {name: given[name].numpy() for name in used})[0])


def write_torch(program: ExportedProgram, names: list[str], metadata: dict[str, str], path: Path) -> Runner:
    """Writes the program with `torch.export.save`, and returns a function that runs the written file."""
    _remove_private_data(program)
    with io.BytesIO() as buffer:  # torch's own writer aborts the process if the disk is full.
        torch.export.save(program, buffer, extra_files=metadata | {PRODUCER: ""})
        path.write_bytes(buffer.getvalue())
    with path.open("rb") as file:
        module = torch.export.load(file).module()
    return lambda given: tree_leaves(module(*(given[name] for name in names)))[0]
