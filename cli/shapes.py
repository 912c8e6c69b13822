"""Draws the pictures of the images example."""

import random
from pathlib import Path

from PIL import Image, ImageDraw

_SIDES = {"circle": 40, "square": 4, "triangle": 3}


def draw_shapes(folder: Path, each: int = 150) -> None:
    """Bright shapes on a dark ground, in many sizes and places, and always the same ones."""
    chance = random.Random(0)

    def colour(low: int, high: int) -> tuple[int, ...]:
        return tuple(chance.randint(low, high) for _ in range(3))

    for name, sides in _SIDES.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            picture = Image.new("RGB", (chance.randint(48, 56), 48), colour(0, 90))
            circle = (picture.width / 2 + chance.randint(-6, 6), 24 + chance.randint(-6, 6), chance.randint(11, 17))
            ImageDraw.Draw(picture).regular_polygon(circle, sides, chance.randint(0, 359), colour(130, 255))
            picture.save(folder / name / f"{number:03d}.png")
