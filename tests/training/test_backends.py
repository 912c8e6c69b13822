"""The settings for TF32 and deterministic algorithms, and the loaders that we make ourselves."""

import os

import pytest
import torch
from support import blobs, small_run, watch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from trainer import Trainer
from trainer.data.batching.map_style import MapStyleData
from trainer.training.backend_flags import backend_flags
from trainer.training.options import RunOptions


def switches():
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.backends.cuda.matmul.allow_tf32, torch.are_deterministic_algorithms_enabled(), is_strict


def test_the_switches_hold_during_fit_and_no_longer():
    before, seen = switches(), []
    (run := small_run(tf32=True, deterministic=True)).add_hook(lambda _: seen.append(switches()))
    run.fit(epochs=1)
    assert seen == [(True, True, True)] and switches() == before == (False, False, True)


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_goes_with_either_of_torchs_own_ways_to_set_it(tf32):
    def fit():
        seen = []
        run = small_run(tf32=tf32)
        run.add_hook(lambda _: seen.append((torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32)))
        run.fit(epochs=1)
        assert seen == [("high" if tf32 else "highest", tf32)]

    with backend_flags(RunOptions(tf32=False), torch.device("cpu")):  # This restores the switches for other tests.
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        fit()
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        torch.set_float32_matmul_precision("medium")
        fit()
        assert torch.get_float32_matmul_precision() == "medium"


def test_channels_last_lays_out_the_state_that_an_optimizer_already_has():
    def trained(**options):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(4, 2))
        optimizer = torch.optim.Adam(network.parameters(), 0.01, fused=True)
        data = torch.randn(16, 3, 3, 3), torch.arange(16) % 2
        network(data[0]).square().sum().backward()
        optimizer.step()
        Trainer(network, optimizer, "cross_entropy", {"train": data}, engine="torch", **options).fit(steps=4)
        return network.state_dict()

    torch.testing.assert_close(trained(channels_last=True), trained())


@pytest.mark.parametrize(
    ("device", "options", "expected"),
    [("cpu", {}, (False, True)), ("cuda", {}, (True, False)), ("cuda", {"deterministic": False}, (False, False))],
)
def test_by_default_only_an_accelerator_gets_repeatable_algorithms_where_there_are_any(device, options, expected):
    with backend_flags(RunOptions(**options), torch.device(device)):
        assert switches()[1:] == expected


class Telling(Dataset):
    """Its first two features say which process loaded a row, and what `level` was there."""

    level = 0

    def __len__(self):
        return 20

    def __getitem__(self, row):
        return torch.tensor([os.getpid() / 2**22, self.level, 0, 0, 0, 0]), blobs()[1][row]


def test_loader_workers_are_kept_between_epochs_until_the_data_set_changes():
    run = small_run(data={"train": MapStyleData(rows := Telling(), num_workers=1)}, batch_size=20)
    batches = watch(run, "batch.inputs", every="1 step", phase="batch")
    run.add_hook(lambda _: setattr(rows, "level", 1), "harder", every="3 epochs", times=1)
    run.fit(epochs=5)
    processes, levels = zip(*(batch[0, :2].tolist() for batch in batches), strict=True)
    assert levels == (0, 0, 0, 1, 1)
    assert processes[1] == processes[2] != processes[3] == processes[4]


@pytest.mark.parametrize(("device", "is_pinned"), [("cpu", False), ("cuda", True)])
def test_loader_workers_pin_their_batches_for_cuda(device, is_pinned):
    (samples := MapStyleData(Telling(), num_workers=1)).to(torch.device(device))
    assert samples._new_loader(0).pin_memory is is_pinned


def test_without_workers_only_the_tensors_on_the_cpu_are_pinned(monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor.device.type) or tensor)
    monkeypatch.setattr("trainer.data.batching.batch.move_to_device", lambda raw, device: raw)
    inputs, targets = blobs()
    (samples := MapStyleData(TensorDataset(inputs.to("meta"), targets))).to(torch.device("cuda"))
    assert next(samples.batches(4)).rows == 4 and pinned == ["cpu"]
