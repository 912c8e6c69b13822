"""Whether the kernels would be faster than torch. A fixed rule says so, because a clock would make results vary.

Its figures are microseconds, fitted to 39 sizes of dense, convolutional and attention networks on two cores with AVX2,
and then adjusted by hand: torch's products are set close to ours, since it is faster at them on some other processors.
Those for other instruction sets are estimates. `benchmarks/limits.py` shows each choice beside the measured speed.
"""

from typing import NamedTuple

from trainer.native import core
from trainer.native.capture.recording import Recording
from trainer.native.plan.operations import Kind, Operation, Value
from trainer.native.tensors import UnsupportedError


class NoGainError(UnsupportedError):
    """It could run, but not faster."""


class _Costs(NamedTuple):
    fixed: float
    tensor: float  # for each parameter or, in torch, each operation
    weight: float
    multiply_add: float
    value: float  # read or written


# Ours, torch's, and the least gain for which the estimate is believed.
_LEVELS = {
    "step": (_Costs(100, 1, 1.6e-3, 3.3e-5, 2.7e-4), _Costs(370, 97, 2.2e-3, 3.3e-5, 1.2e-3), 1.05),
    "node": (_Costs(630, 21, 1.9e-3, 3.1e-5, 4.5e-4), _Costs(370, 97, 1.85e-3, 3.3e-5, 1.2e-3), 1.08),
    "forward": (_Costs(35, 4, 7.6e-5, 1.1e-5, 6.7e-5), _Costs(0, 15, 1e-4, 1.25e-5, 1.5e-4), 1.15),
}
_PRODUCTS = {"avx512": (0.6, 0.5), "avx2": (1, 1), "portable": (2.5, 2)}  # their time, ours and torch's
_ONLY_OURS = (Kind.mix, Kind.gather, Kind.spread, Kind.moments, Kind.statistics)


def _multiply_adds(op: Operation) -> float:
    each = op.size("groups") * op.size("inputs") * op.size("outputs")
    if op.kind is Kind.attention:
        scores = op.size("groups") * op.size("positions") * op.size("repeats") / (1 + op.settings["is_causal"])
        return float(2 * scores * (op.size("inputs") + op.size("outputs") + 20))
    if op.kind in (Kind.product, Kind.depthwise, Kind.matmul):
        return (
            each
            * (len(op.windows.sources) if op.windows else op.size("positions"))
            * (1 + (op.kind is not Kind.product))
        )
    return 0


def estimates(recording: Recording, samples: int, level: str) -> tuple[float, float]:
    """Our time and torch's for a "step", a step with one native "node", or a "forward" pass."""
    (ours, torchs, _), (our_pace, torchs_pace) = _LEVELS[level], _PRODUCTS[core.instruction_set()]
    operations, lanes = recording.operations, -(-samples // core.lanes()) * core.lanes()
    sizes = [
        slot.size for slot in {slot for op in operations for slot in op.slots} if slot.learns or level == "forward"
    ]
    our_time = ours.fixed + ours.tensor * len(sizes) + ours.weight * sum(sizes)
    torchs_time = torchs.fixed + torchs.tensor * recording.calls + torchs.weight * sum(sizes)
    of_samples = set[Value]()  # torch computes the other values once, and we for each sample
    for op in operations:
        if op.kind is Kind.gather or not of_samples.isdisjoint(op.values):
            of_samples.update(op.writes)
        products, values = _multiply_adds(op), (*op.values, *op.writes)
        rows = (
            2 * len(op.windows.sources) if op.kind is Kind.mix and op.windows else sum(value.rows for value in values)
        )
        our_time += lanes * (our_pace * ours.multiply_add * products + ours.value * rows)
        if op.kind not in _ONLY_OURS and not of_samples.isdisjoint(op.writes):
            moved = sum(value.rows for value in values if value in of_samples)
            torchs_time += samples * (torchs_pace * torchs.multiply_add * products + torchs.value * moved)
    return our_time, torchs_time


def most_rows_worth_recording(samples: int) -> int:
    """The values for each sample beyond which a batch of so many `samples` is left to torch without an estimate.

    Large samples gain nothing in a batch that leaves a vector's lanes empty, and recording them can take more memory
    than training on them.
    """
    return samples * 2**20


def check_gain(recording: Recording, samples: int, level: str) -> None:
    if (key := ("gain", samples, level)) not in recording.derived:
        ours, torchs = estimates(recording, samples, level)
        recording.derived[key] = torchs >= ours * _LEVELS[level][2]
    if not recording.derived[key]:
        raise NoGainError(f"torch is about as fast, or faster, for this network at a batch of {samples:,}")
