"""Which functions written in C are pure: they depend on, and change, nothing but their arguments."""

import re
import types
from collections.abc import Callable
from typing import Any

import torch

from trainer.native.tracing import objects

# Whatever these change is an argument, which the snapshot compares if it outlives the run.
_PURE_MODULES = frozenset(
    {"builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "abc", "weakref", "contextvars"}
    | {"re", "sre", "struct", "bisect", "heapq", "warnings", "codecs", "string", "unicodedata", "json", "typing"}
    | {"types", "decimal", "statistics", "array", "hashlib", "blake2", "binascii", "zlib", "numpy", "optree"}
)
_PURE = frozenset(
    {"sys.exc_info", "sys.exception", "sys._getframe", "sys._getframemodulename", "sys.intern", "sys.getsizeof"}
    | {"sys.getrecursionlimit", "sys.getfilesystemencoding", "sys.getdefaultencoding", "sys.is_finalizing"}
    | {"posix.fspath", "nt.fspath", "posix.getpid", "nt.getpid", "thread.get_ident", "thread.allocate_lock"}
    | {"thread.acquire", "thread.release", "thread.locked", "thread.__enter__", "thread.__exit__", "thread._is_owned"}
)
_IMPURE = frozenset(
    {"builtins.print", "builtins.input", "builtins.breakpoint"}
    | {"numpy.fromfile", "numpy.tofile", "numpy.dump", "numpy._load_from_filelike"}
)
# The rest of torch's C functions work on tensors, which is the recorder's business.
_IMPURE_IN_TORCH = re.compile(
    r"seed|rng_?state|(?<!pro)file|record$|^_?(save|load|dump|print)(_|$)|memory_?stats|elapsed", re.IGNORECASE
)
# The engine keeps a program for each grad mode and autocast setting, and the other modes are the recorder's own.
_MODES = re.compile(
    r"grad_enabled|grad_mode|autocast|inference|torch_function|dispatch|_mode$|multithreading|view_replay|saved_tensors"
    r"|functorch|transforms|dynamo|eval_frame|graph_task|in_tls"
)
_GETTER = re.compile(r"_?(get|is)_")
_SETTER = re.compile(r"_?set_")

_C_METHODS = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.BuiltinFunctionType)

Builtin = types.BuiltinFunctionType


def _module(function: Builtin) -> str:
    """The module of a function, or of the class that defines a method."""
    owner = function.__self__
    if type(function.__module__) is str:
        return function.__module__
    if type(owner) is types.ModuleType:
        return owner.__name__
    if owner is None:
        return "builtins" if function.__name__ == "maketrans" else ""
    classes = objects.mro(type(owner))
    if issubclass(type(owner), type):
        classes = objects.mro(owner) + classes  # type: ignore[arg-type]
    for cls in classes:
        if issubclass(type(objects.class_table(cls).get(function.__name__)), _C_METHODS):
            return objects.class_module(cls)
    return objects.class_module(classes[0])


def impure_name(function: Builtin) -> str | None:
    """The name under which a user knows the function, unless it is pure."""
    module, name = _module(function), function.__name__
    package = module.partition(".")[0].lstrip("_")
    full_name = f"{package}.{name}"
    if package == "torch":
        if type(function.__self__) is torch.Generator:
            return f"torch.Generator.{name}"
        is_pure = not _IMPURE_IN_TORCH.search(name) and "distributed" not in module
        return None if is_pure and (not _is_setting(function, _SETTER) or getter_of(function)) else full_name
    if module.startswith("numpy.random"):
        return f"numpy.random.{name}"
    if full_name in _PURE or (package in _PURE_MODULES and full_name not in _IMPURE):
        return None
    return name if package in ("builtins", "") or full_name == "io.open" else full_name.replace("posix.", "os.")


def _is_setting(function: Builtin, pattern: re.Pattern[str]) -> bool:
    name = function.__name__
    return bool(pattern.match(name)) and vars(torch._C).get(name) is function and not _MODES.search(name)


def getter_of(function: Builtin) -> Callable[[], Any] | None:
    """The function without arguments that returns the setting of torch's which `function` gets or sets."""
    candidates: list[Any] = []
    if _is_setting(function, _GETTER):
        candidates = [function]
    elif _is_setting(function, _SETTER):
        setting = function.__name__.partition("set_")[2]
        names = (setting, setting.replace("sdp_use_", "") + "_sdp_enabled")
        candidates = [vars(torch._C).get(verb + name) for name in names for verb in ("get_", "_get_", "is_", "_is_")]
    for getter in filter(None, candidates):
        try:
            if type(getter()) in objects.ATOMS:
                return getter  # type: ignore[no-any-return]
        except (TypeError, RuntimeError):
            continue
    return None
