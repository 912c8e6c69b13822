"""Exports a network as a Hugging Face folder, and checks that the folder gives the network's outputs."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.core.containers import find_nested
from trainer.core.errors import RunError, TrainerError, UsageError, import_extra
from trainer.core.log import logger
from trainer.core.modules import copy_of
from trainer.core.randomness import fork_rng
from trainer.core.redaction import redact
from trainer.models.model import Model
from trainer.models.program_checks import TOLERANCE, excess_error
from trainer.networks.activations import eval_mode
from trainer.networks.forward_calls import call_network
from trainer.storage.atomic import atomic_write_folder

_CHECKED_LENGTHS = (3, 8, 21)
_SETTINGS_FILES = ("config.json", "generation_config.json", "tokenizer_config.json")


def _check_batches(network: Any, model: Model, example: Any) -> Iterator[Any]:
    """Yields the user's batch, and made-up ones: rows of tokens of several lengths, or samples like training's."""
    rng = torch.Generator().manual_seed(0)
    if example is not None:
        yield dict(example) if hasattr(example, "keys") else example
    if network.main_input_name == "input_ids":
        yield from _token_batches(network, rng)
    elif example is None:
        samples = torch.rand((2, *_sample_shape(network, model)), generator=rng)
        yield {network.main_input_name: samples.to(network.dtype)}


def _token_batches(network: Any, rng: torch.Generator) -> Iterator[dict[str, Tensor]]:
    """Yields batches of random tokens, in several lengths that the network can take."""
    config = network.config
    vocabulary_size = network.get_input_embeddings().weight.shape[0]
    max_length = getattr(config, "max_position_embeddings", 0) or max(_CHECKED_LENGTHS)
    end_token = getattr(config, "eos_token_id", None)
    for length in sorted({min(each, max_length) for each in _CHECKED_LENGTHS}):
        tokens = torch.randint(vocabulary_size, (2, length), generator=rng)
        if isinstance(end_token, int) and config.is_encoder_decoder:
            # Classifiers such as BART's need the same number of end tokens in each row, so each gets one, at its end.
            body = tokens[:, 1:].masked_fill(tokens[:, 1:] == end_token, end_token + 1)
            tokens = functional.pad(body, (0, 1), value=end_token)
        if getattr(config, "pad_token_id", None) is None:
            tokens = tokens[:1]  # Some classifiers take several rows only if they know the padding token.
        batch = {"input_ids": tokens}
        if config.is_encoder_decoder:
            batch["decoder_input_ids"] = tokens
        yield batch


def _sample_shape(network: Any, model: Model) -> tuple[int, ...]:
    """Returns the shape of the training samples, or else the shape of a picture as the network's config gives it."""
    if model.input_shape:
        return model.input_shape
    if network.main_input_name != "pixel_values":
        raise UsageError(
            f"the folder cannot be checked, since the shape of {network.main_input_name} is not known; "
            'export it from Python: export_model(model, path, "hf", example=batch)'
        )
    size = getattr(network.config, "image_size", 224)
    sides = (size, size) if isinstance(size, int) else size
    return (getattr(network.config, "num_channels", 3), *sides)


def _outputs(network: nn.Module, batches: list[Any]) -> list[Tensor]:
    """Returns the floating-point outputs of the network for all the batches, in one list."""
    found = []
    with torch.no_grad(), eval_mode(network):
        for batch in batches:
            with fork_rng(0):
                outputs = call_network(network, batch)
            found += [tensor for tensor in find_nested(outputs, Tensor, depth=1) if tensor.is_floating_point()]
    return found


def _merge_adapter(network: Any) -> Any:
    """Merges a peft model's adapter into its weights, in place. A tied weight is first copied for each layer."""
    parameters = [parameter for _, parameter in network.named_parameters(remove_duplicate=False)]
    for layer in (module.base_layer for module in network.modules() if hasattr(module, "base_layer")):
        if sum(parameter is getattr(layer, "weight", None) for parameter in parameters) > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone())
    return network.merge_and_unload()


def _config_changes(network: Any, labels: list[Any] | None) -> dict[str, Any]:
    """Returns what config.json must say, beyond what the network's own config does."""
    changes: dict[str, Any] = {}
    head = network.get_output_embeddings() if getattr(network.config, "tie_word_embeddings", False) else None
    if head is not None and not head.weight.equal(network.get_input_embeddings().weight):
        changes["tie_word_embeddings"] = False  # Otherwise loading would replace the head with the embedding.
    unnamed = {number: f"LABEL_{number}" for number in range(len(labels or ()))}
    if labels and getattr(network.config, "id2label", None) == unnamed:
        changes["id2label"] = dict(enumerate(map(str, labels)))
        changes["label2id"] = {str(label): number for number, label in enumerate(labels)}
    return changes


def _without_private(settings: Any, tokens: set[str]) -> Any:
    """Returns settings without paths and secrets. Special tokens, templates and the names of labels are kept."""
    if not isinstance(settings, dict):
        return settings

    def is_private(name: str, value: Any) -> bool:
        is_harmless = (
            not isinstance(value, str) or value in tokens or "template" in name or value.startswith(("<", "["))
        )
        return not is_harmless and redact({name: value}) != {name: value}

    return {
        name: value if name in ("id2label", "label2id", "added_tokens_decoder") else _without_private(value, tokens)
        for name, value in settings.items()
        if not is_private(name, value)
    }


def _load_tokenizer(name: str) -> Any:
    """Returns the tokenizer in a folder or on the hub, or None if there is none of that name."""
    transformers = import_extra("transformers")
    with suppress(OSError, ValueError, KeyError, TypeError):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # For a folder without a tokenizer's files, transformers makes one that has only special tokens.
        if len(tokenizer) > len(tokenizer.all_special_tokens):
            return tokenizer
    return None


def _was_resized(network: Any, rows: int) -> bool:
    """Returns whether the embedding, which has `rows` rows, had another size in the model that was fine-tuned."""
    original_config = type(network.config).from_pretrained(str(network.name_or_path))
    return bool(rows != getattr(original_config, "vocab_size", rows))


def _find_tokenizer(network: Any, given: Any) -> Any:
    """Returns the tokenizer that is given or named, or else that of the model which was fine-tuned, if it has one."""
    tokenizer = given
    if given is None or isinstance(given, str | Path):
        name = str(given or network.name_or_path)
        tokenizer = _load_tokenizer(name)
        if tokenizer is None and given is not None:
            raise UsageError(f"there is no tokenizer {name!r}; give its folder, or its name on the hub")
    if tokenizer is None or network.main_input_name != "input_ids":
        return tokenizer
    rows = network.get_input_embeddings().weight.shape[0]
    if given is None and len(tokenizer) < rows and _was_resized(network, rows):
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


def _write_folder(network: Any, tokenizer: Any, labels: list[Any] | None, folder: Path) -> None:
    """Saves the network and its tokenizer, and then removes paths and secrets from their JSON files."""
    network.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    tokens = set(getattr(tokenizer, "all_special_tokens", ()))
    for path in filter(Path.exists, (folder / name for name in _SETTINGS_FILES)):
        settings = _without_private(json.loads(path.read_bytes()), tokens)
        if path.name == "config.json":
            settings |= _config_changes(network, labels)
        path.write_text(json.dumps(settings, indent=2) + "\n")


def _check_outputs(results: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> None:
    """Raises unless the folder's outputs equal the network's, within what rounding in `dtype` explains."""
    if not expected or len(results) != len(expected):
        raise RunError("the folder's outputs cannot be compared with the network's, so it was not written")
    tolerance = max(TOLERANCE, 8 * torch.finfo(dtype).eps)
    for result, wanted in zip(results, expected, strict=True):
        error = excess_error(result, wanted, tolerance=tolerance)
        if error is not None:
            raise RunError(
                f"the folder's outputs differ from the network's by {error:.2g}, so it was not written. The "
                "network has layers or settings that its config does not describe; use the format onnx or torch"
            )


def write_pretrained(model: Model, folder: Path, example: Any, tokenizer: Any) -> None:
    """Writes a Hugging Face folder, which appears only if the network that it loads as gives the same outputs."""
    network: Any = model.network
    if not hasattr(network, "save_pretrained"):
        raise UsageError(f"a {type(network).__name__} is not a Hugging Face model; use the format onnx or torch")
    has_adapter = hasattr(network, "peft_config")
    if has_adapter and not hasattr(network, "merge_and_unload"):
        raise UsageError(
            "this adapter cannot be folded into the weights; use get_peft_model with LoRA, or the format torch"
        )
    with atomic_write_folder(folder) as partial, fork_rng():
        try:
            if has_adapter:
                network = copy_of(network).cpu().float()  # In half precision, a small change would be rounded away.
            elif network.device.type != "cpu":
                network = copy_of(network).cpu()
            tokenizer = _find_tokenizer(network, tokenizer)
            batches = list(_check_batches(network, model, example))
            expected = _outputs(network, batches)
            if has_adapter:
                network = _merge_adapter(network)
            _write_folder(network, tokenizer, model.labels, partial)
            network_type = type(network)
            dtype = network.dtype
            del network  # This keeps no more than two networks in memory at once.
            results = _outputs(network_type.from_pretrained(partial, dtype=dtype), batches)
        except (TrainerError, OSError):
            raise
        except Exception as error:
            raise RunError(
                f"the folder could not be written and checked: {error!s:.300}. If the network takes further inputs, "
                'give a batch of them in Python: export_model(model, path, "hf", example=batch)'
            ) from error
        _check_outputs(results, expected, dtype)
    if tokenizer is None and network_type.main_input_name == "input_ids":
        logger.info("the folder has no tokenizer, since the model names none; give one with --tokenizer")
