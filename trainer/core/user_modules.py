"""Imports the Python files that a config names, such as "model.py", which lie beside it and are not installed."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from trainer.core.errors import UsageError
from trainer.core.names import suggestion

# For each folder that files were imported from, this holds the modification time of each of those files.
_imported_files: dict[Path, dict[Path, float]] = {}


def import_file(path: Path) -> ModuleType:
    """Imports a file with its folder first on `sys.path`, as a script's is, so it can import the files beside it."""
    if not path.is_file():
        siblings = [file.name for file in path.parent.glob("*.py")]
        raise UsageError(f"there is no file {path}; {suggestion(path.name, siblings)}")
    modified = path.stat().st_mtime
    _unload_stale_modules(path, modified)
    _imported_files.setdefault(path.parent, {})[path] = modified

    folder = str(path.parent)
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    importlib.invalidate_caches()

    name = path.stem.replace(".", "_")
    if name in sys.modules and not _is_loaded_from(name, path):
        name = f"user_{name}"
    if not _is_loaded_from(name, path):
        _load_module(name, path)
    return sys.modules[name]


def _is_loaded_from(name: str, path: Path) -> bool:
    return getattr(sys.modules.get(name), "__file__", None) == str(path)


def _load_module(name: str, path: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _unload_stale_modules(path: Path, modified: float) -> None:
    """Unloads the modules of `path`'s folder if the file was edited, and of other folders whose names clash with it.

    Otherwise `import model` in this folder would find the `model.py` of a config that was loaded earlier.
    """
    names = {file.stem for file in path.parent.iterdir() if file.suffix == ".py" or (file / "__init__.py").exists()}
    for folder, times in list(_imported_files.items()):
        if folder == path.parent:
            is_stale = times.get(path, modified) != modified
        else:
            is_stale = any((folder / f"{name}.py").exists() or (folder / name).is_dir() for name in names)
        if is_stale:
            _unload_folder(folder)
            del _imported_files[folder]


def _unload_folder(folder: Path) -> None:
    """Removes from `sys.modules` the modules and packages that lie directly in `folder`."""
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        package = name.partition(".")[0].removeprefix("user_")
        if not isinstance(file, str) or package in ("__main__", "trainer"):
            continue
        stem = f"{folder}{os.sep}{package}"
        if file.startswith((stem + ".py", stem + os.sep)):
            del sys.modules[name]
