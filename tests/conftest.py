import gc
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings
from loguru import logger
from support import instruction_set

from trainer.native import MISSING, core

if MISSING:
    pytest.exit(f"{MISSING}, and the tests need them; `.venv/bin/pip install -v -e .` shows why", 2)

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=3000, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# `nohup` and a shell's `&` ignore these, and so would the jobs that the tests start and then stop.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
gc.set_threshold(500_000)  # while the tests import their libraries


def pytest_collection_finish():
    """The libraries that are loaded by now hold millions of objects, which each full collection would walk."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    """The messages logged. Each test also starts in an empty folder, with the same random numbers."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    messages = []
    logger.remove()
    logger.add(lambda message: messages.append(message.record["message"]), level="INFO")
    yield messages
    logger.remove()


@pytest.fixture(params=["native", "torch"])
def engine(request):
    return request.param


@pytest.fixture(params=core.instruction_sets())
def isa(request):
    with instruction_set(request.param):
        yield request.param


@pytest.fixture
def wandb_client(monkeypatch, tmp_path):
    """It keeps its files in the test's folder, and reaches no server."""
    import wandb

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    yield
    wandb.teardown()
