"""A stand-in for an accelerator, on torch's `privateuse1` backend. Importing it changes the process for good.

Its tensors hold CPU tensors. As on a GPU, they do not mix with those, and reading a value is a wait, which is counted.
So is a blocking upload.
As on Apple's MPS, there is no float64, and the device has a generator of its own.
"""

import collections
import traceback

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
generator = torch.Generator()
waits = collections.Counter()  # by the line of ours that made them
_READS = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount, aten._unique2)
_TAKE_CPU_TENSORS = (aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)


class Backend(backend_registration._DummyBackendModule):
    def get_rng_state(self, device=None):
        return generator.get_state()

    def set_rng_state(self, state, device=None):
        generator.set_state(state)

    def manual_seed(self, seed):
        generator.manual_seed(seed)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend("standin", Backend())
torch.__future__.set_swap_module_params_on_conversion(True)  # so that parameters stay the optimizer's, as on a GPU
_FALLBACKS = torch.library.Library("_", "IMPL")
_FALLBACKS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")  # Autocast changes no type here.
DEVICE = torch.device("standin", 0)


def _count_wait():
    frames = [frame for frame in traceback.extract_stack() if "site-packages/torch" not in frame.filename]
    frame = next(frame for frame in reversed(frames) if frame.filename != __file__)
    waits[f"{frame.filename}:{frame.lineno}"] += 1


class DeviceTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        if inner.dtype is torch.float64:
            raise TypeError("this device has no float64")
        made = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=DEVICE
        )
        made.inner = inner
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"DeviceTensor({self.inner})"

    def __deepcopy__(self, memo):
        made = DeviceTensor(self.inner.clone()).requires_grad_(self.requires_grad)
        made._is_param = getattr(self, "_is_param", False)
        return memo.setdefault(id(self), made)

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _is_blocking_upload(packet, args, kwargs):
    def is_on_host(each):
        return isinstance(each, torch.Tensor) and not isinstance(each, DeviceTensor)

    if packet is aten.copy_:
        return (
            isinstance(args[0], DeviceTensor)
            and is_on_host(args[1])
            and not (any(args[2:]) or kwargs.get("non_blocking"))
        )
    if packet in _TAKE_CPU_TENSORS:
        return any(map(is_on_host, args[1]))
    return packet in (aten._to_copy, aten.where) and is_on_host(args[0]) and not kwargs.get("non_blocking")


def _run(func, args, kwargs):
    """Runs an operator on the CPU tensors inside its arguments, and counts a wait where a GPU would have one."""
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    is_on_device = any(isinstance(each, DeviceTensor) for each in tensors)
    target = kwargs.get("device")
    if not (is_on_device or (target is not None and torch.device(target).type == DEVICE.type)):
        return func(*args, **kwargs)
    packet = func.overloadpacket
    if (
        is_on_device
        and any(not isinstance(t, DeviceTensor) and t.ndim for t in tensors)
        and packet not in _TAKE_CPU_TENSORS
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {DEVICE} and cpu")
    if target is not None:
        ends_on_device = torch.device(target).type == DEVICE.type
    else:
        ends_on_device = packet is not aten.copy_ or isinstance(args[0], DeviceTensor)
    is_masked = packet is aten.index and any(each is not None and each.dtype is torch.bool for each in args[1])
    if (is_on_device and (packet in _READS or is_masked or not ends_on_device)) or _is_blocking_upload(
        packet, args, kwargs
    ):
        _count_wait()
    plain, named = tree_map_only(DeviceTensor, lambda each: each.inner, (args, kwargs))
    if target is not None and ends_on_device:
        named = named | {"device": torch.device("cpu")}
    if is_random := torch.Tag.nondeterministic_seeded in func.tags:
        host = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
    try:
        result = func(*plain, **named)
    finally:
        if is_random:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host)
    if not ends_on_device:
        return result
    owners = (
        {id(each.inner): each for each in tensors if isinstance(each, DeviceTensor)} if func._schema.is_mutable else {}
    )
    wrapped = tree_map_only(torch.Tensor, lambda t: owners[id(t)] if id(t) in owners else DeviceTensor(t), result)
    is_aliased = is_on_device and result is not None and (func.is_view or torch.Tag.inplace_view in func.tags)
    return return_and_correct_aliasing(func, args, kwargs, wrapped) if is_aliased else wrapped


class Present(TorchDispatchMode):
    """A dispatch mode in which tensors can be made on the device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})
