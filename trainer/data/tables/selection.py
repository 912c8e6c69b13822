"""Which of a table's columns are features, targets and weights."""

import re
from collections import Counter
from dataclasses import dataclass

from trainer.core.errors import UsageError
from trainer.core.names import listed, normalize_name
from trainer.data.column_patterns import select_columns
from trainer.data.schema import Schema
from trainer.data.tables.options import ColumnOptions, Names, as_list

PANDAS_INDEX = re.compile(r"__index_level_\d+__")


@dataclass
class ColumnSelection:
    """The names of all a table's columns, and the positions of those that are used."""

    names: list[str]
    features: list[int]
    targets: list[int]
    weights: list[int]  # at most one
    categorical: set[int]  # These are read as categories, whatever they look like.
    prose: set[int]
    carried: list[int]  # These are passed on unread, in `Source.carried`.


def select_table_columns(
    names: list[str], options: ColumnOptions, target: list[str], known: Schema | None, carry: Names, group: str | None
) -> ColumnSelection:
    """Finds each role's columns. With `known`, the features are the training table's, and else the user's choice."""
    targets = select_columns(target, names)
    weights = select_columns(as_list(options.weights), names) if target else []
    if known:
        _check_has_columns(names, known)
    categorical = set(select_columns(options.categories, names))
    prose = set(select_columns(options.text, names))
    if both := prose & categorical:
        raise UsageError(f"column {names[min(both)]} is listed in both text and categories; keep one")
    if known:
        features = _known_features(names, known)
        categorical = {i for i, column in zip(features, known.columns, strict=True) if column.categories is not None}
        prose = {i for i, column in zip(features, known.columns, strict=True) if column.slots}
    else:
        features = _chosen_features(names, options, group, excluded={*targets, *weights})
    return ColumnSelection(names, features, targets, weights, categorical, prose, select_columns(carry, names))


def refuse_new_columns(selection: ColumnSelection, options: ColumnOptions, known: Schema, group: str | None) -> None:
    """Raises if the options ask for other features or targets than an earlier model has."""
    names = selection.names
    asked = _chosen_features(names, options, group, excluded={*selection.targets, *selection.weights})
    if other := [names[position] for position in sorted(set(asked) ^ set(selection.features))]:
        raise UsageError(
            f"the model that it starts from differs in the columns {listed(other)}; "
            "list in ignore those that it lacks and no others, or train from the beginning"
        )
    if [normalize_name(names[each]) for each in selection.targets] != list(map(normalize_name, known.targets)):
        raise UsageError(f"the model that it starts from predicts {listed(known.targets)}; keep that target")


def _check_has_columns(names: list[str], known: Schema) -> None:
    present = set(map(normalize_name, names))
    if lacking := [column.name for column in known.columns if normalize_name(column.name) not in present]:
        raise UsageError(f"it lacks the training data's column {listed(map(repr, lacking))}; add or rename it")


def _known_features(names: list[str], known: Schema) -> list[int]:
    wanted = [column.name for column in known.columns]
    features = select_columns(wanted, names)
    if len(features) < len(wanted):
        counts = Counter(map(normalize_name, wanted))
        alike = [name for name in wanted if counts[normalize_name(name)] > 1]
        raise UsageError(f"it has only one column for {listed(alike)}; add the other")
    return features


def _chosen_features(names: list[str], options: ColumnOptions, group: str | None, excluded: set[int]) -> list[int]:
    ignored = list(options.ignore)
    if group and options.features is None:  # Training never sees a held-out group, so the column can teach nothing.
        ignored.append(group)
    excluded = excluded.union(select_columns(ignored, names))
    if options.features is None:
        candidates = [i for i, name in enumerate(names) if not PANDAS_INDEX.fullmatch(name)]
    else:
        candidates = select_columns(options.features, names)
    return [i for i in candidates if i not in excluded]
