"""The checksum of a model or a checkpoint, read a piece at a time and without torch."""

import re
import zlib
from pathlib import Path

from trainer.core.errors import UsageError
from trainer.storage.headers import FROZEN, KEY, frozen_of, header_of, layout_of, metadata_of, reading

UNSEALED = {"checksum": "--------"}  # among a file's metadata until `seal` has been
TYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "BOOL": "bool",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
}  # fmt: skip
_PIECE = 1 << 20


def _checksum(path: Path) -> str:
    texts, (start, entries) = metadata_of(path), layout_of(path)
    total = zlib.crc32("".join(texts.get(key, "") for key in (KEY, "state", "extra", FROZEN)).encode())
    with path.open("rb") as file:
        for name, entry in sorted(entries.items()):
            total = zlib.crc32(f"{name} torch.{TYPES[entry['dtype']]} {entry['shape']}".encode(), total)
            begin, end = entry["data_offsets"]
            file.seek(start + begin)
            for at in range(begin, end, _PIECE):
                total = zlib.crc32(file.read(min(_PIECE, end - at)), total)
    return f"{total:08x}"


def seal(path: Path) -> None:
    """Puts a newly written file's checksum in its place."""
    checksum, (start, _) = _checksum(path), layout_of(path)
    with path.open("r+b") as file:
        before = b'"checksum":"'
        file.seek(file.read(start).index(before + UNSEALED["checksum"].encode()) + len(before))
        file.write(checksum.encode())


def verify(path: Path) -> None:
    """Another program's file, or a model of format 1, has no checksum and passes."""
    texts, _ = metadata_of(path), header_of(path)  # which refuses a newer format
    is_ours = any(re.match(r'\{"format": \d', text) for text in texts.values()) or KEY in texts
    is_checkpoint = any(name.startswith("state/") for name in layout_of(path)[1])
    with reading(path):
        if is_ours and ("checksum" in texts or is_checkpoint) and _checksum(path) != texts.get("checksum"):
            raise ValueError("its checksum does not match")
    if (shared := frozen_of(path)[0]) != path:
        if not shared.is_file():
            raise UsageError(f"{path} has its frozen weights in {shared}, which is not there; copy that folder too")
        if frozen_of(shared)[0] != shared:
            raise UsageError(f"{shared} is not a file of frozen weights; copy it again")
        verify(shared)
