import json
import os
import signal
from pathlib import Path

import pytest
from kills import killed_run
from safetensors.torch import load_file
from support import assert_same, command, config, metrics, start, until

ENDLESS = ("--out", "run", "--resume", "--set", "run.epochs=100000000", "--set", "hooks.stop.patience=100000000")


def get(pattern):
    return json.loads(command("get", "run", pattern, "--json").stdout)


def test_a_live_run_is_steered_and_its_edits_survive_a_kill():
    path = config()
    with start("fit", path, *ENDLESS) as process:
        try:
            until(lambda: os.path.exists("run/metrics.jsonl"))
            assert "another process" in command("fit", path, *ENDLESS, code=2).stderr
            step = int(command("pause", "run").stdout.split()[-1])
            assert get("layers.*.weight")["layers.out.weight"]["shape"] == [3, 16]
            for bad, message in [
                ("optimizer.lrr=1", "did you mean"),
                ("hooks.stop.patience=__import__('os')", "integer"),
                ("run.step=0", "read-only"),
                ("shared.stop.best=abc", "number"),
            ]:
                assert message in command("set", "run", "optimizer.eps=0.5", bad, code=2).stderr
            command("set", "run", "optimizer.lr=1e-4", "hooks.stop.min_delta=0.25")
            assert get("{run.step,optimizer.eps}") == {"run.step": step, "optimizer.eps": 1e-8}
            command("continue", "run")
            until(lambda: get("run.step")["run.step"] > step)
        finally:
            process.kill()
    assert (
        "not alive" in command("pause", "run", code=1).stderr
        and "not alive" in command("get", "run", "run.step").stderr
    )
    assert get("optimizer.lr") == {"optimizer.lr": 1e-4}
    with start("fit", path, *ENDLESS) as process:
        try:
            until(lambda: Path("run/log.txt").read_text().count("run folder") == 2)
            assert get("{optimizer.lr,hooks.stop.min_delta}") == {"optimizer.lr": 1e-4, "hooks.stop.min_delta": 0.25}
            command("stop", "run")
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert [(row["run.step"], row["optimizer.lr"]) for row in metrics("run") if "run.edited" in row] == [(step, 1e-4)]


SIGNALLER = """
import os, time
def send(registry, number, count=1):
    for _ in range(count):
        os.kill(os.getpid(), number)
        time.sleep(0.05)
"""


def test_signals_finish_the_step_save_and_exit_with_their_codes():
    path = config('[hooks.send]\ntype="mine.py:send"\nphase="batch"\nevery="3 steps"\nnumber=0', mine=SIGNALLER)
    common = ("fit", path, "--set", "run.steps=8")
    for number, code, step in [(signal.SIGTERM, 143, 3), (signal.SIGINT, 130, 6)]:
        command(*common, "--out", "run", "--resume", "--set", f"hooks.send.number={int(number)}", code=code)
        assert get("run.{step,stop_reason}") == {"run.step": step, "run.stop_reason": number.name}
    command(*common, "--out", "run", "--resume"), command(*common, "--out", "whole")
    assert_same(load_file("run/model.safetensors"), load_file("whole/model.safetensors"))
    twice = start(*common, "--out", "twice", "--set", "hooks.send.number=2", "--set", "hooks.send.count=2")
    assert (
        "Traceback" not in twice.communicate()[1]
        and twice.returncode == 130
        and not os.path.exists("twice/checkpoints")
    )


@pytest.mark.long
def test_kills_at_random_moments_change_nothing():
    """`python tests/kills.py` does the same with 1,000."""
    assert killed_run(Path.cwd(), kills=8)["kills"] == 8
