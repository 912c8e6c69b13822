"""Random changes to training batches. Validation and predictions never see them."""

from collections.abc import Callable
from contextlib import closing
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor
from torch.nn import functional

from trainer import Hook, Registry, UsageError, checked, upload


class _Augmentation(Hook):
    every, phase = "1 step", "batch"
    reads = writes = ("batch.inputs",)
    keeps_shape = True
    _axes = 0  # that a batch must have

    def setup(self, registry: Registry) -> None:
        if (shape := registry["data.train.shape"]) is not None:
            self._checked(torch.empty(0, *shape))

    def _checked(self, inputs: Any) -> Tensor:
        if not isinstance(inputs, Tensor):
            raise UsageError(f"it takes inputs that are one tensor, not a {type(inputs).__name__}")
        if inputs.ndim < self._axes:
            raise UsageError(f"it takes pictures, not samples of shape {tuple(inputs.shape[1:])}; reshape them first")
        return inputs

    def invoke(self, registry: Registry) -> None:
        inputs = registry["batch.inputs"]
        if type(inputs) in (tuple, list) and len(inputs) == 2 and inputs[1] is registry["batch.targets"]:
            inputs = type(inputs)((self._changed(self._checked(inputs[0])), inputs[1]))  # a `BatchLoss`'s whole batch
        else:
            inputs = self._changed(self._checked(inputs))
        registry["batch.inputs"] = inputs

    def _changed(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError


class Flip(_Augmentation):
    """Mirrors each picture with the chance `p`, from left to right or else `vertical`ly."""

    state_id = "Flip"
    _axes = 3

    @checked
    def __init__(self, p: Annotated[float, Field(ge=0, le=1)] = 0.5, vertical: bool = False) -> None:
        self.p, self.vertical = p, vertical

    def _changed(self, inputs: Tensor) -> Tensor:
        chosen = upload(torch.rand(len(inputs), generator=self.generator) < self.p, inputs.device)
        return torch.where(chosen.view(-1, *[1] * (inputs.ndim - 1)), inputs.flip(-1 - self.vertical), inputs)


class Crop(_Augmentation):
    """Pads each picture with `padding` zeros on all sides, and cuts one of its own size from a random place."""

    state_id = "Crop"
    _axes = 3

    @checked
    def __init__(self, padding: Annotated[NonNegativeInt, Field(le=1000)] = 4) -> None:
        self.padding = padding

    def _changed(self, inputs: Tensor) -> Tensor:
        rows, (height, width) = len(inputs), inputs.shape[-2:]
        top, left = upload(torch.randint(2 * self.padding + 1, (2, rows), generator=self.generator), inputs.device)
        windows = functional.pad(inputs, [self.padding] * 4).unfold(-2, height, 1).unfold(-2, width, 1)
        return windows[torch.arange(rows, device=inputs.device), ..., top, left, :, :].contiguous()


class Mixup(_Augmentation):
    """Blends each sample and its target with another's, by a share drawn from Beta(`alpha`, `alpha`) for each batch.

    From Zhang et al., 2018.
    """

    state_id = "Mixup"
    reads = writes = ("batch.inputs", "batch.targets")  # type: ignore[assignment]

    @checked
    def __init__(self, alpha: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.2) -> None:
        self.alpha, self._classes = alpha, 0

    def setup(self, registry: Registry) -> None:
        if registry["loss.link"] == "exp":
            raise UsageError("NLLLoss cannot take blended targets; use cross_entropy")
        if registry["loss.link"] == "softmax":
            data = registry["data.train.self"]
            with closing(registry["run.evaluate"](registry["network.self"], data, None, 2)) as batches:
                self._classes = next(batches).outputs.shape[registry["loss.class_axis"]]

    def invoke(self, registry: Registry) -> None:
        inputs, targets = self._checked(registry["batch.inputs"]), registry["batch.targets"]
        if not (inputs.is_floating_point() and isinstance(targets, Tensor)):
            raise UsageError("it blends one tensor of floats and one of targets")
        if self._classes and (not targets.is_floating_point() or targets[0].numel() == 1):
            if targets.is_cpu and bool(((targets < 0) | (targets >= self._classes)).any()):
                raise UsageError("it cannot blend a label that the loss ignores; leave those rows out")
            labels = targets.flatten() if targets[0].numel() == 1 else targets
            targets = functional.one_hot(labels.long(), self._classes).movedim(-1, registry["loss.class_axis"])
        share = np.random.default_rng(int(torch.randint(2**62, (), generator=self.generator))).beta(
            self.alpha, self.alpha
        )
        others = upload(torch.randperm(len(inputs), generator=self.generator), inputs.device)
        for key, values in (("inputs", inputs), ("targets", targets.to(inputs.dtype))):
            registry[f"batch.{key}"] = torch.lerp(values[others], values, share)


class Transform(Hook):
    """A user's function of a batch's inputs, such as a torchvision transform."""

    state_id = "Transform"
    reads = writes = ("batch.inputs",)

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def invoke(self, registry: Registry) -> None:
        if (changed := self._function(registry["batch.inputs"])) is None:
            raise UsageError("the function returned nothing; return the new inputs")
        registry["batch.inputs"] = changed
