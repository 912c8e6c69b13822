"""Applies preprocessors in order, each to the features that it chose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.core import catalogue
from trainer.core.containers import map_tensors
from trainer.core.devices import for_float64
from trainer.core.errors import UsageError, at
from trainer.core.log import logger
from trainer.core.names import snake_case, state_id
from trainer.data.batches import InputSpec
from trainer.data.encoders import Bins, Codes
from trainer.data.long_numbers import long_columns, ruined_column
from trainer.data.preprocessors import Impute, OneHot, Preprocessor, Rearrangement, Shuffle
from trainer.data.shifts import Profile, ShiftCheck, profiles_of
from trainer.data.source import Column, Schema, chosen
from trainer.data.spellings import with_lookalikes
from trainer.storage.headers import FORMAT

_OPTIONAL = ("labels", "raw_range", "profile", "made_of", "codes")


@dataclass
class _Step:
    preprocessor: Preprocessor
    chosen: list[int]
    width: int  # of its input, on the feature axis
    widths: list[int]  # of what it makes of each chosen feature

    @property
    def name(self) -> str:
        return snake_case(type(self.preprocessor).__name__)

    @property
    def takes_all(self) -> bool:
        return self.chosen == list(range(self.width))

    def apply(self, values: Tensor, undo: bool = False) -> Tensor:
        step = self.preprocessor
        function, values = step.inverse if undo else step.transform, _own_copy(step, values)
        if isinstance(step, Rearrangement):
            return function(values)
        values = values.movedim(step.axis, -1)
        if self.takes_all:
            return function(values).movedim(-1, step.axis)
        made, position, places = dict(zip(self.chosen, self.widths, strict=True)), 0, {}
        for feature in range(self.width):  # where each feature's columns are, after the step
            places[feature] = range(position, position := position + made.get(feature, 1))
        own = {feature: range(feature, feature + 1) for feature in range(self.width)}
        source, target = (places, own) if undo else (own, places)
        rest = [feature for feature in range(self.width) if feature not in made]
        result = function(values[..., [i for feature in self.chosen for i in source[feature]]])
        joined = torch.cat([result, values[..., [source[feature][0] for feature in rest]]], -1)
        wanted = [i for feature in (*self.chosen, *rest) for i in target[feature]]
        return joined[..., sorted(range(len(wanted)), key=wanted.__getitem__)].movedim(-1, step.axis)


class Pipeline:
    """The fitted preprocessing of a run or a saved model, as `preprocess.self`."""

    def __init__(self, schema: Schema | None = None, first_format: int = FORMAT) -> None:
        self.schema = schema
        self.first_format = first_format  # that its run was begun in; before format 3, all data had float32's digits
        self.long: list[str] = []  # of "inputs" and "targets", those that are preprocessed in float64
        self.sample_shape: tuple[int, ...] | None = None  # of an input, before preprocessing
        self.labels: list[Any] | None = None  # the classes of a folder of pictures
        self.raw_range: list[list[float]] | None = None  # a table's lowest and highest values, before preprocessing
        self.profile: list[list[float]] | None = None  # more about each of those features; see shifts.py
        self.made_of: list[str] | None = None  # the column behind each final feature, while they can be told apart
        self.codes: list[int] | None = None  # how many each of those has, for a network that embeds them
        self._steps: list[_Step] = []
        self._used: dict[str, list[int]] | None = None

    def named(self) -> dict[str, Preprocessor]:
        found: dict[str, Preprocessor] = {}
        for step in self._steps:
            repeats = sum(name.startswith(step.name) for name in found)
            found[f"{step.name}_{repeats + 1}" if repeats else step.name] = step.preprocessor
        return found

    def find_long_numbers(
        self, inputs: Any, targets: Any, preprocessors: Sequence[Preprocessor], spec: InputSpec
    ) -> None:
        """Decides, before `fit` and from the arrays as they were given, which side needs float64."""
        for side, values in (("inputs", inputs), ("targets", targets[0] if type(targets) is tuple else targets)):
            if self.first_format < 3 or not isinstance(values, Tensor | np.ndarray) or not values.ndim:
                continue
            kind = str(values.dtype).removeprefix("torch.")
            has_steps = any(getattr(step, "on", None) == side and type(step) is not Shuffle for step in preprocessors)
            are_numbers = has_steps or (side == "inputs" and isinstance(values, np.ndarray) and not spec.integers)
            is_wide = kind == "float64" or (are_numbers and kind in ("int64", "uint64", "int32", "uint32"))
            # A table's reader has judged its columns already, from all their rows.
            declared = set(self.schema.long) if self.schema else set()
            targeted = set(self.schema.targets) if self.schema else set()
            is_declared = bool(declared & targeted if side == "targets" else declared - targeted)
            if is_declared or (is_wide and long_columns(values, are_targets=side == "targets")):
                self.long.append(side)

    def spec_for(self, side: str, spec: InputSpec) -> InputSpec:
        """Returns what this side's arrays must be converted by, before they are preprocessed."""
        return replace(spec, dtype=torch.float64) if side in self.long else spec

    def _widened(self, side: str, values: Any) -> Any:
        return for_float64(values).double() if side in self.long and isinstance(values, Tensor) else values

    def narrowed(self, side: str, values: Any, dtype: torch.dtype, checks: bool) -> Any:
        """Gives preprocessed long numbers the network's type. With `checks`, it refuses to lose their digits."""
        if side not in self.long or dtype is torch.float64:
            return values
        numbers = _apart(values)[0]
        # Without any step, numbers such as 0.99999999 are more likely to be rounding errors than measurements.
        if checks and isinstance(numbers, Tensor) and (found := ruined_column(numbers, 0 if self._on(side) else 2)):
            position, value = found
            names = (self.made_of if side == "inputs" else self.schema and self.schema.targets) or []
            name = names[position] if position < len(names) else f"{position} of the {side}"
            on = ', on = "targets"' * (side == "targets")
            raise UsageError(
                f"column {name} lies near {value:.7g}, and its values differ too little for float32's seven digits; "
                f'centre it in the preprocessing, as with {{ type = "standardise"{on} }}'
                + ", or list it in categories"
                * bool(self.schema and side == "inputs")
            )
        return map_tensors(lambda tensor: tensor.to(dtype) if tensor.dtype is torch.float64 else tensor, values)

    def fit(
        self, preprocessors: Sequence[Preprocessor], inputs: Tensor, targets: Any, embeds: bool = False
    ) -> tuple[Tensor, Any]:
        """Fits each on what those before it give, and returns the result. With `embeds`, the network takes codes."""
        self.sample_shape, schema = tuple(inputs.shape[1:]), self.schema
        self._used = None
        targets, weights = _apart(targets)
        values = {"inputs": self._widened("inputs", inputs), "targets": self._widened("targets", targets)}
        columns = {"inputs": schema.features if schema else None, "targets": None}
        if schema and schema.is_typed and inputs.ndim == 2:
            ends = (inputs.nan_to_num(torch.inf).amin(0), inputs.nan_to_num(-torch.inf).amax(0))
            self.raw_range = [end.nan_to_num(0, 0, 0).tolist() for end in ends]
            self.profile = profiles_of(
                inputs.to(torch.promote_types(inputs.dtype, torch.float32)).numpy(), schema.features
            )
        for step in [*preprocessors, None]:
            if step is None:  # for whatever text is left
                if not (schema and any(column.categories for column in columns["inputs"] or ())):
                    break
                step = Codes() if embeds else OneHot(unknown="zeros" if schema.unknown == "zeros" else "error")
            if not isinstance(step, Preprocessor):
                raise UsageError(f"preprocess takes instances of Preprocessor, not {step!r}")
            if not isinstance(step, Shuffle):
                with at(f"preprocess {snake_case(type(step).__name__)}"):
                    lent = vars(step) if isinstance(step, Bins) else {}
                    lent["_targets"] = values["targets"]
                    values[step.on], columns[step.on] = self._fit(step, values[step.on], columns[step.on])
                    del lent["_targets"]
        self.made_of = [column.made_of or column.name for column in columns["inputs"] or ()] or None
        self.codes = [column.codes for column in columns["inputs"] or ()] if embeds else None
        return values["inputs"], values["targets"] if weights is None else (values["targets"], weights)

    def _fit(self, step: Preprocessor, values: Tensor, columns: list[Column] | None) -> tuple[Tensor, Any]:
        if not isinstance(values, Tensor):
            raise UsageError(f"the {step.on} are not one array")
        table = _with_features(values)
        if not -table.ndim < step.axis < table.ndim or step.axis == 0:
            raise UsageError(f"axis = {step.axis} is no feature axis of shape {tuple(table.shape)}")
        columns = columns if columns and table.ndim == 2 else _numbered(table.shape[step.axis])
        if isinstance(step, Rearrangement):
            if text := [column.name for column in columns if column.categories]:
                raise UsageError(f"column {text[0]} is text; put one_hot before this")
            picked = list(range(len(columns)))
        elif step.features is None:
            picked = [i for i, column in enumerate(columns) if step.takes(column, columns)]
        else:
            picked = chosen(step.features, [column.name for column in columns])
            for column in (columns[i] for i in picked):
                if column.categories and not step.takes(column, columns):
                    raise UsageError(f"column {column.name} is text; put one_hot before this")
        is_numbers = not any(columns[i].categories for i in picked)
        if isinstance(step, OneHot):
            step._is_typed = bool(self.schema and self.schema.is_typed)
        if not picked or (isinstance(step, OneHot) and is_numbers and _is_remedy(step)):
            return values, columns
        step.columns = [columns[i] for i in picked]
        fitted = _Step(step, picked, len(columns), [])
        moved = _own_copy(step, table).movedim(step.axis, -1)
        step.fit(moved if fitted.takes_all else moved[..., picked])
        made = {i: step.outputs(position) for position, i in enumerate(picked)}
        fitted.widths = [len(each) for each in made.values()]
        self._steps.append(fitted)
        result = fitted.apply(table)
        after = [new for i, column in enumerate(columns) for new in made.get(i, [column])]
        return _like(result, values), after if result.shape[1:] == (len(after),) else None

    def inputs(self, values: Tensor, schema: Schema | None = None) -> Tensor:
        """From the user's units to the network's. `schema` is that of the table they came from."""
        if self._steps and tuple(values.shape[1:]) != self.sample_shape:
            self._check_shape(values)
        values = self._widened("inputs", values)
        seen = {column.name: column for column in schema.columns if column.categories} if schema else {}
        for step in self._on("inputs"):
            columns = step.preprocessor.columns  # a later table may have more categories
            step.preprocessor.columns = [seen.get(c.name, c) if c.categories else c for c in columns]
            try:
                values = _like(step.apply(_with_features(values)), values)
            finally:
                step.preprocessor.columns = columns
        return values

    def _check_shape(self, values: Tensor) -> None:
        """Axes other than the features', such as time, may differ from the training data's."""
        shape, first = self.sample_shape or (), next(iter(self._on("inputs")), None)
        is_free = first is None or (
            values.ndim == len(shape) + 1 > 2
            and not isinstance(first.preprocessor, Rearrangement)
            and values.shape[first.preprocessor.axis] == first.width
        )
        if not is_free:
            raise UsageError(f"samples have shape {tuple(values.shape[1:])}, but training's had {shape}")

    def targets(self, values: Any) -> Any:
        values, weights = _apart(values) if self._on("targets") else (values, None)
        for step in self._on("targets"):
            values = _like(step.apply(_with_features(self._widened("targets", values))), values)
        return values if weights is None else (values, weights)

    def restore_inputs(self, values: Tensor) -> Tensor:
        values = self._widened("inputs", values)
        for step in reversed(self._on("inputs")):
            values = step.apply(values, undo=True)
        return values

    def restore_targets(self, values: Any) -> Any:
        """Targets or predictions in the user's units. One-hot ones stay so: they are scores."""
        for step in reversed(self._on("targets")):
            if isinstance(step.preprocessor, OneHot):
                break
            values = _like(step.apply(_with_features(self._widened("targets", values)), undo=True), values)
        return values

    def _on(self, side: str) -> list[_Step]:
        return [step for step in self._steps if step.preprocessor.on == side]

    def shift_check(self) -> ShiftCheck | None:
        """Returns a fresh check of one table against the training rows, if those were a table's."""
        if not (self.schema and self.raw_range):
            return None
        features, ends = self.schema.features, list(zip(*self.raw_range, strict=True))
        if self.profile:
            rows: list[Any] = [(*end, *rest) for end, rest in zip(ends, self.profile, strict=True)]
            return ShiftCheck(features, [Profile(*row) for row in rows])
        imputers = [step for step in self.named().values() if isinstance(step, Impute) and step.indicator]
        full = {c.name for step in imputers for i, c in enumerate(step.columns) if i not in step.flagged}
        gaps = [float(column.name not in full) for column in features]  # a model of format 2 knows no more than this
        return ShiftCheck(
            features, [Profile.of_range(low, high, share) for (low, high), share in zip(ends, gaps, strict=True)]
        )

    def used_categories(self) -> dict[str, list[int]]:
        """Returns, for each column of text, the positions of the values that the model tells from an unseen one."""
        if self._used is None:
            columns = {c.name: c for c in (self.schema.columns if self.schema else ()) if c.categories is not None}
            used: dict[str, set[int]] = {name: {c.absent} - {None} for name, c in columns.items()}  # type: ignore[misc]
            for step in (each.preprocessor for each in self._on("inputs")):
                for position, column in enumerate(step.columns):
                    if column.categories and column.name in used and type(step) is not Impute:
                        is_known = isinstance(step, Codes | OneHot)  # a step of the user's may use any value
                        used[column.name].update(
                            step.used_categories(position) if is_known else range(len(column.categories))  # type: ignore[attr-defined]
                        )
            self._used = {name: with_lookalikes(columns[name].categories or (), used[name]) for name in used}
        return self._used

    def state_dict(self) -> dict[str, Any]:
        """Returns what a model file holds. It lists no category that the model does not use, such as a rare name."""
        used = self.used_categories()

        def discreet(columns: Sequence[Column]) -> list[Column]:
            return [each.listing(used[each.name]) if each.name in used else each for each in columns]

        def saved(step: _Step) -> dict[str, Any]:
            state = {k: v for k, v in vars(step.preprocessor).items() if not k.startswith("_")}
            kind = type(step.preprocessor)
            return {
                "preprocessor": catalogue.name_of("preprocess", kind) or f"custom:{state_id(step.preprocessor)}",
                "chosen": step.chosen,
                "width": step.width,
                "widths": step.widths,
                "state": state | {"columns": [column.state_dict() for column in discreet(step.preprocessor.columns)]},
            }

        schema = self.schema and replace(self.schema, columns=discreet(self.schema.columns)).state_dict()
        state = {"schema": schema, "sample_shape": self.sample_shape, "steps": list(map(saved, self._steps))}
        rules: dict[str, Any] = {"first_format": self.first_format, "long": self.long}
        return state | rules | {name: getattr(self, name) for name in _OPTIONAL if getattr(self, name)}

    @classmethod
    def from_state(cls, state: dict[str, Any], custom: Sequence[Preprocessor] = ()) -> "Pipeline":
        """A name in the file never imports anything: a user's own classes come from `custom`."""
        schema = state["schema"]
        pipeline = cls(schema and Schema.of(schema), state.get("first_format", 2))
        pipeline.long = list(state.get("long", ()))
        pipeline.sample_shape, spare = state["sample_shape"], list(custom)
        vars(pipeline).update({name: state.get(name) for name in _OPTIONAL})
        for saved in state["steps"]:
            name = saved["preprocessor"]
            if name.startswith("custom:"):
                step = next((each for each in spare if state_id(each) == name[7:]), None)
                if step is None:
                    raise UsageError(
                        f"it was trained with your own preprocessor {name[7:]}; "
                        "give its config (--config), or in Python preprocess=[...]. "
                        f'If you have renamed the class, give it state_id = "{name[7:]}"'
                    )
                spare.remove(step)
            else:
                step = object.__new__(catalogue.built_in("preprocess", name))
            vars(step).update(saved["state"], columns=list(map(Column.of, saved["state"]["columns"])))
            pipeline._steps.append(_Step(step, saved["chosen"], saved["width"], saved["widths"]))
        return pipeline


def _is_remedy(step: OneHot) -> bool:
    """`unknown = "zeros"` is asked for because of text, and must not make categories of a table of measurements."""
    is_default = step.on == "inputs" and step.features is None and step.values is None
    if found := step._is_typed and step.unknown == "zeros" and is_default:
        logger.warning("one_hot does nothing, as no column is text; to encode numbers, list them in its features")
    return found


def _apart(targets: Any) -> tuple[Any, Tensor | None]:
    """The targets and the samples' weights, if they come as that pair."""
    is_pair = type(targets) is tuple and len(targets) == 2 and all(isinstance(each, Tensor) for each in targets)
    return targets if is_pair and targets[1].ndim == 1 else (targets, None)


def _own_copy(step: Preprocessor, values: Tensor) -> Tensor:
    """A user's step may work in place, and other runs may share the data."""
    return values if type(step).__module__.startswith("trainer.") else values.clone()


def _numbered(count: int) -> list[Column]:
    return [Column(str(position)) for position in range(count)]


def _with_features(values: Tensor) -> Tensor:
    return values.unsqueeze(1) if values.ndim == 1 else values


def _like(result: Tensor, before: Tensor) -> Tensor:
    return result.squeeze(1) if before.ndim == 1 and result.shape[1:] == (1,) else result
