"""Nothing that is not finite passes as success."""

import math
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import Script, assert_same, blobs, command, mlp, refused, small_run, threads, weights
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainer import RunError, batch_order, hooks, load_model
from trainer.mergers import TaskArithmeticMerger, merge_files
from trainer.native.finite import squared_norm


@given(st.lists(st.sampled_from([0, 1, 7, 63, 64, 65, 16385, 70000]), min_size=1, max_size=4), st.data())
def test_the_kernel_finds_any_one_value(isa, sizes, data):
    tensors = [torch.full((size,), 3e38) for size in sizes]
    with threads(2):
        assert squared_norm(tensors) == pytest.approx(sum(sizes) * 9e76)
        if len(tensor := data.draw(st.sampled_from(tensors))):
            tensor[data.draw(st.integers(0, len(tensor) - 1))] = data.draw(
                st.sampled_from([math.nan, math.inf, -math.inf])
            )
            assert not any(
                math.isfinite(squared_norm(list(map(f, tensors))))
                for f in (torch.clone, torch.Tensor.double, torch.Tensor.to_sparse)
            )


class Root(nn.Module):
    def forward(self, x):
        return x + (x * 0).sqrt()


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0}, {"clip_value": 1.0}, {"accumulate": 2}])
def test_a_gradient_stops_before_the_update_and_names_the_rows(options):
    run = small_run(mlp(Root()), **options)
    before, rows = weights(run), ", ".join(map(str, batch_order(50, 0, 0)[:10].tolist()))
    with pytest.raises(RunError, match=f"gradient of layers.0.bias is not finite at step 1.*rows {rows}"):
        run.fit(epochs=1)
    assert_same(run, before)


def test_a_hook_may_mend_a_gradient():
    def mend(registry):
        for gradient in registry.select("grads.**").values():
            gradient.nan_to_num_(0, 0, 0)

    (run := small_run(mlp(Root()))).add_hook(mend, every="1 step", phase="gradients", reads="grads.**")
    assert run.fit(epochs=1)["run.step"] == 5


def test_a_gradient_that_overflows_under_a_finite_loss_reaches_no_weight(engine):
    network = nn.Sequential(nn.Linear(6, 9, bias=False), nn.Linear(9, 3, bias=False))
    with torch.no_grad():
        network[0].weight.mul_(1e-30), network[1].weight.mul_(1e20)
    x, y = blobs()
    run = small_run(network, data={"train": (x * 1e25, y)}, engine=engine)
    before = weights(run)
    with pytest.raises(RunError, match="gradient of layers.0.weight is not finite at step 1"):
        run.fit(epochs=1)
    assert_same(run, before)


def test_huge_values_with_finite_gradients_still_train(engine):
    network, (x, y) = nn.Linear(6, 3), blobs()
    run = small_run(network, lambda p: torch.optim.SGD(p, 1e-36), data={"train": (x * 1e17, y)}, engine=engine)
    assert run.fit(epochs=2)["run.step"] == 10


@pytest.mark.parametrize("out", [None, "run"])
def test_the_last_update_is_checked_too(engine, out):
    x, y = blobs()
    run = small_run(
        nn.Linear(6, 3), lambda p: torch.optim.SGD(p, 3e38), data={"train": (x * 1e3, y)}, engine=engine, out=out
    )
    with pytest.raises(RunError, match="layers.weight holds an infinity after step 1.*rows"):
        run.fit(steps=1)
    assert not out or os.listdir("run/checkpoints") == ["failed-000000001.model.safetensors"]
    assert not os.path.exists("run/model.safetensors")


def test_an_exported_average_that_is_not_finite_is_not_saved():
    (run := small_run(data={"train": blobs()}, out="run")).add_hook(hooks.SWA(export=True))
    run.add_hook(lambda registry: registry["shared.swa.network"][0].bias.fill_(math.nan), priority=9)
    with pytest.raises(RunError, match="layers.0.bias holds NaN"):
        run.fit(epochs=1)
    assert not os.path.exists("run/model.safetensors")


def test_a_mask_of_infinities_is_no_fault():
    network = mlp()
    network.register_buffer("mask", torch.full((2,), -math.inf))
    assert small_run(network, out="run").fit(epochs=1)["run.stop_reason"] == "finished"


def test_a_data_sets_bad_row_is_named_in_its_own_numbering():
    x, y = blobs()
    x[37, 2] = math.nan
    for data in ({"train": TensorDataset(x, y)}, {"train": DataLoader(TensorDataset(x, y), 4), "validation": 0.1}):
        with pytest.raises(RunError, match=r"inputs are not finite in row 37 \(counted"):
            small_run(data=data).fit(epochs=1)
    with pytest.raises(RunError, match=r"outputs are NaN for row 37 \(counted.*inputs are not finite"):
        small_run(data={"train": blobs(), "validation": TensorDataset(x, y)}).fit(epochs=1)
    with pytest.raises(RunError, match="batch 3 of this epoch"):
        small_run(data={"train": list(zip(x.split(10), y.split(10), strict=True))}).fit(epochs=1)


def test_a_validation_loss_that_is_not_finite_is_pointed_out_once(log):
    x, y = blobs()[0], torch.zeros(50, 3)
    (huge := y.clone())[44] = 1e30
    small_run(loss=nn.MSELoss(), data={"train": (x, y), "validation": (x, huge)}).fit(epochs=2)
    assert sum("validation loss is not finite for rows " in line and "44" in line for line in log) == 1


def test_a_prediction_that_is_not_finite_is_an_error():
    (run := small_run(mlp(nn.Identity()), out="run")).add_hook(Script("layers.0.weight", [9.0]), every="stop")
    run.fit(epochs=1)
    x = torch.ones(3, 6)
    x[1] = 3e38
    with pytest.raises(RunError, match="row 1: the prediction is not finite"):
        load_model("run").predict(x)
    np.save("x.npy", x.numpy())
    command("predict", "run", "x.npy", "--out", "p.csv", code=1)
    assert not os.path.exists("p.csv")


def test_a_merge_that_overflows_writes_nothing():
    for name, value in (("base", 0), ("a", 6e4), ("b", 6e4)):
        save_file({"w": torch.tensor([value], dtype=torch.float16)}, f"{name}.safetensors")
    with refused("not finite in torch.float16"):
        merger = TaskArithmeticMerger().add_entry("layers.**")
        merge_files(merger, ["a.safetensors", "b.safetensors"], "out.safetensors", base="base.safetensors")
    assert not os.path.exists("out.safetensors")
