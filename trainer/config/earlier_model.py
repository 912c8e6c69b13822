"""Reads a config's `[start]`, by which a run on a table goes on from a model that was trained on an earlier one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.core.errors import UsageError
from trainer.core.names import listed
from trainer.data.prepare import Start
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.data.preprocessing.preprocessor import Preprocessor
from trainer.data.seen_rows import SeenRows
from trainer.data.splitting.splits import is_split
from trainer.models.files import load_model
from trainer.models.model import Model
from trainer.networks.graph import specs_of
from trainer.networks.table_layers import Columns
from trainer.registry.tree import Registry
from trainer.storage.experiments import folds_of
from trainer.storage.model_lookup import model_file

_SIZED_BY_THE_DATA = ("counts", "bags")
_MAY_CHANGE = ("p", "frozen")


@dataclass(frozen=True)
class StartOptions:
    """The keys of `[start]`."""

    model: Path
    all_rows_are_new: bool = False
    allow_shift: bool = False


class EarlierModel:
    """The one network that a run starts from. Of an ensemble, each fold or refit takes another member."""

    def __init__(self, options: StartOptions, data: dict[str, Any], seed: int, custom: Sequence[Preprocessor]) -> None:
        splits = [each for each in data.values() if is_split(each)]
        fold = next((each["fold"] for each in splits if isinstance(each.get("fold"), int)), seed + 1)
        runs = folds_of(options.model) or [options.model]
        position = (fold - 1) % len(runs)
        self._path = options.model
        self._model: Model = load_model(options.model, preprocess=custom)._weighted_members()[position][0]
        self.pipeline = self._model.preprocess
        if not (self.pipeline.schema and self.pipeline.schema.is_typed and self.pipeline.made_of):
            raise UsageError(f'{self._path} was not trained on a table; use an initialiser with type = "saved"')
        folder = model_file(runs[position]).parent
        file = (folder.parent if folder.name == "checkpoints" else folder) / SeenRows.FILE
        if file.is_file():
            seen = SeenRows.read(file)
        elif options.all_rows_are_new or not splits:
            seen = SeenRows()
        else:
            raise UsageError(
                f"{self._path} has no {SeenRows.FILE}, so the rows that it was trained on cannot be kept out of the "
                "scores; give a table of only new rows, and set all_rows_are_new = true"
            )
        self.start = Start(self.pipeline, seen, options.allow_shift, options.all_rows_are_new)

    def fill(self, network: nn.Module, pipeline: Pipeline) -> None:
        """Gives the network the earlier one's weights. New categories and tokens begin as unseen ones."""
        if differences := _differences(self._model.network, network):
            raise UsageError(
                f"{self._path} has other layers than the config: {listed(differences, 3)}; keep them alike"
            )
        saved = self._model.network.state_dict()
        is_old = _are_old_numbers(self.pipeline, pipeline)
        for name, module in network.named_modules():
            if isinstance(module, Columns):
                module.extend(self._model.network.get_submodule(name))
                saved |= {f"{name}.{key}": value for key, value in module.state_dict().items()}
        with torch.no_grad():
            for name, tensor in network.state_dict().items():
                if tensor.shape == saved[name].shape:
                    tensor.copy_(saved[name])
                    continue
                kept = torch.cat([is_old, is_old.new_ones(max(0, tensor.shape[-1] - len(is_old)))])
                if len(kept) != tensor.shape[-1] or saved[name].shape != (*tensor.shape[:-1], int(kept.sum())):
                    raise UsageError(f"layers.{name} cannot grow for the new categories; train from the beginning")
                if tensor.ndim > 1:
                    tensor.zero_()
                tensor[..., kept] = saved[name]

    def check_outputs(self, registry: Registry) -> None:
        """Raises if the run's loss reads the network's outputs in another way than the earlier model's did."""
        now = Model.of(registry)
        levels = [each.quantiles and tuple(each.quantiles.levels) for each in (self._model, now)]
        if now.link != self._model.link or levels[0] != levels[1]:
            raise UsageError(f"{self._path} was trained with another kind of loss; keep its [loss]")


def _are_old_numbers(old: Pipeline, new: Pipeline) -> Tensor:
    """Returns, for each input that is not embedded, whether the old network had it. New ones end their column's."""
    left = Counter(old.made_of)
    embedded = {position for start, stop, _ in new.bags or () for position in range(start, stop)}
    found = []
    for position, column in enumerate(new.made_of or ()):
        left[column] -= 1
        if position not in embedded and not (new.codes and new.codes[position]):
            found.append(left[column] >= 0)
    return torch.tensor(found, dtype=torch.bool)


def _differences(old: nn.Module, new: nn.Module) -> list[str]:
    def settings(network: nn.Module) -> dict[str, Any]:
        return {
            f"layers.{spec['name']}.{key}": value
            for spec in specs_of(network) or ()
            for key, value in spec.items()
            if key not in (*_SIZED_BY_THE_DATA, *_MAY_CHANGE)
        }

    was, now = settings(old), settings(new)
    return [f"{key} was {was.get(key)!r}" for key in was | now if was.get(key) != now.get(key)]
