import functools

import pytest
import sharded_jobs as jobs
import torch
from forks import on_workers
from safetensors.torch import load_file
from support import assert_near, assert_same, needs_fsdp

pytestmark = [pytest.mark.xdist_group("sharded jobs"), needs_fsdp, pytest.mark.long, pytest.mark.versions]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    return {count: on_workers(count, jobs.work, folder) for count in (2, 3)} | {"folder": folder}


@pytest.mark.parametrize("name", [*jobs.LIKE_ONE, "two losses"])
def test_sharded_workers_give_the_result_of_one_with_the_large_batch(results, name):
    job = jobs.two_losses if name == "two losses" else functools.partial(jobs.trained, name)
    alone = functools.cache(lambda dtype: job(dtype=dtype))
    for worker in results[2] + (results[3] if name in jobs.ON_THREE else []):
        assert_near(worker[name], alone)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "muon"])
def test_batch_norm_dropout_and_mixed_precision_are_those_of_ddp(results, name):
    for worker in results[2]:
        ddp, sharded = worker["beside ddp"][name]
        # Muon works in bfloat16, so each of the ten updates, of about its rate in size, rounds that coarsely.
        rounding = {"atol": 10 * 0.01 * 2 * torch.finfo(torch.bfloat16).eps, "rtol": 0} if name == "muon" else {}
        torch.testing.assert_close(sharded, ddp, **rounding)


def test_a_worker_holds_its_half_of_the_optimizers_state_and_no_whole_weight(results):
    first, second = (worker["held"] for worker in results[2])
    numbers = 6 * 600 + 600 + 600 * 3 + 3
    assert first["state"] + second["state"] == 2 * numbers and second["state"] < first["state"] < 1.2 * numbers
    assert first["whole weights"] == second["whole weights"] == 4


def test_resuming_is_exact_and_the_model_is_the_usual_file(results):
    for worker in results[2]:
        assert_same(worker["to two"], worker["whole"])
    assert_same(load_file(results["folder"] / "to two/model.safetensors"), results[2][0]["whole"])


@pytest.mark.parametrize("name", ["to three", "to ddp", "from ddp", "to one"])
def test_a_checkpoint_resumes_on_other_workers_and_under_another_strategy(results, name):
    if name == "to one":
        found = jobs.continued(1, None, results["folder"] / name, 12)
    else:
        found = results[3 if name == "to three" else 2][-1][name]
    assert_near(found, lambda dtype: jobs.continued(1, None, str(dtype), 12, dtype))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("branching", "one is at layers.blocks.0"),
        ("in place", "changes its weights in forward"),
        ("lbfgs", "use ddp"),
        ("pattern", "distributed.shard"),
        ("undeclared", 'add "network.self" to its reads'),
        ("gradient", "is not finite at step 1, which was not applied"),
    ],
)
def test_what_cannot_be_sharded_is_refused_on_every_worker(results, name, text):
    for worker in results[2]:
        assert text in worker["refusals"][name]


def test_a_loss_that_a_layer_keeps_on_itself_is_differentiated_as_under_ddp(results):
    torch.testing.assert_close(*results[2][0]["penalised"])


@pytest.mark.parametrize("with_own_scorer", [False, True])
def test_validation_gathers_the_weights_only_for_a_scorer_that_may_read_them(results, with_own_scorer):
    for worker in results[2]:
        shares, scores, scores_when_whole = worker["validated"][with_own_scorer]
        assert max(shares) == with_own_scorer and scores == pytest.approx(scores_when_whole)
