import json
import os
import signal
import tomllib
from pathlib import Path

import optuna
import pytest
import sweep_kills
import torch
from hypothesis import given
from hypothesis import strategies as st
from optuna.storages.journal import JournalFileBackend
from support import assert_same, blobs, command, config, metrics, refused, small_run, start, until

from trainer import RunError, Trainer, UsageError, hooks, load_model
from trainer.core.randomness import derive_seed
from trainer.data.tables.reader import TableReader
from trainer.experiments import sweep
from trainer.experiments.journal import Journal
from trainer.experiments.space import read_space

SHORT = {"run.epochs": 3, "sweep.trials": 4}
RATE = {"optimizer.lr": {"low": 1e-3, "high": 1e-1, "log": True}}


def trials(folder):
    return Journal(Path(folder)).trials()


def test_a_sweep_ends_with_the_best_trial_as_its_model_and_its_config():
    printed = command("sweep", config(example="sweep"), "--set", "sweep.trials=6", "--set", "run.epochs=3").stdout
    found = json.loads(Path("runs/001/summary.json").read_text())
    each = {path.parent: json.loads(path.read_text()) for path in Path("runs/001").glob("trial-*/summary.json")}
    best = min(each, key=lambda run: each[run]["scores.validation.loss"])
    assert (found["sweep.trials"], Path(found["sweep.best.run"])) == (6, best.resolve())
    assert found["sweep.best.score"] == each[best]["scores.validation.loss"]
    assert tomllib.loads(printed) == found["sweep.best.settings"]
    command("fit", "runs/001/best.toml", "--out", "again")
    os.rename("runs/001", "moved")
    assert_same(load_model("moved").network, load_model("again").network)
    study = optuna.load_study(
        study_name=None, storage=optuna.storages.JournalStorage(JournalFileBackend("moved/journal.log"))
    )
    assert (study.best_params, study.best_value) == (found["sweep.best.settings"], found["sweep.best.score"])


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_tpe_chooses_what_optunas_own_loop_does():
    def make(settings, out):
        run = small_run(out=out, steps=1, data={"train": blobs(10)}, engine="torch")
        miss = abs(settings["x"] - 0.3)
        run.add_hook(lambda registry: registry.__setitem__("shared.error", miss), every="start", writes="shared.error")
        return run

    sweep(make, out="s", trials=16, goal="shared.error", space={"x": {"low": 0.0, "high": 1.0}})
    study, theirs = optuna.create_study(), []
    for number in range(16):
        study.sampler = optuna.samplers.TPESampler(seed=derive_seed(0, "trial", number), multivariate=True)
        theirs.append((trial := study.ask()).suggest_float("x", 0, 1))
        study.tell(trial, abs(theirs[-1] - 0.3))
    assert [each.settings["x"] for each in trials("s")] == pytest.approx(theirs)


def test_a_grid_has_each_combination_once_and_reads_the_table_once(monkeypatch):
    reads, read = [], TableReader.read
    monkeypatch.setattr(TableReader, "read", lambda *args: reads.append(1) or read(*args))
    space = {"optimizer": {"betas": {"choices": [[0.9, 0.99], [0.5, 0.9]]}}, "run.seed": {"low": 1, "high": 3}}
    sweep(path := config(example="wdbc"), {"run.epochs": 1}, out="s", method="grid", space=space)
    wanted = [{"optimizer.betas": b, "run.seed": s} for b in ([0.9, 0.99], [0.5, 0.9]) for s in (1, 2, 3)]
    assert [each.settings for each in trials("s")] == wanted and len(reads) == 1
    (alone := Trainer.from_config(path, wanted[-1])).fit(epochs=1)
    assert_same(alone, load_model("s/trial-006").network)


def test_data_that_is_drawn_at_random_gives_a_trial_the_bits_of_a_run_alone():
    code = "import torch\ndef made():\n    return torch.randn(40, 4), torch.arange(40) % 3\n"
    path, changes = config(mine=code), {"data.train": {"type": "mine.py:made"}, "run.epochs": 2}
    sweep(path, changes, out="s", trials=2, space=RATE)
    (alone := Trainer.from_config("s/trial-002/config.toml")).fit()
    assert_same(alone, load_model("s/trial-002").network)


def test_whole_ends_mean_fractions_only_where_the_setting_takes_them():
    space = {"optimizer.weight_decay": {"low": 0, "high": 1}, "layers.hidden.size": {"low": 4, "high": 40}}
    sweep(config(example="sweep"), SHORT, out="s", space=space)
    assert all(0 < t.settings["optimizer.weight_decay"] < 1 for t in trials("s"))
    assert all(type(t.settings["layers.hidden.size"]) is int for t in trials("s"))


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({"space": RATE | {"layers.hiden.size": {"choices": [1]}}}, ["space.layers.hiden.size", "did you mean hidden"]),
        ({"space": RATE | {"layers.drop.p": {"low": 0.1, "high": 1.5}}}, ["space.layers.drop.p = 1.5"]),
        ({"space": RATE | {"optimizer.type": {"choices": ["adam", "sgd", "adm"]}}}, ["= 'adm'", "did you mean adam"]),
        ({"space": {"optimizer.lr": {"low": 0, "high": 1, "log": True}}}, ["space.optimizer.lr", "low above 0"]),
        ({"space": {"optimizer.lr": {"low": 2, "high": 1}}}, ["below high"]),
        ({"space": {"optimizer.lr": {"min": 0, "high": 1}}}, ["unknown key 'min'"]),
        ({"space": {"optimizer.lr": [0.1, 0.2]}}, ["{ choices = [0.1, 0.2] }"]),
        ({"space": {}}, ["[sweep.space]"]),
        ({"goal": "scores.validaton.accuracy"}, ["did you mean scores.validation.accuracy"]),
        ({"goal": "shared.mine"}, ['mode = "min" or "max"']),
        ({"method": "grid"}, ["choices, or a step"]),
        ({"every": "1 epoch"}, ["only for", "population"]),
        ({"method": "population", "merger": "ties"}, ["cannot blend"]),
        ({"method": "population", "folds": 2}, ["split in place of folds"]),
        ({"trials": 10**6}, ["100000"]),
    ],
)
def test_a_bad_space_is_refused_before_trial_1(options, parts):
    with refused(*parts):
        sweep(config(example="sweep"), out="s", **options)
    assert not Path("s").exists()


def test_a_fault_of_the_config_is_not_blamed_on_the_space():
    with pytest.raises(UsageError, match="no file") as caught:
        sweep(config(example="sweep"), {"data.train.path": "gone.csv"}, out="s")
    assert "space" not in str(caught.value).replace(os.getcwd(), "")


NUMBERS = st.one_of(st.integers(-5, 50), st.floats(-5, 50), st.floats(), st.booleans(), st.text(max_size=2))


@given(st.dictionaries(st.sampled_from(["low", "high", "step", "log"]), NUMBERS, min_size=2), st.randoms())
def test_any_range_is_refused_or_keeps_its_values_inside(spec, chance):
    try:
        (dimension,) = read_space({"x": spec}).values()
    except UsageError:
        return
    low, high = dimension.extremes()
    value = low
    for _ in range(20):
        assert low <= (value := dimension.perturb(value, chance)) <= high


def test_a_diverged_trial_is_recorded_and_the_sweep_goes_on(log):
    changes = {"optimizer": {"type": "sgd", "lr": 1}, "run.epochs": 3, "sweep.trials": None}
    space = {"optimizer.lr": {"choices": [1e38, 0.1]}}
    found = sweep(config(example="sweep"), changes, out="s", method="grid", space=space)
    assert [each.state for each in trials("s")] == ["failed", "complete"] and found["sweep.failed"] == 1
    assert any("trial-001 failed" in line and "lower lr" in line for line in log)
    with pytest.raises(RunError, match="no trial is complete"):
        sweep("config.toml", changes, out="t", method="grid", space={"optimizer.lr": {"choices": [1e38]}})


@pytest.mark.parametrize("folds", [None, 2])
def test_a_trial_that_is_behind_is_pruned_and_is_no_failure(folds):
    changes = {"hooks.prune.min_trials": 2, "hooks.stop": None, "run.epochs": 8, "sweep.trials": None}
    space = {"optimizer.lr": {"choices": [0.002, 0.001, 1e-6, 0.004]}}
    found = sweep(config(example="sweep"), changes, out="s", method="grid", space=space, folds=folds)
    assert [each.state for each in trials("s")] == ["complete", "complete", "pruned", "complete"]
    assert (found["sweep.pruned"], found["sweep.failed"]) == (1, 0)
    assert metrics("s/trial-003" + "/fold-1" * bool(folds))[-1]["run.epoch"] == 5
    assert len(load_model("s")._weighted_members()) == (folds or 1) and not Path("s/trial-003/fold-2").exists()


def test_a_resumed_sweep_may_grow_and_otherwise_must_be_the_same():
    path = config(example="sweep")
    sweep(path, SHORT, out="whole"), sweep(path, SHORT, out="s", trials=2)
    with Path("s/journal.log").open("a") as file:
        file.write('{"op_code": 4, "torn')
    with refused("run.epochs was 3 and is now 4"):
        sweep(path, SHORT | {"run.epochs": 4}, out="s", resume=True)
    with refused("earlier run"):
        sweep(path, SHORT, out="s")
    sweep("s/config.toml", out="s", trials=4, resume=True)
    assert trials("s") == trials("whole")
    Path("data/wdbc.csv").write_text("\n".join(Path("data/wdbc.csv").read_text().splitlines()[:-1]))
    with refused("data.train was"):
        sweep(path, SHORT, out="s", resume=True)


@pytest.mark.parametrize("kind", sweep_kills.KINDS)
@pytest.mark.long
def test_killed_sweeps_end_as_unbroken_ones(kind, tmp_path):
    kills_inside_a_trial = sweep_kills.killed_sweeps(tmp_path, kind, 4)
    assert kills_inside_a_trial >= 1


@pytest.mark.long
def test_processes_share_a_folder_and_take_over_from_one_that_is_stopped_or_killed():
    line = ("sweep", config(example="sweep"), "--out", "s", "--resume", "--set", "sweep.trials=3")
    line += ("--set", "hooks.stop=none", "--set", "hooks.prune=none", "--set", "run.epochs=900")
    with start(*line) as first:
        until(lambda: Path("s/trial-001/control").exists())
        assert "name one, such as s/trial-001" in command("pause", "s", code=2).output
        command("stop", "s")
    assert first.returncode == 0 and [each.state for each in trials("s")] == ["running"]
    with start(*line) as second, start(*line, "--workers", "2") as third:
        until(lambda: "resuming" in Path("s/trial-001/log.txt").read_text())
        second.send_signal(signal.SIGKILL)
        assert third.wait() == 0, third.stderr.read()
    assert [each.state for each in trials("s")] == ["complete"] * 3
    (alone := Trainer.from_config("s/trial-001/config.toml")).fit()
    assert_same(alone, load_model("s/trial-001").network)


POPULATION = {"run.epochs": 8, "hooks.stop": None, "optimizer.schedule": {"type": "cosine"}}
SLOW = {"optimizer.lr": {"low": 1e-5, "high": 1e-3, "log": True}, "layers.drop.p": {"low": 0.0, "high": 0.5}}


@pytest.mark.parametrize("every", ["2 epochs", "25 steps"])
@pytest.mark.long
@pytest.mark.versions
def test_the_schedule_of_a_populations_winner_reproduces_it(every):
    space = SLOW | {"layers.hidden.size": {"choices": [8, 16]}}
    options = {"method": "population", "every": every, "replace": 0.5, "space": space, "trials": 6}
    found = sweep(config(example="sweep"), POPULATION, out="s", **options)
    assert len(found["sweep.best.schedule"]) > 1 and found["sweep.rounds"] == {"2 epochs": 4, "25 steps": 5}[every]
    (again := Trainer.from_config("s/best.toml")).fit()
    assert_same(again, load_model("s").network)
    named = {each.name: each for each in trials("s")}
    for each in list(named.values())[6:]:
        before = sorted(
            (t for t in named.values() if t.lineage["round"] == each.lineage["round"] - 1), key=lambda t: t.score
        )
        assert (parent := named[each.lineage["parents"][0]]) in before[:3]
        assert (parent.lineage["member"] == each.lineage["member"]) == any(
            t.lineage["member"] == each.lineage["member"] for t in before[:3]
        )
        assert 1e-5 <= each.settings["optimizer.lr"] <= 1e-3 and 0 <= each.settings["layers.drop.p"] <= 0.5
        assert each.settings["layers.hidden.size"] == parent.settings["layers.hidden.size"]
    assert len(list(Path("s").glob("*/model.safetensors"))) == 12


def test_a_replaced_member_starts_from_the_blend_of_two_good_ones():
    starts, ends = {}, {}

    def make(settings, out):
        run = small_run(out=out, epochs=2, optimizer=lambda p: torch.optim.Adam(p, settings["optimizer.lr"]))
        for kept, event in ((starts, "resume"), (ends, "stop")):
            run.add_hook(
                lambda r, kept=kept: kept.update({out.name: r["layers.0.weight"].detach().clone()}), every=event
            )
        return run

    sweep(make, out="s", method="population", trials=4, merger="average", space=RATE)
    (child,) = [each for each in trials("s") if len(each.lineage["parents"]) == 2]
    torch.testing.assert_close(starts[child.name], sum(ends[name] for name in child.lineage["parents"]) / 2)


def test_the_set_hook_changes_values_at_their_moments_and_checks_them_first():
    run = small_run()
    run.add_hook(hooks.Set({"2 epochs": {"optimizer.lr": 0.5}, "3 steps": {"optimizer.lr": 0.25}}))
    rates = []
    run.add_hook(lambda registry: rates.append(registry["optimizer.lr"]), every="1 step")
    run.fit(steps=11)
    assert rates == [0.01] * 3 + [0.25] * 7 + [0.5]
    (run := small_run()).add_hook(hooks.Set({"900 steps": {"optimizer.lr": -1}}))
    with refused("optimizer.lr = -1"):
        run.fit(steps=1)
