"""Knowledge distillation (Hinton et al., 2015) as a loss that holds its teacher."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer import load_model


class Distillation(nn.Module):
    """The teacher is not part of the network, so it is neither trained nor saved."""

    def __init__(self, teacher: Path, temperature: float = 2.0, share: float = 0.7) -> None:
        super().__init__()
        self.teacher = load_model(teacher).network
        self.temperature, self.share = temperature, share

    def forward(self, student: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        inputs, labels = batch
        with torch.no_grad():
            taught = (self.teacher(inputs) / self.temperature).softmax(1)
        logits = student(inputs)
        soft = functional.kl_div((logits / self.temperature).log_softmax(1), taught, reduction="batchmean")
        hard = functional.cross_entropy(logits, labels)
        loss = self.share * self.temperature**2 * soft + (1 - self.share) * hard
        return {"loss": loss, "outputs": logits, "soft": soft, "hard": hard}
