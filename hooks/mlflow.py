"""Logs a run to MLflow."""

import hashlib
import math
import os
import re
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import portalocker

from trainer import Registry, UsageError, checked, keys, redact
from trainer.hooks.tracker_sender import Connection, Status
from trainer.hooks.tracking import Tracker, run_name

_ID_FILE = "mlflow-run.txt"
_DATABASE_PORTS = {"postgresql": 5432, "mysql": 3306, "mssql": 1433}
_PROBE_SECONDS = 3
_METRICS_PER_REQUEST = 1000


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of a config with its dotted key. A table in a list goes by its name or its position."""
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        names = [str(item.get("name", position)) for position, item in enumerate(value)]
        value = dict(zip(names, value, strict=True))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flatten(item, f"{key}.{name}" if key else name)
    else:
        yield key, value


def _mlflow_name(key: str) -> str:
    """Returns `key` with only the characters that MLflow allows, and safe for it to use as a path."""
    return re.sub(r"[^\w. -]|\.(?=\.)|^\.", "_", redact(key))[:250]


class _MLflowRun(Connection):
    def __init__(self, uri: str | None, experiment: str, config: dict[str, Any], registry: Registry) -> None:
        # MLflow's retries would otherwise draw from Python's global generator, which training may use.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        import mlflow

        self._uri: str = uri or mlflow.get_tracking_uri()
        self._experiment = experiment
        self._config = config
        self._name = run_name(registry)
        self._files = registry[keys.FILES]
        self._scheme = self._uri.partition(":")[0].partition("+")[0]
        self.is_remote = self._scheme in ("http", "https", "databricks", *_DATABASE_PORTS)
        self._id = ""
        if self._files and (id_file := self._files.folder / _ID_FILE).exists():
            self._id = id_file.read_text().strip()
        self._stored: dict[tuple[str, int], float] = {}  # what MLflow had when it was opened, by key and step
        self._last_steps: dict[str, int] = {}  # the last step of each key that was sent since

    def is_reachable(self) -> bool:
        """Probes the server directly, because MLflow's own requests take four minutes to give up."""
        import requests

        try:
            if self._scheme in ("http", "https"):
                return bool(requests.get(f"{self._uri.rstrip('/')}/health", timeout=_PROBE_SECONDS).status_code < 500)
            if self._scheme in _DATABASE_PORTS and (address := urlsplit(self._uri)).hostname:
                port = address.port or _DATABASE_PORTS[self._scheme]
                socket.create_connection((address.hostname, port), _PROBE_SECONDS).close()
        except (requests.exceptions.SSLError, ValueError):
            return True  # MLflow has its own certificate settings, and its own message for a bad address.
        except OSError:
            return False
        return True

    def _database_lock(self) -> AbstractContextManager[Any]:
        """Keeps a sweep's workers from creating a database's tables at the same time."""
        if self._scheme in ("http", "https", "databricks"):
            return nullcontext()
        digest = hashlib.sha256(os.fsencode(f"{Path.home()} {self._uri}")).hexdigest()[:16]
        return portalocker.Lock(Path(tempfile.gettempdir(), f"trainer-mlflow-{digest}.lock"), timeout=600)

    def open(self) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        with self._database_lock():
            client = self._client = MlflowClient(self._uri)
            self._id = self._id or self._create_run()
        if self._files:
            with self._files.writing(_ID_FILE) as path:
                path.write_text(self._id)
        client.update_run(self._id, "RUNNING")
        known = client.get_run(self._id).data
        history = [metric for key in known.metrics for metric in client.get_metric_history(self._id, key)]
        history.sort(key=lambda metric: metric.timestamp)
        self._stored = {(metric.key, metric.step): metric.value for metric in history}
        settings = {_mlflow_name(key): str(value)[:500] for key, value in _flatten(self._config)}
        new = [Param(key, value) for key, value in settings.items() if key not in known.params]
        # MLflow's parameters cannot change, so a value that a resumed run has changed is a tag.
        changed = [RunTag(key, value) for key, value in settings.items() if known.params.get(key, value) != value]
        client.log_batch(self._id, params=new, tags=changed)

    def _create_run(self) -> str:
        from mlflow.exceptions import MlflowException

        if not self._client.get_experiment_by_name(self._experiment):
            try:
                self._client.create_experiment(self._experiment)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another worker was quicker.
                    raise
        experiment = self._client.get_experiment_by_name(self._experiment)
        assert experiment
        # Without a name, MLflow would draw one from Python's global generator.
        return str(self._client.create_run(experiment.experiment_id, run_name=self._name).info.run_id)

    def send_rows(self, rows: Sequence[dict[str, Any]]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        unsent = []
        for row in rows:
            step = row["run.step"]
            for key, value in row.items():
                is_metric = key != "run.step" and isinstance(value, int | float) and math.isfinite(value)
                if not is_metric or step <= self._last_steps.get(name := _mlflow_name(key), -1):
                    continue
                # A killed run may have sent another value. MLflow cannot delete it, and takes the newest.
                if self._stored.get((name, step)) != value:
                    unsent.append(Metric(name, float(value), now, step))
        # Each request is recorded as it succeeds, so that none is repeated after an outage.
        for start in range(0, len(unsent), _METRICS_PER_REQUEST):
            metrics = unsent[start : start + _METRICS_PER_REQUEST]
            self._client.log_batch(self._id, metrics)
            self._last_steps |= {metric.key: metric.step for metric in metrics}

    def send_pictures(self, step: int, pictures: Mapping[str, list[Any]]) -> None:
        for key, images in pictures.items():
            for number, image in enumerate(images):
                self._client.log_image(self._id, image, f"{_mlflow_name(key)}/{step:09d}-{number}.png")

    def send_scores(self, scores: Mapping[str, float]) -> None:
        """MLflow shows a metric's last value, so one that the end of the run has changed gets another name."""
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        last = self._client.get_run(self._id).data.metrics
        changed = {name: value for key, value in scores.items() if last.get(name := _mlflow_name(key)) != value}
        self._client.log_batch(self._id, [Metric(f"final.{name}", value, now, 0) for name, value in changed.items()])

    def send_file(self, path: Path) -> None:
        self._client.log_artifact(self._id, str(path))

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._id, status.upper())


class MLflow(Tracker):
    """Logs the settings, all that metrics.jsonl has, and the model. A resumed run goes on in the same MLflow run.

    `uri` and `experiment` default to MLflow's own. While its server is down, training goes on at full speed.
    """

    state_id = "MLflow"
    name = "mlflow"
    title = "MLflow"

    @checked
    def __init__(
        self,
        uri: str | None = None,
        experiment: str | None = None,
        model: bool = True,
        images: str | Sequence[str] = (),
    ) -> None:
        if not find_spec("mlflow"):
            raise UsageError("this needs mlflow; run: pip install mlflow")
        super().__init__(uri or os.environ.get("MLFLOW_TRACKING_URI"), model, images)
        self._experiment = experiment

    def _connect(self, registry: Registry, config: dict[str, Any]) -> Connection:
        experiment = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
        return _MLflowRun(self._address, experiment, config, registry)
