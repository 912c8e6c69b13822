"""`run.config` for a run that was made in Python."""

from typing import Any

from trainer.config.spec import plain_tables
from trainer.registry.plain import plain_values
from trainer.registry.tree import Registry
from trainer.training.options import DistributedOptions, RunOptions


def settings_of_objects(registry: Registry, options: RunOptions, sharing: DistributedOptions) -> dict[str, Any]:
    """As a config would have them, as far as they are plain values."""

    def table(entries: dict[str, Any]) -> dict[str, Any]:
        settings = plain_values({key: value for key, value in entries.items() if key != "current_lr"})
        return {"type": getattr(entries["self"], "__name__", type(entries["self"]).__name__), **settings}

    tables: dict[str, Any] = {"run": vars(options), "distributed": vars(sharing)}
    tables["network"] = {"type": type(registry["network.self"]).__name__}
    for one, several in (("optimizer", "optimizers"), ("loss", "losses")):
        if len(named := registry.select(f"{several}.*")) > 1:
            tables[several] = {path.partition(".")[2]: table(entries) for path, entries in named.items()}
        else:
            tables[one] = table(registry[one])
    return dict(plain_tables(tables))
