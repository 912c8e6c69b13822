"""Rows of units, stray cells in workbooks, and very wide tables."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from support import command, refused
from table_models import IMPUTE, trained

from trainer.data.tables.files import records, workbooks
from trainer.data.tables.files.units_row import is_row_of_units
from trainer.data.tables.reader import TableReader

ROWS = [["1.5", "170", "red"], ["2", "165", "blue"], ["3.25", "", "red"]]


@pytest.mark.parametrize("first", [["kg", "cm", ""], ["(kg)", "[m/s]", "-"], ["°C", "", "colour"], ["%", "1/min", ""]])
def test_units_are_recognised(first):
    assert is_row_of_units(first, ROWS)


@pytest.mark.parametrize(
    "first",
    [
        ["NA", "?", "green"],
        ["unknown", "refused", "green"],
        ["kg", "170", ""],
        ["kg", "cm", "red"],
        ["$5", "", ""],
        ["<5%", "", ""],
    ],
)
def test_a_record_is_not_taken_for_units(first):
    assert not is_row_of_units(first, ROWS)


def test_a_row_of_units_is_not_trained_on_and_gets_no_prediction():
    frame = pd.DataFrame({"mass": np.arange(30) / 4, "height": np.arange(30) % 7, "y": np.arange(30) % 3})
    with_units = pd.concat([pd.DataFrame([{"mass": "kg", "height": "cm", "y": "-"}]), frame])
    clean = trained(frame, [IMPUTE], out="clean").predict(frame).values
    model = trained(with_units, [IMPUTE], data={"missing": ["kg", "cm"]})
    assert model.predict(frame).values.equal(clean)
    with_units.to_excel("t.xlsx", index=False)
    for table in ("t.csv", "t.xlsx"):
        command("predict", "run", table, "--out", "p.parquet")
        np.testing.assert_allclose(pd.read_parquet("p.parquet")["prediction"], [np.nan, *clean[:, 0]], rtol=1e-5)
    with refused("row 1 holds units"):
        model.predict(with_units)
    assert "taken as missing" not in command("init", "--from", "t.csv", "--target", "y", "job").stdout


def workbook(place, stray):
    with xlsxwriter.Workbook("t.xlsx") as book:
        sheet = book.add_worksheet("Data")
        for number, row in enumerate([["x", "y"], [1, 2], [3, 4]]):
            sheet.write_row(number, 0, row)
        sheet.write(place, stray)


@pytest.mark.parametrize("place", ["Z1048576", "XFD1048576"])
def test_a_far_blank_cell_is_passed_over_and_a_filled_one_is_named(place, monkeypatch):
    class Careful:
        """Fails the test instead of filling the memory."""

        from_filelike = workbooks.CalamineWorkbook.from_filelike

    monkeypatch.setattr(workbooks, "CalamineWorkbook", Careful)
    workbook(place, " ")
    assert TableReader(Path("t.xlsx"), "y").read("numbers").inputs.tolist() == [[1], [3]]
    workbook(place, "note")
    with refused("sheet Data", place, "delete"):
        TableReader(Path("t.xlsx"), "y").read("numbers")


def test_the_pieces_of_a_wide_table_do_not_grow_in_number_with_its_columns():
    def pieces(columns):
        Path("t.csv").write_text(
            "\n".join([",".join(f"x{n}" for n in range(columns)), *["1" + ",1" * (columns - 1)] * 300])
        )
        return len(list(TableReader(Path("t.csv")).open(()).chunks(())))

    assert pieces(3000) == pieces(300)


def test_predict_overwrites_only_predictions():
    trained(pd.DataFrame({"x": [1, 2, 3.5], "y": [2, 4, 7]}))
    Path("mine.csv").write_text("x,z,prediction\n1,2,3\n")
    assert "mine.csv exists" in command("predict", "run", "t.csv", "--out", "mine.csv", code=2).output
    for ids in (("--id", "x"), ()):
        command("predict", "run", "t.csv", "--out", "p.csv", *ids)
    assert (Path("mine.csv").read_text(), list(pd.read_csv("p.csv"))) == ("x,z,prediction\n1,2,3\n", ["prediction"])


def test_an_empty_unnamed_column_is_left_out_of_every_chunk(monkeypatch):
    monkeypatch.setattr(records, "rows_per_chunk", lambda columns: 2)
    Path("t.csv").write_text("a,b,\n1,2,\n3,4,\n5,6,\n")
    assert TableReader(Path("t.csv")).read(None).inputs.tolist() == [[1, 2], [3, 4], [5, 6]]
