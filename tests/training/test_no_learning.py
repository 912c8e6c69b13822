"""Weights that should learn do, those that should not stay, and a run that learnt nothing fails."""

import pytest
import torch
from support import assert_resumes, assert_same, blobs, mlp, refused, small_run, weights
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainer import BatchLoss, Graph, RunError, hooks

X, Y = blobs()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_loader", [False, True])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_half_precision_weights_learn_as_the_same_values_in_float32_do(dtype, is_loader, is_mixed):
    def trained(convert):
        network, x = convert(mlp(nn.LayerNorm(9)).to(dtype)), convert(X.to(dtype))
        data = {"train": DataLoader(TensorDataset(x, Y), 10) if is_loader else (x, Y), "validation": (x, Y)}
        precision = str(dtype).removeprefix("torch.") if is_mixed else "float32"
        small_run(network, lambda p: torch.optim.AdamW(p, 1e-4), data=data, precision=precision).fit(epochs=3)
        return network

    ours = trained(lambda each: each)
    assert_same(ours, trained(lambda each: each.float()))
    assert (ours[1].weight != 1).all()  # a step of 1e-4 is lost on a 16-bit 1


def test_a_frozen_half_precision_base_stays_so_and_cannot_be_thawed():
    (network := mlp())[0].bfloat16().requires_grad_(False)
    run = small_run(network, precision="bfloat16")
    run.add_hook(lambda registry: registry.assign("layers.0.frozen", False), "thaw", after="2 epochs")
    run.fit(epochs=1)
    assert network[0].weight.dtype is torch.bfloat16
    with refused("layers.0.weight", "network.float()"):
        run.fit(epochs=3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss": lambda outputs, _: 1e4 * outputs.float().square().sum(), "precision": "float16"}, "overflowed"),
        ({"loss": lambda outputs, _: outputs.detach().square().mean()}, "detach"),
        ({"frozen": "layers.*"}, "frozen"),
    ],
)
@pytest.mark.parametrize("stops_early", [False, True])
def test_a_run_that_changes_no_weight_fails(options, cause, stops_early, tmp_path):
    run = small_run(**options, out="run")
    run.add_hook(hooks.EarlyStop(patience=1), enabled=stops_early)
    with pytest.raises(RunError, match=f"changed a weight.*{cause}"):
        run.fit(steps=12)
    assert not (tmp_path / "run/model.safetensors").exists()


def with_norm():
    return nn.Sequential(
        nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.BatchNorm1d(9, affine=False)), nn.Linear(9, 3)
    )


@pytest.mark.parametrize("is_in_eval", [False, True])
@pytest.mark.parametrize("way", ["option", "registry", "graph"])
def test_a_frozen_batch_norm_keeps_its_statistics(way, is_in_eval, engine):
    layers = [{"name": "0", "type": "batch_norm", "frozen": True}, {"type": "dense", "size": 3}]
    network = Graph(layers, (6,)) if way == "graph" else with_norm()
    run = small_run(network, engine=engine, frozen="layers.0" if way == "option" else ())
    if way == "registry":
        run.registry["layers.0.frozen"] = True
    before = weights(frozen := run.registry["layers.0"])
    if is_in_eval:
        network.eval()
    run.fit(epochs=1)
    assert_same(frozen, before)
    run.registry["layers.0.frozen"] = False
    run.fit(epochs=2)
    assert not any(tensor.equal(before[name]) for name, tensor in weights(frozen).items() if "0.bias" not in name)


def test_freezing_and_thawing_a_batch_norm_resumes():
    def make(out):
        torch.manual_seed(0)
        run = small_run(with_norm(), out=out)
        run.add_hook(lambda r: r.assign("layers.0.frozen", 5 <= r["run.step"] < 12), "ice", every="1 step")
        return run

    assert_resumes(make, epochs=4)


def test_a_batch_norm_that_only_needs_no_gradients_moves_as_in_a_hand_loop():
    (network := with_norm())[0].requires_grad_(False)
    small_run(network).fit(epochs=1)
    assert network[0][1].num_batches_tracked == 5


def test_a_pretrained_part_learns_in_training_mode_and_a_frozen_one_or_the_users_own_does_not():
    class Pretrained(nn.Sequential):
        @classmethod
        def from_pretrained(cls):
            return cls(nn.Linear(9, 9), nn.Dropout()).eval()

    parts = [Pretrained.from_pretrained(), Pretrained.from_pretrained().requires_grad_(False), nn.Dropout().eval()]
    small_run(mlp(*parts)).fit(steps=1)
    assert [part.training for part in parts] == [True, False, False]


def test_one_of_several_optimizers_may_have_nothing_to_do_yet():
    network = mlp()
    optimizers = {"first": torch.optim.SGD(network[0].parameters()), "last": torch.optim.SGD(network[2].parameters())}
    run = small_run(network, lambda _: optimizers, BatchLoss(lambda n, batch: n[0](batch[0]).square().mean()))
    assert run.fit(steps=3)["run.step"] == 3
