"""The hook `wandb`, with the real client. Its offline files are read as `wandb sync` reads them."""

import json
import socket
import threading
from pathlib import Path

import pytest
import torch
from support import blobs, metrics, mlp, small_run

from trainer import hooks, load_model

pytestmark = [
    pytest.mark.xdist_group("wandb"),
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("wandb_client"),
]


def records(kind):
    """Returns those of all offline runs, in order. A file has a header, and then blocks of 32 KiB with framed parts."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()  # The client's own process may still be writing after `finish` has returned.
    found = []
    for path in sorted(Path("wandb").glob("offline-*/*.wandb")):
        data, place, message = path.read_bytes(), 7, b""
        while place + 7 <= len(data):
            if (left := -place % 32768) and left < 7:
                place += left
                continue
            size = int.from_bytes(data[place + 4 : place + 6], "little")
            message += data[place + 7 : place + 7 + size]
            if data[place + 6] in (1, 4):  # It is whole, or the last part.
                found.append(Record.FromString(message))
                message = b""
            place += 7 + size
    return [getattr(each, kind) for each in found if each.HasField(kind)]


def values(items):
    return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}


def logged(out="run", **options):
    run = small_run(data={"train": blobs(), "validation": blobs(seed=1)}, out=out)
    run.add_hook(hooks.WandB("mine", mode="offline", **options))
    return run


def test_it_gets_the_settings_every_line_the_final_scores_and_the_model():
    run = logged()
    run.add_hook(hooks.EMA(0.9, export=True), "ema")
    summary = run.fit(epochs=3)
    history = [values(each.item) for each in records("history")]
    assert [row["_step"] for row in history] == [row["run.step"] for row in metrics("run")]
    for sent, row in zip(history, metrics("run"), strict=True):
        assert {key: sent[key] for key in row} == pytest.approx(row)
    final = {key: value for each in records("summary") for key, value in values(each.update).items()}
    assert final["scores.validation.loss"] == summary["scores.validation.loss"] != history[-1]["scores.validation.loss"]
    [started] = records("run")[:1]
    assert (started.project, started.display_name) == ("mine", "run")
    assert values(started.config.update)["optimizer"]["lr"] == run.registry["optimizer.lr"]
    [entry] = records("artifact")[0].manifest.contents
    model = load_model(Path(entry.local_path).rename("sent.safetensors"), mlp()).network
    assert model[0].weight.equal(load_model("run", mlp()).network[0].weight)
    assert [each.exit_code for each in records("exit")] == [0]


def test_a_resumed_run_is_the_same_run_and_repeats_no_step():
    logged().fit(epochs=2)
    logged().fit(epochs=4, resume=True)
    assert len({each.run_id for each in records("run")}) == 1
    assert [values(each.item)["_step"] for each in records("history")] == [5, 10, 15, 20]


def test_pictures_are_sent_and_a_failure_is_marked():
    run = logged(images="shared.drawn")
    run.add_hook(lambda r: r.__setitem__("shared.drawn", torch.rand(3, 1, 5, 5)), "draw", writes="shared.drawn")
    run.registry["hooks.wandb.every"] = "1 epoch"
    run.add_hook(lambda _: 1 / 0, every="12 steps")
    with pytest.raises(ZeroDivisionError):
        run.fit(epochs=3)
    assert [values(each.item).get("shared.drawn.count") for each in records("history")] == [3, 3]
    assert [each.exit_code for each in records("exit")] == [1]


def test_training_goes_on_while_the_server_hangs(monkeypatch, log):
    with socket.create_server(("127.0.0.1", 0)) as server:  # It accepts connections, and never answers.
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setattr("trainer.hooks.wandb._PROBE_SECONDS", 0.2)
        probing_threads = set()
        probe = hooks.wandb._WandbRun.is_reachable
        run = small_run(out="run")

        def is_reachable(self):
            if run.registry["run.phase"] == "update":
                probing_threads.add(threading.current_thread())
            return probe(self)

        monkeypatch.setattr(hooks.wandb._WandbRun, "is_reachable", is_reachable)
        run.add_hook(hooks.WandB(mode="online"), every="1 step")
        assert run.fit(steps=200)["run.stop_reason"] == "finished"
    assert probing_threads and threading.main_thread() not in probing_threads
    assert any("Weights & Biases lacks some of this run" in each for each in log)
