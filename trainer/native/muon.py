"""Makes Muon's update with the kernels.

Torch orthogonalises in bfloat16, whose products most processors have to emulate. Here each product is made in float32
and then rounded, which is the same arithmetic.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Muon, Optimizer

from trainer.native.optimizers import has_step_hook, is_like
from trainer.native.planning.plan import Plan
from trainer.native.program import Arena, Noise, Program
from trainer.native.recording.record import record
from trainer.native.recording.recorder import Recorder
from trainer.native.tensors import has_bfloat16_products, is_dense

_OPTIONS = {"lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"}
_ADJUSTMENTS = (None, "original", "match_rms_adamw")
_MOST_ITERATIONS = 99  # Torch refuses more.
_LARGEST_BESIDE_BFLOAT16 = 256  # Beyond this shorter side, torch is left to use the processor's bfloat16 products.


def _rate_factor(adjustment: str | None, rows: int, columns: int) -> float:
    if adjustment == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


def _rounded(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def _update(matrices: list[Tensor], numbers: Tensor, nesterov: bool, iterations: int) -> None:
    weight, gradient, average = matrices
    step_size, shrink, momentum, fresh, eps, a, b, c = numbers
    average.add_((gradient - average) * fresh)
    x = _rounded(gradient + (average - gradient) * momentum if nesterov else average)
    scale = _rounded(torch.maximum(_rounded(x.square().sum().sqrt()), eps))
    x = _rounded(x / scale)
    is_tall = x.shape[0] > x.shape[1]
    for _ in range(iterations):  # Newton-Schulz
        gram = _rounded(x.T @ x if is_tall else x @ x.T)
        polynomial = _rounded(b * gram + c * (gram @ gram))
        x = _rounded(a * x + (x @ polynomial if is_tall else polynomial @ x))
    weight.mul_(shrink).sub_(step_size * x)


class _MatrixUpdate:
    """The update of any matrix that has one shape and layout."""

    def __init__(self, like: Tensor, nesterov: bool, iterations: int, arena: Arena) -> None:
        matrices = [torch.zeros_like(like) for _ in range(3)]
        numbers = torch.ones(8, dtype=torch.float32, device="cpu")
        recording = record(lambda _: _update(matrices, numbers, nesterov, iterations), None, None, Recorder(None))
        self._buffers = [recording.recorder.memory.view(each).buffer for each in matrices]
        self._numbers = numbers.numpy()
        self._program = Program(Plan(recording.graph, uses_rules=True, can_undo=False), recording.bindings, arena)
        for buffer in self._buffers:
            del recording.bindings.storages[buffer]

    def __call__(self, matrices: list[Tensor], group: dict[str, Any]) -> None:
        rate, momentum = group["lr"], group["momentum"]
        step_size = rate * _rate_factor(group["adjust_lr_fn"], *matrices[0].shape)
        shrink = 1 - rate * group["weight_decay"]
        self._numbers[:] = (step_size, shrink, momentum, 1 - momentum, group["eps"], *group["ns_coefficients"])
        self._program.prepare()
        self._program.rebind({buffer: each.data_ptr() for buffer, each in zip(self._buffers, matrices, strict=True)})
        self._program.run(0, self._program.plan.end, Noise())


class MuonUpdates:
    """It reads the optimizer's settings and state afresh in each step, so it is never out of date."""

    def __init__(self) -> None:
        self._arena = Arena()
        self._updates: dict[tuple[Any, ...], _MatrixUpdate] = {}

    def can_step(self, optimizer: Optimizer) -> bool:
        if type(optimizer) is not Muon or has_step_hook(optimizer):
            return False
        return all(_can_update(optimizer, group) for group in optimizer.param_groups)

    @torch.no_grad()
    def step(self, optimizer: Optimizer) -> None:
        changed = []
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = optimizer.state[weight]
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                settings = (bool(group["nesterov"]), group["ns_steps"])
                if (key := (weight.shape, weight.stride(), *settings)) not in self._updates:
                    self._updates[key] = _MatrixUpdate(weight, *settings, self._arena)
                self._updates[key]([weight, weight.grad, state["momentum_buffer"]], group)
                changed += [weight, state["momentum_buffer"]]
        torch.autograd.graph.increment_version(changed)


def _can_update(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    options = {key: group.get(key) for key in optimizer.defaults}
    if any(isinstance(value, Tensor) or (value and key not in _OPTIONS) for key, value in options.items()):
        return False
    is_valid = group["ns_steps"] <= _MOST_ITERATIONS and len(group["ns_coefficients"]) == 3
    if not is_valid or group["adjust_lr_fn"] not in _ADJUSTMENTS:
        return False
    for weight in group["params"]:
        if weight.grad is None:
            continue
        average = optimizer.state.get(weight, {}).get("momentum_buffer", weight)
        if not all(is_like(each, weight) for each in (weight, weight.grad, average)):
            return False
        if weight.ndim != 2 or not weight.numel() or not is_dense(weight):
            return False
        if min(weight.shape) > _LARGEST_BESIDE_BFLOAT16 and has_bfloat16_products():
            return False
    return True
