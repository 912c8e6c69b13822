"""Which spellings are one category, which eight digits are a date, and which values a model file lists."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import command, refused
from table_models import config_for, trained

from trainer import Model, Trainer, load_model
from trainer.data.tables import cells, dates
from trainer.data.tables.reader import FrameReader
from trainer.models.ensemble import Ensemble

DAYS = pd.date_range("2023-11-20", periods=90)


@pytest.mark.parametrize(
    ("rows", "wanted"),
    [
        ({"AA": 200, "Aa": 300, "aa": 40}, ["AA", "Aa", "aa"]),
        ({"AA": 970, "Aa": 30}, ["AA", "Aa"]),
        ({"mW": 4, "MW": 4}, ["MW", "mW"]),
        ({"Paris": 500, "paris": 6, "PARIS": 1}, ["Paris"]),
        ({"Paris": 3, "paris": 1}, ["Paris"]),
        ({"Yes": 50, "yes": 40, "NO": 30, "no": 20}, ["NO", "Yes"]),
        ({">50K": 60, ">50K.": 40}, [">50K"]),
        ({"A b": 60, "A  b.": 40, "a b": 50}, ["A b", "a b"]),
    ],
)
def test_common_spellings_stay_apart_and_stray_ones_join_the_clean_one(rows, wanted):
    values = [value for value, count in rows.items() for _ in range(count)]
    schema = FrameReader({"x": values, "y": values}, target="y").read("classes").schema
    assert list(schema.columns[0].categories) == schema.labels == wanted


def test_a_later_spelling_that_could_be_either_of_two_is_neither():
    known = FrameReader({"x": ["AA", "Aa", "Bb"] * 9, "y": [0] * 27}, target="y").read("numbers").schema
    later = FrameReader({"x": ["Aa", "AA.", "bb", "aA"]}).read(None, known)
    assert [later.schema.columns[0].categories[int(code)] for code in later.inputs[:, 0]] == ["Aa", "AA", "Bb", "aA"]


@pytest.mark.parametrize("written", ["%Y%m%d", "%Y%m%d%H%M%S", "%Y%m%dT%H%M%SZ", "%Y%m%d %H:%M"])
def test_dates_of_only_digits_are_read_as_the_same_dates(written):
    times = DAYS + pd.to_timedelta(np.arange(90) % 5 * ("H" in written), "h")
    wanted = FrameReader({"x": times}).read(None)
    text = pd.Series(times.strftime(written))
    for form in (text, *([text.astype(int), text.astype(float)] if text[0].isdigit() else [])):
        np.testing.assert_array_equal(FrameReader({"x": form}).read(None).inputs, wanted.inputs)
        later = FrameReader({"x": form[:1]}, time_zone="UTC" if "Z" in written else None).read(None, wanted.schema)
        np.testing.assert_array_equal(later.inputs, wanted.inputs[:1])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", np.random.default_rng(0).integers(19_000_000, 21_000_000, 500)),
        ("sold_date", range(20_240_101, 20_240_400)),
        ("x", range(20_240_101, 20_240_129)),
        ("x", [20_010_101, 20_010_102, 20_020_201]),
        ("order_id", DAYS.strftime("%Y%m%d").astype(int)),
        ("date", [20_000_000, 20_500_000]),
    ],
)
def test_other_numbers_of_eight_digits_are_no_dates(name, values):
    column = cells.with_name(pl.Series(list(values)), name)
    assert not dates.are_dates(column) and not dates.are_dates(column.cast(pl.String))


def test_a_cell_that_is_no_day_among_such_dates_is_named_and_init_takes_it_for_a_gap():
    frame = pd.DataFrame({"day": DAYS.strftime("%Y%m%d").astype(int), "y": np.arange(90) * 7 % 11 / 2})
    frame.loc[4, "day"], frame.loc[9, "day"] = 20240231, 0
    with refused("line 6, column day", "20240231", "is not a date"):
        trained(frame)
    frame.to_parquet("t.parquet")
    for name in ("t.csv", "t.parquet"):
        command("init", "--from", name, "--target", "y", f"job-{name}")
        run = Trainer.from_config(f"job-{name}/config.toml", {"data.validation": {"split": 0.1}})
        schema = run.registry["preprocess.self"].schema
        assert "weekday" in schema.columns[0].parts and schema.missing == ("20240231",)


def test_many_numbers_among_a_few_words_are_a_question():
    table = {"x": ["unknown"] * 40 + [str(n / 2) for n in range(30)]}
    with refused("column x", "'unknown'", "missing", "categories"):
        FrameReader(table).read(None)
    assert FrameReader(table, missing="unknown").read(None).inputs[-1, 0] == 14.5


def doctors():
    names = ["Dr Once", "Dr Twice", "Dr Twice", *(f"Dr {n % 4}" for n in range(57))]
    return pd.DataFrame({"doctor": names, "y": np.arange(60) % 4 / 2})


def files_with(text):
    return [path for path in Path().rglob("*.safetensors") if text.encode() in path.read_bytes()]


def test_a_model_file_lists_no_value_that_the_model_does_not_use():
    steps = [{"type": "impute"}, {"type": "codes", "min_count": 3, "max_one_hot": 8}]
    run = Trainer.from_config(config_for(doctors(), steps), out="run")
    run.fit()
    assert files_with("Dr 3") and not files_with("Dr Once") and not files_with("Dr Twice")
    assert load_model("run").predict("t.csv").values.equal(Model.of(run.registry).predict("t.csv").values)
    assert Trainer.from_config("c.toml", out="run").fit(epochs=2, resume=True)["run.epoch"] == 2


def test_a_rare_value_is_listed_if_it_would_otherwise_be_taken_for_another():
    frame = pd.DataFrame({"code": ["01", "ab", *["1", "AB"] * 9], "y": np.arange(20) / 3})
    run = Trainer.from_config(
        config_for(frame, [{"type": "codes", "max_one_hot": 8}], data={"categories": "code"}), out="run"
    )
    run.fit()
    assert load_model("run").predict("t.csv").values.equal(Model.of(run.registry).predict("t.csv").values)


def test_folds_that_left_out_other_values_predict_as_each_does_alone():
    config_for(doctors(), [{"type": "codes", "min_count": 2, "max_one_hot": 8}])
    command("fit", "c.toml", "--out", "run", "--set", "data.validation={folds=3, copies='separate'}")
    alone = [load_model(f"run/fold-{n}") for n in (1, 2, 3)]
    assert len({each.preprocess.schema.columns[0].categories for each in alone}) > 1 and not files_with("Dr Once")
    wanted = sum(each.predict("t.csv").values for each in alone) / 3
    together = Ensemble(alone)
    assert len(together._readers()) == 1
    np.testing.assert_allclose(together.predict("t.csv").values, wanted, atol=1e-6)
