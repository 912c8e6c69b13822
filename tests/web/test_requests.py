"""Whatever a request or a run's records hold, the server answers with JSON. These need no browser or socket."""

import asyncio
import inspect
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import command, config

from trainer import RunError
from trainer.core.names import listed
from trainer.web.api import _ENDPOINTS, Api
from trainer.web.folders import Folders
from trainer.web.jobs import Jobs
from trainer.web.server import application


class NoJobs(Jobs):
    def _started(self, *_, **__):
        raise RunError("no job is started")


@pytest.fixture
def run():
    command("fit", config(), "--out", "run", "--set", "run.steps=12")
    return Path("run")


def asker(run):
    folders = Folders([run])
    app = application(Api(folders, NoJobs(folders)), "t")

    def ask(endpoint, **arguments):
        body = json.dumps(arguments).encode()
        headers = [(b"host", b"localhost"), (b"content-length", b"%d" % len(body))]
        scope = {"type": "http", "method": "POST", "path": f"/api/{endpoint}", "query_string": b"token=t"}
        sent = []

        async def receive():
            return {"type": "http.request", "body": body}

        async def send(message):
            sent.append(message)

        asyncio.run(app(scope | {"headers": headers}, receive, send))
        assert sent[0]["status"] == 200
        return json.loads(sent[1]["body"])

    return ask


ODD = st.sampled_from([None, True, -1, 2.5, 10**400, float("inf"), float("nan"), "", "3", "{a,", "\ud83d", [], {}])
USUAL = {"run": "run", "one": "run", "other": "run", "runs": ["run"], "pattern": "run.*", "command": "set"}
USUAL |= {"settings": {}, "id": "1", "key": "optimizer.lr", "text": "1", "first": 1, "last": 9, "step": 3}


def test_any_argument_gets_an_answer_or_an_error(run):
    ask = asker(run)
    places = [(each, name) for each in _ENDPOINTS for name in list(inspect.signature(getattr(Api, each)).parameters)]

    @settings(max_examples=settings().max_examples * 3)
    @given(st.sampled_from([each for each in places if each[1] != "self"]), ODD | ODD.map(lambda x: {"run.steps": x}))
    def check(place, value):
        usual = {name: USUAL[name] for each, name in places if each == place[0] and name != "self"}
        assert isinstance(ask(place[0], **usual | {place[1]: value}), dict)

    check()


def test_the_curves_are_shown_whatever_damage_the_records_have(run):
    shutil.copytree(run, "sound")

    @given(
        st.sampled_from(["metrics.jsonl", "journal.jsonl", "steps.bin"]),
        st.floats(0, 1),
        st.sampled_from([b"", b"\0\0\0\0", b"\xff\xff", b"\n", b"9", b"-", b'"']),
    )
    def check(name, place, patch):
        content = Path("sound", name).read_bytes()
        start = int(place * len(content))
        (run / name).write_bytes(content[:start] + patch + (content[start + len(patch) :] if patch else b""))
        found = asker(run)("curves", run="run")
        (run / name).write_bytes(content)
        assert "error" not in found and found["last_step"] >= 12

    check()


def test_a_failure_names_only_a_few_of_its_rows(run):
    rows = [f"rows {listed(range(count), 64)} (counted from 0)" for count in (500, 9, 8)]
    (run / "summary.json").write_text(json.dumps({"run.failure": "It had {}, {} or {}.".format(*rows)}))
    few = "rows 0, 1, 2, 3, 4, 5, 6, 7 and others (counted from 0)"
    assert asker(run)("overview", runs=["run"])["statuses"]["run"]["reason"] == f"It had {few}, {few} or {rows[2]}."
