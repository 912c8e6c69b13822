"""A network as an acyclic graph of named nodes."""

import functools
import graphlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from trainer.core import catalogue
from trainer.core.arguments import validated
from trainer.core.construction import instantiate
from trainer.core.errors import TrainerError, UsageError, at
from trainer.core.names import check_name, listed, suggestion
from trainer.networks.activations import evaluating
from trainer.networks.layers import Shape, spec_of
from trainer.registry.views import ModuleView, copy_into, freeze_layer

INPUT = "input"
_COMBINES = ("add", "concat", "multiply", "mean")
_WIRING = ("name", "inputs", "combine", "frozen")


class _Wire(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    combine: str | None
    last_uses: tuple[str, ...] = ()  # the values that no later node needs


class Graph(nn.Module):
    """Nodes with one input, named `input`, and one output. Each is a submodule of its name.

    `layers` are the config's `[[layers]]` tables; in Python a `type` may also be a module or a class.

    >>> graph = Graph([
    ...     {"name": "wide", "type": "dense", "size": 4, "activation": "relu"},
    ...     {"name": "out", "type": "dense", "size": 2, "inputs": ["input", "wide"], "combine": "add"},
    ... ], input_shape=(4,))
    >>> graph(torch.zeros(5, 4)).shape
    torch.Size([5, 2])
    """

    state_id = "Graph"

    def __init__(
        self, layers: Sequence[Mapping[str, Any]], input_shape: Sequence[int], *, folder: Path | None = None
    ) -> None:
        """`folder` is what a `type` such as "mine.py:Block" is relative to."""
        super().__init__()
        specs = _named(layers)
        self._wires = _ordered(specs)
        self._specs = list(specs.values())
        self._shapes: dict[str, tuple[Shape, Shape]] = {}
        values = {INPUT: torch.zeros(2, *input_shape)}
        for wire in self._wires:
            with at(f"layer {wire.name}"):
                values[wire.name] = self._add(wire, specs[wire.name], [values[n] for n in wire.inputs], folder)
            for name in wire.last_uses:
                del values[name]
        for spec in self._specs:  # a module given from Python is kept once, as a submodule
            spec["type"] = spec["type"] if isinstance(spec["type"], str) else ""

    def _add(self, wire: _Wire, spec: dict[str, Any], inputs: list[Tensor], folder: Path | None) -> Tensor:
        shapes = [tuple(value.shape[1:]) for value in inputs]
        rest = [_without_features(shape) if wire.combine == "concat" else shape for shape in shapes]
        if len(set(rest)) > 1:
            found = " and ".join(f"{name} {shape}" for name, shape in zip(wire.inputs, shapes, strict=True))
            raise UsageError(f"it cannot {wire.combine} {found}; make their shapes agree")
        value = _combined(inputs, wire.combine)
        shape = tuple(value.shape[1:])
        if hasattr(self, wire.name) or wire.name == "frozen":
            raise UsageError("every module has an attribute of that name; choose another")
        with at(f"given samples of shape {shape}"):
            module = spec["type"]
            if not isinstance(module, nn.Module):
                _check_size(spec, shape)
                module = instantiate("layers", spec, folder, less=_WIRING, input_shape=shape)
            elif arguments := [key for key in spec if key not in (*_WIRING, "type")]:
                raise UsageError(f"its module is already made, so it takes no {listed(arguments)}")
            if not isinstance(module, nn.Module):
                raise UsageError(f"its type gave a {type(module).__name__}, not an nn.Module")
            try:
                with torch.no_grad(), evaluating(module):
                    output = module(value)
            except (RuntimeError, ValueError, IndexError) as error:
                raise UsageError(f"it fails: {error}") from error
            if not isinstance(output, Tensor):
                raise UsageError(f"it returns a {type(output).__name__}, and a node must return one tensor")
        if validated("frozen", spec.get("frozen", False), bool):
            freeze_layer(module, True)
        self.add_module(wire.name, module)
        self._shapes[wire.name] = (shape, tuple(output.shape[1:]))
        return output

    def forward(self, input: Tensor) -> Tensor:
        values = {INPUT: input}
        for name, inputs, combine, last_uses in self._wires:
            try:
                value = values[inputs[0]] if combine is None else _combined([values[n] for n in inputs], combine)
                value = values[name] = self._modules[name](value)  # type: ignore[misc]
            except Exception as error:
                shapes = listed(tuple(values[n].shape) for n in inputs)
                if isinstance(error, TrainerError):
                    error.prefix(f"layer {name}, given {shapes}")
                else:
                    error.add_note(f"in layer {name}, given {shapes}")
                raise
            for used in last_uses:
                del values[used]
        return value

    @property
    def shapes(self) -> dict[str, tuple[Shape, Shape]]:
        """Each node's input and output shape, for one sample."""
        return dict(self._shapes)

    @property
    def is_chain(self) -> bool:
        before = [INPUT, *self._modules]
        return [(wire.name, wire.inputs) for wire in self._wires] == [
            (name, (earlier,)) for earlier, name in zip(before, self._modules, strict=False)
        ]

    def load_nodes(self, nodes: Mapping[str, Mapping[str, Any] | nn.Module]) -> None:
        """Copies tensors into some nodes or all, as in `{"out": {"weight": w}}`. All or nothing."""
        copies = []
        for name, given in nodes.items():
            if name not in self._modules:
                raise UsageError(f"there is no layer {name!r}; {suggestion(name, self._modules)}")
            own = self.get_submodule(name).state_dict()
            for key, value in (given.state_dict() if isinstance(given, nn.Module) else given).items():
                if key not in own:
                    raise UsageError(f"layer {name} has no {key!r}; {suggestion(key, own)}")
                copy_into(staged := torch.empty_like(own[key]), value, f"layers.{name}.{key}")
                copies.append((own[key], staged))
        for tensor, staged in copies:
            tensor.copy_(staged)


def _check_size(spec: dict[str, Any], shape: Shape) -> None:
    """A built-in layer with large numbers is first made without memory, to see whether it could have any."""
    given = (
        sum(value) if key == "counts" and isinstance(value, list) and set(map(type, value)) <= {int} else value
        for key, value in spec.items()
    )
    values = [item for value in given for item in (value if isinstance(value, list | tuple) else [value])]
    sizes = [abs(value) or 1 for value in values if type(value) is int]
    is_large = math.prod(sizes) * max([math.prod(shape), *sizes]) > 2**26
    if not is_large or not catalogue.is_built_in("layers", spec["type"]) or torch.get_default_device().type == "meta":
        return
    try:
        with torch.device("meta"):
            module = instantiate("layers", dict(spec), None, less=_WIRING, input_shape=shape)
        needed = sum(parameter.nbytes for parameter in module.parameters())
    except RuntimeError:  # the size overflows
        needed = 2**63
    if needed > (memory := psutil.virtual_memory().total):
        raise UsageError(
            f"its weights would take {needed / 2**30:,.0f} GiB, and this machine has {memory / 2**30:,.0f}; "
            "make it smaller"
        )


def wiring_of(graph: Graph) -> list[tuple[str, tuple[str, ...], str | None]]:
    """Each node's name, its inputs and how they are combined, in the order of the forward pass."""
    return [(wire.name, wire.inputs, wire.combine) for wire in graph._wires]


def resolved_layers(graph: Graph) -> list[dict[str, Any]]:
    """The tables that it was made from, with their names, their inputs and full paths."""
    return graph._specs


def specs_of(network: nn.Module) -> list[dict[str, Any]] | None:
    """Built-in layers that rebuild `network` as it is now, or None if only its own code can."""
    if any(
        name.endswith(("_g", "_v", "_orig")) or ".parametrizations." in name for name, _ in network.named_parameters()
    ):
        return None  # `weight_norm` and its like
    if type(network) is nn.Sequential:
        found = {name: module and spec_of(module) for name, module in network._modules.items()}
        return [{"name": name, **spec} for name, spec in found.items() if spec] if all(found.values()) else None
    if type(network) is not Graph or not all(catalogue.is_built_in("layers", s["type"]) for s in network._specs):
        return None
    specs = []
    for spec in network._specs:
        view = ModuleView(network.get_submodule(spec["name"]))
        live = {key: getattr(view.owner, key) for key in ("activation", "p", "negative_slope") if key in view.names()}
        specs.append(spec | live)
    return specs


def _feature_axis(dimensions: int) -> int:
    """Within one sample: an image's channels come first, and any other's features last."""
    return 0 if dimensions >= 3 else -1


def _without_features(shape: Shape) -> Shape:
    return (len(shape), *(shape[1:] if _feature_axis(len(shape)) == 0 else shape[:-1]))


def _combined(values: list[Tensor], combine: str | None) -> Tensor:
    if combine == "concat":
        return torch.cat(values, 1 if _feature_axis(values[0].ndim - 1) == 0 else -1)
    total = functools.reduce(torch.mul if combine == "multiply" else torch.add, values)
    return total / len(values) if combine == "mean" else total


def _named(layers: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    if not isinstance(layers, Sequence) or not layers or not all(isinstance(s, Mapping) for s in layers):
        raise UsageError("a graph needs a list of one or more layers, each a table: write [[layers]]")
    specs: dict[str, dict[str, Any]] = {}
    above = INPUT
    for position, layer in enumerate(layers):
        name = check_name(layer.get("name", str(position)), "a layer")
        if name in specs or name == INPUT:
            raise UsageError(f"layer {name}: that name is taken; give each layer its own")
        if "type" not in layer:
            raise UsageError(f'layer {name}: it needs a type, such as type = "dense"')
        with at(f"layer {name}"):
            inputs = validated("inputs", layer.get("inputs", above), str | list[str])
        specs[name] = {**layer, "name": name, "inputs": [inputs] if isinstance(inputs, str) else inputs}
        above = name
    return specs


def _ordered(specs: dict[str, dict[str, Any]]) -> list[_Wire]:
    for name, spec in specs.items():
        with at(f"layer {name}"):
            for source in spec["inputs"] or [""]:
                if source != INPUT and source not in specs:
                    raise UsageError(f"its input {source!r} is no layer; {suggestion(source, [INPUT, *specs])}")
            combine = spec.get("combine")
            if combine not in _COMBINES and (combine is not None or len(spec["inputs"]) > 1):
                given = f"combine = {combine!r}" if combine else f"{len(spec['inputs'])} inputs but no combine"
                raise UsageError(f"it has {given}; set combine to one of {', '.join(_COMBINES)}")
    try:
        order = list(graphlib.TopologicalSorter({n: s["inputs"] for n, s in specs.items()}).static_order())
    except graphlib.CycleError as error:
        raise UsageError(f"the layers {' -> '.join(error.args[1])} form a cycle; change one's inputs") from None
    position = {name: i for i, name in enumerate([INPUT, *specs])}
    if all(position[source] < position[name] for name, spec in specs.items() for source in spec["inputs"]):
        order = list(position)  # as listed, where that works
    last_user = {source: name for name in order[1:] for source in specs[name]["inputs"]}
    if len(ends := [name for name in specs if name not in last_user]) > 1:
        raise UsageError(
            f"layer {ends[0]}: nothing uses it, and only one layer ({ends[-1]}) can be the output; "
            "list it in a layer's inputs, or remove it"
        )
    return [
        _Wire(name, inputs, specs[name].get("combine"), tuple({s for s in inputs if last_user[s] == name}))
        for name in order[1:]
        for inputs in [tuple(specs[name]["inputs"])]
    ]
