"""Watches one run of a user's code, to learn whether replaying its tensor operations can stand for running it again."""

import gc
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from trainer.native.tracing.guards import Guards
from trainer.native.tracing.lines import Line, can_read_locals, lines_of
from trainer.native.tracing.reads import Reads, is_library
from trainer.native.tracing.snapshot import MAX_ITEMS, MAX_OBJECTS, TooMuchStateError
from trainer.native.tracing.spies import Spies

_ignored = {
    __name__,
    Spies.__module__,
    "torch.overrides",
    "torch.utils._python_dispatch",
    "torch._compile",
    "torch._dynamo.eval_frame",
    "torch._dynamo.decorators",
    "torch._ops",
    "torch._library.simple_registry",
}
# From Python 3.12 on, switching a trace function off and on makes the interpreter rewrite all running code.
_IS_SWITCHING_CHEAP = sys.version_info < (3, 12)


def ignore_module(name: str) -> None:
    """Leaves out the reads and calls of a module's own frames. The functions that they call are still traced."""
    _ignored.add(name)


class PythonTrace:
    """Traces the functions that are called inside its `with` block, on this thread. It is used once.

    Afterwards `impurity` says why the run cannot be replayed, if so, and `guards` holds the state that it read. What
    the block calls must be reachable from `roots`. `arguments` are watched for changes, but are not guarded.
    """

    def __init__(self, roots: Mapping[str, Any], arguments: Any = None) -> None:
        self.impurity: str | None = None
        self.changed_arguments = False
        self.argument_attributes: list[tuple[Any, str, Any]] = []  # those that it has read of the arguments' objects
        self.guards = Guards()
        self._reads = Reads(roots, arguments)
        self._pause = _Pause(self)
        self._pauses = 0
        self._is_active = False
        self._has_given_up = False
        self._tracers: dict[int, Callable[..., Any]] = {}  # There is one for the id of each code object that ran.
        self._wrappers: dict[int, types.CodeType] = {}
        self._inner_code: set[int] = set()  # These are the ids of the code of functions that the run may have made.

    def handles_torch_generator(self) -> bool:
        """Returns whether the run so far has saved, restored or seeded one of torch's generators."""
        return self._reads.handles_torch_generator

    def has_reached(self, value: object) -> bool:
        """Returns whether the run has found an object in the state that outlives it, and has not made it itself."""
        return self._has_given_up or id(value) in self._reads.state.nodes

    def paused(self) -> "_Pause":
        """A context in which nothing is traced."""
        return self._pause

    def __enter__(self) -> Self:
        self._outer = (sys.gettrace(), sys.getprofile())
        if isinstance(outer := getattr(self._outer[0], "__self__", None), PythonTrace) and not outer._pauses:
            outer._reads.refuse("it records a step of its own")
        self._attempt(None, self._reads.start)
        self._reads.spies = Spies(self._on_computed_attribute)
        # A collection would run the finalizers of unrelated objects in the middle of the trace.
        self._was_collecting = gc.isenabled()
        gc.disable()
        self._is_active = True
        self._switch_on()
        return self

    def __exit__(self, *exception: object) -> None:
        was_displaced = (sys.gettrace(), sys.getprofile()) != (self._on_call, self._on_profile)
        self._is_active = False
        sys.setprofile(None)
        sys.settrace(None)
        reads = self._reads
        try:
            assert reads.spies
            reads.spies.remove()
            if was_displaced:
                reads.refuse("it starts a debugger or a profiler")
            with torch._C.DisableTorchFunction():
                self.impurity = reads.impurity or reads.side_effect()
                self.changed_arguments = reads.has_opaque_arguments or any(reads.arguments.changes())
                self.argument_attributes = list(reads.arguments.attributes_read())
                self.guards = Guards() if self._has_given_up else reads.state.guards()
        finally:
            reads.close()
            self._tracers.clear()
            if self._was_collecting:
                gc.enable()
            _restore(*self._outer)

    def _switch_on(self) -> None:
        sys.settrace(self._on_call)
        sys.setprofile(self._on_profile)

    def _attempt(self, frame: types.FrameType | None, function: Callable[..., None], *arguments: Any) -> None:
        """An exception that left a trace function would surface in the user's code, so it ends the trace instead."""
        reads = self._reads
        reads.frame = frame
        try:
            function(*arguments)
        except TooMuchStateError as error:
            self._has_given_up = True
            reads.refuse(f"it reads {error}, which passes the limit of {MAX_OBJECTS:,} objects or {MAX_ITEMS:,} items")
        except Exception as error:
            self._has_given_up = True
            reads.impurity = reads.impurity or f"it could not be traced ({type(error).__name__}: {error})"
        finally:
            reads.frame = None

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Callable[..., Any] | None:
        if self._pauses or self._has_given_up:
            return None
        module = dict.get(frame.f_globals, "__name__")
        code = frame.f_code
        if module in _ignored:
            if code.co_freevars and id(code) not in self._wrappers:
                self._attempt(frame, self._add_wrapper, code)
            return None
        if code.co_filename.startswith("<frozen importlib"):
            return self._skip_import(frame) if code.co_name == "_find_and_load" else None
        if id(code) not in self._tracers:
            self._attempt(frame, self._add_code, frame)
        return self._tracers.get(id(code))

    def _add_wrapper(self, code: types.CodeType) -> None:
        """An ignored decorator, such as `torch.compiler.disable`, may be the only way to the function that it wraps."""
        self._wrappers[id(code)] = code
        for name in code.co_freevars:
            self._reads.state.read_free_variable(code, name)

    def _add_code(self, frame: types.FrameType) -> None:
        code, reads = frame.f_code, self._reads
        self._tracers[id(code)] = self._line_tracer(lines_of(code), can_read_locals(code))
        self._inner_code.update(id(constant) for constant in code.co_consts if type(constant) is types.CodeType)
        is_users = not is_library(code.co_filename)
        # The object of a method that is hooked onto a node of the graph is older than the run, and may be unknown.
        is_hook = is_users and frame.f_back is not None and frame.f_back.f_code.co_name == "_engine_run_backward"
        if not reads.state.has_function(code) and code.co_argcount and can_read_locals(code) and not is_hook:
            # C++ may call a method of an object that it made itself, as autograd does with a Function's context.
            reads.state.read_class_attribute(type(frame.f_locals.get(code.co_varnames[0])), code.co_name)
        reads.state.read_definition(code)
        is_known = reads.state.has_function(code) or id(code) in self._inner_code
        if not is_known and code.co_flags & inspect.CO_OPTIMIZED and is_users:
            frame.f_trace = self._tracers[id(code)]
            reads.refuse(f"it runs {code.co_qualname}, which was registered where its state cannot be watched")

    def _line_tracer(self, lines: dict[int, Line], has_locals: bool) -> Callable[..., Any]:
        read_line = self._reads.line

        def on_line(frame: types.FrameType, event: str, argument: Any) -> None:
            is_tracing = self._is_active and not self._pauses and not self._has_given_up
            if event == "line" and is_tracing and (line := lines.get(frame.f_lineno)):
                # Reading the locals on every line also drops the values that an earlier reading holds on to.
                self._attempt(frame, read_line, frame, line, frame.f_locals if has_locals else {})

        return on_line

    def _skip_import(self, frame: types.FrameType) -> Callable[..., Any]:
        name = frame.f_locals["name"]
        was_loaded = name in sys.modules
        caller = frame.f_back
        while caller and caller.f_code.co_filename.startswith("<frozen importlib"):
            caller = caller.f_back
        is_traced = caller is not None and caller.f_trace is not None
        self._pauses += 1

        def on_event(frame: types.FrameType, event: str, argument: Any) -> None:
            if event != "return":
                return
            frame.f_trace = None
            self._pauses -= 1
            if is_traced and was_loaded:
                self._attempt(frame, self._reads.state.add, sys.modules.get(name), name)
            elif is_traced and name in sys.modules:
                self._attempt(frame, self._reads.refuse, f"it imports {name}")

        return on_event

    def _on_profile(self, frame: types.FrameType, event: str, function: Any) -> None:
        is_traced = event == "c_call" and not self._pauses and id(frame.f_code) in self._tracers
        if is_traced and not self._has_given_up and isinstance(function, types.BuiltinFunctionType):
            self._attempt(frame, self._reads.call, function)

    def _on_computed_attribute(self, owner: Any, name: str) -> None:
        # The trace's own functions are not traced, but a spy calls this from the user's code.
        if not self._pauses and not self._has_given_up and not self._reads.frame:
            with self._pause:
                self._attempt(sys._getframe(2), self._reads.attribute, owner, name)


class _Pause:
    def __init__(self, trace: PythonTrace) -> None:
        self._trace = trace
        self._has_switched = False

    def __enter__(self) -> None:
        trace = self._trace
        trace._pauses += 1
        if _IS_SWITCHING_CHEAP and trace._pauses == 1 and sys.gettrace() == trace._on_call:
            self._has_switched = True
            sys.setprofile(None)
            sys.settrace(None)

    def __exit__(self, *exception: object) -> None:
        trace = self._trace
        trace._pauses -= 1
        if self._has_switched and not trace._pauses:
            self._has_switched = False
            trace._switch_on()


def _restore(tracer: Any, profiler: Any) -> None:
    sys.settrace(tracer)
    if profiler is None or callable(profiler):
        sys.setprofile(profiler)
    else:  # cProfile installs itself through the C interface.
        profiler.enable()
