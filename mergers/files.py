"""Merges saved models without loading them."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.core.paths import local_path
from trainer.mergers.alignment import align as align_networks
from trainer.mergers.averaging import is_blendable, widened
from trainer.mergers.folders import copy_companions
from trainer.mergers.merger import Merger, combined, planned
from trainer.mergers.mismatches import check_files
from trainer.mergers.pairing import pair_with
from trainer.native.finite import count_non_finite
from trainer.registry.patterns import parse
from trainer.storage.atomic import replacing, replacing_folder
from trainer.storage.checksums import UNSEALED, seal
from trainer.storage.folders import is_run
from trainer.storage.headers import KEY, metadata_of
from trainer.storage.outputs import PRODUCER, check_output
from trainer.storage.streaming import Stored, StoredModel, memory_of, start_writing_back, write_header

_SLICE = 1 << 19  # elements: a few of these stay in the processor's cache
_MARK = {"merged_by": PRODUCER}


class _InTurn(Sequence[Tensor]):
    def __init__(self, stored: list[Stored], *part: int) -> None:
        self._stored, self._part = stored, part

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, position: Any) -> Any:
        return widened(self._stored[position].read(*self._part))


def _matching(model: Any, pattern: str) -> dict[str, Any]:
    """Our own files know their layers' tags. Any other is `layers.<key>`, without tags."""
    header, parsed = model.header or {}, parse(pattern)
    buffers, layer_tags = ({f"layers.{name}" for name in header.get("buffers", ())}, header.get("tags", {}))
    paths = {f"layers.{name}": stored for name, stored in model.tensors.items()}

    def tags(path: str) -> Any:
        if path in paths and header:
            return ["buffer" if path in buffers else "parameter"]
        return layer_tags.get(path, ())

    if found := {path: stored for path, stored in paths.items() if parsed.matches(path, tags)}:
        return found
    hint = "this file has no tags" if "<" in pattern and not header else suggestion(pattern, paths)
    raise UsageError(f"{pattern} matches no tensor; {hint}")


def merge_files(
    merger: Merger,
    models: Sequence[Path | str],
    out: Path | str | None,
    *,
    base: Path | str | None = None,
    align: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
    allow_mismatch: bool = False,
) -> dict[str, Merger | None]:
    """Writes the first model, with the merger's entries merged, and returns each tensor's rule.

    A Hugging Face folder gives a folder, unless `out` ends in .safetensors. Without `out`, nothing
    is written. `progress` gets bytes. Models of other networks, labels, columns or preprocessing, and the factors
    of LoRA adapters, are refused unless `allow_mismatch`.
    """
    paths, out = [local_path(path, "models") for path in models], None if out is None else local_path(out, "out")
    opened, rules = list(map(StoredModel, paths)), merger.rules()
    origin = None if base is None else StoredModel(local_path(base, "base"))
    if origin and not any(each.needs_base for _, each in rules):
        raise UsageError("a base is only for task_arithmetic, ties and dare")
    for other in (*opened[1:], *([origin] if origin else [])):
        pair_with(opened[0], other)
    bases: Any = {each: origin for _, each in rules if origin}
    found = planned(rules, opened, bases, _matching, list(map(str, models)))  # type: ignore[arg-type]
    first = opened[0]
    plan = {name: found.get(f"layers.{name}") if is_blendable(s.dtype) else None for name, s in first.tensors.items()}
    if not allow_mismatch:
        check_files(list(map(str, models)), opened, origin, [name for name, rule in plan.items() if rule])
    homes = [model.files[0].parent for model in opened]
    with ExitStack() as stack:
        if align:
            opened[1:] = _aligned(opened, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        if out is None:
            return plan
        done, total = 0, sum(stored.bytes for stored in first.contents.values())
        outputs = _outputs(stack, paths[0], first, out)
        if out.suffix != ".safetensors":
            folder, is_whole = outputs[0][1].parent, all(pattern == "layers.**" for pattern, _ in rules)
            # Narrower patterns name tensors of the main file, and so keep all the others from the first model.
            for part in copy_companions(homes if is_whole else homes[:1], folder):
                start = origin.files[0].parent / part if origin else None
                merge_files(
                    merger, [home / part for home in homes], folder / part, base=start, allow_mismatch=allow_mismatch
                )
        for source, target, names in outputs:
            with target.open("wb") as file:
                write_header(file, [(name, first.contents[name]) for name in names], _metadata(source, first))
                for name in names:
                    rule = plan.get(name)
                    sources = [origin, *opened] if rule and rule.needs_base and origin else opened
                    for piece in _pieces(
                        rule, name, [m.tensors[name] for m in sources] if rule else [], first.contents[name]
                    ):
                        before, done = done, done + file.write(memory_of(piece.contiguous()))
                        if before >> 25 != done >> 25:
                            start_writing_back(file)
                        progress(done, total)
            if first.header:
                seal(target)
    return plan


def _pieces(rule: Merger | None, name: str, stored: list[Stored], own: Stored) -> Iterator[Tensor]:
    size = math.prod(own.shape)
    is_sliced = rule is None or rule.is_elementwise
    for part in [(start, min(_SLICE, size - start)) for start in range(0, size, _SLICE)] if is_sliced else [()]:
        if rule is None:
            yield own.read(*part)
        else:
            tensors = _InTurn(stored, *part)
            shape = type(own.shape)(part[1:]) if part else own.shape
            merged = combined(rule, f"layers.{name}", tensors if rule.reads_in_turn else list(tensors), shape)
            merged = merged.to(own.dtype)
            # An infinity that the first model has too is meant, as in a mask.
            if (bad := count_non_finite(merged)) and (merged.isnan().any() or bad > count_non_finite(own.read(*part))):
                raise UsageError(
                    f"merging layers.{name} gives values that are not finite in {own.dtype}; check the models"
                )
            yield merged


def _metadata(source: Path, first: StoredModel) -> dict[str, str]:
    if first.header is None:
        return metadata_of(source) | _MARK
    header = {key: value for key, value in first.header.items() if key != "values"}  # of a checkpoint, only the model
    extra = {key: text for key, text in metadata_of(source).items() if key == "extra"}
    return {"format": "pt", KEY: json.dumps(header), **extra, **_MARK, **UNSEALED}


def _is_merged(path: Path) -> bool:
    with suppress(UsageError):
        return _MARK.items() <= metadata_of(path).items()
    return False


def _outputs(stack: ExitStack, given: Path, first: StoredModel, out: Path) -> list[tuple[Path, Path, list[str]]]:
    """Each file to write: the one that it stands for, its temporary place, and its tensors."""
    if out.suffix == ".safetensors":
        # Widest type first, which keeps every tensor aligned.
        names = sorted(first.contents, key=lambda name: -first.contents[name].dtype.itemsize)
        return [
            (first.files[0], stack.enter_context(replacing(check_output(out, "a merged model", _is_merged))), names)
        ]
    if not (first.index or given.is_dir()) or is_run(given):
        raise UsageError(f"{out} should end in .safetensors")
    folder = stack.enter_context(replacing_folder(out))
    return [
        (file, folder / file.name, [n for n, s in first.contents.items() if s.file == file]) for file in first.files
    ]


def _aligned(opened: list[StoredModel], scratch: Path) -> list[StoredModel]:
    from trainer.models.files import load_model
    from trainer.storage.tensors import write_tensors

    if odd := [model for model in opened if not (model.header and model.header["layers"])]:
        raise UsageError(
            f"cannot align {odd[0].files[0]}: it does not list its layers; "
            "load the networks in Python and call trainer.mergers.align"
        )
    reference, aligned = load_model(opened[0].files[0]).network, []
    for position, model in enumerate(opened[1:]):
        align_networks(network := load_model(model.files[0]).network, reference)
        write_tensors(path := scratch / f"{position}.safetensors", network.state_dict(), {})
        aligned.append(StoredModel(path))
    return aligned
