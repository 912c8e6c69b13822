"""Writes TensorBoard's event files."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from trainer import Hook, Registry, UsageError, as_image, checked

Patterns = str | Sequence[str]
_MOST_IMAGES = 16


class TensorBoard(Hook):
    """Logs what its patterns match to `folder`, by default the run's `tensorboard/`.

    A tensor among `images` is a batch of images, or one image of height by width.
    """

    state_id = "TensorBoard"
    name = "tensorboard"
    priority = 100
    always = ("start", "resume")

    @checked
    def __init__(
        self,
        scalars: Patterns = ("train.epoch_loss", "optimizer.current_lr", "scores.**"),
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
        step = registry["run.step"]  # what a killed run logged after its checkpoint is dropped
        return SummaryWriter(str(folder), purge_step=step + 1 if step else None)

    def invoke(self, registry: Registry) -> None:
        if self._writer is None:
            self._writer = self._open(registry)
            return
        writer, step, late = self._writer, registry["run.step"], registry["run.late"]
        for path, value in registry.plain(self._scalars).items():
            if isinstance(value, int | float):
                writer.add_scalar(path, value, late[path].step if path in late else step)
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
            self._writer.close()
        self._writer = None
