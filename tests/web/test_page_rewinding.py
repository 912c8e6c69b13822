"""Explaining, forking and profiling from the page, in Chromium."""

import json
import re
from pathlib import Path

import pytest
from browser import assert_fits_a_phone, card, chart, needs_chromium, point_at, points, press, report, tab, watching
from playwright.sync_api import expect
from support import assert_same, command, config, metrics, small_run, until

from trainer import load_model

pytestmark = needs_chromium
RISKY = [
    *("--set=run.epochs=6", "--set=optimizer.type=sgd", "--set=optimizer.lr=3"),
    *("--set=optimizer.schedule.type=warmup", "--set=optimizer.schedule.warmup=300 steps"),
]


@pytest.mark.long
def test_a_spike_is_explained_and_forked_from_as_the_commands_do(page):
    command("fit", config(example="digits"), "--out", "blown", *RISKY)
    with watching("blown") as (address, _):
        page.goto(address)
        step, height = min(points(page, "loss", "spikes").items())
        point_at(page, "loss", step, height), page.mouse.down(), page.mouse.up()
        dialog = page.get_by_role("dialog")
        expect(dialog).to_contain_text(f"blown at step {step}")
        press(page, "Explain this step")
        text = json.loads(command("explain", "blown", "--at", step, "--json").stdout)["text"]
        expect(dialog).to_contain_text(text.split("\n")[0])
        assert_fits_a_phone(page)

        press(page, "Fork…")
        expect(page.get_by_label("Last shared step")).to_have_value(text.split("--at ")[1].split()[0])
        assert not list(Path().glob("*fork*"))
        page.get_by_label("Last shared step").fill("100")
        page.get_by_label("optimizer.lr").fill("0,2")
        press(page, "Start the fork")
        expect(page.get_by_role("alert")).to_contain_text("optimizer.lr should be a number")
        page.get_by_label("optimizer.lr").fill("-1")
        press(page, "Start the fork")
        expect(page.get_by_role("alert")).to_contain_text("-1")
        assert not list(Path().glob("*fork*"))
        page.get_by_label("optimizer.lr").fill("0.2")
        page.get_by_role("button", name="Start the fork").dblclick()
        expect(page.get_by_label("Run", exact=True)).to_have_value(re.compile("blown-fork-"))
        expect(page.locator("#state")).to_have_text("finished")
        name = page.get_by_label("Run", exact=True).input_value()

        command("fork", "blown", "--at", 100, "--out", "wanted", "--set", "optimizer.lr=0.2")
        assert_same(load_model(name).network, load_model("wanted").network)
        logged = {row["run.step"]: row["train.loss"] for row in metrics(name) if row["run.step"] >= 100}
        until(lambda: points(page, "loss", "train.loss", name) == pytest.approx(logged, rel=1e-5))
        assert points(page, "loss", "train.loss", "blown")[100] == points(page, "loss", "train.loss", name)[100]
        expect(card(page, "Differences")).to_contain_text("Step 102 is the first")
        expect(card(page, "Events").get_by_role("row", name="◆")).to_contain_text("optimizer.lr = 0.2")
        chart(page, "loss").press("End"), chart(page, "loss").press("Enter")
        expect(dialog).to_contain_text(f"{name} at step")
        press(page, "Close")

        tab(page, "Hooks")
        press(page, "Measure a step")
        expect(card(page, "Layers")).to_contain_text("hidden")
        expect(card(page, "Parts of a step")).to_contain_text("forward and backward")
        assert_fits_a_phone(page)


def test_a_rollback_is_marked_and_a_report_names_the_commands(page):
    command("fit", config('[hooks.back]\ntype = "rollback"', example="digits"), "--out", "a run", *RISKY)
    events = [json.loads(line) for line in Path("a run/journal.jsonl").read_text().splitlines()]
    steps = [event["step"] for event in events if event["kind"] == "rollback"]
    report(page, "a run")
    expect(chart(page, "loss").locator(".sign", has_text="⏮")).to_have_count(len(steps))
    card(page, "Events").get_by_role("row", name="rollback").first.get_by_role("button").click()
    expect(page.get_by_role("dialog")).to_contain_text(f"trainer fork 'a run' --at {steps[0]} ")


def test_a_run_made_in_python_names_the_calls(page):
    small_run(out="run").fit(epochs=2)
    with watching("run") as (address, _):
        page.goto(address)
        chart(page, "loss").press("Home"), chart(page, "loss").press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text('trainer.fit(resume="run", at=5)')
        expect(page.get_by_role("button", name="Fork…")).to_have_count(0)


@pytest.mark.long
def test_a_fork_is_offered_from_before_the_bad_row_and_not_from_where_the_damage_showed(page):
    path = config()
    lines = Path("data/iris.csv").read_text().splitlines()
    lines[1 + 77] = "1e30,1e30,-1e30," + lines[1 + 77].split(",", 3)[3]
    Path("data/iris.csv").write_text("\n".join(lines))
    settings = ("preprocess=[]", "optimizer.type=sgd", "run.batch_size=4", "layers.0.activation=leaky_relu")
    command("fit", path, "--out", "run", *(f"--set={each}" for each in settings), code=1)
    onset = json.loads(command("explain", "run", "--json").stdout)["step"]
    with watching("run") as (address, _):
        page.goto(address)
        step, height = max(points(page, "loss", "spikes").items())
        point_at(page, "loss", step, height), page.mouse.down(), page.mouse.up()
        press(page, "Explain this step")
        expect(page.get_by_role("dialog")).to_contain_text("row 77")
        press(page, "Fork…")
        expect(page.get_by_label("Last shared step")).to_have_value(str(onset - 1))
