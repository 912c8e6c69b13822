"""Builds a run from a `RunSpec`, through the `Trainer`'s public constructor and methods."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from trainer.config.optimizers import build_losses, build_optimizers
from trainer.config.reuse import reused
from trainer.config.sections import Builder, Run
from trainer.config.sources import read_sources
from trainer.config.spec import RunSpec, one_fold
from trainer.config.updates import named_losses, takes_whole_batches
from trainer.core.construction import construct, resolve
from trainer.core.errors import UsageError, at
from trainer.core.log import logger
from trainer.core.names import squashed
from trainer.core.randomness import fork_rng
from trainer.data.batches import InputSpec
from trainer.data.pipeline import Pipeline
from trainer.data.prepare import Prepared, prepare
from trainer.data.sets import Arrays
from trainer.data.source import Schema, Source
from trainer.data.splits import Split
from trainer.distributed.workers import Workers
from trainer.models.ensemble import Ensemble
from trainer.models.files import load_model, load_weights
from trainer.models.model import Model
from trainer.networks.initialisers import initialise
from trainer.registry.patterns import as_patterns
from trainer.registry.tree import Registry
from trainer.storage.architecture import config_behind, other_network, tables_in
from trainer.storage.encoding import decode
from trainer.storage.experiments import folds_of
from trainer.storage.finding import checkpoints_in, model_file
from trainer.storage.headers import header_of, reading
from trainer.training.assembly import freeze
from trainer.training.options import DistributedOptions, RunOptions

_Run = TypeVar("_Run", bound=Run)


def distributed_options(spec: RunSpec) -> DistributedOptions:
    with at(spec.name), at("distributed"):
        return construct(DistributedOptions, dict(spec.tables.get("distributed", {})), spec.folder)  # type: ignore[no-any-return]


def build(spec: RunSpec, trainer: Callable[..., _Run], out: Path | str | None) -> tuple[_Run, RunSpec]:
    """The run, and a spec with full paths, which builds it again from anywhere."""
    builder = Builder(spec)
    tables, fitted = builder.tables, _adopt_model(builder, spec, spec.model) if spec.model else None
    Workers.joined(distributed_options(spec).timeout)
    with at(spec.name):
        with at("run"):
            options: RunOptions = construct(RunOptions, tables.get("run", {}), None)
        with fork_rng(options.seed):
            loss, link = build_losses(builder)
            network, prepared = _network_and_data(builder, named_losses(loss), options, fitted, _untyped(out))
            initialise(network, tables.get("initialisers", {}), folder=spec.folder)
            with at("frozen"):
                freeze(Registry.of(network), as_patterns(options.frozen))
            optimizers = build_optimizers(builder, network)
            sharing = tables.get("distributed", {})
            for key, kind in (("merger", "mergers"), ("outer", "optimizer")):
                with at(f"distributed.{key}"):
                    if isinstance(sharing.get(key), dict):
                        resolve(kind, sharing[key], spec.folder)
            arguments = {"out": out, "link": link, "distributed": sharing, **tables.get("run", {})}
            run = trainer(network, optimizers, loss, prepared, **arguments)
            builder.attach(run)
    if spec.model:
        _compare_networks(builder, spec, spec.model)
        load_weights(network, spec.model)
        run.registry["run.threshold"] = (header_of(model_file(spec.model)) or {}).get("threshold")
    return run, dataclasses.replace(spec, tables=tables)


def _untyped(out: Path | str | None) -> Pipeline | None:
    """The columns of a run that began in format 1. They are read as they were then, or it could not resume."""
    for path in checkpoints_in(Path(out)) if out else ():
        with suppress(UsageError), reading(path):
            state = decode((header_of(path) or {})["preprocess"], {})["schema"]
            return Pipeline(Schema.of(state)) if state and not state.get("is_typed") else None
    return None


def _network_and_data(
    builder: Builder, losses: dict[str, Any], options: RunOptions, fitted: Pipeline | None, untyped: Pipeline | None
) -> tuple[nn.Module, Prepared]:
    """The user's own network says what types the data needs, and the data gives `[[layers]]` their sizes."""
    network, is_whole = builder.own_network(), takes_whole_batches(losses)
    loss = next(iter(losses.values()))
    if network is None:
        embeds = any(squashed(str(layer.get("type"))) == "embedding" for layer in builder.tables["layers"])
        takes_codes = any(layer.get("type") == "columns" for layer in builder.tables["layers"])
        inputs = InputSpec(integers=embeds, whole=is_whole, batch_size=options.batch_size, embeds=takes_codes)
    else:
        inputs = InputSpec.of(network, is_whole, options.batch_size)
    sources = read_sources(builder.tables.get("data", {}), builder.folder, loss, fitted or untyped)
    steps = fitted or builder.preprocessors()
    prepared = reused(
        "prepared", {}, lambda: prepare(sources, steps, inputs, options.seed),
        builder.tables["data"], builder.tables.get("preprocess"), type(loss), inputs.dtype, inputs.integers,
        inputs.whole, inputs.embeds, options.seed, options.device, fitted,
        may_keep=lambda made: not fitted and all(isinstance(each, Arrays) for each in made.sets.values())
        and all(isinstance(each, Source | Split) for each in sources.values()),
    )  # fmt: skip
    return builder.graph(
        prepared.sets["train"].first_shape(), prepared.pipeline.codes
    ) if network is None else network, prepared


def _adopt_model(builder: Builder, spec: RunSpec, model: Path) -> Pipeline | None:
    """Gives the run a saved model's seed, for the split that it was trained with, and returns its preprocessing."""
    header = header_of(file := model_file(model))
    with at(spec.name):
        custom = builder.preprocessors()
    with reading(file), at(str(file)):
        fitted = header and Pipeline.from_state(decode(header["preprocess"], {}), custom)
    builder.tables.pop("initialisers", None)
    if header and isinstance(header.get("seed"), int) and "run.seed" not in spec.overrides:
        builder.tables.setdefault("run", {})["seed"] = header["seed"]
    return fitted if fitted and fitted.sample_shape else None


def _compare_networks(builder: Builder, spec: RunSpec, model: Path) -> None:
    own = config_behind(model_file(model))
    if found := other_network(tables_in(own), builder.tables):
        logger.warning(f"{model} was trained with {found}, unlike {spec.name}; for the network as it was, use {own}")


def load_with(spec: RunSpec, model: Path, trainer: Callable[..., Run]) -> Model:
    """A saved model whose own classes come from a config. It reads no data if it can help it."""
    if folds := folds_of(model):
        return Ensemble([load_with(spec, fold, trainer) for fold in folds])
    spec = one_fold(spec)
    builder, header = Builder(spec), header_of(model_file(model))
    with at(spec.name), fork_rng():
        network, custom = builder.own_network(), builder.preprocessors()
        if header and header["input_shape"] and not header["layers"] and network is None:
            network = builder.graph(tuple(header["input_shape"]), decode(header["preprocess"], {}).get("codes"))
    if header and (network is not None or header["layers"]):
        if network is not None:
            _compare_networks(builder, spec, model)
        return load_model(model, network, custom)
    return Model.of(build(dataclasses.replace(spec, model=model), trainer, None)[0].registry)
