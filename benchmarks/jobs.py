"""Jobs as people write them: a network, often from someone else's package, and a loss that calls it.

The weights and the data are random, so nothing is downloaded.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import distributions, nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import trainer


@dataclass(frozen=True)
class Job:
    """`make()` returns a network, a loss of the network and a batch, and a function that draws so many rows."""

    make: Callable
    batch: int
    steps: int

    @functools.cached_property
    def _parts(self):
        torch.manual_seed(0)
        _, loss, draw = self.make()
        return loss, draw(self.batch * self.steps)

    def network(self):
        torch.manual_seed(0)
        return self.make()[0]

    def optimizer_for(self, network, fused=True):
        return torch.optim.AdamW([each for each in network.parameters() if each.requires_grad], 1e-4, fused=fused)

    def batches(self):
        for rows in torch.randperm(self.batch * self.steps).split(self.batch):
            yield [each.index_select(0, rows) for each in self._parts[1]]

    def loss_of(self, network, batch):
        return self._parts[0](network, batch)

    def run(self, engine):
        """Returns the job as a Lightning user would bring it, with a `DataLoader` and nothing tuned."""
        network = self.network()
        loss, data = self._parts
        loader = DataLoader(TensorDataset(*data), self.batch, shuffle=True)
        optimizer = self.optimizer_for(network, fused=None)
        return trainer.Trainer(network, optimizer, trainer.BatchLoss(loss), {"train": loader}, engine=engine)


def _mlp(*sizes, activation=nn.Tanh):
    layers = [each for pair in itertools.pairwise(sizes) for each in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def policy():
    """PPO for a continuous action."""
    network = nn.ModuleDict({"actor": _mlp(17, 64, 64, 6), "critic": _mlp(17, 64, 64, 1)})
    network.log_std = nn.Parameter(torch.zeros(6))

    def loss(network, batch):
        states, actions, old_log_probs, advantages, returns = batch
        normal = distributions.Normal(network.actor(states), network.log_std.exp())
        ratio = (normal.log_prob(actions).sum(1) - old_log_probs).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        surrogate = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).mean()
        value_loss = (network.critic(states).squeeze(1) - returns).square().mean()
        return surrogate + 0.5 * value_loss - 0.01 * normal.entropy().sum(1).mean()

    def draw(rows):
        actions = torch.randn(rows, 6)
        log_probs = distributions.Normal(0, 1).log_prob(actions).sum(1)
        return torch.randn(rows, 17), actions, log_probs, torch.randn(rows), torch.randn(rows)

    return network, loss, draw


def vae():
    halves = {"encoder": _mlp(256, 128, 24, activation=nn.ReLU), "decoder": _mlp(12, 128, 256, activation=nn.ReLU)}

    def loss(network, batch):
        mean, log_variance = network.encoder(batch[0]).chunk(2, 1)
        drawn = network.decoder(mean + torch.randn_like(mean) * (0.5 * log_variance).exp()).sigmoid()
        divergence = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum()
        return functional.binary_cross_entropy(drawn, batch[0], reduction="sum") + divergence

    return nn.ModuleDict(halves), loss, lambda rows: (torch.rand(rows, 256),)


def pinn():
    """Poisson's equation on a square, which needs second derivatives by the inputs."""

    def slope(values, points):
        return torch.autograd.grad(values, points, torch.ones_like(values), create_graph=True)[0]

    def loss(network, batch):
        points = batch[0].detach().requires_grad_()
        first = slope(network(points), points)
        laplacian = slope(first[:, 0], points)[:, 0] + slope(first[:, 1], points)[:, 1]
        return (laplacian + (torch.pi * points).sin().prod(1)).square().mean() + network(batch[1]).square().mean()

    def draw(rows):
        return torch.rand(rows, 2), torch.stack([torch.rand(rows), torch.randint(2, (rows,)).float()], 1)

    return _mlp(2, 40, 40, 40, 1), loss, draw


def flow():
    """RealNVP, with six coupling layers."""

    def loss(couplings, batch):
        kept, moved = batch[0].chunk(2, 1)
        log_determinant = 0
        for coupling in couplings:
            scale, shift = coupling(kept).chunk(2, 1)
            scale = scale.tanh()
            kept, moved = moved * scale.exp() + shift, kept
            log_determinant = log_determinant + scale.sum(1)
        return (0.5 * torch.cat([kept, moved], 1).square().sum(1) - log_determinant).mean()

    couplings = nn.ModuleList(_mlp(4, 48, 48, 8, activation=nn.SiLU) for _ in range(6))
    return couplings, loss, lambda rows: (torch.randn(rows, 8),)


def graph():
    from torch_geometric.nn import GraphSAGE

    features = torch.randn(2700, 48)
    edges = torch.randint(2700, (2, 10_000))

    def loss(network, batch):
        return functional.cross_entropy(network(features, edges)[batch[0]], batch[1])

    return GraphSAGE(48, 32, 2, 7), loss, lambda rows: (torch.randint(2700, (rows,)), torch.randint(7, (rows,)))


def _padded_tokens(rows, length, vocabulary):
    """Returns token ids and their mask. A quarter of the places are padding."""
    mask = (torch.arange(length) < torch.randint(length // 2, length + 1, (rows, 1))).long()
    return torch.randint(3, vocabulary, (rows, length)) * mask, mask


def _language_model(network, length):
    def loss(network, batch):
        return network(input_ids=batch[0], attention_mask=batch[1], labels=batch[0].where(batch[1] == 1, -100)).loss

    return network, loss, lambda rows: _padded_tokens(rows, length, network.config.vocab_size)


def _text_classifier(length, **sizes):
    from transformers import BertConfig, BertForSequenceClassification

    def loss(network, batch):
        return network(input_ids=batch[0], attention_mask=batch[1], labels=batch[2]).loss

    def draw(rows):
        return *_padded_tokens(rows, length, sizes["vocab_size"]), torch.randint(2, (rows,))

    return BertForSequenceClassification(BertConfig(**sizes)), loss, draw


def _picture_classifier(network, size):
    def loss(network, batch):
        return network(pixel_values=batch[0], labels=batch[1]).loss

    return network, loss, lambda rows: (torch.randn(rows, 3, size, size), torch.randint(10, (rows,)))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=1000, n_positions=96, n_embd=128, n_layer=3, n_head=4, bos_token_id=1, eos_token_id=2
    )
    return _language_model(GPT2LMHeadModel(config), 96)


def bert():
    sizes = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 384}
    return _text_classifier(40, vocab_size=4000, **sizes)


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 256}
    return _picture_classifier(
        ViTForImageClassification(ViTConfig(image_size=28, patch_size=4, num_labels=10, **sizes)), 28
    )


def lstm():
    """A tagger of words, which reads in both directions."""
    layers = {
        "words": nn.Embedding(3000, 96),
        "lstm": nn.LSTM(96, 128, batch_first=True, bidirectional=True),
        "tags": nn.Linear(256, 17),
    }

    def loss(network, batch):
        states, _ = network.lstm(network.words(batch[0]))
        return functional.cross_entropy(network.tags(states).flatten(0, 1), batch[1].flatten())

    return nn.ModuleDict(layers), loss, lambda rows: (torch.randint(3000, (rows, 30)), torch.randint(17, (rows, 30)))


def unet():
    from diffusers import DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    network = UNet2DModel(24, 3, 3, block_out_channels=(32, 64), layers_per_block=1, norm_num_groups=16, **blocks)
    scheduler = DDPMScheduler()

    def loss(network, batch):
        noise = torch.randn_like(batch[0])
        times = torch.randint(1000, noise.shape[:1])
        return functional.mse_loss(network(scheduler.add_noise(batch[0], noise, times), times).sample, noise)

    return network, loss, lambda rows: (torch.randn(rows, 3, 24, 24),)


def resnet18():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic", num_labels=10)
    return _picture_classifier(ResNetForImageClassification(config), 128)


def minilm():
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    return _text_classifier(48, vocab_size=30_522, **sizes)


def lora():
    """Adapters on a network of distilgpt2's shape."""
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    adapters = LoraConfig(r=16, task_type="CAUSAL_LM", fan_in_fan_out=True)
    return _language_model(get_peft_model(GPT2LMHeadModel(GPT2Config(n_layer=6)), adapters), 80)


GROUPS = {
    "small": {
        "policy": Job(policy, 64, 200),
        "vae": Job(vae, 100, 100),
        "pinn": Job(pinn, 256, 50),
        "flow": Job(flow, 128, 50),
        "graph": Job(graph, 140, 40),
    },
    "medium": {
        "gpt2": Job(gpt2, 8, 6),
        "bert": Job(bert, 32, 6),
        "vit": Job(vit, 32, 6),
        "lstm": Job(lstm, 32, 12),
        "unet": Job(unet, 8, 4),
    },
    "large": {"resnet18": Job(resnet18, 12, 3), "minilm": Job(minilm, 16, 3), "lora": Job(lora, 4, 2)},
}
JOBS = {name: job for group in GROUPS.values() for name, job in group.items()}
