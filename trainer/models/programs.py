"""A model as one program from raw values to predictions: in ONNX, or for `torch.export`."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from trainer.core.containers import map_tensors
from trainer.core.errors import RunError, UsageError, import_extra
from trainer.core.log import logger
from trainer.core.modules import copy_of
from trainer.data.batches import InputSpec, as_batch
from trainer.data.calendar import date_features
from trainer.data.source import Column
from trainer.models.model import Model
from trainer.networks.calling import call
from trainer.networks.objective import linked
from trainer.storage.atomic import replacing

TOLERANCE = 1e-4  # of the largest prediction, or of 1 if that is smaller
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

    def named(self, raw: Any) -> dict[str, Tensor]:
        """The program's inputs for a batch as `predict` takes it. Dates are made up: they cannot be undone."""
        if isinstance(raw, Tensor) and self._kinds and (schema := self._model.preprocess.schema):
            at = {column.name: position for position, column in enumerate(schema.features)}
            found = {
                kind: raw[:, [at[c.name] for c in columns]] for kind, columns in self._kinds.items() if kind != "dates"
            }
            if "categories" in found:
                found["categories"] = found["categories"].nan_to_num(-1).long()
            if starts := [column.start for column in self._kinds.get("dates", ())]:
                found["dates"] = torch.tensor(starts, dtype=torch.float64) + 3_456_789 * torch.arange(len(raw))[:, None]
            return found
        if isinstance(raw, Tensor | Mapping):
            return {"inputs": raw} if isinstance(raw, Tensor) else dict(raw)
        return {f"inputs_{position}": values for position, values in enumerate(raw)}

    def features(self, values: Sequence[Tensor]) -> Tensor:
        """What reading the table would give."""
        given, schema = dict(zip(self._kinds, values, strict=True)), self._model.preprocess.schema
        blocks = [given["inputs"]] if "inputs" in given else []
        names = [column.name for kind in ("inputs", "categories") for column in self._kinds.get(kind, ())]
        if (codes := given.get("categories")) is not None:
            gaps = torch.tensor([torch.nan if c.absent is None else c.absent for c in self._kinds["categories"]])
            blocks.append(torch.where(codes < 0, gaps if schema and schema.is_typed else torch.nan, codes.float()))
        for position, column in enumerate(self._kinds.get("dates", ())):
            blocks.append(date_features(given["dates"][:, position], column.parts, column.start))
            names += [f"{column.name}.{part}" for part in column.parts]
        at = {name: position for position, name in enumerate(names)}
        return torch.cat(blocks, 1)[:, [at[column.name] for column in (schema.features if schema else ())]]

    def forward(self, *values: Tensor) -> Tensor:
        inputs = self.features(values) if self._kinds else values[0]
        is_several, found = self._keys or (len(values) > 1 and not self._kinds), []
        several = dict(zip(self._keys, values, strict=True)) if self._keys else values
        for part, network in zip(self._parts, self.networks, strict=True):
            outputs = call(network, several if is_several else part.preprocess.inputs(inputs))
            found.append(part._restored(linked(outputs, part.link, part.class_axis)))
        return self._model._mean(found)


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
        inputs = as_batch(given, spec, torch.device("cpu"), needs_targets=False).inputs
        tensors = (
            inputs
            if isinstance(inputs, Mapping)
            else dict(enumerate([inputs] if isinstance(inputs, Tensor) else inputs))
        )
        if not all(isinstance(tensor, Tensor) and tensor.ndim and len(tensor) for tensor in tensors.values()):
            raise UsageError("a program takes tensors with their rows first, alone or in a tuple or a dict")
        return _rows(inputs, _ROWS)
    if (schema := model.preprocess.schema) and (ends := model.preprocess.raw_range):
        low, high = torch.tensor(ends)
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
    return model.preprocess.restore_inputs(made.round() if spec.integers else made).float()


def _rows(inputs: Any, count: int) -> Any:
    return map_tensors(lambda tensor: tensor[torch.arange(count) % len(tensor)], inputs)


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
    kinds = _by_kind(model)
    found = {
        "labels": model.labels,
        "threshold": model.threshold,
        "columns": [column.name for column in kinds.get("inputs", ())],
        "categories": {column.name: column.categories for column in kinds.get("categories", ())},
        "dates": [column.name for column in kinds.get("dates", ())],
    }
    return {key: json.dumps(value) for key, value in found.items() if value}


def _write_onnx(program: Any, names: list[str], model: Model, path: Path) -> Callable[..., Any] | None:
    import_extra("onnxscript")
    made: Any = torch.onnx.export(program, input_names=names, output_names=["predictions"], verbose=False)
    made.model.metadata_props.update(_description(model))
    if sum(tensor.nbytes for tensor in program.state_dict.values()) > 1.5 * 2**30:
        raise UsageError("an ONNX file holds up to 1.5 GiB of weights; use --format torch or hf")
    made.save(path, external_data=False)
    if not find_spec("onnxruntime"):
        logger.warning("the file was not checked against predict; for that, run: pip install onnxruntime")
        return None
    session = import_extra("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    used = [each.name for each in session.get_inputs()]
    return lambda given: torch.from_numpy(session.run(None, {name: given[name].numpy() for name in used})[0])


def _write_torch(program: Any, names: list[str], model: Model, path: Path) -> Callable[..., Any]:
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files=_description(model))
    module = program.module()
    return lambda given: module(*given.values())


def write_program(model: Model, path: Path, format: str, example: Any) -> None:
    """The file appears only if it agrees with `predict`, on one row and on several."""
    raw = _example(model, example)
    program = _Program(model, raw)
    given = program.named(_rows(raw, 3))
    # Whole numbers in rows are tokens, of which there may be any number.
    shapes = tuple(
        {0: Dim.DYNAMIC} | ({1: Dim.AUTO} if t.ndim == 2 and not t.is_floating_point() and name != "categories" else {})
        for name, t in given.items()
    )
    with replacing(path) as partial, _quietly():
        try:
            exported = torch.export.export(program, tuple(given.values()), dynamic_shapes=(shapes,), strict=False)
            run = (_write_onnx if format == "onnx" else _write_torch)(exported, list(given), model, partial)
            results = [(run(program.named(rows)), rows) for rows in (_rows(raw, 1), raw)] if run else []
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
        for result, rows in results:
            rows = program.features(list(program.named(rows).values())) if program._kinds else rows
            wanted = model.predict(rows if isinstance(rows, Tensor) else [rows]).values.float()
            error_size = float((result - wanted).abs().max()) if result.shape == wanted.shape else float("inf")
            if not error_size <= TOLERANCE * max(1.0, float(wanted.abs().max())):
                raise RunError(f"the exported program differs from predict by {error_size:.2g}, so it was not written")
