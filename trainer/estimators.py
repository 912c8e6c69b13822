"""scikit-learn estimators. With no arguments they train the recipe of `trainer init --from`."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from torch import nn

from trainer.config.recipe import TableProblem, recipe_tables
from trainer.config.spec import RunSpec, find_folded_set, one_fold, read_spec
from trainer.core.errors import UsageError
from trainer.core.log import logger, only_new_warnings
from trainer.core.names import listed
from trainer.data.conversion import is_frame
from trainer.data.long_numbers import long_columns
from trainer.data.schema import Column, Schema
from trainer.data.source import Source
from trainer.data.sparse_rows import SparseRows
from trainer.data.splitting.copies import find_copies
from trainer.data.splitting.keys import split_keys
from trainer.data.survey.split_choice import SplitChoice
from trainer.data.survey.surveyor import Surveyor
from trainer.data.survey.target_survey import is_skewed
from trainer.data.tables.reader import FrameReader
from trainer.experiments.cross_fitting import CrossFit
from trainer.experiments.refit_settings import best_length, mean_threshold, refit_settings
from trainer.experiments.shared_state import SharedStateDetector
from trainer.facade import Trainer
from trainer.hooks.stopping import EarlyStop
from trainer.hooks.threshold import Threshold
from trainer.models.ensemble import Ensemble
from trainer.models.model import Model

try:
    from scipy import sparse
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_random_state, multiclass, validation
except ImportError as error:
    raise ImportError("trainer.estimators needs scikit-learn; run: pip install scikit-learn") from error

__all__ = ["Classifier", "Regressor"]
_MOST_DENSE_COLUMNS = 1000  # A wider sparse matrix goes into an embedding bag.
_MIN_ROWS_FOR_FOLDS = 100  # With fewer distinct rows than this, a fold would lack whole cases.


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """A neural network for a table, which is trained on folds and predicts with their mean.

    `layers` are the hidden ones, as a config has them. `module` is a whole network, and is copied for each fold.
    `scorers` are by name, and `overrides` are values of the config by dotted key, such as `{"optimizer.lr": 0.01}`.
    With `allow_shift`, it predicts even if a whole column has gone empty or seems to be in another unit.
    A date or a repeated identifier in a data frame decides the folds, unless `shuffled` or `fit` is given `groups`.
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
        allow_shift: bool = False,
        shuffled: bool = False,
    ) -> None:
        self.layers = layers
        self.module = module
        self.epochs = epochs
        self.lr = lr
        self.batch_size = batch_size
        self.folds = folds
        self.hooks = hooks
        self.scorers = scorers
        self.overrides = overrides
        self.random_state = random_state
        self.allow_shift = allow_shift
        self.shuffled = shuffled

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def _validate(self, X: Any, y: Any = "no_validation", **options: Any) -> Any:
        """Runs scikit-learn's checks. A frame with named columns keeps its types, and all else becomes an array."""
        if is_frame(X) and all(isinstance(name, str) for name in X.columns):
            found = validation.validate_data(self, X, y, skip_check_array=True, reset=options.pop("reset", True))
            if isinstance(y, str):
                return X
            return X, validation.check_X_y(np.zeros((len(X), 1)), found[1], **options)[1]
        if getattr(X, "ndim", 2) == 1 and hasattr(X, "to_frame"):
            raise ValueError("X is one column; give it as a data frame, such as X.to_frame()")
        return validation.validate_data(
            self, X, y, accept_sparse="csr", ensure_all_finite="allow-nan", dtype=[np.float64, np.float32], **options
        )

    def _read_features(self, X: Any, groups: Any) -> tuple[Source, SplitChoice | None]:
        """Returns the features, and the groups or times that folds are cut by."""
        split = None
        if groups is not None and not (isinstance(groups, str) and is_frame(X)):
            split = SplitChoice("group", "groups", split_keys("group", groups, None, X.shape[0]))
        self._sparse_rows = None
        if sparse.issparse(X) and X.shape[1] > _MOST_DENSE_COLUMNS and self.module is None:
            self._sparse_rows = SparseRows(X)
            return Source(self._sparse_rows(X).reshape(X.shape[0], -1), None), split
        X = X.toarray() if sparse.issparse(X) else X
        if isinstance(X, np.ndarray):
            columns = [Column(str(position)) for position in range(X.shape[1])]
            long = tuple(map(str, long_columns(X))) if X.dtype == np.float64 else ()
            return Source(X if long else X.astype(np.float32, copy=False), None, Schema(columns, long=long)), split
        frame = FrameReader(X)
        survey = Surveyor(frame, frame.open(()), keeps_numbers=True).survey(
            (),
            split_by=("group", groups) if isinstance(groups, str) else None,
            shuffled=self.shuffled or bool(split) or self.folds == 1,
        )
        if survey.split and survey.split.is_guessed:
            logger.info(f"{survey.split.describe()}; to choose for yourself, give groups or shuffled=True")
        if self.module is not None:  # It has no embedding bag.
            survey.keys["ignore"] = [*survey.keys.get("ignore", ()), *survey.keys.pop("text", ())]
        ignored = survey.keys.get("ignore", ())
        if left_out := [
            f"{each.name} ({each.role})" for each in survey.findings if not each.column or each.name in ignored
        ]:
            logger.warning(f"left out the columns {listed(left_out)}")
        categorical = [name for name in X.columns if str(X[name].dtype).lower().startswith(("categor", "enum"))]
        keys = survey.keys | {"categories": [*survey.keys.get("categories", ()), *categorical], "unknown": "zeros"}
        return FrameReader(X, **keys).read(None), split or survey.split

    def _fit(self, X: Any, y: NDArray[Any], sample_weight: Any, groups: Any, kind: str, outputs: int) -> Self:
        if data_keys := [key for key in self.overrides or () if key.partition(".")[0] == "data"]:
            raise UsageError(
                f"overrides has {data_keys[0]}, but the data is what fit is given; choose X's columns, or set folds"
            )
        weights = validation._check_sample_weight(sample_weight, y, ensure_non_negative=True)
        if not weights.any():
            raise ValueError("every sample_weight is zero; give some samples a weight")
        seen_warnings: set[str] = set()  # Each warning is shown only once.
        with only_new_warnings(seen_warnings):
            source, split = self._read_features(X, groups)
        source, split, has_folds = self._training_rows(source, y, weights, split)
        if source.schema:
            source.schema.labels = None if kind == "numbers" else self.classes_.tolist()
        else:
            source.inputs = source.inputs.reshape(len(source.inputs), 2, -1)
        # A module, or a loss of the user's choice, gives the target itself and not its logarithm.
        has_own_output = self.module is not None or any(
            key.partition(".")[0] in ("loss", "preprocess") for key in self.overrides or ()
        )
        has_tail = kind == "numbers" and not has_own_output and is_skewed(y[weights > 0], weights[weights > 0])
        problem = TableProblem(
            len(source.inputs), source.schema.columns if source.schema else (), outputs, kind, split, has_tail
        )
        self._train(read_spec(self._config_tables(source, problem, has_folds), self.overrides or {}), seen_warnings)
        return self

    def _training_rows(
        self, source: Source, y: NDArray[Any], weights: NDArray[Any], split: SplitChoice | None
    ) -> tuple[Source, SplitChoice | None, bool]:
        """Leaves out the rows without weight, and merges copies. Also returns whether there will be folds."""
        merged = _merge_duplicates(source, y, weights)
        has_folds = self.folds != 1 if self.folds else len(merged.inputs) >= _MIN_ROWS_FOR_FOLDS
        if not has_folds:
            return merged, None, False
        kept = weights > 0
        x = source.inputs[kept]
        y = y[kept]
        weights = weights[kept].astype(np.float32)
        if split is None and (len(merged.inputs) == len(x) or find_copies([x], [y]) is not None):
            return merged, None, True
        # Equal rows that are separate observations, or are in different groups, must stay free to be in any fold.
        source = dataclasses.replace(source, inputs=x, targets=y, weights=weights if np.ptp(weights) else None)
        if split:
            split = dataclasses.replace(split, keys=split.keys[kept])
        return source, split, True

    def _train(self, spec: RunSpec, seen_warnings: set[str]) -> None:
        """Trains each fold and any refits, and sets `model_` and `scores_`."""
        members, summaries, lengths = [], [], []
        shared = SharedStateDetector()
        name, count = find_folded_set(spec) or (None, 1)
        for fold in range(1, count + 1):
            with only_new_warnings(seen_warnings):
                run = self._make_run(one_fold(spec, fold), self.hooks)
                cross_fit = CrossFit(run.registry, name) if name else None
                shared.check(run)
                with shared.recording_changes(run):
                    summary = run.fit()
                if cross_fit and cross_fit.has_choices:
                    summary = summary | cross_fit.scores()
                summaries.append(summary)
            lengths.append(best_length(run.registry, name))
            members.append(Model.of(run.registry))
        refits = spec.tables["data"][name].get("refit") if name else None
        if refits:
            members = []  # The refits replace the folds' models.
            settings = refit_settings(run.registry, name, lengths)
            hooks = [hook for hook in self.hooks if not isinstance(hook, EarlyStop | Threshold)]
            for seed in range(run.registry["run.seed"], run.registry["run.seed"] + refits):
                with only_new_warnings(seen_warnings):
                    run = self._make_run(read_spec(one_fold(spec, "all"), settings | {"run.seed": seed}), hooks)
                    run.fit()
                members.append(Model.of(run.registry))
                members[-1].threshold = mean_threshold(summaries)
        for member in members:
            # In float64, a row's prediction does not depend on which other rows are in its batch.
            member.network.cpu().double().eval().zero_grad()
        self.model_ = Ensemble(members)
        keys = [key for key, value in summaries[0].items() if key.startswith("scores.") and isinstance(value, float)]
        self.scores_ = {key: float(np.mean(np.array([each[key] for each in summaries], float))) for key in keys}

    def _make_run(self, spec: RunSpec, hooks: Sequence[Any]) -> Trainer:
        run = Trainer.from_config(spec)
        run.remove_hook("progress")
        for hook in copy.deepcopy(hooks):
            run.add_hook(hook)
        for name, scorer in copy.deepcopy(self.scorers or {}).items():
            run.add_scorer(scorer, "validation" if "data.validation" in run.registry else "train", name)
        return run

    def _config_tables(self, source: Source, problem: TableProblem, has_folds: bool) -> dict[str, Any]:
        """Returns the recipe's config, with the data and this estimator's parameters in it."""
        if self.module is not None and self.layers is not None:
            raise UsageError("it has both layers and module; keep one")
        if self.module is not None and problem.kind == "binary":
            problem = dataclasses.replace(problem, kind="classes")
        tables = recipe_tables(problem)
        split = tables.get("data", {}).get("validation", {})
        if self.folds:
            split["folds"] = self.folds
        if problem.split:
            split[problem.split.kind] = np.where(problem.split.keys < 0, np.nan, problem.split.keys)
        tables["data"] = {"train": {"type": lambda: source}}
        if has_folds:
            tables["data"]["validation"] = split
        else:
            tables = {name: each for name, each in tables.items() if name not in ("scorers", "validations", "hooks")}
        state = self.random_state
        seed = int(state if isinstance(state, int | np.integer) else check_random_state(state).randint(2**31))
        given = {"epochs": self.epochs, "batch_size": self.batch_size, "seed": seed}
        tables["run"] |= {key: value for key, value in given.items() if value is not None}
        optimizers = tables["optimizers"]
        for table in optimizers.values() if self.lr is not None else ():
            table["lr"] = self.lr
        if self._sparse_rows:
            tables["layers"][0] |= {"type": "embedding_bag", "count": self._sparse_rows.count}
            tables["preprocess"] = [step for step in tables["preprocess"] if step.get("on") == "targets"]
        if self.layers is not None or self.module is not None:  # Muon's settings are for the recipe's own layers.
            tables["optimizer"] = tables.pop("optimizers")["adamw"] | {"lr": self.lr or 0.006, "weight_decay": 0.01}
        if self.layers is not None:
            tables["layers"][2:-1] = [dict(layer) for layer in self.layers]  # These are the recipe's hidden layers.
        if self.module is not None:  # A module gets one input for each number, whatever the fold.
            tables["layers"] = [{"name": "module", "type": self.module}]
            targets = [step for step in tables["preprocess"] if step.get("on") == "targets"]
            tables["preprocess"] = [{"type": "impute"}, {"type": "standardise"}, *targets]
            del tables["optimizer"]["groups"]
            if source.schema and isinstance(self.module, nn.Module):
                source.schema.unknown = "error"
        return tables

    def _predict_values(self, X: Any) -> NDArray[np.float64]:
        validation.check_is_fitted(self)
        X = self._validate(X, reset=False)
        schema = self.model_.preprocess.schema
        if sparse.issparse(X) and not self._sparse_rows:
            X = X.toarray()
        if self._sparse_rows:
            X = self._sparse_rows(X)
        elif not hasattr(self, "feature_names_in_"):
            X = np.asarray(X, np.float64)
        elif isinstance(X, np.ndarray) and schema:
            X = pl.DataFrame(X, list(self.feature_names_in_), orient="row")
        return self.model_.predict(X, allow_shift=self.allow_shift).values.double().numpy()


def _merge_duplicates(source: Source, y: NDArray[Any], weights: NDArray[Any]) -> Source:
    """Makes equal rows one with their summed weight, so that a weight of 2 is the same as the row twice."""
    kept = weights > 0
    # Rows are compared as bytes, so -0.0 must become 0.0, and every NaN the same NaN.
    x = source.inputs[kept] + np.float32(0)
    y = y[kept]
    rows = np.ascontiguousarray(np.hstack([np.where(np.isnan(x), np.nan, x), y.reshape(len(y), -1)]))
    _, first, inverse = np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    summed = np.bincount(inverse, weights[kept]).astype(np.float32)
    return dataclasses.replace(source, inputs=x[first], targets=y[first], weights=summed if np.ptp(summed) else None)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    __doc__ = _Estimator.__doc__

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Trains the model. `groups` is a value for each row, or the name of a column. Each group stays in one fold."""
        X, y = self._validate(X, y)
        multiclass.check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class; a classifier needs two or more")
        kind = "binary" if len(self.classes_) == 2 else "classes"
        return self._fit(X, codes, sample_weight, groups, kind, len(self.classes_))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        values = self._predict_values(X)
        return np.hstack([1 - values, values]) if values.shape[1] == 1 else values

    def predict(self, X: Any) -> NDArray[Any]:
        probabilities = self.predict_proba(X)
        threshold = self.model_.threshold
        codes = probabilities.argmax(1) if threshold is None else (probabilities[:, 1] > threshold).astype(int)
        return self.classes_[codes]  # type: ignore[no-any-return]


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    __doc__ = _Estimator.__doc__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Trains the model. `groups` is a value for each row, or the name of a column. Each group stays in one fold."""
        X, y = self._validate(X, y, multi_output=True, y_numeric=True)
        self._is_flat = y.ndim == 1
        y = np.asarray(y, np.float64).reshape(len(y), -1)
        if not long_columns(y, are_targets=True):
            y = y.astype(np.float32)
        return self._fit(X, y, sample_weight, groups, "numbers", y.shape[1])

    def predict(self, X: Any) -> NDArray[np.float64]:
        values = self._predict_values(X)
        return values.ravel() if self._is_flat else values
