"""A Hugging Face language model, its data and its loss, for the fine-tuning example."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def pretrained(name: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name)


class Passages(torch.utils.data.Dataset):
    """A text file, cut into runs of `length` tokens."""

    def __init__(self, path: Path, tokenizer: str, length: int = 32) -> None:
        text = path.read_text(encoding="utf-8")
        tokens = torch.tensor(AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False).input_ids)
        self.passages = tokens.unfold(0, length, length)

    def __len__(self) -> int:
        return len(self.passages)

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        return {"input_ids": self.passages[row], "labels": self.passages[row]}


def next_token_loss(network: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return network(**batch).loss
