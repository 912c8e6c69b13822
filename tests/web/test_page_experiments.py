"""Sweeps and folds in Chromium, held against their own files."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from browser import assert_fits_a_phone, card, layers, needs_chromium, point_at, press, report, running, tab, watching
from playwright.sync_api import expect
from support import command, config, until

from trainer.storage.trials import Trial, TrialReader
from trainer.web.setting_importance import setting_importance

pytestmark = needs_chromium
RATES = '[sweep]\ntrials = 4\n[sweep.space]\n"optimizer.lr" = { low = 1e-3, high = 1e-1, log = true }\n'
HOOKS = """
import time
from pathlib import Path

def hold(registry):
    while Path("hold").exists() and registry["run.folder"].name == Path("hold").read_text():
        Path("held").touch()
        time.sleep(0.02)

def fail(registry):
    if registry["optimizer.lr"] > 0.04:
        raise ValueError("too fast")
"""
HOLD = '[hooks.hold]\ntype = "mine.py:hold"\nafter = "2 epochs"\n'


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


@pytest.mark.long
def test_trials_are_sorted_and_folds_and_families_are_drawn(page):
    short = ("sweep", config(RATES), "--set", "run.epochs=2")
    command(*short, "--out", "folded", "--set", "data.validation={folds=3}")
    report(page, "folded")
    rows = card(page, "Trials").locator("tbody tr")
    expect(rows.first).to_contain_text(Path(summary("folded")["sweep.best.run"]).name)
    page.get_by_role("button", name="optimizer.lr").dblclick(), page.reload()
    expect(rows).to_have_count(4)
    rates = [float(each) for each in rows.locator("td:nth-last-child(2)").all_inner_texts()]
    assert rates == sorted(rates, reverse=True)
    assert len(layers(page, "Spread over folds")[-1]["x"]) == 12
    assert_fits_a_phone(page)
    tab(page, "Model")
    expect(card(page, "Scores on validation")).to_contain_text("The mean of 3 folds")

    command(*short, "--out", "family", "--set", "sweep.method=population")
    report(page, "family")
    assert len(layers(page, "Family tree")[-1]["x"]) == 4 * 2
    point_at(page, "Family tree", 2, 3), page.mouse.down(), page.mouse.up()
    expect(page.get_by_label("Run", exact=True)).to_have_value("family/member-03-round-002")


@pytest.mark.long
def test_a_sweep_says_what_mattered_and_shows_its_failed_trials(page):
    space = '"hooks.stop.patience" = { low = 50, high = 90 }\n[hooks.fail]\ntype = "mine.py:fail"'
    settings = ("--set=run.epochs=2", "--set=sweep.trials=16", "--set=sweep.method=random")
    command("sweep", config(RATES + space, mine=HOOKS), "--out", "sweep", *settings)
    failed = [each for each in TrialReader(Path("sweep/journal.log")).trials() if each.state == "failed"]
    report(page, "sweep")
    expect(card(page, "What mattered")).to_contain_text("optimizer.lr mattered most")
    expect(card(page, "What mattered").locator(".bars > div").last).to_contain_text("unclear")
    crosses = layers(page, "optimizer.lr")[0]
    assert failed and crosses["x"] == [each.settings["optimizer.lr"] for each in failed]
    assert min(crosses["y"]) > max(layers(page, "optimizer.lr")[2]["y"])
    expect(card(page, "optimizer.lr")).to_contain_text("lower is better")


def test_settings_that_are_noise_seldom_stand_out_even_when_a_search_narrows_them():
    def clear(narrows, score, seed):
        random = np.random.default_rng(seed)
        widths = np.linspace(1, 0.1 if narrows else 1, 40)[:, None]
        values = (widths * random.uniform(-1, 1, (40, 4))).tolist()
        settings = [dict(zip("abcd", row, strict=True)) | {"e": str(random.integers(3))} for row in values]
        trials = [Trial(0, "", each, "complete", score(each, random), "", {}) for each in settings]
        return {row["key"] for row in setting_importance(trials, "min") if row["share"] > max(0.03, 2 * row["error"])}

    noise = [clear(False, lambda _, random: random.normal(), seed) for seed in range(30)]
    assert sum(map(len, noise)) <= 8  # of 150
    bowl = [clear(True, lambda each, random: each["b"] ** 2 + 0.003 * random.normal(), seed) for seed in range(30)]
    assert sum("b" in each for each in bowl) >= 27 and sum(len(each - {"b"}) for each in bowl) <= 6
    assert "e" in clear(False, lambda each, random: (each["e"] == "1") + 0.1 * random.normal(), 0)


@pytest.mark.long
def test_a_watched_sweep_ends_with_its_winner_and_another_takes_its_place(page):
    grid = '[sweep]\nmethod = "grid"\n[sweep.space]\n"optimizer.lr" = { choices = [1e-4, 1e-3, 1e-2] }'
    arguments = ("sweep", config(grid), "--out", "sweep", "--set", "run.epochs=2")
    with watching("sweep") as (address, _):
        page.goto(address)
        for rates in ([1e-4, 1e-3, 1e-2], [2e-4, 3e-4, 2e-3, 2e-2]):
            shutil.rmtree("sweep", ignore_errors=True)
            command(*arguments, "--set", f'sweep.space={{"optimizer.lr" = {{ choices = {rates} }}}}')
            best = summary("sweep")
            note = card(page, "Trials").locator("p")
            expect(note).to_contain_text(f"{len(rates)} complete")
            expect(note.get_by_role("button")).to_have_text(Path(best["sweep.best.run"]).name)
            shown = card(page, "Trials").locator("tbody td:nth-last-child(2)").all_inner_texts()
            assert sorted(map(float, shown)) == rates


@pytest.mark.long
def test_a_pruned_trial_has_the_mean_of_its_folds(page):
    prune = 'def prune(registry):\n    if str(registry["run.folder"]).endswith("2/fold-2"):\n'
    prune += '        registry["run.stop_reason"] = "pruned: 2 is behind 1"'
    path = config(RATES + '[hooks.cut]\ntype = "mine.py:prune"', mine=prune)
    command(
        "sweep", path, "--out", "sweep", "--set=run.epochs=2", "--set=sweep.trials=2", "--set=data.validation={folds=3}"
    )
    mean = np.mean([summary(f"sweep/trial-002/fold-{fold}")["scores.validation.loss"] for fold in (1, 2)])
    assert TrialReader(Path("sweep/journal.log")).trials()[1].score == pytest.approx(mean)
    with watching("sweep") as (address, _):
        page.goto(address)
        row = card(page, "Trials").get_by_role("row", name="trial-002")
        expect(row).to_contain_text(re.compile(rf"{mean:.4g}.*pruned after 2 folds"))
        press(page, "trial-002")
        expect(page.locator("#state")).to_have_text("pruned")
        expect(page.locator(".tile").first).to_contain_text(f"loss{mean:.4g} ±")


@pytest.mark.long
def test_only_ended_folds_count_and_a_killed_sweeps_trial_is_interrupted(page):
    path = config(RATES + HOLD, mine=HOOKS)
    Path("hold").write_text("fold-3")
    with (
        running("sweep", path, "--out", "sweep", "--set=run.epochs=4", "--set=data.validation={folds=3}") as sweep,
        watching("sweep") as (address, _),
    ):
        until(Path("held").exists)
        page.goto(f"{address}#view=model")
        expect(card(page, "No scores yet")).to_contain_text("when the first trial has ended")
        page.get_by_label("Run", exact=True).select_option("sweep/trial-001")
        mean = np.mean([summary(f"sweep/trial-001/fold-{fold}")["scores.validation.loss"] for fold in (1, 2)])
        expect(card(page, "Scores on validation")).to_contain_text(re.compile(rf"The mean of 2 folds.*loss{mean:.4g}"))
        page.get_by_label("Run", exact=True).select_option("sweep")
        tab(page, "Experiment")
        badge = card(page, "Trials").locator(".badge")
        expect(badge).to_have_text("running")
        sweep.kill()
        expect(badge).to_have_text("interrupted")
        press(page, "trial-001")
        expect(page.locator("#state")).to_have_text("interrupted")
