"""Several models as one, whose prediction is the mean of theirs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.names import listed, squashed
from trainer.data.source import Source
from trainer.models.model import Model


class Ensemble(Model):
    """Each member applies its own preprocessing, so they may differ in anything but what they predict."""

    def __init__(self, members: Sequence[Model]) -> None:
        if not members or not all(isinstance(member, Model) for member in members):
            raise UsageError("an Ensemble takes a list of models, as load_model gives them")
        first, self.members = members[0], list(members)
        for position, other in enumerate(members[1:], 2):
            if _predicts(other) != _predicts(first):
                raise UsageError(
                    f"model {position} predicts {_predicts(other)} and model 1 {_predicts(first)}, "
                    "so they cannot be averaged"
                )
        _share_categories([part for part, _ in self._parts()])
        networks = nn.ModuleList(member.network for member in members)
        details = (first.labels, first.link, first.class_axis, first.input_shape, first.input_range)
        cuts = [0.5 if each.threshold is None else each.threshold for each in members]
        cuts = [cut if each.labels == first.labels else 1 - cut for each, cut in zip(members, cuts, strict=True)]
        has_cut = any(each.threshold is not None for each in members)
        super().__init__(networks, first.preprocess, *details, sum(cuts) / len(cuts) if has_cut else None)

    def _parts(self) -> list[tuple[Model, float]]:
        return [(part, share / len(self.members)) for member in self.members for part, share in member._parts()]

    def _values(self, inputs: Any, format: dict[str, Any], allow_shift: bool) -> Tensor:
        inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
        readers = self._readers()
        if isinstance(inputs, Source) and inputs.schema and len(readers) > 1:
            raise UsageError("the models read their columns differently; give the path or the frame itself")
        return self._of_sources([reader._judged(inputs, format, allow_shift) for reader in readers], readers)

    def _readers(self) -> list[Model]:
        """One member for each way of reading, so that folds read a file once."""
        found: list[Model] = []
        for member, _ in self._parts():
            found += [member] * (not any(_read_alike(member, other) for other in found))
        return found

    def _of_sources(self, sources: Sequence[Any], readers: Sequence[Model]) -> Tensor:
        def source(member: Model) -> Any:
            return next(each for each, reader in zip(sources, readers, strict=True) if _read_alike(member, reader))

        return self._mean([member._values_of(source(member)) for member, _ in self._parts()])

    def _stream(
        self, path: Path, carry: Sequence[str], format: dict[str, Any], allow_shift: bool
    ) -> Iterator[tuple[Source, Tensor]]:
        readers = self._readers()
        for sources in zip(*(reader._pieces(path, carry, format, allow_shift) for reader in readers), strict=True):
            yield sources[0], self._of_sources(sources, readers)

    def _mean(self, values: Sequence[Tensor]) -> Tensor:
        """Of each part's values, with their classes in the first's order and form."""
        total: Any = 0
        for (member, share), each in zip(self._parts(), values, strict=True):
            each = self._like_first(member, each, values[0])
            if not torch.compiler.is_exporting() and each.shape != values[0].shape:
                shapes = f"{tuple(values[0].shape[1:])} and {tuple(each.shape[1:])}"
                raise UsageError(f"the models' predictions have the shapes {shapes}, so they cannot be averaged")
            total = total + share * each
        return total  # type: ignore[no-any-return]

    def _like_first(self, member: Model, values: Tensor, first: Tensor) -> Tensor:
        if not (self.labels and member.labels) or (member.labels == self.labels and member.link == self.link):
            return values.reshape(first.shape) if values.shape[1:].numel() == first.shape[1:].numel() == 1 else values
        if member.link == "sigmoid":
            values = torch.stack([1 - values.flatten(), values.flatten()], 1)
        own = list(map(str, member.labels))
        values = values[..., [own.index(str(label)) for label in self.labels]]
        return values[:, 1].reshape(first.shape) if self.link == "sigmoid" else values


def _share_categories(models: Sequence[Model]) -> None:
    """Gives one schema to models of one table that differ only in which rare categories they left out, as folds do.

    A value that a model left out keeps its place, so knowing it again changes none of that model's predictions.
    """
    schemas = [schema for model in models if (schema := model.preprocess.schema)]
    if len(schemas) < len(models) or len({tuple(len(c.categories or ()) for c in s.columns) for s in schemas}) > 1:
        return
    columns = []
    for versions in zip(*(schema.columns for schema in schemas), strict=True):
        places = [set(values) - {""} for values in zip(*(each.categories or () for each in versions), strict=True)]
        if any(len(values) > 1 for values in places) or len({replace(each, categories=None) for each in versions}) > 1:
            return
        shared = tuple(next(iter(values), "") for values in places)
        if len(set(shared) - {""}) < sum(map(bool, shared)):  # one value in two places: these are different tables
            return
        columns.append(replace(versions[0], categories=shared) if shared else versions[0])
    for model, schema in zip(models, schemas, strict=True):
        model.preprocess.schema = replace(schema, columns=columns)


def _read_alike(one: Model, other: Model) -> bool:
    return all(
        getattr(one.preprocess, name) == getattr(other.preprocess, name)
        for name in ("schema", "sample_shape", "labels", "first_format")
    )


def _predicts(model: Model) -> str:
    schema = model.preprocess.schema
    if model.labels:
        return f"the labels {listed(sorted(map(str, model.labels)), 1000)}"
    kind = "numbers" if model.link in ("none", "rate") else "probabilities"
    return kind + (f" for {listed(map(squashed, schema.targets), 1000)}" if schema and schema.targets else "")
