"""What is said before step 1, what is refused clearly, and what is let go of."""

import gc
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import save_file
from storage.test_resuming import BUILT_IN
from support import blobs, command, config, mlp, refused, small_run, watch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from trainer import Registry, Trainer, UsageError, check_gradients, hooks, load_model, logger
from trainer.mergers import AverageMerger, merge_files
from trainer.models import files
from trainer.training import cautions

X, Y = blobs()


@pytest.fixture
def warnings():
    found = []
    logger.add(lambda message: found.append(message.record["message"]), level="WARNING")
    return found


def flat():
    return nn.Sequential(nn.Linear(6, 1), nn.Flatten(0))


def difference(outputs, targets):
    return (outputs - targets).square().mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": mlp(nn.Sequential(nn.Linear(9, 9), nn.Dropout()).eval())}, "layers.1 learns in evaluation mode"),
        ({"network": mlp(nn.BatchNorm1d(9)), "frozen": "layers.1"}, "running statistics will move"),
        ({"network": flat(), "loss": difference, "data": {"train": (X, X[:, :1])}}, "every row with every other"),
        ({"network": mlp(outputs=1), "loss": difference, "data": {"train": TensorDataset(X, X[:, 0])}}, "every other"),
        ({"network": flat(), "loss": nn.BCEWithLogitsLoss(), "data": {"train": (X, X[:, 0].sign())}}, "from -1 to 1"),
        ({"network": flat(), "loss": nn.BCEWithLogitsLoss(), "data": {"train": TensorDataset(X, Y * 1.0)}}, "0 to 2"),
        ({"network": mlp(nn.Dropout().eval(), nn.BatchNorm1d(9).requires_grad_(False).eval())}, None),
        ({"network": flat(), "loss": lambda a, b: difference(a, b[:, 0]), "data": {"train": (X, X[:, :1])}}, None),
    ],
)
def test_a_likely_mistake_is_said_once(options, message, warnings):
    run = small_run(**options)
    run.fit(epochs=1), run.fit(epochs=2)
    assert [message in line for line in warnings] == [True] * bool(message)


@pytest.mark.parametrize(
    "options",
    [
        *({"every": f"{n} steps"} for n in (15, 16)),
        *({"every": f"{n} epochs"} for n in (3, 4)),
        *({"every": "4 steps", "after": f"{n} steps"} for n in (12, 13)),
        *({"every": "2 epochs", "after": f"{n} steps"} for n in (10, 11)),
        *({"every": "7 steps", "until": f"{n} epochs"} for n in (1, 2)),
        *({"every": "1 epoch", "until": f"{n} steps"} for n in (4, 5)),
        *({"when": "run.step > 0", "after": f"{n} epochs"} for n in (3, 4)),
        {"every": "1 step", "after": "9 steps", "until": "8 steps"},
        {"every": ["99 steps", "stop"]},
    ],
)
@pytest.mark.parametrize("length", [{"epochs": 3}, {"steps": 15}])
def test_a_hook_is_said_to_be_never_due_exactly_when_it_is(options, length, warnings):
    seen = watch(run := small_run(), **options)
    run.fit(**length)
    assert ["is never due" in line for line in warnings] == [True] * (not seen)


def test_a_validation_that_is_never_due_matters_when_something_waits_for_it(warnings):
    small_run().fit(steps=3)
    assert not warnings
    (run := small_run()).add_hook(hooks.EarlyStop())
    run.fit(steps=3)
    small_run(data={"train": iter(lambda: (X, Y), None), "validation": (X, Y)}).fit(steps=3)
    assert ["score_validation (every = 1 epoch) runs only at the end" in line for line in warnings] == [True, True]


def test_a_network_with_too_many_layers_to_list_is_said_and_still_loads(monkeypatch, warnings):
    for module in (files, cautions):
        monkeypatch.setattr(module, "MAX_LAYERS", 2)
    small_run(out="run").fit(steps=1)
    assert "has 3 layers" in warnings[0] and load_model("run", mlp()).input_shape == (6,)


def test_doing_nothing_is_not_a_success(warnings):
    save_file({"w": torch.ones(1)}, "a.safetensors")
    merge_files(AverageMerger(), ["a.safetensors"] * 2, "b.safetensors")
    assert "no entries" in warnings[0] and not check_gradients(nn.Linear(2, 2), torch.ones(0, 2)).passed


@pytest.mark.parametrize("kind", ["arrays", "loader", "stream", "failed"])
def test_a_dropped_trainer_lets_go_of_its_data_without_the_collector(kind, engine):
    def trained():
        x = X.clone()
        forms = {"loader": DataLoader(TensorDataset(x, Y), 10), "stream": [(x, Y)]}
        data = {"train": forms.get(kind, (x, Y)), "validation": forms.get(kind, (x, Y))}
        run = small_run(mlp(nn.Tanh(), nn.Dropout()), data=data, out="run", engine="auto" if kind in forms else engine)
        for name, make in BUILT_IN.items():
            run.add_hook(
                make(),
                name,
                enabled=name
                not in ("swa", "ema", "threshold", "mlflow", *("maximise", "importance") * (kind in forms)),
            )
        run.add_hook(lambda _: kind != "failed" or 1 / 0)
        try:
            run.fit(epochs=2)
        except ZeroDivisionError:
            assert kind == "failed"
        return weakref.ref(x.untyped_storage())

    gc.collect(), gc.disable()
    try:
        assert trained()() is None
    finally:
        gc.enable()


def test_sys_exit_in_a_background_hook_ends_the_program():
    (run := small_run()).add_hook(lambda _: sys.exit(3), background=True, reads="run.step")
    with pytest.raises(SystemExit, match="3"):
        run.fit(epochs=3)


def test_a_fit_in_a_second_thread_is_refused():
    other, errors = small_run(), []

    def second():
        try:
            other.fit(epochs=1)
        except UsageError as error:
            errors.append(str(error))

    def beside(_):
        (thread := threading.Thread(target=second)).start()
        thread.join()

    (run := small_run()).add_hook(beside)
    run.fit(epochs=1)
    beside(None)
    assert len(errors) == 1 and "another thread is training" in errors[0] and other.registry["run.step"] == 5


def table(names, labels=("a", "b")):
    rows = {name: [float(i * (n + 2) % 5) for i in range(8)] for n, name in enumerate(names)}
    pl.DataFrame(rows | {"y": list(labels) * 4}).write_csv("t.csv")
    Path("c.toml").write_text(
        'run.epochs = 1\ndata.train = { path = "t.csv", target = "y" }\ndata.validation.split = 0.25\n'
        'layers = [{ type = "dense", size = 2 }]\nloss.type = "cross_entropy"\noptimizer.type = "sgd"\n'
        'preprocess = [{ type = "standardise" }]\n'
    )


def test_users_names_reach_the_terminal_as_text():
    bad = "x\x1b[2J\nerror: forged\x9b"
    table([bad, "b"], (bad, "fine"))
    command(
        "fit", "c.toml", "--out", "run", "--set", "hooks.stop={type='stop', reason=\"a\\u001b[2J\\nerror: forged\"}"
    )
    results = [
        command("describe", "c.toml"),
        command("get", "run", "run.stop_reason"),
        command("maximise", "run", "--target", "all", "--out", "m.npy", "--desired-cost", 9),
        command("fit", "c.toml", "--set", "data.train.features=['x']", code=2),
    ]
    for text in [*(result.output for result in results), Path("run/log.txt").read_text()]:
        assert "\\x1b[2J\\nerror: forged" in text and "\x1b" not in text and "\x9b" not in text


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_a_column_named_like_a_regular_expression(suffix):
    table(["^a.*$", "ab", "*"])
    frame = pl.read_csv("t.csv")
    {"csv": frame.write_csv, "parquet": frame.write_parquet, "jsonl": frame.write_ndjson}[suffix](f"u.{suffix}")
    command("fit", "c.toml", "--out", "run", "--set", f"data.train.path=u.{suffix}")
    command("predict", "run", f"u.{suffix}", "--out", "p.csv", "--id", "^a.*$")
    assert pl.read_csv("p.csv").to_series(0).to_list() == frame.to_series(0).to_list()
    assert load_model("run").predict(frame).values.equal(load_model("run").predict("t.csv").values)


@pytest.mark.parametrize("rows", [1, 50])
def test_reversed_arrays(rows):
    x, y = X.numpy()[:rows][::-1, ::-1], Y.numpy()[:rows][::-1]
    (run := small_run(data={"train": (x, y)}, out="run")).fit(epochs=1)
    run.registry["layers.2.bias"] = np.arange(3.0)[::-1]
    assert load_model("run").predict(x).values.equal(load_model("run").predict(x.copy()).values)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("layers.0.size=100000000000", "size = 100000000000"),
        ("layers.0.size=9999999999", "GiB, and this machine has"),
        ("run.threads=100000000000", "threads = 100000000000"),
        ("run.batch_size=100000000000000000000", "batch_size = 100000000000000000000"),
        ("run.batch_size=1e20", "batch_size = 1e+20"),
        ("run.accumulate=9999999999", "batch_size times accumulate"),
        ("hooks" + ".a" * 2000 + "=1", "nested over 50 deep"),
    ],
    ids=lambda text: text[:30],
)
def test_absurd_numbers_are_refused_clearly(setting, message):
    assert message in command("fit", config(), "--set", setting, code=2).stderr


def test_deep_keys_are_refused_everywhere():
    assert "nested over" in command("fit", config("[hooks" + ".a" * 2000 + "]"), code=2).stderr
    for depth in (200, 2000):
        with refused():
            Registry.of(mlp())["shared" + ".a" * depth] = 1


def test_a_failed_parquet_write_is_an_error_and_leaves_no_file(monkeypatch):
    def fail(*_):
        raise pl.exceptions.ComputeError("parquet: underlying IO error: No space left on device")

    Trainer.from_config(config(), out="run").fit(epochs=1)
    monkeypatch.setattr(pl.DataFrame, "write_parquet", fail)
    stderr = command("predict", "run", "data/iris.csv", "--out", "p.parquet", code=1).stderr
    assert stderr.startswith("error: cannot write p.parquet") and not list(Path().glob("*parquet*"))
