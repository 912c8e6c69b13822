"""scikit-learn estimators. With no arguments they train the recipe of `trainer init --from`."""

import copy
import dataclasses
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from torch import nn

from trainer.config.recipe import Job, recipe
from trainer.config.spec import folded_set, one_fold, read_spec
from trainer.core.errors import UsageError
from trainer.core.log import logger, quietly
from trainer.core.names import listed
from trainer.data.prepare import is_frame
from trainer.data.source import Column, Schema, Source
from trainer.data.survey import Surveyor
from trainer.data.tables import Frame
from trainer.data.targets import rounded
from trainer.facade import Trainer
from trainer.models.ensemble import Ensemble
from trainer.models.model import Model

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_random_state, multiclass, validation
except ImportError as error:
    raise ImportError("trainer.estimators needs scikit-learn; run: pip install scikit-learn") from error

__all__ = ["Classifier", "Regressor"]
_FEWEST_FOR_FOLDS = 100  # different rows; with fewer, a fold would lack whole cases


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """`layers` are the hidden ones, as a config has them. `module` is a whole network, and is copied for each fold.

    `scorers` are by name, and `overrides` are values of the config by dotted key, such as `{"optimizer.lr": 0.01}`.
    """

    def __init__(
        self,
        *,
        layers: Sequence[Mapping[str, Any]] | None = None,
        module: Any = None,
        epochs: int | None = None,
        lr: float | None = None,
        batch_size: int | None = None,
        folds: int | None = None,
        hooks: Sequence[Any] = (),
        scorers: Mapping[str, Any] | None = None,
        overrides: Mapping[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.layers, self.module, self.epochs, self.lr, self.batch_size = layers, module, epochs, lr, batch_size
        self.folds, self.hooks, self.scorers, self.overrides = folds, hooks, scorers, overrides
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _checked(self, X: Any, y: Any = "no_validation", **options: Any) -> Any:
        """A frame whose columns have names keeps its types, and anything else becomes an array of numbers."""
        if is_frame(X) and all(isinstance(name, str) for name in X.columns):
            found = validation.validate_data(self, X, y, skip_check_array=True, reset=options.pop("reset", True))
            if isinstance(y, str):
                return X
            return X, validation.check_X_y(np.zeros((len(X), 1)), found[1], **options)[1]
        return validation.validate_data(self, X, y, ensure_all_finite="allow-nan", dtype=np.float32, **options)

    def _source(self, X: Any) -> Source:
        if isinstance(X, np.ndarray):
            return Source(X, None, Schema([Column(str(position)) for position in range(X.shape[1])]))
        frame = Frame(X)
        survey = Surveyor(frame, frame.open(()), keeps_numbers=True).survey((), (), None, None)
        if left_out := [f"{each.name} ({each.role})" for each in survey.findings if not each.column]:
            logger.warning(f"left out the columns {listed(left_out)}")
        typed = [name for name in X.columns if str(X[name].dtype).lower().startswith(("categor", "enum"))]
        keys = survey.keys | {"categories": [*survey.keys.get("categories", ()), *typed], "unknown": "zeros"}
        return Frame(X, **keys).read(None)

    def _fit(self, X: Any, y: NDArray[Any], sample_weight: Any, kind: str, outputs: int) -> Self:
        if odd := [key for key in self.overrides or () if key.partition(".")[0] == "data"]:
            raise UsageError(
                f"overrides has {odd[0]}, but the data is what fit is given; choose X's columns, or set folds"
            )
        weights = validation._check_sample_weight(sample_weight, y, ensure_non_negative=True)
        if not weights.any():
            raise ValueError("every sample_weight is zero; give some samples a weight")
        with quietly(said := set[str]()):
            source = _merged(self._source(X), y, weights)
        assert source.schema
        source.schema.labels = None if kind == "numbers" else self.classes_.tolist()
        spec = read_spec(
            self._tables(source, Job(len(source.inputs), source.schema.columns, outputs, kind)), self.overrides or {}
        )
        members, summaries = [], []
        for fold in range(found[1] if (found := folded_set(spec)) else 1):
            with quietly(said):
                run = Trainer.from_config(one_fold(spec, fold + 1))
                run.remove_hook("progress")
                for hook in copy.deepcopy(self.hooks):
                    run.add_hook(hook)
                for name, scorer in copy.deepcopy(self.scorers or {}).items():
                    run.add_scorer(scorer, "validation" if "data.validation" in run.registry else "train", name)
                summaries.append(run.fit())
            members.append(Model.of(run.registry))
            members[
                -1
            ].network.cpu().double().eval().zero_grad()  # so that a row's result does not depend on the others
        self.model_ = Ensemble(members)
        keys = [key for key, value in summaries[0].items() if key.startswith("scores.") and isinstance(value, float)]
        self.scores_ = {key: float(np.mean(np.array([each[key] for each in summaries], float))) for key in keys}
        return self

    def _tables(self, source: Source, job: Job) -> dict[str, Any]:
        if self.module is not None and self.layers is not None:
            raise UsageError("it has both layers and module; keep one")
        if self.module is not None and job.kind == "binary":
            job = dataclasses.replace(job, kind="classes")
        tables = tomllib.loads(recipe(job))
        tables["data"] = {"train": {"type": lambda: source}, "validation": tables.get("data", {}).get("validation")}
        tables["data"]["validation"] = {"folds": self.folds} if self.folds else tables["data"]["validation"]
        if self.folds == 1 or (self.folds is None and job.rows < _FEWEST_FOR_FOLDS):
            del tables["data"]["validation"]
            tables = {name: each for name, each in tables.items() if name not in ("scorers", "validations", "hooks")}
        state = self.random_state
        seed = int(state if isinstance(state, int | np.integer) else check_random_state(state).randint(2**31))
        given = {"epochs": self.epochs, "batch_size": self.batch_size, "seed": seed}
        tables["run"] |= {key: value for key, value in given.items() if value is not None}
        tables["optimizer"] |= {} if self.lr is None else {"lr": self.lr}
        if self.layers is not None:
            tables["layers"][2:-1] = [dict(layer) for layer in self.layers]
        if self.module is not None:  # it gets one input for each number, whatever the fold
            tables["layers"] = [{"name": "module", "type": self.module}]
            targets = [step for step in tables["preprocess"] if step.get("on") == "targets"]
            tables["preprocess"] = [{"type": "impute"}, {"type": "standardise"}, *targets]
            del tables["optimizer"]["groups"]
            if source.schema and isinstance(self.module, nn.Module):
                source.schema.unknown = "error"
        return tables

    def _values(self, X: Any) -> NDArray[np.float64]:
        validation.check_is_fitted(self)
        X, schema = self._checked(X, reset=False), self.model_.preprocess.schema
        if not hasattr(self, "feature_names_in_"):
            X = np.asarray(X, np.float32)
        elif isinstance(X, np.ndarray) and schema:
            X = pl.DataFrame(X, list(self.feature_names_in_), orient="row")
        return self.model_.predict(X).values.double().numpy()


def _merged(source: Source, y: NDArray[Any], weights: NDArray[Any]) -> Source:
    """Equal rows become one with their summed weight. So no row is in two folds, and a weight of 2 is the row twice."""
    kept = weights > 0
    x, y = source.inputs[kept] + np.float32(0), y[kept]
    rows = np.ascontiguousarray(np.hstack([np.where(np.isnan(x), np.nan, x), y.reshape(len(y), -1)]))
    _, first, place = np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    summed = np.bincount(place, weights[kept]).astype(np.float32)
    return dataclasses.replace(source, inputs=x[first], targets=y[first], weights=summed if np.ptp(summed) else None)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    __doc__ = _Estimator.__doc__

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._checked(X, y)
        multiclass.check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class; a classifier needs two or more")
        return self._fit(
            X, codes, sample_weight, "binary" if len(self.classes_) == 2 else "classes", len(self.classes_)
        )

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        values = self._values(X)
        return np.hstack([1 - values, values]) if values.shape[1] == 1 else values

    def predict(self, X: Any) -> NDArray[Any]:
        shares, cut = self.predict_proba(X), self.model_.threshold
        return self.classes_[shares.argmax(1) if cut is None else (shares[:, 1] > cut).astype(int)]  # type: ignore[no-any-return]


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    __doc__ = _Estimator.__doc__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._checked(X, y, multi_output=True, y_numeric=True)
        self._is_flat, y = y.ndim == 1, rounded(np.asarray(y, np.float64).reshape(len(y), -1))
        return self._fit(X, y, sample_weight, "numbers", y.shape[1])

    def predict(self, X: Any) -> NDArray[np.float64]:
        values = self._values(X)
        return values.ravel() if self._is_flat else values
