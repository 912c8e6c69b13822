"""A trained model in the form that another program takes."""

from pathlib import Path
from typing import Any, Literal

from torch import nn

from trainer.core.arguments import validated
from trainer.core.errors import UsageError, import_extra
from trainer.core.log import logger
from trainer.core.modules import copy_of
from trainer.data.pipeline import Pipeline
from trainer.models.model import Model
from trainer.models.programs import write_program
from trainer.storage.atomic import replacing_folder


def export_model(
    model: Model | nn.Module,
    path: Path | str,
    format: Literal["onnx", "torch", "hf"],
    *,
    example: Any = None,
    tokenizer: Any = None,
) -> None:
    """`example` is a batch, for a model whose inputs are not one array of known shape, and for a bare network.

    `tokenizer`, for "hf", is one or its name. By default it is that of the model which was fine-tuned.
    """
    model = Model(model, Pipeline()) if isinstance(model, nn.Module) else model
    if not isinstance(model, Model):
        raise UsageError(
            f"it exports an nn.Module, or a Model as load_model and Model.of give, not a {type(model).__name__}"
        )
    if validated("format", format, Literal["onnx", "torch", "hf"]) == "hf":
        if len(model._parts()) > 1:
            raise UsageError("a Hugging Face folder holds one network; name one fold, or merge them first")
        _write_pretrained(model.network, Path(path), tokenizer)
    else:
        write_program(model, Path(path), format, example)


def _write_pretrained(network: Any, folder: Path, tokenizer: Any) -> None:
    if not hasattr(network, "save_pretrained"):
        raise UsageError(f"a {type(network).__name__} is not a Hugging Face model; use the format onnx or torch")
    with replacing_folder(folder) as partial:
        if hasattr(network, "merge_and_unload"):  # an adapter is folded into the weights, so no peft is needed
            network = copy_of(network).merge_and_unload()
        network.save_pretrained(partial)
        if tokenizer is None or isinstance(tokenizer, str | Path):
            tokenizer = _tokenizer(
                str(tokenizer or getattr(network, "name_or_path", "")), is_wanted=tokenizer is not None
            )
        if tokenizer is not None:
            tokenizer.save_pretrained(partial)


def _tokenizer(name: str, is_wanted: bool) -> Any:
    try:
        found = import_extra("transformers").AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(found) > len(found.all_special_tokens):  # of a folder without its files, it makes an empty one
            return found
    except (OSError, ValueError, KeyError, TypeError):
        pass
    if is_wanted:
        raise UsageError(f"there is no tokenizer {name!r}; give its folder, or its name on the hub")
    logger.warning("the folder has no tokenizer, since the model names none; give one with --tokenizer")
    return None
