"""Has torch run one operation of a program, on tensors that view the program's memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.native.graph import READ, Node, Opaque, Scalar, View, leaves_of


def flat_outputs(result: Any) -> list[Any]:
    """Returns each value that an operation has returned, whether alone or in lists."""
    if isinstance(result, list | tuple):
        return [leaf for each in result for leaf in flat_outputs(each)]
    return [result]


def values_of(tensor: Tensor) -> str:
    """Returns a tensor's values as text, which unlike a list is equal to itself if one of them is NaN."""
    return repr(tensor.tolist())


class TorchCall:
    def __init__(
        self, node: Node, tensor_at: Callable[[View], Tensor], scalars: Sequence[float], opaques: dict[int, Any]
    ) -> None:
        def bound(argument: Any) -> Any:
            if type(argument) is tuple:
                return [bound(each) for each in argument]
            if isinstance(argument, Scalar):
                return scalars[argument.index]
            return tensor_at(argument) if type(argument) is View else argument

        self._function = values_of if node.op == READ else node.op
        self._args = bound(node.args)
        self._kwargs = {name: bound(each) for name, each in node.kwargs.items()}
        self._outputs = bound(node.outputs)
        self._mutated = [(tensor_at(view), view.shape) for view in node.mutated]
        self._grad_enabled = node.grad_enabled
        self._opaques = opaques
        self._takes_opaques = any(isinstance(each, Opaque) for each in leaves_of((node.args, node.kwargs)))

    def __call__(self, checks: bool) -> bool:
        """Returns False if the operation raises, or if its results have other shapes or values than were recorded."""
        args = self._with_opaques(self._args) if self._takes_opaques else self._args
        kwargs = self._with_opaques(self._kwargs) if self._takes_opaques else self._kwargs
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(self._grad_enabled)
        try:
            results = flat_outputs(self._function(*args, **kwargs))
        except Exception:  # The user's code then runs, and gets the error itself.
            return False
        finally:
            torch._C._set_grad_enabled(was_enabled)
        if len(results) != len(self._outputs) or any(tensor.shape != shape for tensor, shape in self._mutated):
            return False
        for result, output in zip(results, self._outputs, strict=True):
            if isinstance(output, Tensor):
                if result.shape != output.shape:
                    return False
                output.copy_(result)
            elif isinstance(output, Opaque):
                self._opaques[output.index] = result.clone()  # It may share the memory of an operand.
            elif output is not None and checks and repr(result) != repr(output):
                return False
        return True

    def _with_opaques(self, argument: Any) -> Any:
        if type(argument) is list:
            return [self._with_opaques(each) for each in argument]
        if type(argument) is dict:
            return {name: self._with_opaques(each) for name, each in argument.items()}
        return self._opaques[argument.index] if isinstance(argument, Opaque) else argument
