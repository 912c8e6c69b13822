"""A variational autoencoder for digits of 8 by 8 pixels, its loss, and a hook that anneals it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer import Registry

PIXELS = 64


class Vae(nn.Module):
    def __init__(self, width: int = 256, latent: int = 8) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(PIXELS, width), nn.ReLU(), nn.Linear(width, 2 * latent))
        self.decoder = nn.Sequential(nn.Linear(latent, width), nn.ReLU(), nn.Linear(width, PIXELS))

    def forward(self, pixels: Tensor) -> Tensor:
        """Returns the most likely reconstruction."""
        mean, _ = self.encoder(pixels).chunk(2, 1)
        return self.decoder(mean).sigmoid()


def evidence_bound(vae: Vae, batch: tuple[Tensor, Tensor], beta: float) -> dict[str, Tensor]:
    """Returns the negative ELBO, with its KL term scaled by `beta`, and each of the two terms."""
    pixels = batch[0]
    mean, log_variance = vae.encoder(pixels).chunk(2, 1)
    latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
    logits = vae.decoder(latent)
    error = functional.binary_cross_entropy_with_logits(logits, pixels, reduction="sum") / len(pixels)
    kl = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
    return {"loss": error + beta * kl, "reconstruction": error, "kl": kl}


def anneal(registry: Registry, steps: int) -> None:
    """Raises `beta` from 0 to 1 over the first `steps` steps."""
    registry["loss.beta"] = min(1.0, registry["run.step"] / steps)
