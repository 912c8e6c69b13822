"""Knowledge distillation (Hinton et al., 2015) as a loss that holds its teacher."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer import load_model


class Distillation(nn.Module):
    """A loss against the teacher's predictions and the labels. The teacher is neither trained nor saved."""

    def __init__(self, teacher: Path, temperature: float = 2.0, share: float = 0.7) -> None:
        super().__init__()
        self.teacher = load_model(teacher).network
        self.temperature = temperature
        self.share = share  # This is the weight of the teacher's term, and the labels get the rest.

    def forward(self, student: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        inputs, labels = batch
        with torch.no_grad():
            teacher_probabilities = (self.teacher(inputs) / self.temperature).softmax(1)
        logits = student(inputs)
        log_probabilities = (logits / self.temperature).log_softmax(1)
        soft = functional.kl_div(log_probabilities, teacher_probabilities, reduction="batchmean")
        hard = functional.cross_entropy(logits, labels)
        loss = self.share * self.temperature**2 * soft + (1 - self.share) * hard
        return {"loss": loss, "outputs": logits, "soft": soft, "hard": hard}
