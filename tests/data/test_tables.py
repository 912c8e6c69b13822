import gzip
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import refused

from trainer import UsageError
from trainer.data.input_spec import InputSpec
from trainer.data.prepare import prepare
from trainer.data.tables.reader import TableReader
from trainer.preprocessors import Impute

CLEAN = "size,colour,weight,kind\n1.5,red,1200,cat\n-2.25,blue,30,dog\n3,red,4.5,cat\n"
X, Y = [[1.5, 1, 1200], [-2.25, 0, 30], [3, 1, 4.5]], [0, 1, 0]


def read(content, name="t.csv", known=None, takes="classes", **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return TableReader(Path(name), **{"target": "kind"} | options).read(takes, known)


def assert_clean(source):
    assert (source.inputs.tolist(), source.targets.tolist(), source.schema.labels) == (X, Y, ["cat", "dog"])


EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "european thousands": EUROPEAN.replace("1200", "1.200"),
    "quoted decimal commas": re.sub(r"(-?\d)\.(\d+)", r'"\1,\2"', CLEAN),
    "thousands": CLEAN.replace("1200", '"1,200"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN[:-1],
    "title": "Animals, by kind\n\n" + CLEAN,
    "padded title": "Kind,,,\n,,,\n" + CLEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "spaces": CLEAN.replace(",", " , "),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "spaced quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN).replace(",", ", "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "letter case": CLEAN.replace("kind", "Kind").replace("size", "SIZE"),
    "dollars": CLEAN.replace("1200", '"$1,200"').replace(",30,", ",$ 30.00,").replace("-2.25", "(2.25)"),
    "euros": EUROPEAN.replace("1200", "1\u00a0200,00 €").replace("30", "30 €"),
    "percentages": CLEAN.replace("1.5", "150%").replace("-2.25", "-225 %").replace("\n3,", "\n300%,"),
    "kilograms": re.sub(r",(1200|30|4.5),", r",\1 kg,", CLEAN),
    "minus sign": CLEAN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_give_the_same_values(form):
    assert_clean(read(FORMS[form]))


def test_other_formats_and_options():
    frame = pl.read_csv(CLEAN.encode())
    frame.write_parquet("t.parquet"), frame.write_ndjson("t.jsonl")
    np.savez("t.npz", **{column.name: np.array(column.to_list()) for column in frame})
    for name in ("t.parquet", "t.jsonl", "t.npz"):
        assert_clean(TableReader(Path(name), "kind").read("classes"))
    assert_clean(read(gzip.compress(FORMS["tabs"].encode()), "t.tsv.gz"))
    assert_clean(read(CLEAN.encode("utf-16"), encoding="utf-16"))
    assert_clean(read(CLEAN.partition("\n")[2], header=False, target="4"))
    assert_clean(read("a,b,c,kind\n" + CLEAN, skip=1))
    assert read(CLEAN, features="*e*", ignore="size").inputs.tolist() == [[1200], [30], [4.5]]


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        (CLEAN.replace("30", "3o"), ("line 3, column weight", "'3o' is not a number")),
        ("\nTitle\n" + CLEAN.replace("\n3,", "\n\nx,"), ("line 7, column size", "'x'")),
        (CLEAN.replace("1200", "$1200").replace("30", "€30"), ("line 3, column weight", "'€30' is not in $")),
        (CLEAN.replace("1200", "12%").replace("30", "3%"), ("line 4, column weight", "'4.5' is not in %")),
        ("a;kind\n1,234;x\n5,678;y\n", ("fraction or thousands", "decimal")),
        ("a;kind\n1.234;x\n5;y\n", ("fraction or thousands", "decimal")),
        ("a;kind\n1,5;x\n2.5;y\n", ("one decimal mark",)),
        (CLEAN.replace("1.5", "1,5"), ("line 2", "5 cells")),
        (CLEAN + "Total,3\n", ("line 5", "2 cells")),
        (CLEAN.replace("blue", '"blue'), ("line 3", "not closed")),
        (CLEAN + CLEAN, ("line 5", "'size' is not a number")),
        (CLEAN.replace("dog", ""), ("line 3", "label is missing")),
        (CLEAN.replace("kind", "kinds"), ("no column 'kind'", "did you mean kinds")),
        (CLEAN.replace("weight", "size"), ("two columns named 'size'",)),
        (CLEAN.replace("size", ""), ("column 1 has no name", "ignore")),
        (CLEAN.partition("\n")[2], ("header = false",)),
        (CLEAN.partition("\n")[0], ("no rows",)),
        (CLEAN.replace("red", "röd").encode("cp1252"), ("encoding",)),
        (CLEAN.encode("utf-16-le"), ("encoding",)),
        ("", ("empty",)),
        ("id,kind\n" + "".join(f"u{i},a\n" for i in range(1001)), ("differs in every row", "ignore")),
        ("id,kind\n" + "".join(f"u{i},a\n" for i in range(30)), ("differs in every row", "ignore")),
        (",kind\n,x\n", ("no column is left",)),
        ("a,kind\n1,0.5\n", ("squared_error",)),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cause(content, parts):
    with refused(*parts):
        read(content)


def test_a_fault_far_below_the_top_is_found():
    rows = "a,b,kind\n" + "1,2,x\n" * 5000
    for last, message in [
        ("1,oops,x", "line 5002, column b"),
        ("1,2,x,3", "line 5002: it has 4"),
        ('1,"2,x\n1,2,x', "line 5002"),
    ]:
        with refused(message):
            read(rows + last)


def test_a_missing_value_names_line_and_column_unless_imputed():
    content = CLEAN.replace("30", "NA").replace("3,red", "3,")
    with refused("t.csv, line 3, column weight", "impute"):
        prepare({"train": read(content)}, [], InputSpec(), 0)
    with refused("t.csv, line 4, column colour", "impute"):
        prepare({"train": read(content)}, [Impute(features="weight")], InputSpec(), 0)
    inputs = prepare({"train": read(content)}, [Impute()], InputSpec(), 0).sets["train"].inputs
    assert inputs.tolist() == [[1.5, 0, 1, 1200], [-2.25, 1, 0, 602.25], [3, 1, 0, 4.5]]


def test_a_later_table_is_matched_by_name_and_by_value(log):
    schema = read(CLEAN).schema
    assert log == ["t.csv: read as categories: colour (2)"]
    later = read("Kind,extra,weight,COLOUR,size\nDog,x,1,RED,2\n", known=schema)
    assert (later.inputs.tolist(), later.targets.tolist()) == ([[2, 1, 1]], [1])
    with refused("line 2", "'bird' is not among"):
        read("kind,weight,colour,size\nbird,1,red,2\n", known=schema)
    with refused("colour has the value 'green'", "zeros"):
        prepare({"train": read(CLEAN), "test": read(CLEAN.replace("blue", "green"), known=schema)}, [], InputSpec(), 0)


def test_near_spellings_are_one_category_with_a_warning_unless_listed(log):
    content = "a,kind\n" + "".join(f"{text},x\n" for text in ("café", "café", "Café", "cafe\u0301", "café.", "tea"))
    assert read(content).inputs.flatten().tolist() == [0, 0, 0, 0, 0, 1] and "is read as 'café'" in log[0]
    assert len(read(content, categories="a").schema.columns[0].categories) == 5


def test_number_labels_keep_their_values():
    source = read("a,kind\n1,10\n2,3\n3,10.0\n")
    assert (source.schema.labels, source.targets.tolist()) == ([3, 10], [1, 0, 1])
    assert read("a,kind\n1,10\n2,3\n", takes="numbers").targets.tolist() == [[10], [3]]
    assert read("a,kind\n1,-1\n2,1\n", takes="binary").targets.tolist() == [0, 1]


@given(
    st.lists(st.sampled_from(["1", "2.5", "x", ",", ";", "\n", '"', " ", "kind", "\r", "NA"]), max_size=25),
    st.sampled_from(["", "a,kind\n"]),
)
def test_any_text_gives_a_table_or_a_clear_error(pieces, header):
    try:
        source = read(header + "".join(pieces))
    except UsageError:
        return
    assert len(source.inputs) == len(source.targets) > 0
