"""Whatever a file or a setting holds, it is read or refused with a `UsageError`."""

import datetime
import io
import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import command, refused

from trainer import Trainer, UsageError
from trainer.config.from_table import config_for_table
from trainer.config.spec import one_fold, parse_override, read_spec
from trainer.data.tables import dates
from trainer.data.tables.reader import TableReader

PIECES = ["2024", "24", "01", "31", "13", "9", "\uff12", "-", "/", ".", ":", " ", "T", "+", "pm", "Jan", "z", "00"]
CELLS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.lists(st.sampled_from(PIECES), max_size=7).map("".join),
    st.text(max_size=3), st.lists(st.integers(0, 2), max_size=2), st.just({"a": 1}),
)  # fmt: skip
ROWS = 24


def assert_refused_or_trainable(path):
    """`trainer init --from` may refuse a table, but a config that it does write must make a run."""
    try:
        text, _ = config_for_table(Path(path), Path(), ["y"], [], None, None, False, [], [], {})
    except UsageError:
        return
    Trainer.from_config(one_fold(read_spec(tomllib.loads(text))))


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=11).map("".join), min_size=1, max_size=3), st.booleans())
def test_any_text_is_a_date_or_is_refused(texts, day_first):
    column = pl.Series("a", texts)
    try:
        values = dates.parse_times(column, str, day_first)[0].seconds
    except UsageError:
        return
    assert values.is_not_null().to_list() == dates.matches_date_format(column).fill_null(False).to_list()


@pytest.mark.parametrize("text", ["09:00-11:30", "24:59", "13:00 am", "2024-01-31 10:00+99:99", "\uff12024-01-31"])
def test_what_only_looks_like_a_time_is_refused(text):
    with refused("is not a date"):
        dates.parse_times(pl.Series("a", [text]), str, None)


@given(st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2200, 1, 1)), st.integers(-48, 56))
def test_a_zone_is_taken_as_python_takes_it(moment, quarters):
    moment = moment.replace(tzinfo=datetime.timezone(datetime.timedelta(minutes=15 * quarters)))
    assert dates.parse_times(pl.Series("a", [moment.isoformat()]), str, None)[0].seconds[0] == pytest.approx(
        moment.timestamp(), abs=1e-3
    )


@given(st.lists(CELLS, min_size=1, max_size=4), st.sampled_from(["records", "lines", "columns", "ragged"]))
def test_any_json_cells(cells, layout):
    columns = {"a": (cells * ROWS)[:ROWS], "b": [n * 7 % 5 for n in range(ROWS)], "y": ["no", "yes"] * (ROWS // 2)}
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    content = {"records": [records], "lines": records, "columns": [columns], "ragged": [columns | {"a": cells}]}[layout]
    Path("t.json").write_text("\n".join(map(json.dumps, content)))
    assert_refused_or_trainable("t.json")


@pytest.mark.parametrize("cell", ["inf", "1e39"])
def test_an_infinite_target_is_refused_before_a_config_is_written(cell):
    targets = [cell if n == 2 else n / 7 for n in range(ROWS)]
    Path("t.csv").write_text("a,y\n" + "".join(f"{n % 5},{y}\n" for n, y in enumerate(targets)))
    with refused("line 4, column y", "infinite"):
        config_for_table(Path("t.csv"), Path(), ["y"], [], None, None, False, [], [], {})


def _sound(suffix):
    file, frame = io.BytesIO(), pl.DataFrame({"a": np.arange(ROWS) % 5 / 2, "y": np.arange(ROWS) % 2})
    if suffix == "npz":
        np.savez(file, **frame.to_dict())
    elif suffix == "xlsx":
        with xlsxwriter.Workbook(file) as book:
            frame.write_excel(book)
    elif suffix == "png":
        Image.new("RGB", (5, 4), "red").save(file, "png")
    else:
        frame.write_parquet(file)
    return file.getvalue()


def damaged(suffix, place, patch):
    content = _sound(suffix)
    start = int(place * len(content))
    return content[:start] + patch + (content[start + len(patch) :] if patch else b"")


@given(st.sampled_from(["npz", "xlsx", "parquet"]), st.floats(0, 1), st.binary(max_size=3))
def test_damaged_tables(suffix, place, patch):
    Path(f"t.{suffix}").write_bytes(damaged(suffix, place, patch))
    assert_refused_or_trainable(f"t.{suffix}")


def test_any_damaged_byte_of_an_npz_file_is_read_or_refused():
    sound = _sound("npz")
    for position in range(len(sound)):
        for byte in (b"\x01", b"\xff"):
            Path("t.npz").write_bytes(sound[:position] + byte + sound[position + 1 :])
            try:
                TableReader(Path("t.npz")).open(())
            except UsageError as error:
                assert "t.npz" in str(error)


def test_arrays_that_are_no_table_are_named():
    np.savez("ragged.npz", a=np.arange(9.0), y=np.arange(30) % 2), np.save("one.npy", np.arange(3))
    shutil.copy("one.npy", "one.npz")
    for name, message in (("ragged.npz", "different lengths"), ("one.npz", "cannot read one.npz")):
        assert message in command("init", "--from", name, "--target", "y", "job", code=2).stderr


@given(st.floats(0, 1), st.binary(max_size=3))
def test_a_damaged_picture_is_read_or_named(place, patch):
    for name, content in (("a", _sound("png")), ("b", damaged("png", place, patch))):
        Path("p", name).mkdir(parents=True, exist_ok=True), Path("p", name, "x.png").write_bytes(content)
    layers = [{"type": "flatten"}, {"type": "dense", "size": 2}]
    parts = {"layers": layers, "loss": {"type": "cross_entropy"}, "optimizer": {"type": "sgd"}}
    try:
        Trainer.from_config({"data": {"train": {"images": "p", "size": 4}}, **parts})
    except UsageError as error:
        assert "x.png" in str(error)


@given(st.text("a1.e-=\"'[]{},#\n \\", max_size=12))
def test_a_typed_value_is_one_toml_value_or_its_text(text):
    key, value = parse_override(f"k={text}")
    if value != text.strip():
        assert tomllib.loads(f"k = {'0' * text.strip().startswith('.')}{text.strip()}") == {key: value}
