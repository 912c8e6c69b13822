"""Lets code run through a graph that it has made before, without computing anything, to see whether it still does."""

from typing import Any

import torch
from torch import Tensor

from trainer.native.graph import READ, Graph, Node, Opaque, View


def can_be_script(graph: Graph) -> bool:
    """Returns whether the graph has every value that Python gets, and says what each operation returns."""
    has_opaque_results = any(isinstance(each, Opaque) for node in graph.nodes for each in node.outputs)
    return not has_opaque_results and all(node.op != READ for node in graph.nodes)


def scripted_node(script: Graph, place: int, node: Node) -> Node | None:
    """Returns the script's node for an operation, unless that is another one or is better run for real."""
    if place >= len(script.nodes) or (scripted := script.nodes[place]).op is not node.op or node.op.is_view:
        return None
    returns = node.op._schema.returns
    has_plain_results = len(returns) == len(scripted.outputs) and not any(
        isinstance(r.type, torch.ListType) for r in returns
    )
    is_in_place = len(returns) == 1 and scripted.mutated == scripted.args[:1]
    has_same_operands = [each for each in node.args if type(each) is View] == [
        e for e in scripted.args if type(e) is View
    ]
    may_alias = any(each.alias_info for each in returns) or all(each is None for each in scripted.outputs)
    return scripted if has_plain_results and has_same_operands and (is_in_place or not may_alias) else None


def imitate(script: Graph, node: Node, args: Any) -> Any:
    """Returns what the node's operation did, with tensors whose memory is never touched."""
    if node.outputs == (None,):
        return args[0]
    storages = {
        each.buffer: torch.UntypedStorage(script.buffer_bytes[each.buffer])
        for each in node.outputs
        if type(each) is View
    }

    def empty(view: View) -> Tensor:
        return torch.empty(0, dtype=view.dtype, device="cpu").set_(
            storages[view.buffer], view.offset, view.shape, view.strides
        )

    results = tuple(empty(each) if type(each) is View else each for each in node.outputs)
    return results[0] if len(results) == 1 else results
