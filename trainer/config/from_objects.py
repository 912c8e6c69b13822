"""Describes a run that was made in Python as a config's tables, for `run.config`."""

from typing import Any

from trainer.config.spec import plain_tables
from trainer.registry.formatting import plain_values
from trainer.registry.tree import Registry
from trainer.training.options import DistributedOptions, RunOptions


def config_from_objects(registry: Registry, options: RunOptions, distributed: DistributedOptions) -> dict[str, Any]:
    """Returns the run's settings as a config would have them, as far as they are plain values."""

    def table(entries: dict[str, Any]) -> dict[str, Any]:
        settings = plain_values({key: value for key, value in entries.items() if key != "current_lr"})
        return {"type": getattr(entries["self"], "__name__", type(entries["self"]).__name__), **settings}

    tables: dict[str, Any] = {"run": vars(options), "distributed": vars(distributed)}
    tables["network"] = {"type": type(registry["network.self"]).__name__}
    for singular, plural in (("optimizer", "optimizers"), ("loss", "losses")):
        named = registry.select(f"{plural}.*")
        if len(named) > 1:
            tables[plural] = {path.partition(".")[2]: table(entries) for path, entries in named.items()}
        else:
            tables[singular] = table(registry[singular])
    return dict(plain_tables(tables))
