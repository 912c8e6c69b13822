"""Proximal policy optimization on Gymnasium's CartPole: an agent, its loss, and a hook that plays."""

import gymnasium
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from trainer import Hook, Registry


def _perceptron(outputs: int, last_gain: float) -> nn.Sequential:
    layers = [nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy = _perceptron(2, 0.01)
        self.value = _perceptron(1, 1.0)

    def forward(self, observations: Tensor) -> Tensor:
        """Returns the logit of each action."""
        return self.policy(observations)


def rollout_buffer(size: int) -> TensorDataset:
    """Returns room for the observations, actions, log-probabilities, advantages and returns of one rollout."""
    return TensorDataset(torch.zeros(size, 4), torch.zeros(size, dtype=torch.int64), *torch.zeros(3, size))


def clipped_loss(agent: Agent, batch: list[Tensor], clip: float) -> dict[str, Tensor]:
    observations, actions, old_log_probabilities, advantages, returns = batch
    log_probabilities = agent(observations).log_softmax(1).gather(1, actions[:, None])[:, 0]
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    ratio = (log_probabilities - old_log_probabilities).exp()
    policy = -torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()
    value = (agent.value(observations)[:, 0] - returns).square().mean()
    return {"loss": policy + 0.5 * value, "policy": policy, "value": value}


@torch.no_grad()
def play(agent: Agent, size: int, generator: torch.Generator, discount: float, smoothing: float):
    """Plays `size` moves from a new start. Returns the buffer's tensors, and the return of each finished episode."""
    game = gymnasium.make("CartPole-v1")
    observation, _ = game.reset(seed=int(torch.randint(2**31, (), generator=generator)))
    moves = []
    episodes = [0.0]
    for chance in torch.rand(size, generator=generator).tolist():
        before = torch.from_numpy(observation)
        action = int(chance < agent(before).softmax(0)[1])
        observation, reward, has_fallen, is_out_of_time, _ = game.step(action)
        moves.append((before, action, reward, torch.from_numpy(observation), has_fallen, has_fallen or is_out_of_time))
        episodes[-1] += reward
        if has_fallen or is_out_of_time:
            observation, _ = game.reset()
            episodes.append(0.0)

    befores, actions, rewards, afters, falls, ends = zip(*moves, strict=True)
    observations, actions = torch.stack(befores), torch.tensor(actions)
    values = agent.value(observations)[:, 0]
    future = agent.value(torch.stack(afters))[:, 0] * ~torch.tensor(falls)
    advantages = (torch.tensor(rewards) + discount * future - values).tolist()
    for move in reversed(range(size - 1)):
        advantages[move] += discount * smoothing * advantages[move + 1] * (not ends[move])
    advantages = torch.tensor(advantages)
    log_probabilities = agent(observations).log_softmax(1).gather(1, actions[:, None])[:, 0]
    return [observations, actions, log_probabilities, advantages, advantages + values], episodes[:-1]


class Play(Hook):
    """Fills the training set with a new rollout before every `epochs` epochs, and scores the episodes in it."""

    every = "epoch start"
    writes = "scores.play.return"

    def __init__(self, epochs: int = 10, discount: float = 0.99, smoothing: float = 0.95) -> None:
        self.epochs = epochs
        self.discount = discount
        self.smoothing = smoothing

    def invoke(self, registry: Registry) -> None:
        if registry["run.epoch"] % self.epochs:
            return
        buffer = registry["data.train.self"].dataset  # Checkpoints hold it, since it changes.
        rollout, episodes = play(registry["network.self"], len(buffer), self.generator, self.discount, self.smoothing)
        registry["scores.play.return"] = sum(episodes) / len(episodes)
        for room, values in zip(buffer.tensors, rollout, strict=True):
            room.copy_(values)
