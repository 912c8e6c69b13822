"""Renames one saved model's tensors to match another's, so that the two can be merged."""

import math

from trainer.storage.streaming import StoredModel, StoredTensor, memory_of

# Older versions of transformers saved these constants, and it ignores them on loading.
_CONSTANTS = (".attn.bias", ".attn.masked_bias", ".attention.masked_bias", ".position_ids", ".rotary_emb.inv_freq")
_CHUNK_SIZE = 1 << 20  # elements that are compared at a time


def _are_tied(a: StoredTensor, b: StoredTensor) -> bool:
    """Returns whether two stored weights of two or more axes hold the same bytes."""
    if (a.shape, a.dtype) != (b.shape, b.dtype) or len(a.shape) < 2:
        return False
    size = math.prod(a.shape)
    chunks = ((start, min(_CHUNK_SIZE, size - start)) for start in range(0, size, _CHUNK_SIZE))
    return all(memory_of(a.read(*chunk)) == memory_of(b.read(*chunk)) for chunk in chunks)


def _tied_name(name: str, tensors: dict[str, StoredTensor], candidates: dict[str, StoredTensor]) -> str | None:
    """Returns the first name in `candidates` under which `tensors` holds the same weight as under `name`."""
    for other in candidates:
        if other in tensors and _are_tied(tensors[name], tensors[other]):
            return other
    return None


def _match_prefix(tensors: dict[str, StoredTensor], reference: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Returns `tensors` with a prefix added to or removed from each name, if most then match those of `reference`.

    A model's body has a prefix such as `transformer.` when it is saved with a head, and none when it is saved alone.
    """
    if tensors.keys() & reference.keys():
        return tensors

    def matches(renamed: dict[str, StoredTensor]) -> int:
        return len(renamed.keys() & reference.keys())

    prefixes = sorted({name.partition(".")[0] + "." for name in (*tensors, *reference)})
    added = [{prefix + name: stored for name, stored in tensors.items()} for prefix in prefixes]
    removed = [{name.removeprefix(prefix): stored for name, stored in tensors.items()} for prefix in prefixes]
    best = max(added + removed, key=matches)
    return best if len(reference) > 2 and 2 * matches(best) > len(reference) else tensors


def match_tensor_names(first: StoredModel, other: StoredModel) -> None:
    """Changes `other.tensors` to use the names of `first`, where they differ by a prefix, constants or tied weights.

    Hugging Face saves a tied weight under one of its names, and a run saves it under all of them.
    """
    if bool(first.header) == bool(other.header) and first.tensors.keys() == other.tensors.keys():
        return
    reference = first.tensors
    tensors = _match_prefix(other.tensors, reference)
    matched = {}
    for name, stored in tensors.items():
        is_redundant = name not in reference and (name.endswith(_CONSTANTS) or _tied_name(name, tensors, reference))
        if not is_redundant:
            matched[name] = stored
    for name in reference.keys() - tensors.keys():
        if name.endswith(_CONSTANTS):
            matched[name] = reference[name]
        elif tied := _tied_name(name, reference, tensors):
            matched[name] = tensors[tied]
    other.tensors = matched
