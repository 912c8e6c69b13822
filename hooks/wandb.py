"""Logs a run to Weights & Biases."""

import json
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np

from trainer import Registry, UsageError, checked, keys, redact
from trainer.hooks.tracker_sender import Connection, Status
from trainer.hooks.tracking import Tracker, run_name

_ID_FILE = "wandb-run.json"
_PROBE_SECONDS = 3
_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255}
# The client would otherwise send the command line, paths, code and all that is printed, and take over the terminal.
_SETTINGS = {
    "console": "off",
    "silent": True,
    "save_code": False,
    "disable_git": True,
    "disable_code": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class _WandbRun(Connection):
    def __init__(self, arguments: dict[str, Any], registry: Registry) -> None:
        import wandb

        self._arguments = arguments
        self._files = registry[keys.FILES]
        settings = wandb.setup().settings
        self._address = os.environ.get("WANDB_BASE_URL") or settings.base_url
        self._mode: Any = arguments.pop("mode") or os.environ.get("WANDB_MODE") or settings.mode
        self.is_remote = self._mode not in ("offline", "dryrun", "disabled")
        self._state: dict[str, Any] = {"id": secrets.token_hex(6), "step": -1}  # the last step that has been sent
        if self._files:
            with suppress(OSError, ValueError):
                self._state |= json.loads((self._files.folder / _ID_FILE).read_bytes())
        self._pictures: dict[int, dict[str, Any]] = {}  # by step, until that step's values are sent

    def is_reachable(self) -> bool:
        """Probes the server directly, because the client takes minutes to give up."""
        import requests

        try:
            return not self.is_remote or requests.head(self._address, timeout=_PROBE_SECONDS).status_code < 500
        except (requests.exceptions.SSLError, ValueError):
            return True  # The client has its own certificate settings, and its own message for a bad address.
        except OSError:
            return False

    def open(self) -> None:
        import wandb

        # An offline run's folder is named by the second, so a resume within that second would replace it.
        time.sleep(min(1, max(0, int(self._state.get("opened", 0)) + 1 - time.time())))
        self._run = wandb.init(
            id=self._state["id"],
            resume="allow" if self.is_remote else None,
            reinit="create_new",  # The user's code may have a run of its own.
            mode=self._mode,
            allow_val_change=True,
            settings=wandb.Settings(**_SETTINGS),  # type: ignore[arg-type]
            **self._arguments,
        )
        self._state["opened"] = time.time()
        if self.is_remote:  # A killed run's last values may never have left its machine.
            self._state["step"] = self._run.step - 1
        self._save_state()

    def _save_state(self) -> None:
        if self._files:
            with self._files.writing(_ID_FILE) as path:
                path.write_text(json.dumps(self._state))

    def send_rows(self, rows: Sequence[dict[str, Any]]) -> None:
        for row in rows:
            step = row["run.step"]
            values = {redact(key): value for key, value in row.items() if isinstance(value, int | float)}
            for each in [each for each in self._pictures if each <= step]:
                values |= self._pictures.pop(each)
            if step > self._state["step"]:
                self._run.log(values, step=step, commit=True)
                self._state["step"] = step
        self._save_state()

    def send_pictures(self, step: int, pictures: Mapping[str, list[np.ndarray[Any, Any]]]) -> None:
        import wandb
        from PIL import Image

        self._pictures[step] = {
            key: [wandb.Image(Image.fromarray(each)) for each in images] for key, images in pictures.items()
        }

    def send_scores(self, scores: Mapping[str, float]) -> None:
        self._run.summary.update({redact(key): value for key, value in scores.items()})

    def send_file(self, path: Path) -> None:
        if path.suffix != ".safetensors":
            (Path(self._run.dir) / path.name).write_bytes(path.read_bytes())  # It is sent when the run ends.
            self._run.save(str(Path(self._run.dir) / path.name), base_path=self._run.dir, policy="end")
        else:
            self._run.log_artifact(path, name=f"model-{self._state['id']}", type="model")

    def close(self, status: Status) -> None:
        self._run.finish(_EXIT_CODES[status])


class WandB(Tracker):
    """Logs the settings, all that metrics.jsonl has, pictures and the model. A resumed run goes on in the same run.

    `project`, `entity` and `mode` default to the client's own. While its server is down, training goes on.
    """

    state_id = "WandB"
    name = "wandb"
    title = "Weights & Biases"

    @checked
    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        mode: Literal["online", "offline"] | None = None,
        model: bool = True,
        images: str | Sequence[str] = (),
    ) -> None:
        if not find_spec("wandb"):
            raise UsageError("this needs wandb; run: pip install wandb")
        super().__init__(os.environ.get("WANDB_BASE_URL"), model, images)
        self._arguments = {"project": project, "entity": entity, "mode": mode}

    def _connect(self, registry: Registry, config: dict[str, Any]) -> Connection:
        return _WandbRun(self._arguments | {"config": config, "name": run_name(registry)}, registry)
