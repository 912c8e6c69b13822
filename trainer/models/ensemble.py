"""Several models as one, whose prediction is the mean of theirs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.names import listed, normalize_name
from trainer.data.schema import Column
from trainer.data.source import Source
from trainer.models.model import Model


class Ensemble(Model):
    """A model that averages the predictions of its members.

    Each member applies its own preprocessing, so they may differ in anything but what they predict.
    """

    def __init__(self, members: Sequence[Model]) -> None:
        if not members or not all(isinstance(member, Model) for member in members):
            raise UsageError("an Ensemble takes a list of models, as load_model gives them")
        self.members = list(members)
        first = members[0]
        for position, other in enumerate(members[1:], 2):
            if _describe_targets(other) != _describe_targets(first):
                raise UsageError(
                    f"model {position} predicts {_describe_targets(other)} and model 1 {_describe_targets(first)}, "
                    "so they cannot be averaged"
                )
        _share_categories([part for part, _ in self._weighted_members()])
        super().__init__(
            network=nn.ModuleList(member.network for member in members),
            preprocess=first.preprocess,
            labels=first.labels,
            link=first.link,
            class_axis=first.class_axis,
            input_shape=first.input_shape,
            input_range=first.input_range,
            threshold=_mean_threshold(members),
            quantiles=first.quantiles,
        )

    def _weighted_members(self) -> list[tuple[Model, float]]:
        return [
            (part, share / len(self.members)) for member in self.members for part, share in member._weighted_members()
        ]

    def _predict_values(self, inputs: Any, format: dict[str, Any], allow_shift: bool) -> Tensor:
        if isinstance(inputs, Iterator):
            inputs = list(inputs)  # Each member needs its own pass.
        readers = self._readers()
        if isinstance(inputs, Source) and inputs.schema and len(readers) > 1:
            raise UsageError("the models read their columns differently; give the path or the frame itself")
        sources = [reader._read_checked(inputs, format, allow_shift) for reader in readers]
        return self._predict_sources(sources, readers)

    def _readers(self) -> list[Model]:
        """Returns one member for each distinct way of reading data, so that folds read a file only once."""
        found: list[Model] = []
        for member, _ in self._weighted_members():
            if not any(_read_alike(member, other) for other in found):
                found.append(member)
        return found

    def _predict_sources(self, sources: Sequence[Any], readers: Sequence[Model]) -> Tensor:
        """Returns the members' mean prediction, where `sources` has the data as each of the `readers` read it."""

        def source_for(member: Model) -> Any:
            return next(each for each, reader in zip(sources, readers, strict=True) if _read_alike(member, reader))

        if (values := self._predict_long_table(sources[0])) is not None:
            return values
        return self._mean([member._predict_source(source_for(member)) for member, _ in self._weighted_members()])

    def _predict_file(
        self, path: Path, carry: Sequence[str], format: dict[str, Any], allow_shift: bool
    ) -> Iterator[tuple[Source, Tensor]]:
        readers = self._readers()
        streams = [reader._read_chunks(path, carry, format, allow_shift) for reader in readers]
        for sources in zip(*streams, strict=True):
            yield sources[0], self._predict_sources(sources, readers)

    def _mean(self, values: Sequence[Tensor]) -> Tensor:
        """Returns the weighted mean of the members' values, with the classes in the first member's order."""
        total: Any = 0
        for (member, share), each in zip(self._weighted_members(), values, strict=True):
            each = self._align_with_first(member, each, values[0])
            if not torch.compiler.is_exporting() and each.shape != values[0].shape:
                shapes = f"{tuple(values[0].shape[1:])} and {tuple(each.shape[1:])}"
                raise UsageError(f"the models' predictions have the shapes {shapes}, so they cannot be averaged")
            total = total + share * each
        return total  # type: ignore[no-any-return]

    def _align_with_first(self, member: Model, values: Tensor, first: Tensor) -> Tensor:
        """Converts a member's values to the first member's shape, order of classes, and sigmoid or softmax form."""
        if not (self.labels and member.labels) or (member.labels == self.labels and member.link == self.link):
            have_one_output = values.shape[1:].numel() == first.shape[1:].numel() == 1
            return values.reshape(first.shape) if have_one_output else values
        if member.link == "sigmoid":
            values = torch.stack([1 - values.flatten(), values.flatten()], 1)
        own = list(map(str, member.labels))
        values = values[..., [own.index(str(label)) for label in self.labels]]
        return values[:, 1].reshape(first.shape) if self.link == "sigmoid" else values


def _mean_threshold(members: Sequence[Model]) -> float | None:
    """Returns the members' mean threshold for the first member's second label, or None if none of them has one."""
    if all(member.threshold is None for member in members):
        return None
    thresholds = []
    for member in members:
        threshold = 0.5 if member.threshold is None else member.threshold
        thresholds.append(threshold if member.labels == members[0].labels else 1 - threshold)
    return sum(thresholds) / len(thresholds)


def _share_categories(models: Sequence[Model]) -> None:
    """Gives one schema to models of one table that differ only in which rare categories they left out, as folds do.

    A value that a model left out keeps its place, so knowing it again changes none of that model's predictions.
    """
    schemas = [schema for model in models if (schema := model.preprocess.schema)]
    category_counts = {tuple(len(column.categories or ()) for column in schema.columns) for schema in schemas}
    if len(schemas) < len(models) or len(category_counts) > 1:
        return
    columns = []
    for versions in zip(*(schema.columns for schema in schemas), strict=True):
        column = _merged_column(versions)
        if column is None:
            return
        columns.append(column)
    for model, schema in zip(models, schemas, strict=True):
        model.preprocess.schema = replace(schema, columns=columns)


def _merged_column(versions: Sequence[Column]) -> Column | None:
    """Returns a column with the categories of all its versions, or None if they come from different tables.

    A category that a model left out is "" in that model's version.
    """
    if len({replace(version, categories=None) for version in versions}) > 1:
        return None
    categories = []
    for candidates in zip(*(version.categories or () for version in versions), strict=True):
        names = set(candidates) - {""}
        if len(names) > 1:
            return None
        categories.append(names.pop() if names else "")
    known = [name for name in categories if name]
    if len(set(known)) < len(known):  # One category is in two positions.
        return None
    return replace(versions[0], categories=tuple(categories)) if categories else versions[0]


def _read_alike(one: Model, other: Model) -> bool:
    """Returns whether two models turn the same file into the same raw inputs."""
    return all(
        getattr(one.preprocess, name) == getattr(other.preprocess, name)
        for name in ("schema", "sample_shape", "labels", "first_format")
    )


def _describe_targets(model: Model) -> str:
    """Returns a phrase for what the model predicts. Models can be averaged if their phrases are equal."""
    schema = model.preprocess.schema
    if model.labels:
        return f"the labels {listed(sorted(map(str, model.labels)), 1000)}"
    kind = "numbers" if model.link in ("none", "rate") else "probabilities"
    if model.quantiles:
        kind = f"the quantiles {listed(model.quantiles.levels, 1000)}"
    if schema and schema.targets:
        return f"{kind} for {listed(map(normalize_name, schema.targets), 1000)}"
    return kind
