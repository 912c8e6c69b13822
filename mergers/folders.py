"""Copies the files that go with the weights in a Hugging Face folder."""

import filecmp
import shutil
from collections.abc import Sequence
from pathlib import Path

from trainer.core.errors import UsageError

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".ot", ".onnx", ".gguf", ".tflite", ".mlmodel")
_OTHER_FORMATS = ("onnx", "openvino", "coreml", "original")


def copy_companions(sources: Sequence[Path], target: Path, inside: Path = Path()) -> list[Path]:
    """Copies all of the first source but the model's own weights, in any format.

    Returns the files of weights in its subfolders, such as a sentence model's last layer, that are yet to be merged.
    """
    to_merge = []
    for path in sorted((sources[0] / inside).iterdir()):
        part = inside / path.name
        if path.is_dir():
            is_copy = path.name in _OTHER_FORMATS or path.name.startswith((".", "checkpoint-"))
            if not (is_copy or path.is_symlink() or path.resolve() == target.resolve()):
                (target / part).mkdir()
                to_merge += copy_companions(sources, target, part)
            continue
        is_weights = path.suffix in _WEIGHTS or path.name.endswith(".bin.index.json")
        if not path.is_file() or (is_weights and inside == Path()):
            continue
        others = [source / part for source in sources[1:]]
        if not is_weights or all(other.is_file() and filecmp.cmp(path, other, shallow=False) for other in others):
            shutil.copyfile(path, target / part)
        elif path.suffix == ".safetensors":
            to_merge.append(part)
        elif not any(path.parent.glob("*.safetensors")):  # else it is those weights again, in another format
            raise UsageError(
                f"{path} is not the same in each model, and only .safetensors files can be merged; "
                "save the models again with safe_serialization=True"
            )
    return to_merge
