"""A model as one program from raw values to predictions: in ONNX, or for `torch.export`."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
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
from trainer.models.model import Model
from trainer.networks.calling import call
from trainer.networks.objective import linked
from trainer.storage.atomic import replacing

TOLERANCE = 1e-4  # of the largest prediction, or of 1 if that is smaller
_ROWS = 5


class _Program(nn.Module):
    """A table's numeric columns are the input `inputs`, and its text columns, as codes, `categories`."""

    def __init__(self, model: Model, example: Any) -> None:
        super().__init__()
        self._model, self._parts = model, [part for part, _ in model._parts()]
        self.networks = nn.ModuleList(copy_of(part.network) for part in self._parts)
        self.networks.cpu().float().eval().requires_grad_(False)
        if any(part.preprocess.schema != model.preprocess.schema for part in self._parts):
            raise UsageError("the models read their columns differently, so they cannot be one program; export each")
        columns = model.preprocess.schema.columns if model.preprocess.schema else []
        self._text = [i for i, column in enumerate(columns) if column.categories]
        self._numbers = [i for i, column in enumerate(columns) if not column.categories]
        self._keys = list(example) if isinstance(example, Mapping) else None

    def named(self, raw: Any) -> dict[str, Tensor]:
        """The program's inputs for a batch as `predict` takes it."""
        if isinstance(raw, Tensor) and self._text:
            both = {"inputs": raw[:, self._numbers], "categories": raw[:, self._text].nan_to_num(-1).long()}
            return {name: values for name, values in both.items() if values.shape[1]}
        if isinstance(raw, Tensor | Mapping):
            return {"inputs": raw} if isinstance(raw, Tensor) else dict(raw)
        return {f"inputs_{position}": values for position, values in enumerate(raw)}

    def forward(self, *values: Tensor) -> Tensor:
        inputs = values[0]
        if self._text:
            places = [*self._numbers, *self._text]
            codes = values[-1].float().masked_fill(values[-1] < 0, torch.nan)
            inputs = torch.cat([*values[:-1], codes], 1)[:, sorted(range(len(places)), key=places.__getitem__)]
        is_several, found = self._keys or (len(values) > 1 and not self._text), []
        several = dict(zip(self._keys, values, strict=True)) if self._keys else values
        for part, network in zip(self._parts, self.networks, strict=True):
            outputs = call(network, several if is_several else part.preprocess.inputs(inputs))
            found.append(part._restored(linked(outputs, part.link, part.class_axis)))
        return self._model._mean(found)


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
    columns = model.preprocess.schema.columns if model.preprocess.schema else []
    found = {
        "labels": model.labels,
        "columns": [column.name for column in columns if not column.categories],
        "categories": {column.name: column.categories for column in columns if column.categories},
    }
    return {key: json.dumps(value) for key, value in found.items() if value}


def _write_onnx(program: Any, names: list[str], model: Model, path: Path) -> Callable[..., Any] | None:
    import_extra("onnxscript", "onnx")
    made: Any = torch.onnx.export(program, input_names=names, output_names=["predictions"], verbose=False)
    made.model.metadata_props.update(_description(model))
    if sum(tensor.nbytes for tensor in program.state_dict.values()) > 1.5 * 2**30:
        raise UsageError("an ONNX file holds up to 1.5 GiB of weights; use --format torch or hf")
    made.save(path, external_data=False)
    if not find_spec("onnxruntime"):
        logger.warning("the file was not checked against predict; for that, run: pip install 'hooktrainer[onnx]'")
        return None
    session = import_extra("onnxruntime", "onnx").InferenceSession(path, providers=["CPUExecutionProvider"])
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
            hint = ". If forward takes other inputs than the training data's, give a batch of them as example=..."
            hint *= example is None
            raise RunError(f"torch cannot export this network for any batch size: {reason:.300}{hint}") from error
        for result, rows in results:
            wanted = model.predict(rows if isinstance(rows, Tensor) else [rows]).values.float()
            error_size = float((result - wanted).abs().max()) if result.shape == wanted.shape else float("inf")
            if not error_size <= TOLERANCE * max(1.0, float(wanted.abs().max())):
                raise RunError(f"the exported program differs from predict by {error_size:.2g}, so it was not written")
