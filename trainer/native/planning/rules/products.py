"""Rules for matrix products and attention."""

from typing import Any

from trainer.native.graph import Node, View
from trainer.native.planning.builder import Builder
from trainer.native.planning.expressions import require
from trainer.native.planning.rules.float32 import in_float32
from trainer.native.planning.rules.table import rule


@rule("mm", "bmm")
@in_float32
def product(builder: Builder, node: Node, a: View, b: View, addend: View | None = None) -> None:
    result = node.outputs[0]
    require(1 in result.strides[-2:])
    operands = [a, b, addend and addend.expand(result.shape), None]
    if head := builder.heads.get(builder.origin):
        builder.kernel("matmul", [*operands, builder.locate(head.labels)], [result], [0, head.ignored])
    else:
        builder.kernel("matmul", operands, [result], [0])


@rule("addmm", "baddbmm")
@in_float32
def product_and_sum(
    builder: Builder, node: Node, addend: View, a: View, b: View, beta: float = 1, alpha: float = 1
) -> None:
    require(beta == alpha == 1)
    product(builder, node, a, b, addend)


def _with_unit_stride(builder: Builder, x: View) -> View:
    return x if x.strides[-1] == 1 else builder.contiguous(x)


def _attention_settings(
    query: View, key: View, dropout: float, is_causal: bool, mask: View | None, scale: float | None
) -> tuple[View | None, list[int], list[float]]:
    require(dropout == 0 and query.rank == 4 and query.shape[0] == key.shape[0])
    mask = mask and mask.expand((*query.shape[:3], key.shape[2]))
    return mask, [is_causal], [query.shape[3] ** -0.5 if scale is None else scale]


@rule("_scaled_dot_product_flash_attention_for_cpu")
@in_float32
def attention(
    builder: Builder,
    node: Node,
    query: View,
    key: View,
    value: View,
    dropout: float = 0,
    is_causal: bool = False,
    attn_mask: View | None = None,
    scale: float | None = None,
) -> None:
    mask, integers, numbers = _attention_settings(query, key, dropout, is_causal, attn_mask, scale)
    operands = [_with_unit_stride(builder, each) for each in (query, key, value)]
    result, logsumexp = node.outputs
    result = result if result.strides[-1] == 1 else builder.place(result, range(4))
    builder.kernel("attention", [*operands, mask], [result, logsumexp], integers, numbers)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
@in_float32
def attention_backward(
    builder: Builder, node: Node, *args: Any, attn_mask: View | None = None, scale: float | None = None
) -> None:
    *tensors, logsumexp, dropout, is_causal = args
    gradient, query, key, value, result = (_with_unit_stride(builder, each) for each in tensors)
    mask, integers, numbers = _attention_settings(query, key, dropout, is_causal, attn_mask, scale)
    require(all(each.strides[-1] == 1 for each in node.outputs))
    operands = [gradient, query, key, value, mask, result, logsumexp]
    builder.kernel("attention_backward", operands, node.outputs, integers, numbers)
