"""A workbook gives what its user sees in it, or an error that names the cell."""

import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from support import command, refused
from xlsxwriter.utility import xl_rowcol_to_cell

from trainer.data.tables.cells import UNCOMPUTED
from trainer.data.tables.reader import TableReader


def workbook(rows, merges=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merges:
        book.active.merge_cells(cells)
    book.save("t.xlsx")
    return Path("t.xlsx")


def values(path, **options):
    source = TableReader(path, target="y", **options).read("numbers")
    columns = [
        [column.categories[int(each)] for each in cells] if column.categories else cells.tolist()
        for column, cells in zip(source.schema.columns, source.inputs.T, strict=True)
    ]
    return dict(zip((column.name for column in source.schema.columns), columns, strict=True))


def test_merged_cells_have_their_value_and_a_merged_title_stays_a_title():
    rows = [["Sales by y"], ["region", "a", "b", "y"], ["north", 1, 2, 0], [None, 3, None, 1], ["south", 5, 6, 2]]
    found = values(workbook(rows, ["A1:D1", "A3:A4", "B4:C4"]))
    assert found == {"region": ["north", "north", "south"], "a": [1, 3, 5], "b": [2, 3, 6]}


def test_an_error_cell_is_read_as_in_the_sheets_csv():
    rows = [["a", "y"], [1, 0], ["#DIV/0!", 1], [3, 2], ["#N/A", 3]]
    with refused("row 3, column a: '#DIV/0!' is not a number"):
        values(workbook(rows))
    np.testing.assert_array_equal(values(workbook(rows), missing="#DIV/0!")["a"], [1, np.nan, 3, np.nan])


def test_an_error_cell_does_not_become_a_label():
    rows = [["a", "y"], [1, "cat"], [2, "#REF!"], [3, "dog"]]
    with refused("row 3, column y: '#REF!' may be a label or a gap", 'missing_target = "drop"'):
        TableReader(workbook(rows), target="y").read("classes")


def with_formulas(results=(0, 0, 0)):
    with xlsxwriter.Workbook("t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["a", "y", "twice"])
        for row, result in enumerate(results, 1):
            sheet.write_row(row, 0, [row - 1, row])
            sheet.write_formula(row, 2, f"=2*A{row + 1}", value=result)
    return Path("t.xlsx")


@pytest.mark.parametrize(
    "make",
    [with_formulas, lambda: workbook([["a", "y", "twice"], *([n, n, f"=2*A{n + 2}"] for n in range(3))])],
    ids=["stored as 0", "not stored"],
)
def test_a_formula_that_was_never_computed_is_refused_if_its_column_is_used(make):
    with refused("column twice: the formula in C2 was never computed"):
        values(make())
    assert values(make(), ignore="twice") == {"a": [0, 1, 2]}
    init = ("init", "--from", make(), "--target", "y", "--task", "regression", "job")
    assert "never computed" in command(*init, code=2).output
    command(*init, "--ignore", "twice")


def test_a_formulas_stored_result_is_used():
    assert values(with_formulas([0, 2, 4]))["twice"] == [0, 2, 4]


def open_document(*rows):
    names = {each: f"urn:oasis:names:tc:opendocument:xmlns:{each}:1.0" for each in ("office", "table", "text")}
    names["calcext"] = "urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"
    spaces = " ".join(f'xmlns:{short}="{name}"' for short, name in names.items())
    table = "".join(f"<table:table-row>{''.join(row)}</table:table-row>" for row in rows)
    with zipfile.ZipFile("t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {spaces}><office:body><office:spreadsheet><table:table table:name="s">{table}'
            "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return Path("t.ods")


def cell(value, more=""):
    kind = '"string"' if isinstance(value, str) else f'"float" office:value="{value}"'
    return f"<table:table-cell office:value-type={kind} {more}><text:p>{value}</text:p></table:table-cell>"


def test_the_same_holds_for_open_document_files():
    top = [[cell("a"), cell("y")], [cell(7, 'table:number-rows-spanned="2"'), cell(0)]]
    top.append(["<table:covered-table-cell/>", cell(1)])
    assert values(open_document(*top)) == {"a": [7, 7]}
    error = cell("#REF!", 'office:string-value="" calcext:value-type="error"')
    with refused("row 4, column a: '#REF!' is not a number"):
        values(open_document(*top, [error, cell(2)]))
    with refused("the formula in A4 was never computed"):
        values(open_document(*top, ['<table:table-cell table:formula="of:=1+1"/>', cell(2)]))


def test_a_run_from_an_earlier_release_keeps_its_gaps():
    path = workbook([["a", "y"], [1, 0], [None, 1], ["#REF!", 2]], ["A2:A3"])
    np.testing.assert_array_equal(
        TableReader(path, target="y").read("numbers", first_format=2).inputs.T, [[1, np.nan, np.nan]]
    )


def test_a_cell_of_several_lines_does_not_shift_the_numbers_of_rows():
    path = workbook([["Sales\nby region"], ["x", "note", "y"], [1, "one\ntwo", 0], [2, "b", 1], ["oops", "c", 2]])
    with refused("t.xlsx, row 5, column x"):
        values(path, ignore="note")
    assert values(path, skip=1, ignore=["note"], categories="x") == {"x": ["1", "2", "oops"]}


RESULTS = st.sampled_from([7, -2.5, "north", "a<b", "#DIV/0!", "#N/A", ""])


@settings(max_examples=settings().max_examples // 2)
@given(
    st.lists(st.tuples(RESULTS, st.booleans(), st.sampled_from([0, 1])), min_size=1, max_size=5),
    st.sampled_from([0, 3]),
    st.sampled_from([0, 25, 51]),
)
def test_any_formula_gives_its_result_or_names_its_cell(cells, top, left):
    wanted = [[], []]
    with xlsxwriter.Workbook("t.xlsx", {"in_memory": True}) as book:
        (sheet := book.add_worksheet()).write_row(top, left, ["a", "b"])
        for row, (result, is_formula, side) in enumerate(cells, top + 1):
            sheet.write(row, left + 1 - side, 1)
            wanted[1 - side].append("1")
            if is_formula or result == "":
                sheet.write_formula(row, left + side, "=Z99", None, result)
            else:
                sheet.write(row, left + side, result)
            wanted[side].append(str(result) or UNCOMPUTED + xl_rowcol_to_cell(row, left + side))
    assert [each.to_list() for each in TableReader(Path("t.xlsx")).open(["a"]).read((), ())[left:]] == wanted
