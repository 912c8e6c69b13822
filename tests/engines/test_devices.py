"""The accelerator's path, on a stand-in that refuses CPU tensors and float64, and counts waits."""

import pickle
import subprocess
import sys

import pytest
import torch
from support import ROOT

pytestmark = pytest.mark.xdist_group("stand-in")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    subprocess.run([sys.executable, ROOT / "tests/on_stand_in.py", "results"], cwd=folder, check=True, timeout=280)
    return pickle.loads((folder / "results").read_bytes())


@pytest.mark.parametrize("name", ["iris", "digits", "wdbc", "merging", "maximise", "gpt", "gan", "vae", "distillation"])
def test_the_examples_train(results, name):
    assert results[name] == 3


def test_adagrad_and_the_scores_are_those_of_the_cpu(results):
    torch.testing.assert_close(*results["scored"], rtol=1e-5, atol=1e-6)


def test_the_devices_generator_and_shared_tensors_resume(results):
    torch.testing.assert_close(*results["resumed"], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["plain", "accumulated", "clipped", "ema"])
def test_more_steps_make_no_more_waits(results, name):
    few, many = results["waits"][name]
    assert 0 < few == many


def test_a_hook_that_reads_the_loss_without_saying_so_gets_it(results):
    seen, losses = results["losses"]
    assert seen == losses and min(seen) > 0


def test_accuracy_waits_only_at_the_end_and_still_refuses_a_stray_label(results):
    assert results["accuracy"][:2] == [0, 0.5] and "out of range" in results["accuracy"][2]


@pytest.mark.parametrize("optimizer", ["adam", "momentum", "fused"])
@pytest.mark.parametrize(("where", "what"), [("batch.loss", "the loss"), ("grads.0.weight", "layers.0.weight")])
def test_a_step_that_is_not_finite_leaves_the_state_that_it_leaves_on_a_cpu(results, optimizer, where, what):
    (error, *state), (_, *on_cpu) = results["spoilt"][optimizer, where]
    assert f"{what} is not finite at step 4, which was not applied" in error
    torch.testing.assert_close(state, on_cpu)
