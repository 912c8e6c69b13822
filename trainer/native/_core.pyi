import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Noise: TypeAlias = tuple[int, int, int]
_Pairs: TypeAlias = Sequence[tuple[int, int]]

class Function(enum.Enum):
    none = 0
    relu = 1
    sigmoid = 2
    tanh = 3
    gelu = 4
    gelu_tanh = 5
    silu = 6
    mish = 7
    sin = 8
    cos = 9
    exp = 10
    log = 11
    sqrt = 12
    reciprocal = 13
    abs = 14
    erf = 15
    affine = 16
    leaky_relu = 17
    elu = 18
    softplus = 19
    clamp = 20
    hardtanh = 21
    whole = 22
    add = 23
    subtract = 24
    multiply = 25
    divide = 26
    less = 27
    less_equal = 28
    equal = 29
    cross_entropy = 30
    binary_cross_entropy = 31
    squared_error = 32
    huber = 33

class Kind(enum.Enum):
    gather = 0
    scatter = 1
    spread = 2
    collect = 3
    mix = 4
    embed = 5
    embed_back = 6
    map = 7
    map_back = 8
    combine = 9
    select = 10
    dropout = 11
    product = 12
    weight_gradient = 13
    depthwise = 14
    depthwise_gradient = 15
    max_pool = 16
    max_pool_back = 17
    norm = 18
    norm_back = 19
    channel_sums = 20
    moments = 21
    statistics = 22
    standardise = 23
    standardise_back = 24
    softmax = 25
    softmax_back = 26
    matmul = 27
    attention = 28
    attention_back = 29
    loss = 30
    check = 31

class Role(enum.Enum):
    plain = 0
    statistic = 1
    gradient = 2
    cleared_gradient = 3

class State(enum.Enum): ...  # type: ignore[misc]  # named as in torch's `optimizer.state`

class OptimizerKind(enum.Enum):
    sgd = 0
    adam = 1
    adagrad = 2
    adadelta = 3
    rmsprop = 4

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def lanes() -> int: ...
def peak_flops(threads: int, /) -> float: ...
def any_rebound(
    items: list[tuple[Any, str, Any]], attributes: list[tuple[Any, str, Any]], missing: object, /
) -> bool: ...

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
def is_across_samples(kind: Kind, /) -> bool: ...
def slope_is_from_output(function: Function, /) -> bool: ...
def dropout_mask(noise: _Noise, layer: int, p: float, out: _Array) -> None: ...

class Operation:  # its settings are the fields that csrc/operation.h lists
    def __init__(self, kind: Kind, reads: _Pairs, writes: _Pairs, tensors: _Pairs, /) -> None: ...
    def set_windows(self, starts: _Array, sources: _Array, taps: _Array | None, factors: _Array | None) -> None: ...

class Parameter:
    def __init__(
        self, value: int, gradient: int, step: _Array | None, state: Sequence[tuple[State, _Array]], group: int
    ) -> None: ...

class Program:
    def __init__(
        self,
        forward: Sequence[Sequence[Operation]],
        backward: Sequence[Sequence[Operation]],
        last: Sequence[Operation],
        rows: int,
        tensors: Sequence[tuple[Role, int]],
        /,
    ) -> None: ...
    def set_tensors(self, arrays: Sequence[_Array]) -> None: ...
    def set_gradients(self, all: _Array | None) -> None: ...
    def set_optimizer(
        self, groups: Sequence[Group], parameters: Sequence[Parameter], clip_norm: float, clip_value: float, /
    ) -> None: ...
    def set_epoch(
        self, sources: Sequence[_Array], order: _Array, batch: int, accumulate: int, losses: _Array
    ) -> None: ...
    def forward(
        self, sources: Sequence[_Array], results: Sequence[_Array], noise: _Noise, keeps_statistics: bool, threads: int
    ) -> bool: ...
    def backward(self, sources: Sequence[_Array], noise: _Noise, threads: int, /) -> None: ...
    def gradients(
        self, sources: Sequence[_Array], noise: _Noise, share: float, adds: bool, threads: int, /
    ) -> float | None: ...
    def train(
        self,
        position: int,
        steps: int,
        noise: _Noise,
        rates: Sequence[float],
        factors: Sequence[float],
        seconds: float,
        threads: int,
        /,
    ) -> int: ...
    def apply(self, rates: Sequence[float], threads: int, /) -> None: ...
    def last_loss(self) -> float: ...
    def read(self, start: int, out: _Array) -> None: ...

class Checks:
    def __init__(self, value_types: tuple[type, ...], /) -> None: ...
    def add_dict(self, table: dict[Any, Any], /) -> None: ...
    def add_namespace(self, table: dict[str, Any], names: tuple[set[str] | frozenset[str], ...], /) -> None: ...
    def add_object(self, instance: object, /) -> None: ...
    def add_attribute(self, descriptor: object, instance: object, /) -> None: ...
    def add_call(self, function: Callable[..., Any], arguments: tuple[Any, ...], /) -> None: ...
    def add_items(self, iterate: Callable[[Any], Any], container: object, /) -> None: ...
    def first_failure(self, start: int, /) -> int: ...

def same_value(a: object, b: object, value_types: tuple[type, ...], /) -> bool: ...
def instance_dict(instance: object, /) -> dict[str, Any] | None: ...

class DType(enum.Enum):
    float32 = 0
    bfloat16 = 1
    int64 = 2
    int32 = 3
    uint8 = 4
    boolean = 5

class View:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, buffer: int, dtype: DType, offset: int, sizes: Sequence[int], strides: Sequence[int]) -> None: ...

class Instruction:
    def __init__(
        self,
        name: str,
        reads: Sequence[View],
        writes: Sequence[View],
        integers: Sequence[int],
        numbers: Sequence[float],
    ) -> None: ...

class Executable:
    def __init__(self, instructions: Sequence[Instruction], buffer_bytes: Sequence[int]) -> None: ...
    def bind(self, addresses: Sequence[int]) -> None: ...
    def run(
        self,
        begin: int,
        end: int,
        seed: int,
        threads: int,
        call: Callable[[int], bool] | None,
        seconds: _Array | None = None,
    ) -> int: ...
