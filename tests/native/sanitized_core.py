"""A pytest plugin for `sanitize.sh`, which gives each test process the sanitized extension."""

import importlib.util
import sys
from pathlib import Path

import torch  # noqa: F401  The extension shares its OpenMP library.

(path,) = (Path(__file__).parents[2] / "build/sanitize").glob("_core*.so")
spec = importlib.util.spec_from_file_location("trainer.native._core", path)
sys.modules[spec.name] = core = importlib.util.module_from_spec(spec)
spec.loader.exec_module(core)
assert importlib.import_module("trainer.native").core is core
