"""Exports a trained model as ONNX, as a `torch.export` program, as a Hugging Face folder or for Lightning."""

from pathlib import Path
from typing import Any, Literal

from torch import nn

from trainer.core.arguments import validated
from trainer.core.errors import UsageError
from trainer.core.paths import local_path
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.models.hugging_face_export import write_pretrained
from trainer.models.lightning_export import export_module
from trainer.models.model import Model
from trainer.models.program_export import write_program
from trainer.registry.views import unwrap_module


def export_model(
    model: Model | nn.Module,
    path: Path | str,
    format: Literal["onnx", "torch", "hf", "lightning"],
    *,
    example: Any = None,
    tokenizer: Any = None,
) -> None:
    """Writes the model for another program, if the result agrees with the model on made-up inputs.

    `example` is a batch, for a model whose inputs are not one array of known shape, and for a bare network.
    `tokenizer`, for "hf", is a tokenizer or its name. By default it is that of the model which was fine-tuned.
    """
    if isinstance(model, nn.Module):
        model = Model(unwrap_module(model), Pipeline())
    if not isinstance(model, Model):
        raise UsageError(
            f"it exports an nn.Module, or a Model as load_model and Model.of give, not a {type(model).__name__}"
        )
    validated("format", format, Literal["onnx", "torch", "hf", "lightning"])
    if format == "onnx" or format == "torch":
        return write_program(model, local_path(path, "path"), format, example)
    if len(model._weighted_members()) > 1:
        holder = "a Hugging Face folder" if format == "hf" else "a Lightning checkpoint"
        raise UsageError(f"{holder} holds one network; name one fold, or merge them first")
    if format == "hf":
        return write_pretrained(model, local_path(path, "path"), example, tokenizer)
    return export_module(model.network, local_path(path, "path"))
