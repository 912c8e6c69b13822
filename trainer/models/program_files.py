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

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError, import_extra
from trainer.storage.outputs import PRODUCER, first_bytes

Runner = Callable[[Mapping[str, Tensor]], Tensor]  # from a file's inputs, by name, to its predictions
_MOST_ONNX_BYTES = 1.5 * 2**30


def is_exported(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return f"archive/extra/{PRODUCER}" in archive.namelist()
    # In ONNX, the second field is the producer's name.
    return first_bytes(path, 64)[2:].startswith(bytes([0x12, len(PRODUCER)]) + PRODUCER.encode())


def _forget_origin(program: ExportedProgram) -> None:
    """Tracing keeps the example's rows, and each operation's place in the source files."""
    program.example_inputs = map_tensors(torch.zeros_like, program.example_inputs)  # without any, no guard is checked
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)


def _length_limits(program: ExportedProgram) -> list[tuple[int, int]]:
    """Returns the shortest and longest row of each input that the trace holds for, where 0 is no limit."""
    limits = []
    for node in program.graph.find_nodes(op="placeholder"):
        if node.name in program.graph_signature.user_inputs:
            length: Any = node.meta["val"].shape[1] if node.meta["val"].ndim > 1 else 0
            span = program.range_constraints.get(length.node.expr) if isinstance(length, torch.SymInt) else None
            shortest = int(span.lower) if span and span.lower > 2 else 0  # torch assumes 2 of any size
            limits.append((shortest, int(span.upper) if span and span.upper < 2**31 else 0))
    return limits


def _enforce_limits(graph: Any, limits: list[tuple[int, int]]) -> None:
    """ONNX has no assertions, so a length outside its limits becomes an index that is out of range."""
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
            name = f"the length of {given.name} must be from {shortest or 1}" + f" to {longest}" * bool(longest)
            result = tape.op("Add", [result, tape.op("Gather", [constant([0], output.dtype), excess], name=name)])
    if result is not output:
        result.name, result.type, result.shape = output.name, output.type, output.shape
        output.name = "unchecked"
        graph.extend(tape.nodes)
        graph.outputs[0] = result


def write_onnx(program: ExportedProgram, names: list[str], metadata: dict[str, str], path: Path) -> Runner:
    if sum(tensor.nbytes for tensor in program.state_dict.values()) > _MOST_ONNX_BYTES:
        raise UsageError("an ONNX file holds up to 1.5 GiB of weights; use --format torch or hf")
    _forget_origin(program)
    limits = _length_limits(program)
    made: Any = torch.onnx.export(program, input_names=names, output_names=["predictions"], verbose=False)
    for node in made.model.graph.all_nodes():
        node.metadata_props.clear()
    _enforce_limits(made.model.graph, limits)
    made.model.producer_name, made.model.producer_version = PRODUCER, None
    made.model.metadata_props.update(metadata)
    made.save(path, external_data=False)
    runtime = import_extra("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # it would print each length that it turns down
    session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    used = [each.name for each in session.get_inputs()]
    return lambda given: torch.from_numpy(session.run(None, {name: given[name].numpy() for name in used})[0])


def write_torch(program: ExportedProgram, names: list[str], metadata: dict[str, str], path: Path) -> Runner:
    _forget_origin(program)
    with io.BytesIO() as buffer:  # torch's own writer aborts the process if the disk is full
        torch.export.save(program, buffer, extra_files=metadata | {PRODUCER: ""})
        path.write_bytes(buffer.getvalue())
    with path.open("rb") as file:
        module = torch.export.load(file).module()
    return lambda given: module(*(given[name] for name in names))
