"""Builds a run from a `RunSpec`, through the `Trainer`'s public constructor and methods."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from trainer.config.data_cache import cached
from trainer.config.earlier_model import EarlierModel, StartOptions
from trainer.config.lightning import build_lightning
from trainer.config.optimizers import build_losses, build_optimizers
from trainer.config.sections import Run, SectionBuilder
from trainer.config.sources import read_sources
from trainer.config.spec import RunSpec, one_fold
from trainer.config.updates import named_losses, takes_whole_batches
from trainer.core.arguments import validated
from trainer.core.construction import construct, resolve_type
from trainer.core.errors import UsageError, error_context
from trainer.core.names import listed, normalize_name
from trainer.core.randomness import fork_rng
from trainer.data.batching.datasets import ArrayData
from trainer.data.input_spec import InputSpec
from trainer.data.old_formats import rules_for
from trainer.data.prepare import PreparedData, prepare
from trainer.data.preprocessing.pipeline import Pipeline
from trainer.data.schema import Schema
from trainer.data.source import Source
from trainer.data.splitting.splits import Split
from trainer.distributed.workers import Workers
from trainer.models.files import describe_model, ensemble_of_folds, load_model, load_weights
from trainer.models.model import Model
from trainer.networks.initialisers import apply_rules, check_copied_weights
from trainer.networks.weight_compatibility import mismatch_error, name_mismatches, network_mismatches, output_names
from trainer.registry.patterns import as_patterns
from trainer.registry.tree import Registry
from trainer.registry.views import unwrap_module
from trainer.storage.encoding import decode
from trainer.storage.experiments import first_format, folds_of
from trainer.storage.headers import header_of, translate_file_errors
from trainer.storage.migrations import config_differences
from trainer.storage.model_lookup import checkpoints_in, model_file
from trainer.storage.run_config import read_config_tables, run_config_of
from trainer.training.builders import freeze
from trainer.training.options import DistributedOptions, RunOptions

_Run = TypeVar("_Run", bound=Run)


def distributed_options(spec: RunSpec) -> DistributedOptions:
    with error_context(spec.name), error_context("distributed"):
        return construct(DistributedOptions, dict(spec.tables.get("distributed", {})), spec.folder)  # type: ignore[no-any-return]


def build(spec: RunSpec, trainer: Callable[..., _Run], out: Path | str | None) -> tuple[_Run, RunSpec]:
    """Returns the run, and a copy of the spec with absolute paths, which builds the same run from any folder."""
    builder = SectionBuilder(spec)
    tables = builder.tables
    if "lightning" in tables:
        return build_lightning(builder, spec, trainer, out), dataclasses.replace(spec, tables=tables)
    fitted = _adopt_model(builder, spec, spec.model) if spec.model else None
    Workers.connect(distributed_options(spec).timeout)
    with error_context(spec.name):
        with error_context("run"):
            options: RunOptions = construct(RunOptions, tables.get("run", {}), None)
        with fork_rng(options.seed):
            loss, link = build_losses(builder)
            earlier = _earlier_model(builder, options.seed or 0)
            network, prepared = _build_network_and_data(
                builder,
                named_losses(loss),
                options,
                fitted,
                _format_1_pipeline(out),
                first_format(spec.model or out),
                earlier,
            )
            if earlier and not fitted:
                with error_context("start"):
                    earlier.fill(network, prepared.pipeline)
            copies = apply_rules(network, tables.get("initialisers", {}), spec.folder)
            with error_context("frozen"):
                freeze(Registry.of(network), as_patterns(options.frozen))
            optimizers = build_optimizers(builder, network)
            distributed = tables.get("distributed", {})
            for key, kind in (("merger", "mergers"), ("outer", "optimizer")):
                with error_context(f"distributed.{key}"):
                    if isinstance(distributed.get(key), dict):
                        resolve_type(kind, distributed[key], spec.folder)
            arguments = {
                "out": out,
                "seed": options.seed,
                "link": link,
                "distributed": distributed,
                **tables.get("run", {}),
            }
            run = trainer(network, optimizers, loss, prepared, **arguments)
            builder.attach(run)
            if earlier:
                earlier.check_outputs(run.registry)
        if not (out and checkpoints_in(Path(out))):  # A resumed run takes its weights from a checkpoint.
            for copy in copies:
                check_copied_weights(copy, unwrap_module(network), describe_model(run.registry))
    if spec.model:
        load_weights(network, spec.model, allow_mismatch=True)
        _check_network(builder, spec, spec.model, network)
        _check_outputs(run.registry, spec, spec.model)
        run.registry["run.threshold"] = (header_of(model_file(spec.model)) or {}).get("threshold")
    return run, dataclasses.replace(spec, tables=tables)


def _earlier_model(builder: SectionBuilder, seed: int) -> EarlierModel | None:
    if "start" not in builder.tables:
        return None
    with error_context("start"):
        options = construct(StartOptions, builder.tables["start"], builder.folder)
        return EarlierModel(options, builder.tables.get("data", {}), seed, builder.preprocessors())


def _format_1_pipeline(out: Path | str | None) -> Pipeline | None:
    """Returns the untyped columns of a run that began in format 1, which must be read as they were then to resume."""
    for path in checkpoints_in(Path(out)) if out else ():
        with suppress(UsageError), translate_file_errors(path):
            state = decode((header_of(path) or {})["preprocess"], {})["schema"]
            return Pipeline(Schema.from_state(state)) if state and not state.get("is_typed") else None
    return None


def _build_network_and_data(
    builder: SectionBuilder,
    losses: dict[str, Any],
    options: RunOptions,
    fitted: Pipeline | None,
    format_1_pipeline: Pipeline | None,
    first_format: int,
    earlier: EarlierModel | None,
) -> tuple[nn.Module, PreparedData]:
    """Builds the network and prepares the data, in the order that the config needs.

    A `[network]` comes first, since it says which dtypes the data needs. `[[layers]]` come last, since the data gives
    them their sizes. `first_format` is the storage format in which the run began.
    """
    network = builder.custom_network()
    is_whole = takes_whole_batches(losses)
    loss = next(iter(losses.values()))
    if network is None:
        has_embedding = any(normalize_name(str(layer.get("type"))) == "embedding" for layer in builder.tables["layers"])
        takes_codes = any(layer.get("type") == "columns" for layer in builder.tables["layers"])
        inputs = InputSpec(
            integers=has_embedding,
            whole=is_whole,
            batch_size=options.batch_size,
            takes_codes=takes_codes,
        )
    else:
        inputs = InputSpec.of(network, is_whole, options.batch_size)
    start = earlier.start if earlier else None
    known = fitted or format_1_pipeline
    sources = read_sources(
        builder.tables.get("data", {}),
        builder.folder,
        loss,
        known,
        first_format,
        start.pipeline.schema if start else None,
    )
    if rules_for(first_format).scales_channels:
        builder.take_channels_for_features()
    steps = fitted or builder.preprocessors()

    def is_cacheable(prepared: PreparedData) -> bool:
        is_in_memory = all(isinstance(data, ArrayData) for data in prepared.sets.values())
        return (
            not (fitted or earlier)
            and is_in_memory
            and all(isinstance(source, Source | Split) for source in sources.values())
        )

    depends_on = (
        builder.tables["data"],
        builder.tables.get("preprocess"),
        type(loss),
        inputs.dtype,
        inputs.integers,
        inputs.whole,
        inputs.takes_codes,
        options.seed,
        first_format,
        options.device,
        fitted,
        earlier,
    )
    prepared = cached(
        "prepared",
        {},
        lambda: prepare(sources, steps, inputs, options.seed, first_format, start),
        depends_on,
        is_cacheable,
    )
    if network is None:
        network = builder.graph(prepared.sets["train"].first_shape(), prepared.pipeline.codes, prepared.pipeline.bags)
    return network, prepared


def _adopt_model(builder: SectionBuilder, spec: RunSpec, model: Path) -> Pipeline | None:
    """Gives the run a saved model's seed, for the split that it was trained with, and returns its preprocessing."""
    file = model_file(model)
    header = header_of(file)
    with error_context(spec.name):
        custom = builder.preprocessors()
    with translate_file_errors(file), error_context(str(file)):
        fitted = header and Pipeline.from_state(decode(header["preprocess"], {}), custom)
    builder.tables.pop("initialisers", None)
    if header and isinstance(header.get("seed"), int) and "run.seed" not in spec.overrides:
        builder.tables.setdefault("run", {})["seed"] = header["seed"]
    return fitted if fitted and fitted.sample_shape else None


def _check_network(builder: SectionBuilder, spec: RunSpec, model: Path, network: nn.Module) -> None:
    """Raises if the saved model was trained in a network that differs from the config's."""
    with error_context(spec.name), error_context("network"):
        if validated("allow_mismatch", builder.tables.get("network", {}).get("allow_mismatch", False), bool):
            return
    file = model_file(model)
    header = header_of(file) or {}
    saved_config = run_config_of(file)
    found = network_mismatches(file, unwrap_module(network))
    if "network" not in header and not header.get("layers"):
        found = config_differences(read_config_tables(saved_config), builder.tables)
    if found:
        subject = f"{model} was trained in another network than that of {spec.name}"
        has_other_config = saved_config and saved_config.resolve() != spec.path
        remedy = f"Use {saved_config}" if has_other_config else "Give the network as it was"
        if "network" in builder.tables:
            raise mismatch_error(subject, found, remedy, "add allow_mismatch = true under [network]")
        raise UsageError(f"{subject}: {listed(found, 4)}. {remedy}")


def _check_outputs(registry: Registry, spec: RunSpec, model: Path) -> None:
    """Raises if the saved model predicts other labels or target columns than the config asks for."""
    file = model_file(model)
    if not (header := header_of(file)):
        return
    with translate_file_errors(file):
        now = describe_model(registry)
        found = name_mismatches(output_names(header), output_names(now))
        if (were := _kind_of_outputs(header)) != (are := _kind_of_outputs(now)) and header["format"] > 2:
            found.append(f"its outputs are {were}, and the config's loss takes them for {are}")
        trained = (decode(header["preprocess"], {})["schema"] or {}).get("targets", [])
    # The config's target is read as the model's whatever its name, so the check above cannot see a changed one.
    asked = spec.tables["data"]["train"].get("target", [])
    for name in [asked] if isinstance(asked, str | int) else asked:
        if not isinstance(name, str) or "*" in name or "{" in name:  # A position or a pattern cannot be compared.
            continue
        if trained and normalize_name(name) not in map(normalize_name, trained):
            found.append(f"the target was {listed(trained)} and is now {name}")
    if found:
        raise UsageError(f"{model} was trained to predict something else than {spec.name} asks: {found[0]}")


def _kind_of_outputs(header: dict[str, Any]) -> str:
    if "quantiles" in header:
        return f"the quantiles {listed(header['quantiles']['levels'], 1000)}"
    return "logarithms" if header["link"] == "rate" else "plain values"


def load_model_with_config(spec: RunSpec, model: Path, trainer: Callable[..., Run]) -> Model:
    """Loads a saved model whose network or preprocessors are user code that the config names.

    The config's data is read only if the model cannot be built without it.
    """
    if folds := folds_of(model):
        return ensemble_of_folds([load_model_with_config(spec, fold, trainer) for fold in folds], model)
    spec = one_fold(spec)
    builder = SectionBuilder(spec)
    header = header_of(model_file(model))
    with error_context(spec.name), fork_rng():
        network = builder.custom_network()
        custom = builder.preprocessors()
        if header and header["input_shape"] and not header["layers"] and network is None:
            state = decode(header["preprocess"], {})
            network = builder.graph(tuple(header["input_shape"]), state.get("codes"), state.get("bags"))
    if header and (network is not None or header["layers"]):
        loaded = load_model(model, network, custom, allow_mismatch=True)
        if network is not None:
            _check_network(builder, spec, model, network)
        return loaded
    run, _ = build(dataclasses.replace(spec, model=model), trainer, None)
    return Model.of(run.registry)
