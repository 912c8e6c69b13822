"""A model as one program from raw values to predictions: in ONNX, or for `torch.export`."""

import copy
import itertools
import json
import logging
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from trainer.core.containers import inside, map_tensors
from trainer.core.errors import RunError, UsageError, import_extra
from trainer.core.log import logger
from trainer.core.modules import copy_of
from trainer.data.batches import InputSpec, as_batch
from trainer.data.calendar import date_features
from trainer.data.source import Column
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
from trainer.networks.calling import call
from trainer.networks.objective import linked
from trainer.storage.atomic import replacing
from trainer.storage.outputs import check_output

_ROWS = 5


class _Program(nn.Module):
    """A table's numeric columns are the input `inputs`, its text columns, as codes, `categories`, and then `dates`."""

    def __init__(self, model: Model, example: Any) -> None:
        super().__init__()
        self._model, self._parts = model, [part for part, _ in model._parts()]
        self.networks = nn.ModuleList(copy_of(part.network) for part in self._parts)
        self.networks.cpu().float().eval().requires_grad_(False)
        if any(part.preprocess.schema != model.preprocess.schema for part in self._parts):
            raise UsageError("the models read their columns differently, so they cannot be one program; export each")
        schema = model.preprocess.schema
        self._kinds = (
            _by_kind(model) if schema and not all(each.is_number and not each.parts for each in schema.columns) else {}
        )
        self._keys = list(example) if isinstance(example, Mapping) else None
        # The file lists only the categories that the model uses. Each list ends with the position of an unseen one.
        used = model._used_categories()
        self._positions = [[*used[c.name], len(c.categories or ())] for c in self._kinds.get("categories", ())]

    def named(self, raw: Any) -> dict[str, Tensor]:
        """The program's inputs for a batch as `predict` takes it. Dates are made up: they cannot be undone."""
        if isinstance(raw, Tensor) and self._kinds and (schema := self._model.preprocess.schema):
            at = {column.name: position for position, column in enumerate(schema.features)}
            found = {
                kind: raw[:, [at[c.name] for c in columns]] for kind, columns in self._kinds.items() if kind != "dates"
            }
            if "categories" in found:
                found["categories"] = self._codes(found["categories"])
            if starts := [column.start for column in self._kinds.get("dates", ())]:
                found["dates"] = torch.tensor(starts, dtype=torch.float64) + 3_456_789 * torch.arange(len(raw))[:, None]
            return found
        if isinstance(raw, Tensor | Mapping):
            return {"inputs": raw} if isinstance(raw, Tensor) else dict(raw)
        return {f"inputs_{position}": values for position, values in enumerate(raw)}

    def _codes(self, positions: Tensor) -> Tensor:
        """Returns the file's code for each position among a column's categories."""
        places = [{position: code for code, position in enumerate(each)} | {-1: -1} for each in self._positions]
        rows = positions.nan_to_num(-1).long().tolist()
        return torch.tensor(
            [[own.get(each, len(own) - 2) for own, each in zip(places, row, strict=True)] for row in rows]
        )

    def _categories(self, codes: Tensor) -> Tensor:
        """Is the reverse of `_codes`, in operations that can be traced."""
        sizes = torch.tensor([len(each) for each in self._positions])
        table = torch.tensor([float(position) for each in self._positions for position in each])
        return table[torch.minimum(codes.clamp(min=0), sizes - 1) + sizes.cumsum(0) - sizes]

    def with_made_up_dates(self, raw: Any) -> Any:
        """Returns a batch for `predict` that has the dates which `named` gives the program."""
        if not ("dates" in self._kinds and (schema := self._model.preprocess.schema)):
            return raw
        is_date = torch.tensor([bool(each.parts) for each in schema.columns for _ in each.parts or [""]])
        return torch.where(is_date, self.features(list(self.named(raw).values())).to(raw), raw)

    def features(self, values: Sequence[Tensor]) -> Tensor:
        """What reading the table would give."""
        given, schema = dict(zip(self._kinds, values, strict=True)), self._model.preprocess.schema
        blocks = [given["inputs"]] if "inputs" in given else []
        names = [column.name for kind in ("inputs", "categories") for column in self._kinds.get(kind, ())]
        if (codes := given.get("categories")) is not None:
            gaps = torch.tensor([torch.nan if c.absent is None else c.absent for c in self._kinds["categories"]])
            blocks.append(
                torch.where(codes < 0, gaps if schema and schema.is_typed else torch.nan, self._categories(codes))
            )
        for position, column in enumerate(self._kinds.get("dates", ())):
            blocks.append(date_features(given["dates"][:, position], column.parts, column.start))
            names += [f"{column.name}.{part}" for part in column.parts]
        at = {name: position for position, name in enumerate(names)}
        return torch.cat([block.to(_input_type(self._model)) for block in blocks], 1)[
            :, [at[column.name] for column in (schema.features if schema else ())]
        ]

    def forward(self, *values: Tensor) -> Tensor:
        inputs = self.features(values) if self._kinds else values[0]
        is_several, found = self._keys or (len(values) > 1 and not self._kinds), []
        several = dict(zip(self._keys, values, strict=True)) if self._keys else values
        for part, network in zip(self._parts, self.networks, strict=True):
            given = several if is_several else part.preprocess.inputs(inputs)
            outputs = call(network, map_tensors(lambda t: t.float() if t.is_floating_point() else t, given))
            found.append(part._restored(linked(outputs, part.link, part.class_axis)))
        return self._model._mean(found)


def _input_type(model: Model) -> torch.dtype:
    """Long numbers, such as timestamps, would lose their digits in float32."""
    return torch.float64 if any("inputs" in part.preprocess.long for part, _ in model._parts()) else torch.float32


def _by_kind(model: Model) -> dict[str, list[Column]]:
    """A table's columns, by the input that they belong to."""
    kinds: dict[str, list[Column]] = {"inputs": [], "categories": [], "dates": []}
    for column in model.preprocess.schema.columns if model.preprocess.schema else ():
        kinds["dates" if column.parts else "inputs" if column.is_number else "categories"].append(column)
    return {kind: columns for kind, columns in kinds.items() if columns}


def _example(model: Model, given: Any) -> Any:
    """A few rows of raw inputs: the user's, or else some made up within the training data's range."""
    spec = InputSpec.of(model._parts()[0][0].network, False, _ROWS)
    if given is not None:
        inputs = as_batch(
            given, replace(spec, dtype=_input_type(model)), torch.device("cpu"), needs_targets=False
        ).inputs
        tensors = (
            inputs
            if isinstance(inputs, Mapping)
            else dict(enumerate([inputs] if isinstance(inputs, Tensor) else inputs))
        )
        if not all(isinstance(tensor, Tensor) and tensor.ndim and len(tensor) for tensor in tensors.values()):
            raise UsageError("a program takes tensors with their rows first, alone or in a tuple or a dict")
        return with_rows(inputs, _ROWS)
    if (schema := model.preprocess.schema) and (ends := model.preprocess.raw_range):
        low, high = torch.tensor(ends, dtype=_input_type(model))
        made = low + (high - low) * torch.rand((_ROWS, len(low)), generator=torch.Generator().manual_seed(0))
        is_whole = torch.tensor([not each.is_number for each in schema.features]) | ((low % 1 == 0) & (high % 1 == 0))
        made = torch.where(is_whole, made.round(), made)
        with suppress(UsageError):  # numbers that are one-hot take only their own values
            model.predict(made)
            return made
    if (
        shape := (model.input_range and model.input_shape) or model.preprocess.sample_shape or model.input_shape
    ) is None:
        raise UsageError("the shape of its inputs is not known; give its config (--config), or in Python example=...")
    random = torch.rand((_ROWS, *shape), generator=torch.Generator().manual_seed(0))
    if model.input_range is None:
        return random.round().long() if spec.integers and not model.preprocess.schema else random.round()
    low, high = (each.float() for each in model.input_range)
    made = low + (high - low) * random
    return model.preprocess.restore_inputs(made.round() if spec.integers else made).to(_input_type(model))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters report on much that is not the user's business."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _description(model: Model) -> dict[str, str]:
    kinds, used = _by_kind(model), model._used_categories()
    found = {
        "labels": model.labels,
        "threshold": model.threshold,
        "columns": [column.name for column in kinds.get("inputs", ())],
        "categories": {c.name: [(c.categories or ())[i] for i in used[c.name]] for c in kinds.get("categories", ())},
        "dates": [column.name for column in kinds.get("dates", ())],
    }
    return {key: json.dumps(value) for key, value in found.items() if value}


def _in_float32(model: Model) -> Model:
    """A program computes in float32, so that is what it is held against."""
    weights = [parameter for parameter in model.network.parameters() if parameter.is_floating_point()]
    if all(each.dtype is torch.float32 and each.is_cpu for each in weights):
        return model
    parts = [part for part, _ in model._parts()]
    model = copy.deepcopy(model, {id(part.network): copy_of(part.network) for part in parts})
    model.network.cpu().float()
    return model


def _probes(model: Model, raw: Any) -> Iterator[Probe]:
    """Yields a table's special cases, which are checked if the model takes them."""
    if (schema := model.preprocess.schema) and isinstance(raw, Tensor) and raw.shape[1:] == (len(schema.features),):
        is_number = torch.tensor([each.categories is None for each in schema.features])
        yield Probe(torch.where(is_number, torch.nan, raw), "missing numbers")
        unseen = torch.tensor([len(each.categories or ()) for each in schema.features])
        yield Probe(torch.where(is_number, raw, unseen), "unseen categories")


def _unit(model: Model, raw: Any) -> float | None:
    """Long targets differ by a tiny share of their size, so they are judged by what one unit of output is worth."""
    first = model._parts()[0][0]
    if "targets" not in first.preprocess.long:
        return None
    zeros = torch.zeros_like(model.predict(raw if isinstance(raw, Tensor) else [raw]).values)
    return float((first._restored(zeros + 1) - first._restored(zeros)).abs().max())


def _traced(program: _Program, given: dict[str, Tensor], has_any_length: bool) -> ExportedProgram:
    shapes = tuple(
        {0: Dim.DYNAMIC} | ({1: Dim.AUTO} if has_any_length and is_tokens(tensor) and name != "categories" else {})
        for name, tensor in given.items()
    )
    return torch.export.export(program, tuple(given.values()), dynamic_shapes=(shapes,), strict=False)


def _write(model: Model, raw: Any, format: str, path: Path, has_any_length: bool) -> tuple[Probe, float] | None:
    """Returns the first batch on which the file is wrong, and by how much."""
    program = _Program(model, raw)
    given = program.named(with_rows(raw, 3))
    traced = _traced(program, given, has_any_length)
    if has_any_length and not has_free_length(traced) and any(map(is_tokens, inside(raw, Tensor))):
        return Probe(raw, "rows of another length", is_other_length=True), math.inf
    run = (write_onnx if format == "onnx" else write_torch)(traced, list(given), _description(model), path)

    def predicted(rows: Any) -> Tensor:
        rows = program.with_made_up_dates(rows)
        return model.predict(rows if isinstance(rows, Tensor) else [rows], allow_shift=True).values

    probes = itertools.chain(probes_for(raw, traced, has_any_length), _probes(model, raw))
    return first_failure(probes, predicted, lambda rows: run(program.named(rows)), _unit(model, raw))


def write_program(model: Model, path: Path, format: str, example: Any) -> None:
    """The file appears only if it agrees with `predict`. It turns down the lengths at which it might not."""
    path = check_output(path, "an exported model", is_exported)
    for package in ("onnxscript", "onnxruntime") if format == "onnx" else ():
        import_extra(package)
    model = _in_float32(model)
    raw = _example(model, example)
    with replacing(path) as partial, _quietly():
        try:
            failure = _write(model, raw, format, partial, has_any_length=True)
            if is_fixed := bool(failure and failure[0].is_other_length):
                failure = _write(model, raw, format, partial, has_any_length=False)
        except (UsageError, OSError):
            raise
        except Exception as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            hint = (
                ". If forward takes other inputs than the training data's, export it from Python: "
                "export_model(network, path, format, example=batch)"
            )
            hint *= example is None
            raise RunError(f"torch cannot export this network for any batch size: {reason:.300}{hint}") from error
        if failure:
            probe, size = failure
            raise RunError(f"on {probe.text}, the program differs from predict by {size:.2g}, so it was not written")
    if is_fixed:
        length = next(tensor.shape[1] for tensor in inside(raw, Tensor) if is_tokens(tensor))
        logger.warning(f"the network's code depends on the length of a row, so the file takes only rows of {length}")
