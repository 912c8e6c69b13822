"""One preprocessor of a pipeline, with the features that it applies to: how it is fitted, applied and saved."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.core import catalogue
from trainer.core.errors import UsageError
from trainer.core.feature_layout import FeatureBlocks
from trainer.core.log import logger
from trainer.core.names import snake_case, state_id
from trainer.data.column_patterns import select_columns
from trainer.data.preprocessing.bins import Bins
from trainer.data.preprocessing.categorical import OneHot
from trainer.data.preprocessing.preprocessor import Preprocessor
from trainer.data.preprocessing.rearrangements import Rearrangement
from trainer.data.schema import Column

_CUSTOM = "custom:"  # In a file, this precedes the `state_id` of a user's own preprocessor.


@dataclass
class FittedStep:
    """Applies a preprocessor to its chosen features, and leaves the others where they are."""

    preprocessor: Preprocessor
    chosen: list[int]  # the positions of its features
    width: int  # the number of all the features before this step
    widths: list[int]  # the number of features that it makes of each chosen one

    @property
    def name(self) -> str:
        return snake_case(type(self.preprocessor).__name__)

    @property
    def takes_all(self) -> bool:
        return self.chosen == list(range(self.width))

    def transform(self, values: Tensor) -> Tensor:
        """Returns the rows after this step. Rows that are single numbers count as one feature."""
        return _without_added_axis(self.apply(_with_feature_axis(values), is_inverse=False), values)

    def inverse(self, values: Tensor) -> Tensor:
        """Returns the rows as they were before this step."""
        return _without_added_axis(self.apply(_with_feature_axis(values), is_inverse=True), values)

    def apply(self, values: Tensor, is_inverse: bool) -> Tensor:
        """Transforms values that have a feature axis, or undoes that."""
        preprocessor = self.preprocessor
        function = preprocessor.inverse if is_inverse else preprocessor.transform
        if isinstance(preprocessor, Rearrangement):
            return function(_copy_for(preprocessor, values))
        if self.takes_all:
            features_last = _copy_for(preprocessor, values).movedim(preprocessor.axis, -1)
            return function(features_last).movedim(-1, preprocessor.axis)
        blocks = FeatureBlocks(values.movedim(preprocessor.axis, -1))
        self.apply_in(blocks, is_inverse)
        return blocks.take().movedim(-1, preprocessor.axis)

    def apply_in(self, blocks: FeatureBlocks, is_inverse: bool = False) -> None:
        """Applies the preprocessor to the chosen features, and puts its results among the others."""
        before = [range(feature, feature + 1) for feature in range(self.width)]
        after = self._output_positions()
        source, destination = (after, before) if is_inverse else (before, after)
        others = sorted(set(range(self.width)) - set(self.chosen))

        def positions(layout: list[range], features: list[int]) -> list[int]:
            return [position for feature in features for position in layout[feature]]

        preprocessor = self.preprocessor
        chosen = _copy_for(preprocessor, blocks.take(positions(source, self.chosen)))
        if type(preprocessor) is Bins and not is_inverse:  # Its result is by far the widest.
            result = preprocessor._in_blocks(chosen)
        else:
            result = FeatureBlocks(preprocessor.inverse(chosen) if is_inverse else preprocessor.transform(chosen))
        order = np.argsort(positions(destination, self.chosen + others)).tolist()
        blocks.rearrange(result, positions(source, others), order)

    def _output_positions(self) -> list[range]:
        """Returns, for each feature, the positions of what has been made of it after this step."""
        widths = dict(zip(self.chosen, self.widths, strict=True))
        positions = []
        start = 0
        for feature in range(self.width):
            end = start + widths.get(feature, 1)
            positions.append(range(start, end))
            start = end
        return positions

    def state_dict(self, columns: Sequence[Column]) -> dict[str, Any]:
        """Returns the preprocessor's name and public attributes, with `columns` in place of its own."""
        preprocessor = self.preprocessor
        state = {name: value for name, value in vars(preprocessor).items() if not name.startswith("_")}
        return {
            "preprocessor": catalogue.name_of("preprocess", type(preprocessor)) or _CUSTOM + state_id(preprocessor),
            "chosen": self.chosen,
            "width": self.width,
            "widths": self.widths,
            "state": state | {"columns": [column.state_dict() for column in columns]},
        }

    @classmethod
    def from_state(cls, saved: dict[str, Any], custom: list[Preprocessor]) -> "FittedStep":
        """Restores a step. A name in a file never imports anything, so a user's own is taken out of `custom`."""
        name = saved["preprocessor"]
        if name.startswith(_CUSTOM):
            preprocessor = _pop_custom(custom, name.removeprefix(_CUSTOM))
        else:
            preprocessor = object.__new__(catalogue.built_in("preprocess", name))
        columns = [Column.from_state(column) for column in saved["state"]["columns"]]
        vars(preprocessor).update(saved["state"], columns=columns)
        return cls(preprocessor, saved["chosen"], saved["width"], saved["widths"])


def _pop_custom(custom: list[Preprocessor], wanted_id: str) -> Preprocessor:
    for preprocessor in custom:
        if state_id(preprocessor) == wanted_id:
            custom.remove(preprocessor)
            return preprocessor
    raise UsageError(
        f"it was trained with your own preprocessor {wanted_id}; "
        "give its config (--config), or in Python preprocess=[...]. "
        f'If you have renamed the class, give it state_id = "{wanted_id}"'
    )


def fit_step(
    preprocessor: Preprocessor,
    values: Any,
    columns: list[Column] | None,
    is_typed: bool,
    earlier: list[FittedStep] | None,
) -> tuple[FittedStep | None, Tensor, list[Column] | None]:
    """Fits a preprocessor on `values`, whose features `columns` describe if they are known.

    If an earlier model's steps are given, the first of those is taken out, and goes on in the preprocessor's place.

    Returns the step, or None if it has no feature to work on; the values after it; and their columns.
    """
    if not isinstance(values, Tensor):
        raise UsageError(f"the {preprocessor.on} are not one array")
    table = _with_feature_axis(values)
    axis = preprocessor.axis
    if not -table.ndim < axis < table.ndim or axis == 0:
        raise UsageError(f"axis = {axis} is no feature axis of shape {tuple(table.shape)}")
    if not columns or table.ndim != 2:
        columns = [Column(str(position)) for position in range(table.shape[axis])]
    chosen = _choose_features(preprocessor, columns)
    if isinstance(preprocessor, OneHot):
        preprocessor._is_typed = is_typed
    if not chosen:
        return None, values, columns
    if _is_idle_one_hot(preprocessor, [columns[i] for i in chosen]):
        logger.warning("one_hot does nothing, as no column is text; to encode numbers, list them in its features")
        return None, values, columns

    if earlier is not None:
        preprocessor = _take_earlier(earlier, preprocessor, [columns[i] for i in chosen])
    preprocessor.columns = [columns[i] for i in chosen]
    step = FittedStep(preprocessor, chosen, len(columns), [])
    features_last = _copy_for(preprocessor, table).movedim(axis, -1)
    learn = preprocessor.fit if earlier is None else preprocessor._extend
    learn(features_last if step.takes_all else features_last[..., chosen])
    outputs = {feature: preprocessor.outputs(position) for position, feature in enumerate(chosen)}
    step.widths = [len(each) for each in outputs.values()]

    result = step.transform(table)
    new_columns = [new for feature, column in enumerate(columns) for new in outputs.get(feature, [column])]
    has_those_columns = result.shape[1:] == (len(new_columns),)
    return step, _without_added_axis(result, values), new_columns if has_those_columns else None


def _take_earlier(earlier: list[FittedStep], wanted: Preprocessor, columns: list[Column]) -> Preprocessor:
    """Returns the next of an earlier model's preprocessors, and raises unless it is the one that is wanted."""
    found = copy.deepcopy(earlier.pop(0).preprocessor) if earlier else None
    if found is None or type(found) is not type(wanted):
        raise UsageError("the model that it starts from has no such step here; keep its [[preprocess]] steps")
    for name in inspect.signature(type(wanted)).parameters:
        was, now = (np.asarray(getattr(each, name, None), object).tolist() for each in (found, wanted))
        if was != now:
            raise UsageError(f"the model that it starts from has {name} = {was!r}, and not {now!r}; keep that")
    if [column.name for column in found.columns] != [column.name for column in columns]:
        raise UsageError(
            "it was fitted on other columns, as it is if new categories reach it as one-hot; "
            "put it before that step and train from the beginning"
        )
    return found


def _choose_features(preprocessor: Preprocessor, columns: list[Column]) -> list[int]:
    """Returns the positions of the features that the preprocessor works on, and raises if it cannot take one."""
    if isinstance(preprocessor, Rearrangement):
        chosen = list(range(len(columns)))
        refused = [column for column in columns if column.categories or column.is_token]
    elif preprocessor.features is None:
        return [i for i, column in enumerate(columns) if preprocessor.takes(column, columns)]
    else:
        chosen = select_columns(preprocessor.features, [column.name for column in columns])
        refused = [columns[i] for i in chosen if columns[i].categories or columns[i].is_token]
        refused = [column for column in refused if not preprocessor.takes(column, columns)]
    if refused and refused[0].is_token:
        raise UsageError(f"column {refused[0].source_name} is prose; leave it out of this step")
    if refused:
        raise UsageError(f"column {refused[0].name} is text; put one_hot before this")
    return chosen


def _is_idle_one_hot(preprocessor: Preprocessor, columns: list[Column]) -> bool:
    """True for a `one_hot` that is there only to set `unknown = "zeros"`, when the table has no text.

    By default it would make categories of all the table's measurements.
    """
    if not isinstance(preprocessor, OneHot) or any(column.categories for column in columns):
        return False
    has_defaults = preprocessor.on == "inputs" and preprocessor.features is None and preprocessor.values is None
    return preprocessor._is_typed and preprocessor.unknown == "zeros" and has_defaults


def is_built_in(preprocessor: Preprocessor) -> bool:
    return type(preprocessor).__module__.startswith("trainer.")


def _copy_for(preprocessor: Preprocessor, values: Tensor) -> Tensor:
    """Copies the values for a user's preprocessor, which may work in place while other runs share the data."""
    return values if is_built_in(preprocessor) else values.clone(memory_format=torch.contiguous_format)


def _with_feature_axis(values: Tensor) -> Tensor:
    return values.unsqueeze(1) if values.ndim == 1 else values


def _without_added_axis(result: Tensor, original: Tensor) -> Tensor:
    """Undoes `_with_feature_axis`, unless the step has made several features of the one."""
    return result.squeeze(1) if original.ndim == 1 and result.shape[1:] == (1,) else result
