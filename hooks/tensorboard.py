"""Writes TensorBoard's event files."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer import Hook, Registry, UsageError, as_image, checked, keys
from trainer.hooks import priorities
from trainer.hooks.files import first_open_step

Patterns = str | Sequence[str]
_MAX_IMAGES = 16
_CATCH_UP = "10 s"  # how often the new lines of metrics.jsonl are copied within an epoch


def _as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def _last_steps_in(folder: Path) -> dict[str, int]:
    """Returns the last step of each scalar in the folder's event files."""
    from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={SCALARS: 0}).Reload()  # A size of 0 keeps them all.
    return {tag: scalars[-1].step for tag in events.Tags()[SCALARS] if (scalars := events.Scalars(tag))}


class TensorBoard(Hook):
    """Logs what its patterns match to `folder`, by default the run's `tensorboard/`.

    A scalar gets each point that metrics.jsonl has, and its value whenever the hook is due.
    A tensor among `images` is a batch of images, or one image of height by width.
    """

    state_id = "TensorBoard"
    is_passive = True
    name = "tensorboard"
    priority = priorities.METRICS
    every = ("1 epoch", _CATCH_UP)
    always = ("start", "resume")

    @checked
    def __init__(
        self,
        scalars: Patterns = ("train.loss", "train.epoch_loss", "optimizer.current_lr", "scores.**"),
        histograms: Patterns = (),
        images: Patterns = (),
        folder: Path | None = None,
    ) -> None:
        if not find_spec("tensorboard"):
            raise UsageError("this needs tensorboard; run: pip install tensorboard")
        self._scalars = _as_list(scalars)
        self._histograms = _as_list(histograms)
        self._images = _as_list(images)
        self._folder = folder
        self._writer: Any = None
        self.reads = (*self._scalars, *self._histograms, *self._images)

    def _open(self, registry: Registry) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        folder = self._folder
        if folder is None and (run_folder := registry[keys.FOLDER]):
            folder = run_folder / "tensorboard"
        if folder is None:
            raise UsageError("it has nowhere to write; give it a folder, or the Trainer out=")
        step = registry[keys.STEP]
        # A killed run may have written more than its checkpoint covers, or less.
        written = _last_steps_in(folder) if step and folder.is_dir() else {}
        self._last_steps = {path: min(last, step) for path, last in written.items()}
        self._unread_from = 0
        # A purge drops what it wrote beyond the checkpoint. Readers ignore the first purge, so each run has one.
        return SummaryWriter(str(folder), purge_step=step + 1 if step else 0)

    def _add_scalar(self, path: str, value: Any, step: int) -> None:
        if isinstance(value, int | float) and step > self._last_steps.get(path, -1):
            self._writer.add_scalar(path, value, step)
            self._last_steps[path] = step

    def _add_history(self, registry: Registry) -> None:
        """Adds the scalars in the lines of metrics.jsonl that have not been read yet."""
        paths = registry.plain(self._scalars)
        for row in registry[keys.METRICS].rows(self._unread_from):
            for path in paths.keys() & row.keys():
                self._add_scalar(path, row[path], row["run.step"])
        self._unread_from = max(self._unread_from, first_open_step(registry))

    def invoke(self, registry: Registry) -> None:
        if self._writer is None:
            self._writer = self._open(registry)
            return
        self._add_history(registry)
        if self.every is TensorBoard.every and "1 epoch" not in registry[keys.DUE]:
            return  # On the default schedule, the timer only catches up with the history.
        step = registry[keys.STEP]
        for path, value in registry.plain(self._scalars).items():
            if not path.startswith("scores."):  # The history has each score under the step that it belongs to.
                self._add_scalar(path, value, step)
        for path, value in registry.select(self._histograms).items():
            if isinstance(value, Tensor) and len(finite := value.detach()[value.isfinite()]):
                self._writer.add_histogram(path, finite.float().cpu(), step)
        for path, value in registry.select(self._images).items():
            if isinstance(value, Tensor):
                self._add_images(path, value, step)

    def _add_images(self, path: str, tensor: Tensor, step: int) -> None:
        array = tensor.detach().float().cpu().numpy()
        samples = array[:_MAX_IMAGES] if array.ndim > 2 else [array]
        for index, sample in enumerate(samples):
            image = as_image(sample)
            self._writer.add_image(f"{path}/{index}", image, step, dataformats="HW" if image.ndim == 2 else "HWC")

    def teardown(self, registry: Registry) -> None:
        if self._writer:
            self._add_history(registry)
            self._writer.close()
        self._writer = None
