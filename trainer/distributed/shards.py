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

from trainer.core.containers import inside, map_tensors
from trainer.core.errors import UsageError
from trainer.distributed.parts import own_part, own_rows, spread, whole
from trainer.distributed.released import Released, release, restore
from trainer.distributed.units import units_of
from trainer.distributed.workers import Workers

_Result = TypeVar("_Result")
_MODULES_OWN = frozenset(vars(nn.Module()))


class _Holder(nn.Module):
    def __init__(self, own: list[nn.Parameter], network: nn.Module, note: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        for number, parameter in enumerate(own):
            self.register_parameter(str(number), nn.Parameter(parameter.detach().contiguous(), parameter.requires_grad))
        numbers = {parameter: number for number, parameter in enumerate(own)}
        tables = (module._parameters for module in network.modules())
        self._places = [(table, name, numbers[p]) for table in tables for name, p in table.items() if p in numbers]
        self.own, self.lent, self._note, self._heard = own, list[Any](), note, set[Tensor]()

    @contextmanager
    def lending(self) -> Iterator[None]:
        places = [(table, name, number) for table, name, number in self._places if table.get(name) is self.own[number]]
        for table, name, number in places:
            table[name] = self.lent[number]
        try:
            yield
        finally:
            for table, name, number in places:
                table[name] = self.own[number]

    def forward(self, call: Callable[..., list[Tensor]], args: Any, kwargs: Any) -> list[Tensor]:
        """FSDP fetches the parameters before this, and again when a gradient reaches what it returns."""
        self.lent = list(self._parameters.values())
        for own, lent in zip(self.own, self.lent, strict=True):
            if lent.requires_grad and own not in self._heard:
                self._heard.add(own)
                lent.register_hook(functools.partial(self._note, own))
        versions = [each._version for each in self.lent]
        with self.lending():
            results = call(*args, **kwargs)
        if versions != [each._version for each in self.lent]:
            raise UsageError(
                'a layer changes its weights in forward, which strategy = "fsdp" would undo; use a hook, or ddp'
            )
        return results


def _kept_results(unit: nn.Module) -> list[Tensor]:
    """What its layers have computed and keep on themselves, as a router keeps its auxiliary loss."""
    values = (value for each in unit.modules() for key, value in vars(each).items() if key not in _MODULES_OWN)
    kept = (value for value in values if isinstance(value, Tensor | list | tuple | dict))
    return list(dict.fromkeys(each for each in inside(list(kept), Tensor) if each.grad_fn is not None))


class Shards:
    """Every worker must make the same calls, except of `release` and `hand_down`."""

    def __init__(
        self, network: nn.Module, patterns: Sequence[str] | None, workers: Workers, mesh: Any, fetch: Callable[[], None]
    ) -> None:
        """`fetch` is called when a released parameter is used outside a pass."""
        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise UsageError(f'strategy = "fsdp" needs a newer torch than {torch.__version__}; install 2.13 or later')
        self._workers, self._mesh, self._fetch_all = workers, mesh, fetch
        units = units_of(network, patterns)
        root: Any = _Holder(units.pop(None), network, self._note)
        self._root = root
        self._units = {unit: _Holder(own, network, self._note) for unit, own in units.items() if unit is not None}
        self._of_units = {parameter for own in units.values() for parameter in own}
        self._root.units = nn.ModuleList(self._units.values())
        self.parts: dict[Tensor, Any] = {}  # for each of the network's parameters, its `DTensor`
        for holder in (*self._units.values(), self._root):
            fully_shard(holder, mesh=mesh)
            self.parts |= zip(holder.own, holder._parameters.values(), strict=True)
        self._root.set_reduce_scatter_unused_params(True)  # or workers that use different ones would mix them up
        self._strides = {parameter: parameter.stride() for parameter in self.parts}
        named = [*network.named_modules(), *network.named_parameters()]
        self._names = ["the end of the forward pass", *(f"layers.{name}" for name, _ in named)]
        self._numbers: dict[Any, int] = {None: 0} | {thing: number for number, (_, thing) in enumerate(named, 1)}
        self._used: set[Tensor] = set()  # have had a gradient through their holder
        self._pass: str | None = None  # "forward" or "backward"

    # Whole parameters.

    def gather(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Makes all the weights whole, with the units' on the host; or those `parameters`, on the device."""
        for parameter in self.parts if parameters is None else parameters:
            if isinstance(parameter, Released):
                values, strides = whole(self.parts[parameter]), self._strides[parameter]
                values = values.cpu() if parameters is None and parameter in self._of_units else values
                if values.stride() != strides:
                    values = values.new_empty_strided(values.shape, strides).copy_(values)
                restore(parameter, values)

    def _follow_whole(self) -> list[Tensor]:
        """Hooks may have changed those that are whole."""
        found = [parameter for parameter in self.parts if not isinstance(parameter, Released)]
        with torch.no_grad():
            for parameter in found:
                if (part := own_part(self.parts[parameter])).numel():
                    part.copy_(own_rows(parameter, self._mesh))
        return found

    def release(self) -> None:
        for parameter in self._follow_whole():
            release(parameter, self.parts[parameter].device, self._fetch)

    def _fetch(self, parameter: Tensor) -> None:
        if self._pass is None:
            return self._fetch_all()
        self._keep_step(parameter)  # it is used outside its unit, as a tied head's may be
        return self.gather([parameter])

    # The passes.

    def _keep_step(self, thing: Any) -> None:
        """Layers of one size would otherwise get each other's weights, and nothing would say so."""
        places = torch.zeros(self._workers.count, dtype=torch.int64)
        places[self._workers.rank] = self._numbers[thing]
        if len(found := set(self._workers.add_up(places).tolist())) > 1:
            first, second = (self._names[number] for number in sorted(found)[:2])
            raise UsageError(
                f'under strategy = "fsdp" all workers must run the same layers, but one is at {first} and another at '
                f"{second}; set distributed.shard to layers that always run, or use ddp"
            )

    def _note(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        self._used.add(parameter)
        for hook in (parameter._backward_hooks or {}).values():
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return gradient

    def _call(self, unit: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outputs = []

        def reached(_: Tensor) -> None:
            if self._pass == "forward":
                raise UsageError('a loss that takes gradients itself cannot run under strategy = "fsdp"; use ddp')
            self._keep_step(unit)

        def call(*args: Any, **kwargs: Any) -> list[Tensor]:
            before = set(_kept_results(unit))
            output = type(unit)._call_impl(unit, *args, **kwargs)
            # A view may be of a parameter that is about to be freed, and changing one in place loses its hooks.
            outputs.append(
                map_tensors(lambda t: t.clone() if t._is_view() or isinstance(t, nn.Parameter) else t, output)
            )
            tensors = [each for each in inside(outputs[0], Tensor) if each.requires_grad]
            tensors += [each for each in _kept_results(unit) if each not in before and each not in set(tensors)]
            for tensor in tensors:
                tensor.register_hook(reached)
            return tensors

        self._keep_step(unit)
        self._units[unit](call, args, kwargs)
        return outputs.pop()

    @contextmanager
    def _in(self, name: str) -> Iterator[None]:
        with ExitStack() as stack:
            for unit in self._units:
                vars(unit)["_call_impl"] = functools.partial(self._call, unit)
                stack.callback(vars(unit).pop, "_call_impl")
            self._pass = name
            stack.callback(setattr, self, "_pass", None)
            yield

    def forward(self, compute: Callable[[], _Result]) -> _Result:
        results = []

        def call() -> list[Tensor]:
            results.append(compute())
            self._anchor = torch.zeros((), device=self._mesh.device_type, requires_grad=True) + 0
            return [self._anchor]  # which tells FSDP of the backward pass, whatever hooks make of the loss

        self._follow_whole()
        for parameter, part in self.parts.items():
            part.requires_grad_(parameter.requires_grad)
        with self._in("forward"):
            self._root(call, (), {})
        self._keep_step(None)
        return results.pop()

    def evaluate(self, compute: Callable[[], _Result]) -> _Result:
        """Makes a forward pass that no backward pass follows."""
        result = self.forward(compute)
        self._root.reshard()  # FSDP would keep the root's weights, and miss what hooks change next.
        return result

    def backward(self, loss: Tensor) -> None:
        with self._in("backward"), self._root.lending():  # a layer may be run again, to save memory
            (loss + self._anchor).backward()

    # Gradients.

    def zero_grad(self) -> None:
        self._used.clear()
        for part in self.parts.values():
            part.grad = None

    def end_backward(self) -> None:
        """Adds what whole parameters were given, and leaves no gradient where no worker had one."""
        flags = torch.tensor([[p in self._used, p.grad is not None] for p in self.parts], dtype=torch.int32)
        for (parameter, part), (is_used, is_given) in zip(
            self.parts.items(), self._workers.add_up(flags).tolist(), strict=True
        ):
            if is_given:
                given, parameter.grad = parameter.grad, None
                given = given if given is not None else parameter.new_zeros(parameter.shape)
                mean = spread(self._workers.add_up(given.contiguous()).div_(self._workers.count), self._mesh)
                part.grad = mean if part.grad is None else part.grad + mean
            elif not is_used:
                part.grad = None

    def show_gradients(self) -> None:
        for parameter, part in self.parts.items():
            if part.grad is not None:
                parameter.grad, part.grad = whole(part.grad), None

    def hand_down(self) -> None:
        """Before an optimizer works on the parts: they take over from whatever is whole."""
        self.release()
        for parameter, part in self.parts.items():
            if parameter.grad is not None:
                part.grad = spread(parameter.grad, self._mesh)
