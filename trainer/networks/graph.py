"""A network as an acyclic graph of named nodes."""

import functools
import graphlib
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from trainer.core import catalogue
from trainer.core.arguments import validated
from trainer.core.construction import instantiate
from trainer.core.errors import TrainerError, UsageError, error_context
from trainer.core.names import check_name, listed, suggestion
from trainer.networks.activations import eval_mode
from trainer.networks.layers import Shape, spec_of
from trainer.registry.views import ModuleView, copy_into, freeze_layer

INPUT = "input"
_COMBINES = ("add", "concat", "multiply", "mean")
_MAX_UNCHECKED_ELEMENTS = 2**26
# These keys of a layer's table are the graph's, and are not passed to the layer.
_GRAPH_KEYS = ("name", "inputs", "combine", "frozen")


class _Wire(NamedTuple):
    """How one node gets its input."""

    name: str
    inputs: tuple[str, ...]
    combine: str | None
    last_uses: tuple[str, ...] = ()  # No later node needs these values, so they can be freed.


class Graph(nn.Module):
    """A network of named layers with one input, called `input`, and one output. Each layer is a submodule.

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
        """Builds each layer for the shape that reaches it. A `type` such as "mine.py:Block" is relative to `folder`."""
        super().__init__()
        specs = _specs_by_name(layers)
        self._wires = _sorted_wires(specs)
        self._specs = list(specs.values())
        self._shapes: dict[str, tuple[Shape, Shape]] = {}
        values = {INPUT: torch.zeros(2, *input_shape)}
        for wire in self._wires:
            inputs = [values[name] for name in wire.inputs]
            with error_context(f"layer {wire.name}"):
                values[wire.name] = self._add_node(wire, specs[wire.name], inputs, folder)
            for name in wire.last_uses:
                del values[name]
        for spec in self._specs:
            if not isinstance(spec["type"], str):
                spec["type"] = ""  # A module that was given from Python is kept only once, as a submodule.

    def _add_node(self, wire: _Wire, spec: dict[str, Any], inputs: list[Tensor], folder: Path | None) -> Tensor:
        """Builds a node's module and adds it as a submodule. Returns its output for the placeholder `inputs`."""
        _check_can_combine(wire, inputs)
        value = _combined(inputs, wire.combine)
        shape = tuple(value.shape[1:])
        if hasattr(self, wire.name) or wire.name == "frozen":
            raise UsageError("every module has an attribute of that name; choose another")
        with error_context(f"given samples of shape {shape}"):
            module = _build_module(spec, shape, folder)
            output = _dry_run(module, value)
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
        """Returns each node's input shape and output shape, for one sample."""
        return dict(self._shapes)

    @property
    def is_chain(self) -> bool:
        """True if each node takes only the output of the one before it, as in an `nn.Sequential`."""
        chain = [(name, (previous,)) for previous, name in itertools.pairwise([INPUT, *self._modules])]
        return [(wire.name, wire.inputs) for wire in self._wires] == chain

    def load_nodes(self, nodes: Mapping[str, Mapping[str, Any] | nn.Module]) -> None:
        """Copies tensors into some nodes or all, as in `{"out": {"weight": w}}`. An error changes nothing."""
        copies = []
        for name, given in nodes.items():
            if name not in self._modules:
                raise UsageError(f"there is no layer {name!r}; {suggestion(name, self._modules)}")
            own = self.get_submodule(name).state_dict()
            tensors = given.state_dict() if isinstance(given, nn.Module) else given
            for key, value in tensors.items():
                if key not in own:
                    raise UsageError(f"layer {name} has no {key!r}; {suggestion(key, own)}")
                staged = torch.empty_like(own[key])
                copy_into(staged, value, f"layers.{name}.{key}")
                copies.append((own[key], staged))
        for tensor, staged in copies:
            tensor.copy_(staged)


def values_per_sample(network: nn.Module) -> int | None:
    """Returns how many values a sample's activations have, if the network is a `Graph` of only built-in layers.

    In evaluation mode such a network is known to treat each sample alone, and to have no side effects.
    """
    if type(network) is not Graph or not all(catalogue.is_built_in("layers", spec["type"]) for spec in network._specs):
        return None
    for module in network.modules():
        is_built_in = type(module).__module__.startswith(("trainer.networks.", "torch.nn."))
        if not is_built_in or module._forward_hooks or module._forward_pre_hooks:
            return None
    return sum(math.prod(shape) for shapes in network._shapes.values() for shape in shapes)


def _check_can_combine(wire: _Wire, inputs: list[Tensor]) -> None:
    """Raises unless the shapes of a node's inputs agree. For "concat", their numbers of features may differ."""
    shapes = [tuple(value.shape[1:]) for value in inputs]
    compared = {_without_features(shape) if wire.combine == "concat" else shape for shape in shapes}
    if len(compared) > 1:
        found = " and ".join(f"{name} {shape}" for name, shape in zip(wire.inputs, shapes, strict=True))
        raise UsageError(f"it cannot {wire.combine} {found}; make their shapes agree")


def _build_module(spec: dict[str, Any], shape: Shape, folder: Path | None) -> nn.Module:
    """Returns the module that a layer's table describes, for samples of `shape`."""
    module = spec["type"]
    if isinstance(module, nn.Module):
        if arguments := [key for key in spec if key not in (*_GRAPH_KEYS, "type")]:
            raise UsageError(f"its module is already made, so it takes no {listed(arguments)}")
        return module
    _check_fits_in_memory(spec, shape)
    module = instantiate("layers", spec, folder, exclude=_GRAPH_KEYS, input_shape=shape)
    if not isinstance(module, nn.Module):
        raise UsageError(f"its type gave a {type(module).__name__}, not an nn.Module")
    return module


def _dry_run(module: nn.Module, value: Tensor) -> Tensor:
    """Returns the module's output for `value` without changing its state, and raises unless that is one tensor."""
    # Arithmetic on the meta device takes seconds to import, which the commonest layers spare a model's loading.
    if value.is_meta and (output_shape := getattr(module, "_output_shape", None)):
        return value.new_empty(len(value), *output_shape(tuple(value.shape[1:])))
    try:
        with torch.no_grad(), eval_mode(module):
            output = module(value)
    except (RuntimeError, ValueError, IndexError) as error:
        raise UsageError(f"it fails: {error}") from error
    if not isinstance(output, Tensor):
        raise UsageError(f"it returns a {type(output).__name__}, and a node must return one tensor")
    return output


def _sizes_in(spec: dict[str, Any]) -> list[int]:
    """Returns the integers in a layer's table, made positive. The `counts` or `bags` of `columns` make one size."""
    values = []
    for key, value in spec.items():
        if key == "counts" and isinstance(value, list) and all(type(item) is int for item in value):
            values.append(sum(value))
        elif key == "bags" and isinstance(value, list):
            values.append(sum(bag[-1] for bag in value if isinstance(bag, list) and bag and type(bag[-1]) is int))
        elif isinstance(value, list | tuple):
            values.extend(value)
        else:
            values.append(value)
    return [abs(value) or 1 for value in values if type(value) is int]


def _check_fits_in_memory(spec: dict[str, Any], shape: Shape) -> None:
    """Raises if a built-in layer's weights would exceed this machine's memory. It tries large ones on "meta"."""
    sizes = _sizes_in(spec)
    is_large = math.prod(sizes) * max([math.prod(shape), *sizes]) > _MAX_UNCHECKED_ELEMENTS
    if not is_large or not catalogue.is_built_in("layers", spec["type"]) or torch.get_default_device().type == "meta":
        return
    try:
        with torch.device("meta"):
            module = instantiate("layers", dict(spec), None, exclude=_GRAPH_KEYS, input_shape=shape)
        needed = sum(parameter.nbytes for parameter in module.parameters())
    except RuntimeError:  # The size overflows.
        needed = 2**63
    memory = psutil.virtual_memory().total
    if needed > memory:
        raise UsageError(
            f"its weights would take {needed / 2**30:,.0f} GiB, and this machine has {memory / 2**30:,.0f}; "
            "make it smaller"
        )


def wiring_of(graph: Graph) -> list[tuple[str, tuple[str, ...], str | None]]:
    """Returns each node's name, its inputs and how they are combined, in the order of the forward pass."""
    return [(wire.name, wire.inputs, wire.combine) for wire in graph._wires]


def resolved_layers(graph: Graph) -> list[dict[str, Any]]:
    """Returns the tables that the graph was built from, with their names, inputs and absolute paths filled in."""
    return graph._specs


def specs_of(network: nn.Module) -> list[dict[str, Any]] | None:
    """Returns the tables of built-in layers that rebuild `network` as it is now, or None if only its own code can."""
    if _is_reparametrized(network):
        return None
    if type(network) is nn.Sequential:
        return _specs_of_sequential(network)
    if type(network) is not Graph or not all(catalogue.is_built_in("layers", spec["type"]) for spec in network._specs):
        return None
    specs = []
    for spec in network._specs:
        # A hook may have changed these settings since the layer was built.
        view = ModuleView(network.get_submodule(spec["name"]))
        live = {key: getattr(view.owner, key) for key in ("activation", "p", "negative_slope") if key in view.names()}
        specs.append(spec | live)
    return specs


def _is_reparametrized(network: nn.Module) -> bool:
    """Returns whether `weight_norm`, `spectral_norm` or another parametrization computes any of the weights."""
    names = (name for name, _ in network.named_parameters())
    return any(name.endswith(("_g", "_v", "_orig")) or ".parametrizations." in name for name in names)


def _specs_of_sequential(network: nn.Sequential) -> list[dict[str, Any]] | None:
    specs = []
    for name, module in network._modules.items():
        spec = None if module is None else spec_of(module)
        if spec is None:
            return None
        specs.append({"name": name, **spec})
    return specs


def _is_channels_first(sample_dimensions: int) -> bool:
    """Returns whether a sample is an image, whose channels come first. Any other sample has its features last."""
    return sample_dimensions >= 3


def _without_features(shape: Shape) -> Shape:
    """Returns what must agree for samples to be concatenated: their number of axes, and the sizes of the other axes."""
    others = shape[1:] if _is_channels_first(len(shape)) else shape[:-1]
    return (len(shape), *others)


def _combined(values: list[Tensor], combine: str | None) -> Tensor:
    if combine == "concat":
        return torch.cat(values, 1 if _is_channels_first(values[0].ndim - 1) else -1)
    total = functools.reduce(torch.mul if combine == "multiply" else torch.add, values)
    return total / len(values) if combine == "mean" else total


def _specs_by_name(layers: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Returns a copy of each layer's table with `name` and `inputs` filled in. The default input is the layer above."""
    if not isinstance(layers, Sequence) or not layers or not all(isinstance(layer, Mapping) for layer in layers):
        raise UsageError("a graph needs a list of one or more layers, each a table: write [[layers]]")
    specs: dict[str, dict[str, Any]] = {}
    above = INPUT
    for position, layer in enumerate(layers):
        name = check_name(layer.get("name", str(position)), "a layer")
        if name in specs or name == INPUT:
            raise UsageError(f"layer {name}: that name is taken; give each layer its own")
        if "type" not in layer:
            raise UsageError(f'layer {name}: it needs a type, such as type = "dense"')
        with error_context(f"layer {name}"):
            inputs = validated("inputs", layer.get("inputs", above), str | list[str])
        specs[name] = {**layer, "name": name, "inputs": [inputs] if isinstance(inputs, str) else inputs}
        above = name
    return specs


def _check_inputs(spec: dict[str, Any], names: Collection[str]) -> None:
    """Raises unless a layer's inputs are among `names`, and it says how to combine them if there are several."""
    for source in spec["inputs"] or [""]:
        if source != INPUT and source not in names:
            raise UsageError(f"its input {source!r} is no layer; {suggestion(source, [INPUT, *names])}")
    combine = spec.get("combine")
    if combine not in _COMBINES and (combine is not None or len(spec["inputs"]) > 1):
        given = f"combine = {combine!r}" if combine else f"{len(spec['inputs'])} inputs but no combine"
        raise UsageError(f"it has {given}; set combine to one of {', '.join(_COMBINES)}")


def _execution_order(specs: dict[str, dict[str, Any]]) -> list[str]:
    """Returns the layers' names as they are listed if each follows its inputs, or else in a topological order."""
    inputs = {name: spec["inputs"] for name, spec in specs.items()}
    position = {name: index for index, name in enumerate([INPUT, *specs])}
    if all(position[source] < position[name] for name in specs for source in inputs[name]):
        return list(specs)
    try:
        return [name for name in graphlib.TopologicalSorter(inputs).static_order() if name != INPUT]
    except graphlib.CycleError as error:
        raise UsageError(f"the layers {' -> '.join(error.args[1])} form a cycle; change one's inputs") from None


def _sorted_wires(specs: dict[str, dict[str, Any]]) -> list[_Wire]:
    """Validates how the layers are connected, and returns their wires in the order of the forward pass."""
    for name, spec in specs.items():
        with error_context(f"layer {name}"):
            _check_inputs(spec, specs)
    order = _execution_order(specs)
    last_user = {source: name for name in order for source in specs[name]["inputs"]}
    unused = [name for name in specs if name not in last_user]
    if len(unused) > 1:
        raise UsageError(
            f"layer {unused[0]}: nothing uses it, and only one layer ({unused[-1]}) can be the output; "
            "list it in a layer's inputs, or remove it"
        )
    wires = []
    for name in order:
        inputs = tuple(specs[name]["inputs"])
        last_uses = tuple({source for source in inputs if last_user[source] == name})
        wires.append(_Wire(name, inputs, specs[name].get("combine"), last_uses))
    return wires
