"""Ordinary modules, as users write them."""

import torch
from torch import nn
from torch.nn import functional


class Residual(nn.Module):
    """A residual MLP for a table of 20 numbers and 4 categorical codes."""

    def __init__(self, width=128, depth=3):
        super().__init__()
        self.codes = nn.ModuleList(nn.Embedding(50, 8) for _ in range(4))
        self.first = nn.Linear(20 + 4 * 8, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm1d(width),
                nn.Linear(width, 2 * width),
                nn.ReLU(),
                nn.Dropout(0.1),
                nn.Linear(2 * width, width),
            )
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, 5))

    def forward(self, numbers, codes):
        x = self.first(torch.cat([numbers, *(table(codes[:, i]) for i, table in enumerate(self.codes))], 1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class Cnn(nn.Module):
    def __init__(self, width=32, size=28):
        super().__init__()
        self.convolutions = nn.ModuleList(
            [nn.Conv2d(1, width, 3, padding=1), nn.Conv2d(width, 2 * width, 3, padding=1)]
        )
        self.norms = nn.ModuleList([nn.BatchNorm2d(width), nn.BatchNorm2d(2 * width)])
        self.hidden = nn.Linear(2 * width * (size // 4) ** 2, 128)
        self.out = nn.Linear(128, 10)

    def forward(self, x):
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = functional.max_pool2d(norm(convolution(x)).relu(), 2)
        return self.out(self.hidden(x.flatten(1)).relu())


def _convolution(inputs, outputs, kernel=3, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class ResBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = _convolution(inputs, outputs, 3, stride)
        self.conv2 = _convolution(outputs, outputs)
        self.skip = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.conv2(self.conv1(x).relu()) + self.skip(x)).relu()


class ResNet(nn.Module):
    """ResNet-8, for pictures of 3 by 32 by 32."""

    def __init__(self, width=16):
        super().__init__()
        self.stem = _convolution(3, width)
        self.blocks = nn.Sequential(
            ResBlock(width, width, 1), ResBlock(width, 2 * width, 2), ResBlock(2 * width, 4 * width, 2)
        )
        self.out = nn.Linear(4 * width, 10)

    def forward(self, x):
        return self.out(functional.adaptive_avg_pool2d(self.blocks(self.stem(x).relu()), 1).flatten(1))


class GptBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = (each.view(batch, length, self.heads, -1).transpose(1, 2) for each in self.qkv(x).split(width, 2))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, width=128, depth=4, context=64, tokens=65):
        super().__init__()
        self.tokens = nn.Embedding(tokens, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(GptBlock(width, 4) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, tokens, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


class Encoder(nn.Module):
    """Classifies padded sequences of tokens, with torch's own layers and their dropout."""

    def __init__(self, width=64, depth=2, length=32, tokens=1000):
        super().__init__()
        self.tokens = nn.Embedding(tokens, width, padding_idx=0)
        self.positions = nn.Parameter(torch.randn(length, width) / 50)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        self.out = nn.Linear(width, 4)

    def forward(self, tokens):
        return self.out(self.layers(self.tokens(tokens) + self.positions, src_key_padding_mask=tokens == 0)[:, 0])
