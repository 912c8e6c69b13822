"""A network that learns a damped oscillation from its equation: u'' + 2 d u' + w² u = 0, u(0) = 1, u'(0) = 0."""

import torch
from torch import Tensor, nn

DAMPING = 2.0
FREQUENCY = 12.0


class Oscillator(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
        )

    def forward(self, times: Tensor) -> Tensor:
        """Its form meets both initial conditions."""
        return 1 + (4 * times).tanh().square() * self.layers(8 * times - 4)


def times_and_solution(count: int) -> tuple[Tensor, Tensor]:
    """Returns times from 0 to 1 and the exact solution, which only the scorer looks at."""
    times = torch.linspace(0, 1, count)[:, None]
    frequency = (FREQUENCY**2 - DAMPING**2) ** 0.5
    phase = frequency * times
    return times, (-DAMPING * times).exp() * (phase.cos() + DAMPING / frequency * phase.sin())


def residual(network: Oscillator, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    times = batch[0].detach().requires_grad_()
    position = network(times)
    (speed,) = torch.autograd.grad(position.sum(), times, create_graph=True)
    (acceleration,) = torch.autograd.grad(speed.sum(), times, create_graph=True)
    error = (acceleration + 2 * DAMPING * speed) / FREQUENCY**2 + position
    return 1e4 * error.square().mean(), position
