"""A Hugging Face language model, its data and its loss, for the fine-tuning example."""

from pathlib import Path

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainer import UsageError

IGNORED = -100  # The model leaves this label out of its loss.


def pretrained(name: str) -> torch.nn.Module:
    """Loads the model in float32, since half-precision weights would round the small updates of a tuning away."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()


class Passages(torch.utils.data.Dataset):
    """A text file and the end token, cut into runs of `length` tokens. The last run is padded.

    Nothing predicts a passage's first token, so each passage begins with the last token of the one before.
    """

    def __init__(self, path: Path, tokenizer: str, length: int = 32) -> None:
        tokenize = AutoTokenizer.from_pretrained(tokenizer)
        text = path.read_text(encoding="utf-8-sig")
        if not text.strip():
            raise UsageError(f"{path} has no text")
        tokens = tokenize(text, verbose=False).input_ids
        if tokenize.eos_token_id not in (None, tokens[-1]):
            tokens.append(tokenize.eos_token_id)
        padding = (1 - len(tokens)) % (length - 1)
        padded = functional.pad(torch.tensor(tokens), (0, padding), value=IGNORED)
        self.labels = padded.unfold(0, length, length - 1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> dict[str, torch.Tensor]:
        return {"input_ids": self.labels[row].clamp(min=0), "labels": self.labels[row]}


def next_token_loss(network: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return network(**batch).loss
