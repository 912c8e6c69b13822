"""Gives one file's tensors the names that they have in another."""

import math

from trainer.storage.streaming import Stored, StoredModel, memory_of

# Constants that older versions of transformers saved, and that it ignores on loading.
_CONSTANTS = (".attn.bias", ".attn.masked_bias", ".attention.masked_bias", ".position_ids", ".rotary_emb.inv_freq")
_SLICE = 1 << 20


def _are_tied(one: Stored, two: Stored) -> bool:
    size = math.prod(one.shape)
    parts = ((start, min(_SLICE, size - start)) for start in range(0, size, _SLICE))
    is_alike = (one.shape, one.dtype) == (two.shape, two.dtype) and len(one.shape) > 1
    return is_alike and all(memory_of(one.read(*part)) == memory_of(two.read(*part)) for part in parts)


def _twin(name: str, tensors: dict[str, Stored], among: dict[str, Stored]) -> str | None:
    return next((other for other in among if other in tensors and _are_tied(tensors[name], tensors[other])), None)


def _prefixed(own: dict[str, Stored], wanted: dict[str, Stored]) -> dict[str, Stored]:
    """A model's body may have been saved without the name that it has beside a head, such as `transformer.`."""
    if own.keys() & wanted.keys():
        return own
    tops = {name.partition(".")[0] + "." for name in (*own, *wanted)}
    forms = [{top + name: stored for name, stored in own.items()} for top in sorted(tops)]
    forms += [{name.removeprefix(top): stored for name, stored in own.items()} for top in sorted(tops)]
    best = max(forms, key=lambda form: len(form.keys() & wanted.keys()))
    return best if 2 * len(best.keys() & wanted.keys()) > len(wanted) > 2 else own


def pair_with(first: StoredModel, other: StoredModel) -> None:
    """Hugging Face saves one name of a tied weight, and a run saves them all."""
    if bool(first.header) == bool(other.header) and first.tensors.keys() == other.tensors.keys():
        return
    own, wanted = _prefixed(other.tensors, first.tensors), first.tensors
    paired = {
        name: s
        for name, s in own.items()
        if name in wanted or not (name.endswith(_CONSTANTS) or _twin(name, own, wanted))
    }
    for name in wanted.keys() - own.keys():
        if name.endswith(_CONSTANTS):
            paired[name] = wanted[name]
        elif twin := _twin(name, wanted, own):
            paired[name] = own[twin]
    other.tensors = paired
