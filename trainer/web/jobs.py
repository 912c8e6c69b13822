"""Runs `trainer explain`, `profile` and `fork` for the page, each in a process of its own.

These run the user's config. So the browser names only a run of the page, a step, and new numbers for settings that
the run's config has. The server chooses every path.
"""

import itertools
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from trainer.core.errors import RunError, UsageError
from trainer.core.names import suggestion
from trainer.registry.formatting import flatten_config
from trainer.storage.remote import RemoteFolder
from trainer.storage.run_files import SETUP
from trainer.web.folders import Folder, Folders, Json

_MAX_RUNNING = 4
_MAX_KEPT = 200
_SETTING = re.compile(r"(optimizers?|loss|losses|hooks)(\.[\w-]+)+|run\.(epochs|steps|batch_size)|layers\.[\w-]+\.p")


def fork_settings(folder: Folder) -> dict[str, float | None] | None:
    """Returns the config's values that a fork from the page may change, or None for a run that has no config."""
    if not (tables := folder.toml("config.toml")):
        return None
    values = flatten_config(folder.json(SETUP).get("config", {})) | flatten_config(tables)
    found = {key: value for key, value in values.items() if _SETTING.fullmatch(key) and _is_number(value)}
    if "optimizer" in tables:  # It is a usual remedy for a spike, so it is offered although the config lacks it.
        found.setdefault("optimizer.clip_norm", None)
    return dict(sorted(found.items(), key=lambda item: not item[0].endswith(".lr")))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


class _Job:
    def __init__(self, arguments: list[str], out: Path | None) -> None:
        self.out = out  # a fork's folder
        self._directory = tempfile.TemporaryDirectory(prefix="trainer-page-", ignore_cleanup_errors=True)
        self._files = [Path(self._directory.name, name) for name in ("stdout", "stderr")]
        with self._files[0].open("wb") as stdout, self._files[1].open("wb") as stderr:
            # With -P, no module in the working folder stands in for ours. A session of its own keeps Ctrl-C away.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trainer", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            )

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def output(self) -> str:
        """Returns what the ended command printed, or raises its error."""
        stdout, stderr = (each.read_text(encoding="utf-8", errors="replace") for each in self._files)
        if self.process.returncode:
            message = stderr.strip().rpartition("error: ")[2][-2000:]
            raise RunError(message or f"its process ended with the code {self.process.returncode}")
        return stdout

    def close(self) -> None:
        """Ends the command, unless it is a fork, which is a run like any other."""
        if not self.out:
            self.process.terminate()
            self.process.wait()
        self._directory.cleanup()


class Jobs:
    """The page gives each job an identifier, and asks with it until the job is done. Each is started once."""

    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._jobs: dict[str, _Job] = {}
        self._lock = threading.Lock()

    def explain(self, identifier: str, folder: Folder, step: Any) -> Json | None:
        """Returns the explanation of a step, or None while it is being made."""
        arguments = ["explain", _path_of(folder), "--at", _checked_step(step), "--json"]
        return _printed_json(self._started(identifier, arguments))

    def profile(self, identifier: str, folder: Folder) -> Json | None:
        return _printed_json(self._started(identifier, ["profile", f"{_path_of(folder)}/config.toml", "--json"]))

    def fork(self, identifier: str, folder: Folder, step: Any, settings: Any) -> Json | None:
        """Returns the name of the new run once it trains or has ended, and None until then."""
        arguments = ["fork", _path_of(folder), "--at", _checked_step(step), *_overrides(folder, settings)]
        if remote := RemoteFolder.of(folder.top.path):
            command = shlex.join(["trainer", "fork", remote.address, *arguments[2:], "--out", "DIR"])
            raise UsageError(f"this run is not on this machine, so choose the fork's place yourself: {command}")
        job = self._started(identifier, arguments, fork_of=folder)
        assert job.out
        if not job.is_running:
            if job.process.returncode and not (job.out / SETUP).exists():  # A refused fork holds only copies.
                shutil.rmtree(job.out, ignore_errors=True)
            job.output()
        elif not (job.out / SETUP).exists():  # It is written once the changes have been accepted.
            return None
        self._folders.all(is_fresh=True)
        return {"run": self._folders.name_of(job.out)}

    def _started(self, identifier: str, arguments: list[str], fork_of: Folder | None = None) -> _Job:
        key = json.dumps([identifier, arguments])
        with self._lock:
            if key not in self._jobs:
                ended = [key for key, job in self._jobs.items() if not job.is_running]
                if len(self._jobs) - len(ended) >= _MAX_RUNNING:
                    raise RunError(f"{_MAX_RUNNING} jobs of this page are running; wait for one, or stop a fork")
                for old in ended[:-_MAX_KEPT]:
                    self._jobs.pop(old).close()
                out = self._new_folder(fork_of) if fork_of else None
                self._jobs[key] = _Job([*arguments, *(["--out", os.path.abspath(out)] if out else [])], out)
            return self._jobs[key]

    def _new_folder(self, parent: Folder) -> Path:
        """Returns a free path beside the run, or beside the experiment that it is in, and has the page show it."""
        top = parent.top.path
        top = top if top.name not in ("", "..") else top.resolve()
        name = "-".join([top.name, *parent.path.relative_to(parent.top.path).parts])
        taken = {job.out for job in self._jobs.values()}
        paths = (top.with_name(f"{name}-fork-{number}") for number in itertools.count(1))
        path = next(each for each in paths if each not in taken and not os.path.lexists(each))
        self._folders.add(path)
        return path

    def close(self) -> None:
        for job in self._jobs.values():
            job.close()


def _path_of(folder: Folder) -> str:
    if folder.kind != "run" or not folder.file("config.toml"):
        raise UsageError(f"{folder.name} has no config to build it from, so do this in the program that made it")
    return os.path.abspath(folder.path)


def _checked_step(step: Any) -> str:
    if type(step) is not int or step < 0:
        raise UsageError(f"{step!r:.60} is not a step")
    return str(step)


def _overrides(folder: Folder, settings: Any) -> list[str]:
    known = fork_settings(folder) or {}
    arguments = []
    for key, value in dict(settings).items():
        if key not in known:
            raise UsageError(f"{key!r:.60} cannot be changed from the page; {suggestion(key, known)}")
        if not _is_number(value):
            raise UsageError(f"{key} = {value!r:.60}, but it should be a number, or true or false")
        arguments += ["--set", f"{key}={json.dumps(value)}"]
    return arguments


def _printed_json(job: _Job) -> Json | None:
    """Returns the JSON object that ends a command's output. The user's code may have printed lines before it."""
    if job.is_running:
        return None
    output = "\n" + job.output()
    return dict(json.JSONDecoder(parse_constant=lambda _: None).raw_decode(output, output.rindex("\n{\n") + 1)[0])
