"""Two checks that catch what nothing else has: a recording against an earlier one, and a replay against torch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

from trainer.core.errors import RunError
from trainer.native.graph import Node, Opaque, Scalar, leaves_of, views_in
from trainer.native.program import Noise
from trainer.native.recording.places import Place, with_line
from trainer.native.recording.record import Recording
from trainer.native.recording.recorder import Recorder
from trainer.native.recording.scripts import can_be_script
from trainer.native.replaying.replay import Replay
from trainer.native.structure import describe

_SAMPLED = 256  # elements of each result
_LARGEST_ERROR = 0.25  # A ReLU that falls the other way can move a gradient by a hundredth.


def passes_review(replay: Replay, noise: Noise | None, record: Callable[[Recorder], Recording]) -> bool:
    """Has `record` run the code again, which had no side effects, and returns whether it does what the recording does.

    It raises if the code has done something else in mid-run, although nothing that is watched has changed.
    """
    recorder = Recorder(noise, finds_places=True, script=replay.graph if can_be_script(replay.graph) else None)
    try:
        place, what = _first_difference(replay, record(recorder))
    except Exception as error:  # A change may make the code compute with the script's empty tensors.
        place, what = max(0, len(recorder.nodes) - 1), f"it raises {type(error).__name__}: {error}"
        what = what if can_be_script(replay.graph) else ""
    finally:
        recorder.roll_back()
    if place < 0 and not what:
        replay.pass_review()
    elif what and not replay.needs_review:  # Otherwise no step has been made since the change.
        raise _missed_change(replay, recorder, place, what)
    return not replay.is_due


def _first_difference(old: Replay, new: Recording) -> tuple[int, str]:
    """Returns the node at which two recordings part, or -1, and how they differ unless a check would have shown it."""
    for place, (before, now) in enumerate(zip(old.graph.nodes, new.recorder.nodes, strict=False)):
        if before[:3] != now[:3] and repr(before[:3]) != repr(now[:3]):  # NaN is not equal to itself.
            return place, f"it calls {now.name} where it called {before.name}, or with other arguments"
        if what := _other_values(old, new, now):
            return place, f"{now.name} gets {what}"
        if before.outputs != now.outputs and repr(before.outputs) != repr(now.outputs):
            return place, ""
    is_same = (
        not new.obstacle and len(new.graph.nodes) == len(old.graph.nodes) and new.graph.results == old.graph.results
    )
    if is_same and describe(new.template, []) == describe(old.template, []):
        return -1, ""
    return len(old.graph.nodes), new.obstacle or "it ends in other operations or results"


def _other_values(old: Replay, new: Recording, node: Node) -> str:
    for leaf in leaves_of((node.args, node.kwargs)):
        if isinstance(leaf, Scalar):
            before, now = old.bindings.scalars[leaf.index], new.bindings.scalars[leaf.index]
            if repr(before) != repr(now):
                return f"{now!r} where it got {before!r}"
        if isinstance(leaf, Opaque) and leaf.index in old.bindings.opaques:
            first, second = (each.opaques.get(leaf.index) for each in (old.bindings, new.bindings))
            if getattr(first, "_cdata", None) != getattr(second, "_cdata", None):
                return "another generator or sparse tensor"
    for view in views_in((node.args, node.kwargs)):
        if not _are_equal(old.bindings.storages.get(view.buffer), new.bindings.storages.get(view.buffer)):
            return "another tensor"
    return ""


def _are_equal(first: UntypedStorage | None, second: UntypedStorage | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.data_ptr() == second.data_ptr():
        return True
    return torch.equal(*(torch.empty(0, dtype=torch.uint8).set_(each) for each in (first, second)))


def _missed_change(old: Replay, recorder: Recorder, node: int, what: str) -> RunError:
    places = recorder.memory.bindings.places
    place = places[node] if node < len(places) else Place("", None)
    return RunError(
        f"the loss or the network has changed in a way that was not noticed: {with_line(what, place)}. "
        f"Up to {old.count:,} steps since it was recorded may have been made with the old code or values. "
        'Train again with engine = "torch", or keep that state in an ordinary attribute'
    )


def sample_of(results: Sequence[Tensor]) -> list[Tensor]:
    """Returns a few elements of each result that has floats."""
    samples = []
    for result in results:
        if result.is_floating_point():
            places = torch.linspace(0, result.numel() - 1, min(_SAMPLED, result.numel()), dtype=torch.float64)
            samples.append(result.detach().take(places.long()).double())
    return samples


def agrees(ours: list[Tensor], torchs: list[Tensor]) -> bool:
    """Returns whether two samples differ by no more than rounding could explain.

    All the results count together, since one that is zero but for rounding may differ wholly.
    """
    if not ours:
        return True
    expected = torch.cat(torchs)
    is_finite = expected.isfinite()
    error = (torch.cat(ours) - expected)[is_finite].norm()
    return bool(error <= _LARGEST_ERROR * expected[is_finite].norm() + 1e-4)
