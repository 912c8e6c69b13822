"""The time to predict for a file and for one record, beside CatBoost: `python benchmarks/predictions.py FOLDER`.

FOLDER is as for tables.py, and has the table hotel. All runs on one thread, and the times are the processor's.
"""

import os

os.environ |= {"OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}

import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from tables import HARD_TABLES, command, for_catboost, peer_for, split
from workloads import machine, print_table

import trainer
from trainer.models.prediction_tables import write_predictions

ROWS = 400_000
RECORDS = 5000


def seconds_of(call, *arguments):
    began = time.process_time()
    call(*arguments)
    return time.process_time() - began


def milliseconds_each(predict, records):
    predict(records[0])
    return 1000 * seconds_of(lambda: [predict(each) for each in records]) / len(records)


def measure(source, folder):
    target = HARD_TABLES["hotel"][0]
    split(source, "hotel", folder, has_header=True, is_timed=False)
    command(folder, "init", "--from", "train.csv", "--target", target, "--shuffled", ".")
    command(folder, "fit", "config.toml", "--out", "run")
    train = pd.read_csv(folder / "train.csv")
    y = train.pop(target)
    rows = train.sample(ROWS, replace=True, random_state=0)
    rows.to_csv(folder / "rows.csv", index=False)
    peer = peer_for("hotel", for_catboost(train), is_class=False).fit(for_catboost(train), y)

    def our_file():
        write_predictions(trainer.load_model(folder / "run"), folder / "rows.csv", folder / "ours.csv", [], {}, False)

    def their_file():
        predicted = peer.predict(for_catboost(pd.read_csv(folder / "rows.csv")), thread_count=1)
        pd.Series(predicted).to_csv(folder / "theirs.csv", index=False)

    ready = for_catboost(rows)
    ours = [
        seconds_of(our_file),
        milliseconds_each(trainer.load_model(folder / "run").predict, rows[:RECORDS].to_dict("records")),
    ]
    theirs = [seconds_of(their_file), milliseconds_each(peer.predict, ready[:RECORDS].to_numpy().tolist())]
    names = [f"{ROWS:,} rows, from a file to a file (s)", "One record (ms)"]
    print_table(
        ["", "Ours", "CatBoost"],
        [[name, f"{one:.2f}", f"{other:.2f}"] for name, one, other in zip(names, ours, theirs, strict=True)],
    )


if __name__ == "__main__":
    print(machine(), end="\n\n")
    trainer.logger.disable("trainer")
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(sys.argv[1]).resolve(), Path(scratch))
