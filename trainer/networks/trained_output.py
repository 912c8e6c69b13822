"""Tells from autograd's graph whether a loss passes over a network's first output, such as N-BEATS's backcast."""

from collections.abc import Container
from typing import Any

from torch import Tensor

from trainer.core.containers import find_nested, main_output


def trained_output(outputs: Any, loss: Tensor) -> int | None:
    """Returns the position of the first output that `loss` trains, or None if the usual one is trained, in some form.

    That form may be the probabilities of trained logits, or the mean of several trained outputs.
    """
    first = main_output(outputs)
    if first is None or first.grad_fn is None or loss.grad_fn is None:
        return None
    trained, _ = _walk(loss.grad_fn, ())
    tensors = list(find_nested(outputs, Tensor))
    apart, sources = _walk(first.grad_fn, trained)
    has_own_weights = any(hasattr(node, "variable") for node in apart)
    if not has_own_weights and (len(sources) == 1 or sources <= {each.grad_fn for each in tensors}):
        return None
    return next((place for place, each in enumerate(tensors) if each.ndim and each.grad_fn in trained), None)


def _walk(start: Any, ends: Container[Any]) -> tuple[set[Any], set[Any]]:
    """Returns the nodes that lead to `start` after any of `ends`, and those of `ends` that it has come to."""
    seen, reached = set(), set()
    pending = [start]
    while pending:
        node = pending.pop()
        if node in ends:
            reached.add(node)
        elif node is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return seen, reached
