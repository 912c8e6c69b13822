"""Merges saved models a tensor at a time, without loading them whole."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.core.errors import UsageError
from trainer.core.names import suggestion
from trainer.core.paths import local_path
from trainer.mergers.alignment import align as align_networks
from trainer.mergers.averaging import at_least_float32, can_average
from trainer.mergers.companion_files import copy_companions
from trainer.mergers.compatibility import check_files
from trainer.mergers.merger import Merger, checked_combine, plan_merge
from trainer.mergers.tensor_names import match_tensor_names
from trainer.native.finite import count_non_finite
from trainer.registry.patterns import parse
from trainer.storage.atomic import atomic_write, atomic_write_folder
from trainer.storage.checksums import CHECKSUM_PLACEHOLDER, write_checksum
from trainer.storage.folders import is_run
from trainer.storage.headers import KEY, MIXED_SPLITS, metadata_of
from trainer.storage.output_files import PRODUCER, check_output
from trainer.storage.remote import fetched_path
from trainer.storage.streaming import StoredModel, StoredTensor, memory_of, start_writing_back, write_header

_CHUNK_SIZE = 1 << 19  # elements: a few such chunks stay in the processor's cache
_WRITEBACK_BYTES = 1 << 25  # The system is asked to start writing to disk after each this many.
_MERGED_MARK = {"merged_by": PRODUCER}


class _OutputFile(NamedTuple):
    source: Path  # the first model's file that this one corresponds to
    target: Path  # a temporary path, which is renamed once everything is written
    tensor_names: list[str]


class _LazyTensors(Sequence[Tensor]):
    """A sequence that reads a stored tensor, or one chunk of it, each time that it is indexed."""

    def __init__(self, stored: list[StoredTensor], start: int = 0, count: int | None = None) -> None:
        self._stored = stored
        self._start = start
        self._count = count

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, position: Any) -> Any:
        return at_least_float32(self._stored[position].read(self._start, self._count))


def _stored_matching(model: Any, pattern: str) -> dict[str, Any]:
    """Returns the stored tensors whose path, `layers.<key>`, matches `pattern`. Only our own files have tags."""
    header = model.header or {}
    parsed = parse(pattern)
    buffers = {f"layers.{name}" for name in header.get("buffers", ())}
    layer_tags = header.get("tags", {})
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
    """Writes the first model with the merger's entries merged, and returns each tensor's merger, or None if it is kept.

    A Hugging Face folder gives a folder, unless `out` ends in .safetensors. Without `out`, nothing is written.
    `progress` is called with the bytes written and their total. Models of other networks, labels, columns or
    preprocessing, and the factors of LoRA adapters, are refused unless `allow_mismatch`.
    """
    paths = [fetched_path(path, "models", is_model=True) for path in models]
    out = None if out is None else local_path(out, "out")
    opened = list(map(StoredModel, paths))
    base_model = None if base is None else StoredModel(fetched_path(base, "base", is_model=True))
    plan = _plan_files(merger, list(map(str, models)), opened, base_model, allow_mismatch)
    folders = [model.files[0].parent for model in opened]
    with ExitStack() as stack:
        if align:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            opened[1:] = _aligned_copies(opened, scratch)
        if out is None:
            return plan
        outputs = _prepare_outputs(stack, paths[0], opened[0], out)
        if out.suffix != ".safetensors":
            out_folder = outputs[0].target.parent
            # Narrower patterns name tensors of the main file, so every other file then comes from the first model.
            merges_all = all(pattern == "layers.**" for pattern, _ in merger.rules())
            for relative in copy_companions(folders if merges_all else folders[:1], out_folder):
                merge_files(
                    merger,
                    [folder / relative for folder in folders],
                    out_folder / relative,
                    base=base_model.files[0].parent / relative if base_model else None,
                    allow_mismatch=allow_mismatch,
                )
        _write_outputs(outputs, plan, opened, base_model, progress)
    return plan


def _plan_files(
    merger: Merger, names: list[str], models: list[StoredModel], base: StoredModel | None, allow_mismatch: bool
) -> dict[str, Merger | None]:
    """Returns the merger for each tensor of the first model, or raises if the models cannot be merged."""
    rules = merger.rules()
    if base and not any(each.needs_base for _, each in rules):
        raise UsageError("a base is only for task_arithmetic, ties and dare")
    for other in models[1:]:
        match_tensor_names(models[0], other)
    if base and models:
        match_tensor_names(models[0], base)
    bases: Any = {each: base for _, each in rules if base}
    by_path = plan_merge(rules, models, bases, _stored_matching, names)  # type: ignore[arg-type]
    plan = {
        name: by_path.get(f"layers.{name}") if can_average(stored.dtype) else None
        for name, stored in models[0].tensors.items()
    }
    if not allow_mismatch:
        check_files(names, models, base, [name for name in plan if plan[name]])
    return plan


def _write_outputs(
    outputs: list[_OutputFile],
    plan: dict[str, Merger | None],
    models: list[StoredModel],
    base: StoredModel | None,
    progress: Callable[[int, int], None],
) -> None:
    first = models[0]
    written = 0
    total = sum(stored.bytes for stored in first.contents.values())
    for source, target, names in outputs:
        with target.open("wb") as file:
            write_header(file, [(name, first.contents[name]) for name in names], _output_metadata(source, models))
            for name in names:
                for chunk in _output_chunks(plan.get(name), name, models, base):
                    before = written
                    written += file.write(memory_of(chunk.contiguous()))
                    if before // _WRITEBACK_BYTES != written // _WRITEBACK_BYTES:
                        start_writing_back(file)
                    progress(written, total)
        if first.header:
            write_checksum(target)


def _output_chunks(
    merger: Merger | None, name: str, models: list[StoredModel], base: StoredModel | None
) -> Iterator[Tensor]:
    """Yields the values to write for one tensor, in chunks unless its merger needs whole tensors."""
    first = models[0].contents[name]
    size = math.prod(first.shape)
    chunks = [(start, min(_CHUNK_SIZE, size - start)) for start in range(0, size, _CHUNK_SIZE)]
    if merger is None:
        yield from (first.read(start, count) for start, count in chunks)
        return
    sources = [base, *models] if merger.needs_base and base else models
    stored = [model.tensors[name] for model in sources]
    if merger.is_elementwise:
        yield from (_merge_chunk(merger, name, stored, first, start, count) for start, count in chunks)
    else:
        yield _merge_chunk(merger, name, stored, first)


def _merge_chunk(
    merger: Merger, name: str, stored: list[StoredTensor], first: StoredTensor, start: int = 0, count: int | None = None
) -> Tensor:
    """Returns the merge of `count` elements from `start` on, or of the whole tensors, in the type of `first`."""
    tensors = _LazyTensors(stored, start, count)
    shape = first.shape if count is None else torch.Size([count])
    merged = checked_combine(merger, f"layers.{name}", tensors if merger.reads_in_turn else list(tensors), shape)
    merged = merged.to(first.dtype)
    non_finite = count_non_finite(merged)
    # An infinity that the first model has too is intended, as in a mask.
    if non_finite and (merged.isnan().any() or non_finite > count_non_finite(first.read(start, count))):
        raise UsageError(f"merging layers.{name} gives values that are not finite in {first.dtype}; check the models")
    return merged


def _output_metadata(source: Path, models: list[StoredModel]) -> dict[str, str]:
    first = models[0]
    if first.header is None:
        return metadata_of(source) | _MERGED_MARK
    # A checkpoint's "values" are its training state, and only the model is written.
    header = {key: value for key, value in first.header.items() if key != "values"}
    if splits := {split for each in models if (split := (each.header or {}).get("split"))}:
        header["split"] = splits.pop() if len(splits) == 1 else MIXED_SPLITS
    extra = {key: text for key, text in metadata_of(source).items() if key == "extra"}
    return {"format": "pt", KEY: json.dumps(header), **extra, **_MERGED_MARK, **CHECKSUM_PLACEHOLDER}


def _is_merge_output(path: Path) -> bool:
    with suppress(UsageError):
        return _MERGED_MARK.items() <= metadata_of(path).items()
    return False


def _prepare_outputs(stack: ExitStack, first_path: Path, first: StoredModel, out: Path) -> list[_OutputFile]:
    """Returns the files to write. They replace `out` when `stack` closes without an error."""
    if out.suffix == ".safetensors":
        # The widest type comes first, which keeps every tensor aligned.
        names = sorted(first.contents, key=lambda name: -first.contents[name].dtype.itemsize)
        target = stack.enter_context(atomic_write(check_output(out, "a merged model", _is_merge_output)))
        return [_OutputFile(first.files[0], target, names)]
    if not (first.index or first_path.is_dir()) or is_run(first_path):
        raise UsageError(f"{out} should end in .safetensors")
    folder = stack.enter_context(atomic_write_folder(out))
    outputs = []
    for file in first.files:
        names = [name for name, stored in first.contents.items() if stored.file == file]
        outputs.append(_OutputFile(file, folder / file.name, names))
    return outputs


def _aligned_copies(models: list[StoredModel], scratch: Path) -> list[StoredModel]:
    """Aligns each model after the first with the first, and returns the results as files in `scratch`."""
    from trainer.models.files import load_model
    from trainer.storage.tensors import write_tensors

    for model in models:
        if not (model.header and model.header["layers"]):
            raise UsageError(
                f"cannot align {model.files[0]}: it does not list its layers; "
                "load the networks in Python and call trainer.mergers.align"
            )
    reference = load_model(models[0].files[0]).network
    aligned = []
    for position, model in enumerate(models[1:]):
        network = load_model(model.files[0]).network
        align_networks(network, reference)
        path = scratch / f"{position}.safetensors"
        write_tensors(path, network.state_dict(), {})
        aligned.append(StoredModel(path))
    return aligned
