"""Networks whose forward is any function, and how their native passes are held against torch's."""

import functools

import torch
from support import assert_near, in_type
from torch import nn
from torch.utils._pytree import tree_leaves

from trainer.native.replaying.replay import Signature
from trainer.native.tensors import UnsupportedError
from trainer.ops import accelerate


class Net(nn.Module):
    """Calls `function(self, *inputs)`. A tuple among `parts` becomes a parameter of that shape."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                self.register_buffer(name, part)
            else:
                setattr(self, name, nn.Parameter(torch.randn(part) / 2) if isinstance(part, tuple) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def natively(network):
    """It raises `UnsupportedError` where `accelerate` would turn to torch."""
    accelerated = accelerate(network)
    limit = accelerated._accelerator._calls.limit

    def call(*args, **kwargs):
        result = accelerated(*args, **kwargs)
        if limit.impure_in_a_row:  # It may only have filled a cache.
            result = accelerated(*args, **kwargs)
        if limit.obstacle:
            raise UnsupportedError(limit.obstacle)
        assert limit.digests[Signature((args, kwargs), 1, "").name]
        return result

    return call


def unsettled(network):
    """Without the ones and zeros that norms start from, which would hide a misplaced weight."""
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.is_floating_point() and bool((tensor == 0).all() | (tensor == 1).all()):
            tensor.detach().add_(torch.rand(tensor.shape))
    return network


def passes(network, forward, *inputs):
    """The outputs, the gradients and the buffers after one pass each way."""
    outputs = [each for each in tree_leaves(forward(*inputs)) if each is not None]
    slopes = [torch.linspace(-1, 2, each.numel()).sin().view(each.shape) for each in outputs]
    total = sum((each * slope.to(each.dtype)).sum() for each, slope in zip(outputs, slopes, strict=True))
    learning = [parameter for parameter in network.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(total, learning, allow_unused=True) if total.requires_grad else []
    return [[each.detach() for each in outputs], [g for g in gradients if g is not None], list(network.buffers())]


def assert_like_torch(network, *inputs, retries=2):
    """Torch has further runs, whose weights differ by a rounding, to show how much this network amplifies one."""

    def by_torch(dtype, is_retry=False):
        twin = in_type(dtype, network)
        for values in (p.detach() for p in twin.parameters() if is_retry):
            values.copy_(values.where(torch.rand(values.shape) < 0.5, values.nextafter(2 * values)))
        return passes(twin, twin, *in_type(dtype, inputs))

    twin, theirs = in_type(torch.float32, network), functools.cache(by_torch)
    others = [by_torch(torch.float32, True) for _ in range(retries)]
    ours = passes(twin, natively(twin), *inputs)
    for at, tensors in enumerate(ours):
        assert [(t.shape, t.dtype) for t in tensors] == [(t.shape, t.dtype) for t in theirs(torch.float32)[at]]
        if tensors:
            assert_near(tensors, lambda dtype, at=at: theirs(dtype)[at], [other[at] for other in others])
    return ours
