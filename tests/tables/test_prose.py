"""Columns of prose, and sparse matrices."""

import json
import unicodedata
import zlib

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.metrics import roc_auc_score
from support import command
from table_models import from_recipe, shop

from trainer import export_model
from trainer.data.tables.prose import tokens_of
from trainer.estimators import Classifier, Regressor

QUICK = ("run.epochs=6",)


def labelled(rows, seed=0):
    frame, is_pleased = shop(rows, seed)
    return frame.assign(y=np.where(is_pleased, "yes", "no"))


def test_the_tokens_are_those_of_the_documented_rule():
    wanted = ["good", "tea", "good tea", "#<goo", "#good", "#ood>", "#<tea", "#tea>"]
    assert tokens_of("GOOD, ｔｅａ!", 99) == [1 + zlib.crc32(each.encode()) % (2**20 - 1) for each in wanted]  # noqa: RUF001


@given(st.text(), st.integers(1, 40))
def test_any_text_gives_different_tokens_that_float32_can_hold(text, slots):
    tokens = tokens_of(text, slots)
    assert len(set(tokens)) == len(tokens) <= slots
    assert all(0 < each < 2**20 for each in tokens)


WORDS = st.sampled_from(["a", "tea", "teas", "x_1", "café", "straße", "हिन्दी", "茶", "🙂"])


@given(st.lists(st.tuples(WORDS, st.sampled_from([" ", ", ", "\n", "'", "\u00a0"])), max_size=6), st.integers(1, 40))
def test_a_text_has_the_tokens_of_the_words_that_it_was_made_of(pieces, slots):
    words = [word.casefold() for word, _ in pieces]
    pairs = [f"{words[at]} {words[at + 1]}" for at in range(len(words) - 1)]
    parts = ["#" + f"<{word}>"[at : at + 4] for word in words for at in range(len(word) - 1)]
    wanted = [1 + zlib.crc32(each.encode()) % (2**20 - 1) for each in dict.fromkeys(words + pairs + parts)]
    text = unicodedata.normalize("NFD", "".join(word.upper() + gap for word, gap in pieces))
    assert tokens_of(text, slots) == wanted[:slots]


@pytest.mark.long
def test_prose_is_found_and_learnt_and_an_export_gives_the_same():
    model = from_recipe(labelled(500), "--shuffled", settings=QUICK)
    test = labelled(200, seed=1)
    test.loc[3, "review"] = None
    predicted = model.predict(test).values
    assert roc_auc_score(test.y == "yes", predicted) > 0.98

    export_model(model, "m.onnx", "onnx")
    about = {each.key: json.loads(each.value) for each in onnx.load("m.onnx").metadata_props}
    assert about["units"] == {"weight": "kg"}
    assert about["outputs"] == {
        "predictions": ["probability_yes"],
        "probabilities": ["probability_no", "probability_yes"],
    }
    slots = about["texts"]["review"]
    inputs = {
        "inputs": np.stack([test["size"], test.weight.str.removesuffix(" kg").astype(float)], 1).astype(np.float32),
        "categories": np.stack([test[name].map(values.index) for name, values in about["categories"].items()], 1),
        "dates": test[["day"]].to_numpy().astype("datetime64[s]").astype(np.float64),
        "texts": np.array([(tokens_of(each, slots) + [0] * slots)[:slots] for each in test.review.fillna("")]),
    }
    one, both = onnxruntime.InferenceSession("m.onnx").run(["predictions", "probabilities"], inputs)
    torch.testing.assert_close(torch.from_numpy(one), predicted, atol=1e-4, rtol=0)
    test.to_csv("test.csv", index=False)
    command("predict", "job/run", "test.csv", "--out", "p.csv")
    np.testing.assert_allclose(both, pd.read_csv("p.csv")[about["outputs"]["probabilities"]], atol=1e-4)


def test_prose_that_says_nothing_scores_as_noise():
    frame = labelled(500)[["review"]].assign(y=np.random.default_rng(5).integers(0, 2, 500))
    from_recipe(frame, settings=QUICK)
    with open("job/run/summary.json") as file:
        assert json.load(file)["scores.validation.auc"] == pytest.approx(0.5, abs=0.08)


def test_short_texts_are_prose_when_the_user_says_so():
    frame = labelled(60).assign(review=lambda each: each.review.str[:9])
    frame.to_csv("t.csv", index=False)
    assert "review   text" in command("init", "--from", "t.csv", "--target", "y", "--text", "review", "a").stdout
    assert "also the target" in command("init", "--from", "t.csv", "--target", "y", "--text", "y", "b", code=2).stderr


@pytest.mark.parametrize("form", ["frame", "narrow", "wide"])
def test_the_estimators_learn_from_prose_and_from_sparse_matrices(form):
    train, test = labelled(400), labelled(200, seed=1)
    vectorizer = HashingVectorizer(n_features=2**20 if form == "wide" else 500)
    x, later = (each[["review"]] if form == "frame" else vectorizer.transform(each.review) for each in (train, test))
    classifier = Classifier(folds=2, epochs=8).fit(x, train.y)
    assert classifier.score(later, test.y) > 0.9


def test_the_values_of_a_wide_sparse_matrix_count():
    random = np.random.default_rng(0)
    amounts = random.normal(size=600)
    x = sparse.hstack([amounts[:, None], sparse.random(600, 5000, 0.0005, random_state=0)]).tocsc()
    regressor = Regressor(folds=2).fit(x[:500], 3 * amounts[:500])
    assert regressor.score(x[500:], 3 * amounts[500:]) > 0.9
    np.testing.assert_allclose(regressor.predict(x[500:].toarray()), regressor.predict(x[500:]))


@pytest.mark.parametrize(("one", "other"), [("बुरा", "बारी"), ("ดี", "ดู"), ("👍", "👎"), ("好", "坏")])
def test_words_that_differ_in_a_mark_or_a_sign_have_different_tokens(one, other):
    assert tokens_of(one, 1) != tokens_of(other, 1)
