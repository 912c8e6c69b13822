import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

class Function(enum.Enum):
    none = 0
    relu = 1
    leaky_relu = 2
    sigmoid = 3
    tanh = 4
    gelu = 5
    dropout = 6

class State(enum.Enum): ...  # type: ignore[misc]  # named as in torch's `optimizer.state`

class OptimizerKind(enum.Enum):
    sgd = 0
    adam = 1
    adagrad = 2
    adadelta = 3
    rmsprop = 4

class LossKind(enum.Enum):
    cross_entropy = 0
    binary_cross_entropy = 1
    squared_error = 2

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def peak_flops(threads: int, /) -> float: ...
def dense_threads(rows: int, inputs: int, outputs: int, offered: int, /) -> int: ...
def dense_forward(
    x: _Array, weight: _Array, bias: _Array | None, activation: Function, y: _Array, threads: int
) -> None: ...
def dense_backward(
    x: _Array,
    weight: _Array,
    activation: Function,
    y: _Array,
    dy: _Array,
    dx: _Array | None,
    dweight: _Array | None,
    dbias: _Array | None,
    threads: int,
) -> None: ...
def cross_entropy(logits: _Array, labels: _Array, scale: float, dlogits: _Array | None, threads: int) -> float: ...

class Watch:
    def __init__(self, dicts: Sequence[dict[Any, Any]], ignored: str, /) -> None: ...
    def changed(self) -> bool: ...

class Group:
    weight_decay: float
    eps: float
    lr_decay: float
    momentum: float
    beta1: float
    beta2: float
    rho: float
    alpha: float
    nesterov: bool
    amsgrad: bool
    centered: bool
    decoupled_weight_decay: bool
    def __init__(self, kind: OptimizerKind, /) -> None: ...
    def state(self) -> list[State]: ...

def all_finite(
    tensors: Sequence[Any], kind: type, float32: object, strided: object, threads: int, /
) -> list[Any] | None: ...

class Parameter:
    def __init__(
        self,
        value: _Array,
        gradient: _Array | None,
        step: _Array | None,
        state: Sequence[tuple[State, _Array]],
        group: int,
    ) -> None: ...

class Stage:
    def __init__(
        self, width: int, weight: Parameter | None, bias: Parameter | None, after: Sequence[tuple[Function, float]]
    ) -> None: ...

class Samples:
    def __init__(self, inputs: _Array, labels: _Array | None, targets: _Array | None) -> None: ...

class Chain:
    def __init__(self, stages: Sequence[Stage], capacity: int, /) -> None: ...
    def set_loss(self, kind: LossKind, weights: _Array | None, smoothing: float, ignore: int) -> None: ...
    def set_optimizer(self, groups: Sequence[Group], clip_norm: float, clip_value: float, seed: int, /) -> None: ...
    def set_epoch(self, samples: Samples, order: _Array, batch: int, losses: _Array) -> None: ...
    def train(
        self,
        position: int,
        steps: int,
        first_step: int,
        rates: Sequence[float],
        factors: Sequence[float],
        seconds: float,
        threads: int,
        /,
    ) -> int: ...
    def gradients(self, samples: Samples, step: int, threads: int, /) -> float: ...
    def apply(self, rates: Sequence[float], threads: int, /) -> None: ...
    def predict(self, inputs: _Array, outputs: _Array, threads: int) -> None: ...
    def read(self, stage: int, layer: int, out: _Array) -> None: ...
