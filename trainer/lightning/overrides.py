"""Finds out what a module, a data module or a callback has overridden, and what its steps read."""

import ast
import dis
import importlib
import inspect
import textwrap
from types import ModuleType
from typing import Any

from trainer.core.errors import UsageError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_BASES = ("LightningModule", "LightningDataModule", "Callback")
_REFUSED = {
    "training_epoch_end": "Lightning 2 has removed it too; write on_train_epoch_end",
    "validation_epoch_end": "Lightning 2 has removed it too; write on_validation_epoch_end",
    "test_epoch_end": "Lightning 2 has removed it too; write on_test_epoch_end",
    "training_step_end": "Lightning 2 has removed it too; move its code into training_step",
    "validation_step_end": "Lightning 2 has removed it too; move its code into validation_step",
    "test_step_end": "Lightning 2 has removed it too; move its code into test_step",
    "configure_sharded_model": "rename it to configure_model",
}
_MAX_CALL_DEPTH = 8


def base_of(thing: Any) -> type | None:
    """Returns Lightning's own class that a module, a data module or a callback derives from."""
    bases = type(thing).__mro__
    return next((each for each in bases if each.__name__ in _BASES and each.__module__.startswith(_PACKAGES)), None)


def check_kind(thing: Any, kind: str, what: str) -> None:
    if getattr(base_of(thing), "__name__", None) != kind:
        found = f"the class {thing.__name__}" if isinstance(thing, type) else f"a {type(thing).__name__}"
        raise UsageError(f"{what} should be an instance of a {kind}, not {found}")


def lightning_module(module: Any, name: str = "") -> ModuleType:
    """Imports a part of whichever of Lightning's two packages the user's `module` is from."""
    base = base_of(module)
    assert base
    package = next(each for each in _PACKAGES if base.__module__.startswith(each))
    return importlib.import_module(f"{package}.{name}".rstrip("."))


def is_overridden(thing: Any, name: str) -> bool:
    if thing is None:
        return False
    return name in vars(thing) or getattr(type(thing), name, None) is not getattr(base_of(thing), name, None)


def check_overrides(module: Any) -> None:
    """Raises for a method that would never be called."""
    owner = type(module).__name__
    for name, remedy in _REFUSED.items():
        if is_overridden(module, name):
            raise UsageError(f"{owner}.{name} would not be called: {remedy}")
    for name in ("training_step", "configure_optimizers"):
        if not is_overridden(module, name):
            raise UsageError(f"{owner} needs a {name} method")
    for name in ("training_step", "validation_step", "test_step"):
        if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
            raise UsageError(f"{owner}.{name} takes dataloader_iter, which is not supported; take a batch instead")


def takes_batch_index(method: Any) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters)


def mentions(module: Any, name: str) -> bool:
    """Returns whether any method of the module's own classes names that attribute."""
    classes = [each for each in type(module).__mro__ if not each.__module__.startswith((*_PACKAGES, "torch."))]
    functions = [inspect.unwrap(each) for kind in classes for each in vars(kind).values() if inspect.isfunction(each)]
    return any(name in each.__code__.co_names for each in functions if inspect.isfunction(each))


def reads_batch_index(module: Any, step: str) -> bool:
    """Returns whether a step may depend on `batch_idx`. Handing it to a method that never reads it does not count."""
    if not takes_batch_index(getattr(module, step)):
        return False
    return step in vars(module) or _reads_argument(type(module), step, 2, _MAX_CALL_DEPTH)


def _reads_argument(kind: type, method: str, argument: int | str, depth: int, above: type | None = None) -> bool:
    """The method is looked for as `super()` would if a class is given that it must be `above`."""
    classes = kind.__mro__[kind.__mro__.index(above) + 1 :] if above else kind.__mro__
    owner = next((each for each in classes if method in vars(each)), None)
    function = vars(owner)[method] if owner else None
    if not (depth and inspect.isfunction(function)) or hasattr(function, "__wrapped__"):
        return True
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    name = names[argument] if isinstance(argument, int) and argument < code.co_argcount else argument
    if name not in names or name in code.co_cellvars or not {"locals", "vars", "eval"}.isdisjoint(code.co_names):
        return True
    operands = [each.argval for each in dis.get_instructions(code) if "FAST" in each.opname]
    if not any(name in each if isinstance(each, tuple) else name == each for each in operands):
        return False
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, SyntaxError):
        return True
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id == name}
    if not uses:  # The file has been edited since it was imported.
        return True
    for call in nodes:
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
            continue
        receiver = ast.unparse(call.func.value)
        if receiver not in (names[0], "super()") or any(isinstance(each, ast.Starred) for each in call.args):
            continue
        passed: list[tuple[Any, ast.expr]] = [
            *enumerate(call.args, 1),
            *((each.arg or "", each.value) for each in call.keywords),
        ]
        start = owner if receiver == "super()" else None
        for place, value in passed:
            if value in uses and not _reads_argument(kind, call.func.attr, place, depth - 1, start):
                uses.remove(value)
    return bool(uses)
