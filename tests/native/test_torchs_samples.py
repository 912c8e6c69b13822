"""Every rule against torch, on the samples that torch tests its own operations with."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer.native.program import Arena, Noise
from trainer.native.recording.record import record, run_backward
from trainer.native.recording.recorder import Recorder
from trainer.native.replaying.replay import Replay

# In bfloat16, terms of about 20 that cancel leave a rounding of 0.125.
TOLERANCES = {torch.float32: 2e-4, torch.int64: 1e-4, torch.bool: 1e-4, torch.bfloat16: 0.15}
WITHOUT_RULES = ("fft", "special", "signal", "sparse", "masked.", "linalg.")


def both_passes(function, sample, needs_gradient):
    """A function of the sample's tensors that gives the operation's results and gradients."""

    def passes(tensors):
        leaves = [
            each.clone().requires_grad_(needs_gradient(at) and each.is_floating_point())
            for at, each in enumerate(tensors)
        ]
        given = iter([each.clone() for each in leaves])
        x, args, kwargs = tree_map_only(torch.Tensor, lambda _: next(given), (sample.input, sample.args, sample.kwargs))
        outputs = [each for each in tree_leaves(function(x, *args, **kwargs)) if isinstance(each, torch.Tensor)]
        differentiable = [each for each in outputs if each.requires_grad]
        slopes = [
            (torch.arange(each.numel()).view(each.shape).float() % 5 - 1).to(each.dtype) for each in differentiable
        ]
        gradients = (
            run_backward(differentiable, slopes, [each for each in leaves if each.requires_grad])
            if differentiable
            else []
        )
        return [each.detach() for each in (*outputs, *gradients) if each is not None]

    return passes


def recording_of(function, sample, tensors):
    """With the gradients of as many tensors as torch has them for. None if torch itself refuses the sample."""
    for needs_gradient in (lambda at: True, lambda at: at == 0, lambda at: False):
        try:
            return record(both_passes(function, sample, needs_gradient), tensors, None, Recorder(None), tensors)
        except Exception:
            continue
    return None


def in_another_order(tensor):
    return torch.empty_like(tensor).copy_(tensor.flatten().roll(1).view(tensor.shape))


def assert_replays(replay, arena, tensors, expected, name, tolerance, may_fail=False):
    arena.reserve(replay.plan.arena_bytes)
    arena.memory[: replay.plan.arena_bytes] = b"\xff" * replay.plan.arena_bytes  # These bytes are NaN.
    program = replay.run(arena, tensors, Noise())
    if program or not may_fail:
        options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True, "msg": lambda text: f"{name}: {text}"}
        # Where large terms cancel, torch's own rounding of one of them to bfloat16 is what is left.
        halves = [each.nan_to_num(0, 0, 0).abs() for each in expected if each.dtype is torch.bfloat16 and each.numel()]
        options["atol"] += max((float(each.max()) for each in halves), default=0) / 256
        torch.testing.assert_close(program and program.results(), expected, **options)


@pytest.mark.long
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_replay_gives_what_torch_gave(dtype):
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

    arena, count = Arena(), 0
    for op in op_db:
        is_skipped = "empty" in op.name or (op.name.startswith(WITHOUT_RULES) and op.name != "linalg.vector_norm")
        samples = [] if is_skipped or dtype not in op.supported_dtypes("cpu") else list(op.sample_inputs("cpu", dtype))
        for sample in samples[:: max(1, len(samples) // 16)]:
            tensors = [
                each
                for each in tree_leaves((sample.input, sample.args, sample.kwargs))
                if isinstance(each, torch.Tensor)
            ]
            if any(each.layout is not torch.strided for each in tensors):
                continue
            tensors = [each.clone() for each in tensors]
            for function in filter(None, (op.op, op.inplace_variant)):
                recording = recording_of(function, sample, tensors)
                if not recording or recording.obstacle:
                    continue
                expected = [each.clone() for each in recording.results]
                recording.take_back()
                replay, name = Replay(recording), f"{op.name}, {sample}"
                assert_replays(replay, arena, tensors, expected, name, TOLERANCES[dtype])
                count += 1
                # On other values, a replay fails a check or is right. Otherwise torch's C++ has read them unseen.
                others = [in_another_order(each) for each in tensors]
                again = recording_of(function, sample, others)
                if again and len(again.results) == len(expected):
                    expected = [each.clone() for each in again.results]
                    again.take_back()
                    assert_replays(replay, arena, others, expected, name, TOLERANCES[dtype], may_fail=True)
    assert count > 2000
