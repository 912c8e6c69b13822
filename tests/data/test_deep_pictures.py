"""Pictures of more than 8 bits keep them all."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import refused

from trainer import Trainer, load_model
from trainer.data.images import image_folders, lazy_images

VALUES = np.random.default_rng(0).integers(0, 2**16, (4, 6, 4)).astype(np.uint16)
SHARES = VALUES.transpose(2, 0, 1) / 65535


def write_png(values, path):
    """Pillow cannot write 16-bit colour. Each row is stored as its difference from the one above."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    height, width, channels = values.shape
    rows = values.astype(">u2").reshape(height, -1).view(np.uint8)
    content = b"".join(b"\2" + row.tobytes() for row in np.diff(rows, axis=0, prepend=np.zeros_like(rows[:1])))
    head = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    parts = [chunk(b"IHDR", head), chunk(b"IDAT", zlib.compress(content)), chunk(b"IEND", b"")]
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def write_tiff(values, path, order, is_compressed):
    content = values.astype(f"{order}u2").tobytes()
    content = zlib.compress(content) if is_compressed else content
    tags = {
        256: 6,
        257: 4,
        258: 16,
        259: 8 if is_compressed else 1,
        262: 2,
        273: 122,
        277: 3,
        278: 4,
        279: len(content),
    }
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    Path(path).write_bytes(head + entries + bytes(4) + content)


def read(path, channels=3, size=(4, 6), **options):
    return image_folders.read_unlabelled_images(Path(path), (channels, *size), **options).inputs[:][0]


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_grey(suffix):
    Image.fromarray(VALUES[..., 0].astype(np.int32 if suffix == "pgm" else np.uint16)).save(f"a.{suffix}")
    np.testing.assert_allclose(read(f"a.{suffix}"), SHARES[[0, 0, 0]], atol=1e-7)
    np.testing.assert_allclose(read(f"a.{suffix}", first_format=2)[0], (SHARES[0] * 255).round() / 255, atol=1e-7)


def test_colour_and_transparency():
    write_png(VALUES[..., :3], "a.png")
    Path("a.ppm").write_bytes(b"P6 6 4 65535\n" + VALUES[..., :3].astype(">u2").tobytes())
    for number, form in enumerate([("<", False), (">", False), ("<", True), (">", True)]):
        write_tiff(VALUES[..., :3], f"a.{number}.tif", *form)
    for path in Path().glob("a.*"):
        np.testing.assert_allclose(read(path), SHARES[:3], atol=1e-7, err_msg=str(path))
    np.testing.assert_allclose(read("a.png", 1)[0], np.tensordot([0.299, 0.587, 0.114], SHARES[:3], 1), atol=1e-6)
    for channels, colours in (([0, 1, 2, 3], [0, 1, 2]), ([0, 3], [0, 0, 0])):
        write_png(np.ascontiguousarray(VALUES[..., channels]), "b.png")
        np.testing.assert_allclose(read("b.png"), SHARES[colours] * SHARES[3] + 1 - SHARES[3], atol=1e-6)


def test_floating_point_is_kept_through_scaling_and_is_not_mixed_with_other_scales():
    Path("p").mkdir()
    Image.fromarray(np.full((9, 9), -1000.25, np.float32)).save("p/a.tif")
    np.testing.assert_allclose(read("p", 1), -1000.25)
    Image.new("L", (6, 4)).save("p/b.png")
    with refused("a.tif", "b.png", "scale"):
        read("p")


def test_a_picture_in_a_format_that_is_not_read_is_not_left_out():
    Path("p").mkdir()
    Image.new("L", (6, 4), 255).save("p/a.png")
    Path("p/a.dng").touch()
    assert read("p").min() == 1
    Path("p/b.HEIC").touch()
    with refused("1 picture", "b.HEIC"):
        read("p")


@pytest.mark.parametrize("kept", [2**29, 30])
def test_levels_within_one_step_of_8_bits_are_learnt_and_predicted(kept, monkeypatch):
    monkeypatch.setattr(lazy_images, "_MAX_CACHED_FLOATS", kept)
    scans = (np.repeat([300, 340], 6)[:, None, None] + VALUES[..., 0] % 9).astype(np.uint16)
    for number, scan in enumerate(scans):
        (folder := Path("scans", "dim" if number < 6 else "lit")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(scan).save(folder / f"{number}.png")
    config = {
        "data": {"train": {"images": "scans", "size": [4, 6], "channels": 1}},
        "preprocess": [{"type": "standardise", "per_feature": False}],
        "layers": [{"type": "flatten"}, {"type": "dense", "size": 2}],
        "loss": {"type": "cross_entropy"},
        "optimizer": {"type": "adam", "lr": 0.1},
    }
    Trainer.from_config(config, out="run").fit(epochs=10)
    for given in ("scans", scans[:, None]):
        assert load_model("run").predict(given).labels == ["dim"] * 6 + ["lit"] * 6
