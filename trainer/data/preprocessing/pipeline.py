"""Applies preprocessors in order, each to the features that it chose."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.core.containers import map_tensors
from trainer.core.devices import to_float64_device
from trainer.core.errors import UsageError, error_context
from trainer.core.feature_layout import FeatureBlocks
from trainer.core.names import snake_case
from trainer.data.input_spec import InputSpec
from trainer.data.long_numbers import column_lost_in_float32, long_columns
from trainer.data.old_formats import rules_for, upgrade_pipeline_state
from trainer.data.preprocessing.bins import Bins
from trainer.data.preprocessing.categorical import Codes, OneHot
from trainer.data.preprocessing.fitted_step import FittedStep, fit_step, is_built_in
from trainer.data.preprocessing.impute import Impute
from trainer.data.preprocessing.preprocessor import Preprocessor
from trainer.data.preprocessing.profiles import Profile, feature_ranges, profiles_of
from trainer.data.preprocessing.rearrangements import Rearrangement, Shuffle
from trainer.data.preprocessing.shift_check import ShiftCheck
from trainer.data.preprocessing.vocabulary import Vocabulary
from trainer.data.schema import Column, Schema
from trainer.data.tables.spellings import with_lookalikes
from trainer.storage.headers import FORMAT

_OPTIONAL_STATE = ("labels", "raw_range", "profile", "made_of", "codes", "bags")  # These are stored only if set.


class Pipeline:
    """The fitted preprocessing of a run or a saved model, as `preprocess.self`."""

    def __init__(
        self, schema: Schema | None = None, first_format: int = FORMAT, earlier: "Pipeline | None" = None
    ) -> None:
        """With an `earlier` one, `fit` keeps what that has learnt, and only adds new categories and tokens."""
        self.schema = schema
        self._earlier_steps = None if earlier is None else list(earlier._steps)
        self.first_format = first_format  # the format that its run was begun in; see old_formats.py
        self.long: list[str] = []  # the sides, "inputs" and "targets", that are preprocessed in float64
        self.sample_shape: tuple[int, ...] | None = None  # the shape of one input, before preprocessing
        self.labels: list[Any] | None = None  # the classes of a folder of pictures
        self.raw_range: list[list[float]] | None = None  # a table's lowest and highest values, before preprocessing
        self.profile: list[list[float]] | None = None  # more about each of those features; see shift_check.py
        self.made_of: list[str] | None = None  # the column behind each final feature, while they can be told apart
        # For a network that takes codes, these are the arguments `counts` and `bags` of its `columns` layer.
        self.codes: list[int] | None = None
        self.bags: list[list[int]] | None = None
        self.target_range: tuple[float, float] | None = None  # that of a single target, which only `fit` knows
        self._steps: list[FittedStep] = []
        self._used_categories: dict[str, list[int]] | None = None

    def named(self) -> dict[str, Preprocessor]:
        """Returns the preprocessors by the names that the registry gives them. A repeated one gets a number."""
        found: dict[str, Preprocessor] = {}
        for step in self._steps:
            repeats = sum(name.startswith(step.name) for name in found)
            found[f"{step.name}_{repeats + 1}" if repeats else step.name] = step.preprocessor
        return found

    @property
    def is_built_in(self) -> bool:
        return all(is_built_in(step.preprocessor) for step in self._steps)

    def find_long_numbers(
        self, inputs: Any, targets: Any, preprocessors: Sequence[Preprocessor], spec: InputSpec
    ) -> None:
        """Decides, before `fit` and from the arrays as they were given, which sides need float64."""
        if not rules_for(self.first_format).keeps_long_numbers:
            return
        if type(targets) is tuple:
            targets = targets[0]
        for side, values in (("inputs", inputs), ("targets", targets)):
            if not isinstance(values, Tensor | np.ndarray) or not values.ndim:
                continue
            if self._schema_has_long(side) or _has_long_numbers(side, values, preprocessors, spec):
                self.long.append(side)

    def _schema_has_long(self, side: str) -> bool:
        """True if the table's reader, which has seen all the rows, found long numbers on that side."""
        if not self.schema:
            return False
        long = set(self.schema.long)
        targets = set(self.schema.targets)
        return bool(long & targets if side == "targets" else long - targets)

    def spec_for(self, side: str, spec: InputSpec) -> InputSpec:
        """Returns the spec by which the arrays of "inputs" or "targets" are converted before preprocessing."""
        return replace(spec, dtype=torch.float64) if side in self.long else spec

    def _upcast(self, side: str, values: Any) -> Any:
        """Returns the values as float64 if that side has long numbers."""
        return to_float64_device(values).double() if side in self.long and isinstance(values, Tensor) else values

    def downcast(self, side: str, values: Any, dtype: torch.dtype, checks: bool) -> Any:
        """Gives preprocessed long numbers the network's type. With `checks`, it refuses to lose their digits."""
        if side not in self.long or dtype is torch.float64:
            return values
        if checks:
            self._check_fits_float32(side, _split_weights(values)[0])
        return map_tensors(lambda tensor: tensor.to(dtype) if tensor.dtype is torch.float64 else tensor, values)

    def _check_fits_float32(self, side: str, values: Any) -> None:
        # Without any step, numbers such as 0.99999999 are more likely to be rounding errors than measurements.
        least_size = 0 if self._steps_on(side) else 2
        if not isinstance(values, Tensor) or not (lost := column_lost_in_float32(values, least_size)):
            return
        position, typical = lost
        if side == "inputs":
            names = self.made_of or []
            remedy = '{ type = "standardise" }' + (", or list it in categories" if self.schema else "")
        else:
            names = self.schema.targets if self.schema else []
            remedy = '{ type = "standardise", on = "targets" }'
        name = names[position] if position < len(names) else f"{position} of the {side}"
        raise UsageError(
            f"column {name} lies near {typical:.7g}, and its values differ too little for float32's seven digits; "
            f"centre it in the preprocessing, as with {remedy}"
        )

    def fit(
        self,
        preprocessors: Sequence[Preprocessor],
        inputs: Tensor,
        targets: Any,
        takes_codes: bool = False,
    ) -> tuple[Tensor, Any]:
        """Fits each preprocessor on the result of those before it, and returns the final inputs and targets.

        Text that none of them encodes becomes one-hot or, if the network `takes_codes`, codes.
        """
        schema = self.schema
        is_typed = bool(schema and schema.is_typed)
        self.sample_shape = tuple(inputs.shape[1:])
        self._used_categories = None
        if schema and is_typed and inputs.ndim == 2:
            self.raw_range = feature_ranges(inputs)
            self.profile = profiles_of(inputs, schema.features)
        targets, weights = _split_weights(targets)
        if isinstance(targets, Tensor) and targets.is_floating_point() and targets.numel() == len(inputs):
            self.target_range = (float(targets.detach().min()), float(targets.detach().max()))
        values = {"inputs": self._upcast("inputs", inputs), "targets": self._upcast("targets", targets)}
        columns = {"inputs": schema.features if schema else None, "targets": None}

        def fit_next(preprocessor: Preprocessor) -> None:
            side = preprocessor.on
            with error_context(f"preprocess {snake_case(type(preprocessor).__name__)}"):
                if isinstance(preprocessor, Bins):
                    preprocessor._targets = values["targets"]
                earlier = self._earlier_steps
                found = fit_step(preprocessor, values[side], columns[side], is_typed, earlier)
                step, values[side], columns[side] = found
                if isinstance(preprocessor, Bins):
                    del preprocessor._targets
            if step:
                self._steps.append(step)

        for preprocessor in preprocessors:
            if not isinstance(preprocessor, Preprocessor):
                raise UsageError(f"preprocess takes instances of Preprocessor, not {preprocessor!r}")
            if not isinstance(preprocessor, Shuffle):
                fit_next(preprocessor)
        if schema and any(column.categories for column in columns["inputs"] or ()):
            fit_next(Codes() if takes_codes else OneHot(unknown="zeros" if schema.unknown == "zeros" else "error"))
        if texts := [column.source_name for column in columns["inputs"] or () if column.is_token]:
            if not takes_codes:
                raise UsageError(f'column {texts[0]} is prose; begin the network with a layer of type = "columns"')
            fit_next(Vocabulary())
        if self._earlier_steps:
            raise UsageError(f"the model that it starts from has the step {self._earlier_steps[0].name}; keep it")
        self._describe_features(columns["inputs"] or [], takes_codes)
        return values["inputs"], _join_weights(values["targets"], weights)

    def _describe_features(self, columns: list[Column], takes_codes: bool) -> None:
        self.made_of = [column.source_name for column in columns] or None
        self.codes = [0 if column.is_token else column.codes for column in columns] if takes_codes else None
        bags: dict[str, list[int]] = {}
        for position, column in enumerate(columns):
            if column.is_token:
                bags.setdefault(column.source_name, [position, 0, column.codes])[1] = position + 1
        self.bags = list(bags.values()) or None

    def inputs(self, values: Tensor, schema: Schema | None = None) -> Tensor:
        """Returns inputs as the network takes them. `schema` is that of the table which they came from."""
        if self._steps and tuple(values.shape[1:]) != self.sample_shape:
            self._check_shape(values)
        values = self._upcast("inputs", values)
        # A later table may have more categories than training's, and a step needs its list to read the positions.
        later = {column.name: column for column in schema.columns if column.categories} if schema else {}
        blocks = None  # From one step on some of a table's features to the next, they are not put together.
        for step in self._steps_on("inputs"):
            trained = step.preprocessor.columns
            step.preprocessor.columns = [later.get(each.name, each) if each.categories else each for each in trained]
            try:
                if values.ndim == 2 and not step.takes_all:
                    step.apply_in(blocks := blocks or FeatureBlocks(values))
                else:
                    values, blocks = step.transform(blocks.take() if blocks else values), None
            finally:
                step.preprocessor.columns = trained
        return blocks.take() if blocks else values

    def as_rows(self, values: Tensor) -> Tensor:
        """Lays preprocessed inputs out row by row, as a user's network may need. The steps keep features together."""
        is_by_feature = self._steps and values.ndim > 1 and (torch.compiler.is_exporting() or values.stride(-1) != 1)
        return values.contiguous() if is_by_feature else values

    def _check_shape(self, values: Tensor) -> None:
        """Raises if the samples' shape is not training's. Axes without features, such as time, may differ."""
        shape = self.sample_shape or ()
        first = next(iter(self._steps_on("inputs")), None)
        is_free = first is None or (
            values.ndim == len(shape) + 1 > 2
            and not isinstance(first.preprocessor, Rearrangement)
            and values.shape[first.preprocessor.axis] == first.width
        )
        if not is_free:
            raise UsageError(f"samples have shape {tuple(values.shape[1:])}, but training's had {shape}")

    def targets(self, values: Any) -> Any:
        """Returns targets as the loss takes them."""
        steps = self._steps_on("targets")
        if not steps:
            return values
        values, weights = _split_weights(values)
        for step in steps:
            values = step.transform(self._upcast("targets", values))
        return _join_weights(values, weights)

    def restore_inputs(self, values: Tensor) -> Tensor:
        """Returns preprocessed inputs in the user's units."""
        values = self._upcast("inputs", values)
        for step in reversed(self._steps_on("inputs")):
            values = step.apply(values, is_inverse=True)
        return values

    def restore_targets(self, values: Any) -> Any:
        """Returns targets or predictions in the user's units. One-hot ones stay so, since they are scores."""
        for step in reversed(self._steps_on("targets")):
            if isinstance(step.preprocessor, OneHot):
                break
            values = step.inverse(self._upcast("targets", values))
        return values

    def restore_quantiles(self, values: Tensor) -> Tensor:
        """Does the same for predictions whose last axis has quantiles, which sequences of targets may lack."""
        if values.ndim > 2 and any(step.width > 1 for step in self._steps_on("targets")):
            return torch.stack([self.restore_targets(each) for each in values.unbind(-1)], -1)
        return self.restore_targets(values)  # type: ignore[no-any-return]

    def one_hot_labels(self) -> list[Any] | None:
        """Returns the values that the columns stand for, if the last step has made one target one-hot."""
        last = next((step.preprocessor for step in reversed(self._steps_on("targets"))), None)
        if not isinstance(last, OneHot) or len(last.known) != 1:
            return None
        return [int(each) if isinstance(each, float) and each.is_integer() else each for each in last.known[0]]

    def _steps_on(self, side: str) -> list[FittedStep]:
        return [step for step in self._steps if step.preprocessor.on == side]

    def shift_check(self) -> ShiftCheck | None:
        """Returns a fresh check of one table against the training rows, if those were a table's."""
        if not (self.schema and self.raw_range):
            return None
        features = self.schema.features
        ranges = list(zip(*self.raw_range, strict=True))
        if self.profile:
            fields: list[Any] = [(*ends, *rest) for ends, rest in zip(ranges, self.profile, strict=True)]
            return ShiftCheck(features, [Profile(*each) for each in fields])
        # A model of format 2 has no profile. All that it knows of gaps is which features had none.
        complete = self._names_without_gaps()
        profiles = [
            Profile.from_range(low, high, gaps=float(column.name not in complete))
            for column, (low, high) in zip(features, ranges, strict=True)
        ]
        return ShiftCheck(features, profiles)

    def _names_without_gaps(self) -> set[str]:
        """Returns the features for which an `Impute` would have made an indicator, had training had any gap."""
        names = set()
        for preprocessor in self.named().values():
            if isinstance(preprocessor, Impute) and preprocessor.indicator:
                names |= {each.name for i, each in enumerate(preprocessor.columns) if i not in preprocessor.flagged}
        return names

    def used_categories(self) -> dict[str, list[int]]:
        """Returns, for each column of text, the positions of the values that the model tells from an unseen one."""
        if self._used_categories is None:
            self._used_categories = self._find_used_categories()
        return self._used_categories

    def _find_used_categories(self) -> dict[str, list[int]]:
        columns = [each for each in (self.schema.columns if self.schema else ()) if each.categories is not None]
        used = {column.name: set() if column.absent is None else {column.absent} for column in columns}
        for step in self._steps_on("inputs"):
            preprocessor = step.preprocessor
            for position, column in enumerate(preprocessor.columns):
                if not column.categories or column.name not in used or type(preprocessor) is Impute:
                    continue
                if isinstance(preprocessor, Codes | OneHot):
                    used[column.name].update(preprocessor.used_categories(position))
                else:  # A user's preprocessor may use any value.
                    used[column.name].update(range(len(column.categories)))
        return {column.name: with_lookalikes(column.categories or (), used[column.name]) for column in columns}

    def state_dict(self) -> dict[str, Any]:
        """Returns what a model file holds. It lists no category that the model does not use, such as a rare name."""
        used = self.used_categories()

        def redacted(columns: Sequence[Column]) -> list[Column]:
            return [each.with_only_categories(used[each.name]) if each.name in used else each for each in columns]

        state = {
            "schema": replace(self.schema, columns=redacted(self.schema.columns)).state_dict() if self.schema else None,
            "sample_shape": self.sample_shape,
            "steps": [step.state_dict(redacted(step.preprocessor.columns)) for step in self._steps],
            "first_format": self.first_format,
            "long": self.long,
        }
        return state | {name: getattr(self, name) for name in _OPTIONAL_STATE if getattr(self, name)}

    @classmethod
    def from_state(cls, state: dict[str, Any], custom: Sequence[Preprocessor] = ()) -> "Pipeline":
        """Restores a pipeline. `custom` are instances of the user's own preprocessors, whose state is filled in."""
        state = upgrade_pipeline_state(state)
        schema = Schema.from_state(state["schema"]) if state["schema"] else None
        pipeline = cls(schema, state["first_format"])
        pipeline.long = list(state["long"])
        pipeline.sample_shape = state["sample_shape"]
        for name in _OPTIONAL_STATE:
            setattr(pipeline, name, state.get(name))
        unused = list(custom)
        pipeline._steps = [FittedStep.from_state(saved, unused) for saved in state["steps"]]
        return pipeline


def _split_weights(targets: Any) -> tuple[Any, Tensor | None]:
    """Returns the targets and the samples' weights if they come as that pair, and else the targets and None."""
    is_pair = type(targets) is tuple and len(targets) == 2 and all(isinstance(each, Tensor) for each in targets)
    return targets if is_pair and targets[1].ndim == 1 else (targets, None)


def _join_weights(targets: Any, weights: Tensor | None) -> Any:
    return targets if weights is None else (targets, weights)


def _has_long_numbers(
    side: str, values: Tensor | NDArray[Any], preprocessors: Sequence[Preprocessor], spec: InputSpec
) -> bool:
    """True if float32 would spoil the values. Integers count only where they will be turned into floats."""
    dtype = str(values.dtype).removeprefix("torch.")
    has_steps = any(getattr(each, "on", None) == side and type(each) is not Shuffle for each in preprocessors)
    become_floats = has_steps or (side == "inputs" and isinstance(values, np.ndarray) and not spec.integers)
    is_wide = dtype == "float64" or (become_floats and dtype in ("int64", "uint64", "int32", "uint32"))
    return is_wide and bool(long_columns(values, are_targets=side == "targets"))
