"""The JSON for the Registry and Hooks views of a run that is not alive. A live run answers for itself."""

from contextlib import suppress

from trainer.core.errors import UsageError
from trainer.storage.experiments import SUMMARY
from trainer.storage.headers import MODEL, header_of
from trainer.storage.model_lookup import checkpoints_in
from trainer.storage.run_files import SETUP
from trainer.storage.saved_values import last_values
from trainer.web.folders import Folder, Json

BINS = 40  # A tensor's histogram has this many bins.


def _saved_values(folder: Folder) -> Json:
    """Returns the run's summary or, if it has none, the values in its newest checkpoint."""
    if not (values := folder.json(SUMMARY)):
        for path in filter(folder.holds, checkpoints_in(folder.path)[:1]):
            with suppress(UsageError):
                values = (header_of(path) or {}).get("values", {})
    return values


def hooks(folder: Folder) -> Json:
    """Returns the hooks of a run that is not alive. Without a setup file, it has only their names and times."""
    values = _saved_values(folder)
    seconds = {key.rpartition(".")[2]: value for key, value in values.items() if key.startswith("run.hook_seconds.")}
    listed = folder.json(SETUP).get("hooks") or [{"name": name} for name in seconds]
    rows = [each | {"seconds": seconds.get(each["name"]), "next": None} for each in listed]
    return {"hooks": rows, "train_seconds": values.get("run.train_seconds")}


def registry(folder: Folder, pattern: str, max_keys: int) -> Json:
    """Returns the last saved values that `pattern` matches, for a run that is not alive."""
    read = [folder.path / SUMMARY, folder.path / MODEL, *folder.path.glob("checkpoints/*")]
    if outside := [path for path in (*read, *folder.path.glob("checkpoints/frozen/*")) if not folder.holds(path)]:
        raise UsageError(f"{outside[0]} leads out of the folder, so it is not shown here; use trainer get")
    values = last_values(folder.path, pattern, folder.history().lasts(), BINS, max_keys)
    return {"values": dict(list(values.items())[:max_keys]), "count": len(values), "editable": []}
