"""Turns each operation of a graph into tasks: by its rule if it has one, and otherwise as a call of torch."""

from collections.abc import Mapping
from contextlib import suppress

import torch

from trainer.native.graph import DROPOUT_MASK, Graph, Node, Opaque, View, leaves_of, map_views, views_in
from trainer.native.planning.builder import Builder
from trainer.native.planning.expressions import KINDS, NoRuleError, require
from trainer.native.planning.heads import Head
from trainer.native.planning.rules import RULES
from trainer.native.planning.tasks import Call
from trainer.native.tensors import UnsupportedError

_ONLY_COPIED = (torch.int32, torch.uint8)  # Arithmetic in these wraps around, which a loop's would not.
_HAVE_WORKSPACE = ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward")  # It is a tensor of bytes.


def lower(graph: Graph, builder: Builder, nodes: range, uses_rules: bool) -> None:
    for place in _in_order(nodes, builder.heads):
        builder.origin = place
        node = graph.nodes[place]
        if uses_rules or node.op == DROPOUT_MASK:
            with suppress(NoRuleError):
                _apply_rule(builder, node)
                continue
        _add_call(builder, node)


def _in_order(nodes: range, heads: Mapping[int, Head]) -> list[int]:
    """Returns the nodes as they were recorded, but with each head just before its loss."""
    waiting = {place: head.loss for head in heads.values() for place in (head.product, head.softmax)}
    return sorted(nodes, key=lambda place: (waiting.get(place, place), place))


def _apply_rule(builder: Builder, node: Node) -> None:
    is_ours = isinstance(node.op, str)
    name = node.name.removesuffix("_") if node.mutated else node.name
    require(name in RULES and (is_ours or node.op.namespace == "aten"))
    # An overload that writes to `out` has it among its keywords.
    require(not views_in(node.kwargs) or not node.mutated)
    require(not any(isinstance(leaf, Opaque) for leaf in leaves_of((node.args, node.kwargs, node.outputs))))
    dtypes = (*KINDS, torch.uint8) if name in _HAVE_WORKSPACE else tuple(KINDS)
    require(all(view.dtype in dtypes for view in views_in(node.outputs)))
    dtypes += _ONLY_COPIED if name == "_to_copy" else ()
    if name == "_to_copy" and all(view.dtype is torch.float32 for view in views_in(node.outputs)):
        dtypes += (torch.float64,)
    require(all(view.dtype in dtypes for view in views_in((node.args, node.kwargs))))
    for view in node.mutated:
        builder.prepare_to_change(view, needs_recorded=node.op == DROPOUT_MASK)
    args, kwargs = map_views(builder.locate, (node.args, node.kwargs))
    RULES[name](builder, node, *args, **kwargs)


def _add_call(builder: Builder, node: Node) -> None:
    if any(view.buffer in builder.replaced for view in views_in(node.args)):
        raise UnsupportedError(f"{node.name} needs what only torch's own forward pass would have kept")
    for view in node.mutated:
        builder.prepare_to_change(view, needs_recorded=True)
    args, kwargs, mutated = map_views(builder.as_recorded, (node.args, node.kwargs, node.mutated))
    outputs = tuple(builder.locate(each) if type(each) is View else each for each in node.outputs)
    call = node._replace(args=args, kwargs=kwargs, outputs=outputs, mutated=mutated)
    writes = [*views_in(outputs), *mutated]
    builder.add(Call(builder.origin, views_in((args, kwargs)), writes, call, is_essential=_is_essential(node)))


def _is_essential(node: Node) -> bool:
    """Returns whether a call does more than fill tensors: it draws numbers, checks something, or may do anything."""
    if isinstance(node.op, str) or node.op.namespace != "aten":
        return True
    has_checked_output = any(each is not None and type(each) is not View for each in node.outputs)
    has_no_effect = not (views_in(node.outputs) or node.mutated)
    return has_checked_output or has_no_effect or node.draws or torch.Tag.dynamic_output_shape in node.op.tags
