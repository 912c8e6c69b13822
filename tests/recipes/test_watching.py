"""You can see it learn: curves, history, and what Python and Jupyter show."""

import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from support import ROOT, assert_resumes, blobs, config, metrics, small_run, watch

from trainer import Trainer, hooks


@pytest.mark.parametrize("out", [None, "run"])
def test_a_run_shorter_than_an_epoch_has_a_curve_of_the_very_values_that_hooks_see(engine, out):
    def make(out):
        return small_run(data={"train": blobs(3000)}, engine=engine, out=out, schedule={"type": "cosine"})

    (run := make(out)).fit(steps=260)
    seen = [
        watch(twin := make(None), "train.loss", every="1 step"),
        watch(twin, "optimizer.current_lr", every="1 step"),
    ]
    twin.fit(steps=260)
    history = run.history()
    assert history["run.step"].to_list() == [*range(1, 21), *range(25, 101, 5), *range(120, 261, 20)]
    for key, values in zip(("train.loss", "optimizer.current_lr"), seen, strict=True):
        assert history[key].to_list() == [values[step - 1] for step in history["run.step"]]
    assert not out or history.to_dicts() == metrics("run")


def test_the_curve_resumes_exactly_and_even_three_steps_leave_a_line(engine):
    assert_resumes(lambda out: small_run(data={"train": blobs(300)}, out=out, engine=engine), (7, 22, 30), steps=60)
    small_run(data={"train": blobs()}, out="short").fit(steps=3)
    (row,) = metrics("short")
    assert [key for key in row if "max_" not in key] == [
        "run.step",
        "run.epoch",
        "train.loss",
        "train.grad_norm",
        "optimizer.current_lr",
    ]


def test_history_has_scores_and_spans_fits_and_resumes():
    assert small_run().history().columns == ["run.step", "run.epoch"]
    small_run(out="run").fit(epochs=1)
    (resumed := small_run(out="run")).fit(epochs=2, resume=True)
    (alone := small_run()).fit(epochs=1), alone.fit(epochs=2)
    assert resumed.history().equals(alone.history())
    assert alone.history().drop_nulls("scores.validation.loss")["run.step"].to_list() == [5, 10]


def test_the_resolved_settings_are_there_for_hooks_and_read_only():
    settings = (registry := Trainer.from_config(config(), ["optimizer.lr=0.5"]).registry)["run.config"]
    assert (settings["optimizer"]["lr"], settings["run"]["accumulate"]) == (0.5, 1)
    settings["optimizer"]["lr"] = 9
    assert registry["run.config"]["optimizer"]["lr"] == 0.5
    own = small_run(clip_norm=2).registry["run.config"]
    assert [own["optimizer"][key] for key in ("type", "lr", "clip_norm")] == ["Adam", 0.01, 2] and own["run"][
        "batch_size"
    ] == 10


def test_a_users_hook_may_be_called_metrics():
    class Metrics(hooks.Log):
        pass

    run = small_run()
    assert run.add_hook(Metrics()).name == "metrics"
    run.fit(epochs=1)
    assert "scores.validation.loss" in run.history().columns


PRELUDE = f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r})\n"
PRELUDE += "from support import *\nfrom trainer import hooks, scorers\n"


def test_a_script_gets_tidy_lines_unless_it_has_set_loguru_up():
    script = PRELUDE + "small_run(out='run').fit(epochs=1)\nfrom loguru import logger\nlogger.remove()\n"
    script += "logger.add(sys.stdout, format='{level} {message}')\nsmall_run().fit(epochs=1)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "\nnative engine: it runs" in done.stderr and "|" not in done.stderr and "saved" not in done.stderr
    assert done.stdout.startswith("INFO native engine") and done.stderr.count("finished, at step") == 1
    assert "INFO    finished, at step 5" in Path("run/log.txt").read_text()


@pytest.mark.long
@pytest.mark.versions
def test_in_jupyter_there_is_one_bar_and_cells_can_be_run_again():
    manager, client = start_new_kernel(cwd=str(Path.cwd()))

    def cell(code):
        shown = []
        reply = client.execute_interactive(code, output_hook=shown.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(each["content"].get("text", "") for each in shown), [
            m for m in shown if "display_data" in m["msg_type"]
        ]

    try:
        cell(PRELUDE)
        for _ in range(2):
            text, displays = cell("run = small_run(out='run')\nrun.fit(epochs=3);")
        assert "is now in" in text and "DEBUG" not in text and Path("run.1/model.safetensors").exists()
        assert [each["msg_type"] for each in displays].count("display_data") == 1
        assert '<progress value="15" max="15">' in displays[-1]["content"]["data"]["text/html"]
        for _ in range(2):
            text, _ = cell("run.add_hook(hooks.Log())\nrun.add_scorer(scorers.Accuracy())\nrun.fit(epochs=3);")
        assert "for as much again, fit(epochs=6)" in text
        cell("run.add_hook(hooks.Log(quiet=True), 'log')")
        cell("assert [n for n in run.registry['hooks'] if 'log' in n] == ['log']")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
