"""A Hugging Face language model with LoRA adapters, and sentences that are padded a batch at a time."""

import re
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling


def adapted(name: str, rank: int = 8) -> torch.nn.Module:
    adapters = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(name), adapters).train()


def sentences(path: Path, tokenizer: str, batch_size: int = 4) -> DataLoader:
    tokenize = AutoTokenizer.from_pretrained(tokenizer)
    tokenize.pad_token = tokenize.eos_token
    rows = [tokenize(text) for text in re.split(r"(?<=\.)\s+", path.read_text(encoding="utf-8").strip())]
    return DataLoader(rows, batch_size, shuffle=True, collate_fn=DataCollatorForLanguageModeling(tokenize, mlm=False))


def own_loss(network: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return network(**batch).loss
