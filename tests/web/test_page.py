"""The page in Chromium, against real runs."""

import json
import signal
from pathlib import Path

import pytest
from browser import CHROMIUM, chromium, running, watching
from playwright.sync_api import expect
from support import command, config, metrics, until

pytestmark = [pytest.mark.skipif(not CHROMIUM, reason="needs Chromium"), pytest.mark.xdist_group("page")]
ENDLESS = ("--out", "run", "--resume", "--set", "run.epochs=100000000", "--set", "hooks.stop.patience=100000000")
SLOW = '[hooks.slow]\ntype = "mine.py:rest"', "import time\ndef rest(registry):\n    time.sleep(0.05)\n"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    """Afterwards, no script has failed and nothing was fetched from elsewhere."""
    page, errors, addresses = browser.new_page(viewport={"width": 1280, "height": 2400}), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda note: note.type == "error" and "ERR_" not in note.text and errors.append(note.text))
    page.on("request", lambda request: addresses.append(request.url))
    yield page
    page.close()
    assert not errors and all(each.startswith(("http://127.0.0.1:", "file:", "data:")) for each in addresses)


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def drawn(page, title):
    """The lines of a chart, by name."""
    plot = card(page, title).locator(".js-plotly-plot")
    return {each.get("name"): each for each in plot.evaluate("node => node.data")}


def tab(page, name):
    page.get_by_role("tab", name=name).click()


def report(page, *runs):
    command("report", *runs, "--out", "page.html")
    page.goto(Path("page.html").resolve().as_uri())


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 700})
    until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 375, 20)
    page.set_viewport_size({"width": 1280, "height": 2400})


def test_a_live_run_is_followed_and_steered_and_outlives_the_server(page):
    path, state = config(SLOW[0], mine=SLOW[1]), page.locator("#state")
    with running("fit", path, *ENDLESS) as fit:
        until(Path("run/metrics.jsonl").exists)
        with watching("run") as (address, server):
            page.goto(address)
            expect(state).to_have_text("running")
            first = until(lambda: drawn(page, "loss").get("validation"))["x"][-1]
            until(lambda: drawn(page, "loss")["validation"]["x"][-1] > first)
            assert "train" in drawn(page, "loss")

            page.get_by_role("button", name="Pause").click()
            expect(state).to_have_text("paused")
            tab(page, "Registry")
            page.get_by_label("Pattern").fill("{optimizer.lr,layers.*.weight}")
            expect(page.locator(".entry")).to_have_count(3)
            page.get_by_role("button", name="layers.out.weight").click()
            assert sum(page.locator(".js-plotly-plot").evaluate("node => node.data[0].y")) == 3 * 16
            field = page.get_by_role("textbox", name="optimizer.lr")
            field.clear(), field.press_sequentially("fast"), field.press("Enter")
            expect(page.get_by_role("alert")).to_contain_text("'fast'")
            field.fill("0.002"), field.press("Enter")
            expect(page.locator("#toast")).to_contain_text("optimizer.lr is 0.002")
            assert_fits_a_phone(page)
            page.get_by_role("button", name="Save").click()
            expect(page.locator("#toast")).to_contain_text("Saved checkpoints/requested-")
            assert len(list(Path("run/checkpoints").glob("requested-*"))) == 1

            tab(page, "Hooks")
            expect(page.get_by_role("row", name="slow")).to_contain_text("1 epoch")
            tab(page, "Model")
            expect(page.locator(".tile", has_text="accuracy")).to_contain_text("baseline 0.3333")
            page.get_by_role("button", name="Continue").click()
            tab(page, "Curves")
            expect(card(page, "Events")).to_contain_text("optimizer.lr = 0.002")

            fit.send_signal(signal.SIGSTOP)
            expect(state).to_have_text("busy")
            tab(page, "Hooks")
            expect(page.get_by_text("Waiting for the run to answer")).to_be_visible()
            fit.send_signal(signal.SIGCONT)
            expect(state).to_have_text("running")
            server.kill()
            expect(state).to_have_text("offline")
        assert json.loads(command("get", "run", "optimizer.lr", "--json").stdout) == {"optimizer.lr": 0.002}
    with watching("run") as (address, _):
        page.goto(address)
        expect(state).to_have_text("dead")
        with running("fit", path, *ENDLESS) as fit:
            expect(card(page, "Events")).to_contain_text("went on from a checkpoint")
            page.get_by_role("button", name="Stop", exact=True).click()
            page.get_by_role("button", name="Stop training").click()
            expect(state).to_have_text("stopped")
            assert fit.wait(60) == 0


def test_the_report_overlays_runs_works_by_keyboard_and_keeps_text_as_text(page):
    bad = "<img src=x onerror=alert(1)></script><b>"
    path = config('[hooks.ideal]\ntype="maximise"\ntarget="all"\nevery="stop"\n[hooks.why]\ntype="importance"')
    table = Path("data/iris.csv")
    table.write_text(table.read_text().replace("setosa", bad).replace("petal_width", "<a href=x>$w$"))
    command("fit", path, "--set", "optimizer.lr=0.02"), command("fit", path, "--out", "<i>")
    report(page, "runs/001", "<i>")
    expect(card(page, "Config differences").get_by_role("row", name="optimizer.lr")).to_contain_text("0.020.01")
    logged = [row["scores.validation.loss"] for row in metrics("runs/001") if "scores.validation.loss" in row]
    assert drawn(page, "loss")["runs/001 · validation"]["y"] == pytest.approx(logged, rel=1e-5)
    expect(card(page, "Constant values")).to_contain_text("optimizer.current_lr")

    plot = card(page, "loss").locator(".js-plotly-plot")
    plot.press("+")
    assert plot.evaluate("node => node.layout.xaxis.range[0]") > 0
    page.get_by_label("Log scale").press("Space")
    assert plot.evaluate("node => node.layout.yaxis.type") == "log"
    page.get_by_label("Smoothing").press("End")
    assert drawn(page, "loss")["runs/001 · validation"]["y"] != pytest.approx(logged, rel=1e-2)
    plot.hover()
    expect(plot.locator(".hoverlayer")).to_contain_text("smoothed")
    assert_fits_a_phone(page)

    page.get_by_role("tab", name="Curves").press("ArrowRight")
    expect(card(page, "ROC")).to_contain_text(bad)
    expect(card(page, "Feature importance").locator("svg").first).to_contain_text("<a href=x>$w$")
    expect(card(page, "Maximised inputs: ideal")).to_contain_text(bad[:20])
    assert not page.locator("main img, main a, header i").count()
    assert_fits_a_phone(page)
    page.keyboard.press("ArrowRight")
    page.get_by_label("Pattern").fill("layers.*.bias")
    expect(page.locator(".entry")).to_have_count(2)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_trials_are_sorted_and_folds_and_families_are_drawn(page):
    path = config('[sweep]\ntrials = 4\n[sweep.space]\n"optimizer.lr" = { low = 1e-3, high = 1e-1, log = true }')
    short = ("sweep", path, "--set", "run.epochs=2")
    command(*short, "--out", "folded", "--set", "data.validation={folds=3}")
    report(page, "folded")
    best = json.loads(Path("folded/summary.json").read_text())["sweep.best.run"]
    rows = card(page, "Trials").locator("tbody tr")
    expect(rows.first).to_contain_text(Path(best).name)
    page.get_by_role("button", name="optimizer.lr").click()
    rates = [float(each) for each in rows.locator("td:nth-last-child(2)").all_inner_texts()]
    assert len(rates) == 4 and rates == sorted(rates)
    assert len(drawn(page, "Spread over folds")[None]["x"]) == 12
    assert_fits_a_phone(page)
    tab(page, "Model")
    expect(card(page, "Scores on validation")).to_contain_text("The mean of 3 folds")

    command(*short, "--out", "family", "--set", "sweep.method=population")
    report(page, "family")
    assert len(drawn(page, "Family tree")[None]["x"]) == 4 * 2
