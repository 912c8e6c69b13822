"""Finds the line of the user's code, and the layer, that an operation comes from."""

import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

_LIBRARIES = ("torch.", "trainer.", "contextlib")
_OUTERMOST = ("record", "torch_operations")  # These functions of ours run a step, and their callers are not part of it.
_MODULE_CALL = nn.Module._call_impl.__code__


class Place(NamedTuple):
    line: str  # such as "model.py, line 12", or "" if only torch's and our code is under way
    layer: nn.Module | None


def current_place() -> Place:
    line = ""
    layer = None
    frame: FrameType | None = sys._getframe(1)
    while frame and not (line and layer is not None):
        module = frame.f_globals.get("__name__") or ""
        if frame.f_code.co_name in _OUTERMOST and module.startswith("trainer."):
            break
        if frame.f_code is _MODULE_CALL and layer is None:
            layer = frame.f_locals["self"]
        if not line and module != "torch" and not module.startswith(_LIBRARIES):
            line = f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
        frame = frame.f_back
    return Place(line, layer)


class PlaceFinder:
    """An operation of the backward pass has the place of the one that it differentiates."""

    def __init__(self) -> None:
        self._forward: dict[int, Place] = {}  # by the number of autograd's node

    def find(self) -> Place:
        """Returns the place of the operation that is being dispatched. It must be asked for every one."""
        node = torch._C._current_autograd_node()
        place = (node and self._forward.get(node._sequence_nr())) or current_place()
        self._forward.setdefault(torch._C._autograd._get_sequence_nr() - 1, place)
        return place


def with_line(text: str, place: Place) -> str:
    return f"{text} ({place.line})" if place.line else text
