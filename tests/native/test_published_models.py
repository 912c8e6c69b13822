"""Models from other people's packages, unchanged, make native steps."""

import functools
from importlib.metadata import version

import pytest
import torch
from support import assert_near, weights
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from trainer import BatchLoss, Trainer


def tokens():
    mask = (torch.arange(12) < torch.randint(4, 13, (18, 1))).long()
    return torch.randint(3, 50, (18, 12)) * mask, mask


def own_loss(network, batch):
    return network(input_ids=batch[0], attention_mask=batch[1], labels=batch[2]).loss


def causal_data():
    ids, mask = tokens()
    return ids, mask, ids.masked_fill(mask == 0, -100)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {
        "vocab_size": 50,
        "n_positions": 12,
        "n_embd": 16,
        "n_layer": 1,
        "n_head": 2,
        "bos_token_id": 1,
        "eos_token_id": 1,
    }
    return GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)), own_loss, causal_data()


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)), own_loss, causal_data()


def lora():
    from peft import LoraConfig, get_peft_model

    base, loss, data = llama()
    return get_peft_model(base, LoraConfig(r=2, task_type="CAUSAL_LM")), loss, data


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    config = BertConfig(vocab_size=50, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    return BertForSequenceClassification(config), own_loss, (*tokens(), torch.randint(2, (18,)))


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3)
    data = (torch.randn(18, 3, 32, 32), torch.randint(3, (18,)))
    return ResNetForImageClassification(config), lambda network, batch: network(batch[0], labels=batch[1]).loss, data


def graph():
    from torch_geometric.nn import GAT

    edges, features = torch.randint(30, (2, 90)), torch.randn(30, 5)

    def loss(network, batch):
        dtype = next(network.parameters()).dtype
        return F.cross_entropy(network(features.to(dtype), edges)[batch[0]], batch[1])

    return GAT(5, 8, 2, 3, heads=2), loss, (torch.randint(30, (18,)), torch.randint(3, (18,)))


def diffusion():
    from diffusers import DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    network = UNet2DModel(8, 1, 1, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    scheduler = DDPMScheduler()

    def loss(network, batch):
        noise, times = torch.randn(batch[0].shape).to(batch[0].dtype), torch.randint(1000, (len(batch[0]),))
        return F.mse_loss(network(scheduler.add_noise(batch[0], noise, times), times).sample, noise)

    return network, loss, (torch.randn(18, 1, 8, 8),)


def trained(job, dtype, engine="torch"):
    torch.manual_seed(0)
    network, loss, data = job()
    loader = DataLoader(
        TensorDataset(*(each.to(dtype) if each.is_floating_point() else each for each in data)), 6, True
    )
    optimizer = torch.optim.SGD([each for each in network.to(dtype).parameters() if each.requires_grad], 0.02)
    run = Trainer(network, optimizer, BatchLoss(loss), {"train": loader}, engine=engine, seed=0)
    # Before version 5, transformers makes a causal mask with `vmap`, which defines a class in each call.
    makes_classes = job in (gpt2, llama, lora) and version("transformers").startswith("4.")
    assert run.fit(steps=5)["run.engine"] == engine.replace("auto", "hybrid" if makes_classes else "native")
    return weights(run)


SLOW = [pytest.param(job, marks=pytest.mark.long) for job in (llama, resnet, graph, diffusion)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("job", [gpt2, lora, bert, *SLOW])
def test_it_trains_as_on_the_torch_engine(job):
    assert_near(trained(job, torch.float32, "auto"), functools.partial(trained, job))
