"""The page in Chromium, against live runs."""

import json
import signal
import socket
from pathlib import Path

import pytest
from browser import (
    ENDLESS,
    assert_fits_a_phone,
    card,
    chart,
    needs_chromium,
    points,
    press,
    running,
    tab,
    watching,
)
from playwright.sync_api import expect
from support import command, config, until

from trainer.storage.folders import is_alive

pytestmark = needs_chromium
HOOKS = """
import time
from pathlib import Path
from trainer import Hook

class Rest(Hook):
    def setup(self, registry):
        time.sleep(1)

    def invoke(self, registry):
        time.sleep(0.05)
        while Path("hold").exists():
            Path("held").touch()
            time.sleep(0.02)
"""
SLOW = '[hooks.slow]\ntype = "mine.py:Rest"\n'
LATER = '[hooks.later]\ntype = "log"\nevery = "10 steps"\nafter = "50000 epochs"\n'
LATER += '[hooks.rare]\ntype = "log"\nevery = "pause"'


def hold_the_run():
    Path("hold").touch()
    until(Path("held").exists)


@pytest.mark.long
def test_a_live_run_is_followed_and_steered(page):
    state = page.locator("#state")
    with running("fit", config(SLOW + LATER, mine=HOOKS), "--out", "run", *ENDLESS), watching("run") as (address, _):
        page.goto(address)
        expect(state).to_have_text("running")
        first = max(until(lambda: points(page, "loss", "scores.validation.loss")))
        until(lambda: max(points(page, "loss", "scores.validation.loss")) > first)

        page.get_by_role("button", name="Pause").dblclick(delay=30)
        expect(state).to_have_text("paused")
        tab(page, "Registry")
        page.get_by_label("Pattern").fill("weight")
        expect(card(page, "Registry")).to_contain_text("did you mean **.weight?")
        page.get_by_label("Pattern").fill("{optimizer.lr,layers.*.weight}")
        expect(page.locator(".entry")).to_have_count(3)
        press(page, "layers.out.weight")
        assert sum(page.locator(".chart:visible").evaluate("node => node.chart.figure.layers[0].y")) == 3 * 16
        field = page.get_by_role("textbox", name="optimizer.lr")
        field.clear(), field.press_sequentially("fast"), field.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("'fast'")
        for rate in ("0.004", "0.002"):
            field.fill(rate), field.press("Enter")
            expect(page.locator("#toast")).to_contain_text(f"optimizer.lr of run is {rate}")
        assert_fits_a_phone(page)
        page.get_by_role("button", name="Save").dblclick(delay=30)
        expect(page.locator("#toast")).to_contain_text("saved checkpoints/requested-")
        log = Path("run/log.txt").read_text()
        assert log.count("on request") == 2 and "continue" not in log

        tab(page, "Hooks")
        expect(page.get_by_role("row", name="later")).to_contain_text("step 400,000")  # An epoch has 8 steps.
        expect(page.get_by_role("row", name="rare")).to_contain_text("a pause")
        tab(page, "Model")
        expect(page.locator(".tile", has_text="accuracy")).to_contain_text("baseline 0.3333")
        press(page, "Continue")
        tab(page, "Curves")
        expect(card(page, "Events").get_by_role("row", name="edit")).to_contain_text(["lr = 0.004", "lr = 0.002"])
        expect(chart(page, "loss").locator(".sign", has_text="✎")).to_have_count(2)

        hold_the_run()
        expect(state).to_have_text("busy")
        press(page, "Save")
        expect(page.get_by_role("button", name="Saving…")).to_be_disabled()
        tab(page, "Hooks")
        expect(page.get_by_text("Waiting for the run to answer")).to_be_visible()
        Path("hold").unlink()
        expect(page.get_by_role("button", name="Save", exact=True)).to_be_enabled()
        expect(state).to_have_text("running")
        assert len(list(Path("run/checkpoints").glob("requested-*"))) == 2
        assert json.loads(command("get", "run", "optimizer.lr", "--json").stdout) == {"optimizer.lr": 0.002}


@pytest.mark.long
def test_the_page_follows_a_run_through_a_kill_and_a_resume_and_outlives_the_server(page):
    arguments = ("fit", config(SLOW + '[hooks.autosave]\nevery = ["1 epoch", "stop"]', mine=HOOKS), "--out", "run")
    state = page.locator("#state")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with watching("run", "--port", port) as (address, _):
        with running(*arguments, *ENDLESS) as fit:
            page.goto(address)
            until(lambda: len(points(page, "loss", "scores.validation.loss")) > 2)
            fit.send_signal(signal.SIGSTOP)
            expect(state).to_have_text("busy")
        expect(state).to_have_text("dead")
        with running(*arguments, *ENDLESS) as fit:
            expect(state).to_have_text("running")
            expect(card(page, "Events")).to_contain_text("went on from a checkpoint")
            press(page, "Stop"), press(page, "Stop training")
            expect(state).to_have_text("stopped")
            assert fit.wait(60) == 0
    expect(page.locator("#notice")).to_contain_text("Start trainer watch again")
    with watching("run", "--port", port):
        expect(page.locator("#notice")).to_contain_text("This address has an old token")


@pytest.mark.long
def test_a_stop_reaches_only_the_run_that_it_was_given_for(page):
    path = config(SLOW, mine=HOOKS)
    with (
        running("fit", path, "--out", "runs/a", *ENDLESS),
        running("fit", path, "--out", "runs/b", *ENDLESS) as second,
        watching("runs") as (address, _),
    ):
        until(lambda: all(Path(f"runs/{name}/metrics.jsonl").exists() for name in "ab"))
        page.goto(f"{address}#run=runs/a")
        page.get_by_label("Run", exact=True).select_option("runs/b")
        press(page, "Stop")
        expect(page.get_by_role("dialog")).to_contain_text("Stop runs/b?")
        page.go_back()
        expect(page.get_by_role("dialog")).to_be_hidden()

        page.go_forward()
        second.send_signal(signal.SIGSTOP)
        press(page, "Stop"), press(page, "Stop training")
        expect(page.get_by_role("button", name="Stopping…")).to_be_visible()
        page.go_back()
        expect(page.get_by_role("button", name="Stop", exact=True)).to_be_enabled()
        second.send_signal(signal.SIGCONT)
        expect(page.locator("#toast")).to_contain_text("runs/b: stopped at step")
        assert second.wait(60) == 0 and is_alive(Path("runs/a"))


@pytest.mark.long
def test_an_opened_large_weight_stays_live(page):
    wide = '[{type="dense",size=1500},{name="big",type="dense",size=1500},{type="dense",size=3}]'
    with (
        running("fit", config(SLOW, mine=HOOKS), "--out", "run", "--set", f"layers={wide}", *ENDLESS),
        watching("run") as (address, _),
    ):
        page.goto(f"{address}#view=registry&pattern=layers.*.weight")
        press(page, "layers.big.weight")
        figures = page.locator(".entry", has_text="layers.big.weight").locator(".tensor")
        expect(figures).to_contain_text("std")
        first = figures.inner_text()
        until(lambda: figures.inner_text() != first)
        press(page, "Pause")
        expect(page.locator("#state")).to_have_text("paused")
        now = json.loads(command("get", "run", "layers.big.weight", "run.step", "--json").stdout)
        expect(figures).to_contain_text(f"at step {now['run.step']:,}")
        shown = float(figures.inner_text().split("std ")[1].split()[0])
        assert shown == pytest.approx(now["layers.big.weight"]["std"], rel=0.01)
