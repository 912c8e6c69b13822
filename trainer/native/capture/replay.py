"""Runs the user's forward pass in torch, with the dropout masks of a native pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.native import core
from trainer.native.capture.elements import Mask
from trainer.native.capture.recorder import Mode, Refusal, decomposed, is_composite

Noise = tuple[int, int, int]  # the seed, the step, and the number of the batch's first sample in that step


class Replay(Mode):
    """With a `signature`, it must run below autograd, and stops at the first operation that differs from it."""

    def __init__(
        self, state: Mapping[Tensor, Any], masks: Sequence[Mask], noise: Noise, samples: int, signature: Any = None
    ) -> None:
        super().__init__(state)
        self._masks, self._noise, self._samples = iter(masks), noise, samples
        self._expected = None if signature is None else iter(signature)
        self._has_differed = False

    def has_differed(self) -> bool:
        return self._has_differed or next(self._expected or iter(()), None) is not None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, number = kwargs or {}, None
        if self._expected and (signature := self.signature_of(func, args, kwargs)):
            expected, number = next(self._expected, (None, None))
            self._require(signature == expected)
        result = self._run(func, args, kwargs)
        self._require(number is None or (result.numel() == 1 and repr(result.item()) == number))
        return result

    def _require(self, is_same: bool) -> None:
        if not is_same:
            self._has_differed = True
            raise Refusal

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func._opname
        if name == "bernoulli_":  # every kind of dropout on the CPU comes to this
            mask = next(self._masks)
            core.dropout_mask(
                self._noise, mask.layer, mask.p, factors := np.empty((self._samples, mask.rows), np.float32)
            )
            return args[0].copy_(mask.arrangement.of(torch.from_numpy(factors) != 0).reshape(args[0].shape))
        if ("dropout" in name or "attention" in name) and is_composite(func):
            with self.nested():
                return decomposed(self, func, args, kwargs)
        return func(*args, **kwargs)
