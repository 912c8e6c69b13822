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


@pytest.mark.parametrize("name", ["plain", "accumulated", "clipped", "ema", "augmented"])
def test_more_steps_make_no_more_waits(results, name):
    few, many = results["waits"][name]
    assert 0 < few == many


def test_a_hook_that_reads_the_loss_without_saying_so_gets_it(results):
    seen, losses = results["losses"]
    assert seen == losses and min(seen) > 0


def test_accuracy_waits_only_at_the_end_and_still_refuses_a_stray_label(results):
    assert results["accuracy"][:2] == [0, 0.5] and "out of range" in results["accuracy"][2]


@pytest.mark.parametrize("optimizer", ["adam", "momentum", "fused", "rmsprop"])
@pytest.mark.parametrize(("where", "what"), [("batch.loss", "the loss"), ("grads.0.weight", "layers.0.weight")])
def test_a_step_that_is_not_finite_leaves_the_state_that_it_leaves_on_a_cpu(results, optimizer, where, what):
    (error, *state), (_, *on_cpu) = results["spoilt"][optimizer, where]
    assert f"{what} is not finite at step 4, which was not applied" in error
    torch.testing.assert_close(state, on_cpu)


def test_the_guard_copies_neither_the_weights_nor_the_optimizers_state(results):
    assert 4 <= results["bytes_made_by_a_step"] < 8  # The gradients take four.


def test_arrays_that_do_not_fit_stay_on_the_host_and_train_the_same(results):
    (where, weights), (usual, expected) = results["too_large_for_the_device"]
    assert (where, usual) == ("cpu", "standin")
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_weights_that_will_be_sharded_stay_on_the_host_and_visit_the_device_to_run(results):
    places, outputs, expected = results["kept_on_host"]
    assert places == ["cpu", "standin", "standin"]
    torch.testing.assert_close(outputs, expected)


def test_a_recurrent_network_with_a_tied_head_runs_while_its_weights_are_on_the_host(results):
    places, *outputs = results["tied"]
    assert places == {"cpu"}
    torch.testing.assert_close(*outputs)


def test_a_layer_that_is_unfrozen_late_trains_as_on_the_cpu(results):
    torch.testing.assert_close(*results["thawed"])


def test_a_model_predicts_on_the_device_that_it_is_given(results):
    where, *values = results["predicted"]
    assert where == "standin"
    torch.testing.assert_close(*values)


def test_the_checks_of_make_test_gpu_pass_unless_they_need_cuda(results):
    outcomes = results["gpu_checks"]
    assert [outcome for outcome, note in outcomes.values() if "CUDA" not in note] == ["ok"] * 6, outcomes


@pytest.mark.long
def test_make_test_gpu_prints_its_table_and_needs_only_our_own_dependencies():
    optional = ["pytest", "hypothesis", "pandas", "sklearn", "scipy", "matplotlib", "pyarrow", "transformers"]
    program = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({optional}))
sys.path.insert(0, {str(ROOT / "tests/gpu")!r})
runpy.run_path(sys.path[0] + "/main.py", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", program, "--device", "cpu", "--brief"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count(" ok ") == 6 + 10 + 3, done.stdout + done.stderr
