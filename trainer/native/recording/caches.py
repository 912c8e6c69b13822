"""Takes the filling of a cache out of a recording, so that such a call gives the bits of one that finds it filled.

A resumed run fills its caches again, at a step at which the unbroken run only read them.
"""

import dataclasses
import gc
from collections.abc import Iterable, Sequence

from trainer.native.graph import DROPOUT_MASK, Graph, Node, Opaque, leaves_of, views_in
from trainer.native.recording.record import Recording
from trainer.native.recording.recorder import next_layer


def bind_filled_caches(recording: Recording) -> bool:
    """Makes external each tensor that the code has kept, unless it depends on the batch or on random numbers.

    The recording must have been taken back. Returns whether its dropouts have kept their numbers, and so their masks.
    """
    gc.collect(0)
    graph = recording.graph
    variable = _variable_buffers(graph)
    kept = recording.recorder.memory.surviving_storages()
    caches = {buffer: storage for buffer, storage in kept.items() if buffer not in variable}
    places = _remaining_nodes(graph, set(caches)) if caches else None
    if places is None:
        return True
    nodes = [graph.nodes[place] for place in places]
    renumbered = _renumbered(nodes)
    recording.graph = dataclasses.replace(graph, nodes=tuple(renumbered), externals=(*graph.externals, *caches))
    bindings = recording.bindings
    bindings.storages |= caches
    bindings.places = bindings.places and [bindings.places[place] for place in places]
    return all(new.args == old.args for new, old in zip(renumbered, nodes, strict=True) if new.op == DROPOUT_MASK)


def _reads(node: Node) -> set[int]:
    takes_only_a_shape = node.name.endswith("_like") or node.name.startswith("new_")
    return set() if takes_only_a_shape else {view.buffer for view in views_in((node.args, node.kwargs))}


def _writes(node: Node) -> set[int]:
    return {view.buffer for view in views_in((node.outputs, node.mutated))}


def _variable_buffers(graph: Graph) -> set[int]:
    """Returns the buffers whose values another pass with the same weights might not give again."""
    changed = {view.buffer for node in graph.nodes for view in node.mutated}
    variable = {view.buffer for view in graph.inputs} | changed.intersection(graph.externals)
    for node in graph.nodes:
        has_opaque = any(isinstance(each, Opaque) for each in leaves_of((node.args, node.outputs)))
        if node.draws or node.op == DROPOUT_MASK or has_opaque or _reads(node) & variable:
            variable |= _writes(node)
    return variable


def _remaining_nodes(graph: Graph, caches: set[int]) -> list[int] | None:
    """Returns the places of the nodes that do more than fill the caches, or None if the two cannot be told apart."""
    needed = {view.buffer for view in graph.results} - caches
    needed.update(graph.externals)
    filling = set(caches)
    written_later: set[int] = set()  # those of the caches
    places = []
    for place, node in reversed(list(enumerate(graph.nodes))):
        writes = _writes(node)
        if writes & filling and not writes & needed:
            filling |= _reads(node)
            written_later |= writes & caches
        elif writes & caches or _reads(node) & written_later:
            return None
        else:
            needed |= _reads(node) - caches
            places.append(place)
    return places[::-1]


def _renumbered(nodes: Iterable[Node]) -> Sequence[Node]:
    layer = 0
    result = []
    for node in nodes:
        if node.op == DROPOUT_MASK:
            view, chance, _, width = node.args
            node = node._replace(args=(view, chance, layer, width))
        result.append(node)
        layer = next_layer(layer, node)
    return result
