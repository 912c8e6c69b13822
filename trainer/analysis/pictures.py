"""Draws samples as images, for the page and for saved figures."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainer.core.errors import import_extra


def as_image(sample: NDArray[Any]) -> NDArray[Any]:
    """Returns `sample` scaled to 0..1, as [height, width] or [height, width, 3]. Other channels go side by side."""
    sample = np.atleast_2d(sample).astype(np.float32)
    if sample.ndim == 3 and sample.shape[-1] in (1, 3) and sample.shape[0] not in (1, 3):
        sample = sample.transpose(2, 0, 1)
    if sample.ndim > 2:
        planes = sample.reshape(-1, *sample.shape[-2:])
        sample = planes.transpose(1, 2, 0) if len(planes) == 3 else np.hstack(list(planes))
    scaled: NDArray[Any] = (sample - sample.min()) / (np.ptp(sample) or 1)
    return scaled


def image_data_url(image: Image.Image) -> str:
    """Returns `image` as a `data:` URL that holds a PNG."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def sample_data_url(sample: NDArray[Any]) -> str:
    """Returns a thumbnail of `sample` as a `data:` URL."""
    pixels = 255 * as_image(np.nan_to_num(sample))
    image = Image.fromarray(pixels.round().astype(np.uint8))
    image.thumbnail((128, 128))
    return image_data_url(image)


def new_figure(width: float, height: float) -> Any:
    """Returns a matplotlib figure that pyplot does not manage, so that the host program's figures are left alone."""
    return import_extra("matplotlib.figure").Figure((width, height), layout="constrained")


def sample_grid(samples: NDArray[Any], titles: Sequence[str]) -> Any:
    """Returns a figure with a titled panel for each sample: an image as it is, and a vector as bars."""
    columns = min(5, len(samples))
    rows = math.ceil(len(samples) / columns)
    figure = new_figure(1.7 * columns + 0.3, 1.95 * rows)
    for position, (sample, title) in enumerate(zip(samples, titles, strict=True)):
        axes = figure.add_subplot(rows, columns, position + 1)
        if sample.ndim > 1:
            axes.imshow(as_image(sample), cmap="gray_r", vmin=0, vmax=1, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
        else:
            axes.stairs(sample, np.arange(len(sample) + 1) - 0.5, fill=True)
        axes.set_title(title, fontsize=9, parse_math=False)
    return figure
