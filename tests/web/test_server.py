import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from browser import running, watching
from support import command, config, needs_fsdp, small_run, until

from trainer import load_model
from trainer.web.server import serve


def send(address, path="/", body=None, query=None, **headers):
    parts = urlsplit(address)
    target = f"{path}?{parts.query if query is None else query}"
    with contextlib.closing(http.client.HTTPConnection(parts.hostname, parts.port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", target, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def ask(address, question, **body):
    """As the page does: again, until the run has answered."""
    body |= {"id": uuid.uuid4().hex} if question in ("command", "fork", "explain") else {}
    return until(
        lambda: "waiting" not in (found := json.loads(send(address, f"/api/{question}", json.dumps(body))[1])) and found
    )


def test_it_answers_only_its_own_page_and_only_about_its_own_folders():
    command("fit", config(), "--set", "run.epochs=2"), shutil.copytree("runs/001", "private")
    shutil.copytree("runs/001", "runs/linked"), os.symlink(Path("private").resolve(), "runs/002")
    Path("private/summary.json").write_text('{"scores.validation.secret": 7}')
    Path("private/metrics.jsonl").write_text('{"run.step": 1, "shared.secret": 7}\n')
    for name in ("summary.json", "metrics.jsonl"):
        Path("runs/linked", name).unlink(), Path("runs/linked", name).symlink_to(Path("private", name).resolve())
    with watching("runs") as (address, _):
        body = json.dumps({"runs": []})
        assert urlsplit(address).hostname == "127.0.0.1" and send(address)[0] == 200
        for path, content in (("/", None), ("/api/overview", body)):
            assert [send(address, path, content, query)[0] for query in ("", "token=guess", "token=%C3%A9")] == [
                403
            ] * 3
            assert send(address, path, content, Host="other.example")[0] == 400
            assert send(address, path, content, Origin="http://other.example")[0] == 403
        assert send(address, "/runs/001/config.toml")[0] == 404
        assert [each["name"] for each in ask(address, "overview", runs=[])["folders"]] == ["runs/001", "runs/linked"]
        for name in ("private", "runs/../private", "runs/002", str(Path("private").resolve())):
            assert "not among" in ask(address, "curves", run=name)["error"]
        for question, more in {"curves": {}, "model": {}, "hooks": {}, "registry": {"pattern": ""}}.items():
            assert "secret" not in str(ask(address, question, run="runs/linked", **more))
        for content in ("{", "[]", '{"run": 1}', '{"runs": 5}', '{"runs": [{}], "x": 0}', "[" * 100_000):
            status, text = send(address, "/api/overview", content)
            assert status == 200 and "error" in json.loads(text)
        assert "not alive" in ask(address, "command", run="runs/001", command="pause")["error"]


def test_a_fork_needs_the_token_and_takes_no_path_or_code():
    command("fit", config(), "--set", "run.epochs=1"), small_run(out="runs/python").fit(steps=1)
    good = {"run": "runs/001", "step": 3, "settings": {}}
    with watching("runs") as (address, _):
        body = json.dumps(good | {"id": "1"})
        assert send(address, "/api/fork", body, "token=guess")[0] == 403
        assert send(address, "/api/fork", body, Origin="http://other.example")[0] == 403
        for change, message in [
            ({"out": "elsewhere"}, "unexpected keyword"),
            ({"run": "."}, "not among"),
            ({"run": "runs/python"}, "has no config"),
            ({"step": "3 --out x"}, "is not a step"),
            ({"settings": {"hooks.stop.type": "mine.py:run"}}, "cannot be changed from the page"),
            ({"settings": {"data.train.path": 1}}, "cannot be changed from the page"),
            ({"settings": {"optimizer.lr": "{type='mine.py:run'}"}}, "should be a number"),
        ]:
            assert message in ask(address, "fork", **good | change)["error"]
    assert sorted(os.listdir("runs")) == ["001", "python"]


def test_a_wrong_folder_and_a_taken_port_are_named():
    command("fit", config(), "--set", "run.epochs=1")
    assert "not a run folder" in command("watch", "data", code=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in command("watch", "runs", "--port", taken.getsockname()[1], code=2).stderr


def test_a_report_needs_neither_torch_nor_an_extra_and_survives_damaged_files():
    command("fit", config(), "--set", "run.epochs=1")
    for name in ("summary.json", "setup.json", "diagnostics.json", "config.toml", "metrics.jsonl"):
        Path("runs/001", name).write_bytes(Path("runs/001", name).read_bytes()[:90] + b"\xff\n")
    code = "import sys; sys.modules.update(torch=None, matplotlib=None); from trainer.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, "report", "runs", "--out", "page.html"], check=True)
    assert '"state":"dead"' in Path("page.html").read_text()


@needs_fsdp
@pytest.mark.long
def test_a_sharded_run_shows_whole_weights_and_saves_on_request():
    path = config('[distributed]\nstrategy = "fsdp"')
    endless = ("--set", "run.epochs=1000000", "--set", "hooks.stop.patience=1000000")
    with running("fit", path, "--out", "run", "--workers", 2, *endless) as fit:
        until(Path("run/metrics.jsonl").exists)
        with watching("run") as (address, _):
            until(lambda: ask(address, "model", run="run")["sets"].get("validation", {}).get("reports"))
            ask(address, "command", run="run", command="pause")
            shown = ask(address, "registry", run="run", pattern="layers.out.weight")["values"]["layers.out.weight"]
            saved = ask(address, "command", run="run", command="save")["file"]
            report = ask(address, "model", run="run")["sets"]["validation"]["reports"][0]
            ask(address, "command", run="run", command="stop")
        assert fit.wait(120) == 0
    assert shown["mean"] == pytest.approx(load_model(f"run/{saved}").network.out.weight.mean().item(), abs=1e-6)
    assert sum(map(sum, report["confusion"])) == report["total"] == 30


def test_its_connections_do_not_wait_for_nagles_algorithm(monkeypatch):
    def accept_one(_, sockets):
        with socket.create_connection(sockets[0].getsockname()), sockets[0].accept()[0] as connection:
            options.append(connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))

    options = []
    monkeypatch.setattr("uvicorn.Server.run", accept_one)
    small_run(out="run").fit(steps=1)
    serve([Path("run")], 0, lambda address: None)
    assert len(options) == 1 and options[0]
