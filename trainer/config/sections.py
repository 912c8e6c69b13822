"""Builds the object that each section of a config describes."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from torch import nn

from trainer.config.spec import RunSpec
from trainer.core.construction import checked_arguments, instantiate, resolve_type
from trainer.core.errors import UsageError, error_context
from trainer.core.names import snake_case, suggestion
from trainer.data.preprocessing.preprocessor import Preprocessor
from trainer.hooks.augmentation import Transform
from trainer.networks.graph import Graph, resolved_layers
from trainer.registry.tree import Registry
from trainer.scheduling.hook import OPTIONS, Hook
from trainer.scheduling.options import check_constructor

_VALIDATION_KEYS = ("data", "network", "batch_size", *OPTIONS)


class Run(Protocol):
    """The public methods of a `Trainer` that a config needs."""

    registry: Registry

    def add_hook(self, hook: Any, name: str, **options: Any) -> Hook: ...
    def add_scorer(self, scorer: Any, on: Any, name: str, every: Any) -> None: ...
    def add_validation(self, name: str, **options: Any) -> None: ...


class SectionBuilder:
    """Builds a config's sections. It works on a copy of the spec's tables, and makes each path in them absolute."""

    def __init__(self, spec: RunSpec) -> None:
        self.tables = copy.deepcopy(spec.tables)
        self.folder = spec.folder

    def section(self, name: str) -> dict[str, Any]:
        if name not in self.tables:
            raise UsageError(f"it needs a [{name}] section with a type")
        return self.tables[name]  # type: ignore[no-any-return]

    def subtables(self, section: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the name and the table of each `[section.<name>]`."""
        for name, spec in self.tables.get(section, {}).items():
            if not isinstance(spec, dict):
                raise UsageError(f"{section}.{name} should be a table of its own, such as [{section}.mine]")
            yield name, spec

    def make(
        self, kind: str, spec: dict[str, Any], *first: Any, exclude: Collection[str] = (), caller_args: int = 0
    ) -> Any:
        """Calls the table's `type` with `first`, and with its keys other than `exclude`.

        If the `type` is a plain function that still lacks `caller_args` arguments, as a loss or a hook does, it is not
        called. It is returned with the keys bound to it.
        """
        maker = resolve_type(kind, spec, self.folder)
        arguments = {key: value for key, value in spec.items() if key != "type" and key not in exclude}
        is_called_later = inspect.isfunction(maker) and 0 < caller_args <= _count_missing_arguments(maker, arguments)
        if not is_called_later:
            return instantiate(kind, spec, self.folder, *first, exclude=exclude)
        values = checked_arguments(maker, arguments, self.folder, caller_args)
        spec |= arguments
        return functools.update_wrapper(functools.partial(maker, **values), maker) if values else maker

    def custom_network(self) -> nn.Module | None:
        """Builds the `[network]`, or returns None if the config has `[[layers]]` instead."""
        if "lightning" in self.tables:
            with error_context("lightning.module"):
                return self.make("network", self.tables["lightning"].get("module"))  # type: ignore[no-any-return]
        if ("network" in self.tables) == ("layers" in self.tables):
            raise UsageError("it needs either [[layers]] or a [network], and not both")
        if "network" not in self.tables:
            return None
        with error_context("network"):
            network = self.make("network", self.tables["network"], exclude=("allow_mismatch",))
            if not isinstance(network, nn.Module):
                raise UsageError(f"its type gave a {type(network).__name__}, not an nn.Module")
        return network

    def graph(self, shape: tuple[int, ...] | None, codes: list[int] | None, bags: list[list[int]] | None) -> Graph:
        """Builds the `[[layers]]` for samples of `shape`. `codes` and `bags` are those of the `Pipeline`."""
        if shape is None:
            raise UsageError("[[layers]] take one tensor as input; for several, write a [network]")
        layers = self.tables["layers"]
        # They differ from fold to fold, so the config does not keep them.
        counts = {name: value for name, value in {"counts": codes, "bags": bags}.items() if value}
        with_counts = [counts | layer if layer.get("type") == "columns" else layer for layer in layers]
        graph = Graph(with_counts, shape, folder=self.folder)
        for spec, resolved in zip(layers, resolved_layers(graph), strict=True):
            spec |= {key: resolved[key] for key in spec}
        return graph

    def take_channels_for_features(self) -> None:
        """Has the built-in scalers of a folder of pictures work on each colour, and not on each column of pixels."""
        for spec in self.tables.get("preprocess", []) if "images" in self.tables["data"]["train"] else ():
            if spec.get("type") in ("reshape", "permute"):
                return
            is_scaler = spec.get("type") == "standardise" or (
                spec.get("type") == "normalise" and spec.get("per_feature")
            )
            if is_scaler and spec.keys().isdisjoint(("axis", "features", "on")):
                spec["axis"] = 1

    def preprocessors(self) -> list[Preprocessor]:
        preprocessors = []
        for position, spec in enumerate(self.tables.get("preprocess", [])):
            with error_context(f"preprocess.{position}"):
                parameters = inspect.signature(resolve_type("preprocess", spec, self.folder)).parameters
                # A user's class need not take these keys in its constructor, and gets them as attributes instead.
                is_built_in = isinstance(spec["type"], str) and ":" not in spec["type"]
                shared_keys = () if is_built_in else ("features", "on", "axis")
                attributes = [key for key in shared_keys if key in spec and key not in parameters]
                preprocessor = self.make("preprocess", spec, exclude=attributes)
                vars(preprocessor).update({key: spec[key] for key in attributes})
                preprocessors.append(preprocessor)
        return preprocessors

    def attach(self, run: Run) -> None:
        """Adds the config's validation runs, scorers, augmentations and hooks to `run`."""
        for name, spec in self.subtables("validations"):
            with error_context(f"validations.{name}"):
                if unknown := [key for key in spec if key not in _VALIDATION_KEYS]:
                    raise UsageError(f"unknown key {unknown[0]!r}; {suggestion(unknown[0], _VALIDATION_KEYS)}")
                run.add_validation(name, **spec)
        for name, spec in self.subtables("scorers"):
            with error_context(f"scorers.{name}"):
                attributes = [key for key in ("raw", "class_axis", "weighted") if key in spec]
                scorer = self.make("scorers", spec, exclude=("on", "every", "enabled", *attributes))
                vars(scorer).update({key: spec[key] for key in attributes})
                if spec.get("enabled", True):
                    run.add_scorer(scorer, spec.get("on", "validation"), name, spec.get("every"))
        for position, spec in enumerate(self.tables.get("augment", [])):
            with error_context(f"augment.{position}"):
                self._add_augmentation(run, spec)
        for name, spec in self.subtables("hooks"):
            with error_context(f"hooks.{name}"):
                self._add_hook(run, name, spec)

    def _add_augmentation(self, run: Run, spec: dict[str, Any]) -> None:
        made = self.make("augment", spec, exclude=("name", *OPTIONS), caller_args=1)
        if not callable(made) and not isinstance(made, Hook):
            raise UsageError(f"its type gave a {type(made).__name__}, which is neither a hook nor callable")
        name = spec.get("name") or snake_case(getattr(made, "__name__", type(made).__name__))
        taken = run.registry["hooks"].keys() | self.tables.get("hooks", {}).keys()
        candidates = itertools.chain([str(name)], (f"{name}_{number}" for number in itertools.count(2)))
        name = next(candidate for candidate in candidates if candidate not in taken)
        options = {"phase": "batch", "every": "1 step"} | _hook_options(spec)
        run.add_hook(made if isinstance(made, Hook) else Transform(made), name, **options)

    def _add_hook(self, run: Run, name: str, spec: dict[str, Any]) -> None:
        if "type" not in spec:  # The table changes the settings of a default hook.
            known = run.registry["hooks"]
            if name not in known:
                raise UsageError(f"it needs a type, unless it is one of the run's hooks; {suggestion(name, known)}")
            for key, value in spec.items():
                if key in OPTIONS:
                    known[name].scheduled(**{key: value})
                else:
                    run.registry[f"hooks.{name}.{key}"] = value
            return
        hook, options = self._build_hook(spec)
        run.add_hook(hook, name, **options)

    def _build_hook(self, spec: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Returns the hook that a table describes, and its scheduling options."""
        maker, options = resolve_type("hooks", spec, self.folder), _hook_options(spec)
        if isinstance(maker, type):
            if not issubclass(maker, Hook):
                raise UsageError(f"{maker.__name__} is not a subclass of trainer.Hook")
            check_constructor(maker)
        if isinstance(spec.get("merger"), dict):
            resolve_type("mergers", spec["merger"], self.folder)  # This makes the path of a user's file absolute.
        if "requires" in options:
            required = options["requires"] if isinstance(options["requires"], list) else [options["requires"]]
            options["requires"] = [hook.scheduled(**timing) for hook, timing in map(self._build_hook, required)]
        return self.make("hooks", spec, exclude=OPTIONS, caller_args=1), options


def _hook_options(spec: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in spec.items() if key in OPTIONS}


def _count_missing_arguments(function: Callable[..., Any], given: Collection[str]) -> int:
    """Returns how many positional parameters of `function` have no default and are not `given`."""
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.name not in given and p.kind < p.VAR_POSITIONAL for p in parameters)
