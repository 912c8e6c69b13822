"""A generator and a critic for digits of 8 by 8 pixels, their losses, and a hook that saves drawings."""

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import softplus

from trainer import Hook, Registry

NOISE, PIXELS = 16, 64


def stack(inputs: int, width: int, outputs: int) -> nn.Sequential:
    hidden = [nn.Linear(inputs, width), nn.LeakyReLU(0.2), nn.Linear(width, width), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Gan(nn.Module):
    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.generator, self.critic = stack(NOISE, width, PIXELS), stack(PIXELS, width, 1)

    def forward(self, noise: Tensor) -> Tensor:
        return self.generator(noise).sigmoid()


def noise_for(real: Tensor) -> Tensor:
    return real.new_empty(len(real), NOISE).normal_()


def critic_loss(gan: Gan, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    real = batch[0]
    with torch.no_grad():
        fake = gan(noise_for(real))
    of_real, of_fake = gan.critic(real), gan.critic(fake)
    return {"loss": softplus(-of_real).mean() + softplus(of_fake).mean(), "fooled": (of_fake > 0).float().mean()}


def generator_loss(gan: Gan, batch: tuple[Tensor, Tensor]) -> Tensor:
    return softplus(-gan.critic(gan(noise_for(batch[0])))).mean()


class Draw(Hook):
    """Saves 40 digits from the same noise each time, as drawn-<step>.png in the run's folder."""

    reads = ("network.self",)

    @torch.no_grad()
    def invoke(self, registry: Registry) -> None:
        if files := registry["run.files"]:
            gan, noise = registry["network.self"], torch.randn(40, NOISE, generator=torch.Generator().manual_seed(0))
            digits = nn.functional.pad(gan(noise.to(gan.critic[0].bias.device)).view(4, 10, 8, 8), [1] * 4)
            sheet = (255 - 255 * digits.transpose(1, 2).reshape(40, 100)).byte().cpu().numpy()
            with files.writing(f"drawn-{registry['run.step']:06d}.png") as path:
                Image.fromarray(sheet).resize((600, 240), Image.Resampling.NEAREST).save(path, "PNG")
