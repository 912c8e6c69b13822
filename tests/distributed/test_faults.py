from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import worker_faults as jobs
from forks import on_workers
from support import assert_near, assert_same, config, mlp, needs_fsdp, start
from torch.nn.functional import cross_entropy

from trainer.distributed.process_groups import agree_on_attempt

pytestmark = pytest.mark.xdist_group("faults")


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return on_workers(2, jobs.work, tmp_path_factory.mktemp("faults"))


def test_a_distributed_sampler_is_not_sharded_again_in_training_or_validation(both):
    for samples, steps, loss, trained in (each["sampler"] for each in both):
        (network := mlp()).load_state_dict(trained)
        assert (samples, steps) == (60, 6) and loss == pytest.approx(cross_entropy(network(jobs.X), jobs.Y).item())


@pytest.mark.parametrize(("name", "epochs"), [("list", 2), ("iterator", 1)])
def test_uneven_shards_train_as_one_loop_over_their_joined_batches(both, name, epochs):
    def by_hand(dtype):
        optimizer = jobs.sgd((network := mlp().to(dtype)).parameters())
        for step in [*range(5)] * epochs:
            x, y = map(torch.cat, zip(jobs.shard(0)[step], *jobs.shard(1)[step : step + 1], strict=True))
            optimizer.zero_grad(), cross_entropy(network(x.to(dtype)), y).backward(), optimizer.step()
        return network

    for each in both:
        assert each[name][0] == 60 * epochs
        assert_near(each[name][1], by_hand)


def test_shards_resume_exactly_and_data_that_is_the_same_is_still_shared_out(both):
    for each in both:
        assert_same(each["resumed"], each["list"][1])
        assert each["same"][0] == 45 and "40, 41 samples" in each["arrays"]


def test_a_losss_own_parameter_and_a_line_search_are_those_of_one_large_batch(both):
    for each in both:
        assert_near(each["tempered"], lambda dtype: jobs.tempered(dtype, batch_size=10))
        torch.testing.assert_close(each["line search"], jobs.line_search(batch_size=30))


def test_copies_of_a_parametrised_network_reach_the_other_worker_and_the_checkpoint(both):
    torch.testing.assert_close(both[0]["parametrised"], both[1]["parametrised"], rtol=0, atol=0)
    assert_same(*both[1]["parametrised"][:2])


@pytest.mark.parametrize("strategy", ["ddp", "merge", pytest.param("fsdp", marks=needs_fsdp)])
def test_what_a_global_hook_does_to_the_network_itself_reaches_every_worker(both, strategy):
    assert_same(*(each["meddled"][strategy][0] for each in both))
    for found, is_training, idle in (each["meddled"][strategy] for each in both):
        assert found["2.weight"].abs().max() <= 0.05 and found["0.mark"] == 5
        assert not found["0.weight"].equal(mlp()[0].weight) and not is_training and idle == 1


def test_one_worker_can_change_its_engine_alone(both):
    assert [each["ragged"][0] for each in both] == ["torch", "hybrid"] and both[1]["strided"] == [2, 2]
    assert_same(*(each["ragged"][1] for each in both))


def test_a_layer_that_waits_for_the_others_does_not_hang(both):
    assert both[0]["synchronised"][0] == 4 and both[0]["synchronised"][1] > 0


def test_a_nan_on_one_worker_reaches_no_weights_and_a_users_error_is_no_lost_worker(both):
    assert all(each["nan"] == ("TroubleError", True) and each["own error"][0] != "LostWorkerError" for each in both)


def test_an_overflow_on_one_worker_is_skipped_on_both(both):
    assert 3 < both[0]["float16"][0] == both[1]["float16"][0] < 15
    assert_same(both[0]["float16"][1], both[1]["float16"][1])


def test_workers_meet_in_a_store_that_dead_ones_have_used():
    store, names = torch.distributed.HashStore(), []
    store.set("trainer/token/1", "of a worker that died before it was answered")
    for count in (3, 3, 2):
        with ThreadPoolExecutor(count) as pool:
            names.append(
                set(pool.map(lambda rank, count=count: agree_on_attempt(store, rank, count, 20), range(count)))
            )
    assert list(map(len, names)) == [1, 1, 1] and len(set.union(*names)) == 3


FAILING = """
from trainer import UsageError
def fail(registry):
    if registry["run.workers"].rank == 1:
        raise UsageError("the second host has no such file")
"""


def test_the_second_workers_error_is_shown_and_not_that_the_first_lost_touch():
    job = start("fit", config('[hooks.fail]\ntype="mine.py:fail"\nscope="worker"', mine=FAILING), "--workers", 2)
    text = job.communicate(timeout=200)[1]
    assert job.returncode == 2, text
    assert text.count(": the second host has no such file") == 1 and "lost touch" not in text


def test_a_global_hooks_change_to_the_optimizers_state_reaches_every_worker(both):
    for each in both:
        torch.testing.assert_close(each["moments"], jobs.with_moments_reset(batch_size=10))


def test_an_own_loss_over_padded_tokens_is_that_of_one_large_batch(both):
    for each in both:
        torch.testing.assert_close(each["tokens"], jobs.padded_tokens(batch_size=10))


@pytest.mark.parametrize("way", ["in pieces", "sparse", "another host"])
def test_gradients_are_those_of_one_large_batch_however_they_travel(both, way):
    for each in both:
        found, used_shared_memory = each["exchanges"][way]
        torch.testing.assert_close(found, jobs.embedded(batch_size=10))
        assert used_shared_memory == (way != "another host")
