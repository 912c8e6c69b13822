"""`trainer init --from` and `trainer fit`, beside a peer: `python benchmarks/tables.py FOLDER [NAME ...]`.

FOLDER has the tables that docs/performance.md lists: NAME.csv, or NAME-train.csv and NAME-test.csv, in it or below
it and gzipped or not. For any other table, give NAME:TARGET.
"""

import functools
import gzip
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from workloads import machine, print_table

# Each entry holds the target, our further arguments, and the columns that are dropped for CatBoost.
TABLES = {
    "adult": ("15", [], []),
    "ames": ("SalePrice", [], ["Order", "PID"]),
    "bike": ("cnt", ["--time", "dteday"], ["instant", "dteday", "casual", "registered"]),
    "diamonds": ("price", [], []),
    "telco": ("Churn", [], ["customerID"]),
}
HARD_TABLES = {
    "airfare": ("fare", ["--group", "route_id"], ["route_id"]),
    "foods": ("score", [], []),
    "hotel": ("avg_price_per_room", ["--time", "arrival_date"], []),
    "murders": ("murders", [], []),
    "nmes": ("visits", [], []),
    "pd_speech": ("class", [], []),
}


class Outcome(NamedTuple):
    error: float
    peer_error: float
    seconds: float
    peer_seconds: float
    engine: str


def text_of(source, name):
    path = next(source.rglob(f"{name}.csv*"))
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return file.read()


def command(folder, *words):
    subprocess.run([sys.executable, "-m", "trainer", *words], check=True, capture_output=True, cwd=folder)


def for_catboost(frame):
    """Returns the frame with the parts of hotel's date, and with its text as CatBoost takes it."""
    if "arrival_date" in frame:
        dates = pd.to_datetime(frame["arrival_date"]).dt
        parts = {"year": dates.year, "month": dates.month, "day": dates.day, "weekday": dates.weekday}
        frame = frame.drop(columns="arrival_date").assign(**parts)
    text = [name for name in frame if frame[name].dtype.kind not in "if"]
    return frame.fillna(dict.fromkeys(text, "NA")).astype(dict.fromkeys(text, str))


def peer_for(table, train, is_class):
    if table == "foods":
        return make_pipeline(make_column_transformer((TfidfVectorizer(), "review")), LogisticRegression())
    text = [name for name in train if train[name].dtype.kind not in "if"]
    trees = 100 if table == "pd_speech" else None
    return (CatBoostClassifier if is_class else CatBoostRegressor)(
        trees, verbose=0, cat_features=text, allow_writing_files=False
    )


def split(source, table, folder, has_header, is_timed):
    """Writes train.csv and test.csv with no cell changed. Test rows are every fifth, or the last fifth if timed."""
    if any(source.rglob(f"{table}-train.csv*")):
        for name in ("train", "test"):
            (folder / f"{name}.csv").write_text(text_of(source, f"{table}-{name}"), encoding="utf-8")
        return
    lines = [line for line in text_of(source, table).splitlines(keepends=True) if line.strip()]
    head, rows = lines[:has_header], lines[has_header:]
    is_test = [i >= round(0.8 * len(rows)) if is_timed else i % 5 == 4 for i in range(len(rows))]
    for name, wanted in (("train", False), ("test", True)):
        chosen = [row for row, flag in zip(rows, is_test, strict=True) if flag == wanted]
        (folder / f"{name}.csv").write_text("".join(head + chosen), encoding="utf-8")


def error(truth, predicted):
    if predicted.ndim == 1:
        return root_mean_squared_error(truth, predicted)
    return 1 - roc_auc_score(truth, predicted[:, 1]) if predicted.shape[1] == 2 else log_loss(truth, predicted)


def race(source, table, target, arguments, dropped, folder):
    trainer = functools.partial(command, folder)
    has_header = not target.isdecimal()
    split(source, table, folder, has_header, "--time" in arguments)
    began = time.perf_counter()
    trainer("init", "--from", "train.csv", "--target", target, *arguments, ".")
    trainer("fit", "config.toml", "--out", "run")
    seconds = time.perf_counter() - began
    trainer("predict", "run", "test.csv", "--out", "predicted.csv")
    engine = json.loads((folder / "run/fold-1/summary.json").read_text())["run.engine"]

    options = {"skipinitialspace": True} | ({} if has_header else {"names": list(map(str, range(1, int(target) + 1)))})
    train, test = (pd.read_csv(folder / f"{name}.csv", **options).drop(columns=dropped) for name in ("train", "test"))
    y = train.pop(target)
    truth = test.pop(target)
    ours = pd.read_csv(folder / "predicted.csv")
    train, test = for_catboost(train), for_catboost(test)
    is_class = ours.shape[1] > 1
    peer = peer_for(table, train, is_class)
    began = time.perf_counter()
    peer.fit(train, y)
    peer_seconds = time.perf_counter() - began
    ours = ours[[f"probability_{label}" for label in np.unique(y)]] if is_class else ours["prediction"]
    theirs = peer.predict_proba(test) if is_class else peer.predict(test)
    return Outcome(error(truth, ours.to_numpy()), error(truth, theirs), seconds, peer_seconds, engine)


def compare(source, jobs):
    found = {}
    for name, job in jobs.items():
        with tempfile.TemporaryDirectory() as scratch:
            found[name] = race(source, name, *job, Path(scratch))
    rows = []
    for name, each in found.items():
        errors = [f"{each.error:.5g}", f"{each.peer_error:.5g}", f"{each.error / each.peer_error:.3f}"]
        rows.append([name, *errors, f"{each.seconds:.1f}", f"{each.peer_seconds:.1f}", each.engine])
    print_table(["Table", "Our error", "The peer's", "Ratio", "Our seconds", "The peer's", "Engine"], rows)
    ratio = statistics.geometric_mean(each.error / each.peer_error for each in found.values())
    ours = sum(each.seconds for each in found.values())
    theirs = sum(each.peer_seconds for each in found.values())
    print(f"\nerror over the peer's {ratio:.3f}; time over the peer's {ours / theirs:.2f}\n")


if __name__ == "__main__":
    print(machine(), end="\n\n")
    asked = [each.partition(":") for each in sys.argv[2:]]
    chosen = {name: (column, [], []) if column else (TABLES | HARD_TABLES)[name] for name, _, column in asked}
    for jobs in [chosen] if chosen else [TABLES, HARD_TABLES]:
        compare(Path(sys.argv[1]).resolve(), jobs)
