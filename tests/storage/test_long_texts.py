"""A safetensors header holds 100 MB, and a model's lists of categories may take more."""

import struct
import uuid
from pathlib import Path

import polars as pl
import pytest
from safetensors.torch import load_file
from support import assert_resumes, command, config, refused, small_run

from trainer import Trainer, load_model
from trainer.storage import streaming


def header_bytes(path):
    return struct.unpack("<Q", Path(path).read_bytes()[:8])[0]


def test_texts_outside_the_header_resume_predict_merge_and_are_checked(monkeypatch):
    monkeypatch.setattr(streaming, "_LONGEST_IN_HEADER", 100)
    assert_resumes(lambda out: small_run(out=out), epochs=4)
    command("fit", config(), "--out", "run", "--set", "run.epochs=1")
    command("merge", "run", "run", "--out", "merged.safetensors")
    assert header_bytes("merged.safetensors") < 1000 and "text/hooktrainer" in load_file("merged.safetensors")
    wanted = load_model("run").predict("data/iris.csv").values
    assert load_model("merged.safetensors").predict("data/iris.csv").values.equal(wanted)
    Path("bad.safetensors").write_bytes(Path("merged.safetensors").read_bytes().replace(b"setosa", b"sitosa"))
    with refused("checksum does not match"):
        load_model("bad.safetensors")


@pytest.mark.long
def test_a_model_with_over_100_mb_of_categories_is_saved_and_loaded():
    names = [uuid.UUID(int=number).hex * 8 for number in range(420_000)]
    pl.DataFrame({"user": names * 2, "y": [0, 1] * len(names)}).write_parquet("t.parquet")
    tables = {
        "data": {"train": {"path": "t.parquet", "target": "y", "categories": ["user"]}},
        "preprocess": [{"type": "codes"}],
        "layers": [{"type": "columns", "size": 1}, {"type": "dense", "size": 2}],
        "loss": {"type": "cross_entropy"},
        "optimizer": {"type": "sgd"},
    }
    Trainer.from_config(tables, out="run").fit(steps=1)
    assert Path("run/model.safetensors").stat().st_size > 10**8
    assert load_model("run").preprocess.schema.columns[0].categories == tuple(names)
