"""Exports a model as one program from raw values to predictions, in ONNX or for `torch.export`."""

import copy
import itertools
import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from trainer.core.containers import find_nested
from trainer.core.errors import RunError, UsageError, import_extra
from trainer.core.log import logger
from trainer.core.modules import copy_of
from trainer.data.batching.batch import as_batch
from trainer.data.input_spec import InputSpec
from trainer.data.preprocessing.vocabulary import Vocabulary
from trainer.data.schema import Column
from trainer.models.model import Model
from trainer.models.program_checks import (
    Probe,
    first_failure,
    has_free_length,
    is_tokens,
    probes_for,
    with_rows,
)
from trainer.models.program_files import is_exported, write_onnx, write_torch
from trainer.models.program_metadata import metadata_of
from trainer.models.program_module import ProgramModule, input_dtype
from trainer.storage.atomic import atomic_write
from trainer.storage.output_files import check_output

_EXAMPLE_ROWS = 5


def _example_batch(model: Model, given: Any) -> Any:
    """Returns a few rows of raw inputs: the user's, or else some that are made up within the training data's range."""
    first_member, _ = model._weighted_members()[0]
    spec = InputSpec.of(first_member.network, False, _EXAMPLE_ROWS)
    if given is not None:
        return _rows_of_given(given, replace(spec, dtype=input_dtype(model)))
    rows = _made_up_table(model)
    return _made_up_samples(model, are_integers=spec.integers) if rows is None else rows


def _rows_of_given(given: Any, spec: InputSpec) -> Any:
    """Returns the inputs of the user's batch, and raises unless they are tensors with their rows first."""
    inputs = as_batch(given, spec, torch.device("cpu"), needs_targets=False).inputs
    if isinstance(inputs, Mapping):
        tensors = list(inputs.values())
    else:
        tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if not all(isinstance(tensor, Tensor) and tensor.ndim and len(tensor) for tensor in tensors):
        raise UsageError("a program takes tensors with their rows first, alone or in a tuple or a dict")
    return with_rows(inputs, _EXAMPLE_ROWS)


def _uniform_rows(*shape: int) -> Tensor:
    return torch.rand((_EXAMPLE_ROWS, *shape), generator=torch.Generator().manual_seed(0))


def _made_up_table(model: Model) -> Tensor | None:
    """Returns random rows within the ranges of the training table's columns, or None if the model cannot take such."""
    schema = model.preprocess.schema
    if not schema or not model.preprocess.raw_range:
        return None
    low, high = torch.tensor(model.preprocess.raw_range, dtype=input_dtype(model))
    rows = low + (high - low) * _uniform_rows(len(low))
    is_category = torch.tensor([not column.is_number for column in schema.features])
    has_integer_range = (low % 1 == 0) & (high % 1 == 0)
    rows = torch.where(is_category | has_integer_range, rows.round(), rows)
    position = 0
    for column in schema.columns:  # Random tokens would all be unknown, and test nothing.
        if column.slots:
            known = _known_tokens(model, column)
            rows[:, position : position + column.slots] = known[(_uniform_rows(column.slots) * len(known)).long()]
        position += len(column.features)
    try:
        model.predict(rows)
    except UsageError:  # Numbers that are one-hot encoded take only the values that training saw.
        return None
    return rows


def _known_tokens(model: Model, column: Column) -> Tensor:
    """Returns the tokens of a text column that the model has a code for, and the 0 of an empty slot."""
    found = [torch.zeros(1)]
    for step in model.preprocess.named().values():
        if isinstance(step, Vocabulary):
            texts = dict.fromkeys(each.source_name for each in step.columns)
            found += [hashes for name, hashes in zip(texts, step.hashes, strict=True) if name == column.name]
    return torch.cat(found)


def _made_up_samples(model: Model, are_integers: bool) -> Tensor:
    """Returns random raw samples whose preprocessed values lie in the training range, or 0s and 1s without one."""
    shape = (model.input_range and model.input_shape) or model.preprocess.sample_shape or model.input_shape
    if shape is None:
        raise UsageError("the shape of its inputs is not known; give its config (--config), or in Python example=...")
    uniform = _uniform_rows(*shape)
    if model.input_range is None:
        bits = uniform.round()
        return bits.long() if are_integers and not model.preprocess.schema else bits
    low, high = (limit.float() for limit in model.input_range)
    samples = low + (high - low) * uniform
    if are_integers:
        samples = samples.round()
    return model.preprocess.restore_inputs(samples).to(input_dtype(model))


@contextmanager
def _silence_exporters() -> Iterator[None]:
    """Turns off logging and warnings, since torch's exporters report much that the user cannot act on."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _in_float32(model: Model) -> Model:
    """Returns the model, or a copy of it, in float32 on the CPU, because that is how the program computes."""
    weights = [parameter for parameter in model.network.parameters() if parameter.is_floating_point()]
    if all(each.dtype is torch.float32 and each.is_cpu for each in weights):
        return model
    parts = [part for part, _ in model._weighted_members()]
    model = copy.deepcopy(model, {id(part.network): copy_of(part.network) for part in parts})
    model.network.cpu().float()
    return model


def _table_probes(model: Model, raw: Any) -> Iterator[Probe]:
    """Yields a table's special cases, which are checked if the model takes them."""
    if (schema := model.preprocess.schema) and isinstance(raw, Tensor) and raw.shape[1:] == (len(schema.features),):
        is_number = torch.tensor([each.categories is None for each in schema.features])
        yield Probe(torch.where(is_number, torch.nan, raw), "missing numbers")
        unseen = torch.tensor([len(each.categories or ()) for each in schema.features])
        yield Probe(torch.where(is_number, raw, unseen), "unseen categories")


def _error_unit(model: Model, raw: Any) -> float | None:
    """Returns what one unit of the network's output is worth in long targets, such as timestamps, or else None.

    Such targets vary by a tiny share of their size, so an error relative to that size would hide any mistake.
    """
    first, _ = model._weighted_members()[0]
    if "targets" not in first.preprocess.long:
        return None
    zeros = torch.zeros_like(model.predict(raw if isinstance(raw, Tensor) else [raw]).values)
    return float((first._restore_targets(zeros + 1) - first._restore_targets(zeros)).abs().max())


def _trace(program: ProgramModule, inputs: dict[str, Tensor], has_any_length: bool) -> ExportedProgram:
    """Traces the program for any batch size and, with `has_any_length`, for any length of the rows of tokens."""
    shapes = []
    for name, tensor in inputs.items():
        dynamic_axes = {0: Dim.DYNAMIC}
        if has_any_length and is_tokens(tensor) and name not in ("categories", "texts"):
            dynamic_axes[1] = Dim.AUTO
        shapes.append(dynamic_axes)
    return torch.export.export(program, tuple(inputs.values()), dynamic_shapes=(tuple(shapes),), strict=False)


def _write_and_check(
    model: Model, raw: Any, format: str, path: Path, has_any_length: bool
) -> tuple[Probe, float] | None:
    """Writes the file, and returns the first probe on which it is wrong, and by how much, or else None."""
    program = ProgramModule(model, raw)
    given = program.named_inputs(with_rows(raw, 3))
    traced = _trace(program, given, has_any_length)
    if has_any_length and not has_free_length(traced) and any(map(is_tokens, find_nested(raw, Tensor))):
        return Probe(raw, "rows of another length", is_other_length=True), math.inf
    write = write_onnx if format == "onnx" else write_torch
    run = write(traced, list(given), metadata_of(model), path)

    def predicted(rows: Any) -> Tensor:
        rows = program.with_made_up_dates(rows)
        return model.predict(rows if isinstance(rows, Tensor) else [rows], allow_shift=True).values

    probes = itertools.chain(probes_for(raw, traced, has_any_length), _table_probes(model, raw))
    return first_failure(probes, predicted, lambda rows: run(program.named_inputs(rows)), _error_unit(model, raw))


def write_program(model: Model, path: Path, format: str, example: Any) -> None:
    """Exports the model to a file, which appears only if it agrees with `predict`.

    The file rejects rows of the lengths at which it might not agree.
    """
    path = check_output(path, "an exported model", is_exported)
    if format == "onnx":
        import_extra("onnxscript")
        import_extra("onnxruntime")
    model = _in_float32(model)
    raw = _example_batch(model, example)
    with atomic_write(path) as partial, _silence_exporters():
        try:
            failure = _write_and_check(model, raw, format, partial, has_any_length=True)
            has_fixed_length = failure is not None and failure[0].is_other_length
            if has_fixed_length:
                failure = _write_and_check(model, raw, format, partial, has_any_length=False)
        except (UsageError, OSError):
            raise
        except Exception as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            hint = ""
            if example is None:
                hint = (
                    ". If forward takes other inputs than the training data's, export it from Python: "
                    "export_model(network, path, format, example=batch)"
                )
            raise RunError(
                f"torch cannot export this network as a program that takes any batch size: {reason:.300}{hint}"
            ) from error
        if failure:
            probe, size = failure
            raise RunError(
                f"on {probe.description}, the program differs from predict by {size:.2g}, so it was not written"
            )
    if has_fixed_length:
        length = next(tensor.shape[1] for tensor in find_nested(raw, Tensor) if is_tokens(tensor))
        logger.warning(f"the network's code depends on the length of a row, so the file takes only rows of {length}")
