"""JPEGs as cameras write them: large, turned by a tag, and with tags of odd types."""

import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from trainer.data.images.lazy_images import LazyImages

PATH = Path("photo.jpg")


def photograph(width, height):
    blocks = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.BICUBIC)


def as_pillow_fits(picture, size):
    return np.asarray(ImageOps.fit(picture, (size, size), Image.Resampling.BILINEAR)).transpose(2, 0, 1) / 255


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_undone_as_pillow_does_it(orientation, suffix):
    (tags := Image.Exif())[0x112] = orientation
    photograph(16, 12).save(path := PATH.with_suffix(suffix), exif=tags)
    with path.open("rb") as file:
        wanted = as_pillow_fits(ImageOps.exif_transpose(Image.open(file)), 12)
    np.testing.assert_allclose(LazyImages([path], (3, 12, 12))[:][0], wanted, atol=1e-6)


@pytest.mark.parametrize("mode", ["L", "RGBA", "I;16"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(6, -1), (8, 1)])
def test_an_uncompressed_tiff_is_turned_and_not_scrambled(mode, orientation, quarter_turns):
    grey = np.random.default_rng(0).integers(256, size=(6, 10), dtype=np.uint8)
    picture = Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    (tags := Image.Exif())[0x112] = orientation
    picture.save(path := PATH.with_suffix(".tiff"), exif=tags)
    np.testing.assert_allclose(LazyImages([path], (1, 10, 6))[:][0, 0], np.rot90(grey, quarter_turns) / 255, atol=1e-6)


@pytest.mark.parametrize("odd", [struct.pack("<HHI4s", 0x11A, 2, 3, b"72\0"), struct.pack("<HHII", 0x10F, 4, 1, 7)])
def test_a_tag_of_an_odd_type_does_not_matter(odd):
    turned = struct.pack("<HHII", 0x112, 3, 1, 6)
    found = []
    for tags in ([turned], [turned, odd]):
        block = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + b"\0" * 4
        photograph(16, 12).save(PATH, exif=block)
        found.append(LazyImages([PATH], (3, 8, 8))[:])
    np.testing.assert_array_equal(*found)


def test_a_large_one_is_decoded_small_and_looks_the_same():
    photograph(2000, 1500).save(PATH, quality=95)
    with Image.open(PATH) as whole:
        wanted = as_pillow_fits(whole, 64)
    quick, earlier = (LazyImages([PATH], (3, 64, 64), first_format)[:][0] for first_format in (3, 2))
    assert 0 < np.abs(quick - wanted).max() < 0.04
    np.testing.assert_allclose(earlier, wanted, atol=1e-6)
