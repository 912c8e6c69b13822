"""Writes a network as a Hugging Face folder, and holds that folder against the network."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import inside
from trainer.core.errors import RunError, TrainerError, UsageError, import_extra
from trainer.core.log import logger
from trainer.core.modules import copy_of
from trainer.core.randomness import fork_rng
from trainer.core.redaction import redact
from trainer.models.model import Model
from trainer.models.program_checks import TOLERANCE, gap
from trainer.networks.activations import evaluating
from trainer.networks.calling import call
from trainer.storage.atomic import replacing_folder

_LENGTHS = (3, 8, 21)
_SETTINGS_FILES = ("config.json", "generation_config.json", "tokenizer_config.json")


def _batches(network: Any, model: Model, example: Any) -> Iterator[Any]:
    """Yields the user's batch, and made-up ones: rows of tokens of several lengths, or samples like training's."""
    config, random, name = network.config, torch.Generator().manual_seed(0), network.main_input_name
    if example is not None:
        yield dict(example) if hasattr(example, "keys") else example
    if name == "input_ids":
        count = network.get_input_embeddings().weight.shape[0]
        for length in sorted({min(each, getattr(config, "max_position_embeddings", 0) or each) for each in _LENGTHS}):
            tokens = torch.randint(count, (2, length), generator=random)
            if isinstance(end := getattr(config, "eos_token_id", None), int) and config.is_encoder_decoder:
                tokens = torch.cat(
                    [tokens[:, 1:].masked_fill(tokens[:, 1:] == end, end + 1), tokens[:, :1] * 0 + end], 1
                )
            # Some classifiers take several rows only if they know the padding.
            rows = tokens if getattr(config, "pad_token_id", None) is not None else tokens[:1]
            yield {"input_ids": rows} | ({"decoder_input_ids": rows} if config.is_encoder_decoder else {})
    elif example is None:
        size = getattr(config, "image_size", 224)
        picture = (getattr(config, "num_channels", 3), *([size, size] if isinstance(size, int) else size))
        if not (shape := model.input_shape or (name == "pixel_values" and picture)):
            raise UsageError(
                f"the folder cannot be checked, since the shape of {name} is not known; "
                'export it from Python: export_model(model, path, "hf", example=batch)'
            )
        yield {name: torch.rand((2, *shape), generator=random).to(network.dtype)}


def _outputs(network: nn.Module, batches: list[Any]) -> list[Tensor]:
    found = []
    with torch.no_grad(), evaluating(network):
        for batch in batches:
            with fork_rng(0):
                outputs = call(network, batch)
            found += [tensor for tensor in inside(outputs, Tensor, 1) if tensor.is_floating_point()]
    return found


def _folded(network: Any) -> Any:
    """Folds a peft model's adapter into its weights, in place. A weight that layers share is first given to each."""
    names = [parameter for _, parameter in network.named_parameters(remove_duplicate=False)]
    for layer in (module.base_layer for module in network.modules() if hasattr(module, "base_layer")):
        if sum(parameter is getattr(layer, "weight", None) for parameter in names) > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone())
    return network.merge_and_unload()


def _config_changes(network: Any, labels: list[Any] | None) -> dict[str, Any]:
    """Returns what config.json must say, beyond what the network's own config does."""
    changes: dict[str, Any] = {}
    head = network.get_output_embeddings() if getattr(network.config, "tie_word_embeddings", False) else None
    if head is not None and not head.weight.equal(network.get_input_embeddings().weight):
        changes["tie_word_embeddings"] = False  # or loading would put the embedding in the head's place
    unnamed = {number: f"LABEL_{number}" for number in range(len(labels or ()))}
    if labels and getattr(network.config, "id2label", None) == unnamed:
        changes["id2label"] = dict(enumerate(map(str, labels)))
        changes["label2id"] = {str(label): number for number, label in enumerate(labels)}
    return changes


def _without_private(settings: Any, tokens: set[str]) -> Any:
    """Leaves out paths and keys. Special tokens, templates and the names of labels are the model's own."""
    if not isinstance(settings, dict):
        return settings

    def is_private(name: str, value: Any) -> bool:
        is_ours = not isinstance(value, str) or value in tokens or "template" in name or value.startswith(("<", "["))
        return not is_ours and redact({name: value}) != {name: value}

    return {
        name: value if name in ("id2label", "label2id", "added_tokens_decoder") else _without_private(value, tokens)
        for name, value in settings.items()
        if not is_private(name, value)
    }


def _tokenizer(network: Any, given: Any) -> Any:
    """Returns the one that is given or named, else that of the model which was fine-tuned, if it has one."""
    transformers, tokenizer = import_extra("transformers"), given
    if given is None or isinstance(given, str | Path):
        name, tokenizer = str(given or network.name_or_path), None
        with suppress(OSError, ValueError, KeyError, TypeError):
            found = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # Of a folder without its files, it makes an empty one.
            tokenizer = found if len(found) > len(found.all_special_tokens) else None
        if tokenizer is None and given is not None:
            raise UsageError(f"there is no tokenizer {name!r}; give its folder, or its name on the hub")
    if tokenizer is None or network.main_input_name != "input_ids":
        return tokenizer
    rows = network.get_input_embeddings().weight.shape[0]
    if given is None and len(tokenizer) < rows != getattr(
        type(network.config).from_pretrained(name), "vocab_size", rows
    ):
        raise UsageError(
            f"the network has gained tokens that the tokenizer of {name} lacks; "
            "give the one that it was trained with (--tokenizer, tokenizer=)"
        )
    if getattr(tokenizer, "vocab_size", 0) > rows:
        raise UsageError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, and the network only {rows:,}; "
            "give the one that it was trained with (--tokenizer, tokenizer=)"
        )
    return tokenizer


def _write(network: Any, tokenizer: Any, labels: list[Any] | None, folder: Path) -> None:
    network.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    tokens = set(getattr(tokenizer, "all_special_tokens", ()))
    for path in filter(Path.exists, (folder / name for name in _SETTINGS_FILES)):
        settings = _without_private(json.loads(path.read_bytes()), tokens)
        if path.name == "config.json":
            settings |= _config_changes(network, labels)
        path.write_text(json.dumps(settings, indent=2) + "\n")


def write_pretrained(model: Model, folder: Path, example: Any, tokenizer: Any) -> None:
    """The folder appears only if the network that it loads as gives the same outputs."""
    network: Any = model.network
    if not hasattr(network, "save_pretrained"):
        raise UsageError(f"a {type(network).__name__} is not a Hugging Face model; use the format onnx or torch")
    if (has_adapter := hasattr(network, "peft_config")) and not hasattr(network, "merge_and_unload"):
        raise UsageError(
            "this adapter cannot be folded into the weights; use get_peft_model with LoRA, or the format torch"
        )
    with replacing_folder(folder) as partial, fork_rng():
        try:
            if has_adapter:
                network = copy_of(network).cpu().float()  # in half precision, a small change would be rounded away
            elif network.device.type != "cpu":
                network = copy_of(network).cpu()
            tokenizer, batches = _tokenizer(network, tokenizer), list(_batches(network, model, example))
            wanted = _outputs(network, batches)
            network = _folded(network) if has_adapter else network
            _write(network, tokenizer, model.labels, partial)
            kind, dtype = type(network), network.dtype
            del network  # so that no more than two are in memory
            results = _outputs(kind.from_pretrained(partial, dtype=dtype), batches)
        except (TrainerError, OSError):
            raise
        except Exception as error:
            raise RunError(
                f"the folder could not be written and checked: {error!s:.300}. If the network takes further inputs, "
                'give a batch of them in Python: export_model(model, path, "hf", example=batch)'
            ) from error
        if not wanted or len(results) != len(wanted):
            raise RunError("the folder's outputs cannot be compared with the network's, so it was not written")
        for result, own in zip(results, wanted, strict=True):
            if (size := gap(result, own, tolerance=max(TOLERANCE, 8 * torch.finfo(dtype).eps))) is not None:
                raise RunError(
                    f"the folder's outputs differ from the network's by {size:.2g}, so it was not written. The "
                    "network has layers or settings that its config does not describe; use the format onnx or torch"
                )
    if tokenizer is None and kind.main_input_name == "input_ids":
        logger.info("the folder has no tokenizer, since the model names none; give one with --tokenizer")
