"""Copies the files that go with the weights in a Hugging Face folder."""

import filecmp
import shutil
from collections.abc import Sequence
from pathlib import Path

from trainer.core.errors import UsageError

_WEIGHT_SUFFIXES = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".h5",
    ".msgpack",
    ".ot",
    ".onnx",
    ".gguf",
    ".tflite",
    ".mlmodel",
)
_EXPORT_FOLDERS = ("onnx", "openvino", "coreml", "original")


def copy_companions(sources: Sequence[Path], target: Path, subfolder: Path = Path()) -> list[Path]:
    """Copies the first source folder to `target`, except for the model's own weights in any format.

    Returns the weight files in subfolders that the caller must merge, such as a sentence model's last layer.
    """
    to_merge = []
    for path in sorted((sources[0] / subfolder).iterdir()):
        relative = subfolder / path.name
        if path.is_dir():
            holds_copies = path.name in _EXPORT_FOLDERS or path.name.startswith((".", "checkpoint-"))
            if not (holds_copies or path.is_symlink() or path.resolve() == target.resolve()):
                (target / relative).mkdir()
                to_merge += copy_companions(sources, target, relative)
            continue
        is_weights = path.suffix in _WEIGHT_SUFFIXES or path.name.endswith(".bin.index.json")
        if not path.is_file() or (is_weights and subfolder == Path()):
            continue
        others = [source / relative for source in sources[1:]]
        if not is_weights or all(other.is_file() and filecmp.cmp(path, other, shallow=False) for other in others):
            shutil.copyfile(path, target / relative)
        elif path.suffix == ".safetensors":
            to_merge.append(relative)
        elif not any(path.parent.glob("*.safetensors")):  # Otherwise it repeats those weights in another format.
            raise UsageError(
                f"{path} is not the same in each model, and only .safetensors files can be merged; "
                "save the models again with safe_serialization=True"
            )
    return to_merge
