"""Logs a run to MLflow."""

import json
import math
import os
import re
import tempfile
import time
import tomllib
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tomli_w

from trainer import Hook, Registry, UsageError, checked, logger, redact, save_model
from trainer.hooks.signals import BREAKS

_ID_FILE = "mlflow-run.txt"


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        names = [str(item.get("name", position)) for position, item in enumerate(value)]
        value = dict(zip(names, value, strict=True))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flat(item, f"{key}.{name}" if key else name)
    else:
        yield key, value


def _name(key: str) -> str:
    """MLflow's names are few characters, and may be used as paths."""
    return re.sub(r"[^\w. -]|\.(?=\.)|^\.", "_", redact(key))[:250]


class MLflow(Hook):
    """Logs the settings, all that metrics.jsonl has, and the model. A resumed run goes on in the same MLflow run.

    `uri` and `experiment` default to MLflow's own. If the store cannot be reached later on, the run goes on.
    Passwords, keys and absolute paths are taken out of all that is sent.
    """

    state_id = "MLflow"
    name = "mlflow"
    every = "10 s"
    always = ("start", "resume", "finish")
    priority = 115  # after the model is written

    @checked
    def __init__(self, uri: str | None = None, experiment: str | None = None, model: bool = True) -> None:
        if not find_spec("mlflow"):
            raise UsageError("this needs mlflow; run: pip install mlflow")
        self._uri, self._experiment, self._logs_model = uri, experiment, model
        self._client: Any = None
        self._id: str | None = None
        self._logged: dict[str, int] = {}  # each key's last step
        self._has_failed = False

    def invoke(self, registry: Registry) -> None:
        if self._client is None:
            try:
                self._open(registry)
            except Exception as error:  # the stores' drivers have errors of their own
                self._client = None
                reason = self._redacted(str(error), registry)
                raise UsageError(f"cannot use the MLflow store: {reason}; check uri and experiment") from None
        self._send(registry, "finish" in registry["run.due"])

    def _redacted(self, value: Any, registry: Registry) -> Any:
        return redact(value, [registry["run.config"], self._uri or os.environ.get("MLFLOW_TRACKING_URI")])

    def _open(self, registry: Registry) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        client, folder = MlflowClient(self._uri), registry["run.folder"]
        if folder and (folder / _ID_FILE).exists():
            self._id = (folder / _ID_FILE).read_text().strip()
        if self._id is None:
            name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
            is_outside = folder and (folder.is_absolute() or ".." in folder.parts)
            self._id = client.create_run(
                experiment, run_name=folder and (folder.name if is_outside else str(folder))
            ).info.run_id
            if folder:
                with registry["run.files"].writing(_ID_FILE) as path:
                    path.write_text(self._id)
        client.update_run(self._id, "RUNNING")
        known = client.get_run(self._id).data
        self._logged = {key: max(m.step for m in client.get_metric_history(self._id, key)) for key in known.metrics}
        config = self._redacted(registry["run.config"], registry)
        settings = {_name(key): str(value)[:500] for key, value in _flat(config)}
        new = [Param(key, value) for key, value in settings.items() if key not in known.params]
        # MLflow's parameters cannot change, so a value that a resumed run has changed is a tag.
        changed = [RunTag(key, value) for key, value in settings.items() if known.params.get(key, value) != value]
        client.log_batch(self._id, params=new, tags=changed)
        self._client = client

    def _send(self, registry: Registry, is_final: bool = False, status: str | None = None) -> None:
        from mlflow.entities import Metric

        now, step = int(1000 * time.time()), registry["run.step"]
        fresh = [
            Metric(_name(key), float(value), now, row["run.step"])
            for row in registry["run.metrics"].rows()
            if is_final or status or row["run.step"] < step  # the latest line may change yet
            for key, value in row.items()
            if key != "run.step" and isinstance(value, int | float) and math.isfinite(value)
            if row["run.step"] > self._logged.get(_name(key), -1)
        ]
        try:
            self._client.log_batch(self._id, fresh)
            self._logged |= {each.key: each.step for each in fresh}
            if is_final and self._logs_model:
                self._send_model(registry)
            if status:
                self._client.set_terminated(self._id, status)
        except Exception as error:
            if not self._has_failed or status:
                reason = self._redacted(str(error), registry)
                logger.error(f"cannot log to MLflow: {reason}; the run's own files have everything")
            self._has_failed = True

    def _send_model(self, registry: Registry) -> None:
        """The run's own files need their paths and passwords to resume, so copies without them are sent."""
        formats: dict[str, Any] = {
            "config.toml": (tomllib.loads, tomli_w.dumps),
            "summary.json": (json.loads, lambda values: json.dumps(values, indent=2)),
        }
        with tempfile.TemporaryDirectory() as scratch:
            save_model(registry, Path(scratch, "model.safetensors"), for_sharing=True)
            for name, (parse, dump) in formats.items():
                if (folder := registry["run.folder"]) and (folder / name).exists():
                    values = self._redacted(parse((folder / name).read_text(encoding="utf-8")), registry)
                    Path(scratch, name).write_text(dump(values), encoding="utf-8")
            for path in sorted(Path(scratch).iterdir()):
                self._client.log_artifact(self._id, str(path))

    def teardown(self, registry: Registry) -> None:
        if self._client is not None:
            is_cut_short = registry["run.stop_reason"] in BREAKS or registry["run.failure"] == "interrupted"
            self._send(
                registry, status="KILLED" if is_cut_short else "FAILED" if registry["run.failure"] else "FINISHED"
            )
        self._client = None
