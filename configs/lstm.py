"""A language model whose LSTM carries its state from each batch to the next: truncated backpropagation through time."""

import gzip
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer import Registry

State = tuple[Tensor, Tensor]


class Lstm(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(128, 32)
        self.lstm = nn.LSTM(32, width, batch_first=True)
        self.head = nn.Linear(width, 128)

    def forward(self, characters: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        outputs, state = self.lstm(self.embedding(characters), state)
        return self.head(outputs), state


def strands(path: Path, start: float, end: float, count: int = 32, length: int = 48) -> tuple[Tensor, Tensor]:
    """Cuts a share of the text into `count` strands. Row r of each batch goes on where row r of the last one ended."""
    text = torch.tensor(list(gzip.decompress(path.read_bytes())))
    text = text[int(start * len(text)) : int(end * len(text))]
    size = (len(text) - 1) // (count * length) * count * length
    inputs, targets = (part.view(count, -1, length).transpose(0, 1) for part in (text[:size], text[1 : size + 1]))
    return inputs.reshape(-1, length), targets.reshape(-1, length)


class CarriedLoss(nn.Module):
    """The state is a buffer, so checkpoints hold it, and a validation puts it back as it was."""

    def __init__(self, strands: int = 32, width: int = 128) -> None:
        super().__init__()
        self.register_buffer("training_state", torch.zeros(2, 1, strands, width))
        self.register_buffer("validation_state", torch.zeros(2, 1, strands, width))

    def forward(self, network: Lstm, batch: tuple[Tensor, Tensor]) -> Tensor:
        state = self.training_state if network.training else self.validation_state
        logits, new_state = network(batch[0], tuple(state.clone()))
        state.copy_(torch.stack(new_state).detach())
        return functional.cross_entropy(logits.flatten(0, 1), batch[1].flatten())


def forget(registry: Registry) -> None:
    registry["loss.self"].function.training_state.zero_()
