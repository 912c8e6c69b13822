"""The Model and Registry views of ended runs in Chromium, held against the commands."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from browser import assert_fits_a_phone, card, needs_chromium, report, tab
from playwright.sync_api import expect
from support import blobs, command, config, mlp, small_run

from trainer import scorers

pytestmark = needs_chromium


def tile(page, name):
    """A score, and its baseline."""
    text = page.locator(".tile", has_text=re.compile(rf"^{name}\d")).inner_text()
    return [float(each) for each in re.findall(r"(?<!± )\b\d+\.?\d*", text)]


def test_users_text_stays_text_and_the_views_work_by_keyboard(page):
    bad = "<img src=x onerror=alert(1)></script><b>"
    path = config('[hooks.ideal]\ntype="maximise"\ntarget="all"\nevery="stop"\n[hooks.why]\ntype="importance"')
    table = Path("data/iris.csv")
    table.write_text(table.read_text().replace("setosa", bad).replace("petal_width", "<a href=x>$w$"))
    command("fit", path, "--out", "<i>", "--set", "run.epochs=20")
    report(page, "<i>")
    page.get_by_role("tab", name="Curves").press("ArrowRight")
    expect(card(page, "ROC")).to_contain_text(bad)
    expect(card(page, "Maximised inputs: ideal")).to_contain_text(bad[:20])
    assert not page.locator("main img, main a, header i").count()
    assert_fits_a_phone(page)

    printed = [line.rsplit(None, 3) for line in command("importance", path, "<i>").stdout.splitlines()]
    rows = [each.rsplit(None, 3) for each in card(page, "Feature importance").locator(".bars > div").all_inner_texts()]
    assert [row[0] for row in rows] == [row[0] for row in printed] and "<a href=x>$w$" in str(rows)
    for column in (1, 3):
        assert [float(row[column]) for row in rows] == pytest.approx([float(row[column]) for row in printed], rel=0.01)

    page.keyboard.press("ArrowRight")
    page.get_by_label("Pattern").fill("weight")
    expect(card(page, "Registry")).to_contain_text("did you mean **.weight?")
    assert "did you mean **.weight?" in command("get", "<i>", "weight", code=2).stderr
    page.get_by_label("Pattern").fill("layers.*.bias")
    expect(page.locator(".entry")).to_have_count(2)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_a_test_set_of_folds_has_its_own_rows_and_the_saved_models_score(page):
    sets = ("--set", "data.validation={folds=3}", "--set", "data.test={split=0.165}", "--set", "run.epochs=1")
    command("fit", config(example="digits"), "--out", "folds", *sets)
    scores = json.loads(command("score", "folds/config.toml", "folds", "--json").stdout)
    mean = json.loads(Path("folds/summary.json").read_text())["scores.test.loss"]
    report(page, "folds", at="view=model")
    expect(card(page, "Scores on validation")).to_contain_text(re.compile("The mean of 3 folds.*1,500 rows"))
    assert tile(page, "loss")[0] == pytest.approx(scores["scores.validation.loss"], rel=1e-3)
    page.get_by_label("test").check()
    expect(card(page, "Scores on test")).to_contain_text("The set has 297 rows")
    assert tile(page, "loss")[0] == pytest.approx(scores["scores.test.loss"], rel=1e-3) != mean
    counts = card(page, "Confusion matrix").locator("td").all_inner_texts()
    assert sum(int(each or 0) for each in counts) == 297


def test_a_tuned_threshold_leaves_the_baseline_at_the_commoner_class(page):
    fix = '[hooks.low]\ntype = "threshold"\ngoal = "balanced_accuracy"'
    command("fit", config(fix, example="wdbc"), "--out", "run", "--set", "run.epochs=1", "--set", "optimizer.lr=2e-4")
    figures = json.loads(Path("run/diagnostics.json").read_text())["validation"]
    shares = np.sum(figures["confusion"], 1) / figures["total"]
    report(page, "run", at="view=model")
    assert tile(page, "accuracy")[1] == pytest.approx(shares.max(), abs=1e-3) and shares.max() > 0.6

    rows = (torch.randn(40, 6), (torch.arange(40) < 10).float()[:, None])
    run = small_run(mlp(outputs=1), None, torch.nn.BCEWithLogitsLoss(), {"train": rows, "validation": rows}, out="low")
    run.add_scorer(scorers.BinaryAccuracy(), name="accuracy")
    run.registry["run.threshold"] = 0.05
    run.fit(epochs=1)
    report(page, "low", at="view=model")
    assert tile(page, "accuracy")[1] == pytest.approx(0.75)


@pytest.mark.parametrize("label", ["{}", "a long label of the kind {} among all these things"])
def test_many_classes_have_their_labels_and_their_mistakes_show(page, label):
    random = np.random.default_rng(0)
    classes = random.integers(24, size=1200)
    inputs = 1.5 * random.normal(size=(24, 4))[classes] + 0.6 * random.normal(size=(1200, 4))
    rows = [",".join([*map(str, row), label.format(each + 1)]) for row, each in zip(inputs, classes, strict=True)]
    path = config()
    Path("data/iris.csv").write_text("\n".join(["a,b,c,d,species", *rows]))
    command("fit", path, "--out", "run", "--set", "layers.out.size=24", "--set", "run.epochs=5")
    figures = json.loads(Path("run/diagnostics.json").read_text())["validation"]
    labels, counts = figures["labels"], np.array(figures["confusion"])
    report(page, "run", at="view=model")
    matrix = card(page, "Confusion matrix")
    expect(matrix.locator("tbody th")).to_have_count(24)
    for axis in ("thead th[scope]", "tbody th"):
        shown = matrix.locator(axis).all_inner_texts()
        assert [re.search(r"\d+", each)[0] for each in shown] == [re.search(r"\d+", each)[0] for each in labels]
    colours = matrix.locator("td").evaluate_all("cells => cells.map(each => getComputedStyle(each).backgroundColor)")
    empty = {colour for colour, count in zip(colours, counts.flat, strict=True) if not count}
    assert empty.isdisjoint(colour for colour, count in zip(colours, counts.flat, strict=True) if count)
    np.fill_diagonal(counts, 0)
    true, predicted = np.unravel_index(counts.argmax(), counts.shape)
    first = card(page, "Most confused").locator("tbody tr").first.locator("td").all_inner_texts()
    assert first[:3] == [labels[true], labels[predicted], str(counts.max())]
    assert_fits_a_phone(page)


def test_a_run_without_validation_is_told_so(page):
    small_run(data={"train": blobs()}, out="run").fit(epochs=1)
    report(page, "run")
    tab(page, "Model")
    expect(card(page, "No scores yet")).to_contain_text("[data.validation]")
