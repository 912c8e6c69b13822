"""How many test rows 80% intervals cover: `python benchmarks/intervals.py FOLDER [NAME:TARGET ...]`.

FOLDER is as for tables.py.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd
from tables import command, split
from workloads import print_table

TABLES = ("diamonds:price", "ames:SalePrice", "murders:murders", "nmes:visits")


def measure(source, table, target, folder):
    split(source, table, folder, has_header=True, is_timed=False)
    command(folder, "init", "--from", "train.csv", "--target", target, "--quantiles", "0.1,0.5,0.9", "--shuffled", ".")
    command(folder, "fit", "config.toml", "--out", "run")
    command(folder, "predict", "run", "test.csv", "--out", "predicted.csv")
    truth = pd.read_csv(folder / "test.csv")[target]
    low, _, high = pd.read_csv(folder / "predicted.csv").to_numpy().T
    shares = (truth.between(low, high), truth < low, truth > high)
    return [table, f"{len(truth):,}", *(f"{each.mean():.1%}" for each in shares)]


if __name__ == "__main__":
    rows = []
    for wanted in sys.argv[2:] or TABLES:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(Path(sys.argv[1]).resolve(), *wanted.split(":"), Path(scratch)))
    print_table(["Table", "Test rows", "Inside", "Below", "Above"], rows)
