"""Reads the data sets that a config's `[data.<name>]` tables describe."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from trainer.config.data_cache import cached
from trainer.core.arguments import ProcessCount, validated
from trainer.core.construction import absolute_path, construct, instantiate
from trainer.core.errors import UsageError, error_context
from trainer.core.names import normalize_name, suggestion
from trainer.data.array_files import read_array
from trainer.data.batching.map_style import MapStyleData
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.data.schema import Schema
from trainer.data.source import Source
from trainer.data.splitting.splits import Split, is_split
from trainer.networks.losses import Quantile
from trainer.storage.headers import FORMAT

_KINDS = ("path", "images", "inputs", "type", "split", "folds")
_TABLE_FORMAT_KEYS = (
    "delimiter",
    "decimal",
    "encoding",
    "header",
    "day_first",
    "missing_target",
    "multiline",
    "time_zone",
)


def _read_arrays(inputs: Path, targets: Path) -> Source:
    x = read_array(inputs)
    y = read_array(targets)
    if len(x) != len(y):
        raise UsageError(f"{inputs.name} has {len(x)} rows but {targets.name} has {len(y)}")
    return Source(x[:, np.newaxis] if x.ndim == 1 else x, y)


def _target_kind(loss: Any) -> Any:
    """Returns the kind of targets that the loss takes."""
    if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        return "classes"
    if isinstance(loss, nn.BCEWithLogitsLoss | nn.BCELoss):
        return "binary"
    is_regression = isinstance(loss, nn.MSELoss | nn.L1Loss | nn.HuberLoss | nn.PoissonNLLLoss | Quantile)
    return "numbers" if is_regression else "any"


def read_sources(
    tables: dict[str, Any],
    config_folder: Path,
    loss: Any,
    fitted: Pipeline | None,
    first_format: int = FORMAT,
    earlier: Schema | None = None,
) -> dict[str, Any]:
    """Returns the `data` argument of the `Trainer`. A `folder` key says where the sets' files are.

    `earlier` is the schema of the model that the run starts from.
    """
    folder = config_folder
    first_format = min(first_format, fitted.first_format if fitted else FORMAT)
    if isinstance(tables.get("folder"), str):
        folder = absolute_path(tables.pop("folder"), config_folder)
        if not folder.is_dir():
            raise UsageError(f"data.folder: there is no folder {folder}; name it with --set data.folder=PATH")
    if not isinstance(tables.get("train"), dict):
        raise UsageError('it needs a [data.train] table, with path = "…" and target = "…"')
    sources: dict[str, Any] = {}
    split_columns = _split_columns(tables)
    for name in sorted(tables, key=lambda name: name != "train"):
        spec = tables[name]
        with error_context(f"data.{name}"):
            if not isinstance(spec, dict):
                raise UsageError(f"it should be a table, [data.{name}]")
            train = sources.get("train")
            if "type" in spec:
                make = functools.partial(_build_custom_data, spec, config_folder)
            elif "path" in spec:
                known = (fitted and fitted.schema) or getattr(train, "schema", None) or earlier
                columns = {} if train else split_columns
                make = functools.partial(
                    _read_table,
                    spec,
                    folder,
                    _target_kind(loss),
                    tables["train"],
                    known,
                    columns,
                    first_format,
                    known is earlier,
                )
            elif "images" in spec:
                labels = (fitted and fitted.labels) or getattr(train, "labels", None)
                make = functools.partial(_read_images, spec, folder, tables["train"], labels, first_format)
            elif "inputs" in spec:
                make = functools.partial(construct, _read_arrays, spec, folder)
            elif ("split" in spec or "folds" in spec) and name != "train":
                make = functools.partial(construct, Split, spec, folder)
            else:
                first_key = next(iter(spec), "")
                hint = f"; for {first_key}, {suggestion(first_key, _KINDS)}" if spec else ""
                raise UsageError(f"it needs path, images, inputs, type or (except for train) split or folds{hint}")
            sources[name] = cached(f"data.{name}", spec, make, make.args, _is_cacheable)
    return {name: sources[name] for name in tables}


def _split_columns(tables: dict[str, Any]) -> dict[str, str]:
    """Returns the columns that the splits are cut by, under the keys "group" and "time"."""
    columns: dict[str, str] = {}
    for spec in filter(is_split, tables.values()):
        columns |= {kind: spec[kind] for kind in ("group", "time") if isinstance(spec.get(kind), str)}
    return columns


def _is_cacheable(data: Any) -> bool:
    """False for a loader or a stream, which might go on from where the last run left it."""
    is_map_style = hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    return is_map_style or isinstance(data, Source | MapStyleData | Split | tuple | dict)


def _read_table(
    spec: dict[str, Any],
    folder: Path,
    target_kind: Any,
    train_spec: dict[str, Any],
    known: Schema | None,
    split_columns: dict[str, str],
    first_format: int,
    extends: bool,
) -> Source:
    """Reads a table. It inherits the keys that it lacks from `train_spec`, which is `[data.train]`."""
    from trainer.data.tables.reader import TableReader  # Polars is slow to import.

    if "path" in train_spec:
        _inherit(spec, train_spec, _TABLE_FORMAT_KEYS)
        if not known:
            _inherit(spec, train_spec, ("target", "features"))
    lacks_weights = "weights" in train_spec and "weights" not in spec
    if lacks_weights and _has_column(spec, folder, train_spec["weights"]):
        spec["weights"] = train_spec["weights"]
    table: TableReader = construct(TableReader, spec, folder)
    return table.read(
        target_kind, known, list(split_columns.values()), split_columns.get("group"), first_format, extends
    )


def _inherit(spec: dict[str, Any], train_spec: dict[str, Any], keys: tuple[str, ...]) -> None:
    for key in keys:
        if key in train_spec:
            spec.setdefault(key, train_spec[key])


def _has_column(spec: dict[str, Any], folder: Path, name: str) -> bool:
    from trainer.data.tables.options import as_list
    from trainer.data.tables.reader import TableReader

    names = construct(TableReader, dict(spec), folder).open(as_list(spec.get("target"))).names
    return normalize_name(str(name)) in map(normalize_name, names)


def _read_images(
    spec: dict[str, Any], folder: Path, train_spec: dict[str, Any], labels: list[str] | None, first_format: int
) -> Source:
    from trainer.data.images.image_folders import read_labelled_images

    if "images" in train_spec:
        _inherit(spec, train_spec, ("size", "channels"))
    return construct(read_labelled_images, spec, folder, labels=labels, first_format=first_format)  # type: ignore[no-any-return]


def _build_custom_data(spec: dict[str, Any], folder: Path) -> Any:
    """Calls the user's class or function that the table's `type` names."""
    data = instantiate("data", spec, folder, exclude=("loader_workers",))
    if workers := validated("loader_workers", spec.get("loader_workers", 0), ProcessCount):
        if not isinstance(data, Dataset) or isinstance(data, IterableDataset):
            raise UsageError("loader_workers is for a map-style Dataset; return a DataLoader of your own")
        return MapStyleData(data, num_workers=workers)
    return data
