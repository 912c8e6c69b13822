"""Draws the pictures of the images example."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

_SIDES = {"circle": 40, "square": 4, "triangle": 3}


def draw_shapes(folder: Path, per_shape: int = 150) -> None:
    """Draws bright shapes on dark backgrounds, the same ones every time, into a subfolder for each kind."""
    rng = random.Random(0)

    def colour(low: int, high: int) -> tuple[int, ...]:
        return tuple(rng.randint(low, high) for _ in range(3))

    for name, sides in _SIDES.items():
        (folder / name).mkdir(parents=True)
        for number in range(per_shape):
            picture = Image.new("RGB", (rng.randint(48, 56), 48), colour(0, 90))
            circle = (picture.width / 2 + rng.randint(-6, 6), 24 + rng.randint(-6, 6), rng.randint(11, 17))
            ImageDraw.Draw(picture).regular_polygon(circle, sides, rng.randint(0, 359), colour(130, 255))
            picture.save(folder / name / f"{number:03d}.png")
