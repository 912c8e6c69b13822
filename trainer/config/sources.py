"""The `[data.<name>]` tables."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from trainer.config.reuse import reused
from trainer.core.arguments import Processes, validated
from trainer.core.construction import construct, instantiate, located
from trainer.core.errors import UsageError, at
from trainer.core.names import squashed, suggestion
from trainer.data.arrays import read_array
from trainer.data.pipeline import Pipeline
from trainer.data.samples import Samples
from trainer.data.source import Schema, Source
from trainer.data.splits import Split, is_split
from trainer.storage.headers import FORMAT

_KINDS = ("path", "images", "inputs", "type", "split", "folds")
_FORMAT = ("delimiter", "decimal", "encoding", "header", "day_first", "missing_target", "multiline", "time_zone")


def _arrays(inputs: Path, targets: Path) -> Source:
    x, y = read_array(inputs), read_array(targets)
    if len(x) != len(y):
        raise UsageError(f"{inputs.name} has {len(x)} rows but {targets.name} has {len(y)}")
    return Source(x[:, np.newaxis] if x.ndim == 1 else x, y)


def _takes(loss: Any) -> Any:
    if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        return "classes"
    if isinstance(loss, nn.BCEWithLogitsLoss | nn.BCELoss):
        return "binary"
    return "numbers" if isinstance(loss, nn.MSELoss | nn.L1Loss | nn.HuberLoss | nn.PoissonNLLLoss) else "any"


def read_sources(
    tables: dict[str, Any], config_folder: Path, loss: Any, fitted: Pipeline | None, first_format: int = FORMAT
) -> dict[str, Any]:
    """What the `Trainer` takes as `data`. A `folder` key says where the sets' files are."""
    folder, first_format = config_folder, min(first_format, fitted.first_format if fitted else FORMAT)
    if isinstance(tables.get("folder"), str):
        folder = located(tables.pop("folder"), config_folder)
        if not folder.is_dir():
            raise UsageError(f"data.folder: there is no folder {folder}; name it with --set data.folder=PATH")
    if not isinstance(tables.get("train"), dict):
        raise UsageError('it needs a [data.train] table, with path = "…" and target = "…"')
    sources: dict[str, Any] = {}
    splits = [spec for spec in tables.values() if is_split(spec)]
    keys = {kind: spec[kind] for spec in splits for kind in ("group", "time") if isinstance(spec.get(kind), str)}
    for name in sorted(tables, key=lambda name: name != "train"):
        spec = tables[name]
        with at(f"data.{name}"):
            if not isinstance(spec, dict):
                raise UsageError(f"it should be a table, [data.{name}]")
            train = sources.get("train")
            if "type" in spec:
                make = functools.partial(_own, spec, config_folder)
            elif "path" in spec:
                known = (fitted and fitted.schema) or getattr(train, "schema", None)
                make = functools.partial(
                    _table, spec, folder, _takes(loss), tables["train"], known, {} if train else keys, first_format
                )
            elif "images" in spec:
                labels = (fitted and fitted.labels) or getattr(train, "labels", None)
                make = functools.partial(_images, spec, folder, tables["train"], labels, first_format)
            elif "inputs" in spec or (("split" in spec or "folds" in spec) and name != "train"):
                make = functools.partial(construct, _arrays if "inputs" in spec else Split, spec, folder)
            else:
                hint = f"; for {next(iter(spec))}, {suggestion(next(iter(spec)), _KINDS)}" if spec else ""
                raise UsageError(f"it needs path, images, inputs, type or (except for train) split or folds{hint}")
            sources[name] = reused(f"data.{name}", spec, make, make.args, may_keep=_has_no_position)
    return {name: sources[name] for name in tables}


def _has_no_position(data: Any) -> bool:
    """A loader or a stream may go on from where the last run left it."""
    return isinstance(data, Source | Samples | Split | tuple | dict) or (
        hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    )


def _table(
    spec: dict[str, Any],
    folder: Path,
    takes: Any,
    first: dict[str, Any],
    known: Schema | None,
    keys: dict[str, str],
    first_format: int,
) -> Source:
    from trainer.data.tables import Table  # Polars takes a while to import

    for key in (*_FORMAT, *(() if known else ("target", "features"))) if "path" in first else ():
        if key in first:
            spec.setdefault(key, first[key])
    if (
        spec is not first
        and "weights" in first
        and "weights" not in spec
        and _has_column(spec, folder, first["weights"])
    ):
        spec["weights"] = first["weights"]
    table: Table = construct(Table, spec, folder)
    return table.read(takes, known, list(keys.values()), keys.get("group"), first_format)


def _has_column(spec: dict[str, Any], folder: Path, name: str) -> bool:
    from trainer.data.tables import Table, as_list

    names = construct(Table, dict(spec), folder).open(as_list(spec.get("target"))).names
    return squashed(str(name)) in map(squashed, names)


def _images(
    spec: dict[str, Any], folder: Path, first: dict[str, Any], labels: list[str] | None, first_format: int
) -> Source:
    from trainer.data.images import labelled

    for key in ("size", "channels") if "images" in first else ():
        if key in first:
            spec.setdefault(key, first[key])
    return construct(labelled, spec, folder, labels=labels, first_format=first_format)  # type: ignore[no-any-return]


def _own(spec: dict[str, Any], folder: Path) -> Any:
    data = instantiate("data", spec, folder, less=("loader_workers",))
    if workers := validated("loader_workers", spec.get("loader_workers", 0), Processes):
        if not isinstance(data, Dataset) or isinstance(data, IterableDataset):
            raise UsageError("loader_workers is for a map-style Dataset; return a DataLoader of your own")
        return Samples(data, num_workers=workers)
    return data
