"""One table gives one result, in whatever form it comes."""

import json
import tomllib
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loguru import logger
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeRegressor
from support import command, refused, small_run
from torch import nn

from trainer import Trainer, UsageError, load_model
from trainer.data.preprocessing.bins import _bin_edges
from trainer.data.tables import cells, numbers
from trainer.data.tables.date_features import date_features
from trainer.data.tables.files import records
from trainer.preprocessors import Robust

QUICK = ("--set", "run.epochs=3", "--set", "data.validation.folds=2")


def customers(rows=400, seed=0):
    random = np.random.default_rng(seed)
    spent, plan = random.integers(10, 3000, rows), random.choice(["basic", "plus", "NA", "None"], rows)
    has_score = random.random(rows) < 0.7
    risk = (spent > 1500) * 2.0 + (plan == "plus") * 2 - 2 * has_score + random.normal(0, 0.5, rows)
    return pd.DataFrame({
        "id": [f"C-{n}" for n in range(rows)],
        "joined": (pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 900 * 24, rows), "h")),
        "spent": spent,
        "discount": random.integers(0, 40, rows) / 100,
        "score": np.where(has_score, random.integers(1, 99, rows), np.nan),
        "plan": plan,
        "branch": [f"{n:03d}" for n in random.integers(1, 30, rows)],
        "member": random.random(rows) < 0.5,
        "country": "DE",
        "notes": [f"called on day {n} about the bill" for n in range(rows)],
        "left": np.where(risk > 0.5, "Yes", "No"),
    })  # fmt: skip


def as_typed(frame):
    """As a person would have it in a CSV file."""
    texts = {"joined": frame["joined"].dt.strftime("%d/%m/%Y %H:%M"), "spent": frame["spent"].map("${:,}".format)}
    return frame.assign(**texts, discount=frame["discount"].map("{:.0%}".format))


def linear(text, data="", steps="", loss="squared_error", size=1, epochs=50):
    Path("t.csv").write_text(text)
    Path("c.toml").write_text(
        f'run.epochs = {epochs}\ndata.train = {{ path = "t.csv", target = "y"{data} }}\npreprocess = [{steps}]\n'
        f'layers = [{{ type = "dense", size = {size} }}]\nloss.type = "{loss}"\n'
        'optimizer = { type = "adam", lr = 0.1 }'
    )
    Trainer.from_config("c.toml", out=(out := f"run{len(list(Path().glob('run*')))}")).fit()
    return load_model(out)


@pytest.mark.long
@pytest.mark.versions
def test_a_messy_table_gives_a_good_model_in_two_commands_and_one_result_in_every_form(log):
    as_typed(customers(900)).to_csv("t.csv", index=False)
    shown = command("init", "--from", "t.csv", "--target", "left", "job").stdout
    roles = {line.split()[0]: line for line in shown.splitlines()}
    wanted = {"id": "identifier", "joined": "date", "spent": "amount in $", "country": "constant", "notes": " text "}
    assert all(role in roles[name] for name, role in (wanted | {"branch": "category", "discount": "in %"}).items())
    command("fit", "job/config.toml", "--out", "run", "--set", "run.epochs=15")
    assert json.loads(Path("run/fold-1/summary.json").read_text())["run.engine"] == "native"
    new, model = customers(200, seed=1), load_model("run")
    as_typed(new).to_csv("new.csv", index=False)
    result = model.predict("new.csv")
    assert roc_auc_score(new["left"], result.values) > 0.93 and set(result.labels) == {"Yes", "No"}
    new.to_parquet("new.parquet"), new.to_excel("new.xlsx", index=False, startrow=2)
    new.to_json("new.json", orient="records", date_format="iso"), new.to_json("columns.json", date_format="iso")
    new.to_json("new.jsonl", orient="records", lines=True, date_format="iso")
    read, zoned = pd.read_csv("new.csv"), new["joined"].dt.tz_localize("UTC")
    forms = ["new.parquet", "new.xlsx", "new.json", "columns.json", "new.jsonl", new, read, pl.read_csv("new.csv")]
    forms += [pl.from_pandas(new), read.convert_dtypes(), new.astype({"plan": "category"})]
    for form in (*forms, read.to_dict("records"), new.to_dict("list")):
        assert model.predict(form).values.equal(result.values), form
    assert model.predict(new.assign(joined=zoned), time_zone="UTC").values.equal(result.values)
    for record in (read.iloc[3].to_dict(), new.iloc[3]):
        torch.testing.assert_close(model.predict(record).values, result.values[3:4])
    ranked = json.loads(command("importance", "job/config.toml", "run", "--json", "--repeats", 1).stdout)
    assert set(list(ranked)[:3]) == {"spent", "plan", "score"} and len(ranked) == 8


@pytest.mark.long
def test_the_recipes_model_exports_with_its_dates_gaps_and_unseen_values():
    customers().to_parquet("t.parquet")
    (
        command("init", "--from", "t.parquet", "--target", "left", "--ignore", "notes", "."),
        command("fit", "config.toml", "--out", "run", *QUICK),
    )
    command("export", "run", "--format", "onnx", "--out", "m.onnx")
    session, new = onnxruntime.InferenceSession("m.onnx"), customers(30, seed=2)
    new.loc[0, "branch"], new.loc[1, ["plan", "branch", "joined"]] = "999", None
    about = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}

    def code(value, known):
        text = str(value).lower() if isinstance(value, bool) else value
        return -1 if pd.isna(value) or value in ("NA", "None") else known.index(text) if text in known else len(known)

    given = {"inputs": new[about["columns"]].to_numpy("float32")}
    given["categories"] = np.array(
        [[code(v, known) for v in new[name]] for name, known in about["categories"].items()]
    ).T
    given["dates"] = (new[about["dates"]] - pd.Timestamp(0)).apply(lambda each: each.dt.total_seconds()).to_numpy()
    np.testing.assert_allclose(session.run(None, given)[0], load_model("run").predict(new).values, atol=1e-5)


def test_init_reports_every_problem_at_once_and_writes_nothing():
    Path("t.csv").write_text(
        "a;b;c;y\n" + "".join(f"0{n % 9 + 1}/02/2020;1,23{n % 9};03/0{n % 5 + 1}/2021;{n}\n" for n in range(30))
    )
    said = command("init", "--from", "t.csv", "--target", "y", "--ignore", "dd", "job", code=2).output
    assert all(
        part in said for part in ("4 problems", "no column 'dd'", "column a", "column c", "--day-first", "--decimal")
    )
    assert not Path("job").exists()
    command("init", "--from", "t.csv", "--target", "y", "--day-first", "--decimal", ",", "job")
    assert Trainer.from_config("job/config.toml", {"data.validation.fold": 1}).fit(epochs=1)["run.epoch"] == 1


def test_init_leaves_out_the_target_in_other_forms_and_only_warns_of_a_strong_column():
    random = np.random.default_rng(0)
    a, b, x = random.integers(0, 50, (3, 300))
    pd.DataFrame({"a": a, "b": b, "x": x, "y": a + b}).to_csv("sum.csv", index=False)
    labels = {"x": x, "z": a, "code": np.where(x > 20, "H", "L"), "y": np.where(x > 20, "high", "low")}
    pd.DataFrame(labels).to_csv("labels.csv", index=False)
    for name, left_out in (("sum", ["a", "b"]), ("labels", ["code"])):
        shown = command("init", "--from", f"{name}.csv", "--target", "y", name).stdout
        assert tomllib.loads(Path(name, "config.toml").read_text())["data"]["train"]["ignore"] == left_out
    assert "likely leak" in next(line for line in shown.splitlines() if line.startswith("x "))


def test_a_table_without_header_or_some_targets_and_with_odd_cells_is_ordered_by_time():
    days = pd.date_range("2021-01-01", periods=200).date
    rows = [f"{day},{n % 7 if n % 30 else 'unknown'}.5,{'' if n == 5 else n % 23 * 3.1}" for n, day in enumerate(days)]
    Path("t.csv").write_text("\n".join(rows).replace("unknown.5", "unknown"))
    shown = command("init", "--from", "t.csv", "--target", "3", "--time", "1", ".").stdout
    assert "'unknown' taken as missing in 7 rows" in shown and "1 row without it" in shown
    command("fit", "config.toml", "--out", "run", *QUICK, "--set", "data.validation.refit=2")
    assert (
        len(load_model("run").members) == 2
        and Trainer.from_config("run/refit-2/config.toml").registry["data.train.size"] == 199
    )
    assert "wrote 200" in command("predict", "run", "t.csv", "--out", "p.csv").stdout
    scored = json.loads(command("score", "config.toml", "run", "--json", "--set", "data.validation.folds=2").stdout)
    assert scored["scores.validation.rmse"] == pytest.approx(
        json.loads(Path("run/summary.json").read_text())["scores.validation.rmse"], rel=1e-4
    )


def test_names_and_values_stay_text_in_the_config():
    name = 'x"\n[hooks.evil]\ntype = "os:system" #\x1b[2J'
    pd.DataFrame({name: "a\n[run]", "b": range(0, 900, 30), "c": [1.5, 2.5] * 15, "y": ["=1", "no"] * 15}).to_csv(
        "t.csv", index=False
    )
    assert "\x1b" not in command("init", "--from", "t.csv", "--target", "y", ".").stdout
    tables = tomllib.loads(Path("config.toml").read_text())
    assert tables["data"]["train"]["ignore"][0] == name and set(tables["hooks"]) == {"best", "importance"}


def test_a_large_category_is_codes_and_rare_and_unseen_values_are_counted(log):
    random = np.random.default_rng(0)
    shops = random.integers(0, 3000, 20_000)
    pd.DataFrame({"shop": [f"s{n}" for n in shops], "y": shops % 2 + random.normal(0, 0.2, len(shops))}).to_csv(
        "t.csv", index=False
    )
    command("init", "--from", "t.csv", "--target", "y", ".")
    logger.remove(), logger.add(lambda message: log.append(message.record["message"]), level="INFO")
    run = Trainer.from_config("config.toml", {"data.validation": {"split": 0.1}}, out="run")
    assert run.registry["data.train.shape"] == (1,) and run.fit(epochs=6)["scores.validation.r2"] > 0.6
    values = load_model("run").predict({"shop": ["new", "other", "s1", None]}).values.flatten()
    assert values[0] == values[1] == values[3] != values[2]
    assert any("fewer than 3 training rows" in line for line in log) and "shop (2 rows, such as 'new')" in log[-1]
    with refused("2,99", 'type = "columns"'):
        linear(Path("t.csv").read_text())


def test_zeros_for_unseen_values_leave_numbers_alone_and_do_not_depend_on_their_place(log):
    text = "x,c,y\n" + "".join(f"{n / 7},{'abc'[n % 3] if n else 'rare'},{n % 3}\n" for n in range(30))
    one_hot, scale = '{ type = "one_hot", unknown = "zeros" }', '{ type = "standardise" }'
    models = [
        linear(text, "", f"{one_hot}, {scale}"),
        linear(text, "", f"{scale}, {one_hot}"),
        linear(text, ', unknown = "zeros"', scale),
    ]
    assert len({each.predict({"x": 1, "c": "new"}).values.item() for each in models}) == 1
    assert linear(text, ', ignore = "c"', one_hot).input_shape == (1,) and any("does nothing" in line for line in log)


@pytest.mark.parametrize("piece", [2, 100])
def test_predict_has_a_row_for_each_of_its_inputs_whatever_the_pieces(piece, monkeypatch):
    monkeypatch.setattr(records, "rows_per_chunk", lambda columns: piece)
    text = "x,c,y\n" + "1,a,1\n2,b,5\n" * 5
    Path("new.csv").write_text("x,c,id\n1,a,07\n,,\n\n2,z,08\n2,w,09\n2,b,10\n,,\n\n")
    is_empty = [False, True, True, False, False, False]
    for steps in ("", '{ type = "impute" }'):
        model = linear(text, ', unknown = "zeros"', steps)
        for out in ("p.csv", "p.parquet"):
            command("predict", max(Path().glob("run*")), "new.csv", "--out", out, "--id", "id")
            written = (
                pl.read_parquet(out) if out.endswith("t") else pl.read_csv(out, schema_overrides={"id": pl.String})
            )
            assert written["prediction"].is_null().to_list() == is_empty and written["id"][[0, 5]].to_list() == [
                "07",
                "10",
            ]
            np.testing.assert_allclose(written["prediction"].to_numpy(), model.predict("new.csv").values[:, 0], 1e-5)
    Path("new.csv").write_text("x,c\n1,a\n\n1,a\n1,a\noops,a\n")
    assert "line 6, column x" in command("predict", "run0", "new.csv", "--out", "q.csv", code=2).output
    assert not list(Path().glob("*q.csv*"))


def test_labels_come_back_as_they_were_spelt_and_the_positive_one_can_be_chosen():
    text = "x,y\n" + "0,007\n1,010\n" * 8
    assert linear(text, loss="cross_entropy", size=2).predict({"x": [1, 0]}).labels == ["010", "007"]
    model = linear(text.replace("007", "bad").replace("010", "good"), ', positive = "Bad"', loss="binary_cross_entropy")
    assert model.labels == ["good", "bad"] and model.predict({"x": 0}).values.item() > 0.8
    with refused("positive = 'ugly'", "bad, good"):
        linear(text.replace("007", "bad").replace("010", "good"), ', positive = "ugly"', loss="binary_cross_entropy")
    frame = (pd.DataFrame({"x": [1.0, 2, 3, 4]}), pd.Series(["No", "No", "Yes", "Yes"]))
    assert small_run(nn.Linear(1, 2), data={"train": frame}).registry["data.train.labels"] == ["No", "Yes"]


def test_missing_targets_are_dropped_with_a_count_and_yes_no_columns_are_labels(log):
    text = "x,y\n" + "1,female\n2,male\n3,NA\n4,\n" * 3
    assert linear(text, ', missing_target = "drop"', loss="cross_entropy", size=2).labels == ["female", "male"]
    assert "t.csv: left out 6 rows with no target" in log
    with refused("line 4, column y", "'NA' may be a label or a gap", "categories"):
        linear(text.replace("4,\n", ""), loss="cross_entropy", size=3)
    assert len(linear(text.replace("4,\n", ""), ', categories = "y"', loss="cross_entropy", size=3).labels) == 3
    Path("m.csv").write_text(
        "x,a,b\n" + "".join(f"{n % 10 / 3},{'Yes' if n % 3 else 'no'},{n % 2 == 0}\n" for n in range(30))
    )
    command("init", "--from", "m.csv", "--target", "a", "--target", "b", "job")
    registry = Trainer.from_config("job/config.toml", {"data.validation": {"split": 0.1}}).registry
    rows = registry["data.train.rows"]
    assert registry["data.train.self"].targets.tolist() == [[bool(n % 3), n % 2 == 0] for n in rows.tolist()]
    assert registry["loss.link"] == "sigmoid"


def test_columns_with_like_names_are_told_apart_or_refused():
    model = linear("lag-1,lag1,y\n" + "1,0,5\n0,1,-5\n" * 5)
    assert model.predict({"LAG1": 0, "LAG-1": 1}).values.equal(model.predict({"lag-1": 1, "lag1": 0}).values)
    with refused("only one column for lag-1, lag1"):
        model.predict({"lag_1": 1})


def test_a_value_in_another_unit_or_a_code_that_lost_its_spelling_is_refused():
    model = linear("p,c,y\n" + "10%,01,1\n20%,1,2\n" * 5, ', categories = "c"')
    assert model.predict({"p": 0.1, "c": "01"}).values.equal(model.predict("t.csv").values[:1])
    for record, part in (
        ({"p": 10, "c": "1"}, "amounts in %"),
        ({"p": "$1", "c": "1"}, "'$1'"),
        ({"p": 0.1, "c": 1}, "as text"),
    ):
        with refused(part):
            model.predict(record)


def test_a_workbook_with_several_tables_needs_a_sheet():
    model = linear("x,z,y\n" + "1,2,3\n2,1,4\n" * 5)
    with pd.ExcelWriter("b.xlsx") as book:
        for name, frame in (
            ("about", {"note": ["hello"]}),
            ("one", {"x": [1], "z": [2]}),
            ("two", {"x": [2], "z": [1]}),
        ):
            pd.DataFrame(frame).to_excel(book, sheet_name=name, index=False)
    with refused("one, two", "--sheet"):
        model.predict("b.xlsx")
    assert model.predict("b.xlsx", sheet="two").values.equal(model.predict({"x": 2, "z": 1}).values)
    Path("bad.xlsx").write_text("x,z\n1,2\n")
    with refused("cannot read bad.xlsx"):
        model.predict("bad.xlsx")


@given(st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=9))
def test_a_dates_features_are_the_calendars(seconds):
    times = pd.DatetimeIndex(np.array(seconds, "datetime64[s]"))
    found = date_features(torch.tensor(seconds, dtype=torch.float64), ["day", "weekday", "hour"], 0.0)
    hours = times.hour + times.minute / 60 + times.second / 3600
    np.testing.assert_allclose(found, np.stack([times.day, times.day_of_week, hours], 1), atol=1e-5)


@given(st.integers(0, 1000), st.integers(2, 12))
def test_bins_are_cut_where_scikit_learns_tree_cuts(seed, count):
    random = np.random.default_rng(seed)
    x = random.random(300).astype(np.float32)
    y = np.sin(9 * x) + random.normal(0, 0.3, 300)
    tree = DecisionTreeRegressor(max_leaf_nodes=count, min_samples_leaf=10).fit(x[:, None], y).tree_
    np.testing.assert_allclose(_bin_edges(x, y[:, None], count)[1:-1], np.sort(tree.threshold[tree.feature >= 0]), 1e-5)


@given(st.lists(st.text("0123456789.,$€%() -k", max_size=7), min_size=1, max_size=4))
def test_any_amounts_keep_their_digits_or_are_refused(texts):
    column = cells.strip_text(cells.with_name(pl.Series(texts), "a"))
    try:
        values = numbers.parse_numbers(numbers.strip_units(column, str)[0], ".", str, required=True)
    except UsageError:
        return
    for text, value in zip(texts, values, strict=True):
        digits = "".join(filter(str.isdigit, text)).strip("0")
        assert (value is None and not any(map(str.isdigit, text))) or f"{abs(value):.7f}".replace(".", "").strip(
            "0"
        ) == digits


def test_a_number_that_means_a_gap_is_one_in_every_form():
    model = linear(
        "x,y\n" + "1,1\n-999,7\n3,3\n" * 5, ', missing = ["-999", "inf"]', '{ type = "impute", indicator = true }'
    )
    assert model.preprocess.raw_range == [[1], [3]]
    assert len({model.predict({"x": gap}).values.item() for gap in (None, -999, -999.0, "-999.00", np.inf)}) == 1


def test_init_refuses_a_row_of_totals():
    Path("t.csv").write_text("day,y\n" + "".join(f"2024-01-{n:02d},{n * 1.5}\n" for n in range(1, 29)) + "Total,609\n")
    assert "line 30 is a row of totals" in command("init", "--from", "t.csv", "--target", "y", ".", code=2).output


@pytest.mark.parametrize("last", ["Total,30,60", ",Grand total,60", "SUM:,,60\n,,"])
def test_a_row_of_totals_is_neither_trained_on_nor_predicted(last):
    clean = "shop,x,y\n" + "".join(f"s{n},{n % 5},{2 * (n % 5)}\n" for n in range(15))
    options = {"data": ', ignore = ["shop"], missing = ["Grand total"]', "steps": '{ type = "impute" }', "epochs": 1}
    linear(clean, **options)
    with refused("t.csv, line 17 is a row of totals"):
        linear(clean + last, **options)
    if not last.endswith(",,"):
        assert "line 17 is a row of totals" in command("predict", "run0", "t.csv", "--out", "p.csv", code=2).output
        assert not Path("p.csv").exists()


def test_a_category_that_is_named_total_is_no_row_of_totals():
    model = linear("kind,y\n" + "Total,4\nPartial,1\n" * 4 + "Total,4\n")
    predicted = model.predict([{"kind": "Partial"}, {"kind": "Partial"}, {"kind": "Total"}]).values
    assert predicted[:, 0].tolist() == pytest.approx([1, 1, 4], abs=0.3)


def test_an_identifier_in_json_is_copied_as_it_was():
    linear("x,y\n" + "1,1\n2,5\n" * 5)
    Path("new.json").write_text('[{"x": 1.5, "id": 7}, {"x": 2, "id": 8}]')
    command("predict", "run0", "new.json", "--id", "id", "--out", "p.csv")
    assert [line.split(",")[0] for line in Path("p.csv").read_text().split()] == ["id", "7", "8"]


def test_robust_scaling_has_the_same_bits_on_every_processor():
    (step := Robust()).fit(values := torch.randn(1000, 2))
    scaled = (values.numpy() - step.median.float().numpy()) / step.scale.float().numpy()
    # numpy's root is IEEE's, where torch's is the maths library's.
    np.testing.assert_array_equal(step.transform(values), scaled / np.sqrt(1 + np.square(scaled / np.float32(3))))


@pytest.mark.parametrize("cell", ["30 kg", "$30", "30 €"])
def test_an_amount_is_refused_where_training_had_bare_numbers(cell):
    model = linear("p,y\n" + "10,1\n40,2\n" * 5)
    with refused("column p", cell, "which had bare numbers; write it that way"):
        model.predict({"p": cell})


@pytest.mark.parametrize("written", [(1, 0), (1.0, 0.0), ("1", "0"), ("1.0", "0.0")])
def test_one_and_zero_are_true_and_false(written, log):
    model = linear("c,y\n" + "True,1\nFalse,2\nNA,3\n" * 5)
    wanted = model.predict({"c": [True, False]}).values
    assert model.predict({"c": list(written)}).values.equal(wanted) and not wanted[0].equal(wanted[1])
    torch.testing.assert_close(model.predict([{"c": each} for each in written]).values, wanted)
    assert "training did not" not in " ".join(log)
