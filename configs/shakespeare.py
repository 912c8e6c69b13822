"""A character-level GPT that is shaped to learn in few steps, and the text that it reads."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 64


def passages(path: Path, start: float = 0, stop: float = 1) -> tuple[Tensor, Tensor]:
    """Cuts a part of a gzipped text into passages, and returns them with the characters that come next.

    Every character but the part's first is a target once. The last passage is filled up with ignored targets.
    """
    _, text = np.unique(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8), return_inverse=True)
    part = torch.from_numpy(text[int(start * len(text)) : int(stop * len(text))])
    filling = (0, -(len(part) - 1) % CONTEXT)
    inputs = functional.pad(part[:-1], filling)
    targets = functional.pad(part[1:], filling, value=-100)
    return inputs.view(-1, CONTEXT), targets.view(-1, CONTEXT)


def normalised(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


class Block(nn.Module):
    """Causal self-attention, and then an MLP. Both start as the identity, since their last layers are zero."""

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.join = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        nn.init.zeros_(self.join.weight)
        nn.init.zeros_(self.down.weight)
        # Each head prefers near characters by a slope of its own (ALiBi), so no positions have to be learnt.
        distances = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT)
        slopes = 2 ** -torch.linspace(0, 3, heads)[:, None, None]
        self.register_buffer("bias", (-slopes * distances).masked_fill(distances < 0, -torch.inf), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        length = x.shape[1]
        query, key, value = self.qkv(normalised(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, self.bias[None, :, :length, :length])
        x = x + self.join(attended.transpose(1, 2).flatten(2))
        return x + self.down(self.up(normalised(x)).relu().square())


class Gpt(nn.Module):
    """Each place starts from the embeddings of its last few characters, which attention would be slow to gather."""

    def __init__(
        self, characters: int = 65, width: int = 64, depth: int = 2, heads: int = 2, hidden: int = 256, recent: int = 4
    ) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(characters, width) for _ in range(recent))
        self.blocks = nn.Sequential(*(Block(width, heads, hidden) for _ in range(depth)))
        self.head = nn.Linear(width, characters)
        nn.init.zeros_(self.head.weight)
        for back, table in enumerate(self.embeddings):
            nn.init.normal_(table.weight, std=0.5**back)

    def forward(self, tokens: Tensor) -> Tensor:
        x = sum(table(functional.pad(tokens, (back, -back))) for back, table in enumerate(self.embeddings))
        return self.head(normalised(self.blocks(x)))
