"""Reading a config is a pure step, and building from it changes nothing."""

import copy
import subprocess
import sys
import tomllib
from pathlib import Path

import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, blobs, config, small_run

from trainer import Trainer, preprocessors
from trainer.config.spec import as_toml, read_spec


def test_reading_runs_no_code_and_needs_no_torch():
    config('[hooks.mine]\ntype = "mine.py:Hook"', mine="1 / 0")
    check = "import sys; from trainer.config.spec import read_spec; read_spec('config.toml', ['run.seed=3']); "
    subprocess.run([sys.executable, "-c", check + "assert 'torch' not in sys.modules"], check=True)


def test_a_spec_builds_the_same_run_twice_and_so_does_its_mapping():
    spec = read_spec(config(), {"optimizer.lr": 0.05})
    before, tables = copy.deepcopy(spec), tomllib.loads(Path("config.toml").read_text())
    given_tables = copy.deepcopy(tables)
    runs = [Trainer.from_config(spec), Trainer.from_config(spec), Trainer.from_config(tables, ["optimizer.lr=0.05"])]
    for run in runs:
        run.fit(epochs=2)
        assert_same(run, runs[0])
    assert spec == before and tables == given_tables and runs[2].registry["optimizer.lr"] == 0.05


def test_a_mapping_may_give_a_preprocessors_class_as_its_type():
    by_class = Trainer.from_config(config(), {"preprocess": [{"type": preprocessors.Standardise}]})
    by_name = Trainer.from_config("config.toml", {"preprocess": [{"type": "standardise"}]})
    ours, theirs = (next(run.registry["data.train.self"].batches(8)).inputs for run in (by_class, by_name))
    assert ours.equal(theirs)


VALUES = st.recursive(
    st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@given(st.dictionaries(st.text(), VALUES, max_size=4))
def test_a_written_config_reads_back(tables):
    assert tomllib.loads(as_toml(tables)) == tables


def test_a_split_is_row_numbers():
    x, y = blobs()
    registry = small_run(data={"train": (x, y), "validation": 0.2, "test": 0.1}).registry
    rows = registry.select("data.*.rows")
    assert torch.cat(list(rows.values())).sort().values.tolist() == list(range(50))
    for path, own in rows.items():
        assert next(registry[path.replace("rows", "self")].batches(50)).inputs.equal(x[own])
