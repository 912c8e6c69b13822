"""The module that is traced for export: a model's preprocessing, networks and link in one `forward`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.containers import map_tensors
from trainer.core.errors import UsageError
from trainer.core.modules import copy_of
from trainer.data.schema import Column
from trainer.data.tables.date_features import date_features
from trainer.models.model import Model
from trainer.networks.forward_calls import call_network

_SECONDS_BETWEEN_MADE_UP_DATES = 3_456_789


def input_dtype(model: Model) -> torch.dtype:
    """Returns float64 if the inputs have long numbers, such as timestamps, that would lose digits in float32."""
    has_long_inputs = any("inputs" in part.preprocess.long for part, _ in model._weighted_members())
    return torch.float64 if has_long_inputs else torch.float32


def has_one_probability(model: Model) -> bool:
    """True for a table's classifier of two labels whose network has one output. Its file has a second output."""
    schema = model.preprocess.schema
    return bool(schema and model.link == "sigmoid" and len(model.labels or ()) == 2 and len(schema.targets) < 2)


def columns_by_input(model: Model) -> dict[str, list[Column]]:
    """Returns a table's columns, grouped by the name of the program's input that holds them."""
    groups: dict[str, list[Column]] = {"inputs": [], "categories": [], "dates": [], "texts": []}
    schema = model.preprocess.schema
    for column in schema.columns if schema else ():
        if column.parts:
            groups["dates"].append(column)
        elif column.slots:
            groups["texts"].append(column)
        elif column.is_number:
            groups["inputs"].append(column)
        else:
            groups["categories"].append(column)
    return {name: columns for name, columns in groups.items() if columns}


class ProgramModule(nn.Module):
    """A module that computes a model's predictions from raw values, in operations that can be traced.

    A table's numeric columns are the input `inputs`, the codes of its text columns are `categories`, its dates are
    `dates`, and the tokens of its prose are `texts`.
    """

    def __init__(self, model: Model, example: Any) -> None:
        super().__init__()
        self._model = model
        self._members = [part for part, _ in model._weighted_members()]
        self.networks = nn.ModuleList(copy_of(member.network) for member in self._members)
        self.networks.cpu().float().eval().requires_grad_(False)
        if any(member.preprocess.schema != model.preprocess.schema for member in self._members):
            raise UsageError("the models read their columns differently, so they cannot be one program; export each")
        self._takes_any_layout = model._is_built_in_table_model
        columns = columns_by_input(model)
        # A table of only numbers is one plain tensor, which needs no assembling.
        self._columns = {} if set(columns) == {"inputs"} else columns
        self._keys = list(example) if isinstance(example, Mapping) else None
        # The file lists only the categories that the model uses. Each list ends with the position of an unseen one.
        used = model._used_categories()
        self._positions = [
            [*used[column.name], len(column.categories or ())] for column in self._columns.get("categories", ())
        ]

    def named_inputs(self, raw: Any) -> dict[str, Tensor]:
        """Converts a batch for `predict` into the program's inputs, by name."""
        if isinstance(raw, Tensor):
            return self._split_table(raw) if self._columns else {"inputs": raw}
        if isinstance(raw, Mapping):
            return dict(raw)
        return {f"inputs_{position}": values for position, values in enumerate(raw)}

    def _split_table(self, features: Tensor) -> dict[str, Tensor]:
        """Splits a table's features into the program's inputs. Dates are made up, as features cannot give them back."""
        index_of = {name: index for index, name in enumerate(self._feature_names())}

        def select(group: str) -> Tensor:
            return features[:, [index_of[each.name] for column in self._columns[group] for each in column.features]]

        inputs = {}
        if "inputs" in self._columns:
            inputs["inputs"] = select("inputs")
        if "categories" in self._columns:
            inputs["categories"] = self._positions_to_codes(select("categories"))
        if "dates" in self._columns:
            starts = torch.tensor([column.start for column in self._columns["dates"]], dtype=torch.float64)
            inputs["dates"] = starts + _SECONDS_BETWEEN_MADE_UP_DATES * torch.arange(len(features))[:, None]
        if "texts" in self._columns:
            inputs["texts"] = select("texts").nan_to_num(0).long()
        return inputs

    def _feature_names(self) -> list[str]:
        schema = self._model.preprocess.schema
        return [column.name for column in schema.features] if schema else []

    def _positions_to_codes(self, positions: Tensor) -> Tensor:
        """Returns the file's code for each position among a column's categories. A missing value has the code -1."""
        columns = []
        for known, column in zip(self._positions, positions.nan_to_num(-1).long().T.tolist(), strict=True):
            code_of = {position: code for code, position in enumerate(known)} | {-1: -1}
            unseen_code = len(known) - 1
            columns.append(torch.tensor([code_of.get(position, unseen_code) for position in column]))
        return torch.stack(columns, 1)

    def _codes_to_positions(self, codes: Tensor) -> Tensor:
        """Reverses `_positions_to_codes`, in operations that can be traced."""
        sizes = torch.tensor([len(each) for each in self._positions])
        table = torch.tensor([float(position) for each in self._positions for position in each])
        return table[torch.minimum(codes.clamp(min=0), sizes - 1) + sizes.cumsum(0) - sizes]

    def with_made_up_dates(self, raw: Any) -> Any:
        """Returns a batch for `predict` that has the dates which `named_inputs` gives the program."""
        schema = self._model.preprocess.schema
        if not schema or "dates" not in self._columns:
            return raw
        is_date = torch.tensor([bool(column.parts) for column in schema.columns for _ in column.features])
        made_up = self._assemble_features(list(self.named_inputs(raw).values()))
        return torch.where(is_date, made_up.to(raw), raw)

    def _assemble_features(self, values: Sequence[Tensor]) -> Tensor:
        """Returns the features that reading the table would give, from the program's inputs."""
        given = dict(zip(self._columns, values, strict=True))
        blocks = []
        names = []
        if "inputs" in given:
            blocks.append(given["inputs"])
            names += [column.name for column in self._columns["inputs"]]
        if "categories" in given:
            blocks.append(self._category_features(given["categories"]))
            names += [column.name for column in self._columns["categories"]]
        for position, column in enumerate(self._columns.get("dates", ())):
            blocks.append(date_features(given["dates"][:, position], column.parts, column.start))
            names += [f"{column.name}.{part}" for part in column.parts]
        if "texts" in given:
            blocks.append(given["texts"])
            names += [each.name for column in self._columns["texts"] for each in column.features]
        features = torch.cat([block.to(input_dtype(self._model)) for block in blocks], 1)
        index_of = {name: index for index, name in enumerate(names)}
        return features[:, [index_of[name] for name in self._feature_names()]]

    def _category_features(self, codes: Tensor) -> Tensor:
        """Returns the position of each code's category. A negative code gives what an empty cell would."""
        schema = self._model.preprocess.schema
        columns = self._columns["categories"]
        absent = torch.tensor([torch.nan if column.absent is None else column.absent for column in columns])
        missing = absent if schema and schema.is_typed else torch.nan
        return torch.where(codes < 0, missing, self._codes_to_positions(codes))

    def _network_inputs(self, values: Sequence[Tensor], features: Tensor, member: Model) -> Any:
        """Returns a member's inputs. Several tensors are passed on as they are, and a single one is preprocessed."""
        if self._keys:
            return dict(zip(self._keys, values, strict=True))
        if len(values) > 1 and not self._columns:
            return values
        inputs = member.preprocess.inputs(features)
        return inputs if self._takes_any_layout else member.preprocess.as_rows(inputs)

    def forward(self, *values: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        features = self._assemble_features(values) if self._columns else values[0]
        predictions = []
        for member, network in zip(self._members, self.networks, strict=True):
            inputs = self._network_inputs(values, features, member)
            inputs = map_tensors(lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, inputs)
            outputs = call_network(network, inputs)
            predictions.append(member._restore_targets(member._linked(outputs)))
        mean = self._model._mean(predictions)
        if not has_one_probability(self._model):
            return mean
        second = mean.reshape(-1, 1)
        return mean, torch.cat([1 - second, second], 1)
