"""What Python's csv module writes is read back, and stray quotes are not taken for it."""

import csv
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import refused

from trainer.data.tables.reader import TableReader

TEXT = st.lists(st.sampled_from(["a", "b c", "7", ",", ";", "\t", "|", '"', "\n", "\r\n", " ", "é"]), max_size=9).map(
    "".join
)


def cells_of(columns):
    return [[(cell or "").replace("\r\n", "\n").strip() for cell in column] for column in columns]


@given(
    st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.sampled_from(["\n", "\r\n"]),
    st.permutations(range(3)),
)
@example([("Late, wet, and broken.\nPlease refund.", "")], ",", csv.QUOTE_MINIMAL, "\n", [0, 1, 2])
def test_what_the_csv_module_writes_is_read_back(texts, delimiter, quoting, line_end, order):
    rows = [[(f"r{n}", *pair)[i] for i in order] for n, pair in enumerate(texts)]
    with open("t.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=line_end)
        writer.writerows([["x", "y", "z"], *rows])
    wanted = cells_of(zip(*rows, strict=True))
    assert cells_of(TableReader(Path("t.csv")).open(["y"]).read(range(3), ())) == wanted
    (piece,) = TableReader(Path("t.csv")).open(["y"]).chunks(())
    assert cells_of(piece) == wanted


@pytest.mark.parametrize("note", ["a,b,c\nd,e,f\ng,h,i", "word, " * 50_000 + "\nend"], ids=["table", "long"])
def test_a_cell_may_hold_a_table_or_a_long_text(note):
    Path("t.csv").write_text(f'x,note,y\n1,"{note}",2\n3,,4\n')
    source = TableReader(Path("t.csv"), "y", ignore="note").read("numbers")
    assert (source.inputs.tolist(), source.targets.tolist()) == ([[1], [3]], [[2], [4]])


@pytest.mark.parametrize("rows", ['1,"a,2\n3,b,4\n', '1,"a,2\n3,"b",4\n', '1,2,"a\n3,4,b\n'])
def test_a_quote_that_is_never_closed_is_refused(rows):
    Path("t.csv").write_text(f"x,note,y\n5,6,7\n{rows}")
    with refused("line 3", "not closed"):
        TableReader(Path("t.csv"), "y", ignore="note").read("classes")


def test_two_stray_quotes_that_pair_up_are_a_question():
    Path("t.csv").write_text('x,note,y\n1,same,2\n3,",4\n5,",6\n')
    with refused("line 3", "until line 4", "multiline"):
        TableReader(Path("t.csv"), "y", ignore="note").read("numbers")
    assert TableReader(Path("t.csv"), "y", ignore="note", multiline=True).read("numbers").targets.tolist() == [[2], [6]]
