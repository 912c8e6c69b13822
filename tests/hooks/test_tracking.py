"""A tracker that is down, slow or rejects what it is sent, behind the sender that all trackers' hooks share."""

import threading

import pytest
from support import assert_same, metrics, refused, small_run

from trainer.hooks import tracker_sender
from trainer.hooks.tracking import Tracker


class Server(tracker_sender.Connection):
    def __init__(self, is_up=True):
        self.is_up, self.rows, self.files, self.status = is_up, [], [], None
        self.may_answer, self.threads = threading.Event(), set()
        self.may_answer.set()

    def is_reachable(self):
        return self.is_up

    def open(self):
        self.threads.add(threading.current_thread())

    def send_rows(self, rows):
        self.may_answer.wait()
        self.threads.add(threading.current_thread())
        self.rows += rows

    def send_pictures(self, step, pictures):
        raise AssertionError("none were asked for")

    def send_scores(self, scores):
        self.scores = scores

    def send_file(self, path):
        self.files.append((path.name, path.stat().st_size > 0))

    def close(self, status):
        self.status = status


class Tracked(Tracker):
    title = "Example"
    every = "1 step"

    def __init__(self, server):
        super().__init__("https://ada:PA55@tracker.example", sends_model=True, images=())
        self._server = server

    def _connect(self, registry, config):
        return self._server

    def state_dict(self):
        return {}


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(tracker_sender, "_RETRY_SECONDS", 0.01)


def fit(server, at_step_50=None):
    (run := small_run(out="run")).add_hook(Tracked(server))
    if at_step_50:
        run.add_hook(lambda _: at_step_50(), "event", every="50 steps", times=1)
    run.fit(steps=60)
    return run


def assert_has_everything(server):
    assert server.rows == metrics("run") and server.status == "finished"
    assert server.files == [("model.safetensors", True), ("summary.json", True)]
    assert threading.main_thread() not in server.threads


def test_training_does_not_wait_for_a_request_that_hangs_and_a_full_queue_loses_nothing():
    (server := Server()).may_answer.clear()
    fit(server, server.may_answer.set)
    assert_has_everything(server)


def test_a_server_that_is_down_at_the_start_gets_everything_when_it_is_back(log):
    server = Server(is_up=False)
    fit(server, lambda: setattr(server, "is_up", True))
    assert_has_everything(server)
    assert sum("does not answer" in line for line in log) == 1


@pytest.mark.parametrize("hangs", [False, True])
def test_a_run_ends_although_its_server_stays_down_and_says_so(log, hangs):
    server = Server(is_up=hangs)
    server.may_answer.clear()
    run = fit(server, lambda: setattr(server, "is_up", False))
    (untracked := small_run()).fit(steps=60)
    assert_same(run, untracked)
    assert server.status is None and any("Example lacks some of this run" in line for line in log)
    server.may_answer.set()


def reject(*_):
    raise ValueError("no entry with PA55")


def test_a_running_server_that_rejects_the_run_is_refused_before_step_1():
    (server := Server()).open = reject
    with refused("cannot use the Example store: no entry with ***"):
        fit(server)


def test_a_rejected_file_is_reported_and_the_run_is_still_closed(log):
    (server := Server()).send_file = reject
    fit(server)
    assert server.rows == metrics("run") and server.status == "finished"
    assert any("lacks some of this run: no entry with ***" in line for line in log)
