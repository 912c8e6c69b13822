import collections
import contextlib
import gzip
import importlib
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import preprocessing
from support import assert_same, blobs, mlp, refused, small_run, watch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from trainer import Preprocessor, UsageError, export_model, load_model
from trainer.data import array_preparation
from trainer.data.array_files import read_array
from trainer.data.input_spec import InputSpec
from trainer.data.prepare import prepare
from trainer.models.model import Model
from trainer.preprocessors import Impute, Normalise, OneHot, Permute, Shuffle, Standardise
from trainer.scorers import Accuracy


def through(step, x, other=None):
    x, other = torch.as_tensor(x), torch.as_tensor(x if other is None else other)
    prepared = prepare(
        {"train": (x, torch.zeros(len(x))), "other": (other, torch.zeros(len(other)))}, [step], InputSpec(), 0
    )
    return prepared.sets["other"].inputs


def test_normalise_is_exact_at_its_ends_and_safe_on_a_constant():
    assert through(Normalise(0, 10, to=(-1, 1)), [[0.0], [5], [10]]).tolist() == [[-1], [0], [1]]
    x = torch.tensor([[0.3, 7, 9], [0.7, 7, 1]])
    assert through(Normalise(to=(0.1, 0.9), per_feature=True), x).equal(
        torch.tensor([[0.1, 0.1, 0.9], [0.9, 0.1, 0.1]])
    )
    assert through(Normalise([0, 1], [14, 5], features=[1, 2]), x)[:, 1:].tolist() == [[0.5, 2], [0.5, 0]]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(Standardise(), preprocessing.StandardScaler()), (Normalise(per_feature=True), preprocessing.MinMaxScaler())],
)
def test_scaling_is_scikit_learns_and_fitted_on_the_training_rows(ours, theirs):
    x, other = 100 + 5 * blobs()[0], blobs(9, 1)[0]
    x[:, 0] = 0.1
    np.testing.assert_allclose(
        through(ours, x, other), theirs.fit(x.double()).transform(other.double()), rtol=1e-5, atol=1e-6
    )


def test_one_hot_is_right_at_every_time_step():
    x = torch.tensor([[[9.0, 2, 8], [7, 5, 6]], [[1, 5, 2], [3, 2, 4]]])
    assert through(OneHot(features=1), x).tolist() == [[[9, 1, 0, 8], [7, 0, 1, 6]], [[1, 0, 1, 2], [3, 1, 0, 4]]]
    assert through(OneHot([5, 3], "zeros", features=1), x)[0, :, 1:3].tolist() == [[0, 0], [1, 0]]
    with refused("the value '2'", "5, 3"):
        through(OneHot([5, 3], features=1), x)


def test_impute_and_permute():
    x = torch.tensor([[1.0], [1], [3], [7], [float("nan")]])
    steps = [Impute(), Impute("median"), Impute("most_frequent"), Impute(value=-1)]
    assert [through(step, x)[-1].item() for step in steps] == [3, 2, 1, -1]
    images = torch.randn(2, 3, 4, 5)
    assert through(Permute([2, 0, 1]), images).equal(images.permute(0, 3, 1, 2))
    with refused("row 4, element 0", "missing"):
        through(Standardise(), x)


def test_shuffle_is_seeded_unbiased_and_keeps_pairs():
    rows, orders = torch.arange(3.0), collections.Counter()
    for seed in [*range(600), 0]:
        data = prepare({"train": (rows[:, None], rows)}, [Shuffle()], InputSpec(), seed).sets["train"]
        assert data.inputs[:, 0].equal(data.targets)
        orders[tuple(data.targets.tolist())] += 1
    assert len(orders) == 6 and min(orders.values()) > 70


def test_a_split_is_seeded_stratified_disjoint_and_not_fitted_on():
    x, y = torch.arange(100.0)[:, None], (torch.arange(100) >= 90).long()

    def split(seed, steps=()):
        return prepare({"train": (x, y), "validation": 0.2, "test": 0.1}, steps, InputSpec(), seed).sets

    sets = split(0)
    assert [data.targets.bincount().tolist() for data in sets.values()] == [[63, 7], [18, 2], [9, 1]]
    assert torch.cat([data.inputs for data in sets.values()]).sort(0).values.equal(x)
    assert split(0)["test"].inputs.equal(sets["test"].inputs) and not split(1)["test"].inputs.equal(sets["test"].inputs)
    assert split(0, [Standardise()])["train"].inputs.mean().abs() < 1e-6
    with refused("split = 20"):
        prepare({"train": (x, y), "validation": 20}, (), InputSpec(), 0)


class Centre(Preprocessor):
    def fit(self, values):
        self.middle = values.median(0).values

    def transform(self, values):
        return values - self.middle


def test_a_users_preprocessor_is_saved_with_the_model_but_never_imported_from_it():
    run = small_run(preprocess=[Centre(), Standardise(features=[0])], out="run")
    run.fit(epochs=1)
    expected = run.registry["network.self"](run.registry["data.validation.self"].inputs).softmax(1)
    torch.testing.assert_close(load_model("run", preprocess=[Centre()]).predict(blobs(21, 1)[0]).values, expected)
    with refused("your own preprocessor Centre"):
        load_model("run")


def idx(values, code):
    return bytes([0, 0, code, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape) + values.tobytes()


def test_idx_files():
    values = np.arange(-3, 21).reshape(2, 3, 4).astype(">i2")
    Path("a").write_bytes(idx(values, 0x0B)), Path("a.gz").write_bytes(gzip.compress(idx(values, 0x0B)))
    assert read_array(Path("a")).tolist() == read_array(Path("a.gz")).tolist() == values.tolist()
    for content, message in [
        (idx(values, 0x0B)[:-1], "cut short"),
        (b"\0\0\x08\x02" + b"\xff" * 8, "the limit"),
        (b"a,b", "not an IDX"),
    ]:
        Path("a").write_bytes(content)
        with refused(message):
            read_array(Path("a"))


@given(
    st.sampled_from(["a", "a.gz", "a.npy"]),
    st.sampled_from([b"", b"\0\0\x08\x01\0\0\0", b"\0\0\x0d\x03", b"\x93NUMPY\x01\0", b"\x1f\x8b\x08"]),
    st.binary(max_size=30),
)
def test_any_bytes_give_an_array_or_a_clear_error(name, head, rest):
    Path(name).write_bytes(head + rest)
    with contextlib.suppress(UsageError):
        assert read_array(Path(name)).nbytes <= len(rest)


def test_a_large_npy_file_stays_on_disk(monkeypatch):
    x, y = blobs()
    np.save("x.npy", x.numpy())
    runs = []
    for limit in (10**9, 10):
        monkeypatch.setattr(array_preparation, "MAX_IN_MEMORY", limit)
        runs.append(
            small_run(
                data={"train": (read_array(Path("x.npy")), y), "validation": (x, y)},
                preprocess=[Standardise()],
                engine="torch",
            )
        )
        runs[-1].fit(epochs=2)
    assert not hasattr(runs[1].registry["data.train.self"], "inputs")
    assert_same(*runs)


class Dicts(TensorDataset):
    def __getitem__(self, row):
        return dict(zip(("features", "label"), super().__getitem__(row), strict=True))


class Rows(IterableDataset):
    def __iter__(self):
        return zip(*blobs(), strict=True)


X, Y = blobs()
FORMS = {
    "numpy": (X.double().numpy(), Y.numpy().astype(np.uint8)),
    "dict": {"x": X, "y": Y},
    "dataset": TensorDataset(X, Y),
    "dicts": Dicts(X, Y),
    "loader": DataLoader(TensorDataset(X, Y), 10),
    "sampled loader": DataLoader(TensorDataset(X, Y), 10, sampler=range(50)),
    "iterable dataset": Rows(),
    "list": list(zip(X.split(10), Y.split(10), strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_trains_alike(form):
    runs = [
        small_run(data={"train": data, "validation": data}, shuffle=False, engine="torch", accumulate=2)
        for data in ((X, Y), FORMS[form])
    ]
    ends = watch(runs[1], phase="gradients", every="3 steps" if form == "iterable dataset" else "1 epoch")
    summaries = [run.fit(epochs=2) for run in runs]
    assert_same(*runs)
    assert ends == [2, 5] and summaries[0]["scores.validation.loss"] == summaries[1]["scores.validation.loss"]


def test_several_inputs_are_passed_as_arguments_or_by_name():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = mlp()

        def forward(self, a, b):
            return self.inner(torch.cat([a, b], 1))

    runs = [
        small_run(Two(), data={"train": data})
        for data in ((X[:, :2], X[:, 2:], Y), {"b": X[:, 2:], "a": X[:, :2], "labels": Y})
    ]
    assert runs[0].fit(epochs=1)["train.epoch_loss"] == runs[1].fit(epochs=1)["train.epoch_loss"]


def test_a_generator_lasts_one_epoch():
    run = small_run(data={"train": (batch for batch in FORMS["list"])})
    with refused("only once"):
        run.fit(epochs=2)
    assert run.registry["run.step"] == 5


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_data_frames_are_matched_by_column_name(library):
    frames = importlib.import_module(library)
    columns = {"a": X[:, 0].numpy(), "b": X[:, 1].numpy(), "kind": ["p", "q"] * 25}
    frame, backwards = frames.DataFrame(columns), frames.DataFrame(dict(reversed(columns.items())))
    data = {"validation": (backwards, Y), "train": (frame, frames.Series(Y.numpy()))}
    (run := small_run(mlp(width=4), data=data, out="run")).fit(epochs=1)
    assert run.registry["data.validation.self"].inputs.equal(run.registry["data.train.self"].inputs)
    model = load_model("run")
    assert model.predict(backwards).values.equal(model.predict(frame).values)
    with refused("lacks the training data's column 'b'"):
        model.predict(frame[["a", "kind"]])


def test_a_network_that_returns_a_tuple_trains_on_float64_samples_scores_and_predicts():
    class Both(nn.Sequential):
        def forward(self, x):
            return super().forward(x), x

    runs = [
        small_run(network, data={"train": data, "validation": data}, engine="torch", out=out)
        for network, data, out in ((mlp(), (X, Y), "a"), (Both(*mlp()), TensorDataset(X.double(), Y), "b"))
    ]
    for run in runs:
        run.add_scorer(Accuracy())
        run.fit(epochs=1)
    assert runs[0].validate() == runs[1].validate()
    assert load_model("b", Both(*mlp())).predict(X).labels == load_model("a").predict(X).labels
    with refused("one sample"):
        load_model("a").predict(X[0])


class InPairs(nn.Linear):
    def forward(self, rows):
        return super().forward(rows.view(-1, 2)).view(-1, 6)


def test_a_network_may_view_its_preprocessed_rows_also_in_an_export():
    x, y = torch.randn(20, 4), torch.arange(20) % 6
    run = small_run(InPairs(2, 3), data={"train": (x, y)}, preprocess=[Standardise(features=[0, 2])])
    run.fit(steps=2)
    export_model(model := Model.of(run.registry), "m.pt2", "torch")
    torch.testing.assert_close(torch.export.load("m.pt2").module()(x), model.predict(x).values)
