"""Writes and verifies the checksum of a model or a checkpoint, a chunk at a time and without torch."""

import re
import zlib
from pathlib import Path

from trainer.core.errors import UsageError
from trainer.storage.headers import FROZEN, KEY, frozen_of, header_of, layout_of, metadata_of, translate_file_errors

CHECKSUM_PLACEHOLDER = {"checksum": "--------"}  # the placeholder in a new file's metadata
# This table gives torch's name for each dtype of safetensors.
TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "BOOL": "bool",
    "U64": "uint64",
    "U32": "uint32",
    "U16": "uint16",
    "U8": "uint8",
}
_CHUNK_BYTES = 1 << 20


def _checksum(path: Path) -> str:
    """Returns the CRC-32 of our metadata, and of each tensor's name, dtype, shape and bytes."""
    texts = metadata_of(path)
    start, entries = layout_of(path)
    total = zlib.crc32("".join(texts.get(key, "") for key in (KEY, "state", "extra", FROZEN)).encode())
    with path.open("rb") as file:
        for name, entry in sorted(entries.items()):
            total = zlib.crc32(f"{name} torch.{TYPES[entry['dtype']]} {entry['shape']}".encode(), total)
            begin, end = entry["data_offsets"]
            file.seek(start + begin)
            for position in range(begin, end, _CHUNK_BYTES):
                total = zlib.crc32(file.read(min(_CHUNK_BYTES, end - position)), total)
    return f"{total:08x}"


def write_checksum(path: Path) -> None:
    """Overwrites the placeholder in a newly written file with the file's checksum."""
    checksum = _checksum(path)
    header_size, _ = layout_of(path)
    with path.open("r+b") as file:
        prefix = b'"checksum":"'
        position = file.read(header_size).index(prefix + CHECKSUM_PLACEHOLDER["checksum"].encode())
        file.seek(position + len(prefix))
        file.write(checksum.encode())


def verify_file(path: Path) -> None:
    """Raises if a file, or the file of its frozen weights, is damaged.

    Another program's file, or a model of format 1, has no checksum and passes.
    """
    texts = metadata_of(path)
    header_of(path)  # This raises for a newer format.
    # A file is known for ours by the form of its header too, since the damage may be in the header's key.
    is_ours = any(re.match(r'\{"format": \d', text) for text in texts.values()) or KEY in texts
    is_checkpoint = any(name.startswith("state/") for name in layout_of(path)[1])
    with translate_file_errors(path):
        if is_ours and ("checksum" in texts or is_checkpoint) and _checksum(path) != texts.get("checksum"):
            raise ValueError("its checksum does not match")
    shared, _ = frozen_of(path)
    if shared != path:
        if not shared.is_file():
            raise UsageError(f"{path} has its frozen weights in {shared}, which is not there; copy that folder too")
        if frozen_of(shared)[0] != shared:
            raise UsageError(f"{shared} is not a file of frozen weights; copy it again")
        verify_file(shared)
