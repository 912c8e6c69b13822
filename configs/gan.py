"""A generator and a critic for digits of 8 by 8 pixels, their losses, and a hook that saves drawings."""

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import softplus

from trainer import Hook, Registry

NOISE = 16
PIXELS = 64


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Gan(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.generator = mlp(NOISE, width, PIXELS)
        self.critic = mlp(PIXELS, width, 1)

    def forward(self, noise: Tensor) -> Tensor:
        return self.generator(noise).sigmoid()


def noise_for(real: Tensor) -> Tensor:
    return real.new_empty(len(real), NOISE).normal_()


def critic_loss(gan: Gan, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    real = batch[0]
    with torch.no_grad():
        fake = gan(noise_for(real))
    real_logits = gan.critic(real)
    fake_logits = gan.critic(fake)
    loss = softplus(-real_logits).mean() + softplus(fake_logits).mean()
    return {"loss": loss, "fooled": (fake_logits > 0).float().mean()}


def generator_loss(gan: Gan, batch: tuple[Tensor, Tensor]) -> Tensor:
    fake = gan(noise_for(batch[0]))
    return softplus(-gan.critic(fake)).mean()


class Draw(Hook):
    """Saves 40 digits from the same noise each time, as drawn-<step>.png in the run's folder."""

    reads = ("network.self",)

    @torch.no_grad()
    def invoke(self, registry: Registry) -> None:
        files = registry["run.files"]
        if not files:
            return
        gan = registry["network.self"]
        noise = torch.randn(40, NOISE, generator=torch.Generator().manual_seed(0))
        digits = gan(noise.to(gan.critic[0].bias.device)).view(4, 10, 8, 8)
        tiles = nn.functional.pad(digits, [1, 1, 1, 1])  # (4 rows, 10 columns, 10, 10)
        sheet = tiles.transpose(1, 2).reshape(40, 100)
        pixels = (255 - 255 * sheet).byte().cpu().numpy()
        with files.writing(f"drawn-{registry['run.step']:06d}.png") as path:
            Image.fromarray(pixels).resize((600, 240), Image.Resampling.NEAREST).save(path, "PNG")
