"""A live command takes effect exactly once, and its answer means that it is on disk."""

import errno
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from support import command, config, metrics, small_run, until

from trainer import Trainer, UsageError
from trainer.storage import atomic, channel
from trainer.storage.checkpoints import newest_checkpoint
from trainer.web import live
from trainer.web.api import Api
from trainer.web.folders import Folders
from trainer.web.jobs import Jobs

RUN = Path("run")


def ask(*request):
    return channel.ask(RUN, [*request, None][:2])


def while_training(run, conversation):
    """Trains in this thread, paused from step 2, until `conversation` is over in another. Returns its result."""

    def talk():
        try:
            until(lambda: run.registry["run.paused"])
            return conversation()
        finally:
            run.registry["run.stop_reason"] = "the conversation is over"

    run.add_hook(lambda registry: registry.assign("run.paused", True), "hold", every="2 steps", times=1)
    with ThreadPoolExecutor(1) as pool:
        talking = pool.submit(talk)
        run.fit(steps=10**9, resume=True)
        return talking.result()


def saved_rate():
    return newest_checkpoint(RUN).header["values"]["optimizer.lr"]


def test_an_edit_is_on_disk_when_it_is_answered():
    def conversation():
        return [(ask("set", {"optimizer.lr": rate})["values"], saved_rate()) for rate in (0.5, 0.25)]

    assert while_training(small_run(out=RUN), conversation) == [({"optimizer.lr": r}, r) for r in (0.5, 0.25)]


def test_a_stop_is_answered_once_the_model_is_there():
    assert while_training(small_run(out=RUN), lambda: (ask("stop")["step"], (RUN / "model.safetensors").exists())) == (
        2,
        True,
    )


def test_an_edit_or_a_save_that_cannot_be_written_fails_and_changes_nothing():
    def conversation():
        with mock.patch.object(atomic, "sync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
            return ask("set", {"optimizer.lr": 0.5, "layers.0.frozen": True}), ask("save")

    edit, save = while_training(run := small_run(out=RUN), conversation)
    assert edit["failed"] and "nothing was changed" in edit["error"] and save["failed"]
    assert run.registry["optimizer.lr"] == saved_rate() == 0.01 and not run.registry["layers.0.frozen"]


@pytest.mark.parametrize(
    "edit",
    [
        {"hooks.control.enabled": False},
        {"hooks.*.enabled": False},
        {"hooks.control.every": "1000 h"},
        {"hooks.control.times": 0},
        {"hooks.signals.enabled": False},
        {"hooks.files.enabled": False},
        {"hooks.autosave.every": "10 min"},
        {"optimizer.lr": float("nan")},
        {"layers.*.frozen": True},
    ],
    ids=str,
)
def test_no_edit_locks_the_user_out_or_loses_the_run(edit):
    refusal, stop = while_training(small_run(out=RUN), lambda: (ask("set", edit), ask("stop")))
    assert "error" in refusal and "error" not in stop and (RUN / "model.safetensors").exists()


@pytest.mark.parametrize("setting", ["optimizer.lr=0.01", "run.accept_changes=optimizer.lr"])
def test_a_resume_keeps_a_live_edit_unless_it_sets_it_back(setting):
    while_training(Trainer.from_config(path := config(), out=RUN), lambda: ask("set", {"optimizer.lr": 0.5}))
    command("fit", path, "--out", RUN, "--resume", "--set", "run.steps=4")
    assert saved_rate() == 0.5
    command("fit", path, "--out", RUN, "--resume", "--set", "run.steps=6", "--set", setting)
    assert saved_rate() == 0.01


def answer_of(api, identifier, text):
    """As the page gets it, which asks again while it has to wait."""
    arguments = {"id": identifier, "run": "run", "command": "set", "key": "optimizer.lr", "text": text}
    return until(lambda: "waiting" not in (found := api.handle("command", arguments)) and found)["optimizer.lr"]


def test_an_edit_that_the_page_repeats_does_not_overwrite_a_newer_one():
    def conversation():
        api = Api(folders := Folders([RUN]), Jobs(folders))
        return [answer_of(api, *edit) for edit in (("a", "0.5"), ("b", "0.25"), ("a", "0.5"))]

    assert while_training(run := small_run(out=RUN), conversation) == [0.5, 0.25, 0.5]
    assert run.registry["optimizer.lr"] == saved_rate() == 0.25


def test_an_edit_that_the_page_has_given_up_on_is_never_applied():
    clock, seen = itertools.count(time.monotonic(), 1.0), []

    def busy(registry):
        api = Api(folders := Folders([RUN]), Jobs(folders))
        with mock.patch.object(live, "monotonic", lambda: next(clock)):
            arguments = {"id": "a", "run": "run", "command": "set", "key": "optimizer.lr", "text": "0.5"}
            seen.append(api.handle("command", arguments))
            until(api._commands._known["a"].reply.done)
        with pytest.raises(UsageError, match="nothing was changed"):
            api.handle("command", arguments)

    (run := small_run(out=RUN)).add_hook(busy, every="1 step", times=1)
    while_training(run, lambda: ask("status"))
    assert seen == [{"waiting": True}] and run.registry["optimizer.lr"] == 0.01
    assert not any("run.edited" in row for row in metrics(RUN))


def test_a_request_whose_sender_has_died_is_dropped():
    def conversation():
        (RUN / "control/1000000000000000000-dead.waiting").touch()
        (RUN / "control/1000000000000000000-dead.request").write_text('["set", {"optimizer.lr": 0.5}]')
        return ask("get", "optimizer.lr")["values"]

    assert while_training(small_run(out=RUN), conversation) == {"optimizer.lr": 0.01}
