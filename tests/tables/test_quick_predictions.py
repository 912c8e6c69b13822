"""The quick ways of reading and predicting, each held against the ordinary one."""

import copy
import datetime
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import command, refused
from table_models import from_recipe, shop

from trainer import UsageError
from trainer.data.schema import Column, Schema
from trainer.data.tables.files import delimited
from trainer.data.tables.plain_records import PlainRecords
from trainer.data.tables.reader import FrameReader, TableReader
from trainer.models.model import Model

SCHEMA = Schema(
    [
        Column("number"),
        Column("share", unit="%"),
        Column("kind", ("007", "a", "", "Bee", "NA")),
        Column("when", parts=("years", "day", "weekday", "hour"), start=1e9, day_first=True),
        Column("note", slots=16),
    ],
    missing=("-999.0", "unknown"),
)
ODD = st.sampled_from(
    [
        None,
        float("nan"),
        "",
        " ",
        "NA",
        "n/a",
        "?",
        "unknown",
        -999,
        "-999",
        True,
        7,
        7.0,
        "7",
        "1,5",
        "1.500",
        2**60,
        float("inf"),
    ]
)
RECORDS = st.fixed_dictionaries(
    {
        "number": st.floats() | st.integers() | st.floats(-99, 99).map("{:.2f}".format) | ODD,
        "share": st.none(),
        "kind": st.sampled_from(["a", "A", "a.", " a", "bee", "Bee", "new", "007", "7"]) | ODD,
        "when": st.dates()
        | st.datetimes()
        | st.dates().map(str)
        | st.sampled_from(["2024-02-30", "2024-03-04T05:06", None]),
        "note": st.text(max_size=20) | ODD,
    },
    optional={"other": st.none(), "Number": st.just(1)},
)


@settings(max_examples=300)
@given(RECORDS)
def test_a_plain_record_is_read_as_a_table_is(record):
    if (rows := PlainRecords(SCHEMA, [(-np.inf, np.inf)] * len(SCHEMA.features)).read([record])) is not None:
        np.testing.assert_array_equal(rows, FrameReader(record).read(None, SCHEMA).inputs)


PLAIN_RECORDS = st.fixed_dictionaries(
    {
        "number": st.floats(-1e9, 1e9) | st.sampled_from([None, "", 3, 1.234, 1e-7, "2.5", "1200", np.float64(0.1)]),
        "share": st.none(),
        "kind": st.sampled_from(["a", "Bee", "007", "new", "New", "NA", "", None]),
        "when": st.sampled_from(
            [None, "2024-03-04", "2024-03-04 05:06", datetime.date(1999, 1, 2), datetime.datetime(2030, 1, 2, 3)]
        ),
        "note": st.sampled_from([None, "", "12", "Good tea.", " \x1f", "\x1cna", "..."]),
        "flag": st.sampled_from(["true", "false", "false", None, "1", "0.0"]),
    }
)


@given(st.lists(PLAIN_RECORDS, min_size=1, max_size=3))
def test_plain_records_of_mixed_types_are_read_as_a_table_is(records):
    schema = Schema([*SCHEMA.columns, Column("flag", ("false", "true"))])
    if (rows := PlainRecords(schema, [(-np.inf, np.inf)] * len(schema.features)).read(records)) is not None:
        wanted = FrameReader(records).read(None, schema).inputs
        wanted[:, 2] = wanted[:, 2].clip(max=len(schema.columns[2].categories))  # All unseen values are alike.
        np.testing.assert_array_equal(rows, wanted)


def test_ordinary_values_are_plain():
    record = {"number": 3, "share": None, "kind": "new", "when": datetime.date(2024, 5, 6), "note": "Fine.", "id": 5}
    assert PlainRecords(SCHEMA, [(-9, 9)] * len(SCHEMA.features)).read([record])[0, 0] == 3
    assert PlainRecords(SCHEMA, [(-2, 2)] * len(SCHEMA.features)).read([record]) is None


CELLS = st.sampled_from(
    [
        "1",
        "2.5",
        "",
        " ",
        " 3",
        "4 ",
        "x",
        '"x,y"',
        '"5"',
        '" z"',
        '"a""b"',
        '"two\nlines"',
        '6"',
        "NA",
        "nan",
        "1e3",
        "0x1",
        "é",
        '"1,5"',
        "+7",
        "1_0",
    ]
)
LINES = st.lists(CELLS, min_size=3, max_size=3) | st.just(["1", "2", "x"]) | st.lists(CELLS, max_size=4)


@settings(max_examples=300)
@given(
    st.lists(LINES, min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(0, 2),
    st.sampled_from([0.001, 4]),
)
def test_polars_finds_the_cells_that_csv_finds(lines, end, last_ends, block):
    rows = [["a", "b", "c"], ["1", "2", "x"], ["3", "4", "x"], *lines]
    Path("t.csv").write_bytes((end.join(map(",".join, rows)) + end * last_ends).encode())
    schema = Schema([Column("a"), Column("b")])

    def outcome():
        try:
            found = TableReader(Path("t.csv"), delimiter=",").read(None, schema, ["c"])
        except UsageError:
            return None
        return repr(found.inputs.tolist()), found.carried[0].to_list()

    with mock.patch.object(delimited, "_CHUNKS_IN_A_BLOCK", block / 100):
        quick = outcome()
    with mock.patch.object(delimited, "tidy_frame", return_value=None):
        assert quick == outcome() or (block < 1 and None in (quick, outcome()))  # A chunk decides on its decimal mark.


def test_records_and_long_files_are_predicted_natively_and_as_torch_does():
    frame, is_pleased = shop(300)
    frame["weight"] = frame.weight.str.removesuffix(" kg").astype(int)
    model = from_recipe(frame.assign(y=is_pleased + frame.weight / 50), "--shuffled", settings=["run.epochs=2"])
    frame.loc[5, "town"] = "elsewhere"
    wanted = model.predict(frame).values
    records = frame.to_dict("records")
    pd.concat([frame] * 30).to_csv("long.csv", index=False)

    with mock.patch.object(Model, "_predict_batch", side_effect=AssertionError), ThreadPoolExecutor(3) as threads:
        first = model.predict(records[0]).values
        torch.testing.assert_close(torch.cat([each.values for each in threads.map(model.predict, records)]), wanted)
        assert torch.equal(first, model.predict(records[:3]).values[:1])
        command("predict", "job/run", "long.csv", "--out", "p.csv")
    assert not model._table_calls._calls._calls.limit.obstacle
    np.testing.assert_allclose(pl.read_csv("p.csv"), wanted.repeat(30, 1), atol=1e-5)

    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other.predict(records[0]).values, first)
    with torch.no_grad():
        model.members[0].network.out.bias += 1
    model.members[1].network.first.activation = "relu"
    model.network.train()
    torch.testing.assert_close(model.predict(records[0]).values, model.predict(frame).values[:1])
    cut = records[0] | {"review": "awful \ud83d"}
    torch.testing.assert_close(model.predict([cut] * 10).values[:1], model.predict(cut).values)
    with refused("is not a date"):
        model.predict(records[0] | {"day": "2024-02-31"})
