"""Chains of views, changes in place, reductions and convolutions, drawn at random and held against float64.

They are what fusion, the choice of layouts and the sharing of memory have to get right.
"""

import functools

import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, on_each_instruction_set, threads
from torch.nn import functional as F

from trainer.native.program import Arena, Noise
from trainer.native.recording.record import record, run_backward
from trainer.native.recording.recorder import Recorder
from trainer.native.replaying.replay import Replay


def changed(a, change):
    change(copy := a.clone())
    return copy


def early_read(a, b):
    copy = a * 2
    before = copy.sin()
    copy.add_(b)
    return before + copy


# Each takes two earlier values of the shape (n, c, s, s) and an axis, and gives another.
STEPS = {
    "product": lambda a, b, axis: a.tanh() * b,
    "gate": lambda a, b, axis: torch.where(a.detach().round() > 0, a, 0.5 * b),
    "activation": lambda a, b, axis: F.gelu(a) + F.silu(b),
    "transposed": lambda a, b, axis: a.mT + b,
    "broadcast": lambda a, b, axis: a - b.narrow(axis, 0, 1),
    "centred": lambda a, b, axis: a - b.mean(axis, keepdim=True),
    "mean over two axes": lambda a, b, axis: a + b.mean((axis, (axis + 2) % 4), keepdim=True),
    "mean of all": lambda a, b, axis: a * b.sigmoid().mean(),
    "root mean square": lambda a, b, axis: a * (a.square().mean(axis, keepdim=True) + 1).rsqrt(),
    "softmax": lambda a, b, axis: a.softmax(axis) + b.log_softmax(-1) / 4,
    "layer norm": lambda a, b, axis: F.layer_norm(a, a.shape[max(axis, 1) :], eps=0.1),
    "batch norm": lambda a, b, axis: F.batch_norm(a, None, None, b[0, :, 0, 0], b[0, :, 1, 1], True, eps=0.1),
    "group norm": lambda a, b, axis: F.group_norm(a.contiguous(), 2, b[0, :, 0, 0].clone(), eps=0.1),
    "convolution": lambda a, b, axis: F.conv2d(
        a, b[0, :, :2, :2].expand(a.shape[1], -1, -1, -1) / a.shape[1], padding=1
    )[..., 1:, 1:],
    "depthwise": lambda a, b, axis: F.conv2d(a, b[0, :, None, :1, :1], groups=a.shape[1]),
    "pool": lambda a, b, axis: F.avg_pool2d(a, 3, 1, 1) + b,
    "matrix product": lambda a, b, axis: a @ b / a.shape[-1],
    "dense": lambda a, b, axis: F.linear(a, b[0, 0], b[0, 1, 0]).tanh(),
    "shuffled channels": lambda a, b, axis: a.unflatten(1, (2, -1)).transpose(1, 2).reshape(a.shape),
    "another shape": lambda a, b, axis: (
        (a.reshape(-1, a.shape[1]).cumsum(1) / 4).view(a.shape) + b.flatten(1).sin().view(a.shape)
    ),
    "run by torch": lambda a, b, axis: (a + b).logcumsumexp(axis) / 4,
    "joined": lambda a, b, axis: torch.cat([a.narrow(axis, 1, a.shape[axis] - 1), b.narrow(axis, 0, 1)], axis),
    "halves": lambda a, b, axis: torch.cat([-a[:, 1::2], a[:, ::2]], 1),
    "padded": lambda a, b, axis: F.pad(a, (1, -1, -1, 1), value=0.5),
    "picked": lambda a, b, axis: a.index_select(axis, torch.arange(a.shape[axis]) // 2),
    "scaled in place": lambda a, b, axis: changed(a, lambda copy: copy.mul_(0.5).add_(b)),
    "a slice in place": lambda a, b, axis: changed(a, lambda copy: copy.select(axis, 0).add_(b.select(axis, -1))),
    "a slice from another": lambda a, b, axis: changed(a, lambda copy: copy[:, 0].copy_(copy[:, 1])),
    "a transposed view in place": lambda a, b, axis: changed(a + b, lambda copy: copy.mT[..., 0].zero_()),
    "read before it changes": lambda a, b, axis: early_read(a.detach(), b.detach()) + a,
}


@given(
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 2), st.integers(0, 5), st.integers(0, 3)),
        min_size=2,
        max_size=9,
    ),
    st.sampled_from([(2, 2, 2, 2), (3, 4, 5, 5), (2, 16, 8, 8), (5, 6, 17, 17)]),
)
def test_a_random_program_and_its_gradients(steps, shape):
    def program(inputs):
        leaves = [each.detach().requires_grad_() for each in inputs]
        values = list(leaves)
        for name, one, other, axis in steps:
            values.append(STEPS[name](values[-1 - one % len(values)], values[-1 - other % len(values)], axis))
        gradients = run_backward([values[-1] + values[-2]], [leaves[0].detach().cos()], leaves)
        return [values[-1].detach(), *(each for each in gradients if each is not None)]

    torch.manual_seed(0)
    inputs = [torch.randn(shape), torch.randn(shape)]
    reference = functools.cache(lambda dtype: program([each.to(dtype) for each in inputs]))
    others = [program([each.nextafter(each * factor) for each in inputs]) for factor in (0, 2)]
    recording = record(program, inputs, None, Recorder(None), inputs)

    def check():
        replay, results = Replay(recording), []
        for count in (1, 3):
            with threads(count):
                run = replay.run(Arena(), inputs, Noise())
            results.append(run.results())
        assert_near(results[0], reference, others)
        torch.testing.assert_close(*results, rtol=0, atol=0)

    on_each_instruction_set(check)
