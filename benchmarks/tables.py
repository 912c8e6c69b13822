"""`trainer init --from` and `trainer fit`, beside default CatBoost: `python benchmarks/tables.py FOLDER [NAME ...]`.

FOLDER has the tables that docs/performance.md lists. For any other table in it, give NAME:TARGET.
"""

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
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from workloads import machine, print_table

# Each entry holds the target, our further arguments, and the columns that are dropped for CatBoost.
TABLES = {
    "adult": ("15", [], []),
    "ames": ("SalePrice", [], ["Order", "PID"]),
    "bike": ("cnt", ["--time", "dteday"], ["instant", "dteday", "casual", "registered"]),
    "diamonds": ("price", [], []),
    "telco": ("Churn", [], ["customerID"]),
}


class Outcome(NamedTuple):
    error: float
    peer_error: float
    seconds: float
    peer_seconds: float
    engine: str


def split(path, folder, has_header, is_timed):
    """Writes train.csv and test.csv with no cell changed. Test rows are every fifth, or the last fifth if timed."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        lines = [line for line in file if line.strip()]
    head, rows = lines[:has_header], lines[has_header:]
    is_test = [i >= round(0.8 * len(rows)) if is_timed else i % 5 == 4 for i in range(len(rows))]
    for name, wanted in (("train", False), ("test", True)):
        chosen = [row for row, flag in zip(rows, is_test, strict=True) if flag == wanted]
        (folder / f"{name}.csv").write_text("".join(head + chosen), encoding="utf-8")


def error(truth, predicted):
    if predicted.ndim == 1:
        return root_mean_squared_error(truth, predicted)
    return 1 - roc_auc_score(truth, predicted[:, 1]) if predicted.shape[1] == 2 else log_loss(truth, predicted)


def race(path, target, arguments, dropped, folder):
    def trainer(*words):
        subprocess.run([sys.executable, "-m", "trainer", *words], check=True, capture_output=True, cwd=folder)

    has_header = not target.isdecimal()
    split(path, folder, has_header, "--time" in arguments)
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
    text = [name for name in train if train[name].dtype.kind not in "if"]
    train[text], test[text] = (each[text].fillna("NA").astype(str) for each in (train, test))
    is_class = ours.shape[1] > 1
    peer_class = CatBoostClassifier if is_class else CatBoostRegressor
    peer = peer_class(verbose=0, cat_features=text, allow_writing_files=False)
    began = time.perf_counter()
    peer.fit(train, y)
    peer_seconds = time.perf_counter() - began
    ours = ours[[f"probability_{label}" for label in np.unique(y)]] if is_class else ours["prediction"]
    theirs = peer.predict_proba(test) if is_class else peer.predict(test)
    return Outcome(error(truth, ours.to_numpy()), error(truth, theirs), seconds, peer_seconds, engine)


if __name__ == "__main__":
    print(machine(), end="\n\n")
    found = {}
    for wanted in sys.argv[2:] or TABLES:
        name, _, column = wanted.partition(":")
        with tempfile.TemporaryDirectory() as scratch:
            job = (column, [], []) if column else TABLES[name]
            found[name] = race(next(Path(sys.argv[1]).resolve().glob(f"{name}.csv*")), *job, Path(scratch))
    rows = []
    for name, each in found.items():
        errors = [f"{each.error:.5g}", f"{each.peer_error:.5g}", f"{each.error / each.peer_error:.3f}"]
        rows.append([name, *errors, f"{each.seconds:.1f}", f"{each.peer_seconds:.1f}", each.engine])
    print_table(["Table", "Our error", "CatBoost's", "Ratio", "Our seconds", "CatBoost's", "Engine"], rows)
    ratio = statistics.geometric_mean(each.error / each.peer_error for each in found.values())
    ours = sum(each.seconds for each in found.values())
    theirs = sum(each.peer_seconds for each in found.values())
    print(f"\nerror over CatBoost's {ratio:.3f}; time over CatBoost's {ours / theirs:.2f}")
