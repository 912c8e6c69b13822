"""A small denoising diffusion model of digits of 8 by 8 pixels, and a hook that draws from it."""

import math

import torch
from PIL import Image
from torch import Tensor, nn

from trainer import Hook, Registry

PIXELS = 64


class Denoiser(nn.Module):
    """Predicts the clean picture from a noisy one and the time, which goes from 0 (clean) to 1 (pure noise)."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.register_buffer("frequencies", math.pi * 2.0 ** torch.arange(8) / 2)
        self.first = nn.Linear(PIXELS + 16, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(2)
        )
        self.last = nn.Linear(width, PIXELS)

    def forward(self, noisy: Tensor, times: Tensor) -> Tensor:
        angles = times * self.frequencies
        hidden = self.first(torch.cat([noisy, angles.sin(), angles.cos()], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.last(hidden)


def _mix(clean: Tensor, noise: Tensor, times: Tensor) -> Tensor:
    return (times * math.pi / 2).cos() * clean + (times * math.pi / 2).sin() * noise


def denoising_loss(network: Denoiser, batch: tuple[Tensor, Tensor]) -> Tensor:
    clean = 2 * batch[0] - 1
    times = torch.rand(len(clean), 1, device=clean.device)
    return (network(_mix(clean, torch.randn_like(clean), times), times) - clean).square().mean()


@torch.no_grad()
def sample(network: Denoiser, count: int, generator: torch.Generator | None = None, steps: int = 50) -> Tensor:
    """Returns pictures with values from 0 to 1."""
    device = network.frequencies.device
    noisy = torch.randn(count, PIXELS, generator=generator).to(device)
    for step in range(steps, 0, -1):
        times = torch.full((count, 1), step / steps, device=device)
        clean = network(noisy, times).clamp(-1, 1)
        noise = (noisy - _mix(clean, 0, times)) / (times * math.pi / 2).sin()
        noisy = _mix(clean, noise, times - 1 / steps)
    return (noisy + 1) / 2


class Draw(Hook):
    """Saves drawings of the final model, which has the averaged weights."""

    every = "finish"

    def invoke(self, registry: Registry) -> None:
        if folder := registry["run.folder"]:
            drawings = sample(registry["network.self"], 64, self.generator).view(8, 8, 8, 8)
            grid = nn.functional.pad(drawings, (2, 2, 2, 2)).transpose(1, 2).reshape(96, 96)
            picture = Image.fromarray((255 - 255 * grid).byte().cpu().numpy())
            picture.resize((384, 384), Image.Resampling.NEAREST).save(folder / "drawings.png")
