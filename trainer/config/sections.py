"""Makes each section of a config into its object."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from torch import nn

from trainer.config.spec import RunSpec
from trainer.core.construction import checked_arguments, instantiate, resolve
from trainer.core.errors import UsageError, at
from trainer.core.names import snake_case, suggestion
from trainer.data.preprocessors import Preprocessor
from trainer.hooks.augmenting import Transform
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


class Builder:
    """Works on its own copy of a spec's tables, in which it makes each path absolute as it goes."""

    def __init__(self, spec: RunSpec) -> None:
        self.tables, self.folder = copy.deepcopy(spec.tables), spec.folder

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
            return instantiate(kind, spec, self.folder, *first, less=less)
        values = checked_arguments(maker, arguments, self.folder, binds)
        spec |= arguments
        return functools.update_wrapper(functools.partial(maker, **values), maker) if values else maker

    def own_network(self) -> nn.Module | None:
        if ("network" in self.tables) == ("layers" in self.tables):
            raise UsageError("it needs either [[layers]] or a [network], and not both")
        spec = self.tables.get("network")
        with at("network"):
            made = self.make("network", spec, less=("allow_mismatch",)) if spec is not None else None
            if "network" in self.tables and not isinstance(made, nn.Module):
                raise UsageError(f"its type gave a {type(made).__name__}, not an nn.Module")
        return made

    def graph(self, shape: tuple[int, ...] | None, codes: list[int] | None) -> Graph:
        if shape is None:
            raise UsageError("[[layers]] take one tensor as input; for several, write a [network]")
        layers = self.tables["layers"]
        counts = {"counts": codes} if codes else {}  # they differ from fold to fold, so the config does not keep them
        graph = Graph(
            [counts | each if each.get("type") == "columns" else each for each in layers], shape, folder=self.folder
        )
        for spec, resolved in zip(layers, resolved_layers(graph), strict=True):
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

    def attach(self, run: Run) -> None:
        for name, spec in self.named("validations"):
            with at(f"validations.{name}"):
                if unknown := [key for key in spec if key not in _VALIDATION_KEYS]:
                    raise UsageError(f"unknown key {unknown[0]!r}; {suggestion(unknown[0], _VALIDATION_KEYS)}")
                run.add_validation(name, **spec)
        for name, spec in self.named("scorers"):
            with at(f"scorers.{name}"):
                common = [key for key in ("raw", "class_axis", "weighted") if key in spec]
                scorer = self.make("scorers", spec, less=("on", "every", "enabled", *common))
                vars(scorer).update({key: spec[key] for key in common})
                if spec.get("enabled", True):
                    run.add_scorer(scorer, spec.get("on", "validation"), name, spec.get("every"))
        for position, spec in enumerate(self.tables.get("augment", [])):
            with at(f"augment.{position}"):
                self._augment(run, spec)
        for name, spec in self.named("hooks"):
            with at(f"hooks.{name}"):
                self._hook(run, name, spec)

    def _augment(self, run: Run, spec: dict[str, Any]) -> None:
        made = self.make("augment", spec, less=("name", *OPTIONS), binds=1)
        if not callable(made) and not isinstance(made, Hook):
            raise UsageError(f"its type gave a {type(made).__name__}, which is neither a hook nor callable")
        name = spec.get("name") or snake_case(getattr(made, "__name__", type(made).__name__))
        taken = run.registry["hooks"].keys() | self.tables.get("hooks", {}).keys()
        name = next(free for n in itertools.count(1) if (free := f"{name}_{n}".removesuffix("_1")) not in taken)
        options = {"phase": "batch", "every": "1 step"} | _options(spec)
        run.add_hook(made if isinstance(made, Hook) else Transform(made), name, **options)

    def _hook(self, run: Run, name: str, spec: dict[str, Any]) -> None:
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
