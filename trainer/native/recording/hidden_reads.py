"""The function mode that sees what the dispatcher does not: the ways in which Python can get at a tensor's values."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.core.containers import find_nested
from trainer.native.recording.recorder import Recorder

_EXPOSE_MEMORY = {
    "numpy", "__array__", "__dlpack__", "data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage",
    "__repr__", "__reduce_ex__", "__deepcopy__", "apply_", "map_", "map2_",
}  # fmt: skip
_GIVE_A_NUMBER = {"item", "__float__", "__int__", "__index__", "__bool__", "__complex__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new", "sparse_coo_tensor"}
# Torch's own C++ reads the second argument of these, if that is a tensor of whole numbers.
_READ_SIZES = {"lstm", "gru", "rnn_tanh", "rnn_relu", "_pad_packed_sequence", "tensor_split"}
_PROPERTIES = vars(torch._C.TensorBase)
_HISTORY = {_PROPERTIES["grad"].__get__: "grad", _PROPERTIES["_version"].__get__: "version"}
_SET_GRADIENT = _PROPERTIES["grad"].__set__
_ENCODER_FORWARD = nn.TransformerEncoder.forward.__code__


class ChangedByRecording(BaseException):
    """The code would give another result if it were not being recorded. It must not be able to catch this."""


class HiddenReads(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recorder = self._recorder
        name = getattr(function, "__name__", "")
        if name == "__get__":
            if function in _HISTORY:
                recorder.refuse(f"it reads a tensor's {_HISTORY[function]}")
            return function(*args)
        if function == _SET_GRADIENT:
            recorder.refuse("it sets a tensor's grad")
        if name == "dim":
            _check_encoder(sys._getframe(1))
        with recorder.pause_trace():
            self._inspect(name, args, kwargs)
        count = len(recorder.nodes)
        recorder.function_name = name
        try:
            result = function(*args, **kwargs)
        finally:
            recorder.function_name = ""
        if name == "_pad_packed_sequence":
            recorder.filled(result[1])  # These are the lengths.
        if name in _GIVE_A_NUMBER and len(recorder.nodes) == count:
            recorder.read(args[0])
        return result

    def _inspect(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        read: Any = ()
        generator = kwargs.get("generator")
        if generator not in (None, torch.default_generator) and not self._recorder.outlives_run(generator):
            self._recorder.refuse("it draws from a generator that it has made itself")
        if name in _EXPOSE_MEMORY:
            self._recorder.refuse("it prints a tensor" if name == "__repr__" else f"it calls a tensor's {name}()")
        elif name == "backward":
            self._recorder.refuse("it calls backward itself")
        elif name in ("register_hook", "retain_grad"):
            self._recorder.has_tensor_hook = True
        elif name == "tolist":
            read = args[0]
        elif name in _CONSTRUCTORS:
            read = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
        elif name in ("__getitem__", "__setitem__"):
            read = [
                each for each in (args[1] if type(args[1]) is tuple else args[1:2]) if isinstance(each, list | tuple)
            ]
        elif name in _READ_SIZES:
            second = args[1] if len(args) > 1 else kwargs.get("tensor_indices_or_sections")
            read = second if isinstance(second, Tensor) and second.dtype is torch.int64 else ()
        if isinstance(read, Tensor) or read:
            for tensor in find_nested(read, Tensor):
                self._recorder.read(tensor)


def _check_encoder(frame: Any) -> None:
    """Torch's encoder may skip padded tokens and give zeros for them, but never under a function mode."""
    if frame.f_code is not _ENCODER_FORWARD:
        return
    encoder = frame.f_locals["self"]
    is_padded = frame.f_locals["src_key_padding_mask"] is not None
    may_skip = is_padded and getattr(encoder, "use_nested_tensor", False) and not encoder.layers[0].training
    if may_skip and not (
        torch.is_grad_enabled() and any(each.requires_grad for each in encoder.layers[0].parameters())
    ):
        raise ChangedByRecording(
            "torch may run its TransformerEncoder on nested tensors, which changes the padded outputs"
        )
