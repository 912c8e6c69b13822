"""A small GPT that reads a text byte by byte, and a hook that prints what it writes."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer import Hook, Registry, logger

BYTES = 256
CONTEXT = 48


class Characters(torch.utils.data.Dataset):
    """Passages of a text, from the fraction `start` of its length to `stop`, each with the bytes that come next."""

    def __init__(self, path: Path, start: float = 0, stop: float = 1, stride: int = CONTEXT) -> None:
        text = torch.tensor(list(path.read_bytes()))
        part = text[int(start * len(text)) : int(stop * len(text))]
        self.passages = part.unfold(0, CONTEXT + 1, stride)

    def __len__(self) -> int:
        return len(self.passages)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.passages[row, :-1], self.passages[row, 1:]


class Block(nn.Module):
    """A pre-norm transformer block: causal self-attention, and then an MLP."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.join = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.drop = nn.Dropout(0.2)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.attend(x).unflatten(-1, (3, self.heads, -1))  # (batch, time, 3, heads, head width)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.drop(self.join(attended.transpose(1, 2).flatten(2)))
        return x + self.drop(self.think(x))


class Gpt(nn.Module):
    def __init__(self, width: int = 64, depth: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.tokens = nn.Embedding(BYTES, width)
        self.places = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.places.weight[: tokens.shape[1]]
        return self.head(self.blocks(x))


class Sample(Hook):
    """Continues `prompt`. It draws from its own generator, so sampling does not change the training."""

    reads = ("network.self",)

    def __init__(self, prompt: str = "The ", length: int = 70, temperature: float = 0.6) -> None:
        self.prompt = prompt
        self.length = length
        self.temperature = temperature

    @torch.no_grad()
    def invoke(self, registry: Registry) -> None:
        network = registry["network.self"].eval()
        text = list(self.prompt.encode())
        for _ in range(self.length):
            context = torch.tensor([text[-CONTEXT:]], device=network.places.weight.device)
            logits = network(context)[0, -1].cpu()
            probabilities = (logits / self.temperature).softmax(0)
            text.append(int(torch.multinomial(probabilities, 1, generator=self.generator)))
        network.train()
        logger.info(f"step {registry['run.step']}: {bytes(text).decode(errors='replace')}")
