"""A model gets the same features for the same moment, however a table writes its zone."""

import datetime as dt
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import command, refused, small_run

from trainer import UsageError, load_model
from trainer.data.tables.reader import FrameReader, TableReader
from trainer.data.tables.time_zones import Times, checked_zone, on_training_clock

ZONE = "America/Los_Angeles"
# Across the change to summer time, without the hour that it leaves out.
LOCAL = pd.Series([t for t in pd.date_range("2024-03-01", periods=480, freq="h") if t.hour != 2])
ZONED = LOCAL.dt.tz_localize(ZONE)


def read(times, known=None, **options):
    return FrameReader(pd.DataFrame({"when": times}), **options).read(None, known and known.schema)


def assert_alike(one, two):
    np.testing.assert_array_equal(one.inputs, two.inputs)


@pytest.mark.parametrize(
    "later",
    [LOCAL, LOCAL.astype(str), ZONED.astype(str), ZONED.dt.tz_convert("Asia/Tokyo"), ZONED.dt.tz_convert("UTC")],
    ids=["local", "local text", "text with offsets", "another zone", "UTC"],
)
def test_times_without_a_zone_are_in_that_of_the_training_times(later):
    assert_alike(read(later, trained := read(ZONED)), trained)


def test_one_offset_in_training_is_a_zone_and_several_are_a_question():
    assert_alike(read(LOCAL, trained := read(LOCAL.astype(str) + "+05:30")), trained)
    trained = read(ZONED.astype(str))
    with refused("row 1, column when", "several offsets", "time_zone"):
        read(LOCAL, trained)
    assert_alike(read(LOCAL, trained, time_zone=ZONE), trained)


def test_a_zone_that_training_did_not_have_is_a_question():
    trained = read(LOCAL)
    for later in (ZONED, ZONED.dt.tz_convert("UTC"), LOCAL.astype(str) + "Z"):
        with refused("the training times had none", "time_zone"):
            read(later, trained)
    assert_alike(read(ZONED.dt.tz_convert("UTC"), trained, time_zone=ZONE), trained)
    assert_alike(read(LOCAL.astype(str) + "Z", trained, time_zone="UTC"), trained)


def test_a_zone_given_for_training_is_kept_with_the_model():
    assert_alike(read(ZONED, trained := read(LOCAL, time_zone=ZONE)), trained)
    assert_alike(read(LOCAL, trained), trained)
    with refused("'Mars/Olympus' is not a zone"):
        read(LOCAL, time_zone="Mars/Olympus")


@given(
    st.datetimes(dt.datetime(1971, 1, 1), dt.datetime(2036, 1, 1)).map(lambda each: each.replace(microsecond=0)),
    st.sampled_from([ZONE, "Europe/Berlin", "Australia/Lord_Howe", "Asia/Kolkata"]),
)
def test_a_local_time_becomes_the_moment_that_python_gives(local, zone):
    seconds = pl.Series([local.replace(tzinfo=dt.UTC).timestamp()])
    found = on_training_clock(Times(seconds, pl.Series([False]), ""), zone, None, str)[0]
    assert found in [local.replace(tzinfo=ZoneInfo(zone), fold=fold).timestamp() for fold in (0, 1)]


@given(
    st.builds("{}{:02}{}".format, st.sampled_from("+-"), st.integers(0, 25), st.sampled_from(["", ":30", "45", ":60"]))
    | st.sampled_from([ZONE, "UTC", "Etc/GMT+5", "Europe/Dublin", "Europe", "Europe/", "GMT+1", "Z"]),
    st.integers(10**8, 17 * 10**8),
)
def test_any_zone_is_refused_or_shows_the_time_that_python_does(zone, seconds):
    try:
        checked_zone(zone)
    except UsageError:
        return
    info = dt.datetime.fromisoformat(f"2000-01-01T00:00{zone}").tzinfo if zone[0] in "+-" else ZoneInfo(zone)
    found = on_training_clock(Times(pl.Series([float(seconds)]), pl.Series([True]), "UTC"), "", zone, str)[0]
    assert found == dt.datetime.fromtimestamp(seconds, info).replace(tzinfo=dt.UTC).timestamp()


def test_the_commands_take_a_zone():
    table = pd.DataFrame({"when": ZONED.astype(str), "busy": np.where(LOCAL.dt.hour.between(9, 16), "yes", "no")})
    table.to_csv("t.csv", index=False), table.assign(when=LOCAL).to_csv("local.csv", index=False)
    command("init", "--from", "t.csv", "--target", "busy", "--shuffled", ".")
    command("fit", "config.toml", "--out", "run", "--set", "run.steps=2", "--set", "data.validation.folds=2")
    assert "--time-zone" in command("predict", "run", "local.csv", "--out", "p.csv", code=2).stderr
    command("predict", "run", "local.csv", "--out", "p.csv", "--time-zone", ZONE)
    command("predict", "run", "t.csv", "--out", "q.csv")
    assert Path("p.csv").read_text() == Path("q.csv").read_text()
    model = load_model("run")
    assert model.predict(table.assign(when=LOCAL), time_zone=ZONE).values.equal(model.predict(table).values)


@pytest.mark.parametrize("frequency", ["M", "Q", "Q-MAR", "Y", "Y-JUN", "W", "W-TUE", "D", "h", "min"])
def test_a_period_from_pandas_is_the_same_in_a_frame_in_parquet_and_in_csv(frequency):
    frame = pd.DataFrame({"when": [*pd.period_range("2020-02-05", periods=40, freq=frequency).repeat(2), pd.NaT]})
    frame.assign(x=1).to_parquet("t.parquet")
    frame.assign(x=1).to_csv("t.csv", index=False)
    trained = FrameReader(frame.assign(x=1)).read(None)
    for path in ("t.parquet", "t.csv"):
        assert_alike(TableReader(Path(path)).read(None), trained)
        assert_alike(TableReader(Path(path)).read(None, trained.schema), trained)
    if frequency in ("M", "D", "h", "min"):
        assert_alike(read(frame["when"]), read(frame["when"].dt.start_time))


@pytest.mark.parametrize("frequency", ["M", "Q", "Y", "W"])
def test_periods_order_a_split_by_time(frequency):
    ages = np.random.default_rng(0).permutation(40)
    periods = pd.period_range("1999-11-05", periods=40, freq=frequency)[ages]
    data = {"train": (np.float32(ages)[:, None].repeat(6, 1), ages % 3), "validation": {"split": 0.25, "time": periods}}
    held_out = small_run(data=data).registry["data.validation.self"].inputs[:, 0]
    assert sorted(held_out.tolist()) == list(range(30, 40))


@pytest.mark.parametrize("offset", ["+05:30", "-03:30", "+02:00"])
def test_a_fixed_offset_from_pandas_is_read(offset):
    pd.DataFrame({"when": pd.to_datetime(texts := LOCAL.astype(str) + offset)}).to_parquet("t.parquet")
    assert_alike(trained := TableReader(Path("t.parquet")).read(None), read(texts))
    assert_alike(read(LOCAL, trained), trained)


def test_another_of_pandas_types_is_named_and_can_be_ignored():
    pd.DataFrame({"span": pd.interval_range(0, 6), "x": range(6)}).to_parquet("t.parquet")
    with refused("column span holds"):
        TableReader(Path("t.parquet")).read(None)
    assert TableReader(Path("t.parquet"), ignore="span").read(None).inputs.shape == (6, 1)
