import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import jobs
import pytest
import torch
from forks import forked_workers, on_workers
from safetensors.torch import load_file
from support import assert_near, assert_same, command, config, in_type, metrics, mlp, start, weights

from trainer import batch_order

pytestmark = pytest.mark.xdist_group("jobs")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    return {count: on_workers(count, jobs.work, folder) for count in (2, 3)} | {"folder": folder}


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", jobs.LIKE_ONE)
def test_workers_give_the_weights_and_scores_of_one_with_the_large_batch(results, count, name):
    options = {key: value for key, value in jobs.LIKE_ONE[name].items() if key != "distributed"}
    alone = functools.cache(lambda dtype: jobs.scored(1, **options | {"engine": "torch", "dtype": dtype}))
    for trained, summary in (worker[name] for worker in results[count]):
        assert_near(trained, lambda dtype: alone(dtype)[0])
        assert summary.keys() == alone(torch.float32)[1].keys() and summary.pop("run.stop_reason") == "finished"
        for key, value in summary.items():
            assert_near(value, lambda dtype, key=key: alone(dtype)[1][key])


def test_global_hooks_run_once_on_the_agreed_network_and_reach_every_worker(results):
    first, second = (worker["hooked"] for worker in results[2])
    assert first["rates"] == second["rates"] == [0.01] * 3 + [0.5] * 7 and first["eps"] == second["eps"] != 1e-8
    assert (first["calls"], second["calls"], second["shown"]) == ([8], [], [])
    assert not first["own"][0].equal(second["own"][0])
    torch.testing.assert_close(first["shown"][0], (first["own"][0] + second["own"][0]) / 2)
    assert_same(first["weights"], second["weights"])
    assert first["weights"]["2.bias"].min() > 4


def test_a_partial_last_round_is_merged_by_any_merger_and_an_outer_optimizer_spares_buffers(results):
    ((a, largest), (c, outer)), ((b, _), (d, _)) = (worker["rounds"] for worker in results[2])
    start = weights(mlp(torch.nn.BatchNorm1d(9)))["0.weight"]
    assert largest["0.weight"].equal(a["0.weight"].maximum(b["0.weight"]))
    torch.testing.assert_close(outer["0.weight"], start / 2 + (c["0.weight"] + d["0.weight"]) / 4)
    torch.testing.assert_close(outer["1.running_mean"], (c["1.running_mean"] + d["1.running_mean"]) / 2)


@pytest.mark.parametrize("name", jobs.SHARINGS)
def test_a_signal_to_any_worker_stops_all_at_one_step_and_resume_is_exact(results, name):
    (whole, stopped, resumed), (other_whole, other_stopped, other_resumed) = (
        worker[f"resume {name}"] for worker in results[2]
    )
    assert stopped == other_stopped and stopped[0] == 143 and 5 <= stopped[1] <= 17
    torch.testing.assert_close([resumed, other_resumed], [whole, other_whole], rtol=0, atol=0)
    assert whole[2] != other_whole[2] and metrics(results["folder"] / name) == metrics(
        results["folder"] / f"whole {name}"
    )


def test_another_number_of_workers_goes_on_from_the_same_sample_and_says_so(results):
    """Two workers of batch 3 were stopped in mid-epoch, and three went on."""
    assert "from 2 workers and this run has 3" in (results["folder"] / "two/log.txt").read_text()
    stopped_at = results[2][0]["to three"]

    def by_hand(dtype):
        (x, y), network = in_type(dtype, jobs.DATA["train"]), mlp().to(dtype)
        optimizer, (first, second) = jobs.sgd(network.parameters()), (batch_order(97, 0, epoch) for epoch in (0, 1))
        for rows in [*first[: 6 * stopped_at].split(6), *first[6 * stopped_at :].split(9), *second.split(9)]:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(x[rows]), y[rows]).backward()
            optimizer.step()
        return network

    assert stopped_at == 5
    for worker in results[3]:
        assert_near(worker["from two"], by_hand)


KILLER = """
import functools
import os
def die(registry):
    open(f"pid {os.getpid()}", "w").close()
    if registry["run.workers"].rank == 1 and registry["run.step"] == 10 and os.path.exists("doom"):
        os.remove("doom")
        os.kill(os.getpid(), 9)
"""
DOOMED = '[hooks.often]\ntype="checkpoint"\nevery="4 steps"\n'
DOOMED += '[hooks.die]\ntype="mine.py:die"\nevery="5 steps"\nscope="worker"\n[distributed]\ntimeout=60'


@pytest.mark.long
def test_a_killed_worker_ends_the_job_and_torchruns_restart_finishes_it():
    path, common = config(DOOMED, mine=KILLER), ("--set", "run.steps=20", "--resume")
    Path("doom").touch()
    job = start("fit", path, "--workers", 2, *common)
    text = job.communicate(timeout=200)[1]
    assert job.returncode == 1 and "worker 1 was killed by SIGKILL" in text and "Traceback" not in text
    assert 'strategy = "merge"' in text and text.count("run folder") == 1
    assert not any(os.path.exists(f"/proc/{path.name[4:]}") for path in Path().glob("pid *"))
    with forked_workers():
        command("fit", path, "--workers", 2, *common)
    assert "resuming from" in Path("runs/001/log.txt").read_text()
    Path("doom").touch()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1"
    torchrun += f" --master-port {port} -m trainer"
    subprocess.run(
        [sys.executable, *torchrun.split(), "fit", path, "--out", "restarted", *common],
        check=True,
        timeout=200,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert not Path("doom").exists()
    assert_same(load_file("restarted/model.safetensors"), load_file("runs/001/model.safetensors"))
