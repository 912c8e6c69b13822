"""Finds the products that only feed a cross-entropy, so that the rows whose label is ignored need not be computed."""

from collections import defaultdict
from typing import NamedTuple

import torch

from trainer.native.graph import Graph, View, views_in


class Head(NamedTuple):
    """It has the places of three nodes. The product and the softmax can wait for the loss, and so for its labels."""

    product: int
    softmax: int
    loss: int
    labels: View
    ignored: int


class _Uses:
    def __init__(self, graph: Graph) -> None:
        self.makers: dict[View, int] = {}
        self.readers: defaultdict[int, set[int]] = defaultdict(set)  # by buffer; -1 stands for the caller
        self.changers: defaultdict[int, set[int]] = defaultdict(set)
        for view in graph.results:
            self.readers[view.buffer].add(-1)
        for place, node in enumerate(graph.nodes):
            self.makers |= dict.fromkeys(views_in(node.outputs), place)
            for view in views_in((node.args, node.kwargs)):
                self.readers[view.buffer].add(place)
            for view in node.mutated:
                self.changers[view.buffer].add(place)


def find_heads(graph: Graph) -> list[Head]:
    losses = [place for place, node in enumerate(graph.nodes) if node.name == "nll_loss_forward"]
    if not losses or graph.second_part:
        return []
    uses = _Uses(graph)
    return [head for place in losses if (head := _head_of(graph, uses, place))]


def _head_of(graph: Graph, uses: _Uses, loss: int) -> Head | None:
    scores, labels, _, _, ignored = graph.nodes[loss].args
    softmax = uses.makers.get(scores)
    if softmax is None or graph.nodes[softmax].name != "_log_softmax" or scores.rank != 2:
        return None
    logits, axis = graph.nodes[softmax].args[:2]
    product = uses.makers.get(logits)
    if product is None or graph.nodes[product].name not in ("mm", "addmm") or axis not in (1, -1):
        return None
    head = Head(product, softmax, loss, labels, ignored)
    operands = views_in(graph.nodes[product].args)
    can_wait = not any(product < place < loss for view in operands for place in uses.changers[view.buffer])
    are_labels_kept = not any(place > loss for place in uses.changers[labels.buffer])
    is_unseen = uses.readers[logits.buffer] == {softmax} and all(
        _needs_only_counted_rows(graph, uses, head, place) for place in uses.readers[scores.buffer] - {loss}
    )
    return head if can_wait and are_labels_kept and is_unseen and labels.dtype is torch.int64 else None


def _needs_only_counted_rows(graph: Graph, uses: _Uses, head: Head, place: int) -> bool:
    """Returns whether a node is part of the loss's backward pass, which gives zeros for any finite ignored row."""
    if place < head.loss:
        return False
    node = graph.nodes[place]
    scores = graph.nodes[head.loss].args[0]
    if node.name == "_log_softmax_backward_data":
        gradient, result, axis = node.args[:3]
        if gradient not in uses.makers or uses.changers[gradient.buffer] or result != scores or axis not in (1, -1):
            return False
        node = graph.nodes[uses.makers[gradient]]
    return node.name == "nll_loss_backward" and node.args[1:3] == (scores, head.labels) and node.args[5] == head.ignored
