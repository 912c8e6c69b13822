"""Builds a run from a config's `[lightning]` section."""

from pathlib import Path
from typing import Any

from trainer.config.sections import SectionBuilder
from trainer.config.spec import RunSpec
from trainer.core.construction import construct
from trainer.core.errors import UsageError, error_context
from trainer.core.randomness import fork_rng
from trainer.models.files import load_weights
from trainer.training.options import RunOptions

_OTHER_SECTIONS = ("run", "lightning", "hooks", "validations", "distributed", "sweep", "augment")


def build_lightning(builder: SectionBuilder, spec: RunSpec, trainer: Any, out: Path | str | None) -> Any:
    """The section's keys other than `module`, `datamodule` and `callbacks` are those of Lightning's `Trainer`."""
    tables = builder.tables
    with error_context(spec.name):
        if unused := [name for name in tables if name not in _OTHER_SECTIONS]:
            raise UsageError(f"[{unused[0]}] does not go with [lightning], whose module has its own; remove it")
        with error_context("run"):
            seed = construct(RunOptions, tables.get("run", {}), None).seed
        section = tables["lightning"]
        with fork_rng(seed):
            module = builder.custom_network()
            parts: dict[str, Any] = {"callbacks": []}
            for name in ("datamodule", "logger"):
                if isinstance(section.get(name), dict):
                    with error_context(f"lightning.{name}"):
                        parts[name] = builder.make("network", section[name])
            callbacks = section.get("callbacks", [])
            for position, table in enumerate(callbacks if isinstance(callbacks, list) else [callbacks]):
                with error_context(f"lightning.callbacks.{position}"):
                    parts["callbacks"].append(builder.make("network", table))
            own = {name: value for name, value in section.items() if name != "module"}
            options = {"seed": seed, "distributed": tables.get("distributed", {})} | tables.get("run", {})
            if twice := sorted(own.keys() & options.keys()):
                raise UsageError(f"lightning.{twice[0]} belongs under [run]")
            with error_context("lightning"):
                run = trainer.from_lightning(module, out=out, **options | own | parts)
            builder.attach(run)
    if spec.model:
        load_weights(run.registry["network.self"], spec.model)
    return run
