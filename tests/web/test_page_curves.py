"""The Curves view in Chromium, held against the runs' own files."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from browser import (
    assert_fits_a_phone,
    card,
    chart,
    needs_chromium,
    point_at,
    points,
    press,
    report,
    watching,
    written_run,
)
from playwright.sync_api import expect
from support import blobs, command, config, metrics, mlp, small_run, until

from trainer import RunError
from trainer.storage.step_log import read_steps

pytestmark = needs_chromium
NAMES = {"train": "train.loss", "train, epoch mean": "train.epoch_loss", "validation": "scores.validation.loss"}


def tip_of(page):
    """The step in the tip's heading, and its values by key."""
    heading, *rows = page.locator("#tip").evaluate(
        "tip => [...tip.children].map(row => [...row.children].map(each => each.textContent).concat(row.textContent))"
    )
    step = int(heading[-1].removeprefix("step ").replace(",", ""))
    return step, {NAMES[row[0]]: float(row[1]) for row in rows if row[0] in NAMES}


def long_rows(count=30_000):
    random = np.random.default_rng(0)
    for step in range(1, count + 1):
        scores = {"scores.validation.loss": random.uniform(2, 3), "train.epoch_loss": random.uniform(1, 2)}
        yield {"run.step": step, "train.loss": random.uniform(0, 1)} | (scores if step % 3 == 0 else {})


@pytest.mark.long
@pytest.mark.parametrize("is_long", [False, True])
def test_a_tip_is_the_logged_line_of_the_step_in_its_heading(page, is_long):
    if is_long:
        written_run("run", long_rows())
    else:
        command("fit", config(example="digits"), "--out", "run", "--set", "run.epochs=3")
    logged = {row["run.step"]: row for row in metrics("run")}
    with watching("run") as (address, _):
        page.goto(address)
        box = chart(page, "loss").bounding_box()
        seen = set()
        for share in np.linspace(0.1, 0.95, 30):
            page.mouse.move(box["x"] + share * box["width"], box["y"] + (share * 7 % 1) * box["height"])
            expect(page.locator("#tip")).to_be_visible()
            step, values = tip_of(page)
            assert values == pytest.approx({k: v for k, v in logged[step].items() if k in NAMES.values()}, rel=1e-4)
            seen.add(step)
        assert len(seen) > 10
        drawn = points(page, "loss", "train.loss")
        assert drawn == pytest.approx({step: logged[step]["train.loss"] for step in drawn}, rel=1e-5)

        chart(page, "loss").press("Home")
        for _ in range(2):
            chart(page, "loss").press("ArrowRight")
        until(lambda: tip_of(page)[0] < 100)
        step, values = tip_of(page)
        assert step > 1 and values["train.loss"] == pytest.approx(logged[step]["train.loss"], rel=1e-4)


def test_a_loss_that_is_not_finite_is_a_gap_and_a_mark(page):
    def loss(outputs, targets):
        is_spoiled = not torch.is_grad_enabled() and run.registry["run.step"] in (15, 35)
        return torch.nn.functional.cross_entropy(outputs, targets) + (math.inf if is_spoiled else 0)

    run = small_run(loss=loss, out="run", engine="torch")
    run.fit(epochs=7)
    assert [row["run.step"] for row in metrics("run") if row["scores.validation.loss"] is None] == [15, 35]
    report(page, "run")
    drawn = points(page, "loss", "scores.validation.loss")
    assert [step for step, value in drawn.items() if value is None] == [15, 35]
    expect(chart(page, "loss").locator(".sign", has_text="\N{MULTIPLICATION SIGN}")).to_have_count(2)
    expect(card(page, "loss").locator(".legend")).to_contain_text("validationnot finite")
    assert chart(page, "loss").locator("path[stroke*='series-1']").get_attribute("d").count("M") == 2


def test_an_overlay_keeps_a_spike_and_marks_a_failed_run(page):
    def loss(outputs, targets):
        return torch.nn.functional.cross_entropy(outputs, targets) * factor

    def disturb(registry):
        factor.fill_({299: 300.0}.get(registry["run.step"], 1.0))

    def fail(registry):
        raise RunError("it broke")

    factor = torch.ones(())
    data = {"train": blobs(450), "validation": blobs(21, 1)}
    (spiked := small_run(loss=loss, data=data, out="runs/spiked")).add_hook(disturb, every="1 step")
    spiked.fit(epochs=9)
    (failing := small_run(data=data, out="runs/failed")).add_hook(fail, every="100 steps")
    with pytest.raises(RunError):
        failing.fit(epochs=9)
    height = float(read_steps(Path("runs/spiked"))[299, 0])
    report(page, "runs")
    assert height > 5 and points(page, "loss", "spikes", "runs/spiked") == pytest.approx({300: height})
    assert chart(page, "loss").evaluate("node => node.chart.y.range[1]") > height
    assert points(page, "highest loss", "train.max_loss", "runs/spiked")[300] == pytest.approx(height, rel=1e-5)
    expect(page.locator(".chip", has_text="runs/failed").locator(".badge")).to_have_text("failed")
    expect(card(page, "loss").locator(".legend .badge")).to_have_text("failed")
    expect(chart(page, "loss").locator(".sign", has_text="✖")).to_have_count(1)


def test_runs_that_differ_by_a_resume_or_by_their_networks_are_told_apart(page):
    for name in ("plain", "resumed"):
        command("fit", config() if name == "plain" else "config.toml", "--out", name, "--set", "run.epochs=2")
    for name, rate in (("plain", 0.01), ("resumed", 0.003)):
        command("fit", "config.toml", "--out", name, "--resume", "--set=run.epochs=4", f"--set=optimizer.lr={rate}")
    report(page, "plain", "resumed")
    differences = card(page, "Differences")
    expect(differences.get_by_role("row", name="after step 16")).to_contain_text("lr = 0.003")
    first = json.loads(command("diff", "plain", "resumed", "--json").stdout)["first_step"]
    expect(differences).to_contain_text(f"Step {first} is the first whose loss or gradient differs")

    for width in (9, 12):
        small_run(mlp(hidden=width), out=f"python/{width}").fit(epochs=1)
    report(page, "python")
    expect(differences.get_by_role("row", name="layers.0.weight")).to_contain_text(re.compile(r"\[9, 6\].*\[12, 6\]"))
    assert "the shape of layers.0.weight: [9, 6] | [12, 6]" in command("diff", "python/9", "python/12").stdout


def test_a_moved_run_leaves_the_others_going_and_a_new_run_replaces_the_old(page):
    for name in "ab":
        written_run(f"runs/{name}", long_rows(20))
    with watching("runs") as (address, _):
        page.goto(f"{address}#run=runs/a&runs=runs/a&runs=runs/b")
        until(lambda: points(page, "loss", "train.loss", "runs/b"))
        shutil.move("runs/b", "elsewhere")
        with open("runs/a/metrics.jsonl", "a") as file:
            print(json.dumps({"run.step": 21, "train.loss": 7}), file=file)
        until(lambda: points(page, "loss", "train.loss", "runs/a").get(21) == 7)
        expect(page.locator(".chip", has_text="runs/b")).to_contain_text("missing")
        shutil.rmtree("runs/a")
        expect(page.locator("#state")).to_have_text("missing")
        written_run("runs/a", [{"run.step": step, "train.loss": 3} for step in (1, 2)])
        until(lambda: points(page, "loss", "train.loss", "runs/a") == {1: 3, 2: 3})


def test_it_waits_for_a_run_and_a_typed_zoom_follows_it(page):
    def shown_steps():
        return chart(page, "loss").evaluate("node => node.chart.x.range")

    def type_in(name, step):
        page.get_by_label(name).fill(str(step)), page.get_by_label(name).press("Tab")

    with watching("run") as (address, _):
        page.goto(address)
        expect(page.locator("#notice")).to_have_text("Waiting for a run to begin in run.")
        written_run("run", long_rows(1000))
        until(lambda: shown_steps() == [0, 1000])
        point_at(page, "loss", 100, 1), page.mouse.down(), point_at(page, "loss", 200, 1), page.mouse.up()
        assert shown_steps() == pytest.approx([100, 200], abs=2)
        type_in("First step", 500), type_in("Last step", 600)
        assert shown_steps() == [500, 600]
        press(page, "Reset zoom"), type_in("First step", 900)
        with open("run/metrics.jsonl", "a") as file:
            print(json.dumps({"run.step": 1200, "train.loss": 7}), file=file)
        until(lambda: shown_steps() == [900, 1200])


@pytest.mark.long
def test_smoothing_ignores_the_zoom_and_choices_survive_a_reload_and_back(page):
    written_run("runs/a", long_rows())
    written_run("runs/b", ({"run.step": step, "train.loss": step - 2} for step in range(1, 6)))
    with watching(Path("runs").resolve()) as (address, _):
        page.goto(address)
        expect(page.locator(".chip")).to_have_text([re.compile(r"^runs/a"), re.compile(r"^runs/b")])
        page.get_by_label("Log scale").check()
        expect(card(page, "loss")).to_contain_text("▽ marks values of zero or less")
        page.get_by_label("runs/b").uncheck()
        page.get_by_label("Smoothing").press("End")
        whole = until(lambda: points(page, "loss", "train.loss", smoothed=True))
        assert list(whole.values())[-1] == pytest.approx(0.5, abs=0.02)
        for _ in range(6):
            chart(page, "loss").press("+")
        until(lambda: set(range(14_900, 15_100)) <= set(points(page, "loss", "train.loss")))
        assert points(page, "loss", "train.loss", smoothed=True) == whole
        page.get_by_label("Switch between light and dark").click()
        before = chart(page, "loss").evaluate("node => [node.chart.x.range, node.chart.y.range]")

        page.reload()
        assert chart(page, "loss").evaluate("node => [node.chart.x.range, node.chart.y.range]") == before
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        expect(page.get_by_label("runs/b")).not_to_be_checked()
        assert points(page, "loss", "train.loss", smoothed=True) == whole
        page.get_by_role("tab", name="Model").click(), page.go_back()
        assert chart(page, "loss").evaluate("node => [node.chart.x.range, node.chart.y.range]") == before


def test_ten_of_many_runs_are_overlaid_and_their_tip_is_whole(page):
    for number in range(1, 12):
        written_run(f"runs/{number:03d}", long_rows(9))
    report(page, "runs")
    page.set_viewport_size({"width": 1280, "height": 720})
    expect(page.locator(".chip input:checked")).to_have_count(10)
    page.get_by_label("runs/001").click()
    expect(page.locator("#toast")).to_contain_text("Untick one first")
    expect(page.locator(".chip input:checked")).to_have_count(10)
    chart(page, "loss").press("End")
    expect(page.locator("#tip > div")).to_have_count(30)
    box = page.locator("#tip").bounding_box()
    assert box["y"] >= 0 and box["y"] + box["height"] <= 720 and box["x"] >= 0 and box["x"] + box["width"] <= 1280
    assert_fits_a_phone(page)


def test_a_run_of_an_earlier_version_has_its_curves(page):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/version_1/run", "run")
    report(page, "run")
    logged = {row["run.step"]: row["train.epoch_loss"] for row in metrics("run") if "train.epoch_loss" in row}
    assert logged and points(page, "loss", "train.epoch_loss") == pytest.approx(logged, rel=1e-5)
