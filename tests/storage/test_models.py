import contextlib
import json
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import ROOT, refused

from trainer import UsageError, load_model
from trainer.storage.checkpoints import read_checkpoint
from trainer.storage.encoding import decode, encode

RUN = ROOT / "tests/fixtures/version_1/run"


def rewritten(change):
    source = RUN / "model.safetensors"
    header = json.loads(safe_open(source, "pt").metadata()["hooktrainer"])
    change(header)
    save_file(load_file(source), "m.safetensors", {"hooktrainer": json.dumps(header)})
    return "m.safetensors"


@pytest.mark.parametrize("name", ["evil.py:Net", "evil:Net"])
def test_a_name_in_a_file_is_never_imported(name, monkeypatch):
    Path("evil.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(".")
    with refused("not built in"):
        load_model(rewritten(lambda header: header["layers"][0].update(type=name)))
    with refused():
        load_model(
            rewritten(
                lambda h: h.update(preprocess=json.loads(json.dumps(h["preprocess"]).replace('"impute"', f'"{name}"')))
            )
        )
    assert not Path("ran").exists() and "evil" not in sys.modules


@pytest.mark.parametrize(
    "change",
    [
        lambda header: header["layers"][0].update(size=2**33),
        lambda header: header.update(input_shape=[2**33, header["input_shape"][0]]),
        lambda header: header.update(layers=[{"type": "lstm", "size": 1, "layers": 10**9}]),
        lambda header: header.update(layers=[{"type": "relu"}] * 20_000),
    ],
)
def test_sizes_that_a_header_claims_are_not_allocated(change):
    with refused("damaged"):
        load_model(rewritten(change))


values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**70) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "dict", "values", "size"]), inner, max_size=2)
    ),
    max_leaves=5,
)


@given(st.data(), values)
def test_any_change_to_a_header_gives_a_model_or_a_clear_error(data, value):
    def change(holder):
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if isinstance(holder[key], dict | list) and holder[key] and data.draw(st.integers(0, 4)):
            return change(holder[key])
        holder[key] = value

    with contextlib.suppress(UsageError):
        assert isinstance(load_model(rewritten(change)).network, torch.nn.Module)


@given(st.integers(0, 3000), st.binary(min_size=1, max_size=9))
def test_any_bytes_in_a_checkpoint_are_noticed(place, junk):
    whole = next((RUN / "checkpoints").iterdir()).read_bytes()
    Path("c.safetensors").write_bytes(whole[:place] + b"\xff" + junk + whole[place + len(junk) + 1 :])
    with refused():
        read_checkpoint(Path("c.safetensors"))


states = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
    | st.frozensets(st.integers()),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.integers() | st.sampled_from(["tensor", "values"]), inner)
    ),
    max_leaves=8,
)


@given(states)
def test_state_comes_back_as_it_went(state):
    assert decode(json.loads(json.dumps(encode(state, {}, "state"))), {}) == state
