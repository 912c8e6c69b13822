"""Turns a picture the way that its EXIF data says."""

import struct

from PIL import ExifTags, Image

_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def apply_exif_orientation(picture: Image.Image) -> Image.Image:
    """Returns the picture upright.

    `ImageOps.exif_transpose` will not do: it also writes all the tags anew, and fails on one of an odd type.
    """
    picture.load()  # A TIFF is turned by this, and then loses its tag.
    try:
        method = _TRANSPOSES.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except (struct.error, SyntaxError, TypeError, ValueError):  # Viewers show a picture with unreadable tags as it is.
        method = None
    return picture if method is None else picture.transpose(method)
