"""A Hugging Face language model with LoRA adapters, and sentences that are padded a batch at a time."""

import re
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, Conv1D

from trainer import UsageError

IGNORED = -100  # The model leaves this label out of its loss.


def adapted(name: str, rank: int = 8) -> torch.nn.Module:
    """Loads the model in float32, whatever its checkpoint's type. For half precision, set `run.precision`."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    is_transposed = any(isinstance(layer, Conv1D) for layer in model.modules())  # GPT-2's weights are.
    adapters = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, fan_in_fan_out=is_transposed)
    return get_peft_model(model, adapters).train()


def sentences(path: Path, tokenizer: str, batch_size: int = 4) -> DataLoader:
    """Returns a loader of a text's sentences. Each ends with the end token, so the model learns where to stop."""
    tokenize = AutoTokenizer.from_pretrained(tokenizer)
    text = path.read_text(encoding="utf-8-sig").strip()
    end = tokenize.eos_token_id
    if end is None:
        raise UsageError(f"the tokenizer {tokenizer} has no end token; name that of a causal language model")
    if not text:
        raise UsageError(f"{path} has no text")
    rows = tokenize(re.split(r"(?<=\.)\s+", text)).input_ids
    rows = [torch.tensor(tokens if tokens[-1:] == [end] else [*tokens, end]) for tokens in rows]
    return DataLoader([row for row in rows if len(row) > 1], batch_size, shuffle=True, collate_fn=padded)


def padded(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Pads rows into a batch. Padding is known by its position, since many tokenizers pad with the end token."""
    labels = pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != IGNORED).long(), "labels": labels}


def own_loss(network: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return network(**batch).loss
