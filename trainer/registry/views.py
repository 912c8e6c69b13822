"""Live registry views of modules, and of any object's plain settings."""

import functools
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core.arguments import Proportion, type_hints_of
from trainer.core.errors import UsageError
from trainer.core.modules import own_parameters, set_statistics_frozen
from trainer.core.names import normalize_name
from trainer.registry.nodes import Branch, Entry, Link, RegistryNode, is_plain, kind_like

_ALWAYS_VALID: Link = ({"": None}, "", None)


def unwrap_module(module: nn.Module) -> nn.Module:
    """Returns the network inside `torch.compile` and data-parallel wrappers, which add a prefix to every name."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap_module(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrap_module(inner)


class Settings(Branch):
    """An object's public, plain attributes, typed as its constructor's arguments are."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def get(self) -> Any:
        return self.owner

    def names(self) -> Iterable[str]:
        return [name for name in vars(self.owner) if self._is_setting(name)]

    def child(self, name: str) -> tuple[RegistryNode, Link | None] | None:
        if not self._is_setting(name):
            return None
        owner = self.owner
        value = vars(owner)[name]
        write = functools.partial(setattr, owner, name) if self._is_writable(name) else None
        entry = Entry(lambda: getattr(owner, name), write, self._kind(name), lambda: ("setting",))
        return entry, (vars(owner), name, value)

    def _is_setting(self, name: str) -> bool:
        return name[:1] != "_" and name in vars(self.owner) and is_plain(vars(self.owner)[name])

    def _is_writable(self, name: str) -> bool:
        return True

    def _kind(self, name: str) -> Any:
        owner: Any = type(self.owner)
        return type_hints_of(owner).get(name) or kind_like(vars(self.owner)[name])


@functools.cache
def _type_tags(kind: type) -> frozenset[str]:
    """Returns the tags of a layer's class and its bases. `Conv2d` is also tagged `conv`, and `Linear` `dense`."""
    names = {normalize_name(base.__name__) for base in kind.__mro__[:-2]}  # The last two are Module and object.
    names |= {re.sub(r"[123]d$", "", name) for name in names}
    return frozenset(names | {"dense"} if "linear" in names else names)


class ModuleView(Settings):
    """A module's parameters, buffers, settings and submodules, under their `state_dict` names."""

    owner: nn.Module

    def names(self) -> Iterable[str]:
        module = self.owner
        tensors = (module._parameters | module._buffers).items()
        present = [name for name, tensor in tensors if tensor is not None]
        return dict.fromkeys([*present, *super().names(), "frozen", *module._modules])

    def child(self, name: str) -> tuple[RegistryNode, Link | None] | None:
        module = self.owner
        if (inner := module._modules.get(name)) is not None:
            return ModuleView(inner), (module._modules, name, inner)
        for tag, table in (("parameter", module._parameters), ("buffer", module._buffers)):
            if (tensor := table.get(name)) is not None:
                return _tensor_entry(tensor, name, tag), (table, name, tensor)
        if name == "frozen":
            return Entry(self._is_frozen, self._freeze, bool, lambda: ("setting",)), _ALWAYS_VALID
        return super().child(name)

    def tags(self) -> Collection[str]:
        kind: Any = type(self.owner)
        tags = _type_tags(kind)
        return tags | {"frozen"} if self._is_frozen() else tags

    def _is_frozen(self) -> bool:
        requires_grad = [parameter.requires_grad for parameter in self.owner.parameters()]
        return bool(requires_grad) and not any(requires_grad)

    def _freeze(self, frozen: bool) -> None:
        freeze_layer(self.owner, frozen)

    def _is_writable(self, name: str) -> bool:
        # In torch's own layers the integers are sizes, which are fixed once the tensors exist.
        ours_or_torch = type(self.owner).__module__.startswith(("torch.", "trainer."))
        is_size = type(vars(self.owner)[name]) in (int, tuple) and name != "p"
        return not (ours_or_torch and is_size)

    def _kind(self, name: str) -> Any:
        if name == "p" and isinstance(self.owner, nn.modules.dropout._DropoutNd):
            return Proportion
        return super()._kind(name)


def freeze_layer(layer: nn.Module, frozen: bool) -> None:
    """Freezes or thaws a layer. A frozen one also keeps the running statistics of its batch norms."""
    layer_was_frozen = not any(parameter.requires_grad for parameter in layer.parameters())
    for module in layer.modules():
        first = next(iter(own_parameters(module)), None)
        was_frozen = layer_was_frozen if first is None else not first.requires_grad
        if frozen or was_frozen:
            set_statistics_frozen(module, frozen)
    for parameter in layer.parameters():
        set_frozen(parameter, frozen)


def set_frozen(parameter: Tensor, frozen: bool) -> None:
    """Freezes a parameter and drops its gradient, or thaws it if its type can have a gradient."""
    parameter.requires_grad_(not frozen and (parameter.is_floating_point() or parameter.is_complex()))
    if frozen:
        parameter.grad = None


def copy_into(tensor: Tensor, value: Any, name: str) -> None:
    """Copies into `tensor` a tensor of the same shape, or one number for all its elements."""
    try:
        source = torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value, dtype=tensor.dtype)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{name} takes a tensor or a number, not {value!r:.60}") from None
    if source.ndim and source.shape != tensor.shape:
        raise UsageError(f"{name} has shape {tuple(tensor.shape)}, not {tuple(source.shape)}")
    with torch.no_grad():
        tensor.copy_(source)


def _tensor_entry(tensor: Tensor, name: str, tag: str) -> Entry:
    def tags() -> tuple[str, ...]:
        return (tag, "frozen") if tag == "parameter" and not tensor.requires_grad else (tag,)

    return Entry(lambda: tensor, lambda value: copy_into(tensor, value, name), labels=tags)
