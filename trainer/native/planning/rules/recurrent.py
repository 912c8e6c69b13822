"""Rules for an LSTM layer. On a CPU, torch makes its other recurrent layers from products and loops."""

from typing import Any

import torch

from trainer.native.graph import Node, View
from trainer.native.planning.builder import Builder
from trainer.native.planning.expressions import require
from trainer.native.planning.rules.table import rule

_LSTM = 2  # torch's number for that kind of layer


def _rows(x: View) -> View:
    """Returns a dense sequence of batches as one matrix."""
    return x.with_axes((x.shape[0] * x.shape[1], x.shape[2]), (x.shape[2], 1))


def _step(states: View, place: int) -> View:
    return states.narrow(0, place, 1).split_axis(0, ())


def _product(builder: Builder, a: View, b: View, result: View, addend: View | None = None) -> None:
    builder.kernel("matmul", [a, b, addend and addend.expand(result.shape), None], [result], [0])


@rule("mkldnn_rnn_layer")
def lstm(builder: Builder, node: Node, x: View, for_input: View, for_hidden: View, *args: Any) -> None:
    input_bias, hidden_bias, first_hidden, first_cell, is_reversed, batch_sizes, kind, units, _, has_bias = args[:10]
    out, last_hidden, last_cell, workspace = node.outputs
    require(kind == _LSTM and not batch_sizes and x.rank == 3 and x.numel and x.dtype is torch.float32)
    require(not workspace or builder.readers_of(workspace) <= {"mkldnn_rnn_layer_backward"})
    steps, batch, _ = x.shape
    gates = builder.temporary((steps, batch, 4 * units), torch.float32)
    hidden, cells = (builder.temporary((steps + 1, batch, units), torch.float32) for _ in range(2))
    bias = None
    if has_bias:
        bias = builder.temporary(input_bias.shape, torch.float32)
        builder.store(bias, builder.load(input_bias) + builder.load(hidden_bias))
    _product(builder, _rows(builder.contiguous(x)), for_input.permute((1, 0)), _rows(gates), bias)
    first, last = (steps, 0) if is_reversed else (0, steps)
    builder.store(_step(hidden, first), builder.load(first_hidden))
    builder.store(_step(cells, first), builder.load(first_cell))
    builder.kernel("lstm", [builder.contiguous(for_hidden)], [], [is_reversed], changed=[gates, hidden, cells])
    builder.store(out, builder.load(hidden.narrow(0, int(not is_reversed), steps)))
    builder.store(last_hidden, builder.load(_step(hidden, last)))
    builder.store(last_cell, builder.load(_step(cells, last)))
    if workspace:
        builder.replaced[workspace.buffer] = (gates, hidden, cells)


@rule("mkldnn_rnn_layer_backward")
def lstm_backward(builder: Builder, node: Node, x: View, for_input: View, for_hidden: View, *args: Any) -> None:
    *given, is_reversed = args[7:11]
    require(args[-1] and args[-1].buffer in builder.replaced)
    gates, hidden, cells = builder.replaced[args[-1].buffer]
    of_x, of_input_weight, of_hidden_weight, *of_biases, of_hidden, of_cell = node.outputs
    steps, batch, _ = x.shape
    units = hidden.shape[2]
    at_out = builder.temporary((steps, batch, units), torch.float32)
    for target, gradient in zip((at_out, of_hidden, of_cell), given, strict=True):
        builder.store(target, builder.load(gradient or 0.0))
    at_gates = builder.temporary(gates.shape, torch.float32)
    operands = [builder.contiguous(for_hidden), gates, cells, at_out]
    builder.kernel("lstm_backward", operands, [at_gates], [is_reversed], changed=[of_hidden, of_cell])
    rows = _rows(at_gates)
    _product(builder, rows, for_input, _rows(of_x))
    _product(builder, rows.permute((1, 0)), _rows(builder.contiguous(x)), of_input_weight)
    _product(builder, rows.permute((1, 0)), _rows(hidden.narrow(0, int(is_reversed), steps)), of_hidden_weight)
    sums = builder.sum(builder.load(rows), rows, [0])
    for of_bias in filter(None, of_biases):
        builder.store(of_bias.unsqueeze(0), builder.load(sums))
