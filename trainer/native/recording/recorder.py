"""The dispatch mode that turns each of torch's operations into a node."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.core.randomness import in_background_thread
from trainer.native.graph import DROPOUT_MASK, READ, Graph, Node, Scalar, View, views_in
from trainer.native.planning.plan import Plan
from trainer.native.program import Arena, Bindings, Noise, Program
from trainer.native.recording.memory import MemoryMap, is_strided
from trainer.native.recording.places import Place, PlaceFinder, current_place, with_line
from trainer.native.recording.scripts import imitate, scripted_node
from trainer.native.tensors import UnsupportedError
from trainer.native.torch_calls import flat_outputs, values_of

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MOST_NODES = 50_000
_MOST_VALUES_READ = 2**16
_LITERALS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_TAKE_SCALARS = {name + end for name in ("add", "sub", "rsub", "mul", "div") for end in ("", "_")}
_ONLY_METADATA = {
    "is_same_size",
    "is_pinned",
    "_has_compatible_shallow_copy_type",
    "sym_size",
    "sym_numel",
    "is_set_to",
}
_ACTIVATIONS = ("relu", "leaky_relu", "sigmoid", "tanh", "gelu", "silu", "elu", "mish", "softplus", "hardtanh")
_HAVE_DROPOUT = ("dropout", "attention", "lstm", "gru", "rnn_")  # in the names of torch's functions

_active = threading.local()


def is_recording() -> bool:
    return getattr(_active, "recorder", None) is not None


@contextmanager
def unrecorded() -> Iterator[None]:
    """Leaves a check of ours out of any recording. It must change no tensor, and give the same answer every time."""
    recorder: Recorder | None = getattr(_active, "recorder", None)
    if recorder is None:
        yield
        return
    with recorder.pause_trace(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def next_layer(number: int, node: Node) -> int:
    """Numbers each dropout by the products before it, and by the activations and dropouts since the last of those.

    A resumed run draws the masks that it would have drawn only as long as this stays the same.
    """
    name = node.name.removesuffix("_")
    if name in ("addmm", "mm", "convolution"):
        return ((number >> 20) + 1) << 20
    return number + (name == DROPOUT_MASK or name in _ACTIVATIONS)


@functools.cache
def _mutated_arguments(op: Any) -> list[tuple[int, str]]:
    return [
        (place, each.name)
        for place, each in enumerate(op._schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]


@functools.cache
def _is_composite(op: Any) -> bool:
    """Such an operation arrives whole only in inference mode, and its schema may not say all that it changes."""
    if op.namespace != "aten" or op.is_view or op.overloadpacket.__name__ in _ONLY_METADATA:
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    others = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return torch._C._dispatch_has_kernel(op.name()) and has_kernel(_COMPOSITE) and not any(map(has_kernel, others))


class Recorder(TorchDispatchMode):
    """It lets every operation run. After an `obstacle`, which is why no replay could be right, it records no more.

    Dropout's masks come from `noise`, as they will in a replay. Without one, they are torch's.
    While the code follows a `script`, nothing is computed: results are empty, and Python reads the script's values.
    """

    def __init__(self, noise: Noise | None, finds_places: bool = False, script: Graph | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = MemoryMap()
        self.nodes: list[Node] = []
        self.obstacle = ""
        self.function_name = ""  # of the function of torch's that the user's code is in
        self.has_met_dropout = False
        self.has_tensor_hook = False
        self.pause_trace: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.handles_generator: Callable[[], bool] = bool  # whether the code has saved, restored or seeded one
        self.outlives_run: Callable[[object], bool] = lambda _: True
        self._noise = noise
        self._script = script
        self._finder = PlaceFinder() if finds_places else None
        self._place = Place("", None)  # of the last operation, if places are wanted
        self._layer = 0  # the number that the next dropout would have
        self._unwritten: set[int] = set()  # buffers that were made empty, and that nothing has written since
        # Each generator's state at first sight, and after the last recorded draw.
        self._generators: dict[int, tuple[torch.Generator, Tensor, Tensor]] = {}
        if not in_background_thread():  # There, training draws from it meanwhile.
            self._watch(torch.default_generator)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, and wraps each call.

    @contextmanager
    def active(self) -> Iterator[None]:
        _active.recorder = self
        try:
            with self:
                yield
        finally:
            _active.recorder = None
        self._guarded(self._check_generators)

    def refuse(self, why: str) -> None:
        self.obstacle = self.obstacle or (with_line(why, current_place()) if is_recording() else why)

    def _guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """An exception must not reach the user's code, which may catch it."""
        try:
            return None if self.obstacle else action(*arguments)
        except UnsupportedError as why:
            self.refuse(str(why))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self.pause_trace(), torch._C.DisableTorchFunction():
            if _is_composite(op):
                with self:
                    return op._op_dk(_COMPOSITE, *args, **kwargs)
            for kind in types:
                if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
                    self.refuse(f"it computes with a {kind.__name__}")
            if self._finder:
                self._place = self._finder.find()
            if self._is_dropout(op, args, kwargs):
                self.has_met_dropout = True
                if self.handles_generator():  # Only torch's own masks can be drawn again, as a checkpoint does.
                    self.refuse("it saves or sets the state of torch's generator")
                if self._noise is not None and self._guarded(self._draw_mask, *args):
                    return args[0]
            node = self._guarded(self._before, op, args, kwargs)
            try:
                scripted = node and self._script and scripted_node(self._script, len(self.nodes), node)
                result = imitate(self._script, scripted, args) if self._script and scripted else op(*args, **kwargs)
            except Exception:
                self.refuse("it catches an error of torch's")  # If nothing catches it, there is no recording.
                raise
            if node:
                self._guarded(self._after, node, args, kwargs, result)
            return result

    # Nodes.

    def _add(self, node: Node) -> None:
        if len(self.nodes) >= _MOST_NODES:
            raise UnsupportedError(f"it has over {_MOST_NODES:,} operations")
        self.nodes.append(node)
        self._layer = next_layer(self._layer, node)
        self._unwritten.difference_update(view.buffer for view in node.mutated)
        if "empty" in node.name:
            self._unwritten.update(view.buffer for view in views_in(node.outputs) if view.numel)
        if self._finder:
            self.memory.bindings.places.append(self._place)

    def _convert(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            if not argument.is_cpu:
                raise UnsupportedError(f"it has a tensor on the device {argument.device}")
            if argument.is_nested:
                raise UnsupportedError("it has a nested tensor")
            return self.memory.view(argument) if is_strided(argument) else self.memory.opaque(argument)
        if isinstance(argument, list | tuple):
            return tuple([self._convert(each) for each in argument])
        if isinstance(argument, torch.Generator):
            self._watch(argument)
            return self.memory.opaque(argument)
        if not isinstance(argument, _LITERALS):
            raise UnsupportedError(f"it gives torch a {type(argument).__name__}")
        return argument

    def _before(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Node | None:
        """Returns the operation's node without its outputs, or None if it computes nothing."""
        if op.namespace == "profiler" or op.overloadpacket.__name__ in _ONLY_METADATA:
            return None
        if "c10d" in op.namespace:
            raise UnsupportedError("it talks to other workers")
        if op is aten.lift_fresh.default:
            self._add_constant(args[0])
            return None
        if torch.Tag.inplace_view in op.tags and is_strided(args[0]):
            self._convert(args[0])
            return None
        named = {name: self._convert(each) for name, each in kwargs.items()}
        node = Node(op, self._convert(args), named, (), (), torch.is_grad_enabled())
        for tensor in self._mutated(op, args, kwargs):
            if not is_strided(tensor):
                raise UnsupportedError("it changes a sparse tensor in place")
            self.memory.save_before_change(tensor, raises_version=bool(_mutated_arguments(op)))
        if self._unwritten and not op.is_view and not node.name.endswith("_like") and not node.name.startswith("new_"):
            self._find_hidden_writes(op, args, kwargs)
        if node.draws:
            if in_background_thread():
                raise UnsupportedError("it may draw random numbers beside training")
            self._check_generators()
        return node

    def _find_hidden_writes(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Some of torch's C++ fills an empty tensor through its address, which shows only when that is read."""
        mutated = {id(each) for each in self._mutated(op, args, kwargs)}
        for tensor in flat_outputs([args, list(kwargs.values())]):
            is_read = isinstance(tensor, Tensor) and is_strided(tensor) and id(tensor) not in mutated
            if is_read and self.memory.view(tensor).buffer in self._unwritten:
                if self.function_name != "ctc_loss":  # That one only copies the lengths that it was given as lists.
                    raise UnsupportedError(
                        f"{op.overloadpacket.__name__} reads a tensor that was never seen to be filled"
                    )
                self._add_filling(tensor)

    def _add_filling(self, tensor: Tensor) -> None:
        view = self.memory.view(tensor)
        self._add(Node(aten.copy_.default, (view, self._convert(tensor.clone())), {}, (None,), (view,)))

    def filled(self, tensor: Tensor) -> None:
        """Records that torch has filled a tensor unseen, from nothing but values that each replay checks."""
        with unrecorded():
            self._guarded(self._add_filling, tensor)

    @staticmethod
    def _mutated(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        if op is aten.native_batch_norm.default:  # Its schema does not say that it updates the running statistics.
            found = list(args[3:5]) if args[5] else []
        elif op is aten.batch_norm_update_stats.default:
            found = list(args[1:3])
        else:
            found = [args[place] if place < len(args) else kwargs.get(name) for place, name in _mutated_arguments(op)]
        return [each for each in flat_outputs(found) if each is not None]

    def _after(self, node: Node, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        results = flat_outputs(result)
        tensors = [each for each in results if isinstance(each, Tensor)]
        new = {id(each) for each in tensors if not (is_strided(each) and self.memory.is_known(each))}
        mutated = tuple(map(self.memory.view, self._mutated(node.op, args, kwargs)))
        if tensors and not new and not mutated:
            return
        if mutated and kwargs:  # The operation may have resized its `out`.
            node = node._replace(kwargs={name: self._convert(each) for name, each in kwargs.items()})
        outputs = tuple([self._output(each, id(each) in new) for each in results])
        node = node._replace(outputs=outputs, mutated=mutated)
        if node.name in _TAKE_SCALARS and type(node.args[1]) is float and node.op.namespace == "aten":
            node = self._with_scalar(node)
        self._add(node)
        if node.draws:
            self._generators = {
                key: (each, first, each.get_state()) for key, (each, first, _) in self._generators.items()
            }
            self.memory.bindings.generators = [each for each, _, _ in self._generators.values()]
        if node.op is aten._pack_padded_sequence.default:  # Its backward pass reads the batch sizes unseen.
            self._read(results[1])

    def _output(self, result: Any, is_new: bool) -> Any:
        if not isinstance(result, Tensor):
            return self._convert(result)
        if not is_new:
            return None
        if not result.is_cpu or result.is_nested:
            return self._convert(result)
        if not is_strided(result):
            if result.is_conj() or result.is_neg():
                raise UnsupportedError("it takes the conjugate of a complex tensor")
            return self.memory.opaque(result, is_new=True)
        if (
            any(size > 1 and not stride for size, stride in zip(result.shape, result.stride(), strict=True))
            and result.numel()
        ):
            raise UnsupportedError("an operation makes a tensor whose elements overlap")
        return self.memory.view(result) if self.memory.is_known(result) else self.memory.add(result)

    def _with_scalar(self, node: Node) -> Node:
        """Makes a factor or a term an input of the program, so that another value of it needs no new plan."""
        if views_in((node.outputs, node.mutated))[:1] and node.args[0].__class__ is View:
            scalars = self.memory.bindings.scalars
            scalars.append(node.args[1])
            return node._replace(args=(node.args[0], Scalar(len(scalars) - 1), *node.args[2:]))
        return node

    def _add_constant(self, tensor: Tensor) -> None:
        """Records a tensor that was made from Python's data, or from a numpy array whose memory it shares."""
        if not tensor.untyped_storage().resizable():
            self.memory.borrowed.add(self.memory.view(tensor).buffer)
        elif not self.memory.is_known(tensor):
            self._add(Node(aten.clone.default, (self._convert(tensor.clone()),), {}, (self.memory.add(tensor),)))

    def refuse_outer_graphs(self) -> None:
        """A backward pass would go on from such a tensor into a graph that the recording does not have."""
        if any(each.grad_fn for each in self.memory.tensors.values() if each._base is None):
            self.refuse("it uses a tensor that was computed outside it, and has a gradient")

    def read(self, tensor: Tensor) -> None:
        """Records that Python has seen a tensor's values, by a way that the dispatcher does not show."""
        with unrecorded():
            self._guarded(self._read, tensor)

    def _read(self, tensor: Tensor) -> None:
        if tensor.numel() > _MOST_VALUES_READ:
            raise UnsupportedError("it turns a large tensor into a list")
        self._add(Node(READ, (self._convert(tensor),), {}, (values_of(tensor),)))

    # Random numbers.

    def _watch(self, generator: torch.Generator) -> None:
        state = generator.get_state()
        self._generators.setdefault(generator._cdata, (generator, state, state))  # type: ignore[attr-defined]

    def _check_generators(self) -> None:
        if not all(each.get_state().equal(last) for each, _, last in self._generators.values()):
            raise UnsupportedError("it sets the state of one of torch's generators")

    def _is_dropout(self, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if op is not aten.bernoulli_.float or kwargs:
            return False
        is_float = args[0].is_cpu and args[0].dtype in (torch.float32, torch.bfloat16) and 0 < args[0].numel() < 2**31
        return is_float and any(part in self.function_name for part in _HAVE_DROPOUT)

    def _draw_mask(self, mask: Tensor, chance: float = 0.5) -> bool:
        view = self.memory.view(mask)
        assert self._noise
        samples = self._noise.samples if view.numel % self._noise.samples == 0 else 1
        settings = (chance, self._layer, view.numel // samples)
        self._add(Node(DROPOUT_MASK, (view, *settings), {}, (), (view,)))
        if self._script:
            return True
        view = view._replace(buffer=0)
        node = Node(DROPOUT_MASK, (view, *settings), {}, (), (view,))
        storage = mask.untyped_storage()
        plan = Plan(Graph((node,), (storage.nbytes(),), (), (0,), ()), uses_rules=True, can_undo=False)
        program = Program(plan, Bindings({0: storage}), Arena())
        program.prepare()
        return program.run(0, plan.end, self._noise)

    def roll_back(self) -> None:
        """Takes back what the recorded operations have done to lasting tensors and to the generators."""
        self.memory.roll_back()
        for generator, first, _ in self._generators.values():
            generator.set_state(first)
