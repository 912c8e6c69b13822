"""The class that users subclass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch

from trainer.core.errors import TrainerError, UsageError
from trainer.core.names import suggestion
from trainer.registry.tree import Registry

OPTIONS = (
    "every",
    "after",
    "until",
    "times",
    "when",
    "phase",
    "reads",
    "writes",
    "requires",
    "priority",
    "background",
    "scope",
    "always",
    "enabled",
)
RESERVED = (*OPTIONS, "name", "type", "generator")


class Hook:
    """Anything in a run that is not the gradient step. Subclass it and write `invoke`.

    The class attributes say when it runs and what it touches; `docs/hooks.md` has each in full.
    Public attributes that hold plain values appear as `hooks.<name>.<attribute>`. A checkpoint holds
    those, and any other attribute that changes in the run, unless the class has a `state_dict`.
    """

    every: str | Sequence[str] | None = None
    after: str | None = None
    until: str | None = None
    times: int | None = None
    when: str | Callable[[Registry], bool] | None = None
    phase: str = "update"
    reads: str | Sequence[str] = ()
    writes: str | Sequence[str] = ()
    requires: Sequence["Hook"] = ()
    priority: float = 0
    background: bool = False
    scope: str | None = None
    enabled: bool = True
    # Events at which the hook runs as well, whatever schedule the user gives it.
    always: str | Sequence[str] = ()
    # True promises that the batch keeps its shape, so that the network can be tried before step 1 without this hook.
    keeps_shape: bool = False
    # True promises that it changes nothing that training depends on, so a replay need not know when its timer ran out.
    is_passive: ClassVar[bool] = False

    name: str = ""
    generator: torch.Generator
    state_id: ClassVar[str]  # what checkpoints call this very class; by default its name

    def setup(self, registry: Registry) -> None:
        """Prepares the hook at the start of each `fit`, or once it is enabled. It may set `reads` and `writes`."""

    def invoke(self, registry: Registry) -> None:
        """Does the hook's work, each time that it is due."""
        raise NotImplementedError

    def teardown(self, registry: Registry) -> None:
        """Cleans up at the end of each `fit`, also after an error. Hooks are torn down in reverse order."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what a resumed run needs: tensors, arrays and plain values, nested in any way."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` gave. It is called after `setup` when a run resumes from a checkpoint."""

    def scheduled(self, **options: Any) -> Self:
        """Overrides the class's own options for this instance, and returns it."""
        for option in options:
            if option not in OPTIONS:
                raise UsageError(f"{option} is not a hook option; {suggestion(option, OPTIONS)}")
        vars(self).setdefault("_overrides", {}).update(options)
        vars(self).update(options)
        return self


class FunctionHook(Hook):
    """A plain function of the registry. Attributes on it, such as `every`, are its options."""

    state_id = "FunctionHook"

    def __init__(self, function: Callable[[Registry], object]) -> None:
        self._function = function
        self.scheduled(**{name: getattr(function, name) for name in OPTIONS if hasattr(function, name)})

    def invoke(self, registry: Registry) -> None:
        self._function(registry)


def name_hook_in_error(error: BaseException, hook: str, when: str) -> None:
    """Adds the hook's name to an error: in the message of one of ours, and as a note on any other."""
    if isinstance(error, TrainerError):
        error.prefix(f"hook {hook}, {when}")
    else:
        error.add_note(f"in hook {hook}, {when}")


@contextmanager
def hook_named_in_errors(hook: str, when: str) -> Iterator[None]:
    """Names the hook in any error that is raised inside."""
    try:
        yield
    except Exception as error:
        name_hook_in_error(error, hook, when)
        raise
