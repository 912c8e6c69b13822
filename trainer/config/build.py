"""Makes each section of a config into its object."""

import functools
import inspect
import json
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainer import construction
from trainer.config.document import Config
from trainer.config.sources import read_sources
from trainer.construction import checked_arguments, construct, resolve
from trainer.data.pipeline import Pipeline
from trainer.data.prepare import Wants, prepare
from trainer.distributed.workers import Workers
from trainer.errors import UsageError, at
from trainer.facade import Trainer, schedule_from
from trainer.loop.optimizers import parameter_groups
from trainer.names import squashed, suggestion
from trainer.networks.graph import Graph
from trainer.networks.initialisers import initialise
from trainer.networks.objective import BatchLoss
from trainer.options import DistributedOptions, RunOptions
from trainer.preprocessors import Preprocessor
from trainer.randomness import private_randomness
from trainer.scheduling.hook import OPTIONS, Hook
from trainer.scheduling.slot import check_constructor
from trainer.storage.encoding import decode
from trainer.storage.folders import ORIGIN
from trainer.storage.headers import FORMAT, header_of, model_file, reading
from trainer.storage.models import Model, load_model
from trainer.storage.tensors import load_weights, read_tensors

_VALIDATION_KEYS = ("data", "network", "batch_size", *OPTIONS)


class _Builder:
    def __init__(self, config: Config) -> None:
        self.tables, self.folder = config.tables, config.folder

    def section(self, name: str) -> dict[str, Any]:
        if name not in self.tables:
            raise UsageError(f"it needs a [{name}] section with a type")
        return self.tables[name]  # type: ignore[no-any-return]

    def named(self, section: str) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, spec in self.tables.get(section, {}).items():
            if not isinstance(spec, dict):
                raise UsageError(f"{section}.{name} should be a table of its own, such as [{section}.mine]")
            yield name, spec

    def make(self, kind: str, spec: dict[str, Any], *first: Any, less: Collection[str] = (), binds: int = 0) -> Any:
        """Calls the `type` with the keys other than `less`.

        A plain function that needs `binds` arguments from its caller gets the keys bound to it.
        """
        maker = resolve(kind, spec, self.folder)
        arguments = {key: value for key, value in spec.items() if key != "type" and key not in less}
        if not (binds and inspect.isfunction(maker) and _needed(maker, arguments) >= binds):
            return construction.made(kind, spec, self.folder, *first, less=less)
        values = checked_arguments(maker, arguments, self.folder, binds)
        spec |= arguments
        return functools.update_wrapper(functools.partial(maker, **values), maker) if values else maker

    def own_network(self) -> nn.Module | None:
        if ("network" in self.tables) == ("layers" in self.tables):
            raise UsageError("it needs either [[layers]] or a [network], and not both")
        with at("network"):
            made = self.make("network", self.tables["network"]) if "network" in self.tables else None
            if "network" in self.tables and not isinstance(made, nn.Module):
                raise UsageError(f"its type gave a {type(made).__name__}, not an nn.Module")
        return made

    def graph(self, shape: tuple[int, ...] | None) -> Graph:
        if shape is None:
            raise UsageError("[[layers]] take one tensor as input; for several, write a [network]")
        layers = self.tables["layers"]
        graph = Graph(layers, shape, folder=self.folder)
        for spec, resolved in zip(layers, graph._specs, strict=True):
            spec |= {key: resolved[key] for key in spec}
        return graph

    def preprocessors(self) -> list[Preprocessor]:
        made = []
        for position, spec in enumerate(self.tables.get("preprocess", [])):
            with at(f"preprocess.{position}"):
                taken = inspect.signature(resolve("preprocess", spec, self.folder)).parameters
                is_own = ":" in spec["type"]
                common = [key for key in ("features", "on", "axis") if key in spec and key not in taken and is_own]
                made.append(self.make("preprocess", spec, less=common))
                vars(made[-1]).update({key: spec[key] for key in common})
        return made

    def optimizer(self, network: nn.Module) -> Optimizer:
        spec = self.section("optimizer")
        with at("optimizer"):
            groups = spec.get("groups", {})
            if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
                raise UsageError('write each group as groups.<name> = { match = "…", … }')
            parameters = parameter_groups(network, groups)
            if not parameters:
                raise UsageError("the network has no parameters to train")
            ours = ("groups", "schedule", "clip_norm", "clip_value")
            made: Optimizer = self.make("optimizer", spec, parameters, less=ours)
            for name, group in groups.items():
                for key in set(group) - {"match", "lr_scale", *made.defaults}:
                    raise UsageError(
                        f"group {name}: unknown key {key!r}; {suggestion(key, ['lr_scale', *made.defaults])}"
                    )
        return made

    def attach(self, run: Trainer) -> None:
        for name, spec in self.named("validations"):
            with at(f"validations.{name}"):
                if unknown := [key for key in spec if key not in _VALIDATION_KEYS]:
                    raise UsageError(f"unknown key {unknown[0]!r}; {suggestion(unknown[0], _VALIDATION_KEYS)}")
                run.add_validation(name, **spec)
        for name, spec in self.named("scorers"):
            with at(f"scorers.{name}"):
                common = [key for key in ("raw", "class_axis") if key in spec]
                scorer = self.make("scorers", spec, less=("on", "every", "enabled", *common))
                vars(scorer).update({key: spec[key] for key in common})
                if spec.get("enabled", True):
                    run.add_scorer(scorer, spec.get("on", "validation"), name, spec.get("every"))
        for name, spec in self.named("hooks"):
            with at(f"hooks.{name}"):
                self._hook(run, name, spec)

    def _hook(self, run: Trainer, name: str, spec: dict[str, Any]) -> None:
        if "type" not in spec:  # settings for a default hook
            if name not in (known := run.registry["hooks"]):
                raise UsageError(f"it needs a type, unless it is one of the run's hooks; {suggestion(name, known)}")
            for key, value in spec.items():
                if key in OPTIONS:
                    known[name].scheduled(**{key: value})
                else:
                    run.registry[f"hooks.{name}.{key}"] = value
            return
        hook, options = self._one_hook(spec)
        run.add_hook(hook, name, **options)

    def _one_hook(self, spec: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        maker, options = resolve("hooks", spec, self.folder), _options(spec)
        if isinstance(maker, type):
            if not issubclass(maker, Hook):
                raise UsageError(f"{maker.__name__} is not a subclass of trainer.Hook")
            check_constructor(maker)
        if isinstance(spec.get("merger"), dict):
            resolve("mergers", spec["merger"], self.folder)  # leaves a user's file with a full path
        if "requires" in options:
            helpers = options["requires"] if isinstance(options["requires"], list) else [options["requires"]]
            options["requires"] = [hook.scheduled(**own) for hook, own in map(self._one_hook, helpers)]
        return self.make("hooks", spec, less=OPTIONS, binds=1), options


def _options(spec: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in spec.items() if key in OPTIONS}


def _needed(function: Callable[..., Any], given: Collection[str]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.name not in given and p.kind < p.VAR_POSITIONAL for p in parameters)


def distributed_options(config: Config) -> DistributedOptions:
    with at(config.name), at("distributed"):
        return construct(DistributedOptions, config.tables.get("distributed", {}), config.folder)  # type: ignore[no-any-return]


def load_with(config: Config, model: Path) -> Model:
    """A saved model whose own classes come from a config. It reads no data if it can help it."""
    builder, header = _Builder(config), header_of(model_file(model))
    with at(config.name), private_randomness():
        network, custom = builder.own_network(), builder.preprocessors()
        if header and header["input_shape"] and not header["layers"] and network is None:
            network = builder.graph(tuple(header["input_shape"]))
    if header and (network is not None or header["layers"]):
        return load_model(model, network, custom)
    return Model.of(scoring(config, model).registry)


def scoring(config: Config, model: Path) -> Trainer:
    """The config's run with a saved model's weights, and its preprocessing as it was fitted."""
    file = model_file(model)
    header = header_of(file)
    with at(config.name):
        custom = _Builder(config).preprocessors()
    with reading(file), at(str(file)):
        fitted = header and Pipeline.from_state(decode(header["preprocess"], {}), custom)
    config.tables.pop("initialisers", None)
    if header and isinstance(header.get("seed"), int) and "run.seed" not in config.overrides:
        config.tables.setdefault("run", {})["seed"] = header["seed"]  # for the split that it was trained with
    run = build(Trainer, config, None, fitted if fitted and fitted.sample_shape else None)
    with at(str(file)):
        load_weights(run.registry["network.self"], read_tensors(file))
    return run


def build(trainer: type[Trainer], config: Config, out: Path | str | None, fitted: Pipeline | None = None) -> Trainer:
    builder, tables = _Builder(config), config.tables
    Workers.joined(distributed_options(config).timeout)
    with at(config.name):
        with at("run"):
            options: RunOptions = construct(RunOptions, tables.get("run", {}), None)
        with private_randomness(options.seed):
            spec = builder.section("loss")
            with at("loss"):
                loss = builder.make("loss", spec, less=("link",), binds=2)
            network, is_whole = builder.own_network(), isinstance(loss, BatchLoss)
            embeds = any(squashed(str(layer.get("type"))) == "embedding" for layer in tables.get("layers", ()))
            wants = Wants(integers=embeds, whole=is_whole, batch_size=options.batch_size)
            wants = wants if network is None else Wants.of(network, is_whole, options.batch_size)
            sources = read_sources(tables.get("data", {}), config.folder, loss, fitted.schema if fitted else None)
            prepared = prepare(sources, fitted or builder.preprocessors(), wants, options.seed)
            network = builder.graph(prepared.sets["train"].first_shape()) if network is None else network
            initialise(network, tables.get("initialisers", {}), folder=config.folder)
            optimizer, settings = builder.optimizer(network), tables["optimizer"]
            with at("optimizer.schedule"):
                schedule = settings.get("schedule") and schedule_from(settings["schedule"], optimizer, config.folder)
            sharing = tables.get("distributed", {})
            for key, kind in (("merger", "mergers"), ("outer", "optimizer")):
                with at(f"distributed.{key}"):
                    if isinstance(sharing.get(key), dict):
                        resolve(kind, sharing[key], config.folder)
            run = trainer(
                network, optimizer, loss, prepared, out=out, schedule=schedule, link=spec.get("link"),  # type: ignore[arg-type]
                clip_norm=settings.get("clip_norm"), clip_value=settings.get("clip_value"),
                distributed=sharing, **tables.get("run", {}),
            )  # fmt: skip
            builder.attach(run)
    rules = {
        k: {n: v for n, v in r.items() if n != "path"}
        for k, r in tables.get("initialisers", {}).items()
        if isinstance(r, dict)
    }
    run._session.resumption.extra_facts["[initialisers]"] = json.dumps(rules, default=str)
    origin = {"format": FORMAT, "config": str(config.path), "kept": config.kept}
    run._files.texts = {"config.toml": config.text(), ORIGIN: json.dumps(origin, default=str)}
    return run
