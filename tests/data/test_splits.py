import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, StratifiedKFold, TimeSeriesSplit
from support import assert_same, blobs, config, refused, small_run

from trainer import Trainer
from trainer.data.tables import cells, dates
from trainer.preprocessors import Impute, Standardise


def rows(y, **sets):
    x = torch.zeros(len(y), 6)
    registry = small_run(data={"train": (x, torch.as_tensor(y)), **sets}).registry
    return {path.split(".")[1]: each.tolist() for path, each in registry.select("data.*.rows").items()}


def folds(y, count, **by):
    return [rows(y, validation={"folds": count, "fold": fold + 1, **by}) for fold in range(count)]


def test_folds_spread_each_class_as_scikit_learns_do():
    y = np.random.default_rng(0).choice(3, 103, p=[0.7, 0.2, 0.1])
    ours, theirs = folds(y, 5), [held for _, held in StratifiedKFold(5).split(y, y)]
    assert sorted(row for fold in ours for row in fold["validation"]) == list(range(103))
    assert all(sorted(fold["train"] + fold["validation"]) == list(range(103)) for fold in ours)
    for label in range(3):
        assert sorted((y[f["validation"]] == label).sum() for f in ours) == sorted(
            (y[f] == label).sum() for f in theirs
        )
    assert sorted(len(fold["validation"]) for fold in ours) == sorted(map(len, theirs))


@given(st.integers(12, 90), st.integers(2, 6))
def test_folds_by_time_are_scikit_learns(size, count):
    times = np.random.default_rng(size).permutation(size)
    order = np.argsort(times)
    theirs = [(sorted(order[a]), sorted(order[b])) for a, b in TimeSeriesSplit(count).split(order)]
    assert [(f["train"], f["validation"]) for f in folds(np.zeros(size, int), count, time=times)] == theirs


def test_no_time_is_divided_and_the_test_set_is_the_latest():
    times = np.arange(100) // 7
    found = rows(np.zeros(100, int), validation={"folds": 3, "fold": 3, "time": times}, test={"split": 0.2})
    train, validation, test = (times[found[name]] for name in ("train", "validation", "test"))
    assert train.max() < validation.min() and validation.max() < test.min() and abs(len(test) - 20) < 4


@pytest.mark.parametrize("seed", range(4))
def test_groups_stay_whole_and_are_balanced_about_as_well_as_scikit_learns(seed):
    random = np.random.default_rng(seed)
    groups = np.repeat(np.arange(80), random.integers(1, 15, 80))
    y = (random.random(len(groups)) < random.beta(1, 3, 80)[groups]).astype(int)
    ours = folds(y, 5, group=groups)
    assert sorted(row for fold in ours for row in fold["validation"]) == list(range(len(y)))
    assert all(set(groups[fold["train"]]).isdisjoint(groups[fold["validation"]]) for fold in ours)

    def spread(held, of):
        return np.ptp([of(y[each]) for each in held])

    held = [fold["validation"] for fold in ours]
    assert spread(held, len) <= spread([b for _, b in GroupKFold(5).split(y, y, groups)], len) + 4
    assert spread(held, sum) <= spread([b for _, b in StratifiedGroupKFold(5).split(y, y, groups)], sum) + 2
    assert held != [fold["validation"] for fold in folds(y, 5, group=groups, seed=1)]


def test_one_sets_groups_hold_for_the_test_set_which_is_the_same_in_every_fold():
    groups = np.arange(200) // 4
    found = [rows(groups % 2, validation={"folds": 3, "fold": n, "group": groups}, test=0.2) for n in (1, 2, 3)]
    assert found[0]["test"] == found[1]["test"] == found[2]["test"] and len(found[0]["test"]) == 40
    assert set(groups[found[0]["test"]]).isdisjoint(groups[found[0]["train"] + found[0]["validation"]])


def test_held_out_rows_reach_neither_the_preprocessing_nor_the_weights():
    def trained(x):
        run = small_run(
            data={"train": (x, y), "validation": {"folds": 4, "fold": 2}}, preprocess=[Impute(), Standardise()]
        )
        run.fit(epochs=2)
        return run

    x, y = blobs(80)
    x[::5, 0] = torch.nan
    first = trained(x.clone())
    x[first.registry["data.validation.rows"]] += 1000
    assert_same(first, trained(x))


def test_a_table_is_split_by_its_columns_and_the_group_is_no_feature():
    path, frame = config(), pd.read_csv("data/iris.csv")
    days = pd.Timestamp("2021-01-01") + pd.to_timedelta(np.random.default_rng(0).permutation(150), "D")
    frame.assign(Day=days.strftime("%d/%m/%Y"), farm=np.arange(150) // 5).to_csv("data/iris.csv", index=False)
    by_time = Trainer.from_config(path, {"data.validation.time": "day", "data.train.ignore": ["day", "farm"]}).registry
    assert days[by_time["data.train.rows"].numpy()].max() < days[by_time["data.validation.rows"].numpy()].min()
    by_group = Trainer.from_config(path, {"data.validation.group": "farm", "data.train.ignore": "day"}).registry
    assert by_group["data.train.shape"] == (4,)
    assert set((by_group["data.train.rows"] // 5).tolist()).isdisjoint((by_group["data.validation.rows"] // 5).tolist())


@pytest.mark.parametrize(
    ("sets", "parts"),
    [
        ({"validation": {"folds": 5}}, ["cross_validate", "fold = 1"]),
        ({"validation": {"folds": 1, "fold": 1}}, ["folds = 1"]),
        ({"validation": {"folds": 5, "fold": 6}}, ["fold = 6"]),
        ({"validation": {"folds": 5, "split": 0.2}}, ["not both"]),
        ({"validation": {"folds": 30, "fold": 1}}, ["20 rows", "fewer folds"]),
        ({"validation": {"folds": 5, "fold": 1, "group": np.arange(20) % 3}}, ["3 different groups"]),
        ({"validation": {"folds": 5, "fold": 1, "time": np.arange(20) % 3}}, ["3 different times"]),
        ({"validation": {"split": 0.2, "group": [1, 2]}}, ["each of the 20 rows"]),
        ({"validation": {"split": 0.2, "time": [np.nan] * 20}}, ["row 0", "time is missing"]),
        ({"validation": {"split": 0.2, "group": "shop"}}, ["needs a table"]),
        ({"a": {"split": 0.2, "group": range(20)}, "b": {"split": 0.2, "time": range(20)}}, ["use one for both"]),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(sets, parts):
    with refused(*parts):
        rows(np.zeros(20, int), **sets)


def read_dates(texts, day_first=None):
    times, _ = dates.parse_times(cells.with_name(pl.Series(texts), "day"), lambda row: f"row {row}", day_first)
    return times.seconds.to_list()


SPELLINGS = [
    "%Y-%m-%d %H:%M:%S", "%Y/%m/%dT%H:%M:%SZ", "%d.%m.%Y %H:%M:%S", "%-d/%-m/%y %-I:%M:%S %p", "%d-%b-%Y %H:%M:%S",
    "%A, %B %-d, %Y %I:%M:%S%p", "%a, %d %b %Y %H:%M:%S +0000", "%d%b%Y %H:%M:%S",
]  # fmt: skip


@given(st.lists(st.tuples(st.integers(0, 3 * 10**9), st.sampled_from(SPELLINGS)), min_size=1, max_size=5))
def test_dates_are_read_as_python_wrote_them(moments):
    texts = [pd.Timestamp(second, unit="s").strftime(spelling) for second, spelling in moments]
    assert read_dates(texts, day_first=True) == [second for second, _ in moments]


def test_zones_months_and_times_of_day():
    assert read_dates(["1970-01-02 05:30+05:30", "1970-01-01T00:00-00:30", "Feb 1970", "1970-02", "1:30 pm", "NA"]) == [
        86400, 1800, 31 * 86400, 31 * 86400, 13.5 * 3600, None,
    ]  # fmt: skip
    assert read_dates(["01/02/1970", "01/13/1970"]) == [86400, 12 * 86400]


@pytest.mark.parametrize(
    ("texts", "part"),
    [
        (["01/02/2020", "03/04/2020"], "day_first"),
        (["13/02/2020", "02/13/2020"], "use one order"),
        (["2020-02-30"], "is not a date"),
        (["2020-02-03", "soon"], "row 1, column day: 'soon'"),
    ],
)
def test_a_date_that_could_be_misread_is_refused(texts, part):
    with refused(part):
        read_dates(texts)
