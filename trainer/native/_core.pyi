import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

OPCODES: list[str]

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
def peak_flops(threads: int, /) -> float: ...
def trim_heap() -> None: ...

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

def squared_norm(
    tensors: Sequence[Any], kind: type, float32: object, strided: object, threads: int, /
) -> tuple[float, list[Any]]: ...

class Optimizer:
    def __init__(self, groups: Sequence[Group], clip_norm: float, clip_value: float, /) -> None: ...
    def add_parameter(
        self, value: int, size: int, group: int, step: int, state: Sequence[tuple[State, int]], /
    ) -> None: ...
    def set_gradients(self, addresses: Sequence[int], /) -> None: ...
    def update(self, rates: Sequence[float], threads: int, /) -> None: ...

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
    float64 = 6

class View:
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self, buffer: int, dtype: DType, offset: int, sizes: Sequence[int], strides: Sequence[int]
    ) -> None: ...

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
    def __init__(
        self, instructions: Sequence[Instruction], buffer_bytes: Sequence[int], keeps_subnormals: bool
    ) -> None: ...
    def bind(self, addresses: Sequence[int]) -> None: ...
    def run(
        self,
        begin: int,
        end: int,
        noise: tuple[int, int, int],
        threads: int,
        call: Callable[[int], bool] | None,
        times: _Array | None = None,
    ) -> int: ...
    def set_feeds(self, feeds: Sequence[tuple[int, int, int, int]], rows: int, batch: int, /) -> None: ...
    def set_epoch(self, order: _Array, losses: _Array, norms: _Array, loss: int) -> None: ...
    def train(
        self,
        first_row: int,
        first_loss: int,
        count: int,
        end: int,
        noise: tuple[int, int, int],
        threads: int,
        call: Callable[[int], bool],
        optimizer: Optimizer,
        rates: Sequence[float],
        factors: Sequence[float],
        seconds: float,
        times: _Array | None,
    ) -> tuple[int, bool]: ...
