"""Finds the run that a config made, and gives the config the overrides that the run was made with."""

import dataclasses
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.config.overrides import (
    FOR_ONE_RESUME,
    LENGTHS,
    overrides_between,
    read_stored_config,
    record_overrides,
    unedited_overrides,
    without_replaced_keys,
)
from trainer.config.spec import RunSpec, as_toml, find_folded_set, key_parts, read_spec, value_at
from trainer.core.errors import UsageError
from trainer.core.log import logger
from trainer.core.names import listed
from trainer.core.redaction import redact
from trainer.storage.folders import is_run, kind_of, origin_of, runs_newest_first

if TYPE_CHECKING:
    from trainer.distributed.workers import Workers

# A config that differs from a run's only in these keys still describes the same run.
_INCIDENTAL = (*LENGTHS, "run.threads", "run.device", "sweep.trials", FOR_ONE_RESUME)


def _checksum(config: Path) -> str:
    return f"{zlib.crc32(config.read_bytes()):08x}"


def _is_own_copy(spec: RunSpec, folder: Path) -> bool:
    """True if `spec` was read from the config.toml inside the run's own folder."""
    return spec.path == folder.resolve() / "config.toml"


def origin_of_spec(spec: RunSpec, folder: Path) -> dict[str, Any]:
    """Returns what origin.json says of a run's config: three ways to know the file again, and the overrides."""
    overrides = record_overrides(spec)
    if _is_own_copy(spec, folder):  # The run still belongs to the config that it was first made from.
        origin: dict[str, Any] = {"config": None} | origin_of(folder) | {"command": spec.command}
        if (earlier := origin.get("overrides")) is not None:
            newer = {key: earlier.get(key, entry) | {"value": entry["value"]} for key, entry in overrides.items()}
            origin["overrides"] = without_replaced_keys(earlier, newer) | newer
        return {key: value for key, value in origin.items() if key not in ("format", "kind", "facts")}
    if spec.path is None:
        return {"config": None}
    return {
        "config": str(spec.path),
        "relative": os.path.relpath(spec.path, folder.resolve()),
        "checksum": _checksum(spec.path),
        "overrides": overrides,
        "command": spec.command,
    }


def _config_paths(folder: Path) -> list[Path]:
    """Returns where a run's config was, and where it is if the two have been moved together."""
    origin = origin_of(folder)
    places = (origin.get("config"), origin.get("relative"))
    return [(folder.resolve() / place).resolve() for place in places if isinstance(place, str)]


def _with_only_overrides(spec: RunSpec, overrides: Mapping[str, Any]) -> RunSpec:
    """Returns the config as its file has it, with `overrides` alone."""
    return read_spec(dataclasses.replace(spec, tables=spec.original, overrides={}), overrides)


def _has_same_content(spec: RunSpec, folder: Path) -> bool:
    """True if the config's file says what the run's did, as it does after a move, a copy or a new name."""
    origin, stored = origin_of(folder), read_stored_config(folder)
    if spec.path and origin.get("checksum") == _checksum(spec.path):
        return True
    try:
        as_then = _with_only_overrides(spec, unedited_overrides(origin.get("overrides", {}), spec))
    except UsageError:  # the overrides do not fit this config
        return False
    return stored is not None and overrides_between(as_then, stored).keys() <= set(_INCIDENTAL)


def _kind_with_overrides(spec: RunSpec, folder: Path) -> str | None:
    """Returns "folds" if the config has folds once it has the overrides that the run in `folder` was made with."""
    with suppress(UsageError):  # The overrides may not fit this config.
        kept = without_replaced_keys(unedited_overrides(origin_of(folder).get("overrides", {}), spec), spec.overrides)
        spec = _with_only_overrides(spec, kept | spec.overrides)
    return "folds" if find_folded_set(spec) else None


def newest_run(root: Path, spec: RunSpec, is_sweep: bool = False) -> Path | None:
    """Returns the run that a config made, also if the project, the config or the run has been moved or renamed."""
    if (config := spec.path) is None:
        return None
    if config.name == "config.toml" and is_run(config.parent):
        return config.parent

    def is_of_its_kind(run: Path) -> bool:
        return kind_of(run) == ("sweep" if is_sweep else _kind_with_overrides(spec, run))

    homes = {run: _config_paths(run) for run in runs_newest_first(root)}
    for run, places in homes.items():
        if config in places and is_of_its_kind(run):
            return run
    orphans = [run for run, places in homes.items() if places and not any(map(Path.exists, places))]
    orphans = list(filter(is_of_its_kind, orphans))
    moved = next((run for run in orphans if _has_same_content(spec, run)), None)
    if moved:
        logger.info(f"{moved} was made from {homes[moved][0]}, which has moved to {config}")
    elif orphans:
        logger.info(
            f"{orphans[0]} was made from another config, which is gone, so this is a new run; "
            f"to go on with that one, use {orphans[0] / 'config.toml'}"
        )
    return moved


def check_run_belongs_to_config(spec: RunSpec, folder: Path) -> None:
    """Raises unless the run in `folder` was made by this config, or by one with the same content."""
    homes = _config_paths(folder)
    if spec.path is None or not homes or spec.path in homes or _is_own_copy(spec, folder):
        return
    is_renamed = not any(map(Path.exists, homes)) and spec.folder in [home.parent for home in homes]
    accepted = spec.tables.get("run", {}).get("accept_changes", ())
    if (
        is_renamed
        or "config" in ([accepted] if isinstance(accepted, str) else accepted)
        or _has_same_content(spec, folder)
    ):
        return
    raise UsageError(
        f"{folder} was made from {homes[0]}, and {spec.name} is another config; choose another --out. "
        "If it is that config, moved and edited, add --set run.accept_changes=config"
    )


def resume_spec(spec: RunSpec, folder: Path) -> RunSpec:
    """Returns the config that goes on with the run in `folder`. It has the overrides of the earlier commands too."""
    if spec.command is not None or spec.path is None:  # It has its earlier overrides already, or has no file.
        return spec
    check_run_belongs_to_config(spec, folder)
    origin = origin_of(folder)
    given = spec.overrides
    command = as_toml({"set": [{"key": key, "value": value} for key, value in given.items()]})
    named = list(given)
    if _is_own_copy(spec, folder) or not origin.get("config"):
        earlier = {}
    elif "overrides" in origin:
        earlier = unedited_overrides(origin["overrides"], spec)
        for key in without_replaced_keys(origin["overrides"], given).keys() - earlier.keys():
            logger.info(f"{spec.name} has been edited, and its {key} replaces the value of an earlier --set")
    else:
        earlier = _infer_old_overrides(spec, spec.path, folder)
        named = [key for key in given if given[key] == value_at(spec.original, key_parts(key))]
    kept = without_replaced_keys(earlier, given)
    for key, value in redact(kept).items():
        logger.info(f"keeping {key} = {value!r} from an earlier --set")
    is_same_command = command == origin.get("command")  # A job scheduler repeats the command of a killed job.
    if kept:
        spec = _with_only_overrides(spec, kept | given)
    return dataclasses.replace(spec, command=command, named=() if is_same_command else tuple(named))


def resume_spec_on_all_workers(spec: RunSpec, folder: Path, workers: "Workers") -> RunSpec:
    """Returns the config to resume with on each worker. Only the first needs to have the run's folder."""
    if spec.command is not None or spec.path is None:
        return spec
    own = resume_spec(spec, folder) if workers.rank == 0 else spec
    kept = {key: value for key, value in own.overrides.items() if key not in spec.overrides}
    kept, command, named = workers.broadcast((kept, own.command, own.named))
    if kept and workers.rank != 0:
        own = _with_only_overrides(spec, kept | spec.overrides)
    return dataclasses.replace(own, command=command, named=named)


def _infer_old_overrides(spec: RunSpec, config: Path, folder: Path) -> dict[str, Any]:
    """Infers the overrides of a run in format 1 or 2, from how the folder's copy of the config differs."""
    origin = origin_of(folder)
    stored = read_stored_config(folder)
    if stored is None:
        return {}
    found = overrides_between(_with_only_overrides(spec, {}), stored)
    if "checksum" in origin:
        is_unedited = origin["checksum"] == _checksum(config)
    else:
        is_unedited = config.stat().st_mtime <= (folder / "config.toml").stat().st_mtime
    if is_unedited:
        return found
    # These are the optimizer settings that earlier resumes gave, each with what the file had at that time.
    rates = origin.get("kept", {})
    known = {key: value for key, (was, value) in rates.items() if value_at(spec.original, key_parts(key)) == was}
    unclear = [key for key in without_replaced_keys(found, known | spec.overrides) if key_parts(key)[-1] != "type"]
    if len(unclear) > 1 and set(unclear) != set(LENGTHS):  # A single difference must be the edit.
        values = listed(f"{key} = {value!r:.40}" for key, value in redact({k: found[k] for k in unclear}).items())
        raise UsageError(
            f"{folder} was trained with {values}, unlike {spec.name}, and does not show which of those were given "
            f"with --set and which have been edited since; give each with --set, or resume with {folder}/config.toml"
        )
    return known
