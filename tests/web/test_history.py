import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer.web import history
from trainer.web.history import History

PATH = Path("metrics.jsonl")


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read():
    (found := History(PATH)).update()
    return found


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(history, "_PIECE_BYTES", 1 << 16), monkeypatch.setattr(history, "_OPEN_BYTES", 1 << 14)


def test_a_long_history_keeps_each_spike_and_zooms_to_every_step(small_pieces):
    values = np.random.default_rng(0).uniform(1, 2, 50_000).round(4)
    values[[7, 31_234]], values[40_001] = (50, 60), 0.01
    PATH.write_text(lines({"run.step": step, "train.loss": value} for step, value in enumerate(values)))
    curve = (found := read()).curves()["train.loss"]
    points = dict(zip(curve["steps"], curve["values"], strict=True))
    assert len(points) < 1500 and {7, 31_234, 40_001} <= set(points)
    assert found.row(31_000) == {"run.step": 31_000, "train.loss": values[31_000]} and found.row(50_000) == {}
    assert all(values[step] == value for step, value in points.items())
    assert np.mean(curve["means"]["values"]) == pytest.approx(values.mean(), rel=0.01)
    near = found.curves(20_000, 20_500)["train.loss"]
    assert set(range(20_000, 20_501)) <= set(near["steps"]) and found.lowest_step("train.loss") == 40_001


def test_gaps_and_peaks_of_a_long_history_keep_their_own_steps(small_pieces):
    def row(step):
        peak = {"train.max_loss": 1 + step % 97, "train.max_loss_step": step - 3}
        return {"run.step": step, "a": None if step % 5000 == 0 else 1} | peak

    PATH.write_text(lines(map(row, range(10, 200_000, 10))))
    curves = (found := read()).curves()
    assert curves["a"]["gaps"] == list(range(5000, 200_000, 5000)) and set(curves) == {"a", "train.max_loss"}
    peaks = curves["train.max_loss"]
    assert peaks["values"] == [1 + (step + 3) % 97 for step in peaks["steps"]] and "train.max_loss" not in found.row(50)


def test_it_follows_a_file_that_grows_and_is_cut_back_by_a_resume(small_pieces):
    PATH.write_text(lines({"run.step": step, "a": 1} for step in range(20_000)) + '{"run.step": 20000, "a": 9')
    found = read()
    assert found.lasts()["a"] == (19_999, 1)
    PATH.write_text(lines({"run.step": step, "a": 1 + (step > 5000), "b": 3} for step in range(25_000)))
    found.update()
    assert found.curves() == read().curves() and found.lasts()["a"] == (24_999, 2)


KEYS = st.sampled_from(["train.loss", "shared.é", 'shared.a":b', "shared.\\", "scores.v.x y"])
VALUES = (
    st.floats(-1e6, 1e6, width=32) | st.integers(-9, 9) | st.sampled_from([None, "a", '":', [1], {"train.loss": 1}])
)


@given(st.lists(st.dictionaries(KEYS, VALUES) | st.binary(max_size=8), max_size=20))
def test_it_reads_the_numbers_that_json_reads(rows):
    text, expected, gaps = b"", {}, {}
    for step, row in enumerate(rows):
        text += b"#" + row + b"\n" if isinstance(row, bytes) else lines([{"run.step": step} | row]).encode()
        for key, value in () if isinstance(row, bytes) else row.items():
            if value is None:
                expected.setdefault(key, []), gaps.setdefault(key, []).append(step)
            if isinstance(value, int | float):
                expected.setdefault(key, []).append((step, pytest.approx(value, rel=1e-5)))
    PATH.write_bytes(text)
    assert {key: each["gaps"] for key, each in read().curves().items() if each["gaps"]} == gaps
    assert {
        key: list(zip(each["steps"], each["values"], strict=True)) for key, each in read().curves().items()
    } == expected
