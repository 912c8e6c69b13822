import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, load_wine
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from trainer import export_model, hooks, scorers
from trainer.estimators import Classifier, Regressor


@parametrize_with_checks([Classifier(folds=1), Regressor(folds=1)])  # one network each, for speed
@pytest.mark.long
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_recipe_is_about_as_good_as_least_squares_where_that_is_right():
    x, new, y, truth = train_test_split(*load_diabetes(return_X_y=True), random_state=1)
    assert Regressor().fit(x, y).score(new, truth) > LinearRegression().fit(x, y).score(new, truth) - 0.06


def test_a_pipeline_is_searched():
    pipeline = make_pipeline(StandardScaler(), PCA(5), Classifier(epochs=20, folds=1))
    search = GridSearchCV(pipeline, {"classifier__lr": [1e-6, 1e-2]}, cv=2).fit(*load_wine(return_X_y=True))
    assert search.best_params_ == {"classifier__lr": 1e-2} and search.best_score_ > 0.85


def test_a_frame_keeps_its_types_and_the_model_pickles_and_exports():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"colour": random.choice(["red", "blue", None], 300), "size": random.random(300)})
    frame["shop"], frame["id"] = pd.Categorical(random.integers(0, 12, 300)), [f"row {n}" for n in range(300)]
    y = np.where((frame["colour"] == "red") | (frame["shop"] == 7), "buy", "pass")
    fitted = Classifier(folds=2, scorers={"brier": scorers.Brier()}, hooks=[hooks.Threshold()]).fit(frame, y)
    assert (
        pickle.loads(pickle.dumps(fitted)).score(frame, y) > 0.98 and fitted.scores_["scores.validation.brier"] < 0.05
    )
    assert [len(each.categories or ()) for each in fitted.model_.preprocess.schema.columns] == [2, 0, 12]
    export_model(fitted.model_, "m.pt2", "torch")
    with pytest.raises(ValueError, match="feature names"):
        fitted.predict(frame.drop(columns="size"))


def test_a_module_or_layers_of_your_own_are_trained_and_left_as_they_were():
    (x, y), module = load_wine(return_X_y=True), nn.Linear(13, 3)
    before = module.weight.clone()
    assert Classifier(module=module, lr=0.03, folds=2).fit(x, y).score(x, y) > 0.95 and module.weight.equal(before)
    fitted = Classifier(
        layers=[{"name": "mine", "type": "dense", "size": 7}], folds=1, overrides={"loss.weight": "balanced"}
    ).fit(x, y)
    assert fitted.model_.members[0].network.out.in_features == 7


def test_a_counting_column_is_kept_the_model_has_the_labels_and_settings_for_data_are_refused():
    frame, y = pd.DataFrame({"dose": np.arange(60)}), np.repeat(["low", "high"], 30)
    assert Classifier().fit(frame, y).model_.predict({"dose": [1, 58]}).labels == ["low", "high"]
    with pytest.raises(ValueError, match="data.validation.refit"):
        Classifier(overrides={"data.validation.refit": 2}).fit(frame, y)
