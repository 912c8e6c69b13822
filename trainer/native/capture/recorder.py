"""Runs a forward pass on a few samples, and records each of torch's operations as it comes."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.core.containers import find_nested
from trainer.native.capture import layers, sliding
from trainer.native.capture.rules import EXACT, REWRITES, RULES
from trainer.native.capture.storages import Storages
from trainer.native.plan.operations import Function
from trainer.native.tensors import UnsupportedError

__all__ = ["sliding"]  # its rules register themselves

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# These only move elements, so they are run on the ids.
_MOVES = {
    "clone", "cat", "stack", "repeat", "flip", "roll", "index", "index_select", "gather", "constant_pad_nd", "tril",
    "triu", "reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d", "im2col",
    "pixel_shuffle", "pixel_unshuffle", "channel_shuffle",
}  # fmt: skip
_FILLING = {"constant_pad_nd", "tril", "triu", "im2col"}
_BY_SHAPE = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}
_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
# What a tensor tells or does without passing the dispatcher.
_HARMLESS = {
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "T",
    "mT",
    "is_nested",
    "is_sparse",
    "is_cuda",
    "is_cpu",
    "is_mps",
}
_ESCAPES = {
    "__set__", "numpy", "tolist", "data_ptr", "storage", "untyped_storage", "__array__", "__dlpack__", "__repr__",
    "__format__", "__deepcopy__", "__reduce_ex__", "apply_", "map_", "backward", "grad", "retain_grad",
    "requires_grad_", "register_hook", "register_post_accumulate_grad_hook",
}  # fmt: skip
_NUMBERS = {"item", "__float__", "__int__", "__index__", "__bool__", "__complex__"}
_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent.parent))


class Refusal(BaseException):
    """Ends a trace. It is no `Exception`, so that a `try` in the user's forward does not catch it."""


def tensors_in(arguments: Any) -> list[Tensor]:
    flat = (item for each in arguments for item in (each if isinstance(each, list | tuple) else [each]))
    return [each for each in flat if isinstance(each, Tensor)]


@functools.cache
def is_composite(op: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE))


def decomposed(mode: TorchDispatchMode, op: Any, args: Any, kwargs: Any) -> Any:
    with mode:
        return op._op_dk(_COMPOSITE, *args, **kwargs)


def _with_defaults(op: Any, args: Any, kwargs: Any) -> list[Any]:
    return [*args, *(kwargs.get(each.name, each.default_value) for each in op._schema.arguments[len(args) :])]


class Mode(TorchDispatchMode):
    """It sits below autograd, so it gets whole layers, such as `linear`, and not their parts."""

    def __init__(self, state: Mapping[Tensor, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._state, self._depth = state, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import the compiler, which takes seconds

    def signature_of(self, op: Any, args: Any, kwargs: Any) -> Any:
        """What a call must have in common with the same call on a batch of another size. None for a view."""
        if op is torch.ops.aten.lift_fresh.default:
            return op, args[0].numpy().tobytes()
        if op.is_view or op._opname in _VIEWS or self._depth:
            return None

        def plain(value: Any) -> Any:
            if isinstance(value, Tensor):
                return id(value) if value in self._state else None
            return [plain(each) for each in value] if isinstance(value, list | tuple) else repr(value)

        named = zip(op._schema.arguments, _with_defaults(op, args, kwargs), strict=True)
        return op, [plain(value) for argument, value in named if argument.name not in ("size", "repeats")]

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


class _Escapes(TorchFunctionMode):
    """Catches what a forward pass does with tensors where the dispatcher does not see it."""

    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, recorder = getattr(func, "__name__", ""), kwargs or {}, self._recorder
        if name in _ESCAPES or (name == "__get__" and getattr(func.__self__, "__name__", "") not in _HARMLESS):
            name = getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name
            recorder.refuse(f"it uses a tensor's {name.strip('_')}, which cannot be recorded")
        if name in _NUMBERS:
            recorder.read_as_numbers(args[:1])
        made = recorder.tensors_from_lists
        result = func(*args, **kwargs)
        if recorder.tensors_from_lists > made:  # as in `torch.tensor([self.limit])` or `x[:, [self.column]]`
            lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
            recorder.read_as_numbers([each for each in find_nested(lists, Tensor) if each.numel() == 1])
        return result


class Recorder(Mode):
    def __init__(self, storages: Storages, state: Mapping[Tensor, Any], names: Mapping[nn.Module, str]) -> None:
        super().__init__(state)
        self.signature: list[Any] = []  # each call, and its result if that is one constant number
        self.calls = 0  # of the kernels that torch would run
        self.tensors_from_lists = 0  # how many torch has filled from Python's numbers
        self._storages, self._names, self._refusal = storages, names, ""
        self._outermost = ""

    def run(self, forward: Callable[[], Any]) -> Any:
        try:
            with torch.enable_grad(), torch._C._AutoDispatchBelowAutograd(), _Escapes(self), self:
                result = forward()
        except Refusal:
            result = None
        except Exception as error:
            cause = "" if isinstance(error, UnsupportedError) else "the network fails on a few samples: "
            self._refusal = self._refusal or f"{cause}{error}"
        if self._refusal:
            raise UnsupportedError(self._refusal)
        return result

    def refuse(self, why: str) -> None:
        """Names the layer that is running, and the last line of the user's own that led here."""
        layer = line = None
        frame: Any = sys._getframe()
        while frame and frame.f_code is not Recorder.run.__code__:
            code = frame.f_code
            if layer is None and code.co_name == "_call_impl":
                layer = self._names.get(frame.f_locals.get("self"))
            if line is None and not code.co_filename.startswith(_LIBRARIES) and "contextlib" not in code.co_filename:
                line = f"{Path(code.co_filename).name}, line {frame.f_lineno}"
            frame = frame.f_back
        self._refusal = (
            self._refusal or f"in {f'layers.{layer}' if layer else 'the network'}{f' ({line})' * bool(line)}, {why}"
        )
        raise Refusal

    def read_as_numbers(self, tensors: Sequence[Tensor]) -> None:
        """The recording holds only while these tensors keep their values, so they must not follow from the data."""
        try:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                for tensor in tensors:
                    if self._storages.is_traced(tensor):
                        raise UnsupportedError("is given a value that depends on the data")
                    self._storages.freeze(tensor)
        except UnsupportedError as why:
            self.refuse(f"Python {why}")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._depth:
            self._outermost = func._opname.strip("_")
        try:
            with torch._C.DisableTorchFunction():  # what is done here is not the user's
                signature = self.signature_of(func, args, kwargs)
                with self.nested():
                    result = self._record(func, args, kwargs)
                if signature:
                    is_number = isinstance(result, Tensor) and result.numel() == 1 and not func._schema.is_mutable
                    self.signature.append(
                        (signature, repr(result.item()) if is_number and self._storages.is_constant(result) else None)
                    )
                return result
        except UnsupportedError as why:
            return self.refuse(f"{self._outermost} {why}")

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        s, name = self._storages, op._opname
        if name == "lift_fresh":
            s.note(args[0])
            self.tensors_from_lists += 1
            return args[0]
        tensors = tensors_in([*args, *kwargs.values()])
        is_traced = sum(map(s.is_traced, tensors)) > 0  # it also refuses those that are unknown
        if is_traced and not torch.is_grad_enabled():
            raise UnsupportedError("runs without gradients, or in an autograd function of its own")
        if op._schema.is_mutable:
            return self._in_place(op, args, kwargs, is_traced)
        is_random = torch.Tag.nondeterministic_seeded in op.tags or "dropout" in name
        if is_traced or is_random or "_norm" in name:
            arguments = _with_defaults(op, args, kwargs)
            if name in REWRITES:
                calls = self.calls
                with self:
                    if (result := REWRITES[name](*arguments)) is not NotImplemented:
                        self.calls = min(self.calls, calls + 1)
                        return result
            if name in RULES and (is_traced or name == "batch_norm"):
                self.calls += 1
                return self._by_rule(op, arguments)
        if is_composite(op):
            return decomposed(self, op, args, kwargs)
        if is_random:
            raise UnsupportedError("draws random numbers")
        if name == "detach" and is_traced:
            s.note(result := args[0].clone(), s.elements.mapped(Function.none, s.ids(args[0])))
            s.protect(args[0], result)
            return result
        if (op.is_view or name in _VIEWS) and op is not torch.ops.aten.view.dtype:
            return op(*args, **kwargs)
        if not is_traced or name in _BY_SHAPE:
            for tensor in () if name in _BY_SHAPE else tensors:
                s.freeze(tensor)
            for tensor in tensors_in([result := op(*args, **kwargs)]):
                s.note_result(tensor)
            return result
        if name in _MOVES:
            return self._moved(op, args, kwargs)
        if name in ("_local_scalar_dense", "equal", "nonzero"):
            self._outermost = "Python"
            raise UnsupportedError("is given a value that depends on the data")
        raise UnsupportedError("is not an operation that the native engine runs")

    def _by_rule(self, op: Any, arguments: list[Any]) -> Any:
        s, name = self._storages, op._opname
        harmless = list(arguments)  # for a result of the right shape, without drawing numbers or changing statistics
        if name == "batch_norm":
            harmless[3:5] = [None if each is None else each.clone() for each in harmless[3:5]]
        elif name == "scaled_dot_product_attention":
            harmless[4] = 0.0
        named = dict(zip((each.name for each in op._schema.arguments), harmless, strict=True))
        results = arguments[0].clone() if name == "dropout" else op(**named)
        result, *others = results if isinstance(results, tuple) else [results]
        if result.dtype is not torch.float32 and (name not in EXACT or result.is_floating_point()):
            raise UnsupportedError(f"gives {result.dtype}, and the native engine computes in float32")
        if not result.numel():
            s.note(result)
            return results
        if not all(tensor.numel() for tensor in tensors_in(arguments)):
            raise UnsupportedError("gets an empty tensor")
        ids = RULES[name](s, *arguments).reshape(result.shape)
        if name in ("add", "sub", "rsub", "mul", "sum") and result.dtype is not torch.float32:
            if result.dtype not in (torch.int64, torch.int32):
                raise UnsupportedError(f"gives {result.dtype}, and the native engine computes in float32")
            ids = s.elements.mapped(Function.whole, ids)
        s.note(result, ids)
        s.depend(result, tensors_in(arguments))
        for other in others:  # such as the indices of a maximum
            s.note_unknown(other)
        return results

    def _moved(self, op: Any, args: Any, kwargs: Any) -> Any:
        s, name, (first, *rest) = self._storages, op._opname, args
        if traced := [each for each in tensors_in(rest) if s.is_traced(each)]:
            is_rows = (name == "index" and len(rest[0]) == 1) or (name == "index_select" and rest[0] == 0)
            if not is_rows or traced[0].dtype not in (torch.int64, torch.int32):
                raise UnsupportedError("has indices that depend on the data")
            with self:
                return layers.looked_up(first, traced[0])
        for tensor in tensors_in(rest):
            s.freeze(tensor)
        result = op(*args, **kwargs)
        fill = s.ids(rest.pop() if name == "constant_pad_nd" and len(rest) > 1 else 0) if name in _FILLING else 0

        def shifted(tensor: Tensor) -> Tensor:  # so that what is filled in with zeros gets the id of its constant
            return torch.from_numpy(np.asarray(s.ids(tensor) - fill, np.float64))

        moved = op([*map(shifted, first)] if isinstance(first, list | tuple) else shifted(first), *rest, **kwargs)
        s.note(result, moved.long().numpy() + fill)
        s.depend(result, tensors_in([first]))
        return result

    def _in_place(self, op: Any, args: Any, kwargs: Any, is_traced: bool) -> Any:
        s, name, target = self._storages, op._opname, args[0]
        if not name.endswith("_") or not isinstance(target, Tensor):
            raise UnsupportedError("writes into a tensor that it is given")
        if name == "add_" and target in self._state and target.dtype is torch.int64 and args[1:] == (1,) and not kwargs:
            s.counters.append(target)
            return target
        s.check_writable(target)
        if torch.Tag.nondeterministic_seeded in op.tags and "dropout" not in name:
            raise UnsupportedError("draws random numbers")
        if not is_traced or (torch.Tag.inplace_view in op.tags and name != "detach_"):
            for tensor in tensors_in(args[1:]):
                s.freeze(tensor)
            return decomposed(self, op, args, kwargs) if is_composite(op) else op(*args, **kwargs)
        with self:
            if name in ("copy_", "fill_", "zero_"):
                source = args[1] if args[1:] else 0
                source = source if isinstance(source, Tensor) else torch.full((), source, dtype=target.dtype)
                result = source.to(target.dtype).expand_as(target)
            elif name != "detach_" and (
                pure := getattr(getattr(torch.ops.aten, name[:-1], None), op._overloadname, None)
            ):
                result = pure(*args, **kwargs).to(target.dtype)
            else:
                raise UnsupportedError("is not an operation that the native engine runs")
        s.overwrite(target, s.ids(result))
        s.depend(target, [result])
        return target.copy_(result.clone())
