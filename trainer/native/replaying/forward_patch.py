"""Catches the calls of a module's `forward`, without changing its class or its hooks."""

from collections.abc import Callable
from typing import Any

from torch import nn

from trainer.core.function_modes import call_without_observers


class ForwardPatch:
    """Between `install` and `remove`, calls of the module's `forward` go to `to(args, kwargs)`."""

    def __init__(self, module: nn.Module, to: Callable[[Any, dict[str, Any]], Any]) -> None:
        self._table = vars(module)
        self._to = to
        self._module = getattr(module, "_accelerated_module", module)  # `accelerate` may have wrapped it.

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Returns the module's own `forward`, whose signature is what `inspect` then finds."""
        method: Callable[..., Any] = type(self._module).forward
        return method.__get__(self._module)  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, which a loss may make in mid-step, gets its own `forward` in place of the patch."""
        return getattr, (self._module, "forward")

    def install(self) -> None:
        self._table.setdefault("forward", self)

    def remove(self) -> None:
        if self._table.get("forward") is self:
            del self._table["forward"]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_without_observers(self._to, args, kwargs)
