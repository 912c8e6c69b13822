import subprocess
import sys

import pytest
import torch
from support import assert_same, blobs, config, mlp, small_run, watch
from torch import nn

from trainer import Hook, Trainer


class Draws(Hook):
    def invoke(self, registry):
        registry["shared.drawn"] = torch.rand((), generator=self.generator).item()


def chances(manual_seed, **options):
    """The held-out rows, the order, a dropout mask and a hook's draw."""
    network = mlp(nn.Dropout())
    torch.manual_seed(manual_seed)
    run = small_run(network, data={"train": blobs(), "validation": 0.2}, **options)
    run.add_hook(Draws())
    order = watch(run, "batch.targets", every="1 step", phase="batch")
    masks = watch(run, "activations.1", every="1 step", reads="activations.1", times=1)
    run.fit(epochs=1)
    rows = run.registry["data.validation.rows"]
    return rows.tolist(), torch.cat(order).tolist(), (masks[0] == 0).tolist(), run.registry["shared.drawn"]


def test_a_run_without_a_seed_follows_torchs():
    assert chances(1) == chances(1) == chances(2, seed=1)
    assert all(one != two for one, two in zip(chances(1), chances(2), strict=True))


def test_a_configs_seed_is_0_whatever_torchs_is():
    torch.manual_seed(5)
    assert Trainer.from_config(config(), {"run.seed": None}).registry["run.seed"] == 0


def test_a_resumed_run_keeps_its_seed():
    def make(manual_seed, out):
        network = mlp(nn.Dropout())
        torch.manual_seed(manual_seed)
        return small_run(network, data={"train": blobs(), "validation": 0.2}, out=out)

    (whole := make(7, "whole")).fit(epochs=3)
    make(7, "broken").fit(steps=5)
    (resumed := make(8, "broken")).fit(epochs=3, resume=True)
    assert_same(whole, resumed)


@pytest.mark.long
def test_a_program_that_seeds_nothing_holds_out_the_same_rows_in_each_process():
    program = "import torch; from trainer.core.randomness import last_manual_seed as seed; print(seed())"
    program += "; torch.manual_seed(2**40); print(seed())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["0", str(2**40)]
