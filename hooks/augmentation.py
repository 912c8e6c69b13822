"""Random changes to training batches. Validation and predictions never see them."""

from collections.abc import Callable
from contextlib import closing
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_any, tree_map_only

from trainer import Hook, Registry, UsageError, checked, keys, upload

_Move = Callable[[Tensor, int], Tensor]  # It gets pictures, and the value for pixels that come from outside them.


class _Augmentation(Hook):
    """A hook that changes each training batch, whose inputs must be one tensor."""

    every = "1 step"
    phase = "batch"
    reads = writes = ("batch.inputs",)
    keeps_shape = True
    _min_ndim = 0  # of a batch

    def setup(self, registry: Registry) -> None:
        if (shape := registry["data.train.shape"]) is not None:
            self._require_tensor(torch.empty(0, *shape))

    def _require_tensor(self, inputs: Any) -> Tensor:
        """Returns `inputs`, or raises unless they are one tensor with enough axes."""
        if not isinstance(inputs, Tensor):
            raise UsageError(f"it takes inputs that are one tensor, not a {type(inputs).__name__}")
        if inputs.ndim < self._min_ndim:
            raise UsageError(f"it takes pictures, not samples of shape {tuple(inputs.shape[1:])}; reshape them first")
        return inputs


class _PixelMove(_Augmentation):
    """Moves the pixels of each picture, and those of its targets if they are pictures too, such as masks."""

    _min_ndim = 3
    _takes_any_scale = False  # whether a target may be larger or smaller than its picture

    def invoke(self, registry: Registry) -> None:
        inputs = registry["batch.inputs"]
        targets = registry["batch.targets"]
        # A `BatchLoss` gets the whole batch as its inputs, with the targets inside.
        is_whole_batch = type(inputs) in (tuple, list) and len(inputs) == 2 and inputs[1] is targets
        pictures = self._require_tensor(inputs[0] if is_whole_batch else inputs)
        move = self._draw_move(len(pictures), pictures.device)

        def has_places(target: Any) -> bool:
            if not isinstance(target, Tensor):
                return False
            return sum(size > 1 for size in target.shape[1:]) > 1 or target.numel() == pictures.numel() > len(pictures)

        def move_target(target: Tensor) -> Tensor:
            self._check_target(target, pictures)
            ignored = getattr(registry["loss.self"], "ignore_index", -100)
            return move(target, 0 if target.is_floating_point() or ignored == -100 else ignored)

        if tree_any(has_places, targets):
            registry["batch.targets"] = targets = tree_map_only(has_places, move_target, targets)
        moved = move(pictures, 0)
        registry["batch.inputs"] = type(inputs)((moved, targets)) if is_whole_batch else moved

    def _check_target(self, target: Tensor, pictures: Tensor) -> None:
        height, width = pictures.shape[-2:]
        is_to_scale = self._takes_any_scale and target.shape[-2] * width == target.shape[-1] * height
        if target.ndim < 3 or not (is_to_scale or target.shape[-2:] == (height, width)):
            raise UsageError(
                f"it cannot move targets of shape {tuple(target.shape[1:])} with pictures of {height} by {width}; "
                "give them the pictures' height and width as their last axes, or augment with a function of your own"
            )

    def _draw_move(self, rows: int, device: torch.device) -> _Move:
        raise NotImplementedError


class Flip(_PixelMove):
    """Mirrors each picture with the chance `p`, from left to right or else `vertical`ly."""

    state_id = "Flip"
    _takes_any_scale = True

    @checked
    def __init__(self, p: Annotated[float, Field(ge=0, le=1)] = 0.5, vertical: bool = False) -> None:
        self.p = p
        self.vertical = vertical

    def _draw_move(self, rows: int, device: torch.device) -> _Move:
        chosen = upload(torch.rand(rows, generator=self.generator) < self.p, device)

        def flip(pictures: Tensor, fill: int) -> Tensor:
            flipped = pictures.flip(-2 if self.vertical else -1)
            return torch.where(chosen.view(-1, *[1] * (pictures.ndim - 1)), flipped, pictures)

        return flip


class Crop(_PixelMove):
    """Pads each picture with `padding` zeros on all sides, and cuts one of its own size from a random place."""

    state_id = "Crop"

    @checked
    def __init__(self, padding: Annotated[NonNegativeInt, Field(le=1000)] = 4) -> None:
        self.padding = padding

    def _draw_move(self, rows: int, device: torch.device) -> _Move:
        top, left = upload(torch.randint(2 * self.padding + 1, (2, rows), generator=self.generator), device)

        def crop(pictures: Tensor, fill: int) -> Tensor:
            height, width = pictures.shape[-2:]
            padded = functional.pad(pictures, [self.padding] * 4, value=fill)
            windows = padded.unfold(-2, height, 1).unfold(-2, width, 1)
            return windows[torch.arange(rows, device=device), ..., top, left, :, :].contiguous()

        return crop


class Mixup(_Augmentation):
    """Blends each sample and its target with another's, by a weight drawn from Beta(`alpha`, `alpha`) for each batch.

    The method is from Zhang et al., 2018.
    """

    state_id = "Mixup"
    reads = writes = ("batch.inputs", "batch.targets")  # type: ignore[assignment]

    @checked
    def __init__(self, alpha: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.2) -> None:
        self.alpha = alpha
        self._classes = 0  # stays 0 unless the loss takes class labels

    def setup(self, registry: Registry) -> None:
        if registry["loss.link"] == "exp":
            raise UsageError("NLLLoss cannot take blended targets; use cross_entropy")
        if registry["loss.link"] == "softmax":
            data = registry[keys.data("train")]
            with closing(registry[keys.EVALUATE](registry[keys.NETWORK], data, None, 2)) as batches:
                self._classes = next(batches).outputs.shape[registry["loss.class_axis"]]

    def invoke(self, registry: Registry) -> None:
        inputs = self._require_tensor(registry["batch.inputs"])
        targets = registry["batch.targets"]
        if not (inputs.is_floating_point() and isinstance(targets, Tensor)):
            raise UsageError("it blends one tensor of floats and one of targets, without sample weights; leave it out")
        if self._classes and (not targets.is_floating_point() or targets[0].numel() == 1):
            targets = self._one_hot(targets, registry["loss.class_axis"])
        targets = targets.to(inputs.dtype)
        # torch's Beta distribution takes no generator, so numpy's is seeded from ours.
        seed = int(torch.randint(2**62, (), generator=self.generator))
        weight = np.random.default_rng(seed).beta(self.alpha, self.alpha)
        partners = upload(torch.randperm(len(inputs), generator=self.generator), inputs.device)
        registry["batch.inputs"] = torch.lerp(inputs[partners], inputs, weight)
        registry["batch.targets"] = torch.lerp(targets[partners], targets, weight)

    def _one_hot(self, targets: Tensor, class_axis: int) -> Tensor:
        if targets.is_cpu and bool(((targets < 0) | (targets >= self._classes)).any()):
            raise UsageError("it cannot blend a label that the loss ignores; leave those rows out")
        labels = targets.flatten() if targets[0].numel() == 1 else targets
        return functional.one_hot(labels.long(), self._classes).movedim(-1, class_axis)


class Transform(Hook):
    """Applies a user's function, such as a torchvision transform, to the inputs of each batch."""

    state_id = "Transform"
    reads = writes = ("batch.inputs",)

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def invoke(self, registry: Registry) -> None:
        if (changed := self._function(registry["batch.inputs"])) is None:
            raise UsageError("the function returned nothing; return the new inputs")
        registry["batch.inputs"] = changed
