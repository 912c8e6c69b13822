"""Makes several writes all or nothing."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from trainer.errors import UsageError

if TYPE_CHECKING:
    from trainer.registry.tree import Registry


@contextmanager
def undoing(registry: "Registry", paths: Iterable[str]) -> Iterator[None]:
    """Gives those of `paths` that were written inside their old values back after a refusal."""
    before = {path: registry.get(path) for path in paths}
    # Parameters are written in place.
    before = {k: v.detach().clone() if hasattr(v, "detach") else v for k, v in before.items()}
    written: list[str] = []
    unsubscribe = registry.subscribe(written.append)
    try:
        yield
    except UsageError:
        for path in [path for path in reversed(written) if path in before]:
            with suppress(UsageError):
                registry[path] = before[path]
        raise
    finally:
        unsubscribe()
