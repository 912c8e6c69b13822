"""Writes TensorBoard's event files."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer import Hook, Registry, UsageError, as_image, checked
from trainer.hooks.files import first_open_step

Patterns = str | Sequence[str]
_MOST_IMAGES = 16
_CATCH_UP = "10 s"


class TensorBoard(Hook):
    """Logs what its patterns match to `folder`, by default the run's `tensorboard/`.

    A scalar gets each point that metrics.jsonl has, and its value whenever the hook is due.
    A tensor among `images` is a batch of images, or one image of height by width.
    """

    state_id = "TensorBoard"
    name = "tensorboard"
    priority = 100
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
        self._scalars, self._histograms, self._images = (
            [each] if isinstance(each, str) else list(each) for each in (scalars, histograms, images)
        )
        self._folder = folder
        self._writer: Any = None
        self.reads = (*self._scalars, *self._histograms, *self._images)

    def _open(self, registry: Registry) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        if not (folder := self._folder or (registry["run.folder"] and registry["run.folder"] / "tensorboard")):
            raise UsageError("it has nowhere to write; give it a folder, or the Trainer out=")
        self._unread_from = registry["run.step"] + 1 if registry["run.step"] else 0
        self._last_steps: dict[str, int] = {}
        # A purge drops what a killed run logged after its checkpoint. Readers ignore the first, so each run has one.
        return SummaryWriter(str(folder), purge_step=self._unread_from)

    def _add_scalar(self, path: str, value: Any, step: int) -> None:
        if isinstance(value, int | float) and step > self._last_steps.get(path, -1):
            self._writer.add_scalar(path, value, step)
            self._last_steps[path] = step

    def _add_history(self, registry: Registry) -> None:
        paths = registry.plain(self._scalars)
        for row in registry["run.metrics"].rows(self._unread_from):
            for path in paths.keys() & row.keys():
                self._add_scalar(path, row[path], row["run.step"])
        self._unread_from = max(self._unread_from, first_open_step(registry))

    def invoke(self, registry: Registry) -> None:
        if self._writer is None:
            self._writer = self._open(registry)
            return
        self._add_history(registry)
        if self.every is TensorBoard.every and "1 epoch" not in registry["run.due"]:
            return
        writer, step = self._writer, registry["run.step"]
        for path, value in registry.plain(self._scalars).items():
            if not path.startswith("scores."):  # The history has each score under the step that it belongs to.
                self._add_scalar(path, value, step)
        for path, value in registry.select(self._histograms).items():
            if isinstance(value, Tensor) and len(finite := value.detach()[value.isfinite()]):
                writer.add_histogram(path, finite.float().cpu(), step)
        for path, value in registry.select(self._images).items():
            if isinstance(value, Tensor):
                batch = value.detach().float().cpu().numpy()
                for i, sample in enumerate(batch[:_MOST_IMAGES] if batch.ndim > 2 else [batch]):
                    image = as_image(sample)
                    writer.add_image(f"{path}/{i}", image, step, dataformats="HW" if image.ndim == 2 else "HWC")

    def teardown(self, registry: Registry) -> None:
        if self._writer:
            self._add_history(registry)
            self._writer.close()
        self._writer = None
