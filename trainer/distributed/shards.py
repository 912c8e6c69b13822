"""A network's parameters, sharded by torch's FSDP2.

`fully_shard` changes a module for good: its class, its parameters, and whether it can be copied. So it is given a
holder for each unit, and never the user's network. A unit is called through its holder, which lends it the parameters.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from trainer.core.containers import find_nested, map_tensors
from trainer.core.errors import UsageError
from trainer.distributed.dtensors import full_tensor, local_rows, local_tensor, to_dtensor
from trainer.distributed.sharded_parameter import ShardedParameter, release, restore
from trainer.distributed.units import units_of
from trainer.distributed.workers import Workers

_Result = TypeVar("_Result")
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class _Holder(nn.Module):
    """The module that FSDP shards in a unit's place. It has a copy of each of the unit's parameters, `own`."""

    def __init__(
        self, own: list[nn.Parameter], network: nn.Module, on_gradient: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        super().__init__()
        for number, parameter in enumerate(own):
            self.register_parameter(str(number), nn.Parameter(parameter.detach().contiguous(), parameter.requires_grad))
        numbers = {parameter: number for number, parameter in enumerate(own)}
        tables = (module._parameters for module in network.modules())
        # These are all the places where the network refers to one of `own`.
        self._places = [(table, name, numbers[p]) for table in tables for name, p in table.items() if p in numbers]
        self.own = own
        self.lent: list[Any] = []  # the copies, as FSDP has gathered them
        self._on_gradient = on_gradient
        self._hooked: set[Tensor] = set()

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Puts the gathered copies in the network in place of its own parameters, while this context lasts."""
        places = [(table, name, number) for table, name, number in self._places if table.get(name) is self.own[number]]
        for table, name, number in places:
            table[name] = self.lent[number]
        try:
            yield
        finally:
            for table, name, number in places:
                table[name] = self.own[number]

    def forward(self, call: Callable[..., list[Tensor]], args: Any, kwargs: Any) -> list[Tensor]:
        """Runs `call` on the copies. FSDP gathers them before this, and again when a gradient reaches the results."""
        self.lent = list(self._parameters.values())
        for own, lent in zip(self.own, self.lent, strict=True):
            if lent.requires_grad and own not in self._hooked:
                self._hooked.add(own)
                lent.register_hook(functools.partial(self._on_gradient, own))
        versions = [each._version for each in self.lent]
        with self.lending():
            results = call(*args, **kwargs)
        if versions != [each._version for each in self.lent]:
            raise UsageError(
                'a layer changes its weights in forward, which strategy = "fsdp" would undo; use a hook, or ddp'
            )
        return results


def _kept_results(unit: nn.Module) -> list[Tensor]:
    """Returns what the unit's layers have computed and keep as attributes, as a router keeps its auxiliary loss."""
    values = (value for each in unit.modules() for key, value in vars(each).items() if key not in _MODULE_ATTRIBUTES)
    kept = (value for value in values if isinstance(value, Tensor | list | tuple | dict))
    return list(dict.fromkeys(each for each in find_nested(list(kept), Tensor) if each.grad_fn is not None))


def _clone_if_aliased(tensor: Tensor) -> Tensor:
    # A view may be of a parameter that is about to be freed, and changing one in place loses its hooks.
    return tensor.clone() if tensor._is_view() or isinstance(tensor, nn.Parameter) else tensor


class Shards:
    """The shards of a network's parameters, and the passes that run on them.

    Every worker must call the same methods in the same order, except for `release` and `shard_for_optimizer`.
    """

    def __init__(
        self, network: nn.Module, patterns: Sequence[str] | None, workers: Workers, mesh: Any, fetch: Callable[[], None]
    ) -> None:
        """Shards the network. `fetch` is called when a `ShardedParameter` is used outside a pass."""
        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise UsageError(f'strategy = "fsdp" needs a newer torch than {torch.__version__}; install 2.13 or later')
        self._workers = workers
        self._mesh = mesh
        self._fetch_all = fetch
        units = units_of(network, patterns)
        root: Any = _Holder(units.pop(None), network, self._on_gradient)
        self._root = root
        self._units = {
            unit: _Holder(own, network, self._on_gradient) for unit, own in units.items() if unit is not None
        }
        self._unit_parameters = {parameter for own in units.values() for parameter in own}
        self._root.units = nn.ModuleList(self._units.values())
        self.parts: dict[Tensor, Any] = {}  # for each of the network's parameters, its `DTensor`
        for holder in (*self._units.values(), self._root):
            fully_shard(holder, mesh=mesh)
            self.parts |= zip(holder.own, holder._parameters.values(), strict=True)
        # Without this, workers that use different parameters would mix up their gradients.
        self._root.set_reduce_scatter_unused_params(True)
        self._strides = {parameter: parameter.stride() for parameter in self.parts}
        named = [*network.named_modules(), *network.named_parameters()]
        self._names = ["the end of the forward pass", *(f"layers.{name}" for name, _ in named)]
        self._numbers: dict[Any, int] = {None: 0} | {place: number for number, (_, place) in enumerate(named, 1)}
        self._used: set[Tensor] = set()  # the parameters that have had a gradient through their holder
        self._pass: str | None = None  # "forward" or "backward"

    # Whole parameters.

    def gather(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Makes `parameters` whole on the device. By default it makes all whole, and puts the units' on the host."""
        for parameter in self.parts if parameters is None else parameters:
            if isinstance(parameter, ShardedParameter):
                values = full_tensor(self.parts[parameter])
                if parameters is None and parameter in self._unit_parameters:
                    values = values.cpu()
                strides = self._strides[parameter]
                if values.stride() != strides:
                    values = values.new_empty_strided(values.shape, strides).copy_(values)
                restore(parameter, values)

    def _update_shards(self) -> list[Tensor]:
        """Copies the whole parameters, which hooks may have changed, into their shards, and returns them."""
        found = [parameter for parameter in self.parts if not isinstance(parameter, ShardedParameter)]
        with torch.no_grad():
            for parameter in found:
                if (part := local_tensor(self.parts[parameter])).numel():
                    part.copy_(local_rows(parameter, self._mesh))
        return found

    def release(self) -> None:
        """Frees the parameters that are whole, so that only their shards are left."""
        for parameter in self._update_shards():
            release(parameter, self.parts[parameter].device, self._fetch)

    def _fetch(self, parameter: Tensor) -> None:
        if self._pass is None:
            self._fetch_all()
        else:  # It is used outside its unit, as a tied head's may be.
            self._check_lockstep(parameter)
            self.gather([parameter])

    # The passes.

    def _check_lockstep(self, place: Any) -> None:
        """Raises unless all the workers have reached the same module or parameter.

        Layers of one size would otherwise get each other's weights, and nothing would say so.
        """
        reached = torch.zeros(self._workers.count, dtype=torch.int64)
        reached[self._workers.rank] = self._numbers[place]
        if len(found := set(self._workers.all_reduce(reached).tolist())) > 1:
            first, second = (self._names[number] for number in sorted(found)[:2])
            raise UsageError(
                f'under strategy = "fsdp" all workers must run the same layers, but one is at {first} and another at '
                f"{second}; set distributed.shard to layers that always run, or use ddp"
            )

    def _on_gradient(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        """Marks the parameter as used, and runs its own gradient hooks on the gradient of its copy."""
        self._used.add(parameter)
        for hook in (parameter._backward_hooks or {}).values():
            if (changed := hook(gradient)) is not None:
                gradient = changed
        return gradient

    def _call_unit(self, unit: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Calls a unit through its holder."""
        outputs = []

        def on_backward(_: Tensor) -> None:
            if self._pass == "forward":
                raise UsageError('a loss that takes gradients itself cannot run under strategy = "fsdp"; use ddp')
            self._check_lockstep(unit)

        def call(*args: Any, **kwargs: Any) -> list[Tensor]:
            before = set(_kept_results(unit))
            output = type(unit)._call_impl(unit, *args, **kwargs)
            outputs.append(map_tensors(_clone_if_aliased, output))
            tensors = [each for each in find_nested(outputs[0], Tensor) if each.requires_grad]
            tensors += [each for each in _kept_results(unit) if each not in before and each not in set(tensors)]
            for tensor in tensors:
                tensor.register_hook(on_backward)
            return tensors

        self._check_lockstep(unit)
        self._units[unit](call, args, kwargs)
        return outputs.pop()

    @contextmanager
    def _during_pass(self, name: str) -> Iterator[None]:
        """Sends each call of a unit through its holder, while this context lasts."""
        with ExitStack() as stack:
            for unit in self._units:
                if uploading_call := vars(unit).get("_call_impl"):  # `keep_on_host` has put it there.
                    stack.callback(vars(unit).update, _call_impl=uploading_call)
                vars(unit)["_call_impl"] = functools.partial(self._call_unit, unit)
                stack.callback(vars(unit).pop, "_call_impl")
            self._pass = name
            stack.callback(setattr, self, "_pass", None)
            yield

    def forward(self, compute: Callable[[], _Result]) -> _Result:
        results = []

        def call() -> list[Tensor]:
            results.append(compute())
            self._anchor = torch.zeros((), device=self._mesh.device_type, requires_grad=True) + 0
            return [self._anchor]  # It tells FSDP of the backward pass, whatever hooks make of the loss.

        self._update_shards()
        for parameter, part in self.parts.items():
            part.requires_grad_(parameter.requires_grad)
        with self._during_pass("forward"):
            self._root(call, (), {})
        self._check_lockstep(None)
        return results.pop()

    def evaluate(self, compute: Callable[[], _Result]) -> _Result:
        """Makes a forward pass that no backward pass follows."""
        result = self.forward(compute)
        self._root.reshard()  # FSDP would keep the root's weights, and miss what hooks change next.
        return result

    def backward(self, loss: Tensor) -> None:
        with self._during_pass("backward"), self._root.lending():  # Activation checkpointing runs layers again.
            (loss + self._anchor).backward()

    # Gradients.

    def zero_grad(self) -> None:
        self._used.clear()
        for part in self.parts.values():
            part.grad = None

    def end_backward(self) -> None:
        """Adds the whole parameters' gradients to the shards', and leaves no gradient where no worker had one."""
        flags = torch.tensor([[p in self._used, p.grad is not None] for p in self.parts], dtype=torch.int32)
        counts = self._workers.all_reduce(flags).tolist()
        for (parameter, part), (is_used, is_given) in zip(self.parts.items(), counts, strict=True):
            if is_given:
                given = parameter.new_zeros(parameter.shape) if parameter.grad is None else parameter.grad
                parameter.grad = None
                mean = to_dtensor(self._workers.all_reduce(given.contiguous()).div_(self._workers.count), self._mesh)
                part.grad = mean if part.grad is None else part.grad + mean
            elif not is_used:
                part.grad = None

    def expose_gradients(self) -> None:
        """Gathers each gradient into the `grad` of the network's own parameter."""
        for parameter, part in self.parts.items():
            if part.grad is not None:
                parameter.grad = full_tensor(part.grad)
                part.grad = None

    def shard_for_optimizer(self) -> None:
        """Moves whatever weights and gradients are whole into the shards, which the optimizer works on."""
        self.release()
        for parameter, part in self.parts.items():
            if parameter.grad is not None:
                part.grad = to_dtensor(parameter.grad, self._mesh)
