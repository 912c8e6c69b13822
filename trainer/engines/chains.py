"""Reads a network as a chain that the kernels can run, or says why it is not one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainer.native import core
from trainer.native.tensors import UnsupportedError, array
from trainer.networks.graph import Graph
from trainer.networks.layers import Dense

Function = core.Function
_PLAIN = {nn.ReLU: Function.relu, nn.Sigmoid: Function.sigmoid, nn.Tanh: Function.tanh}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def watched_dicts(module: nn.Module, what: str) -> list[dict[Any, Any]]:
    """What must stay as it is for `module` to do only what its class does."""
    hooks = [getattr(module, name) for name in _HOOKS]
    hooks += [getattr(nn.modules.module, "_global" + name) for name in _HOOKS]
    if any(hooks):
        raise UnsupportedError(f"{what} has a forward or backward hook")
    if "forward" in vars(module) or vars(module).get("_compiled_call_impl"):
        raise UnsupportedError(f"{what} has its forward replaced")
    return [vars(module), module._modules, module._parameters, module._buffers, *hooks]


@dataclass
class _Stage:
    width: int
    name: str = ""
    dense: nn.Linear | None = None
    after: list[tuple[Function, float]] = field(default_factory=list)


class ChainPlan:
    """Dense layers, each with the elementwise layers that follow it."""

    def __init__(self, network: nn.Module, sample_shape: tuple[int, ...], training: bool) -> None:
        self.stages = [_Stage(math.prod(sample_shape))]
        self.outputs: dict[str, tuple[int, int, tuple[int, ...]]] = {}  # stage, layer, shape
        self.dicts: list[dict[Any, Any]] = []
        self._shape, self._training = sample_shape, training
        self._read("", network)
        if len(self.stages) == 1:
            raise UnsupportedError("the network has no dense layer")
        storages = [p.untyped_storage().data_ptr() for _, p in self.parameters()]
        starts = {p.data_ptr() for _, p in self.parameters()}
        if len(starts) < len(storages):
            raise UnsupportedError("two layers share a weight")

    @property
    def width(self) -> int:
        return self.stages[-1].width

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        for stage in self.stages:
            for key, parameter in stage.dense.named_parameters() if stage.dense else ():
                yield f"{stage.name}.{key}".lstrip("."), parameter

    def _read(self, name: str, module: nn.Module) -> None:
        what = f"layers.{name}" if name else "the network"
        kind: Any = type(module)
        if kind is nn.Sequential or kind is Graph:
            if isinstance(module, Graph) and not module.is_chain:
                raise UnsupportedError(f"{what} has branches")
            for key, inner in module._modules.items():
                self._read(f"{name}.{key}".lstrip("."), inner or nn.Identity())
        elif isinstance(module, nn.Linear) and kind in (nn.Linear, Dense):
            if self._shape != (module.in_features,) or not module.in_features * module.out_features:
                raise UnsupportedError(f"{what} gets samples of shape {self._shape}")
            self.stages.append(_Stage(module.out_features, name, module))
            self._shape = (module.out_features,)
            if (activation := getattr(module, "activation", "none")) not in Function.__members__:
                raise UnsupportedError(f"{what} has the activation {activation}")
            if activation != "none":
                self.stages[-1].after.append((Function.__members__[activation], 0.01))
        elif (
            isinstance(module, nn.Flatten)
            and kind is nn.Flatten
            and (module.start_dim, module.end_dim) == (1, -1)
            and self._shape
        ):
            self._shape = (math.prod(self._shape),)
        elif kind is not nn.Identity:
            self.stages[-1].after += self._elementwise(what, module)
        self.dicts += watched_dicts(module, what)
        self.outputs[name] = (len(self.stages) - 1, len(self.stages[-1].after), self._shape)

    def _elementwise(self, what: str, module: Any) -> list[tuple[Function, float]]:
        kind = type(module)
        if kind in _PLAIN:
            return [(_PLAIN[kind], 0.0)]
        if kind is nn.LeakyReLU:
            return [(Function.leaky_relu, module.negative_slope)]
        if kind is nn.GELU and module.approximate == "none":
            return [(Function.gelu, 0.0)]
        if kind is nn.Dropout and 0 <= module.p <= 1:
            is_on = self._training and module.training and module.p > 0
            return [(Function.dropout, module.p)] if is_on else []
        raise UnsupportedError(f"{what} is a {kind.__name__}, which the native engine does not run")

    def chain(self, capacity: int, bind: Callable[[str, Tensor], core.Parameter]) -> core.Chain:
        stages = []
        for stage in self.stages:
            weight, bias = (
                None if tensor is None else bind(f"layers.{stage.name}.{key}", tensor)
                for key in ("weight", "bias")
                for tensor in [getattr(stage.dense, key, None)]
            )
            stages.append(core.Stage(stage.width, weight, bias, stage.after))
        try:
            return core.Chain(stages, capacity)
        except ValueError as error:
            raise UnsupportedError(str(error)) from None


def predictor(network: nn.Module, sample_shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """The network's forward pass in evaluation mode."""
    plan = ChainPlan(network, sample_shape, training=False)
    chain = plan.chain(256, lambda name, t: core.Parameter(array(t, name), None, None, [], 0))

    def predict(inputs: Tensor) -> Tensor:
        outputs = torch.empty(len(inputs), plan.width, dtype=torch.float32)
        rows = inputs.detach().reshape(len(inputs), -1).contiguous()
        chain.predict(rows.numpy(), outputs.numpy(), torch.get_num_threads())
        return outputs

    return predict
