"""The built-in layer types: functions that build a torch module from the shape of one sample of its input."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from trainer.core.arguments import Count, Natural, Positive, Proportion
from trainer.core.errors import UsageError

Shape = tuple[int, ...]
Activation = Literal["none", "relu", "leaky_relu", "sigmoid", "tanh", "gelu", "silu"]
Window = Count | tuple[Count, ...]
Padding = Natural | tuple[Natural, ...]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "leaky_relu": functional.leaky_relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": functional.gelu,
    "silu": functional.silu,
}


class Dense(nn.Linear):
    """An `nn.Linear` and its activation."""

    state_id = "Dense"

    def __init__(self, in_features: int, out_features: int, activation: Activation = "none", bias: bool = True) -> None:
        if activation not in ACTIVATIONS:
            raise UsageError(f"activation = {activation!r} should be one of {', '.join(ACTIVATIONS)}")
        super().__init__(in_features, out_features, bias)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](functional.linear(input, self.weight, self.bias))

    def _output_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.out_features)


class _Activated(nn.Module):
    """A mixin that applies `activation` to the output of a torch layer."""

    activation: str

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)  # Nothing else refers to this tensor, so ReLU can work in place.
        return output.relu_() if self.activation == "relu" else ACTIVATIONS[self.activation](output)

    def with_activation(self, activation: str) -> nn.Module:
        self.activation = activation
        return self


class Conv1d(_Activated, nn.Conv1d):
    state_id = "Conv1d"


class Conv2d(_Activated, nn.Conv2d):
    state_id = "Conv2d"


class BatchNorm1d(_Activated, nn.BatchNorm1d):
    state_id = "BatchNorm1d"


class BatchNorm2d(_Activated, nn.BatchNorm2d):
    state_id = "BatchNorm2d"


class Embedding(nn.Embedding):
    state_id = "Embedding"

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.long())  # A table's integers arrive as floats.


class Elementwise(nn.Module):
    """A layer with a learned scale and shift for each element of a sample."""

    state_id = "Elementwise"

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape))

    def forward(self, input: Tensor) -> Tensor:
        return torch.addcmul(self.bias, input, self.weight)

    def _output_shape(self, shape: Shape) -> Shape:
        return shape


class _Recurrent(nn.Module):
    """A mixin that makes a recurrent layer return one tensor: all time steps, or each direction's last state."""

    output: str
    hidden_size: int

    def forward(self, input: Tensor) -> Tensor:
        steps: Tensor = super().forward(input)[0]
        if self.output == "all":
            return steps
        return torch.cat([steps[:, -1, : self.hidden_size], steps[:, 0, self.hidden_size :]], -1)


class RNN(_Recurrent, nn.RNN):  # type: ignore[misc]
    state_id = "RNN"


class GRU(_Recurrent, nn.GRU):  # type: ignore[misc]
    state_id = "GRU"


class LSTM(_Recurrent, nn.LSTM):  # type: ignore[misc]
    state_id = "LSTM"


class Attention(nn.MultiheadAttention):
    """Multi-head self-attention that takes and returns one tensor."""

    state_id = "Attention"
    causal: bool

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        steps = input.shape[1]
        mask = input.new_ones(steps, steps, dtype=torch.bool).triu(1) if self.causal else None
        return super().forward(input, input, input, need_weights=False, attn_mask=mask)[0]


class Reshape(nn.Module):
    state_id = "Reshape"

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(1).unflatten(1, self.shape)  # type: ignore[no-any-return]


class GlobalAvgPool(nn.Module):
    state_id = "GlobalAvgPool"

    def __init__(self, axes: Shape) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, input: Tensor) -> Tensor:
        return input.mean(self.axes)


def require_shape(input_shape: Shape, *forms: str) -> None:
    """Raises unless samples have as many axes as one of the `forms`, such as "channels, length"."""
    if len(input_shape) not in [form.count(",") + 1 for form in forms]:
        wanted = " or ".join(f"({form})" for form in forms)
        raise UsageError(f"it needs samples of {wanted}; put a reshape layer before it")


def dense(input_shape: Shape, size: Count, activation: Activation = "none", bias: bool = True) -> nn.Module:
    if not input_shape:
        require_shape(input_shape, "features")
    return Dense(input_shape[-1], size, activation, bias)


def dropout(p: Proportion = 0.5) -> nn.Module:
    return nn.Dropout(p)


def flatten() -> nn.Module:
    return nn.Flatten()


def reshape(shape: Sequence[int]) -> nn.Module:
    return Reshape(tuple(shape))


def _convolution_factory(layer_type: Any, form: str) -> Callable[..., nn.Module]:
    def make(
        input_shape: Shape,
        channels: Count,
        kernel: Window = 3,
        stride: Window = 1,
        padding: Padding | Literal["same", "valid"] = 0,
        dilation: Window = 1,
        groups: Count = 1,
        bias: bool = True,
        activation: Activation = "none",
    ) -> nn.Module:
        require_shape(input_shape, form)
        layer: _Activated = layer_type(input_shape[0], channels, kernel, stride, padding, dilation, groups, bias)
        return layer.with_activation(activation)

    return make


def _pooling_factory(type_1d: type[nn.Module], type_2d: type[nn.Module]) -> Callable[..., nn.Module]:
    def make(input_shape: Shape, kernel: Window = 2, stride: Window | None = None, padding: Padding = 0) -> nn.Module:
        require_shape(input_shape, "channels, length", "channels, height, width")
        layer_type = type_1d if len(input_shape) == 2 else type_2d
        return layer_type(kernel, stride, padding)

    return make


def _recurrent_factory(layer_type: Any) -> Callable[..., nn.Module]:
    def make(
        input_shape: Shape,
        size: Count,
        layers: Annotated[Count, Field(le=1000)] = 1,
        bidirectional: bool = False,
        output: Literal["all", "last"] = "all",
    ) -> nn.Module:
        require_shape(input_shape, "time, features")
        layer: _Recurrent = layer_type(input_shape[1], size, layers, batch_first=True, bidirectional=bidirectional)
        layer.output = output
        return layer

    return make


conv1d = _convolution_factory(Conv1d, "channels, length")
conv2d = _convolution_factory(Conv2d, "channels, height, width")
max_pool = _pooling_factory(nn.MaxPool1d, nn.MaxPool2d)
avg_pool = _pooling_factory(nn.AvgPool1d, nn.AvgPool2d)
rnn = _recurrent_factory(RNN)
gru = _recurrent_factory(GRU)
lstm = _recurrent_factory(LSTM)


def global_avg_pool(input_shape: Shape, over: Literal["space", "time"] = "space") -> nn.Module:
    require_shape(input_shape, "channels, length", "channels, height, width")
    return GlobalAvgPool((1,) if over == "time" else tuple(range(2, len(input_shape) + 1)))


def batch_norm(
    input_shape: Shape, momentum: Proportion = 0.1, eps: Positive = 1e-5, activation: Activation = "none"
) -> nn.Module:
    require_shape(input_shape, "features", "channels, length", "channels, height, width")
    layer_type = BatchNorm2d if len(input_shape) == 3 else BatchNorm1d
    return layer_type(input_shape[0], eps, momentum).with_activation(activation)


def layer_norm(input_shape: Shape, eps: Positive = 1e-5) -> nn.Module:
    return nn.LayerNorm(list(input_shape[-1:]), eps)


def embedding(count: Count, size: Count) -> nn.Module:
    return Embedding(count, size)


def elementwise(input_shape: Shape) -> nn.Module:
    return Elementwise(input_shape)


def attention(input_shape: Shape, heads: Count = 1, dropout: Proportion = 0.0, causal: bool = False) -> nn.Module:
    require_shape(input_shape, "time, features")
    if input_shape[1] % heads:
        raise UsageError(f"heads = {heads} does not divide the {input_shape[1]} features")
    layer = Attention(input_shape[1], heads, dropout, batch_first=True)
    layer.causal = causal
    return layer


def leaky_relu(negative_slope: float = 0.01) -> nn.Module:
    return nn.LeakyReLU(negative_slope)


def identity() -> nn.Module:
    return nn.Identity()


# For each of these torch modules, this gives the built-in type and the attributes that are its arguments.
_SIMPLE_LAYERS: dict[type, tuple[str, list[str]]] = {
    nn.ReLU: ("relu", []),
    nn.Sigmoid: ("sigmoid", []),
    nn.Tanh: ("tanh", []),
    nn.Identity: ("identity", []),
    nn.GELU: ("gelu", ["approximate"]),
    nn.LeakyReLU: ("leaky_relu", ["negative_slope"]),
    nn.Dropout: ("dropout", ["p"]),
}


def spec_of(module: nn.Module) -> dict[str, Any] | None:
    """Returns the table of the built-in layer that equals `module`, or None. It knows the layers of dense networks."""
    if isinstance(module, nn.Linear) and type(module) in (nn.Linear, Dense):
        return {
            "type": "dense",
            "size": module.out_features,
            "activation": getattr(module, "activation", "none"),
            "bias": module.bias is not None,
        }
    if type(module) in _SIMPLE_LAYERS:
        name, arguments = _SIMPLE_LAYERS[type(module)]
        return {"type": name, **{argument: getattr(module, argument) for argument in arguments}}
    if type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
        return {"type": "flatten"}
    return None
